"""code2wav, streaming and batched: each frame is computed once, and the stream equals one whole decode."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxmesh.core.chunk import Chunk
from voxmesh.core.schema import Edge
from voxmesh.core.settings import Settings
from voxmesh.errors import Overloaded
from voxmesh.kernels import Kernels
from voxmesh.kernels.graphs import GraphRunner, Inputs
from voxmesh.kernels.layout import Layout, bare_span
from voxmesh.kernels.transfer import upload
from voxmesh.layers.decoder import Decoder
from voxmesh.models.qwen3_omni import edges
from voxmesh.models.qwen3_omni.source import Source
from voxmesh.models.qwen3_omni.waveform import Grid, Signal, Tails, waveform_layers
from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.scheduling.scheduler import Span, blocks_for
from voxmesh.stages.vocoder import FrameStream, VocoderModel
from voxmesh.weights.tensors import Take, under

SAMPLE_RATE = 24_000
SCALED = {"self_attn.o_proj": "self_attn_layer_scale", "mlp.down_proj": "mlp_layer_scale"}
# A step's frames times the square of decoder_dim, which its time follows. At the published size it is 100 frames.
CPU_STEP_COST = 100 * 1536**2
REPLAY_FRAMES = 128  # a step with more takes several replays, which bounds the graphs' memory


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
        self._free_rings = free_rings
        self._ring = free_rings.pop()
        self._window = window
        self._codes = np.zeros((0, codebooks), np.int64)
        self._position = 0
        self._ended = False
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
        start = self._position - dropped * BLOCK_TOKENS
        table = self._ring[turn:] + self._ring[:turn]
        row = Row(self._codes[:frames], self._position, bare_span(start, frames, table), self._tails)
        self._codes, self._position = self._codes[frames:], self._position + frames
        return row

    def close(self) -> None:
        self._free_rings.append(self._ring)


def ring_blocks(config: Any, chunk_frames: int) -> int:
    return blocks_for(config.sliding_window + chunk_frames) + 1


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
        take = under(take, "code2wav.")
        self._kernels = kernels
        self.name = source.checkpoint.name
        self.inputs = Edge(**edges.codes(source.config))
        chunk_frames = settings.max_chunk_frames or self.max_chunk_frames
        step_cost = CPU_STEP_COST * (1 if kernels.device.type == "cpu" else 4)
        self.max_batch_frames = min(step_cost // config.decoder_dim**2, settings.rows("vocoder") * chunk_frames)
        ring = self._ring_blocks = ring_blocks(config, chunk_frames)
        self._rings = settings.max_requests
        self._free_rings = np.arange(self._rings * ring).reshape(-1, ring)[::-1].tolist()
        as_llama = copy.copy(config)
        as_llama.model_type = "llama"
        layers = _with_layer_scales(under(take, "pre_transformer."))
        self._decoder = Decoder(layers, kernels, as_llama, self._rings * ring * BLOCK_TOKENS)
        table = take("code_embedding.weight", config.num_quantizers * config.codebook_size, config.hidden_size)
        self._embeddings = table.to(kernels.device, copy=True)
        self._layers = waveform_layers(take, kernels, config)
        self._books = torch.arange(config.num_quantizers, device=kernels.device) * config.codebook_size
        self._lead_samples = reduce(lambda lead, rate: (lead + 1) * rate, config.upsample_rates, 0)
        self._tails: Tails = {}  # of the static steps. Slot 0 is for padding, and then each ring has one
        self._steps: dict[int, GraphRunner] = {}
        sizes = {min(2**exponent, chunk_frames) for exponent in range(chunk_frames.bit_length() + 1)}
        for frames in sorted(sizes, reverse=True) if kernels.static_tokens else ():
            rows = min(max(1, REPLAY_FRAMES // frames), settings.rows("vocoder"), self._rings)
            name = f"code2wav's chunks of {frames} frames"
            example = partial(self._example, frames)
            paging = replace(self._decoder.paging, row_tokens=frames)
            self._steps[frames] = GraphRunner(name, kernels, self._chunks, example, rows, paging)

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

    def _attend(self, codes: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        decoder = self._decoder
        x = self._embeddings[codes + self._books].to(self._kernels.dtype).mean(1)
        return decoder.norm(decoder.stack(x, decoder.rotary(positions), layout, range(len(decoder.layers))))

    def _samples(self, signal: Signal | Grid) -> tuple[Tensor, Any]:
        for layer in self._layers:
            signal = layer(signal)
        return signal.x[:, 0].float().clamp(-1, 1), signal

    def _chunks(self, layout: Layout, codes: Tensor, facts: Tensor) -> Tensor:
        """The static step: from codes [rows, frames, codebooks] to samples [rows, time]."""
        (rows, frames, _) = codes.shape
        (slots, starts, lengths) = facts.split(1, 1)
        positions = starts + torch.arange(frames, device=codes.device)
        x = self._attend(codes.flatten(0, 1), positions.flatten(), layout)
        grid = Grid(x, frames, slots[:, 0], starts, lengths, self._tails, 1 + self._rings)
        return self._samples(grid)[0].view(rows, -1)

    def _chunk_inputs(self, frames: int, rows: Sequence[Row]) -> Inputs:
        codes = np.zeros((len(rows), frames, self._config.num_quantizers), np.int64)
        spans = []
        for padded, row in zip(codes, rows, strict=True):
            padded[: len(row.codes)] = row.codes
            spans += [row.span, *[self._decoder.padding] * (frames - len(row.codes))]
        facts = [(1 + row.span.blocks[0] // self._ring_blocks, row.position, len(row.codes)) for row in rows]
        return [Layout(spans, self._kernels.device), codes, np.array(facts, np.int64)]

    def _example(self, frames: int, count: int) -> Inputs:
        config = self._config
        codes = np.random.default_rng(0).integers(config.codebook_size, size=(count, frames, config.num_quantizers))
        rows = zip(codes, self._free_rings, strict=False)
        return self._chunk_inputs(frames, [Row(own, 0, bare_span(0, frames, ring), {}) for own, ring in rows])

    def _replay(self, rows: Sequence[Row]) -> list[np.ndarray]:
        """Chunks of like size share a replay, and its samples are copied out while the next one runs."""
        sizes = np.array([min(size for size in self._steps if size >= len(row.codes)) for row in rows])
        started = []
        results = {}
        for frames, step in self._steps.items():
            alike = np.flatnonzero(sizes == frames).tolist()
            for members in (alike[at : at + step.sizes[-1]] for at in range(0, len(alike), step.sizes[-1])):
                inputs = self._chunk_inputs(frames, [rows[index] for index in members])
                started.append((frames, members, self._kernels.download(step(*inputs))))
        for frames, members, wait in started:
            for index, samples in zip(members, wait(), strict=True):
                row = rows[index]
                frame_samples = len(samples) // frames
                first = max(0, self._lead_samples - row.position * frame_samples)
                results[index] = samples[first : len(row.codes) * frame_samples]
        return [results[index] for index in range(len(rows))]

    def decode(self, rows: Sequence[Row]) -> list[np.ndarray]:
        if self._steps:
            return self._replay(rows)
        device = self._kernels.device
        codes = upload(np.concatenate([row.codes for row in rows]), device)
        positions = upload(np.concatenate([row.position + np.arange(len(row.codes)) for row in rows]), device)
        x = self._attend(codes, positions, Layout([row.span for row in rows], device))
        samples, signal = self._samples(Signal(x, [len(row.codes) for row in rows], [row.tails for row in rows]))
        return [own.numpy() for own in samples.cpu().split(signal.lengths)]
