"""The back half of a Piper voice (HiFi-GAN). Signals are [time, channels].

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
from voxmesh.models.piper.level import amplify
from voxmesh.models.piper.voice import Voice
from voxmesh.runtime.cores import reshare
from voxmesh.stages.vocoder.span_vocoder import SpanDecoder

SLOPE = 0.1
LAST_SLOPE = 0.01
FAR_FRAMES = 1000  # from both ends of an utterance


class Signal(NamedTuple):
    """Part of a signal, from the time `start` on."""

    values: Tensor
    start: int

    def during(self, span: range) -> Tensor:
        return self.values[span.start - self.start : span.stop - self.start]


def widen(span: range, reach: int, length: int) -> range:
    return range(max(0, span.start - reach), min(length, span.stop + reach))


class Conv:
    """With the leaky ReLU before it. `gain` scales its input."""

    def __init__(self, voice: Voice, name: str, kernels: Kernels, slope: float = SLOPE, gain: float = 1) -> None:
        conv = voice.convolution(name)
        self.inputs = conv.weight.shape[1]
        self.reach = conv.padding
        self._convolve = kernels.signal_convolution(conv.weight.mT * gain, conv.bias, conv.dilation, slope)

    def __call__(self, x: Signal, span: range, addends: Sequence[Signal] = ()) -> Signal:
        first = span.start - self.reach - x.start
        return Signal(self._convolve(x.values, first, len(span), [own.during(span) for own in addends]), span.start)


class Upsample:
    """A transposed convolution, as a plain one whose output row holds `rate` samples."""

    def __init__(self, voice: Voice, name: str, kernels: Kernels, gain: float) -> None:
        conv = voice.convolution(name)
        assert conv.bias is not None
        self.rate = conv.stride
        self._padding = conv.padding
        self._taps = math.ceil(conv.weight.shape[2] / self.rate)
        weight = F.pad(conv.weight * gain, (0, -conv.weight.shape[2] % self.rate))
        weight = weight.unflatten(2, (self._taps, self.rate)).flip(2)  # [inputs, outputs, taps, rate]
        weight = weight.permute(3, 1, 2, 0).flatten(0, 1)
        self._convolve = kernels.signal_convolution(weight, conv.bias.repeat(self.rate), 1, SLOPE)

    def _rows(self, span: range) -> range:
        return range((span.start + self._padding) // self.rate, (span.stop - 1 + self._padding) // self.rate + 1)

    def input_span(self, span: range, input_length: int) -> range:
        rows = self._rows(span)
        return range(max(0, rows.start - self._taps + 1), min(input_length, rows.stop))

    def __call__(self, x: Signal, span: range) -> Signal:
        rows = self._rows(span)
        y = self._convolve(x.values, rows.start - self._taps + 1 - x.start, len(rows))
        whole_rows = Signal(y.view(len(rows) * self.rate, -1), rows.start * self.rate - self._padding)
        return Signal(whole_rows.during(span), span.start)


class ResidualBlock:
    def __init__(self, voice: Voice, name: str, kernels: Kernels) -> None:
        lists = [names for part in ("convs", "convs1", "convs2") if (names := voice.numbered(f"{name}.{part}"))]
        self._branches = [[Conv(voice, conv, kernels) for conv in names] for names in zip(*lists, strict=True)]
        self.reach = sum(conv.reach for branch in self._branches for conv in branch)

    def __call__(self, x: Signal, span: range, length: int, total: Signal | None) -> Signal:
        """Its output during `span`, plus `total`."""
        reach_left = self.reach
        for branch in self._branches:
            y = x
            for conv in branch:
                reach_left -= conv.reach
                addends = [x] if conv is branch[-1] else []
                if total and conv is self._branches[-1][-1]:
                    addends.append(total)
                y = conv(y, widen(span, reach_left, length), addends)
            x = y
        return x


class Level:
    """An upsampling, and the sum of its blocks. Whatever reads that sum divides it by their number."""

    def __init__(self, upsample: Upsample, blocks: Sequence[ResidualBlock], frame_samples: int) -> None:
        self._upsample = upsample
        self._blocks = blocks
        self._reach = max(block.reach for block in blocks)
        self.frame_samples = frame_samples

    def input_span(self, span: range, frames: int) -> range:
        length = frames * self.frame_samples
        return self._upsample.input_span(widen(span, self._reach, length), length // self._upsample.rate)

    def __call__(self, x: Signal, span: range, frames: int) -> Signal:
        length = frames * self.frame_samples
        x = self._upsample(x, widen(span, self._reach, length))
        total = None
        for block in self._blocks:
            reshare()
            total = block(x, span, length, total)
        assert total is not None
        return total


class HifiGan(SpanDecoder):
    def __init__(self, voice: Voice, kernels: Kernels) -> None:
        self._kernels = kernels
        self.sample_rate = voice.sample_rate
        self._pre = Conv(voice, "dec.conv_pre", kernels, slope=1)
        speakers = voice.by_speaker("dec.cond")
        self._speakers = None if speakers is None else kernels.place(speakers)
        self.speaker = 0
        self.gain: float | None = None
        self.channels = self._pre.inputs
        upsample_names = voice.numbered("dec.ups")
        block_names = voice.numbered("dec.resblocks")
        count = len(block_names) // len(upsample_names)
        self._levels = []
        self.frame_samples = 1
        for index, name in enumerate(upsample_names):
            upsample = Upsample(voice, name, kernels, gain=1 / count if index else 1)
            blocks = [ResidualBlock(voice, own, kernels) for own in block_names[index * count : (index + 1) * count]]
            self.frame_samples *= upsample.rate
            self._levels.append(Level(upsample, blocks, self.frame_samples))
        self._post = Conv(voice, "dec.conv_post", kernels, LAST_SLOPE, gain=1 / count)
        needed = self._spans(range(FAR_FRAMES, FAR_FRAMES + 1), 2 * FAR_FRAMES)[0]
        self.context_frames = self._pre.reach + max(FAR_FRAMES - needed.start, needed.stop - FAR_FRAMES - 1)

    def of_speaker(self, speaker: int) -> "HifiGan":
        """It shares the weights."""
        decoder = copy.copy(self)
        decoder.speaker = speaker
        return decoder

    def _spans(self, wanted: range, frames: int) -> list[range]:
        """What the first convolution, each level and the last convolution must make of an utterance of `frames`."""
        samples = range(wanted.start * self.frame_samples, wanted.stop * self.frame_samples)
        spans = [widen(samples, self._post.reach, frames * self.frame_samples), samples]
        for level in reversed(self._levels):
            spans.insert(0, level.input_span(spans[0], frames))
        return spans

    def decode(self, latents: np.ndarray, wanted: range) -> np.ndarray:
        samples = self(latents, wanted).cpu().numpy()
        return samples if self.gain is None else amplify(samples, self.gain)

    def __call__(self, latents: np.ndarray, wanted: range) -> Tensor:
        frames = len(latents)
        first, *middle, last = self._spans(wanted, frames)
        read = widen(first, self._pre.reach, frames)
        values = torch.tensor(latents[read.start : read.stop], dtype=self._kernels.dtype, device=self._kernels.device)
        x = self._pre(Signal(values, read.start), first)
        if self._speakers is not None:
            x.values.add_(self._speakers[self.speaker])
        for level, span in zip(self._levels, middle, strict=True):
            x = level(x, span, frames)
        return self._post(x, last).values.float().tanh().flatten()
