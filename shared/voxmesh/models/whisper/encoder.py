"""Whisper's audio encoder."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.layers.layer_norm import layer_norm
from voxmesh.layers.tower_block import Block
from voxmesh.models.whisper.padding import Frames
from voxmesh.runtime.resumable import Parts
from voxmesh.weights.tensors import Take, under


class WhisperEncoder:
    def __init__(self, take: Take, kernels: Kernels, config: Any) -> None:
        self._heads = config.encoder_attention_heads
        width = config.d_model
        self._convolutions = [
            kernels.convolution(take(f"{name}.weight", width, inputs, 3).mT, take(f"{name}.bias", width), 1)
            for name, inputs in (("conv1", config.num_mel_bins), ("conv2", width))
        ]
        kernels = kernels.eight_bit()
        self._positions = kernels.place(take("embed_positions.weight", config.max_source_positions, width))
        self._blocks = [
            Block(under(take, f"layers.{index}."), kernels, width, config.encoder_ffn_dim)
            for index in range(config.encoder_layers)
        ]
        self._norm = layer_norm(take, kernels, "layer_norm", width)

    def __call__(self, features: Tensor, frames: Frames) -> Parts[Tensor]:
        """From [mels, 2 * the window's frames] to [those in `frames`, width]."""
        first, second = self._convolutions
        x = features.T
        x = F.gelu(first(F.pad(x, (0, 0, 1, 1)), torch.arange(len(x), device=x.device)))
        x = F.gelu(second(F.pad(x, (0, 0, 1, 1)), 2 * frames.indices.to(x.device)))
        x += self._positions[frames.indices]
        for block in self._blocks:
            x = yield from block(x, self._heads, frames.log_counts)
        return self._norm(x)
