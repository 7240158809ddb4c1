"""The worker of an autoregressive talker, which reads one text token for each frame of codec codes that it makes."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import MAX_SPEECH_CHARACTERS, check_size
from voxmesh.core.sampling import SamplingParams
from voxmesh.core.settings import Settings
from voxmesh.engine.steps import is_on_cpu, step_budget
from voxmesh.engine.worker import AutoregressiveRequest, AutoregressiveWorker
from voxmesh.errors import InvalidInput, Overloaded
from voxmesh.kernels.transfer import DeviceRows
from voxmesh.layers.sizes import attention_tokens, has_experts
from voxmesh.runtime.worker import Job
from voxmesh.scheduling.scheduler import Scheduler, Span, TokenSequence
from voxmesh.stages.talker.codec_model import NO_TOKEN, PADDING_SLOT, CodecModel, Prefill, SlotState, TalkerInput
from voxmesh.v1.types_pb2 import Capabilities, Finish, Options, Trail

DEFAULT_SAMPLING = SamplingParams(temperature=0.9, top_k=50, repetition_penalty=1.05)  # These are transformers'.
# On a GPU, a launch for listeners who can wait makes this many frames. More would delay a new request behind it.
FRAMES_PER_LAUNCH = 4
# On a GPU, frames are held back to leave as one chunk, until they last twice as long as the listener's margin. The
# margin is the audio that the listener has buffered, less MIN_BUFFER_SECONDS.
MIN_BUFFER_SECONDS = 0.1
MAX_HOLD_FRACTION = 0.6  # A frame is held for at most this part of the margin.
MAX_HELD_FRAMES = 21  # With one more launch, these still make a chunk that the vocoder decodes whole.
# These two limit the frames of a talker that never ends. Speech takes about four frames a token.
BASE_FRAME_LIMIT = 50
FRAME_LIMIT_PER_TOKEN = 12
# This matches up to the last place in a text that no token can span, whatever follows.
TOKEN_BOUNDARY = re.compile(r".*(?:(?<=\S)(?= )|(?<=\w)(?=[，。！？]))", re.DOTALL)


@dataclass
class CodecRequest(AutoregressiveRequest):
    """Its sequence has a token for each row of `prompt`, and then one for each frame."""

    params: SamplingParams
    slot: int
    num_codebooks: int
    text_tokens: list[int] = field(default_factory=list)  # The last is the text's end token, once it has ended.
    untokenized_text: str = ""
    has_all_text: bool = False
    # The subclass sets the next five. `Prefill` describes the prompt's rows.
    prompt: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    text_rows: np.ndarray = field(default_factory=lambda: np.zeros(0))  # These rows take the first `text_tokens`.
    media_rows: np.ndarray = field(init=False)  # These rows take a row of `hidden` each.
    hidden: np.ndarray | DeviceRows = field(init=False)
    positions: np.ndarray = field(init=False)  # See `positions_between`.
    codes: list[int] = field(default_factory=list)  # The codes of all frames lie end to end.
    num_sent_frames: int = 0
    is_slot_filled: bool = False

    @property
    def num_frames(self) -> int:
        return len(self.codes) // self.num_codebooks

    def text_index(self, position: int) -> int:
        """Return the index of the text token that a frame's row at this position reads."""
        return len(self.text_rows) + position - len(self.prompt)

    @property
    def num_unscheduled_text_tokens(self) -> int:
        return len(self.text_tokens) - self.text_index(self.sequence.num_expected_tokens - 1)


def positions_between(known: np.ndarray, start: int, end: int) -> np.ndarray:
    """Return the M-RoPE positions of rows `start` to `end`. After the `known` rows, they rise by one a row."""
    last_known = known[-1] if len(known) else np.full(3, -1, np.float32)
    distances = np.arange(max(start, len(known)), end, dtype=np.float32) - (len(known) - 1)
    return np.concatenate([known[start:end], last_known + distances[:, None]])


def frame_budget(num_text_tokens: int) -> int:
    return BASE_FRAME_LIMIT + FRAME_LIMIT_PER_TOKEN * num_text_tokens


Request = TypeVar("Request", bound=CodecRequest)


class CodecTalker(AutoregressiveWorker[Request, TalkerInput]):
    """A subclass takes each request's text, builds its prompt, and fills its sequence with prefix cache keys."""

    makes_speech = True

    def __init__(self, model: CodecModel, tokenize: Callable[[str], list[int]], settings: Settings) -> None:
        decoder = model.config.decoder
        budget = step_budget(settings, "talker", model.kernels, has_experts(decoder), attention_tokens(decoder))
        super().__init__(Scheduler(model.decoder.num_blocks, budget))
        self._model = model
        self._config = model.config
        self._tokenize = tokenize
        self._frame_seconds = model.config.frame_seconds
        self._free_slots = [slot for slot in range(model.num_slots) if slot != PADDING_SLOT]
        self._max_requests = len(self._free_slots)
        self._on_cpu = is_on_cpu(model.kernels)
        # Launches make a single frame while a listener who is about to underrun waits for the thinker's next token.
        self._single_frames_until = 0.0
        self.capabilities = Capabilities(replayable=True, context_tokens=model.decoder.context_tokens)

    def warm_up(self) -> None:
        codes = [0] + [NO_TOKEN] * (self._model.num_codebooks - 1)
        positions = np.zeros((1, 3), np.float32)
        prefill = Prefill(np.array([[0, *codes]]), np.zeros((0, 0), np.float32), positions)
        state = SlotState(DEFAULT_SAMPLING, positions[0], codes)
        self.run([TalkerInput(Span(TokenSequence([]), 0, [0, 0], [0], True), PADDING_SLOT, 0, [0], prefill, state)])

    def gauges(self) -> Mapping[str, int]:
        return {**super().gauges(), "slots_held": self._max_requests - len(self._free_slots)}

    def _take_slot(self, options: Options) -> int:
        """Check what every codec talker checks in `open`, and return the request's slot."""
        if options.speed not in (0, 1):
            raise InvalidInput("speed must be 1: this model's talker has no control of its pace")
        if not self._free_slots:
            raise Overloaded(f"the talker holds its limit of {self._max_requests} requests")
        return self._free_slots.pop()

    def _add_text(self, request: Request, text: str) -> None:
        """Tokenize as much as no later text can change."""
        request.untokenized_text += text
        check_size("the text", len(request.untokenized_text), MAX_SPEECH_CHARACTERS, "characters")
        if complete := TOKEN_BOUNDARY.match(request.untokenized_text):
            request.untokenized_text = request.untokenized_text[complete.end() :]
            request.text_tokens += self._tokenize(complete[0])

    def _replay_frames(self, job: Job[Request], codes: Sequence[int]) -> None:
        """Take over the frames of an earlier attempt, and send them again. They are prefilled with the prompt."""
        request = job.state
        context_tokens = self._model.decoder.context_tokens
        request.codes = list(codes)
        # A client may have brought these codes, so they are checked.
        has_whole_frames = len(request.codes) % request.num_codebooks == 0
        fits = len(request.prompt) + request.num_frames <= context_tokens + 1
        if not (has_whole_frames and fits and all(0 <= code < self._config.codebook_size for code in request.codes)):
            raise InvalidInput("resume: its codes are not this model's")
        if request.codes:
            job.extend_deadline(request.num_frames * self._frame_seconds)
            self._send_frames(job)

    def _limit_frames(self, job: Job[Request], max_frames: int) -> None:
        request = job.state
        request.sequence.max_tokens = min(len(request.prompt) + max_frames, self._model.decoder.context_tokens + 1)
        self._finish_if_at_limit(job)

    def _finish_if_at_limit(self, job: Job[Request]) -> None:
        request = job.state
        if len(request.prompt) + request.num_frames >= request.sequence.max_tokens:
            self._finish(job, "length")

    def has_work(self, job: Job[Request]) -> bool:
        """A request whose next frame has no text yet waits, and holds up no other."""
        request = job.state
        return bool(request.sequence.tokens) and (request.has_all_text or request.num_unscheduled_text_tokens > 0)

    def choose(self, jobs: Sequence[Job[Request]]) -> list[tuple[Job[Request], TalkerInput]]:
        can_wait = jobs[0].can_wait and time.monotonic() >= self._single_frames_until
        max_frames = FRAMES_PER_LAUNCH if can_wait and not self._on_cpu else 1
        frame_counts = [
            max_frames if job.state.has_all_text else min(max_frames, job.state.num_unscheduled_text_tokens)
            for job in jobs
        ]
        if max(frame_counts) < max_frames:  # No request has text for a whole launch, and all can wait for more.
            return []
        for job, num_frames in zip(jobs, frame_counts, strict=True):
            job.state.sequence.num_lookahead_tokens = num_frames - 1
        return super().choose(jobs)

    def _padded_text_tokens(self, request: Request, first: int, count: int) -> list[int]:
        tokens = request.text_tokens[first : first + count]
        return tokens + [self._config.text_pad_token] * (count - len(tokens))

    def _make_input(self, job: Job[Request], span: Span) -> TalkerInput:
        request = job.state
        prefill_end = span.end - 1 if span.draws_token else span.end
        prefill = self._prefill(request, span.start, prefill_end) if span.start < prefill_end else None
        if not span.draws_token:
            return TalkerInput(span, request.slot, 0, (), prefill)
        prompt_length = len(request.prompt)
        new_state = None
        if not request.is_slot_filled:
            request.is_slot_filled = True
            [position] = positions_between(request.positions, prompt_length - 1, prompt_length)
            last_codes = request.codes[-request.num_codebooks :] or request.prompt[-1, 1:].tolist()
            new_state = SlotState(request.params, position, last_codes, request.codes[:: request.num_codebooks])
        text_tokens = self._padded_text_tokens(request, request.text_index(prefill_end), 1 + span.num_draft_slots)
        return TalkerInput(span, request.slot, span.end - prompt_length, text_tokens, prefill, new_state)

    def _prefill(self, request: Request, start: int, end: int) -> Prefill:
        prompt = request.prompt
        prompt[request.text_rows, 0] = self._padded_text_tokens(request, 0, len(request.text_rows))
        inputs = prompt[start:end]
        if end > len(prompt):  # The span includes frames that are replayed, or recomputed after a preemption.
            first = max(start, len(prompt))
            width = request.num_codebooks
            frames = np.reshape(request.codes[(first - len(prompt)) * width : (end - len(prompt)) * width], (-1, width))
            text_tokens = self._padded_text_tokens(request, request.text_index(first), end - first)
            inputs = np.concatenate([inputs, np.column_stack([text_tokens, frames])])
        first_media, last_media = np.searchsorted(request.media_rows, [start, end])
        return Prefill(inputs, request.hidden[first_media:last_media], positions_between(request.positions, start, end))

    def launch(self, rows: Sequence[TalkerInput]) -> Callable[[], list[np.ndarray]]:
        return self._model.launch(rows)

    def record(self, job: Job[Request], row: TalkerInput, result: np.ndarray) -> None:
        request = job.state
        codes = result.ravel().tolist()
        first_codes = codes[:: request.num_codebooks]
        self._complete(row.span, [0] * len(first_codes))
        if self._config.eos_code in first_codes:
            request.codes += codes[: first_codes.index(self._config.eos_code) * request.num_codebooks]
            return self._finish(job, "stop")
        request.codes += codes
        job.extend_deadline(len(first_codes) * self._frame_seconds)
        self._send_or_hold_frames(job, num_new_frames=len(first_codes))
        self._finish_if_at_limit(job)

    def _send_or_hold_frames(self, job: Job[Request], num_new_frames: int) -> None:
        num_held_frames = job.state.num_frames - job.state.num_sent_frames
        held_seconds = num_held_frames * self._frame_seconds
        slack_seconds = job.slack_seconds
        margin_seconds = slack_seconds - held_seconds - MIN_BUFFER_SECONDS
        if slack_seconds < MIN_BUFFER_SECONDS:
            self._single_frames_until = time.monotonic() + slack_seconds / 2
        if self._on_cpu or held_seconds >= 2 * margin_seconds or num_held_frames >= MAX_HELD_FRAMES:
            self._send_frames(job)
        elif num_held_frames == num_new_frames:  # The first held frames start a timer, in case no more come.
            job.call_later(MAX_HOLD_FRACTION * margin_seconds, partial(self._send_frames, job))

    def _send_frames(self, job: Job[Request]) -> None:
        request = job.state
        if codes := request.codes[request.num_sent_frames * request.num_codebooks :]:
            request.num_sent_frames = request.num_frames
            job.record_for_replay(Trail(codes=codes))
            job.emit(Chunk("codes", tensors={"codes": np.array(codes).reshape(-1, request.num_codebooks)}))

    def _finish(self, job: Job[Request], reason: str) -> None:
        self._send_frames(job)
        job.finish(Finish(reason=reason))

    def release(self, job: Job[Request]) -> None:
        super().release(job)
        self._free_slots.append(job.state.slot)
