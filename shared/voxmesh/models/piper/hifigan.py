"""The decoder of a Piper voice (HiFi-GAN). Signals are [time, channels].

Each layer computes just the span of its signal that the wanted samples depend on, so they equal those of one whole
decode, and little context is computed twice.
"""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.kernels.transfer import upload
from voxmesh.layers.batched_forward import BatchedForward, pads_batches, random_inputs
from voxmesh.layers.padding import UNPADDED, Padding
from voxmesh.models.piper.checkpoint import PiperCheckpoint
from voxmesh.models.piper.loudness import amplify
from voxmesh.runtime.cores import rebalance_threads
from voxmesh.runtime.time_slicing import Sliceable
from voxmesh.stages.vocoder.span_vocoder import SpanDecoder

LEAKY_RELU_SLOPE = 0.1
LAST_LEAKY_RELU_SLOPE = 0.01
GRAPH_CHUNK_FRAMES = (32, 64, 128)  # These are the sizes through which a request's chunks grow.
MAX_BATCH_FRAMES = 3072
INTERIOR_FRAME = 1000  # This frame of an utterance twice as long has its whole receptive field inside it.


class SignalSlice(NamedTuple):
    """A slice holds part of a signal, and the time at which that part starts. A padded batch is one whole slice."""

    values: Tensor
    start: int
    padding: Padding = UNPADDED

    def within(self, span: range) -> Tensor:
        return self.values[span.start - self.start : span.stop - self.start]


def widen(span: range, radius: int, length: int) -> range:
    return range(max(0, span.start - radius), min(length, span.stop + radius))


class SpanConv:
    """A leaky ReLU and then a convolution, computed for one span of the output. `gain` scales the input."""

    def __init__(
        self, checkpoint: PiperCheckpoint, name: str, kernels: Kernels, slope: float = LEAKY_RELU_SLOPE, gain: float = 1
    ) -> None:
        conv = checkpoint.convolution(name)
        self.in_channels = conv.weight.shape[1]
        self.radius = conv.padding
        self._convolve = kernels.signal_convolution(conv.weight.mT * gain, conv.bias, conv.dilation, slope)

    def __call__(self, x: SignalSlice, span: range, addends: Sequence[SignalSlice] = ()) -> SignalSlice:
        first = span.start - self.radius - x.start
        addend_values = [addend.within(span) for addend in addends]
        y = self._convolve(x.values, first, len(span), addend_values)
        return SignalSlice(x.padding.mask(y), span.start, x.padding)


class SpanUpsample:
    """A transposed convolution runs here as a plain one whose output row holds `rate` samples."""

    def __init__(self, checkpoint: PiperCheckpoint, name: str, kernels: Kernels, gain: float) -> None:
        conv = checkpoint.convolution(name)
        assert conv.bias is not None
        self.rate = conv.stride
        self._padding = conv.padding
        self._taps = math.ceil(conv.weight.shape[2] / self.rate)
        weight = F.pad(conv.weight * gain, (0, -conv.weight.shape[2] % self.rate))
        weight = weight.unflatten(2, (self._taps, self.rate)).flip(2)  # [inputs, outputs, taps, rate]
        weight = weight.permute(3, 1, 2, 0).flatten(0, 1)
        self._convolve = kernels.signal_convolution(weight, conv.bias.repeat(self.rate), 1, LEAKY_RELU_SLOPE)

    def _rows(self, span: range) -> range:
        return range((span.start + self._padding) // self.rate, (span.stop - 1 + self._padding) // self.rate + 1)

    def input_span(self, span: range, input_length: int) -> range:
        rows = self._rows(span)
        return range(max(0, rows.start - self._taps + 1), min(input_length, rows.stop))

    def __call__(self, x: SignalSlice, span: range) -> SignalSlice:
        rows = self._rows(span)
        y = self._convolve(x.values, rows.start - self._taps + 1 - x.start, len(rows))
        whole_rows = SignalSlice(y.view(len(rows) * self.rate, -1), rows.start * self.rate - self._padding)
        return SignalSlice(x.padding.mask(whole_rows.within(span)), span.start, x.padding)


class SpanResidualBlock:
    def __init__(self, checkpoint: PiperCheckpoint, name: str, kernels: Kernels) -> None:
        # A residual branch is one convolution from `convs`, or one each from `convs1` and `convs2`.
        lists = [checkpoint.module_list(f"{name}.{part}") for part in ("convs", "convs1", "convs2")]
        branch_names = zip(*filter(None, lists), strict=True)
        self._branches = [[SpanConv(checkpoint, conv, kernels) for conv in names] for names in branch_names]
        self.radius = sum(conv.radius for branch in self._branches for conv in branch)

    def __call__(self, x: SignalSlice, span: range, length: int, total: SignalSlice | None) -> SignalSlice:
        """Return the block's output within `span`, added to `total`."""
        radius_left = self.radius
        for branch in self._branches:
            y = x
            for conv in branch:
                radius_left -= conv.radius
                addends = [x] if conv is branch[-1] else []
                if total and conv is self._branches[-1][-1]:
                    addends.append(total)
                y = conv(y, widen(span, radius_left, length), addends)
            x = y
        return x


class HifiGanStage:
    """A stage upsamples and then sums its blocks. The next layer's `gain` turns that sum into a mean."""

    def __init__(self, upsample: SpanUpsample, blocks: Sequence[SpanResidualBlock], frame_samples: int) -> None:
        self._upsample = upsample
        self._blocks = blocks
        self._radius = max(block.radius for block in blocks)
        self.frame_samples = frame_samples

    def input_span(self, span: range, frames: int) -> range:
        length = frames * self.frame_samples
        return self._upsample.input_span(widen(span, self._radius, length), length // self._upsample.rate)

    def __call__(self, x: SignalSlice, span: range, frames: int) -> SignalSlice:
        length = frames * self.frame_samples
        x = self._upsample(x, widen(span, self._radius, length))
        total = None
        for block in self._blocks:
            rebalance_threads()
            total = block(x, span, length, total)
        assert total is not None
        return total


class HifiGan(SpanDecoder):
    def __init__(self, checkpoint: PiperCheckpoint, kernels: Kernels) -> None:
        self._kernels = kernels
        self.sample_rate = checkpoint.sample_rate
        self._pre = SpanConv(checkpoint, "dec.conv_pre", kernels, slope=1)
        speakers = checkpoint.speaker_biases("dec.cond")
        self._speaker_biases = None if speakers is None else kernels.place(speakers)
        self.speaker = 0
        self.gain: float | None = None
        self.channels = self._pre.in_channels
        upsample_names = checkpoint.module_list("dec.ups")
        block_names = checkpoint.module_list("dec.resblocks")
        blocks_per_stage = len(block_names) // len(upsample_names)
        self._stages = []
        self.frame_samples = 1
        for index, name in enumerate(upsample_names):
            upsample = SpanUpsample(checkpoint, name, kernels, gain=1 / blocks_per_stage if index else 1)
            stage_blocks = block_names[index * blocks_per_stage : (index + 1) * blocks_per_stage]
            blocks = [SpanResidualBlock(checkpoint, block, kernels) for block in stage_blocks]
            self.frame_samples *= upsample.rate
            self._stages.append(HifiGanStage(upsample, blocks, self.frame_samples))
        self._post = SpanConv(checkpoint, "dec.conv_post", kernels, LAST_LEAKY_RELU_SLOPE, gain=1 / blocks_per_stage)
        needed = self._spans(range(INTERIOR_FRAME, INTERIOR_FRAME + 1), 2 * INTERIOR_FRAME)[0]
        self.context_frames = self._pre.radius + max(INTERIOR_FRAME - needed.start, needed.stop - INTERIOR_FRAME - 1)
        # A window is a chunk with its context on both sides. No convolution reads as far as one more context.
        self._decode_window = BatchedForward(
            "Piper's decoder",
            kernels,
            self._forward,
            lambda size: [*random_inputs(kernels.dtype, (size, self.channels)), torch.zeros(1, dtype=torch.int64)],
            [frames + 3 * self.context_frames for frames in GRAPH_CHUNK_FRAMES],
            MAX_BATCH_FRAMES,
            self.context_frames,
        )

    def for_speaker(self, speaker: int) -> "HifiGan":
        """Return a decoder for another speaker, which shares this one's weights."""
        decoder = copy.copy(self)
        decoder.speaker = speaker
        return decoder

    def _spans(self, wanted: range, frames: int) -> list[range]:
        """Return the span that the first convolution, each stage and the last convolution must output."""
        samples = range(wanted.start * self.frame_samples, wanted.stop * self.frame_samples)
        spans = [widen(samples, self._post.radius, frames * self.frame_samples), samples]
        for stage in reversed(self._stages):
            spans.insert(0, stage.input_span(spans[0], frames))
        return spans

    def decode(self, latents: np.ndarray, wanted: range) -> np.ndarray:
        return self._to_audio(self(latents, wanted))

    def decode_batched(self, latents: np.ndarray, wanted: range) -> Sliceable[np.ndarray]:
        if not pads_batches(self._kernels):
            return self.decode(latents, wanted)
        window = widen(wanted, self.context_frames, len(latents))
        samples = yield from self._decode_window(*self._inputs(latents, window))
        start = (wanted.start - window.start) * self.frame_samples
        return self._to_audio(samples[start : start + len(wanted) * self.frame_samples])

    def __call__(self, latents: np.ndarray, wanted: range) -> Tensor:
        input_span = widen(self._spans(wanted, len(latents))[0], self._pre.radius, len(latents))
        values, speakers = self._inputs(latents, input_span)
        return self._run_layers(SignalSlice(values, input_span.start), speakers, wanted, len(latents))

    def _inputs(self, latents: np.ndarray, span: range) -> tuple[Tensor, Tensor]:
        device = self._kernels.device
        values = upload(latents[span.start : span.stop].copy(), device).to(self._kernels.dtype)
        return values, torch.full((1,), self.speaker, device=device)

    def _to_audio(self, samples: Tensor) -> np.ndarray:
        audio = samples.cpu().numpy()
        return audio if self.gain is None else amplify(audio, self.gain)

    def _forward(self, padding: Padding, latents: Tensor, speakers: Tensor) -> Sliceable[Tensor]:
        yield
        return self._run_layers(SignalSlice(latents, 0, padding), speakers, range(len(latents)), len(latents))

    def _run_layers(self, x: SignalSlice, speakers: Tensor, wanted: range, frames: int) -> Tensor:
        first, *middle, last = self._spans(wanted, frames)
        x = self._pre(x, first)
        if self._speaker_biases is not None:
            x = x._replace(values=x.padding.mask(x.values + x.padding.repeat(self._speaker_biases[speakers], x.values)))
        for stage, span in zip(self._stages, middle, strict=True):
            x = stage(x, span, frames)
        return self._post(x, last).values.float().tanh().flatten()
