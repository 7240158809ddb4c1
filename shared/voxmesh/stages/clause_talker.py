"""The talker of every voice that speaks a clause at a time: streamed text in, latent frames out."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from voxmesh.core import draws
from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import MAX_SPEECH_CHARACTERS, check_size, choose_voice
from voxmesh.core.sampling import seed_of
from voxmesh.core.schema import NO_TENSORS, Edge
from voxmesh.errors import InvalidInput
from voxmesh.runtime.resumable import Parts, Resumable
from voxmesh.runtime.worker import Job, Worker
from voxmesh.stages.span_vocoder import LATENTS_EDGE
from voxmesh.text.clauses import ClauseCutter
from voxmesh.text.spoken import spoken
from voxmesh.v1.types_pb2 import Capabilities, Finish, Options, Trail, Utterance

MAX_WAITING_CLAUSES = 2
STEP_SECONDS = 0.04
CUT_CHARACTERS = 500  # of one request's text at a time, since the event loop does it


class ClauseVoice(ABC):
    """The network of one voice, up to its latent frames."""

    language: str  # such as en or en-us; English gets its numbers and abbreviations spelled out
    sample_rate: int
    frame_samples: int

    @abstractmethod
    def speak(self, text: str, clause: "Clause") -> Parts[np.ndarray | None]:
        """Return float32 [frames, channels], or None for nothing to pronounce. `text` is the clause as it is read.

        It is a generator. Yield between layers, so that a long clause can give way to other requests.
        """


@dataclass
class Clause:
    voice: ClauseVoice
    text: str
    seed: int
    index: int  # in its reply
    speed: float = 1.0

    def noise(self, stream: draws.Stream, *shape: int) -> np.ndarray:
        """Standard normal draws that depend on the seed and the clause's place alone, so that a reply can resume."""
        return draws.normal(self.seed, stream, self.index, *shape)

    def latents(self) -> Parts[np.ndarray | None]:
        return (yield from self.voice.speak(spoken(self.text, self.voice.language.startswith("en")), self))


Row = Resumable[np.ndarray | None] | None  # None is a step that only cuts more of the text


@dataclass
class Speech:
    voice: ClauseVoice
    seed: int
    frames_left: int | None
    speed: float
    cutter: ClauseCutter = field(default_factory=ClauseCutter)
    clauses: deque[str] = field(default_factory=deque)
    uncut: str = ""
    num_spoken_clauses: int = 0
    speaking: Row = None  # the first of `clauses`, once it is begun

    def advance(self, frames: int) -> None:
        self.speaking = None
        self.clauses.popleft()
        self.num_spoken_clauses += 1
        if self.frames_left is not None:
            self.frames_left -= frames


class ClauseTalker(Worker[Speech, Row]):
    """A step is one clause, or STEP_SECONDS of it. A padded batch saves almost nothing, and delays the most urgent."""

    inputs = Edge(text=NO_TENSORS)
    outputs = LATENTS_EDGE
    makes_speech = True

    def __init__(self, name: str, voices: Mapping[str, ClauseVoice], takes_speed: bool) -> None:
        self._voices = voices
        self.model_name = name
        self.voices = list(voices)
        self.capabilities = Capabilities(replayable=True, takes_speed=takes_speed)

    def warm_up(self) -> None:
        for voice in self._voices.values():
            row = Resumable(Clause(voice, "Hello.", seed=0, index=0).latents())
            while not row.done:
                self.run([row])

    def open(self, options: Options) -> Speech:
        if unused := [option.name for option, _ in options.talker.ListFields()]:
            raise InvalidInput(f"talker.{unused[0]} does not apply to {self.model_name} voices, which sample no tokens")
        voice = self._voices[choose_voice(options.voice, self.voices)]
        return Speech(voice, seed_of(options), options.max_frames or None, options.speed or 1.0)

    def has_room(self, job: Job[Speech]) -> bool:
        return not job.state.uncut and len(job.state.clauses) < MAX_WAITING_CLAUSES

    def accept(self, job: Job[Speech], chunk: Chunk) -> None:
        check_size("the text", len(chunk.text), MAX_SPEECH_CHARACTERS, "characters")
        job.state.uncut = chunk.text
        self._cut(job)

    def end_input(self, job: Job[Speech]) -> None:
        self._cut(job)

    def _cut(self, job: Job[Speech]) -> None:
        speech = job.state
        if len(speech.clauses) < MAX_WAITING_CLAUSES:
            speech.clauses += speech.cutter.push(speech.uncut[:CUT_CHARACTERS])
            speech.uncut = speech.uncut[CUT_CHARACTERS:]
        if job.input_ended and not speech.uncut:
            speech.clauses += speech.cutter.flush()
        delivered = job.replay.utterances  # by an earlier attempt
        while speech.clauses and speech.num_spoken_clauses < len(delivered):
            speech.advance(delivered[speech.num_spoken_clauses].samples // speech.voice.frame_samples)
        self._finish_if_done(job)

    def has_work(self, job: Job[Speech]) -> bool:
        return bool(job.state.clauses or job.state.uncut)

    def choose(self, jobs: Sequence[Job[Speech]]) -> list[tuple[Job[Speech], Row]]:
        speech = jobs[0].state
        if speech.clauses and speech.speaking is None:
            clause = Clause(speech.voice, speech.clauses[0], speech.seed, speech.num_spoken_clauses, speech.speed)
            speech.speaking = Resumable(clause.latents())
        return [(jobs[0], speech.speaking)]

    def run(self, rows: Sequence[Row]) -> list[None]:
        for row in filter(None, rows):
            row.advance(STEP_SECONDS)
        return [None] * len(rows)

    def record(self, job: Job[Speech], row: Row, result: None) -> None:
        if row and row.done:
            self._send(job, row.result)
        self._cut(job)

    def _send(self, job: Job[Speech], result: np.ndarray | None) -> None:
        speech = job.state
        latents = np.zeros(0) if result is None else result[: speech.frames_left]
        samples = len(latents) * speech.voice.frame_samples
        job.chose(Trail(utterances=[Utterance(characters=len("".join(speech.clauses[0].split())), samples=samples)]))
        speech.advance(len(latents))
        if samples:
            job.gained(samples / speech.voice.sample_rate)
            job.emit(Chunk("latents", tensors={"latents": latents}, boundary=True))

    def _finish_if_done(self, job: Job[Speech]) -> None:
        if job.state.frames_left == 0:
            job.finish(Finish(reason="length"))
        elif job.input_ended and not (job.state.clauses or job.state.uncut):
            job.finish(Finish(reason="stop"))
