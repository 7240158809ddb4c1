"""The talker's worker: a reply's tokens in, one a frame, and codes out."""

import hashlib
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import MAX_SPEECH_CHARACTERS, check_size
from voxmesh.core.sampling import SamplingParams, seed_of
from voxmesh.core.schema import NO_TENSORS, Edge
from voxmesh.core.settings import Settings
from voxmesh.core.voices import choose_voice
from voxmesh.engine.steps import is_on_cpu, step_budget
from voxmesh.errors import InvalidInput, Overloaded, Reason
from voxmesh.kernels import Kernels
from voxmesh.layers.decoder import attention_tokens
from voxmesh.models.qwen3_omni import edges
from voxmesh.models.qwen3_omni.prompt import build_prompt, positions_between, talker_context
from voxmesh.models.qwen3_omni.source import Source, frame_seconds
from voxmesh.models.qwen3_omni.talker_model import NONE, PADDING_SLOT, Prefill, SlotState, TalkerInput, TalkerModel
from voxmesh.runtime.worker import Job, OverlappingWorker
from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.scheduling.scheduler import Scheduler, Span, TokenSequence
from voxmesh.v1.types_pb2 import Capabilities, Finish, Message, Options, Part, Trail
from voxmesh.weights.tensors import Take

SAMPLING = SamplingParams(temperature=0.9, top_k=50, repetition_penalty=1.05)  # transformers' defaults
DEFAULT_SPEAKER = "ethan"
HEADER_TOKENS = 3  # <|im_start|>, assistant, newline
TEXT_TOKENS_HELD = 256
QUICK_CONTEXT_BYTES = 2**14  # a smaller context is hashed sooner than a helper thread could be asked to
# On a GPU, a launch for listeners who can wait makes this many frames. More would keep a newcomer waiting behind it.
FRAMES_PER_LAUNCH = 4
# On a GPU, frames wait to leave as one chunk until they are twice as long as the audio that the listener can spare.
SPARE_AFTER_SECONDS = 0.1  # of audio in hand
HELD_SHARE = 0.6  # of that spare audio: the longest that a frame is held
MAX_HELD_FRAMES = 21  # with one more launch they are still a chunk that the vocoder takes whole
# A talker that never ends is stopped after this many frames. Speech takes about four a token.
BUDGET_FRAMES, BUDGET_FRAMES_PER_TOKEN = 50, 12
SAY = [Message(role="user", parts=[Part(text="Read this aloud.")])]  # the context of a text that no thinker wrote
# The last place in a text that no token spans, whatever follows.
SAFE_CUT = re.compile(r".*(?:(?<=\S)(?= )|(?<=\w)(?=[，。！？]))", re.DOTALL)


@dataclass
class Speech:
    """The sequence has a token for each row of `prompt`, and then one for each frame."""

    params: SamplingParams
    speaker: int
    slot: int
    text: list[int] = field(default_factory=list)  # the header, a token for each frame, and at the end tts_eos
    unread: str = ""
    prompt: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))  # see `Prefill`; empty until the context
    hidden: np.ndarray = field(init=False)
    media_rows: np.ndarray = field(init=False)
    positions: np.ndarray = field(init=False)
    sequence: TokenSequence = field(default_factory=lambda: TokenSequence([]))
    codes: list[int] = field(default_factory=list)  # of all its frames, end to end
    num_sent_codes: int = 0
    has_drawn: bool = False  # so its slot is filled

    def text_index(self, position: int) -> int:
        """For the token at that position, which draws a frame."""
        return HEADER_TOKENS + 1 + position - len(self.prompt)

    @property
    def num_unused_text_tokens(self) -> int:
        """Those that no step has been given."""
        return len(self.text) - self.text_index(self.sequence.num_expected_tokens - 1)


def _row_keys(context: Mapping[str, np.ndarray]) -> list[int]:
    """Names for prefix reuse. Only whole blocks are reused, so each row is named by all that its block depends on."""
    tokens = context["tokens"]
    media_ends = np.cumsum(tokens == NONE).tolist()
    keys: list[int] = []
    for start in range(0, len(tokens), BLOCK_TOKENS):
        end = min(start + BLOCK_TOKENS, len(tokens))
        hidden = context["hidden"][media_ends[start - 1] if start else 0 : media_ends[end - 1]]
        data = tokens[start:end].tobytes() + context["positions"][start:end].tobytes() + hidden.tobytes()
        keys += [int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())] * (end - start)
    return keys


class OmniTalker(OverlappingWorker[Speech, TalkerInput]):
    takes_all_jobs = True
    makes_speech = True

    def __init__(self, source: Source, take: Take, kernels: Kernels, settings: Settings) -> None:
        config = self._config = source.config
        self._template = source.template
        num_slots = 1 + 2 * settings.max_requests_with_turns
        self._model = TalkerModel(config, take, kernels, settings, num_slots)
        self._groups = self._model.predictor.groups
        self._free_slots = [slot for slot in range(num_slots) if slot != PADDING_SLOT]
        self._num_slots = len(self._free_slots)
        self._on_cpu = is_on_cpu(kernels)
        self._short_launches_until = 0.0  # while a listener who is nearly dry waits for the thinker's next token
        budget = step_budget(settings, "talker", kernels, True, attention_tokens(config.talker_config.text_config))
        self._scheduler = Scheduler(self._model.decoder.blocks, budget)
        self._speakers = config.talker_config.speaker_id
        self._openings = {speaker: self._opening(speaker) for speaker in self._speakers.values()}
        # Reading a field of a config takes microseconds.
        self._text_vocabulary: int = config.thinker_config.text_config.vocab_size
        self._codebook_size: int = config.code2wav_config.codebook_size
        self._text_pad: int = config.tts_pad_token_id
        width = config.thinker_config.text_config.hidden_size
        self._frame_seconds = frame_seconds(config)
        self._say = talker_context(build_prompt(self._template, config, SAY, []), np.zeros((0, width), np.float32))
        self.model_name = source.checkpoint.name
        self.voices = sorted(self._speakers, key=lambda name: name != DEFAULT_SPEAKER)
        self.inputs = Edge(text=NO_TENSORS, **edges.reply(config))
        self.outputs = Edge(**edges.codes(config))
        self.capabilities = Capabilities(replayable=True, context_tokens=self._model.decoder.context_tokens)

    def warm_up(self) -> None:
        inputs = np.array([self._input(0, 0)])
        positions = np.zeros((1, 3), np.float32)
        prefill = Prefill(inputs, self._say.tensors["hidden"], positions)
        state = SlotState(SAMPLING, positions[0], inputs[0, 1:].tolist())
        self.run([TalkerInput(Span(TokenSequence([]), 0, [0, 0], [0], True), PADDING_SLOT, 0, [0], prefill, state)])

    def gauges(self) -> Mapping[str, int]:
        return self._scheduler.gauges() | {"slots_held": self._num_slots - len(self._free_slots)}

    def open(self, options: Options) -> Speech:
        if options.speed not in (0, 1):
            raise InvalidInput("speed must be 1: this model's talker has no control of its pace")
        speaker = self._speakers[choose_voice(options.voice, self.voices)]
        params = SAMPLING.overridden(options.talker, seed_of(options))
        if not self._free_slots:
            raise Overloaded(f"the talker holds its limit of {self._num_slots} requests")
        return Speech(params, speaker, self._free_slots.pop())

    def has_room(self, job: Job[Speech]) -> bool:
        speech = job.state
        return len(speech.text) - len(speech.codes) // self._groups < HEADER_TOKENS + 1 + TEXT_TOKENS_HELD

    def accept(self, job: Job[Speech], chunk: Chunk) -> None:
        speech = job.state
        if not len(speech.prompt):
            self._take_context(job, chunk if chunk.kind == "context" else self._say)
            if chunk.kind != "context":
                speech.text += self._say.tokens
        elif chunk.kind == "context":
            raise InvalidInput("a chunk of kind context must be the first")
        if chunk.kind == "text":
            speech.unread += chunk.text
            check_size("the text", len(speech.unread), MAX_SPEECH_CHARACTERS, "characters")
            if whole := SAFE_CUT.match(speech.unread):
                speech.unread = speech.unread[whole.end() :]
                speech.text += self._template.encode_text(whole[0])
        else:
            tokens = list(chunk.tokens)
            if tokens and not 0 <= min(tokens) <= max(tokens) < self._text_vocabulary:
                raise InvalidInput(f"tokens must be from 0 to {self._text_vocabulary - 1}")
            speech.text += tokens

    def end_input(self, job: Job[Speech]) -> None:
        speech = job.state
        speech.text += self._template.encode_text(speech.unread)
        num_tokens = len(speech.text) - HEADER_TOKENS
        if num_tokens <= 0:
            return job.finish(Finish(reason="stop"))
        speech.text.append(self._config.tts_eos_token_id)
        if not job.options.max_frames:
            self._limit_frames(job, BUDGET_FRAMES + BUDGET_FRAMES_PER_TOKEN * num_tokens)

    def _limit_frames(self, job: Job[Speech], max_frames: int) -> None:
        speech = job.state
        speech.sequence.max_tokens = min(len(speech.prompt) + max_frames, self._model.decoder.context_tokens + 1)
        self._finish_if_at_limit(job)

    def _finish_if_at_limit(self, job: Job[Speech]) -> None:
        speech = job.state
        if len(speech.prompt) + len(speech.codes) // self._groups >= speech.sequence.max_tokens:
            self._finish(job, "length")

    def _input(self, text: int, code: int = NONE) -> list[int]:
        return [text, code] + [NONE] * (self._groups - 1)

    def _opening(self, speaker: int) -> np.ndarray:
        """The rows that begin the assistant's turn. `_prefill` gives those of NONE their text."""
        config = self._config
        talker = config.talker_config
        preamble = [talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id, speaker]
        return np.array(
            [
                *[self._input(NONE)] * HEADER_TOKENS,
                *(self._input(config.tts_pad_token_id, code) for code in preamble),
                self._input(config.tts_bos_token_id, talker.codec_pad_id),
                self._input(NONE, talker.codec_bos_id),
            ]
        )

    def _take_context(self, job: Job[Speech], chunk: Chunk) -> None:
        speech = job.state
        tokens, speech.hidden, speech.positions = (chunk.tensors[name] for name in ("tokens", "hidden", "positions"))
        speech.media_rows = np.flatnonzero(tokens == NONE)
        if len(speech.media_rows) != len(speech.hidden):
            raise InvalidInput(
                f"field 'hidden', dimension 'media_rows': expected {len(speech.media_rows)}, got {len(speech.hidden)}"
            )
        opening = self._openings[speech.speaker]
        speech.prompt = np.full((len(tokens) + len(opening), 1 + self._groups), NONE)
        speech.prompt[: len(tokens), 0] = tokens
        speech.prompt[len(tokens) :] = opening
        if len(speech.prompt) >= (context := self._model.decoder.context_tokens):
            raise InvalidInput(
                f"the user turns have {len(tokens)} tokens: too many for the talker's context of {context}",
                reason=Reason.CONTEXT_FULL,
            )
        speech.codes = self._replayed_codes(job, context + 1 - len(speech.prompt))

        def begin(keys: list[int]) -> None:  # nothing after the context is shared with another request
            speech.sequence.tokens += keys + [secrets.randbits(63)] * (len(opening) + len(speech.codes) // self._groups)

        if sum(tensor.nbytes for tensor in chunk.tensors.values()) > QUICK_CONTEXT_BYTES:
            job.defer(lambda: _row_keys(chunk.tensors), begin)
        else:
            begin(_row_keys(chunk.tensors))
        if speech.codes:
            job.extend_deadline(len(speech.codes) // self._groups * self._frame_seconds)
            self._send_frames(job)
        self._limit_frames(job, job.options.max_frames or context)

    def _replayed_codes(self, job: Job[Speech], max_frames: int) -> list[int]:
        """Those of an earlier attempt, which a client may have brought. They are computed with the context."""
        codes = list(job.replay.codes)
        is_known = all(0 <= code < self._codebook_size for code in codes)
        if len(codes) % self._groups or len(codes) // self._groups > max_frames or not is_known:
            raise InvalidInput("resume: its codes are not this model's")
        return codes

    def has_work(self, job: Job[Speech]) -> bool:
        """While its next frame has no text, the request waits, and it alone."""
        speech = job.state
        return bool(speech.sequence.tokens) and (job.input_ended or speech.num_unused_text_tokens > 0)

    def choose(self, jobs: Sequence[Job[Speech]]) -> list[tuple[Job[Speech], TalkerInput]]:
        can_wait = jobs[0].can_wait and time.monotonic() >= self._short_launches_until
        wanted = FRAMES_PER_LAUNCH if can_wait and not self._on_cpu else 1
        counts = [wanted if job.input_ended else min(wanted, job.state.num_unused_text_tokens) for job in jobs]
        if max(counts) < wanted:  # all can wait for more text
            return []
        for job, count in zip(jobs, counts, strict=True):
            job.state.sequence.num_lookahead_tokens = count - 1
        owners = {job.state.sequence: job for job in jobs}
        spans = self._scheduler.schedule(list(owners), sum(job.is_urgent for job in jobs))
        return [(owners[span.sequence], self._row(owners[span.sequence].state, span)) for span in spans]

    def _texts(self, speech: Speech, position: int, count: int) -> list[int]:
        first = speech.text_index(position)
        texts = speech.text[first : first + count]
        return texts + [self._text_pad] * (count - len(texts))

    def _row(self, speech: Speech, span: Span) -> TalkerInput:
        end = span.end - span.samples
        prefill = self._prefill(speech, span.start, end) if span.start < end else None
        if not span.samples:
            return TalkerInput(span, speech.slot, 0, (), prefill)
        new_state = None
        if not speech.has_drawn:
            speech.has_drawn = True
            [position] = positions_between(speech.positions, len(speech.prompt) - 1, len(speech.prompt))
            last_codes = speech.codes[-self._groups :] or speech.prompt[-1, 1:].tolist()
            new_state = SlotState(speech.params, position, last_codes, speech.codes[:: self._groups])
        frame = span.end - len(speech.prompt)
        return TalkerInput(
            span, speech.slot, frame, self._texts(speech, end, 1 + span.num_draft_slots), prefill, new_state
        )

    def _prefill(self, speech: Speech, start: int, end: int) -> Prefill:
        prompt = speech.prompt
        num_context_rows = len(speech.positions)
        prompt[num_context_rows : num_context_rows + HEADER_TOKENS, 0] = speech.text[:HEADER_TOKENS]
        prompt[-1, 0] = speech.text[HEADER_TOKENS]
        inputs = prompt[start:end]
        if end > len(prompt):  # frames that are replayed, or recomputed after a preemption
            first = max(start, len(prompt))
            codes = speech.codes[(first - len(prompt)) * self._groups : (end - len(prompt)) * self._groups]
            frames = np.column_stack([self._texts(speech, first, end - first), np.reshape(codes, (-1, self._groups))])
            inputs = np.concatenate([inputs, frames])
        first_media, last_media = np.searchsorted(speech.media_rows, [start, end])
        return Prefill(inputs, speech.hidden[first_media:last_media], positions_between(speech.positions, start, end))

    def cost(self, row: TalkerInput) -> float:
        return len(row.span.tokens) + row.span.num_draft_slots

    def launch(self, rows: Sequence[TalkerInput]) -> Callable[[], list[np.ndarray]]:
        return self._model.launch(rows)

    def record(self, job: Job[Speech], row: TalkerInput, result: np.ndarray) -> None:
        speech = job.state
        codes = result.ravel().tolist()
        first_codes = codes[:: self._groups]
        speech.sequence.tokens += [0] * len(first_codes)
        self._scheduler.complete(row.span, row.span.num_draft_slots)
        if self._model.eos in first_codes:
            speech.codes += codes[: first_codes.index(self._model.eos) * self._groups]
            return self._finish(job, "stop")
        self._take_frames(job, codes)
        self._finish_if_at_limit(job)

    def _take_frames(self, job: Job[Speech], codes: list[int]) -> None:
        speech = job.state
        is_first_held = speech.num_sent_codes == len(speech.codes)
        speech.codes += codes
        job.extend_deadline(len(codes) // self._groups * self._frame_seconds)
        num_held = (len(speech.codes) - speech.num_sent_codes) // self._groups
        held_seconds = num_held * self._frame_seconds
        spare_seconds = job.slack_seconds - held_seconds - SPARE_AFTER_SECONDS
        if job.slack_seconds < SPARE_AFTER_SECONDS:
            self._short_launches_until = time.monotonic() + job.slack_seconds / 2
        if self._on_cpu or held_seconds >= 2 * spare_seconds or num_held >= MAX_HELD_FRAMES:
            self._send_frames(job)
        elif is_first_held:  # in case no more frames come
            job.call_later(HELD_SHARE * spare_seconds, partial(self._send_frames, job))

    def _send_frames(self, job: Job[Speech]) -> None:
        speech = job.state
        if codes := speech.codes[speech.num_sent_codes :]:
            speech.num_sent_codes = len(speech.codes)
            job.record_for_replay(Trail(codes=codes))
            job.emit(Chunk("codes", tensors={"codes": np.array(codes).reshape(-1, self._groups)}))

    def _finish(self, job: Job[Speech], reason: str) -> None:
        self._send_frames(job)
        job.finish(Finish(reason=reason))

    def release(self, job: Job[Speech]) -> None:
        self._scheduler.release(job.state.sequence)
        self._free_slots.append(job.state.slot)
