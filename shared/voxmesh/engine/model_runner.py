"""The thinker's step on the compute thread: drafts, the forward pass, the draws, and their verification.

A step is launched before the one before it has been read. A row that continues that step takes its input token straight
from the device. Only if the host needs the token, for drafts, penalties or a grammar, does the launch wait for it.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from voxmesh.core.chunk import Chunk
from voxmesh.engine.drafters import Drafter
from voxmesh.engine.language_model import DeviceTokens, LanguageModel
from voxmesh.engine.token_choice import Draw, ReadLogprob, ThinkerInput, choose_tokens, grammar_masks
from voxmesh.errors import MeshError
from voxmesh.kernels.transfer import Download
from voxmesh.v1.types_pb2 import TokenLogprob


@dataclass(slots=True)
class StepResult:
    tokens: list[int]  # These are the accepted drafts, and one more token.
    logprobs: list[TokenLogprob]
    num_drafts: int
    talker_context: Chunk | None  # This comes with the reply's first token.


@dataclass(slots=True)
class _SampledRow:
    first_draw: int
    drafts: list[int]
    end: int  # This is the end of the row's span, without the drafts.
    error: MeshError | None
    read_talker_context: Callable[[], Chunk] | None


class LaunchedStep:
    """A step in flight. Any thread may ask for its results, and more than once.

    Its rows are keyed by the `id` of their sequences, so that the last step keeps no finished request in memory.
    """

    def __init__(
        self,
        rows: dict[int, _SampledRow],
        tokens: Tensor,
        download: Download,
        logprobs: dict[int, ReadLogprob],
    ) -> None:
        self.rows = rows
        self.tokens = tokens  # These stay on the device, one for each draw.
        self._download = download
        self._logprobs = logprobs
        self._lock = threading.Lock()
        self._results: dict[int, StepResult | MeshError] | None = None

    def results(self) -> dict[int, StepResult | MeshError]:
        with self._lock:
            if self._results is None:
                tokens = self._download().tolist()
                self._results = {
                    sequence: row.error or self._verify(row, tokens) for sequence, row in self.rows.items()
                }
            return self._results

    def _verify(self, row: _SampledRow, tokens: list[int]) -> StepResult:
        """A draft is accepted if it is the token that its position drew."""
        last = row.first_draw
        for draft in row.drafts:
            if draft != tokens[last]:
                break
            last += 1
        kept = range(row.first_draw, last + 1)
        logprobs = [self._logprobs[draw]() for draw in kept] if last in self._logprobs else []
        context = row.read_talker_context() if row.read_talker_context else None
        row.read_talker_context = None
        return StepResult(tokens[kept.start : kept.stop], logprobs, len(row.drafts), context)


class ModelRunner:
    def __init__(self, model: LanguageModel, drafter: Drafter | None) -> None:
        self._model = model
        self._drafter = drafter
        self._previous: LaunchedStep | None = None

    def launch(self, rows: Sequence[ThinkerInput]) -> Callable[[], list[StepResult | MeshError | None]]:
        """Return a function that waits for the results. A row that does not sample has None."""
        previous = self._previous
        self._previous = None
        sequence_ids = [id(row.span.sequence) for row in rows]
        # A row whose previous step failed has no input token, and its request is ending.
        rows = [
            row for row in rows if not row.span.awaits_token or (previous and id(row.span.sequence) in previous.rows)
        ]
        device_tokens = None
        if previous and any(row.span.awaits_token for row in rows):
            if any(self._needs_token_on_host(row, previous) for row in rows):
                rows = self._resolve_awaited_tokens(rows, previous)
            else:
                indices = [
                    previous.rows[id(row.span.sequence)].first_draw if row.span.awaits_token else -1 for row in rows
                ]
                device_tokens = DeviceTokens(previous.tokens, indices)
        if not rows:
            return lambda: [None] * len(sequence_ids)
        step = self._previous = self._launch(rows, device_tokens)
        return lambda: list(map(step.results().get, sequence_ids))

    def _needs_token_on_host(self, row: ThinkerInput, previous: LaunchedStep) -> bool:
        span = row.span
        if not span.awaits_token:
            return False
        has_unverified_drafts = previous.rows[id(span.sequence)].end != span.start  # Its position is not yet known.
        if row.reads_history or has_unverified_drafts:
            return True
        return self._drafter is not None and self._drafter.needs_token(span)

    def _resolve_awaited_tokens(self, rows: Sequence[ThinkerInput], previous: LaunchedStep) -> list[ThinkerInput]:
        """Wait for the previous step, and move each row that continues it to its true position."""
        results = previous.results()
        resolved = []
        for row in rows:
            if not row.span.awaits_token:
                resolved.append(row)
            elif isinstance(result := results[id(row.span.sequence)], StepResult):
                previous_end = previous.rows[id(row.span.sequence)].end
                resolved.append(replace(row, span=row.span.resolve(previous_end, result.tokens)))
        return resolved

    def _propose(self, rows: Sequence[ThinkerInput]) -> list[list[int]]:
        drafting = [row.span for row in rows if row.span.num_draft_slots and not row.span.awaits_token]
        proposals = dict(zip(drafting, self._drafter.propose(drafting), strict=True)) if self._drafter else {}
        return [proposals.get(row.span, []) for row in rows]

    def _launch(self, rows: Sequence[ThinkerInput], device_tokens: DeviceTokens | None) -> LaunchedStep:
        model = self._model
        all_drafts = self._propose(rows)
        spans = [row.span.with_drafts(drafts) for row, drafts in zip(rows, all_drafts, strict=True)]
        for row, drafts in zip(rows, all_drafts, strict=True):
            if row.constraint:  # The masks need no logits, so they are computed beside the forward pass.
                row.constraint.advance(row.reply_tokens(row.constraint.num_tokens), drafts)
        states = model.final_states(spans, [row.prompt for row in rows], self._drafter, device_tokens)
        sampled = {}
        draws: list[Draw] = []
        for row, drafts in zip(rows, all_drafts, strict=True):
            if row.span.draws_token:
                mask = grammar_masks(row)
                error = mask if isinstance(mask, MeshError) else None
                read_talker_context = None
                if row.needs_talker_context:
                    read_talker_context = model.talker_context(row.prompt, row.span.blocks, row.talker_is_in_process)
                sampled[id(row.span.sequence)] = _SampledRow(
                    len(draws), drafts, row.span.end, error, read_talker_context
                )
                for count in range(len(drafts) + 1):
                    draws.append(Draw(row, drafts[:count], mask[count] if isinstance(mask, np.ndarray) else None))
        tokens, logprobs = choose_tokens(model, states, draws)
        return LaunchedStep(sampled, tokens, model.kernels.download(tokens), logprobs)
