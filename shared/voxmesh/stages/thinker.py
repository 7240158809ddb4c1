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
from voxmesh.v1.types_pb2 import Finish, Message, Options, Part, Usage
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
    generated: int = 0
    unsent: list[int] = field(default_factory=list)  # tokens whose text is not out yet
    # For a talker that takes tokens: those that may begin a stop string, and what is out of their text.
    unspoken: list[int] = field(default_factory=list)
    unspoken_text: str = ""


@dataclass
class Row:
    span: Span
    prompt: Prompt
    params: SamplingParams
    seen: Sequence[int] = ()  # for the repetition penalty
    wants_context: bool = False


Result = tuple[int, Chunk | None]  # the sampled token, and with the first one the talker's context


class ThinkerWorker(Worker[Thought, Row]):
    def __init__(self, model: ChatModel, settings: Settings) -> None:
        self._model = model
        self._scheduler = Scheduler(model.decoder.blocks, settings.max_batch_tokens, settings.rows("thinker"))
        self.model_name = model.name
        self.inputs = Edge(prompt=NO_TENSORS, **model.inputs)
        self.outputs = Edge(text=NO_TENSORS, **model.outputs)
        self.limits = {
            "context_tokens": model.decoder.context_tokens,
            "max_batch_tokens": settings.max_batch_tokens,
        }

    def warm_up(self) -> None:
        prompt = self._model.prompt([Message(role="user", parts=[Part(text="Hi")])], [])
        self.run([Row(Span(TokenSequence([]), 0, prompt.tokens[:2], [0], True), prompt, SamplingParams())])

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
        thought.max_tokens = min(job.options.max_tokens or DEFAULT_MAX_TOKENS, context - len(prompt.tokens))
        # A forced prefix is computed with the prompt, and its last token takes the place of the first draw.
        forced = job.options.forced_tokens[: thought.max_tokens]
        thought.prompt, thought.sequence = prompt, TokenSequence([*prompt.tokens, *forced[:-1]])

    def choose(self, jobs: Sequence[Job[Thought]]) -> list[tuple[Job[Thought], Row]]:
        owners = {job.state.sequence: job for job in jobs if job.state.sequence.tokens}
        batch = []
        for span in self._scheduler.schedule(list(owners)):
            job = owners[span.sequence]
            thought = job.state
            penalized = span.samples and thought.params.repetition_penalty != 1
            seen = [token for token in set(span.sequence.tokens) if token >= 0] if penalized else []
            batch.append(
                (job, Row(span, thought.prompt, thought.params, seen, not (job.last or thought.generated)))
            )
        return batch

    def run(self, rows: Sequence[Row]) -> list[Result | None]:
        logits = self._model.forward([row.span for row in rows], [row.prompt for row in rows])
        sampled = [row for row in rows if row.span.samples]
        if not sampled:
            return [None] * len(rows)
        params = [row.params for row in sampled]
        penalize(logits, params, [row.seen for row in sampled])
        positions = [row.span.end - len(row.prompt.tokens) for row in sampled]
        tokens = Sampler(params, Stream.THINKER, logits.device)(logits, positions).tolist()
        results = (
            (token, self._model.context(row.prompt, row.span.blocks) if row.wants_context else None)
            for row, token in zip(sampled, tokens, strict=True)
        )
        return [next(results) if row.span.samples else None for row in rows]

    def record(self, job: Job[Thought], row: Row, result: Result | None) -> None:
        self._scheduler.complete(row.span)
        if result is None:
            return
        thought, (token, context) = job.state, result
        if context:
            job.emit(context)
        tokens = (not thought.generated and job.options.forced_tokens[: thought.max_tokens]) or [token]
        thought.sequence.tokens.append(tokens[-1])
        self._deliver(job, tokens)

    def _deliver(self, job: Job[Thought], tokens: Sequence[int]) -> None:
        """Add tokens to the reply, up to the first that ends it."""
        thought, detokenizer = job.state, job.state.detokenizer
        text, reason, spoken = "", "", []
        for token in tokens:
            thought.generated += 1
            thought.unsent.append(token)
            ended = token in self._model.eos_tokens and not job.options.ignore_eos
            piece = "" if ended else detokenizer.push(token)
            if ended or detokenizer.stopped or thought.generated == thought.max_tokens:
                piece += detokenizer.flush()
                reason = "stop" if ended or detokenizer.stopped else "length"
            text += piece
            thought.unspoken_text += piece
            # As in transformers, the talker never gets a reply's last token, unless it is the only one.
            if not reason or (reason == "length" and thought.generated == 1):
                thought.unspoken.append(token)
            if detokenizer.stopped:
                thought.unspoken = self._model.template.encode_text(thought.unspoken_text)
            if not detokenizer.holding:
                spoken += thought.unspoken
                thought.unspoken, thought.unspoken_text = [], ""
            if reason:
                break
        if spoken and self._model.speaks_tokens and not job.last:
            job.emit(Chunk("tokens", tokens=spoken))
        if text or reason:
            chunk = Chunk("text", text, thought.unsent)
            thought.unsent = []
            job.report(chunk)
            if not (self._model.speaks_tokens or job.last):
                job.emit(chunk)
        if reason:
            usage = Usage(
                prompt_tokens=len(thought.prompt.tokens),
                cached_tokens=min(thought.sequence.reused_tokens or 0, len(thought.prompt.tokens)),
                completion_tokens=thought.generated,
            )
            job.finish(Finish(reason=reason, usage=usage))

    def release(self, job: Job[Thought]) -> None:
        self._scheduler.release(job.state.sequence)
