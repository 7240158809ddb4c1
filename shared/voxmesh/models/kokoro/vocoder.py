"""Kokoro as the vocoder stage."""

from collections.abc import Sequence

import numpy as np
import torch

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import check_pause
from voxmesh.errors import InvalidInput
from voxmesh.kernels import Kernels
from voxmesh.kernels.cpu.heap import keep_freed_memory
from voxmesh.layers.batched_forward import pads_batches
from voxmesh.models.kokoro.edge import MAX_FRAMES, PROSODY_EDGE
from voxmesh.models.kokoro.files import KokoroFiles
from voxmesh.models.kokoro.istftnet import FRAME_SAMPLES, MAX_BATCH_FRAMES, SAMPLE_RATE, IstftNet
from voxmesh.models.kokoro.layers import OnnxWeights
from voxmesh.models.kokoro.prosody import Prosody
from voxmesh.runtime.time_slicing import Sliceable, SlicedWork, advance_in_order, finish_together, run_to_end
from voxmesh.stages.declaration import LoadContext
from voxmesh.stages.vocoder.worker import FrameStream, VocoderModel, VocoderWorker

STEP_SECONDS = 0.05
FADE_SAMPLES = 120  # A fade at both ends of an utterance keeps the trimmed edges from clicking.


class ProsodyStream(FrameStream):
    """A stream holds one utterance at a time, and offers it to the worker until its decode is done."""

    sample_rate = SAMPLE_RATE

    def __init__(self, vocoder: "KokoroVocoder") -> None:
        self._vocoder = vocoder
        self._decoding: SlicedWork[np.ndarray] | None = None
        self._num_frames = 0

    def push(self, chunk: Chunk) -> None:
        check_pause(chunk.pause_frames * FRAME_SAMPLES / SAMPLE_RATE)
        self._num_frames = chunk.pause_frames
        if chunk.kind == "prosody":
            start, end = chunk.tensors["kept"]
            if not start < end <= len(chunk.tensors["frames"]):
                raise InvalidInput(f"field 'kept': {start} to {end} is no range of the frames")
            self._num_frames += int(end - start)
        self._decoding = SlicedWork(self._vocoder.decode_utterance(chunk))

    def end(self) -> None:
        """Every chunk is a whole utterance, so no frames wait for the end."""

    def ready(self) -> tuple[int, bool]:
        is_pending = self._decoding is not None and not self._decoding.done
        return (self._num_frames if is_pending else 0), True

    def take(self, frames: int) -> SlicedWork[np.ndarray]:
        assert self._decoding is not None and frames == self._num_frames
        return self._decoding


class KokoroVocoder(VocoderModel):
    """On a CPU a step decodes one utterance for STEP_SECONDS. On a GPU it decodes several whole, in shared batches."""

    name = "kokoro"
    inputs = PROSODY_EDGE
    decodes_whole_utterances = True
    first_chunk_frames = max_chunk_frames = MAX_FRAMES

    def __init__(self, files: KokoroFiles, kernels: Kernels) -> None:
        self._kernels = kernels
        self._pads_batches = pads_batches(kernels)
        self.max_batch_frames = MAX_BATCH_FRAMES if self._pads_batches else 1  # A step always takes one utterance.
        if kernels.device.type == "cpu":
            keep_freed_memory()
        self.network = IstftNet(OnnxWeights(files.file("onnx/model.onnx"), kernels))

    def warm_up(self) -> None:
        shapes = {"frames": (8, 512), "curves": (8, 2, 2), "style": (128,)}
        tensors = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        run_to_end(self.decode_utterance(Chunk("prosody", tensors={**tensors, "kept": np.array([0, 8])})))

    def open(self, voice: str) -> ProsodyStream:
        return ProsodyStream(self)

    def decode(self, rows: Sequence[SlicedWork[np.ndarray]]) -> list[np.ndarray | None]:
        if self._pads_batches:
            finish_together(rows)
        else:
            advance_in_order(rows, STEP_SECONDS)
        return [decoding.result if decoding.done else None for decoding in rows]

    def decode_utterance(self, chunk: Chunk) -> Sliceable[np.ndarray]:
        pause = np.zeros(chunk.pause_frames * FRAME_SAMPLES, np.float32)
        if chunk.kind == "pause":
            return pause
        frames, curves, style = (
            self._kernels.place(torch.tensor(chunk.tensors[name])) for name in ("frames", "curves", "style")
        )
        prosody = Prosody(frames, pitch=curves[:, 0].flatten(), energy=curves[:, 1].flatten())
        samples = yield from self.network(prosody, style[None], range(*chunk.tensors["kept"]))
        trimmed = samples.cpu().numpy()
        fade = np.linspace(0, 1, FADE_SAMPLES, dtype=np.float32)
        trimmed[:FADE_SAMPLES] *= fade
        trimmed[-FADE_SAMPLES:] *= fade[::-1]
        return np.concatenate([trimmed, pause])


def load(context: LoadContext) -> VocoderWorker:
    return VocoderWorker(KokoroVocoder(KokoroFiles(context.sources), context.kernels), context.settings)
