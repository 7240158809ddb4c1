"""The thinker's worker: a conversation in, a stream of tokens and text out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from voxmesh.chunk import Chunk
from voxmesh.draws import Stream
from voxmesh.engine.detokenizer import Detokenizer
from voxmesh.engine.sampler import Sampler, SamplingParams, penalize, seed_of
from voxmesh.engine.scheduler import Scheduler, Span, TokenSequence
from voxmesh.errors import InvalidInput
from voxmesh.limits import MAX_MEDIA_ITEMS, check_messages, check_size
from voxmesh.models.chat import ChatModel, Prompt
from voxmesh.schema import NO_TENSORS, Edge
from voxmesh.settings import Settings
from voxmesh.v1.types_pb2 import Finish, Options, Usage
from voxmesh.worker import Job, Worker

DEFAULT_MAX_TOKENS = 1024


@dataclass
class Thought:
    params: SamplingParams
    detokenizer: Detokenizer
    inputs: list[Chunk] = field(default_factory=list)
    prompt: Prompt = field(default_factory=lambda: Prompt([]))
    sequence: TokenSequence = field(default_factory=lambda: TokenSequence([]))
    max_tokens: int = 0
    unsent: list[int] = field(default_factory=list)  # tokens whose text is not out yet

    @property
    def generated(self) -> int:
        return len(self.sequence.tokens) - len(self.prompt.tokens)


@dataclass
class Row:
    span: Span
    prompt: Prompt
    params: SamplingParams
    seen: Sequence[int]  # for the repetition penalty


class ThinkerWorker(Worker[Thought, Row]):
    def __init__(self, model: ChatModel, settings: Settings) -> None:
        self._model = model
        self._scheduler = Scheduler(model.decoder.blocks, settings.max_batch_tokens, settings.max_batch_rows)
        self.model_name = model.name
        self.inputs = Edge(prompt=NO_TENSORS, **model.inputs)
        self.outputs = Edge(text=NO_TENSORS, **model.outputs)
        self.limits = {
            "context_tokens": model.decoder.context_tokens,
            "max_batch_tokens": settings.max_batch_tokens,
        }

    def warm_up(self) -> None:
        sequence = TokenSequence([0, 0])
        self.run([Row(Span(sequence, 0, sequence.tokens, [0], True), Prompt([]), SamplingParams(), ())])

    def gauges(self) -> Mapping[str, int]:
        return self._scheduler.gauges()

    def open(self, options: Options) -> Thought:
        if not all(0 <= token < self._model.vocabulary for token in options.forced_tokens):
            raise InvalidInput(f"forced_tokens must be from 0 to {self._model.vocabulary - 1}")
        params = self._model.sampling.overridden(options.thinker, seed_of(options))
        return Thought(params, Detokenizer(self._model.template.decode, options.stop))

    def accept(self, job: Job[Thought], chunk: Chunk) -> None:
        check_size("the prompt", len(job.state.inputs), MAX_MEDIA_ITEMS, "media items")
        job.state.inputs.append(chunk)

    def end_input(self, job: Job[Thought]) -> None:
        inputs, job.state.inputs = job.state.inputs, []
        if [chunk.kind == "prompt" for chunk in inputs] != [True] + [False] * (len(inputs) - 1):
            raise InvalidInput("expected one chunk of kind prompt, then one for each of its media parts")
        messages, media = inputs[0].messages, inputs[1:]
        if (parts := check_messages(messages)) != len(media):
            raise InvalidInput(f"the prompt has {parts} media parts, but {len(media)} media chunks came")
        job.defer(lambda: self._model.prompt(messages, media), lambda prompt: self._begin(job, prompt))

    def _begin(self, job: Job[Thought], prompt: Prompt) -> None:
        thought, context = job.state, self._model.decoder.context_tokens
        if len(prompt.tokens) >= context:
            raise InvalidInput(
                f"the prompt has {len(prompt.tokens)} tokens, which leaves no room in the context of {context}"
            )
        thought.prompt, thought.sequence = prompt, TokenSequence(list(prompt.tokens))
        thought.max_tokens = min(job.options.max_tokens or DEFAULT_MAX_TOKENS, context - len(prompt.tokens))
        self._extend(job, job.options.forced_tokens)

    def choose(self, jobs: Sequence[Job[Thought]]) -> list[tuple[Job[Thought], Row]]:
        owners = {job.state.sequence: job for job in jobs if job.state.sequence.tokens}
        batch = []
        for span in self._scheduler.schedule(list(owners)):
            thought = owners[span.sequence].state
            penalized = span.samples and thought.params.repetition_penalty != 1
            seen = list(set(span.sequence.tokens)) if penalized else []
            batch.append((owners[span.sequence], Row(span, thought.prompt, thought.params, seen)))
        return batch

    def run(self, rows: Sequence[Row]) -> list[int | None]:
        logits = self._model.forward([row.span for row in rows], [row.prompt for row in rows])
        sampled = [row for row in rows if row.span.samples]
        if not sampled:
            return [None] * len(rows)
        params = [row.params for row in sampled]
        penalize(logits, params, [row.seen for row in sampled])
        positions = [row.span.end - len(row.prompt.tokens) for row in sampled]
        tokens = iter(Sampler(params, Stream.THINKER, logits.device)(logits, positions).tolist())
        return [next(tokens) if row.span.samples else None for row in rows]

    def record(self, job: Job[Thought], row: Row, result: int | None) -> None:
        self._scheduler.complete(row.span)
        if result is not None:
            self._extend(job, [result])

    def _extend(self, job: Job[Thought], tokens: Sequence[int]) -> None:
        """Add tokens to the reply, up to the first that ends it."""
        thought, text, reason = job.state, "", ""
        for token in tokens:
            thought.sequence.tokens.append(token)
            thought.unsent.append(token)
            ended = token in self._model.eos_tokens and not job.options.ignore_eos
            text += "" if ended else thought.detokenizer.push(token)
            if ended or thought.detokenizer.stopped or thought.generated == thought.max_tokens:
                text += thought.detokenizer.flush()
                reason = "stop" if ended or thought.detokenizer.stopped else "length"
                break
        if text or reason:
            chunk = Chunk("text", text, thought.unsent)
            thought.unsent = []
            job.emit(chunk)
            if not job.last:
                job.report(chunk)
        if reason:
            usage = Usage(
                prompt_tokens=len(thought.prompt.tokens),
                cached_tokens=min(thought.sequence.reused_tokens or 0, len(thought.prompt.tokens)),
                completion_tokens=thought.generated,
            )
            job.finish(Finish(reason=reason, usage=usage))

    def release(self, job: Job[Thought]) -> None:
        self._scheduler.release(job.state.sequence)
