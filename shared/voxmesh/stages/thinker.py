"""The thinker's worker: a conversation in, a stream of tokens and text out."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from voxmesh.core.chunk import Chunk
from voxmesh.core.draws import Stream, keys
from voxmesh.core.limits import MAX_MEDIA_ITEMS, check_size
from voxmesh.core.metrics import DRAFTS
from voxmesh.core.sampling import SamplingParams, SeenTokens, sampling_settings, seed_of
from voxmesh.core.schema import NO_TENSORS, Edge
from voxmesh.core.settings import Settings
from voxmesh.engine.drafters import Drafter, NgramDrafter
from voxmesh.engine.language_model import LanguageModel, Prompt
from voxmesh.engine.steps import count_leaders, step_budget
from voxmesh.errors import InvalidInput, Reason
from voxmesh.kernels.sampler import likeliest, penalize
from voxmesh.kernels.transfer import upload
from voxmesh.runtime.deadline import START_SECONDS
from voxmesh.runtime.worker import Job, Worker
from voxmesh.scheduling.scheduler import Scheduler, Span, TokenSequence
from voxmesh.scheduling.speculation import DraftPolicy
from voxmesh.text.messages import split_prompt
from voxmesh.text.reply import Reply
from voxmesh.text.tools import required_opening
from voxmesh.v1.types_pb2 import Capabilities, Finish, Message, Options, Part, Trail, Usage

DEFAULT_MAX_TOKENS = 1024
READING_SECONDS_PER_TOKEN = 0.05  # the pace at which a text reply is taken to be needed
CLAUSE_LEAD_SECONDS = 1.2  # a whole clause must be written before any of it is spoken


def _fixed_cost_tokens(model: LanguageModel) -> int:
    """How many more tokens would double a step's time."""
    if model.kernels.device.type != "cpu":
        return 128
    return 1 if model.has_experts else 8  # each token of a mixture reads other experts


@dataclass
class Thought:
    params: SamplingParams
    inputs: list[Chunk] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    sequence: TokenSequence = field(default_factory=lambda: TokenSequence([]))  # empty until the prompt is ready
    prompt: Prompt = field(init=False)
    reply: Reply = field(init=False)
    forced: Sequence[int] = ()
    seen: SeenTokens = field(default_factory=SeenTokens)


@dataclass
class Row:
    span: Span
    prompt: Prompt
    params: SamplingParams
    seen: "array[int] | None" = None  # for the repetition penalty
    wants_context: bool = False


@dataclass
class Result:
    tokens: list[int]  # the accepted drafts, and one more
    drafted: int
    context: Chunk | None  # for the talker, with the first token


class ThinkerWorker(Worker[Thought, Row]):
    takes_all_jobs = True

    def __init__(self, model: LanguageModel, settings: Settings) -> None:
        self._model = model
        self._drafter: Drafter | None = None
        policy = None
        if model.paged and settings.speculate != "off":
            self._drafter = model.mtp or NgramDrafter()
            policy = DraftPolicy(settings.draft_tokens or self._drafter.default_tokens, _fixed_cost_tokens(model))
        budget = step_budget(settings, "thinker", model.kernels, model.has_experts, model.attention_tokens)
        self._scheduler = Scheduler(model.num_blocks, budget, policy, enable_prefix_caching=model.paged)
        self._accepted_drafts = DRAFTS.labels("accepted")
        self._rejected_drafts = DRAFTS.labels("rejected")
        self.lead_seconds = 0 if model.speaks_tokens else CLAUSE_LEAD_SECONDS
        self.model_name = model.name
        self.inputs = Edge(prompt=NO_TENSORS, **model.inputs)
        self.outputs = Edge(text=NO_TENSORS, **model.outputs)
        self.limits = {"max_batch_tokens": settings.max_batch_tokens}
        self.capabilities = Capabilities(
            replayable=True, takes_tools=bool(model.template.tool_call_tokens), context_tokens=model.context_tokens
        )

    def warm_up(self) -> None:
        prompt = self._model.prompt([Message(role="user", parts=[Part(text="Hi")])], [])
        self.run([Row(Span(TokenSequence([]), 0, prompt.tokens[:2], [0], True), prompt, SamplingParams())])

    def gauges(self) -> Mapping[str, int]:
        return self._scheduler.gauges()

    def open(self, options: Options) -> Thought:
        if not all(0 <= token < self._model.vocabulary for token in options.forced_tokens):
            raise InvalidInput(f"forced_tokens must be from 0 to {self._model.vocabulary - 1}")
        params = self._model.sampling.overridden(options.thinker, seed_of(options))
        return Thought(params)

    def accept(self, job: Job[Thought], chunk: Chunk) -> None:
        check_size("the prompt", len(job.state.inputs), MAX_MEDIA_ITEMS, "media items")
        job.state.inputs.append(chunk)

    def end_input(self, job: Job[Thought]) -> None:
        messages, media = split_prompt(job.state.inputs)
        job.state.inputs = []
        tools = job.options.tools
        job.paced = not tools  # a call must not wait for the words before it to be spoken
        job.defer(lambda: self._model.prompt(messages, media, tools), lambda prompt: self._begin(job, prompt))

    def _begin(self, job: Job[Thought], prompt: Prompt) -> None:
        thought = job.state
        context = self._model.context_tokens
        if len(prompt.tokens) >= context:
            raise InvalidInput(
                f"the prompt has {len(prompt.tokens)} tokens, which leaves no room in the context of {context}",
                reason=Reason.CONTEXT_FULL,
            )
        options = job.options
        length = len(prompt.tokens)
        max_tokens = min(options.max_tokens or DEFAULT_MAX_TOKENS, context - length)
        template = self._model.template
        forced = list(options.forced_tokens)
        thought.reply = Reply(template, options, self._model.eos_tokens, max_tokens)
        if not forced and (opening := required_opening(options)):
            forced = [*template.tool_call_tokens, *template.encode_text(opening)]
        forced = max(forced, list(job.replay.tokens), key=len)
        # A forced prefix is computed with the prompt, and its last token takes the place of the first draw.
        thought.prompt = prompt
        thought.forced = forced[:max_tokens]
        thought.sequence = TokenSequence([*prompt.tokens, *thought.forced[:-1]], length + max_tokens)

    def has_work(self, job: Job[Thought]) -> bool:
        return bool(job.state.sequence.tokens)

    def plan_ahead(self, jobs: Sequence[Job[Thought]]) -> None:
        self._scheduler.plan_ahead([job.state.sequence for job in jobs], count_leaders(jobs))

    def choose(self, jobs: Sequence[Job[Thought]]) -> list[tuple[Job[Thought], Row]]:
        owners = {job.state.sequence: job for job in jobs}
        batch = []
        for span in self._scheduler.schedule(list(owners), count_leaders(jobs)):
            job = owners[span.sequence]
            thought = job.state
            penalized = span.samples and thought.params.repetition_penalty != 1
            seen = thought.seen.among(span.sequence.tokens) if penalized else None
            batch.append((job, Row(span, thought.prompt, thought.params, seen, not (job.last or thought.reply.length))))
        return batch

    def cost(self, row: Row) -> float:
        return len(row.span.tokens)

    def run(self, rows: Sequence[Row]) -> list[Result | None]:
        drafting = [row.span for row in rows if row.span.room]
        proposals = iter(self._drafter.propose(drafting) if self._drafter else ())
        drafts = [next(proposals) if row.span.room else [] for row in rows]
        spans = [row.span.with_drafts(own) for row, own in zip(rows, drafts, strict=True)]
        logits = self._model.forward(spans, [row.prompt for row in rows], self._drafter)
        # Each position gets the draw that it would get without speculation. A draft is accepted if it is that draw.
        draws = [
            (row, own[:n])
            for row, own in zip(rows, drafts, strict=True)
            if row.span.samples
            for n in range(len(own) + 1)
        ]
        if not draws:
            return [None] * len(rows)
        params = [row.params for row, _ in draws]
        penalize(logits, params, [row.seen + array("q", before) if row.seen else () for row, before in draws])
        if all(own.greedy for own in params):
            chosen = likeliest(logits)
        else:
            positions = [row.span.end + len(before) - len(row.prompt.tokens) for row, before in draws]
            row_keys = upload(keys([own.seed for own in params], Stream.THINKER, positions), logits.device)
            chosen = self._model.sampler(upload(sampling_settings(params), logits.device))(logits, row_keys)
        drawn = iter(chosen.tolist())  # here the step waits for a GPU

        def verify(row: Row, own: list[int]) -> Result:
            tokens = list(islice(drawn, len(own) + 1))
            accepted = next((n for n, draft in enumerate(own) if draft != tokens[n]), len(own))
            context = self._model.context(row.prompt, row.span.blocks) if row.wants_context else None
            return Result(tokens[: accepted + 1], len(own), context)

        return [verify(row, own) if row.span.samples else None for row, own in zip(rows, drafts, strict=True)]

    def record(self, job: Job[Thought], row: Row, result: Result | None) -> None:
        if result is None:
            return self._scheduler.complete(row.span)
        thought = job.state
        sequence = job.state.sequence
        usage = job.state.usage
        forced = thought.forced
        thought.forced = ()
        accepted = 0 if forced else len(result.tokens) - 1
        sequence.tokens += forced[-1:] or result.tokens
        sequence.acceptance.observe(result.drafted, accepted)
        self._scheduler.complete(row.span, accepted)
        update = thought.reply.extend(forced or result.tokens)
        kept = (forced or result.tokens)[: thought.reply.length - usage.completion_tokens]  # up to the reply's end
        job.chose(Trail(tokens=kept))
        accepted = min(accepted, len(kept))
        if result.drafted:
            self._accepted_drafts.inc(accepted)
            self._rejected_drafts.inc(result.drafted - accepted)
            usage.accepted_prediction_tokens += accepted
            usage.rejected_prediction_tokens += result.drafted - accepted
        # The talker says when it needs more. A reader starts level with newcomers, or would shut them out of its steps.
        if job.last:
            job.gained(READING_SECONDS_PER_TOKEN * len(kept) + (0 if usage.completion_tokens else START_SECONDS))
        usage.completion_tokens = thought.reply.length
        if result.context:
            job.emit(result.context)
        if update.spoken and self._model.speaks_tokens and not job.last:
            job.emit(Chunk("tokens", tokens=update.spoken))
        if update.spoken_text and not (self._model.speaks_tokens or job.last):
            job.emit(Chunk("text", update.spoken_text))
        if update.tokens:
            job.report(Chunk("text", update.text, update.tokens))
        for call in update.tool_calls:
            job.report(Chunk("tool_call", tool_call=call))
        if update.reason:
            usage.prompt_tokens = len(thought.prompt.tokens)
            usage.cached_tokens = min(sequence.reused_tokens or 0, usage.prompt_tokens)
            job.finish(Finish(reason=update.reason, usage=usage))

    def release(self, job: Job[Thought]) -> None:
        self._scheduler.release(job.state.sequence)
