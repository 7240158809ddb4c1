"""The caller's side of a conversation: when a sound is a turn, and when that turn is over."""

import asyncio
import math
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from voxmesh.core.limits import MAX_TURN_SECONDS
from voxmesh.errors import InvalidInput
from voxmesh.media.smart_turn import WINDOW_SECONDS
from voxmesh.media.vad import FRAME_SAMPLES
from voxmesh.v1.live_pb2 import IgnoredSound, LiveEvent, Moment, TurnDetection, TurnEnd
from voxmesh.v1.types_pb2 import Media, Message, Part
from voxmesh_services.gateway.live.agreement import tokens_of
from voxmesh_services.gateway.live.endings import HOLD_MS, goes_by_meaning, needed_silence
from voxmesh_services.gateway.live.history import Entry, new_id
from voxmesh_services.gateway.live.microphone import PAUSE_MS, Microphone, Taken, to_samples
from voxmesh_services.gateway.live.overlap import OverlapJudge
from voxmesh_services.gateway.live.transcript import TurnTranscript
from voxmesh_services.gateway.live.turn_cues import DECISIVE_SCORE, audio_score, words_score
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.host.event_loop import COALESCE_SECONDS

if TYPE_CHECKING:
    from voxmesh_services.gateway.live.conversation import Conversation

LISTEN_BYTES = 32_000  # of a long piece at a time
SCORE_SECONDS = 3.0  # a turn that is not scored by then ends by silence
# A client may send nothing in place of silence. So after this long without input, the clock counts as silence.
INPUT_GAP_SECONDS = 0.25
POLL_SECONDS = 0.05
SPARE_MS_PER_CALLER = 2
MAX_SPARE_MS = 80
SILENT_SHARE = 0.2  # of the threshold


@dataclass
class Turn:
    transcript: TurnTranscript
    is_answer: bool = False  # to a question
    judge: OverlapJudge | None = None  # if it started over a reply
    id: str = field(default_factory=new_id)
    is_announced: bool = False
    num_told_words: int = 0
    # While it pauses:
    early: Entry | None = None  # the turn as it would be if this pause ended it
    score: asyncio.Task[float | None] | None = None


class Ended(NamedTuple):
    turn: Turn
    entry: Entry
    audio: Taken


class TurnTaker:
    """Every change of the audio, of a task or of the clock leads to `review`, which decides from the whole state."""

    def __init__(self, mesh: Mesh, conversation: "Conversation") -> None:
        self._mesh = mesh
        self._conversation = conversation
        self.microphone = Microphone()
        self._turn: Turn | None = None
        self._ended: Ended | None = None  # the last turn
        self._input_at = math.inf  # when the last piece was done with; infinite while one is heard
        self._input_has_ended = False
        self._timer: asyncio.TimerHandle | None = None

    def configure(self, rules: TurnDetection, rate: int) -> None:
        self._resume()
        if self.microphone.configure(rules, rate):
            self.close()
        if goes_by_meaning(rules) and "encoder" in self._mesh.settings.stages:
            self._mesh.turn_model.begin_loading()

    def close(self) -> None:
        """Forget the open turn."""
        self._resume()
        if turn := self._turn:
            turn.transcript.hold()
            if turn.judge and turn.judge.check:
                turn.judge.check.cancel()
        self._turn = None
        self._ended = None

    def clear(self) -> None:
        self.close()
        self.microphone.clear()

    def gather(self, pcm: bytes) -> bool:
        """Keep a silent caller's piece until more has come, if that is allowed. Otherwise it must go to `hear`."""
        return self.microphone.gather(pcm, self._spare_ms)

    async def hear(self, pcm: bytes) -> None:
        microphone = self.microphone
        microphone.check_room(pcm)
        self._input_at = math.inf
        try:
            for start in range(0, len(pcm), LISTEN_BYTES):
                samples = microphone.append(pcm[start : start + LISTEN_BYTES], self._spare_ms)
                for prob in await self._speech_probs(samples) if len(samples) else ():
                    await self._step(prob)
        finally:
            self._input_at = time.monotonic()
        if microphone.rules.off:
            self._turn = self._turn or Turn(self._new_transcript(), is_announced=True)
            self._turn.transcript.advance(microphone.end_ms)

    @property
    def _spare_ms(self) -> float:
        """How late speech may be noticed. Among many silent callers that saves work, and delays no reply."""
        if self._turn or self._conversation.is_talking:
            return 0
        return min(MAX_SPARE_MS, SPARE_MS_PER_CALLER * (self._mesh.held["conversations"] - 1))

    async def _speech_probs(self, samples: np.ndarray) -> list[float]:
        microphone = self.microphone
        if not microphone.speaking and microphone.room.is_all_of(samples):
            return [0.0] * (len(samples) // FRAME_SAMPLES)
        # The event loop may have held the audio, and may hold the model's answer, so the batch waits that much less.
        wait_seconds = max(0, self._spare_ms / 4000 - 2 * COALESCE_SECONDS * self._mesh.can_wait_for_input())
        probs = await self._mesh.vad.speech_probs(microphone.vad, samples, wait_seconds)
        microphone.room.learn(samples, is_silent=max(probs) < SILENT_SHARE * microphone.rules.threshold)
        return probs

    async def _step(self, speech_prob: float) -> None:
        match self.microphone.step(speech_prob):
            case "started":
                self._start()
            case "resumed":
                self._resume()
        self.review()
        # Audio may come faster than it is spoken. It then waits here, so that the turns are the same.
        while self._turn and self.microphone.silence_ms >= HOLD_MS and (task := self._awaited(self._turn)):
            await asyncio.wait([task])
            self.review()

    def _awaited(self, turn: Turn) -> asyncio.Task[Any] | None:
        task = turn.judge.check if turn.judge and not turn.is_announced else turn.score
        return task if task and not task.done() else None

    async def finish(self) -> None:
        """The input has ended, and that ends a turn."""
        microphone = self.microphone
        if microphone.speaking:
            self._input_has_ended = True
            microphone.pause_ms = microphone.pause_ms or microphone.end_ms
            self.review()
            while self._turn:
                await asyncio.sleep(POLL_SECONDS)
        self.close()

    def commit(self) -> Entry:
        """End the turn at the client's word, with all the audio that is held."""
        turn = self._turn or Turn(self._new_transcript())
        entry = turn.early or self._entry(turn, self.microphone.end_ms)
        self._hand_over(turn, entry)
        self.microphone.clear()
        return entry

    def _new_transcript(self) -> TurnTranscript:
        return TurnTranscript(self._conversation.ears, self.microphone, self._spawn)

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = self._conversation.spawn(work)
        task.add_done_callback(lambda _: self.review())
        return task

    def _start(self) -> None:
        conversation = self._conversation
        rules = self.microphone.rules
        ended = self._ended
        self._ended = None
        may_join = ended and goes_by_meaning(rules) and not rules.uninterrupted and conversation.is_unheard(ended.entry)
        if ended and may_join and self.microphone.put_back(ended.audio):
            conversation.take_back(ended.entry)
            self._turn = Turn(ended.turn.transcript, ended.turn.is_answer)
            return
        self._turn = Turn(self._new_transcript(), conversation.expects_answer)
        if goes_by_meaning(rules) and conversation.is_talking:
            self._turn.judge = OverlapJudge(conversation.ears, self.microphone, self._spawn)

    def _resume(self) -> None:
        """Drop the work that rests on the pause."""
        self._conversation.drop_early_answer()
        if turn := self._turn:
            for task in (turn.score, turn.early and turn.early.hearing):
                if task:
                    task.cancel()
            turn.score = None
            turn.early = None

    def review(self) -> None:
        turn = self._turn
        if turn and not turn.is_announced:
            self._weigh(turn)
        if turn and turn.is_announced:
            self._tell_words(turn)
            if self.microphone.speaking:
                self._follow(turn)
        if self._turn and self.microphone.pause_ms and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(POLL_SECONDS, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self.review()

    @property
    def _silence_ms(self) -> float:
        microphone = self.microphone
        if not (microphone.pause_ms and goes_by_meaning(microphone.rules)):
            return microphone.silence_ms
        return microphone.silence_ms + 1000 * max(0, time.monotonic() - self._input_at - INPUT_GAP_SECONDS)

    @property
    def _is_too_long(self) -> bool:
        return self.microphone.now_ms - self.microphone.start_ms > 1000 * MAX_TURN_SECONDS

    def _weigh(self, turn: Turn) -> None:
        """Clients stop their player at `speech_started`. So it waits until a sound is known to be a turn."""
        conversation = self._conversation
        overlap = (
            turn.judge.poll(is_quiet=self._silence_ms >= PAUSE_MS or self._input_has_ended)
            if turn.judge
            else "interruption"
        )
        if overlap == "acknowledgement" and (turn.is_answer or not conversation.is_talking):
            overlap = "interruption"
        is_over = self._silence_ms >= HOLD_MS or self._input_has_ended
        if self._is_too_long or (overlap == "interruption" and not conversation.is_protected):
            turn.is_announced = True
            conversation.emit(LiveEvent(speech_started=Moment(item_id=turn.id, ms=int(self.microphone.start_ms))))
            conversation.yield_to_caller()
        elif turn.judge and overlap and overlap != "interruption" and is_over:
            transcript = turn.judge.transcript if overlap == "acknowledgement" else ""
            conversation.emit(LiveEvent(ignored=IgnoredSound(reason=overlap, transcript=transcript)))
            self.close()
            self.microphone.clear(self.microphone.now_ms)

    def _tell_words(self, turn: Turn) -> None:
        if fresh := turn.transcript.settled[turn.num_told_words :]:
            self._conversation.tell_words(turn.id, fresh, is_first=not turn.num_told_words)
            turn.num_told_words += len(fresh)

    def _follow(self, turn: Turn) -> None:
        microphone = self.microphone
        if self._input_has_ended or self._is_too_long:
            return self._end(turn, "input_ended" if self._input_has_ended else "too_long")
        if not microphone.pause_ms:
            turn.transcript.advance(microphone.now_ms)
        elif not turn.early:
            self._start_early(turn)
        if goes_by_meaning(microphone.rules):
            if turn.early and not turn.score and self._silence_ms >= PAUSE_MS:
                end_ms = min(microphone.now_ms, microphone.pause_ms + PAUSE_MS)
                pcm = microphone.pcm(max(microphone.start_ms, end_ms - 1000 * WINDOW_SECONDS), end_ms)
                turn.score = self._spawn(self._score(turn, turn.early, pcm))
            if not (turn.score and turn.score.done()):
                return
        score = turn.score.result() if turn.score else None
        reason, needed_ms = needed_silence(microphone.rules, score, self._conversation.early_answer_is_ready)
        if self._silence_ms >= needed_ms:
            self._end(turn, reason)

    def _start_early(self, turn: Turn) -> None:
        """Most pauses end the turn. So its hearing and its reply run during the silence that proves it."""
        microphone = self.microphone
        turn.early = self._entry(turn, microphone.pause_ms)
        self._conversation.answer_early(turn.early)

    async def _score(self, turn: Turn, entry: Entry, pcm: bytes) -> float | None:
        model = self._mesh.turn_model
        if not await model.is_ready():
            return None
        try:
            async with asyncio.timeout(SCORE_SECONDS):
                if entry.hearing:  # first, since the reply waits for it and it can use every core
                    await asyncio.wait([entry.hearing])
                tokens = tokens_of(entry.words or ())
                score = words_score(entry.text, tokens[-1].logprob if tokens else 0, turn.is_answer)
                if abs(score) < DECISIVE_SCORE:
                    score += audio_score(await model.finished_prob(to_samples(pcm), self.microphone.rate))
        except TimeoutError:
            return None
        return score

    def _entry(self, turn: Turn, end_ms: float) -> Entry:
        if not (clip := self.microphone.clip(self.microphone.start_ms, end_ms)):
            raise InvalidInput("there is no audio to commit")
        entry = Entry(Message(role="user", parts=[Part(media=Media(kind="audio", file=clip))]), turn.id)
        entry.last_pass = turn.transcript.last_pass(end_ms)
        self._conversation.begin_hearing(entry)
        return entry

    def _hand_over(self, turn: Turn, entry: Entry) -> None:
        self._tell_words(turn)
        entry.num_told_words = turn.num_told_words
        turn.early = None
        self._turn = None
        if turn.score:
            turn.score.cancel()

    def _end(self, turn: Turn, reason: str) -> None:
        microphone = self.microphone
        end = TurnEnd(reason=reason, silence_ms=int(self._silence_ms))
        self._conversation.emit(LiveEvent(speech_stopped=Moment(item_id=turn.id, ms=int(microphone.now_ms), end=end)))
        entry = turn.early or self._entry(turn, microphone.pause_ms or microphone.now_ms)
        self._hand_over(turn, entry)
        audio = microphone.take()
        self._ended = None if reason == "too_long" else Ended(turn, entry, audio)
        self._conversation.answer_turn(entry)
