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
from voxmesh.runtime.worker import Job, Worker
from voxmesh.stages.tiled_vocoder import LATENTS_EDGE
from voxmesh.text.clauses import ClauseCutter
from voxmesh.text.spoken import spoken
from voxmesh.v1.types_pb2 import Capabilities, Finish, Options, Trail, Utterance

MAX_WAITING_CLAUSES = 2


class ClauseVoice(ABC):
    """The network of one voice, up to its latent frames."""

    language: str  # such as en or en-us; English gets its numbers and abbreviations spelled out
    sample_rate: int
    frame_samples: int

    @abstractmethod
    def speak(self, text: str, clause: "Clause") -> np.ndarray | None:
        """float32 [frames, channels], or None for nothing to pronounce. `text` is the clause as it is read aloud."""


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


@dataclass
class Speech:
    voice: ClauseVoice
    seed: int
    frames_left: int | None
    speed: float
    cutter: ClauseCutter = field(default_factory=ClauseCutter)
    clauses: deque[str] = field(default_factory=deque)
    num_spoken_clauses: int = 0

    def advance(self, frames: int) -> None:
        self.clauses.popleft()
        self.num_spoken_clauses += 1
        if self.frames_left is not None:
            self.frames_left -= frames


class ClauseTalker(Worker[Speech, Clause]):
    """A step is one clause: a padded batch of them saves almost nothing, and would delay the most urgent."""

    inputs = Edge(text=NO_TENSORS)
    outputs = LATENTS_EDGE

    def __init__(self, name: str, voices: Mapping[str, ClauseVoice], takes_speed: bool) -> None:
        self._voices = voices
        self.model_name = name
        self.voices = list(voices)
        self.capabilities = Capabilities(replayable=True, takes_speed=takes_speed)

    def warm_up(self) -> None:
        self.run([Clause(voice, "Hello.", seed=0, index=0) for voice in self._voices.values()])

    def open(self, options: Options) -> Speech:
        if unused := [option.name for option, _ in options.talker.ListFields()]:
            raise InvalidInput(f"talker.{unused[0]} does not apply to {self.model_name} voices, which sample no tokens")
        voice = self._voices[choose_voice(options.voice, self.voices)]
        return Speech(voice, seed_of(options), options.max_frames or None, options.speed or 1.0)

    def has_room(self, job: Job[Speech]) -> bool:
        return len(job.state.clauses) < MAX_WAITING_CLAUSES

    def accept(self, job: Job[Speech], chunk: Chunk) -> None:
        check_size("the text", len(chunk.text), MAX_SPEECH_CHARACTERS, "characters")
        self._enqueue(job, job.state.cutter.push(chunk.text))

    def end_input(self, job: Job[Speech]) -> None:
        self._enqueue(job, job.state.cutter.flush())

    def _enqueue(self, job: Job[Speech], clauses: Sequence[str]) -> None:
        speech = job.state
        speech.clauses += clauses
        delivered = job.replay.utterances  # by an earlier attempt
        while speech.clauses and speech.num_spoken_clauses < len(delivered):
            speech.advance(delivered[speech.num_spoken_clauses].samples // speech.voice.frame_samples)
        self._finish_if_done(job)

    def choose(self, jobs: Sequence[Job[Speech]]) -> list[tuple[Job[Speech], Clause]]:
        for job in jobs:
            speech = job.state
            if speech.clauses:
                clause = Clause(speech.voice, speech.clauses[0], speech.seed, speech.num_spoken_clauses, speech.speed)
                return [(job, clause)]
        return []

    def run(self, rows: Sequence[Clause]) -> list[np.ndarray | None]:
        return [row.voice.speak(spoken(row.text, row.voice.language.startswith("en")), row) for row in rows]

    def record(self, job: Job[Speech], row: Clause, result: np.ndarray | None) -> None:
        speech = job.state
        latents = np.zeros(0) if result is None else result[: speech.frames_left]
        samples = len(latents) * speech.voice.frame_samples
        job.chose(Trail(utterances=[Utterance(characters=len("".join(row.text.split())), samples=samples)]))
        speech.advance(len(latents))
        if samples:
            job.gained(samples / speech.voice.sample_rate)
            job.emit(Chunk("latents", tensors={"latents": latents}, boundary=True))
        self._finish_if_done(job)

    def _finish_if_done(self, job: Job[Speech]) -> None:
        if job.state.frames_left == 0:
            job.finish(Finish(reason="length"))
        elif job.input_ended and not job.state.clauses:
            job.finish(Finish(reason="stop"))
