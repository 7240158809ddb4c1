"""The thinker's worker: a conversation in, a stream of tokens and text out."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from voxmesh.chat.constraint import Constraint
from voxmesh.chat.grammar import Grammar, needs_grammar
from voxmesh.chat.messages import split_prompt
from voxmesh.chat.reasoning import Reasoning, reasoning_after
from voxmesh.chat.reply import ReplyBuilder, ReplyUpdate
from voxmesh.chat.schema_bounds import SchemaBounds
from voxmesh.chat.token_limit import TokenLimit
from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import MAX_MEDIA_ITEMS, check_size
from voxmesh.core.metrics import DRAFTS
from voxmesh.core.sampling import SamplingParams, SeenTokens, seed_of
from voxmesh.core.schema import NO_TENSORS, Edge
from voxmesh.core.settings import Settings
from voxmesh.engine.drafters import Drafter, NgramDrafter
from voxmesh.engine.language_model import LanguageModel, Prompt
from voxmesh.engine.model_runner import ModelRunner, StepResult
from voxmesh.engine.steps import is_on_cpu, step_budget
from voxmesh.engine.token_choice import ThinkerInput
from voxmesh.engine.worker import AutoregressiveRequest, AutoregressiveWorker
from voxmesh.errors import InvalidInput, MeshError, Reason, StartupError
from voxmesh.runtime.worker import Job
from voxmesh.scheduling.scheduler import PROMPT_END_TOKENS, Scheduler, Span, TokenSequence
from voxmesh.scheduling.speculation import DraftPolicy
from voxmesh.scheduling.states import EMPTY, MAX_DRAFTS, StateRun
from voxmesh.stages.thinker.media_store import MediaStore
from voxmesh.v1.types_pb2 import Capabilities, Finish, Message, Options, Part, Trail, Usage

READING_SECONDS_PER_TOKEN = 0.05  # A text reply's deadline moves as if it were read at this pace.
# A talker that takes tokens spends longer than this on saying each, so held text still arrives before its speech.
SPOKEN_TEXT_HOLD_SECONDS = 0.25
# A smaller prompt is tokenized on the event loop, so that prompts which arrive together share a step.
MAX_INLINE_PROMPT_BYTES = 1024
CLAUSE_LEAD_SECONDS = 1.2  # A whole clause must be written before any of it is spoken.


def _fixed_cost_tokens(model: LanguageModel) -> int:
    """Return the number of extra tokens that would double a step's time."""
    if not is_on_cpu(model.kernels):
        return 128
    return 1 if model.has_experts else 8  # In a mixture of experts, each token reads different weights.


@dataclass
class ThinkerRequest(AutoregressiveRequest):
    params: SamplingParams
    inputs: list[Chunk] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    prompt: Prompt = field(init=False)
    reply: ReplyBuilder = field(init=False)
    forced_tokens: Sequence[int] = ()
    seen: SeenTokens = field(default_factory=SeenTokens)
    constraint: Constraint | None = None


@dataclass
class PreparedPrompt:
    prompt: Prompt
    reasoning: Reasoning
    limit: TokenLimit
    constraint: Constraint | None


def _max_sequence_tokens(request: ThinkerRequest) -> int:
    return len(request.prompt.tokens) + max(request.reply.max_tokens_ahead, len(request.forced_tokens))


class ThinkerWorker(AutoregressiveWorker[ThinkerRequest, ThinkerInput]):
    def __init__(self, model: LanguageModel, settings: Settings) -> None:
        self._model = model
        self._drafter: Drafter | None = None
        policy = None
        if model.is_paged and settings.speculate != "off":
            self._drafter = model.mtp or NgramDrafter()
            policy = DraftPolicy(settings.draft_tokens or self._drafter.default_tokens, _fixed_cost_tokens(model))
            if model.num_states and policy.max_drafts > MAX_DRAFTS:
                raise StartupError(f"--draft-tokens can be at most {MAX_DRAFTS} for {model.name}, which is recurrent")
        budget = step_budget(settings, "thinker", model.kernels, model.has_experts, model.attention_tokens)
        super().__init__(Scheduler(model.num_blocks, budget, policy, model.is_paged, model.num_states))
        self._media = MediaStore()
        self._runner = ModelRunner(model, self._drafter)
        self.max_steps_in_flight = 2 if model.is_paged and not model.num_states else 1
        self._accepted_drafts = DRAFTS.labels("accepted")
        self._rejected_drafts = DRAFTS.labels("rejected")
        self.lead_seconds = 0 if model.talker_takes_tokens else CLAUSE_LEAD_SECONDS
        self.model_name = model.name
        self.inputs = Edge(prompt=NO_TENSORS, **model.inputs)
        self.outputs = Edge(text=NO_TENSORS, **model.outputs)
        self.limits = {"max_batch_tokens": settings.max_batch_tokens}
        self.capabilities = Capabilities(
            replayable=True,
            takes_tools=True,
            takes_json_format=True,
            gives_logprobs=True,
            keeps_media=True,
            context_tokens=model.context_tokens,
        )

    def warm_up(self) -> None:
        prompt = self._model.prompt([Message(role="user", parts=[Part(text="Hi")])], [])
        tokens = prompt.tokens[:2]
        span = Span(TokenSequence([]), 0, tokens, [0], True, state_runs=[StateRun(EMPTY, 0, len(tokens))])
        self.run([ThinkerInput(span, prompt, SamplingParams())])
        self._model.check_output(span, prompt)
        with suppress(InvalidInput):  # This only fills a cache. A request that needs the vocabulary gets the error.
            self._model.token_vocabulary.bytes_of(0)

    def open(self, options: Options) -> ThinkerRequest:
        for name, tokens in (("forced_tokens", options.forced_tokens), ("logit_bias", options.thinker.logit_bias)):
            if not all(0 <= token < self._model.vocab_size for token in tokens):
                raise InvalidInput(f"the tokens of {name} must be from 0 to {self._model.vocab_size - 1}")
        params = self._model.sampling.with_overrides(options.thinker, seed_of(options))
        return ThinkerRequest(params)

    def accept(self, job: Job[ThinkerRequest], chunk: Chunk) -> None:
        check_size("the prompt", len(job.state.inputs), MAX_MEDIA_ITEMS, "media items")
        job.state.inputs.append(chunk)

    def end_input(self, job: Job[ThinkerRequest]) -> None:
        messages, media = split_prompt(self._media.complete(job.state.inputs))
        job.state.inputs = []
        job.waits_for_credit = not job.options.tools  # A tool call must not wait for the words before it to be spoken.
        if self._model.talker_takes_tokens and not job.is_last_stage:
            job.text_hold_seconds = SPOKEN_TEXT_HOLD_SECONDS
        options = job.options
        is_small = sum(message.ByteSize() for message in (*messages, options)) < MAX_INLINE_PROMPT_BYTES
        if is_small and not (media or options.tools or options.HasField("json_format")):
            return self._start(job, self._prepare(messages, media, options))
        job.defer(
            lambda: self._prepare(messages, media, options), lambda prepared: self._start_when_compiled(job, prepared)
        )

    def _prepare(self, messages: Sequence[Message], media: Sequence[Chunk], options: Options) -> PreparedPrompt:
        """This runs on a helper thread, unless the prompt is small and has no media, tools or JSON format."""
        model = self._model
        template = model.template
        prompt = model.prompt(messages, media, options)
        context = model.context_tokens
        if len(prompt.tokens) >= context:
            raise InvalidInput(
                f"the prompt has {len(prompt.tokens)} tokens, which leaves no room in the context of {context}",
                reason=Reason.CONTEXT_FULL,
            )
        limit = TokenLimit.of(options.max_tokens, context - len(prompt.tokens))
        ending = template.decode([token for token in prompt.tokens[-PROMPT_END_TOKENS:] if token >= 0])
        reasoning = reasoning_after(ending, template.reasoning_form)
        constraint = None
        if needs_grammar(options, template.call_form):
            bounds = SchemaBounds(model.token_vocabulary.capacity, limit.answer, context)
            constraint = Constraint(model.token_vocabulary, Grammar(options, template, reasoning, bounds))
            limit.answer = bounds.max_tokens
        if options.HasField("logprobs"):
            # Any refusal must be raised here, where it fails this request and not a whole step.
            model.token_vocabulary.bytes_of(0)
        return PreparedPrompt(prompt, reasoning, limit, constraint)

    def _start_when_compiled(self, job: Job[ThinkerRequest], prepared: PreparedPrompt) -> None:
        constraint = job.state.constraint = prepared.constraint
        if constraint is None:
            return self._start(job, prepared)

        async def compile_and_start() -> None:
            await constraint.compiled()
            self._start(job, prepared)

        job.spawn(compile_and_start())

    def _start(self, job: Job[ThinkerRequest], prepared: PreparedPrompt) -> None:
        request = job.state
        prompt = prepared.prompt
        options = job.options
        limit = prepared.limit
        in_reasoning = prepared.reasoning == Reasoning.OPENED
        request.reply = ReplyBuilder(self._model.template, options, self._model.eos_tokens, limit, in_reasoning)
        request.prompt = prompt
        if not all(0 <= token < self._model.vocab_size for token in job.replay.tokens):
            raise InvalidInput("resume: its tokens are not this model's")
        request.forced_tokens = max(list(options.forced_tokens), list(job.replay.tokens), key=len)[: limit.total]
        # A forced prefix is computed with the prompt, unless the logits at each of its tokens are wanted.
        prefilled = [] if options.HasField("logprobs") else request.forced_tokens[:-1]
        request.sequence = TokenSequence([*prompt.tokens, *prefilled], _max_sequence_tokens(request), job.cache_salt)

    def has_work(self, job: Job[ThinkerRequest]) -> bool:
        return bool(job.state.sequence.tokens)

    def release(self, job: Job[ThinkerRequest]) -> None:
        super().release(job)
        if job.state.constraint:
            job.state.constraint.close()

    def _make_input(self, job: Job[ThinkerRequest], span: Span) -> ThinkerInput:
        request = job.state
        is_penalized = span.draws_token and request.params.repetition_penalty != 1
        return ThinkerInput(
            span,
            request.prompt,
            request.params,
            seen=request.seen.update(span.sequence.tokens) if is_penalized else None,
            needs_talker_context=not (job.is_last_stage or request.reply.length or span.awaits_token),
            talker_is_in_process=job.next_is_in_process,
            forced_tokens=request.forced_tokens,
            constraint=request.constraint if span.draws_token else None,
            num_top_logprobs=job.options.logprobs if job.options.HasField("logprobs") else None,
        )

    def launch(self, rows: Sequence[ThinkerInput]) -> Callable[[], list[StepResult | MeshError | None]]:
        return self._runner.launch(rows)

    def record(self, job: Job[ThinkerRequest], row: ThinkerInput, result: StepResult | None) -> None:
        if result is None:
            return self._complete(row.span, ())
        request = job.state
        sequence = request.sequence
        self._complete(row.span, result.tokens)
        sequence.acceptance.observe(result.num_drafts, len(result.tokens) - 1)
        self._extend_reply(job, result)

    def _extend_reply(self, job: Job[ThinkerRequest], result: StepResult) -> None:
        request = job.state
        reply = request.reply
        usage = request.usage
        tokens = request.sequence.tokens[len(request.prompt.tokens) + reply.length :]  # This includes a forced prefix.
        update = reply.extend(tokens, result.logprobs)
        kept = tokens[: reply.length - usage.completion_tokens]  # Tokens after the reply's end are dropped.
        job.record_for_replay(Trail(tokens=kept))
        if len(request.forced_tokens) <= reply.length and (closing := reply.closing_tokens()):
            request.forced_tokens = [*request.sequence.tokens[len(request.prompt.tokens) :], *closing]
        request.sequence.max_tokens = _max_sequence_tokens(request)
        num_accepted = min(len(result.tokens) - 1, len(kept))
        if result.num_drafts:
            self._accepted_drafts.inc(num_accepted)
            self._rejected_drafts.inc(result.num_drafts - num_accepted)
            usage.accepted_prediction_tokens += num_accepted
            usage.rejected_prediction_tokens += result.num_drafts - num_accepted
        if job.is_last_stage:
            job.extend_deadline(READING_SECONDS_PER_TOKEN * len(kept))
        elif update.spoken and self._model.talker_takes_tokens:  # A talker that takes text reports its deadline itself.
            job.extend_deadline(self._model.seconds_per_spoken_token * len(update.spoken))
        usage.completion_tokens = reply.length
        if result.talker_context:
            job.emit(result.talker_context)
        self._send(job, update)
        if update.reason:
            usage.prompt_tokens = len(request.prompt.tokens)
            usage.cached_tokens = min(request.sequence.num_cached_tokens or 0, usage.prompt_tokens)
            usage.reasoning_tokens = reply.num_reasoning_tokens
            is_cut_off = update.reason == "length" and reply.in_tool_call
            job.finish(Finish(reason=update.reason, usage=usage, tool_call_cut_off=is_cut_off))

    def _send(self, job: Job[ThinkerRequest], update: ReplyUpdate) -> None:
        if update.spoken and self._model.talker_takes_tokens and not job.is_last_stage:
            job.emit(Chunk("tokens", tokens=update.spoken))
        if update.spoken_text and not (self._model.talker_takes_tokens or job.is_last_stage):
            job.emit(Chunk("text", update.spoken_text))
        if update.reasoning:
            job.report(Chunk("reasoning", update.reasoning))
        if update.tokens or update.logprobs:
            job.report(Chunk("text", update.text, update.tokens, logprobs=update.logprobs))
        for call in update.tool_calls:
            job.report(Chunk("tool_call", tool_call=call))
