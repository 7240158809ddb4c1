"""The vocoder's worker decodes frames to samples, in chunks whose size follows each client's playback buffer."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from voxmesh.core.chunk import Chunk
from voxmesh.core.schema import Dim, Edge, Field, Schema
from voxmesh.core.settings import Settings
from voxmesh.runtime.worker import Job, OverlappingWorker, fill_batch
from voxmesh.v1.types_pb2 import Finish, Options


class FrameStream(ABC):
    """A stream holds one request's undecoded frames, and the decoder's state between chunks."""

    sample_rate: int

    @abstractmethod
    def push(self, chunk: Chunk) -> None: ...

    @abstractmethod
    def end(self) -> None:
        """Note that no more frames will come."""

    @abstractmethod
    def ready(self) -> tuple[int, bool]:
        """Return how many frames can be decoded now, and whether they end an utterance."""

    @abstractmethod
    def take(self, frames: int) -> Any:
        """Move past the next `frames` frames, and return the model's input for them."""

    def close(self) -> None:
        return


class VocoderModel(ABC):
    name: str
    inputs: Edge
    voices: Sequence[str] = ()
    first_chunk_frames: int
    max_chunk_frames: int
    max_batch_frames: int
    # A model whose rounding depends on where chunks end sets this. Its chunks then grow on a fixed schedule, so that a
    # seed always gives the same bytes.
    fixed_chunks = False
    # A model that is far faster than real time sets this, since no chunk is long enough to cause an underrun. After a
    # request's first chunk, the worker then decodes whatever has arrived and does not wait for a fuller chunk.
    decodes_on_arrival = False
    # A model that cannot split an utterance into chunks sets this. Each row is then one request's utterance, which may
    # take several steps: `decode` returns None for it, and its stream offers it again, until it is done.
    decodes_whole_utterances = False

    @abstractmethod
    def open(self, voice: str) -> FrameStream: ...

    @abstractmethod
    def decode(self, rows: Sequence[Any]) -> Sequence[np.ndarray | None]: ...

    def launch(self, rows: Sequence[Any]) -> Callable[[], Sequence[np.ndarray | None]]:
        """Start `decode`, and return a function that waits for its samples. The next launch may precede that call."""
        samples = self.decode(rows)
        return lambda: samples

    @abstractmethod
    def warm_up(self) -> None: ...

    def gauges(self) -> dict[str, int]:
        return {}


@dataclass
class VocoderState:
    stream: FrameStream
    frame_seconds: float = 0  # This is 0 until the first chunk has been decoded.
    num_steps_in_flight: int = 0
    last_max_frames: int = 0  # This is the size that the last chunk was allowed, which it may not have reached.


class VocoderInput(NamedTuple):
    num_frames: int
    model_input: Any


class VocoderWorker(OverlappingWorker[VocoderState, VocoderInput]):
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
        if model.decodes_whole_utterances:
            self.max_steps_in_flight = 1  # Only a step's result says whether its utterance needs another.
        else:
            self.limits = {"max_chunk_frames": self._max_chunk_frames}

    def warm_up(self) -> None:
        self._model.warm_up()

    def gauges(self) -> dict[str, int]:
        return self._model.gauges()

    def open(self, options: Options) -> VocoderState:
        return VocoderState(self._model.open(options.voice))

    def release(self, job: Job[VocoderState]) -> None:
        job.state.stream.close()

    def has_room(self, job: Job[VocoderState]) -> bool:
        num_frames, ends_utterance = job.state.stream.ready()
        return num_frames < self._max_chunk_frames and not (num_frames and ends_utterance)

    def accept(self, job: Job[VocoderState], chunk: Chunk) -> None:
        job.state.stream.push(chunk)

    def end_input(self, job: Job[VocoderState]) -> None:
        job.state.stream.end()
        self._finish_if_done(job)

    def _next_chunk_size(self, job: Job[VocoderState]) -> tuple[int, int]:
        """Return the frames to wait for, unless the utterance ends first, and the most frames to take.

        Long chunks cost less per frame, and are safe while the client has more audio buffered than they hold.
        """
        if self._model.decodes_whole_utterances:
            return 1, sys.maxsize
        frames = self._first_chunk_frames
        max_frames = self._max_chunk_frames
        frame_seconds = job.state.frame_seconds
        if self._model.fixed_chunks:
            frames = min(max(frames, 2 * job.state.last_max_frames), max_frames)
            return frames, frames
        if job.options.batch:
            return max_frames, max_frames
        if not frame_seconds:
            return frames, frames
        if self._model.decodes_on_arrival:
            return 1, max_frames
        slack_seconds = job.slack_seconds
        if slack_seconds < 0:  # After an underrun the client is late anyway, and gains most from all that is ready.
            return frames, max_frames
        while frames < max_frames and 2 * frames * frame_seconds < slack_seconds:
            frames = min(2 * frames, max_frames)
        return frames, min(2 * frames, max_frames)

    def has_work(self, job: Job[VocoderState]) -> bool:
        num_frames, ends_utterance = job.state.stream.ready()
        return num_frames > 0 and (ends_utterance or num_frames >= self._next_chunk_size(job)[0])

    def choose(self, jobs: Sequence[Job[VocoderState]]) -> list[tuple[Job[VocoderState], VocoderInput]]:
        candidates = []
        for job in jobs:
            _, max_frames = self._next_chunk_size(job)
            num_frames = min(job.state.stream.ready()[0], max_frames)
            candidates.append(((job, num_frames, max_frames), num_frames))
        batch = []
        for job, num_frames, max_frames in fill_batch(candidates, self._max_rows, self._model.max_batch_frames):
            job.state.num_steps_in_flight += 1
            job.state.last_max_frames = max_frames
            batch.append((job, VocoderInput(num_frames, job.state.stream.take(num_frames))))
        return batch

    def cost(self, row: VocoderInput) -> float:
        return row.num_frames

    def launch(self, rows: Sequence[VocoderInput]) -> Callable[[], Sequence[np.ndarray | None]]:
        return self._model.launch([row.model_input for row in rows])

    def record(self, job: Job[VocoderState], row: VocoderInput, result: np.ndarray | None) -> None:
        state = job.state
        state.num_steps_in_flight -= 1
        if result is None:
            return
        sample_rate = state.stream.sample_rate
        seconds = len(result) / sample_rate
        state.frame_seconds = max(state.frame_seconds, seconds / row.num_frames)
        job.extend_deadline(seconds)
        if len(result):
            job.emit(Chunk("audio", tensors={"samples": result}, sample_rate=sample_rate))
        self._finish_if_done(job)

    def _finish_if_done(self, job: Job[VocoderState]) -> None:
        if job.input_ended and not job.state.num_steps_in_flight and job.state.stream.ready()[0] == 0:
            job.finish(Finish(reason="stop"))
