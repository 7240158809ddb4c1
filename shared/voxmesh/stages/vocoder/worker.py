"""The vocoder's worker: frames in, samples out, in chunks that follow each listener's buffer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxmesh.core.chunk import Chunk
from voxmesh.core.schema import Dim, Edge, Field, Schema
from voxmesh.core.settings import Settings
from voxmesh.runtime.worker import Job, OverlappingWorker, fill_batch
from voxmesh.v1.types_pb2 import Finish, Options


class FrameStream(ABC):
    """One request's frames, and whatever its decode must remember."""

    sample_rate: int

    @abstractmethod
    def push(self, chunk: Chunk) -> None: ...

    @abstractmethod
    def end(self) -> None:
        """No more frames will come."""

    @abstractmethod
    def ready(self) -> tuple[int, bool]:
        """How many frames can be decoded now, and whether they end an utterance."""

    @abstractmethod
    def take(self, frames: int) -> Any:
        """Move past these frames, and return the row that decodes them."""

    def close(self) -> None:
        return


class VocoderModel(ABC):
    name: str
    inputs: Edge
    voices: Sequence[str] = ()
    first_chunk_frames: int
    max_chunk_frames: int
    max_batch_frames: int
    # Its rounding depends on where chunks end. They then grow on a fixed schedule, so that a seed gives the same bytes.
    fixed_chunks = False
    # It is so much faster than real time that a long chunk is safe for any listener, and it decodes what has come.
    runs_on_gpu = False

    @abstractmethod
    def open(self, voice: str) -> FrameStream: ...

    @abstractmethod
    def decode(self, rows: Sequence[Any]) -> Sequence[np.ndarray]: ...

    def launch(self, rows: Sequence[Any]) -> Callable[[], Sequence[np.ndarray]]:
        """Start `decode`, and return what waits for it. The next launch may come first."""
        samples = self.decode(rows)
        return lambda: samples

    @abstractmethod
    def warm_up(self) -> None: ...

    def gauges(self) -> dict[str, int]:
        return {}


@dataclass
class VocoderState:
    frames: FrameStream
    frame_seconds: float = 0  # known from its first samples
    num_steps_in_flight: int = 0
    last_chunk_frames: int = 0  # that were asked for


class VocoderWorker(OverlappingWorker[VocoderState, Any]):
    outputs = Edge(audio=Schema(samples=Field("float32", Dim("samples", dynamic=True))))
    makes_speech = True

    def __init__(self, model: VocoderModel, settings: Settings) -> None:
        self._model = model
        self._max_rows = settings.rows("vocoder")
        self._max_chunk_frames = settings.max_chunk_frames or model.max_chunk_frames
        self._first_chunk_frames = min(settings.first_chunk_frames or model.first_chunk_frames, self._max_chunk_frames)
        self.model_name = model.name
        self.inputs = model.inputs
        self.voices = model.voices
        self.limits = {"max_chunk_frames": self._max_chunk_frames}

    def warm_up(self) -> None:
        self._model.warm_up()

    def gauges(self) -> dict[str, int]:
        return self._model.gauges()

    def open(self, options: Options) -> VocoderState:
        return VocoderState(self._model.open(options.voice))

    def release(self, job: Job[VocoderState]) -> None:
        job.state.frames.close()

    def has_room(self, job: Job[VocoderState]) -> bool:
        frames, ends = job.state.frames.ready()
        return frames < self._max_chunk_frames and not (frames and ends)

    def accept(self, job: Job[VocoderState], chunk: Chunk) -> None:
        job.state.frames.push(chunk)

    def end_input(self, job: Job[VocoderState]) -> None:
        job.state.frames.end()
        self._finish_if_done(job)

    def _chunk_frames(self, job: Job[VocoderState]) -> tuple[int, int]:
        """The frames that are worth waiting for, and the most to take.

        Long chunks cost less, and are safe while the listener has more audio in hand than they hold. One that has run
        dry after its first chunk is behind anyway, and gains most from whatever is ready.
        """
        frames = self._first_chunk_frames
        most = self._max_chunk_frames
        seconds = job.state.frame_seconds
        if self._model.fixed_chunks:
            frames = min(max(frames, 2 * job.state.last_chunk_frames), most)
            return frames, frames
        if job.options.batch:
            return most, most
        if self._model.runs_on_gpu and seconds:
            return 1, most
        slack = job.slack_seconds
        while seconds and frames < most and 2 * frames * seconds < slack:
            frames = min(2 * frames, most)
        return frames, most if seconds and slack < 0 else min(2 * frames, most) if seconds else frames

    def has_work(self, job: Job[VocoderState]) -> bool:
        frames, ends = job.state.frames.ready()
        return frames > 0 and (ends or frames >= self._chunk_frames(job)[0])

    def choose(self, jobs: Sequence[Job[VocoderState]]) -> list[tuple[Job[VocoderState], tuple[int, Any]]]:
        due = []
        for job in jobs:
            most = self._chunk_frames(job)[1]
            frames = min(job.state.frames.ready()[0], most)
            due.append(((job, frames, most), frames))
        batch = fill_batch(due, self._max_rows, self._model.max_batch_frames)
        for job, _, most in batch:
            job.state.num_steps_in_flight += 1
            job.state.last_chunk_frames = most
        return [(job, (frames, job.state.frames.take(frames))) for job, frames, _ in batch]

    def cost(self, row: tuple[int, Any]) -> float:
        return row[0]

    def launch(self, rows: Sequence[tuple[int, Any]]) -> Callable[[], Sequence[np.ndarray]]:
        return self._model.launch([row for _, row in rows])

    def record(self, job: Job[VocoderState], row: tuple[int, Any], result: np.ndarray) -> None:
        state = job.state
        rate = job.state.frames.sample_rate
        state.num_steps_in_flight -= 1
        state.frame_seconds = max(state.frame_seconds, len(result) / rate / row[0])
        job.extend_deadline(len(result) / rate)
        if len(result):
            job.emit(Chunk("audio", tensors={"samples": result}, sample_rate=rate))
        self._finish_if_done(job)

    def _finish_if_done(self, job: Job[VocoderState]) -> None:
        if job.input_ended and not job.state.num_steps_in_flight and job.state.frames.ready()[0] == 0:
            job.finish(Finish(reason="stop"))
