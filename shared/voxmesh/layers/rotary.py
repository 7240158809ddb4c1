"""Rotary position embeddings."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels
from voxmesh.kernels.layout import Layout
from voxmesh.layers import qwen3_5

# The other types change with the sequence's length, which would invalidate cached keys.
SCALED_TYPES = ("linear", "llama3", "yarn")
TABLE_GROWTH_TOKENS = 1024


class UnsupportedArchitecture(StartupError):
    """Our layers cannot run this config."""


class Rotary:
    def __init__(self, config: Any, head_dim: int, kernels: Kernels, layer_type: str | None = None) -> None:
        parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        rope_type = parameters.get("rope_type", "default")
        if rope_type == "default":
            dim = qwen3_5.rotary_dim(config) if config.model_type in qwen3_5.TEXT_TYPES else head_dim
            exponents = torch.arange(0, dim, 2, dtype=torch.float32) / dim
            frequencies = 1.0 / parameters["rope_theta"] ** exponents
            scale = 1.0
        elif rope_type in SCALED_TYPES:
            frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config, layer_type=layer_type)
        else:
            raise UnsupportedArchitecture(
                f"rope type {rope_type} is not supported; these are: default, {', '.join(SCALED_TYPES)}"
            )
        unrotated = (0, head_dim // 2 - len(frequencies))
        self._scale = F.pad(torch.full_like(frequencies, scale), unrotated, value=1).to(kernels.device)
        frequencies = F.pad(frequencies, unrotated)
        self._frequencies = frequencies.to(kernels.device)
        self._dtype = kernels.dtype
        # M-RoPE cycles the frequencies through time, height and width, until the last two have filled their sections.
        axes = torch.zeros(len(frequencies), dtype=torch.int64)
        for axis, section in enumerate(parameters.get("mrope_section", (24, 20, 20))[1:], start=1):
            axes[axis : 3 * section : 3] = axis
        self._axes = axes.to(kernels.device)
        self._table = self(torch.arange(0, device=kernels.device))

    def look_up(self, layout: Layout) -> tuple[Tensor, Tensor]:
        """Return the angles for the layout's positions from a table, which takes two operations in place of a dozen."""
        if layout.longest > self._table[0].shape[0]:
            self._table = self(torch.arange(layout.longest + TABLE_GROWTH_TOKENS, device=self._frequencies.device))
        cos, sin = self._table
        if len(layout.spans) == 1:
            rows = slice(layout.spans[0].start, layout.longest)
            return cos[rows], sin[rows]
        return cos.index_select(0, layout.positions), sin.index_select(0, layout.positions)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return cos and sin as [tokens, 1, head_dim], in the form that `Kernels.rotation` takes.

        `positions` is [tokens], or [tokens, 3] for M-RoPE.
        """
        positions = positions[:, None] if positions.ndim == 1 else positions[:, self._axes]
        angles = positions[:, None].float() * self._frequencies
        cos = (angles.cos() * self._scale).to(self._dtype)
        sin = (angles.sin() * self._scale).to(self._dtype)
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
