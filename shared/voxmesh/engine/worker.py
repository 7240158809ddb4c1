"""The worker that the thinker and the codec talkers share: continuous batching over a paged KV cache."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from voxmesh.runtime.worker import Job, OverlappingWorker
from voxmesh.scheduling.scheduler import Scheduler, Span, TokenSequence


@dataclass(kw_only=True)
class AutoregressiveRequest:
    # The sequence is empty until the prompt is ready.
    sequence: TokenSequence = field(default_factory=lambda: TokenSequence([]))


class HasSpan(Protocol):
    span: Span


Request = TypeVar("Request", bound=AutoregressiveRequest)
Input = TypeVar("Input", bound=HasSpan)


class AutoregressiveWorker(OverlappingWorker[Request, Input]):
    """The scheduler admits, batches and preempts the sequences. A subclass turns each span into its model's input."""

    takes_all_jobs = True

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    @abstractmethod
    def _make_input(self, job: Job[Request], span: Span) -> Input: ...

    def choose(self, jobs: Sequence[Job[Request]]) -> list[tuple[Job[Request], Input]]:
        job_of = {job.state.sequence: job for job in jobs}
        batch = []
        for span in self._scheduler.schedule(list(job_of), sum(job.is_urgent for job in jobs)):
            job = job_of[span.sequence]
            batch.append((job, self._make_input(job, span)))
        return batch

    def cost(self, row: Input) -> float:
        """Each lookahead token takes a forward pass, so it counts. A slot for a draft may stay empty, and does not."""
        span = row.span
        return len(span.tokens) + (0 if self._scheduler.draft_policy else span.num_draft_slots)

    def _complete(self, span: Span, new_tokens: Sequence[int]) -> None:
        """Record a computed span. All its new tokens but the last are accepted drafts or lookahead tokens."""
        span.sequence.tokens += new_tokens
        self._scheduler.complete(span, max(len(new_tokens) - 1, 0))

    def release(self, job: Job[Request]) -> None:
        self._scheduler.release(job.state.sequence)

    def gauges(self) -> Mapping[str, int]:
        return self._scheduler.gauges()
