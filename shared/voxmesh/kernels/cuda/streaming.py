"""The CUDA back end's streaming convolutions, with their start-up checks."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from voxmesh.kernels import streaming
from voxmesh.kernels.cuda.fused import convolutions
from voxmesh.kernels.reference import Kernels, LayerNorm
from voxmesh.kernels.streaming import SILENCE, Chunks, Snake, StreamingConvolution, StreamingDepthwise

TRIAL_FRAMES = (3, 1)  # of a stream that starts, and of one that goes on with a padded chunk
TRIAL_FRAME_ROWS = 5


def _trial_inputs(cuda: Any, reach: int, channels: int) -> tuple[Tensor, Tensor, Chunks]:
    table = torch.tensor([[SILENCE, 1, TRIAL_FRAMES[0]], [3, 2, TRIAL_FRAMES[1]]], device=cuda.device)
    x = cuda._noise(len(table), max(TRIAL_FRAMES) * TRIAL_FRAME_ROWS, channels)
    return x, cuda._noise(4, reach, channels), Chunks(table, TRIAL_FRAME_ROWS, lead_rows=2)


def convolution(cuda: Any, weight: Tensor, bias: Tensor, dilation: int, snake: Snake | None) -> StreamingConvolution:
    """Its weights stay in 16 bits under --quantize, since arithmetic bounds it and not memory."""
    outputs, taps, inputs = weight.shape

    @cache
    def trial_weights() -> tuple[Tensor, Tensor, int, Snake]:
        """The Snake's frequencies are low, since the reference holds a phase in 16 bits."""
        trial_bias, frequency, gain = cuda._noise(3, outputs).clamp(-1, 1)
        return cuda._noise(*weight.shape) * (taps * inputs) ** -0.5, trial_bias, dilation, Snake(frequency, gain)

    def trial(build: Callable[..., StreamingConvolution]) -> list[Tensor]:
        x, tails, chunks = _trial_inputs(cuda, (taps - 1) * dilation, inputs)
        residual = cuda._noise(*x.shape[:2], outputs, seed=1)
        results = build(*trial_weights())(x, tails, chunks, residual, keeps_sum=True)
        return [*map(_without_padding, results), *[tails] * (taps > 1)]

    tiles = convolutions.choose_tiles(outputs, inputs, cuda.dtype)
    reference = Kernels(cuda.device, cuda.dtype).streaming_convolution
    for tile in tiles:
        fast = partial(convolutions.FusedConvolution, tiles=(tile, tile))
        cuda._checked(("convolution", *weight.shape, dilation, tile), fast, reference, trial)
    return convolutions.FusedConvolution(cuda.place(weight), bias, dilation, snake, tiles)


def depthwise(cuda: Any, taps: Tensor, bias: Tensor, norm: LayerNorm) -> StreamingDepthwise:

    def trial(convolve: Callable[..., Tensor]) -> list[Tensor]:
        x, tails, chunks = _trial_inputs(cuda, len(taps) - 1, len(bias))
        y = convolve(cuda._noise(*taps.shape), cuda._noise(len(bias)), norm, x, tails, chunks)
        return [_without_padding(y), tails]

    fast = cuda._checked(("depthwise", *taps.shape), convolutions.depthwise, streaming.depthwise, trial)
    return partial(fast, cuda.place(taps).contiguous(), cuda.place(bias), norm)


def _without_padding(signal: Any) -> Tensor:
    return torch.cat([chunk[: frames * TRIAL_FRAME_ROWS] for chunk, frames in zip(signal, TRIAL_FRAMES, strict=True)])
