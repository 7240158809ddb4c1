"""The talker's worker: a reply's tokens in, one a frame, and codes out."""

import hashlib
import math
import re
import secrets
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import MAX_SPEECH_CHARACTERS, check_size
from voxmesh.core.sampling import SamplingParams, seed_of
from voxmesh.core.schema import NO_TENSORS, Edge
from voxmesh.core.settings import Settings
from voxmesh.core.voices import choose_voice
from voxmesh.engine.steps import count_leaders, step_budget
from voxmesh.errors import InvalidInput, Reason
from voxmesh.kernels import Kernels
from voxmesh.layers.decoder import attention_tokens
from voxmesh.models.qwen3_omni import edges
from voxmesh.models.qwen3_omni.code2wav import SAMPLE_RATE
from voxmesh.models.qwen3_omni.prompt import build_prompt, positions_between, talker_context
from voxmesh.models.qwen3_omni.source import Source
from voxmesh.models.qwen3_omni.talker_model import NONE, Row, TalkerModel
from voxmesh.runtime.worker import Job, Worker
from voxmesh.scheduling.scheduler import Scheduler, Span, TokenSequence
from voxmesh.v1.types_pb2 import Capabilities, Finish, Message, Options, Part, Trail
from voxmesh.weights.tensors import Take

SAMPLING = SamplingParams(temperature=0.9, top_k=50, repetition_penalty=1.05)  # transformers' defaults
DEFAULT_SPEAKER = "ethan"
HEADER_TOKENS = 3  # <|im_start|>, assistant, newline
TEXT_TOKENS_HELD = 256
# A talker that never ends is stopped after this many frames. Speech takes about four a token.
BUDGET_FRAMES, BUDGET_FRAMES_PER_TOKEN = 50, 12
SAY = [Message(role="user", parts=[Part(text="Read this aloud.")])]  # the context of a text that no thinker wrote
# The last place in a text that no token spans, whatever follows.
SAFE_CUT = re.compile(r".*(?:(?<=\S)(?= )|(?<=\w)(?=[，。！？]))", re.DOTALL)


@dataclass
class Speech:
    params: SamplingParams
    speaker: int
    opened: bool = False  # its context has come
    text: deque[int] = field(default_factory=deque)
    text_tokens: int = -HEADER_TOKENS
    blanks: deque[int] = field(default_factory=deque)  # the rows of `inputs` that wait for their text
    unread: str = ""
    closed: bool = False  # it has been given tts_eos
    inputs: list[list[int]] = field(default_factory=list)  # see Row
    hidden: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    media_rows: np.ndarray = field(default_factory=lambda: np.zeros(0))
    positions: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))
    sequence: TokenSequence = field(default_factory=lambda: TokenSequence([]))
    frames: int = 0
    seen: set[int] = field(default_factory=set)
    forced: list[list[int]] = field(default_factory=list)  # the frames of an earlier attempt


def _row_keys(context: Mapping[str, np.ndarray]) -> list[int]:
    """Names for prefix reuse, from all that a row's keys and values depend on."""
    hidden = iter(context["hidden"])
    rows = (
        position.tobytes() + (next(hidden) if token == NONE else token).tobytes()
        for token, position in zip(context["tokens"], context["positions"], strict=True)
    )
    return [int.from_bytes(hashlib.blake2b(row, digest_size=7).digest()) for row in rows]


def _append(speech: Speech, frame: list[int]) -> None:
    speech.seen.add(frame[0])
    speech.blanks.append(len(speech.inputs))
    speech.inputs.append([NONE, *frame])


class OmniTalker(Worker[Speech, Row]):
    takes_all_jobs = True
    makes_speech = True

    def __init__(self, source: Source, take: Take, kernels: Kernels, settings: Settings) -> None:
        config = self._config = source.config
        self._template = source.template
        self._model = TalkerModel(config, take, kernels, settings.kv_cache_tokens, settings.rows("talker"))
        budget = step_budget(settings, "talker", kernels, True, attention_tokens(config.talker_config.text_config))
        self._scheduler = Scheduler(self._model.decoder.blocks, budget)
        self._speakers = config.talker_config.speaker_id
        wav = config.code2wav_config
        width = config.thinker_config.text_config.hidden_size
        self._frame_seconds = math.prod([*wav.upsample_rates, *wav.upsampling_ratios]) / SAMPLE_RATE
        self._say = talker_context(build_prompt(self._template, config, SAY, []), np.zeros((0, width), np.float32))
        self.model_name = source.checkpoint.name
        self.voices = sorted(self._speakers, key=lambda name: name != DEFAULT_SPEAKER)
        self.inputs = Edge(text=NO_TENSORS, **edges.reply(config))
        self.outputs = Edge(**edges.codes(config))
        self.capabilities = Capabilities(replayable=True, context_tokens=self._model.decoder.context_tokens)

    def warm_up(self) -> None:
        inputs = np.array([self._input(0)])
        span = Span(TokenSequence([]), 0, [0], [0], True)
        self.run([Row(span, inputs, self._say.tensors["hidden"], np.zeros((1, 3), np.float32), 0, SAMPLING, ())])

    def gauges(self) -> Mapping[str, int]:
        return self._scheduler.gauges()

    def open(self, options: Options) -> Speech:
        if options.speed not in (0, 1):
            raise InvalidInput("speed must be 1: this model's talker has no control of its pace")
        speaker = self._speakers[choose_voice(options.voice, self.voices)]
        return Speech(SAMPLING.overridden(options.talker, seed_of(options)), speaker)

    def has_room(self, job: Job[Speech]) -> bool:
        return len(job.state.text) < TEXT_TOKENS_HELD

    def accept(self, job: Job[Speech], chunk: Chunk) -> None:
        speech = job.state
        if not speech.opened:
            self._take_context(job, chunk if chunk.kind == "context" else self._say)
            if chunk.kind != "context":
                self._take_text(job, self._say.tokens)
        elif chunk.kind == "context":
            raise InvalidInput("a chunk of kind context must be the first")
        if chunk.kind == "text":
            speech.unread += chunk.text
            check_size("the text", len(speech.unread), MAX_SPEECH_CHARACTERS, "characters")
            if whole := SAFE_CUT.match(speech.unread):
                speech.unread = speech.unread[whole.end() :]
                self._take_text(job, self._template.encode_text(whole[0]))
        else:
            vocabulary = self._config.thinker_config.text_config.vocab_size
            if not all(0 <= token < vocabulary for token in chunk.tokens):
                raise InvalidInput(f"tokens must be from 0 to {vocabulary - 1}")
            self._take_text(job, chunk.tokens)

    def end_input(self, job: Job[Speech]) -> None:
        self._take_text(job, self._template.encode_text(job.state.unread))
        if job.state.text_tokens <= 0:
            job.finish(Finish(reason="stop"))

    def _input(self, text: int, code: int = NONE) -> list[int]:
        return [text, code] + [NONE] * (self._model.predictor.groups - 1)

    def _take_context(self, job: Job[Speech], chunk: Chunk) -> None:
        speech = job.state
        config = self._config
        talker = self._config.talker_config
        tokens, speech.hidden, speech.positions = (chunk.tensors[name] for name in ("tokens", "hidden", "positions"))
        speech.opened = True
        speech.media_rows = np.flatnonzero(tokens == NONE)
        if len(speech.media_rows) != len(speech.hidden):
            raise InvalidInput(
                f"field 'hidden', dimension 'media_rows': expected {len(speech.media_rows)}, got {len(speech.hidden)}"
            )
        preamble = [talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id, speech.speaker]
        speech.inputs = [
            *map(self._input, tokens.tolist() + [NONE] * HEADER_TOKENS),
            *(self._input(config.tts_pad_token_id, code) for code in preamble),
            self._input(config.tts_bos_token_id, talker.codec_pad_id),
            self._input(NONE, talker.codec_bos_id),
        ]
        speech.blanks += [*range(len(tokens), len(tokens) + HEADER_TOKENS), len(speech.inputs) - 1]
        if len(speech.inputs) >= (context := self._model.decoder.context_tokens):
            raise InvalidInput(
                f"the user turns have {len(tokens)} tokens: too many for the talker's context of {context}",
                reason=Reason.CONTEXT_FULL,
            )
        # They are computed with the context, and the last takes the place of the first draw.
        speech.forced = self._replayed_frames(job, room=context - len(speech.inputs))
        for frame in speech.forced[:-1]:
            _append(speech, frame)

        def begin(keys: list[int]) -> None:  # nothing after the context is shared with another request
            speech.sequence.tokens += keys + [secrets.randbits(63)] * (len(speech.inputs) - len(keys))

        job.defer(lambda: _row_keys(chunk.tensors), begin)

    def _replayed_frames(self, job: Job[Speech], room: int) -> list[list[int]]:
        """A client may have brought them."""
        codes = np.array(job.replay.codes, np.int64)
        groups = self._model.predictor.groups
        is_known = ((codes >= 0) & (codes < self._config.code2wav_config.codebook_size)).all()
        if len(codes) % groups or len(codes) // groups > room + 1 or not is_known:
            raise InvalidInput("resume: its codes are not this model's")
        return codes.reshape(-1, groups).tolist()

    def _take_text(self, job: Job[Speech], tokens: Sequence[int]) -> None:
        job.state.text += tokens
        job.state.text_tokens += len(tokens)
        self._feed(job)

    def _feed(self, job: Job[Speech]) -> None:
        """Give the blank rows their text. While there is none, the request waits, and it alone."""
        speech = job.state
        config = self._config
        while speech.blanks and (speech.text or job.input_ended):
            if speech.text:
                token = speech.text.popleft()
            else:
                token = config.tts_pad_token_id if speech.closed else config.tts_eos_token_id
                speech.closed = True
            speech.inputs[speech.blanks.popleft()][0] = token

    def has_work(self, job: Job[Speech]) -> bool:
        return bool(job.state.sequence.tokens) and not job.state.blanks

    def plan_ahead(self, jobs: Sequence[Job[Speech]]) -> None:
        self._scheduler.plan_ahead([job.state.sequence for job in jobs], count_leaders(jobs))

    def choose(self, jobs: Sequence[Job[Speech]]) -> list[tuple[Job[Speech], Row]]:
        owners = {job.state.sequence: job for job in jobs}
        batch = []
        for span in self._scheduler.schedule(list(owners), count_leaders(jobs)):
            speech = owners[span.sequence].state
            first, last = np.searchsorted(speech.media_rows, [span.start, span.end])
            inputs = np.array(speech.inputs[span.start : span.end])
            hidden = speech.hidden[first:last]
            positions = positions_between(speech.positions, span.start, span.end)
            row = Row(span, inputs, hidden, positions, speech.frames, speech.params, list(speech.seen))
            batch.append((owners[span.sequence], row))
        return batch

    def cost(self, row: Row) -> float:
        return len(row.span.tokens)

    def run(self, rows: Sequence[Row]) -> list[list[int] | None]:
        frames = iter(self._model.step(rows))
        return [next(frames) if row.span.samples else None for row in rows]

    def record(self, job: Job[Speech], row: Row, result: list[int] | None) -> None:
        speech = job.state
        self._scheduler.complete(row.span)
        if result is None:
            return
        frames = speech.forced or [result]
        speech.forced = []
        if frames[-1][0] == self._model.eos:
            return job.finish(Finish(reason="stop"))
        job.chose(Trail(codes=[code for frame in frames for code in frame]))
        job.emit(Chunk("codes", tensors={"codes": np.array(frames)}))
        job.gained(len(frames) * self._frame_seconds)
        speech.frames += len(frames)
        budget = job.options.max_frames or BUDGET_FRAMES + BUDGET_FRAMES_PER_TOKEN * speech.text_tokens
        if speech.frames >= budget or len(speech.inputs) >= self._model.decoder.context_tokens:
            return job.finish(Finish(reason="length"))
        _append(speech, frames[-1])
        speech.sequence.tokens.append(0)
        self._feed(job)

    def release(self, job: Job[Speech]) -> None:
        self._scheduler.release(job.state.sequence)
