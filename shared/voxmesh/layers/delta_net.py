"""Gated DeltaNet: linear attention, which keeps a state of fixed size for a sequence in place of keys and values."""

from typing import Any

import torch
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.kernels.delta_rule import DeltaRecurrence
from voxmesh.kernels.layout import Layout
from voxmesh.kernels.reference import Angles
from voxmesh.layers.feed_forward import fused_linear
from voxmesh.weights.tensors import Take


class GatedDeltaNet:
    def __init__(self, take: Take, kernels: Kernels, config: Any) -> None:
        heads = config.linear_num_value_heads
        values = heads * config.linear_value_head_dim
        channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
        widths = {"in_proj_qkv": channels, "in_proj_b": heads, "in_proj_a": heads, "in_proj_z": values}
        self.qkv = fused_linear(take, kernels, config.hidden_size, False, **widths)
        self.out = fused_linear(take, kernels, values, out_proj=config.hidden_size)

        def place(tensor: Tensor) -> Tensor:
            return tensor.to(kernels.device, torch.float32, copy=True).contiguous()

        self.recurrence = DeltaRecurrence(
            heads=heads,
            key_heads=config.linear_num_key_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            taps=place(take("conv1d.weight", channels, 1, config.linear_conv_kernel_dim)[:, 0].T),
            decay_speed=place(take("A_log", heads)).exp(),
            decay_bias=place(take("dt_bias", heads)),
            norm_weight=place(take("norm.weight", config.linear_value_head_dim)),
            eps=config.rms_norm_eps,
        )
        self._mix = kernels.recurrence(self.recurrence)

    def __call__(self, x: Tensor, angles: Angles, cache: Tensor, layout: Layout) -> Tensor:
        return self.out(self._mix(self.qkv(x), cache, layout))
