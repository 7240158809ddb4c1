"""Whisper's audio encoder, and the parts that its decoder shares."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.kernels.reference import Linear
from voxmesh.layers.layer_norm import layer_norm
from voxmesh.models.whisper.padding import Frames
from voxmesh.runtime.resumable import Parts
from voxmesh.weights.tensors import Take, under


def projections(take: Take, kernels: Kernels, outputs: int, inputs: int, *names: str) -> Linear:
    """As one product. Keys have no bias."""
    weights = [take(f"{name}.weight", outputs, inputs) for name in names]
    biases = [torch.zeros(outputs) if "k_proj" in name else take(f"{name}.bias", outputs) for name in names]
    return kernels.linear(torch.cat(weights), torch.cat(biases))


class Block:
    """Self-attention's weights, and a feed-forward."""

    def __init__(self, take: Take, kernels: Kernels, width: int, inner: int) -> None:
        qkv = projections(take, kernels, width, width, *(f"self_attn.{own}_proj" for own in "qkv"))
        up = projections(take, kernels, inner, width, "fc1")
        self.qkv = kernels.projection(qkv, layer_norm(take, kernels, "self_attn_layer_norm", width))
        self.out = kernels.projection(projections(take, kernels, width, width, "self_attn.out_proj"))
        self.up = kernels.projection(up, layer_norm(take, kernels, "final_layer_norm", width))
        self.down = kernels.projection(projections(take, kernels, width, inner, "fc2"), activation="gelu")

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.down(self.up(x), residual=x)


class WhisperEncoder:
    def __init__(self, take: Take, kernels: Kernels, config: Any) -> None:
        self._heads = config.encoder_attention_heads
        width = config.d_model
        self._convolutions = [
            kernels.convolution(take(f"{name}.weight", width, inputs, 3).mT, take(f"{name}.bias", width), 1)
            for name, inputs in (("conv1", config.num_mel_bins), ("conv2", width))
        ]
        kernels = self._kernels = kernels.eight_bit()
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
            yield
            q, k, v = block.qkv(x).view(len(x), 3, self._heads, -1).unbind(1)
            x = block.out(self._kernels.memory(k, v, frames.log_counts)(q), residual=x)
            yield
            x = block.feed_forward(x)
        return self._norm(x)
