"""code2wav, streaming and batched: each frame is computed once, and the stream equals one whole decode."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from voxmesh.chunk import Chunk
from voxmesh.engine.blocks import BLOCK_TOKENS
from voxmesh.engine.layout import Layout
from voxmesh.engine.scheduler import Span, TokenSequence, blocks_for
from voxmesh.errors import Overloaded
from voxmesh.kernels import Kernels
from voxmesh.layers.decoder import Decoder
from voxmesh.models.qwen3_omni import edges
from voxmesh.models.qwen3_omni.source import Source
from voxmesh.models.qwen3_omni.waveform import Signal, Tails, waveform_layers
from voxmesh.schema import Edge
from voxmesh.settings import Settings
from voxmesh.stages.vocoder import FrameStream, VocoderModel
from voxmesh.weights import Take, under

SAMPLE_RATE = 24_000
SCALED = {"self_attn.o_proj": "self_attn_layer_scale", "mlp.down_proj": "mlp_layer_scale"}
# A step's frames times the square of decoder_dim, which its time follows. At the published size it is 100 frames.
CPU_STEP_COST = 100 * 1536**2


@dataclass
class Row:
    codes: np.ndarray
    position: int
    span: Span
    tails: Tails


class CodeStream(FrameStream):
    """Its attention window lives in a ring of blocks, so time and memory per frame stay flat."""

    sample_rate = SAMPLE_RATE

    def __init__(self, free_rings: list[list[int]], window: int, codebooks: int) -> None:
        self._free_rings, self._ring, self._window = free_rings, free_rings.pop(), window
        self._codes = np.zeros((0, codebooks), np.int64)
        self._position, self._ended = 0, False
        self._tails: Tails = {}

    def push(self, chunk: Chunk) -> None:
        self._codes = np.concatenate([self._codes, chunk.tensors["codes"]])

    def end(self) -> None:
        self._ended = True

    def ready(self) -> tuple[int, bool]:
        return len(self._codes), self._ended

    def take(self, frames: int) -> Row:
        dropped = max(0, self._position - self._window + 1) // BLOCK_TOKENS  # blocks that left the window
        turn = dropped % len(self._ring)
        start, table = self._position - dropped * BLOCK_TOKENS, self._ring[turn:] + self._ring[:turn]
        row = Row(
            self._codes[:frames],
            self._position,
            Span(TokenSequence([]), start, [0] * frames, table, False),
            self._tails,
        )
        self._codes, self._position = self._codes[frames:], self._position + frames
        return row

    def close(self) -> None:
        self._free_rings.append(self._ring)


def _with_layer_scales(take: Take) -> Take:
    """Folds each layer scale into the projection before it, which makes the layers a plain decoder's."""

    def scaled(name: str, *shape: int) -> Tensor:
        tensor = take(name, *shape)
        for projection, scale in SCALED.items():
            if projection in name:
                factors = take(f"{name.partition(projection)[0]}{scale}.scale", shape[0])
                return tensor.float() * factors.view(-1, *[1] * (tensor.ndim - 1))
        return tensor

    return scaled


class Code2Wav(VocoderModel):
    first_chunk_frames = 1
    max_chunk_frames = 25

    def __init__(self, source: Source, take: Take, kernels: Kernels, settings: Settings) -> None:
        config = self._config = source.config.code2wav_config
        take, self._kernels = under(take, "code2wav."), kernels
        self.name, self.inputs = source.checkpoint.name, Edge(**edges.codes(source.config))
        chunk_frames = settings.max_chunk_frames or self.max_chunk_frames
        step_cost = CPU_STEP_COST * (1 if kernels.device.type == "cpu" else 4)
        self.max_batch_frames = min(
            step_cost // config.decoder_dim**2, settings.rows("vocoder") * chunk_frames
        )
        ring = blocks_for(config.sliding_window + chunk_frames) + 1
        self._rings = settings.max_requests
        self._free_rings = np.arange(self._rings * ring).reshape(-1, ring)[::-1].tolist()
        as_llama = copy.copy(config)
        as_llama.model_type = "llama"
        layers = _with_layer_scales(under(take, "pre_transformer."))
        self._decoder = Decoder(layers, kernels, as_llama, self._rings * ring * BLOCK_TOKENS)
        table = take(
            "code_embedding.weight", config.num_quantizers * config.codebook_size, config.hidden_size
        )
        self._embeddings = table.to(kernels.device, copy=True)
        self._layers = waveform_layers(take, kernels, config)

    def warm_up(self) -> None:
        stream = self.open("")
        stream.push(Chunk("codes", tensors={"codes": np.zeros((1, self._config.num_quantizers), np.int64)}))
        self.decode([stream.take(1)])
        stream.close()

    def gauges(self) -> dict[str, int]:
        return {"windows_held": self._rings - len(self._free_rings)}

    def open(self, voice: str) -> CodeStream:
        if not self._free_rings:
            raise Overloaded(f"the vocoder holds its limit of {self._rings} requests")
        return CodeStream(self._free_rings, self._config.sliding_window, self._config.num_quantizers)

    def decode(self, rows: Sequence[Row]) -> list[np.ndarray]:
        decoder, device, config = self._decoder, self._kernels.device, self._config
        codes = (
            np.concatenate([row.codes for row in rows])
            + np.arange(config.num_quantizers) * config.codebook_size
        )
        x = self._embeddings[torch.as_tensor(codes, device=device)].to(self._kernels.dtype).mean(1)
        positions = np.concatenate([row.position + np.arange(len(row.codes)) for row in rows])
        angles = decoder.rotary(torch.as_tensor(positions, device=device))
        x = decoder.run_layers(
            x, angles, Layout([row.span for row in rows], device), range(len(decoder.layers))
        )
        signal = Signal(decoder.norm(x), [len(row.codes) for row in rows], [row.tails for row in rows])
        for layer in self._layers:
            signal = layer(signal)
        return [own.numpy() for own in signal.x[:, 0].float().clamp(-1, 1).cpu().split(signal.lengths)]
