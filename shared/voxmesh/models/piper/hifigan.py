"""The back half of a Piper voice (HiFi-GAN), run on tiles of fixed size.

A tile is TILE_FRAMES frames with enough context on each side to come out as in one whole decode. Most of
that context is for the first layers, so it is cropped as the signal is upsampled. Tensors are
[tiles, channels, 1, time], channels last.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.models.piper.voice import Voice
from voxmesh.runtime.cores import reshare
from voxmesh.stages.tiled_vocoder import TILE_FRAMES, TileDecoder

SLOPE = 0.1


class Conv:
    def __init__(self, voice: Voice, name: str, kernels: Kernels) -> None:
        conv = voice.convolution(name)
        place = {"device": kernels.device, "dtype": kernels.dense_dtype}
        self.weight = conv.weight[:, :, None].to(**place, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.bias = None if conv.bias is None else conv.bias.to(self.weight)
        self.stride = conv.stride
        self.reach = conv.padding
        self._dilation = conv.dilation

    def __call__(self, x: Tensor, inside: Tensor | None, slope: float = SLOPE) -> Tensor:
        """Activate, zero what lies beyond the utterance as a whole decode's padding would, and convolve."""
        x = F.leaky_relu(x, slope)
        if inside is not None:
            x.mul_(inside)
        if self.stride > 1:
            return F.conv_transpose2d(x, self.weight, self.bias, (1, self.stride), (0, self.reach))
        return F.conv2d(x, self.weight, self.bias, 1, (0, self.reach), (1, self._dilation))


class ResidualBlock:
    def __init__(self, voice: Voice, name: str, kernels: Kernels) -> None:
        lists = [names for part in ("convs", "convs1", "convs2") if (names := voice.numbered(f"{name}.{part}"))]
        self._branches = [[Conv(voice, conv, kernels) for conv in names] for names in zip(*lists, strict=True)]
        self.reach = sum(conv.reach for branch in self._branches for conv in branch)

    def __call__(self, x: Tensor, inside: Tensor | None) -> Tensor:
        for branch in self._branches:
            y = x
            for conv in branch:
                y = conv(y, inside)
            x = y.add_(x)
        return x


class HifiGan(TileDecoder):
    def __init__(self, voice: Voice, kernels: Kernels) -> None:
        self.sample_rate = voice.sample_rate
        self._pre = Conv(voice, "dec.conv_pre", kernels)
        self._post = Conv(voice, "dec.conv_post", kernels)
        self._ups = [Conv(voice, name, kernels) for name in voice.numbered("dec.ups")]
        blocks = [ResidualBlock(voice, name, kernels) for name in voice.numbered("dec.resblocks")]
        count = len(blocks) // len(self._ups)
        self._blocks = [blocks[start : start + count] for start in range(0, len(blocks), count)]
        self.channels: int = self._pre.weight.shape[1]
        self.frame_samples = math.prod(up.stride for up in self._ups)
        # From the output backwards: the context needed before each upsampling and before its blocks.
        self._margins: list[tuple[int, int]] = []
        margin = self._post.reach
        for up, level in zip(self._ups[::-1], self._blocks[::-1], strict=True):
            before_blocks = margin + max(block.reach for block in level)
            margin = math.ceil((before_blocks + up.reach) / up.stride)
            self._margins.insert(0, (margin, before_blocks))
        self.context_frames = margin + self._pre.reach

    def decode(self, tiles: np.ndarray, extents: list[tuple[int, int]]) -> np.ndarray:
        return self(torch.from_numpy(tiles), extents).cpu().numpy()

    def __call__(self, tiles: Tensor, extents: list[tuple[int, int]]) -> Tensor:
        x = tiles.to(self._pre.weight).transpose(1, 2)[:, :, None]
        starts, ends = torch.tensor(extents, device=x.device).T[:, :, None, None, None]
        room = min(min(-start, end - TILE_FRAMES) for start, end in extents)  # frames before any edge
        rate = 1

        def crop(x: Tensor, margin: int) -> tuple[Tensor, Tensor | None]:
            excess = (x.shape[3] - TILE_FRAMES * rate) // 2 - margin
            x = x[..., excess : x.shape[3] - excess]
            if room * rate >= margin:
                return x, None
            time = torch.arange(-margin, TILE_FRAMES * rate + margin, device=x.device)
            return x, ((time >= starts * rate) & (time < ends * rate)).to(x.dtype)

        x = self._pre(*crop(x, self.context_frames), slope=1.0)
        for up, level, (before_up, before_blocks) in zip(self._ups, self._blocks, self._margins, strict=True):
            reshare()
            x = up(*crop(x, before_up))
            rate *= up.stride
            x, inside = crop(x, before_blocks)
            total = level[0](x, inside)
            for block in level[1:]:
                total += block(x, inside)
            x = total.div_(len(level))
        x = self._post(*crop(x, self._post.reach), slope=0.01)
        return crop(x, 0)[0].float().tanh().flatten(1)
