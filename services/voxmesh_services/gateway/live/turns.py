"""The caller's side of a conversation: when a sound is a turn, and when that turn is over."""

import asyncio
import math
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from voxmesh.core.limits import MAX_TURN_SECONDS
from voxmesh.errors import InvalidInput
from voxmesh.media.smart_turn import WINDOW_SECONDS
from voxmesh.media.vad import FRAME_SAMPLES
from voxmesh.v1.live_pb2 import IgnoredSound, LiveEvent, Moment, TurnDetection, TurnEnd
from voxmesh.v1.types_pb2 import Media, Message, Part, Signal
from voxmesh_services.gateway.live.agreement import tokens_of
from voxmesh_services.gateway.live.endpointing import MAX_REPLY_WAIT_MS, is_semantic, required_silence
from voxmesh_services.gateway.live.history import Entry, new_id
from voxmesh_services.gateway.live.input_buffer import PAUSE_MS, InputBuffer, TurnAudio, to_samples
from voxmesh_services.gateway.live.overlap import OverlapClassifier
from voxmesh_services.gateway.live.tasks import Spawn
from voxmesh_services.gateway.live.transcriber import LiveTranscriber
from voxmesh_services.gateway.live.turn_cues import DECISIVE_SCORE, audio_score, has_stop_word, words_score
from voxmesh_services.gateway.live.turn_events import AssistantState, TurnEvents
from voxmesh_services.gateway.live.turn_transcript import TurnTranscript
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.host.event_loop import COALESCE_SECONDS

SCORE_TIMEOUT_SECONDS = 3.0  # a turn that is not scored by then ends by silence
# A client may send nothing in place of silence. So after this long without input, the clock counts as silence.
INPUT_GAP_SECONDS = 0.25
POLL_SECONDS = 0.05
VAD_DELAY_MS_PER_CALLER = 2
MAX_VAD_DELAY_MS = 80
BACKGROUND_FRACTION = 0.2  # audio whose speech probability is under this fraction of the threshold is background


@dataclass
class OpenTurn:
    transcript: TurnTranscript
    is_answer: bool = False  # the assistant had just asked a question
    overlap: OverlapClassifier | None = None  # set if the sound started while the assistant was talking
    previous: "EndedTurn | None" = None  # the turn that this sound continues, if it interrupts that turn's reply
    id: str = field(default_factory=new_id)
    is_announced: bool = False  # the client has been sent `speech_started`
    num_sent_words: int = 0
    # These two are set during a pause.
    provisional: Entry | None = None  # the turn as it would be if this pause ended it
    score: asyncio.Task[float | None] | None = None


class EndedTurn(NamedTuple):
    turn: OpenTurn
    entry: Entry
    audio: TurnAudio


class TurnDetector:
    """Every change of the audio, of a task or of the clock leads to `update`, which decides from the whole state."""

    def __init__(
        self, mesh: Mesh, transcriber: LiveTranscriber, events: TurnEvents, assistant: AssistantState, spawn: Spawn
    ) -> None:
        self._mesh = mesh
        self._transcriber = transcriber
        self._events = events
        self._assistant = assistant
        self._spawn_task = spawn
        self.buffer = InputBuffer()
        self._turn: OpenTurn | None = None
        self._last_turn: EndedTurn | None = None
        self._last_input_at = math.inf  # when the last chunk had been processed; infinite while one is in process
        self._input_has_ended = False
        self._timer: asyncio.TimerHandle | None = None

    def configure(self, rules: TurnDetection, rate: int) -> None:
        self._cancel_pause()
        if self.buffer.configure(rules, rate):
            if self._turn:
                self._events.emit(LiveEvent(cleared=Signal()))
            self.reset()
        if is_semantic(rules) and "encoder" in self._mesh.settings.stages:
            self._mesh.turn_model.begin_loading()

    def reset(self) -> None:
        """Forget the open turn."""
        self._cancel_pause()
        if turn := self._turn:
            turn.transcript.cancel_partial_pass()
            if turn.overlap and turn.overlap.check:
                turn.overlap.check.cancel()
        self._turn = None
        self._last_turn = None

    def may_be_interrupting(self) -> bool:
        """Whether a sound has started over a reply, and is not yet known to be harmless."""
        turn = self._turn
        if not turn:
            return self.buffer.is_at_onset
        return bool(turn.overlap and not turn.is_announced and not turn.overlap.has_checked_whole_sound)

    def clear(self) -> None:
        self.reset()
        self.buffer.clear()

    def try_defer(self, pcm: bytes) -> bool:
        """Buffer a silent caller's chunk until more has come. If this returns False, pass the chunk to `append`."""
        return self.buffer.try_defer(pcm, self._vad_delay_ms)

    async def append(self, pcm: bytes) -> None:
        buffer = self.buffer
        self._last_input_at = math.inf
        try:
            samples = buffer.append(pcm, self._vad_delay_ms)
            for prob in await self._speech_probs(samples) if len(samples) else ():
                await self._step(prob)
        finally:
            self._last_input_at = time.monotonic()
        if buffer.rules.off:
            self._turn = self._turn or OpenTurn(self._new_transcript(), is_announced=True)
            self._turn.transcript.advance(buffer.end_ms)

    @property
    def _vad_delay_ms(self) -> float:
        """How late speech may be noticed. Among many silent callers that saves work, and delays no reply."""
        if self._turn or self._assistant.is_talking:
            return 0
        return min(MAX_VAD_DELAY_MS, VAD_DELAY_MS_PER_CALLER * (self._mesh.limits.num_active["conversations"] - 1))

    async def _speech_probs(self, samples: np.ndarray) -> list[float]:
        buffer = self.buffer
        if not buffer.speaking and buffer.noise_floor.is_background(samples):
            return [0.0] * (len(samples) // FRAME_SAMPLES)
        # A batch may wait for a quarter of the allowed delay. A coalescing event loop may already have held the audio,
        # and may hold the result, so that time is taken off.
        loop_delay_seconds = 2 * COALESCE_SECONDS if self._mesh.limits.can_coalesce_input() else 0
        wait_seconds = max(0, self._vad_delay_ms / 1000 / 4 - loop_delay_seconds)
        probs = await self._mesh.vad.speech_probs(buffer.vad, samples, wait_seconds)
        buffer.noise_floor.observe(samples, is_silent=max(probs) < BACKGROUND_FRACTION * buffer.rules.threshold)
        return probs

    async def _step(self, speech_prob: float) -> None:
        match self.buffer.step(speech_prob):
            case "started":
                self._open_turn()
            case "resumed":
                self._cancel_pause()
        self.update()
        # Audio may come faster than it is spoken. It then waits here, so that turns do not depend on its pace.
        while self._turn and self.buffer.silence_ms >= MAX_REPLY_WAIT_MS and (task := self._blocking_task(self._turn)):
            await asyncio.wait([task])
            self.update()

    def _blocking_task(self, turn: OpenTurn) -> asyncio.Task[Any] | None:
        task = turn.overlap.check if turn.overlap and not turn.is_announced else turn.score
        return task if task and not task.done() else None

    async def finish(self) -> None:
        """The input has ended, and that ends a turn."""
        buffer = self.buffer
        if buffer.speaking:
            self._input_has_ended = True
            buffer.pause_ms = buffer.pause_ms or buffer.end_ms
            self.update()
            while self._turn:
                await asyncio.sleep(POLL_SECONDS)
        self.reset()

    def commit(self) -> Entry:
        """End the turn at the client's request, with all the audio that is held."""
        turn = self._turn or OpenTurn(self._new_transcript())
        entry = turn.provisional or self._make_entry(turn, self.buffer.end_ms)
        self._close_turn(turn, entry)
        self.buffer.clear()
        return entry

    def _new_transcript(self) -> TurnTranscript:
        return TurnTranscript(self._transcriber, self.buffer, self._spawn)

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = self._spawn_task(work)
        task.add_done_callback(lambda _: self.update())
        return task

    def _open_turn(self) -> None:
        rules = self.buffer.rules
        ended = self._last_turn
        self._last_turn = None
        turn = self._turn = OpenTurn(self._new_transcript(), self._assistant.expects_answer)
        if not is_semantic(rules):
            return
        turn.previous = None if rules.uninterrupted else ended
        if not self._assistant.has_sent_output and self._try_join(turn):
            return
        if self._assistant.is_talking:
            turn.overlap = OverlapClassifier(self._transcriber, self.buffer, self._spawn)

    def _try_join(self, turn: OpenTurn) -> bool:
        """Take the previous turn and its reply back, since the caller was only pausing."""
        ended = turn.previous
        turn.previous = None
        if not (ended and self._assistant.can_retract(ended.entry) and self.buffer.put_back(ended.audio)):
            return False
        turn.transcript = ended.turn.transcript
        turn.is_answer = ended.turn.is_answer
        self._events.on_turn_reopened(ended.entry)
        return True

    def _cancel_pause(self) -> None:
        """Cancel the work that was started for the pause."""
        self._events.on_pause_cancelled()
        if turn := self._turn:
            for task in (turn.score, turn.provisional and turn.provisional.encoding):
                if task:
                    task.cancel()
            turn.score = None
            turn.provisional = None

    def update(self) -> None:
        turn = self._turn
        if turn and not turn.is_announced:
            self._announce_or_ignore(turn)
        if turn and turn.is_announced:
            self._send_words(turn)
            if self.buffer.speaking:
                self._advance(turn)
        if self._turn and self.buffer.pause_ms and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(POLL_SECONDS, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self.update()

    @property
    def _silence_ms(self) -> float:
        buffer = self.buffer
        if not (buffer.pause_ms and is_semantic(buffer.rules)):
            return buffer.silence_ms
        return buffer.silence_ms + 1000 * max(0, time.monotonic() - self._last_input_at - INPUT_GAP_SECONDS)

    @property
    def _is_too_long(self) -> bool:
        return self.buffer.now_ms - self.buffer.start_ms > 1000 * MAX_TURN_SECONDS

    def _announce_or_ignore(self, turn: OpenTurn) -> None:
        """Clients stop their player at `speech_started`. So that event waits until a sound is known to be a turn."""
        is_quiet = self._silence_ms >= PAUSE_MS or self._input_has_ended
        verdict = turn.overlap.poll(is_quiet) if turn.overlap else "interruption"
        if verdict == "acknowledgement" and (turn.is_answer or not self._assistant.is_talking):
            verdict = "interruption"
        is_over = self._silence_ms >= MAX_REPLY_WAIT_MS or self._input_has_ended
        if self._is_too_long or (verdict == "interruption" and not self._assistant.is_uninterruptible):
            turn.is_announced = True
            if turn.overlap and not (turn.is_answer or has_stop_word(turn.overlap.transcript)):
                self._try_join(turn)
            turn.previous = None
            self._events.emit(LiveEvent(speech_started=Moment(item_id=turn.id, ms=int(self.buffer.start_ms))))
            self._events.on_turn_started()
        elif turn.overlap and verdict and verdict != "interruption" and is_over:
            transcript = turn.overlap.transcript if verdict == "acknowledgement" else ""
            self._events.emit(LiveEvent(ignored=IgnoredSound(reason=verdict, transcript=transcript)))
            self.reset()
            self.buffer.clear(self.buffer.now_ms)

    def _send_words(self, turn: OpenTurn) -> None:
        if unsent := turn.transcript.confirmed[turn.num_sent_words :]:
            self._events.on_words(turn.id, unsent, is_first=not turn.num_sent_words)
            turn.num_sent_words += len(unsent)

    def _advance(self, turn: OpenTurn) -> None:
        buffer = self.buffer
        if self._input_has_ended or self._is_too_long:
            return self._end(turn, "input_ended" if self._input_has_ended else "too_long")
        if not buffer.pause_ms:
            turn.transcript.advance(buffer.now_ms)
        elif not turn.provisional:
            self._begin_pause(turn)
        if is_semantic(buffer.rules):
            if turn.provisional and not turn.score and self._silence_ms >= PAUSE_MS:
                end_ms = min(buffer.now_ms, buffer.pause_ms + PAUSE_MS)
                pcm = buffer.pcm(max(buffer.start_ms, end_ms - 1000 * WINDOW_SECONDS), end_ms)
                turn.score = self._spawn(self._score(turn, turn.provisional, pcm))
            if not (turn.score and turn.score.done()):
                return
        score = turn.score.result() if turn.score else None
        reason, required_ms = required_silence(buffer.rules, score, self._assistant.speculative_reply_is_ready)
        if self._silence_ms >= required_ms:
            self._end(turn, reason)

    def _begin_pause(self, turn: OpenTurn) -> None:
        """Most pauses end the turn. So its transcription and its reply run during the silence that confirms it."""
        turn.provisional = self._make_entry(turn, self.buffer.pause_ms)
        self._events.on_pause(turn.provisional)

    async def _score(self, turn: OpenTurn, entry: Entry, pcm: bytes) -> float | None:
        model = self._mesh.turn_model
        if not await model.is_ready():
            return None
        try:
            async with asyncio.timeout(SCORE_TIMEOUT_SECONDS):
                if entry.encoding:  # encoding goes first, since the reply waits for it and it can use every core
                    await asyncio.wait([entry.encoding])
                tokens = tokens_of(entry.words or ())
                score = words_score(entry.text, tokens[-1].logprob if tokens else 0, turn.is_answer)
                if abs(score) < DECISIVE_SCORE:
                    score += audio_score(await model.finished_prob(to_samples(pcm), self.buffer.rate))
        except TimeoutError:
            return None
        return score

    def _make_entry(self, turn: OpenTurn, end_ms: float) -> Entry:
        if not (clip := self.buffer.clip(self.buffer.start_ms, end_ms)):
            raise InvalidInput("there is no audio to commit")
        entry = Entry(Message(role="user", parts=[Part(media=Media(kind="audio", file=clip))]), turn.id)
        entry.final_pass = turn.transcript.final_pass(end_ms)
        self._transcriber.start_encoding(entry)
        return entry

    def _close_turn(self, turn: OpenTurn, entry: Entry) -> None:
        self._send_words(turn)
        entry.num_sent_words = turn.num_sent_words
        turn.provisional = None
        self._turn = None
        if turn.score:
            turn.score.cancel()

    def _end(self, turn: OpenTurn, reason: str) -> None:
        buffer = self.buffer
        end = TurnEnd(reason=reason, silence_ms=int(self._silence_ms))
        self._events.emit(LiveEvent(speech_stopped=Moment(item_id=turn.id, ms=int(buffer.now_ms), end=end)))
        entry = turn.provisional or self._make_entry(turn, buffer.pause_ms or buffer.now_ms)
        self._close_turn(turn, entry)
        audio = buffer.take()
        self._last_turn = None if reason == "too_long" else EndedTurn(turn, entry, audio)
        self._events.on_turn_ended(entry)
