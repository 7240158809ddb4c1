"""Kokoro as the vocoder stage."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import check_pause
from voxmesh.errors import InvalidInput
from voxmesh.kernels import Kernels
from voxmesh.models.kokoro.edge import PROSODY_EDGE
from voxmesh.models.kokoro.files import Files
from voxmesh.models.kokoro.istftnet import FRAME_SAMPLES, SAMPLE_RATE, IstftNet
from voxmesh.models.kokoro.layers import Graph
from voxmesh.models.kokoro.prosody import Prosody
from voxmesh.runtime.resumable import Parts, Resumable, run_to_end
from voxmesh.runtime.worker import Job, Worker
from voxmesh.stages.declaration import LoadContext
from voxmesh.stages.vocoder.worker import VocoderWorker
from voxmesh.v1.types_pb2 import Finish, Options

STEP_SECONDS = 0.05
FADE_SAMPLES = 120  # at both cuts, so that neither clicks
KokoroInput = Resumable[np.ndarray]


@dataclass
class VocoderState:
    decoding: KokoroInput | None = None


class KokoroVocoder(Worker[VocoderState, KokoroInput]):
    """A step is STEP_SECONDS of the most urgent utterance. It is thousands of rows, so it fills the cores alone."""

    model_name = "kokoro"
    inputs = PROSODY_EDGE
    outputs = VocoderWorker.outputs
    makes_speech = True

    def __init__(self, files: Files, kernels: Kernels) -> None:
        self._kernels = kernels
        self.network = IstftNet(Graph(files.file("onnx/model.onnx"), kernels))

    def warm_up(self) -> None:
        shapes = {"frames": (8, 512), "curves": (8, 2, 2), "style": (128,)}
        tensors = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        run_to_end(self.decode(Chunk("prosody", tensors={**tensors, "kept": np.array([0, 8])})))

    def open(self, options: Options) -> VocoderState:
        return VocoderState()

    def has_room(self, job: Job[VocoderState]) -> bool:
        return job.state.decoding is None

    def accept(self, job: Job[VocoderState], chunk: Chunk) -> None:
        check_pause(chunk.pause_frames * FRAME_SAMPLES / SAMPLE_RATE)
        if chunk.kind == "prosody":
            start, end = chunk.tensors["kept"]
            if not start < end <= len(chunk.tensors["frames"]):
                raise InvalidInput(f"field 'kept': {start} to {end} is no range of the frames")
        job.state.decoding = Resumable(self.decode(chunk))

    def decode(self, chunk: Chunk) -> Parts[np.ndarray]:
        pause = np.zeros(chunk.pause_frames * FRAME_SAMPLES, np.float32)
        if chunk.kind == "pause":
            return pause
        frames, curves, style = (
            self._kernels.place(torch.tensor(chunk.tensors[n])) for n in ("frames", "curves", "style")
        )
        samples = yield from self.network(Prosody(frames, curves[:, 0].flatten(), curves[:, 1].flatten()), style[None])
        start, end = chunk.tensors["kept"] * FRAME_SAMPLES
        kept = samples[start:end].cpu().numpy()
        fade = np.linspace(0, 1, FADE_SAMPLES, dtype=np.float32)
        kept[:FADE_SAMPLES] *= fade
        kept[-FADE_SAMPLES:] *= fade[::-1]
        return np.concatenate([kept, pause])

    def end_input(self, job: Job[VocoderState]) -> None:
        self._finish_if_done(job)

    def has_work(self, job: Job[VocoderState]) -> bool:
        return job.state.decoding is not None

    def choose(self, jobs: Sequence[Job[VocoderState]]) -> list[tuple[Job[VocoderState], KokoroInput]]:
        row = jobs[0].state.decoding
        assert row is not None
        return [(jobs[0], row)]

    def run(self, rows: Sequence[KokoroInput]) -> list[None]:
        for row in rows:
            row.advance(STEP_SECONDS)
        return [None] * len(rows)

    def record(self, job: Job[VocoderState], row: KokoroInput, result: None) -> None:
        if not row.done:
            return
        job.state.decoding = None
        if len(row.result):
            job.extend_deadline(len(row.result) / SAMPLE_RATE)
            job.emit(Chunk("audio", tensors={"samples": row.result}, sample_rate=SAMPLE_RATE))
        self._finish_if_done(job)

    def _finish_if_done(self, job: Job[VocoderState]) -> None:
        if job.input_ended and job.state.decoding is None:
            job.finish(Finish(reason="stop"))


def load(context: LoadContext) -> KokoroVocoder:
    return KokoroVocoder(Files(context.sources), context.kernels)
