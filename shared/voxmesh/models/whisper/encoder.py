"""Whisper's audio encoder."""

from typing import Any

import torch
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.kernels.graphs import GraphRunner
from voxmesh.layers.layer_norm import layer_norm
from voxmesh.layers.tower_block import TowerBlock, WhisperStem
from voxmesh.models.whisper.padding import KeptFrames
from voxmesh.runtime.time_slicing import Sliceable, run_to_end
from voxmesh.weights.tensors import Take, under


class WhisperEncoder:
    def __init__(self, take: Take, kernels: Kernels, config: Any) -> None:
        self._heads = config.encoder_attention_heads
        width = config.d_model
        self._stem = WhisperStem(take, kernels, config)
        kernels = kernels.eight_bit()
        self._blocks = [
            TowerBlock(under(take, f"layers.{index}."), kernels, width, config.encoder_ffn_dim)
            for index in range(config.encoder_layers)
        ]
        self._norm = layer_norm(take, kernels, "layer_norm", width)
        self._whole_window = KeptFrames(torch.arange(config.max_source_positions, device=kernels.device), None)

        def example(windows: int) -> list[Tensor]:
            shape = (windows, config.num_mel_bins, 2 * config.max_source_positions)
            return [kernels.place(torch.randn(shape, generator=torch.Generator().manual_seed(0)))]

        self._runner = GraphRunner("Whisper's encoder", kernels, self._encode_window, example, max_rows=1)

    def __call__(self, features: Tensor, frames: KeptFrames) -> Sliceable[Tensor]:
        """Map [mels, mel frames] to a row for each of `frames`. A CUDA graph encodes only whole windows, in one go."""
        if self._runner.sizes and frames.log_counts is None:
            return self._runner(features[None])[0]
        return (yield from self._encode(features, frames))

    def _encode_window(self, features: Tensor) -> Tensor:
        return run_to_end(self._encode(features[0], self._whole_window))[None]

    def _encode(self, features: Tensor, frames: KeptFrames) -> Sliceable[Tensor]:
        x = self._stem(features.T, frames.indices)
        for block in self._blocks:
            x = yield from block(x, self._heads, frames.log_counts)
        return self._norm(x)
