"""The cascade's talker: streamed text to Piper's latent frames, a clause at a time."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from voxmesh.core import draws
from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import MAX_SPEECH_CHARACTERS, check_size, choose_voice
from voxmesh.core.schema import NO_TENSORS, Edge
from voxmesh.errors import InvalidInput
from voxmesh.kernels import Kernels
from voxmesh.kernels.sampler import seed_of
from voxmesh.models.piper.phonemes import phoneme_ids
from voxmesh.models.piper.vits import Vits
from voxmesh.models.piper.voice import LATENTS_EDGE, load_voices
from voxmesh.runtime.worker import Job, Worker
from voxmesh.text.clauses import ClauseCutter
from voxmesh.text.spoken import spoken
from voxmesh.v1.types_pb2 import Finish, Options, Trail, Utterance

MAX_PHONEME_IDS = 1024  # in one pass, since attention is quadratic and a short text can spell a long number


@dataclass
class Speech:
    model: Vits
    seed: int
    frames_left: int | None
    speed: float
    cutter: ClauseCutter = field(default_factory=ClauseCutter)
    clauses: deque[str] = field(default_factory=deque)
    spoken_clauses: int = 0


@dataclass
class Clause:
    model: Vits
    text: str
    seed: int
    index: int
    speed: float = 1.0


class PiperTalker(Worker[Speech, Clause]):
    """A step is one clause: a padded batch of them saves almost nothing, and would delay the most urgent."""

    model_name = "piper"
    inputs = Edge(text=NO_TENSORS)
    outputs = LATENTS_EDGE

    def __init__(self, sources: Sequence[str], kernels: Kernels) -> None:
        self._models = load_voices(sources, lambda voice: Vits(voice, kernels))
        self.voices, self.limits = list(self._models), {"speed": 4}

    def warm_up(self) -> None:
        self.run([Clause(model, "Hello.", 0, 0) for model in self._models.values()])

    def open(self, options: Options) -> Speech:
        if unused := [option.name for option, _ in options.talker.ListFields()]:
            raise InvalidInput(f"talker.{unused[0]} does not apply to Piper voices, which sample no tokens")
        model = self._models[choose_voice(options.voice, self.voices)]
        return Speech(model, seed_of(options), options.max_frames or None, options.speed or 1.0)

    def has_room(self, job: Job[Speech]) -> bool:
        return len(job.state.clauses) < 2

    def accept(self, job: Job[Speech], chunk: Chunk) -> None:
        check_size("the text", len(chunk.text), MAX_SPEECH_CHARACTERS, "characters")
        self._queue(job, job.state.cutter.push(chunk.text))

    def end_input(self, job: Job[Speech]) -> None:
        self._queue(job, job.state.cutter.flush())

    def _queue(self, job: Job[Speech], clauses: Sequence[str]) -> None:
        speech, heard = job.state, job.replay.utterances
        speech.clauses += clauses
        while speech.clauses and speech.spoken_clauses < len(heard):
            self._move_on(speech, heard[speech.spoken_clauses].samples // speech.model.frame_samples)
        self._finish_if_done(job)

    def _move_on(self, speech: Speech, frames: int) -> None:
        speech.clauses.popleft()
        speech.spoken_clauses += 1
        if speech.frames_left is not None:
            speech.frames_left -= frames

    def choose(self, jobs: Sequence[Job[Speech]]) -> list[tuple[Job[Speech], Clause]]:
        for job in jobs:
            if (speech := job.state).clauses:
                return [
                    (job, Clause(speech.model, speech.clauses[0], speech.seed, speech.spoken_clauses, speech.speed))
                ]
        return []

    def run(self, rows: Sequence[Clause]) -> list[np.ndarray | None]:
        return [_speak(clause) for clause in rows]

    def record(self, job: Job[Speech], row: Clause, result: np.ndarray | None) -> None:
        speech = job.state
        latents = np.zeros(0) if result is None else result[: speech.frames_left]
        samples = len(latents) * speech.model.frame_samples
        job.chose(Trail(utterances=[Utterance(characters=len("".join(row.text.split())), samples=samples)]))
        self._move_on(speech, len(latents))
        if samples:
            job.gained(samples / speech.model.sample_rate)
            job.emit(Chunk("latents", tensors={"latents": latents}, boundary=True))
        self._finish_if_done(job)

    def _finish_if_done(self, job: Job[Speech]) -> None:
        if job.state.frames_left == 0:
            job.finish(Finish(reason="length"))
        elif job.input_ended and not job.state.clauses:
            job.finish(Finish(reason="stop"))


def _speak(clause: Clause) -> np.ndarray | None:
    english = clause.model.config["espeak"]["voice"].startswith("en")
    ids = phoneme_ids(spoken(clause.text, english), clause.model.config)
    passes = [
        clause.model(
            ids[start : start + MAX_PHONEME_IDS],
            lambda *shape: torch.from_numpy(draws.normal(clause.seed, draws.Stream.DURATIONS, clause.index, *shape)),
            lambda *shape: torch.from_numpy(draws.normal(clause.seed, draws.Stream.LATENTS, clause.index, *shape)),
            clause.speed,
        )
        for start in range(0, len(ids), MAX_PHONEME_IDS)
    ]
    return torch.cat(passes).cpu().numpy() if passes else None
