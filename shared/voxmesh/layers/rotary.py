"""Rotary position embeddings."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels

# The other types change with the sequence's length, which would invalidate cached keys.
SCALED_TYPES = ("linear", "llama3", "yarn")


class UnsupportedArchitecture(StartupError):
    """Our layers cannot run this config."""


class Rotary:
    def __init__(self, config: Any, head_dim: int, kernels: Kernels, layer_type: str | None = None) -> None:
        parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        kind = parameters.get("rope_type", "default")
        if kind == "default":
            exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
            frequencies = 1.0 / parameters["rope_theta"] ** exponents
            self._scale = 1.0
        elif kind in SCALED_TYPES:
            frequencies, self._scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        else:
            raise UnsupportedArchitecture(
                f"rope type {kind} is not supported; these are: default, {', '.join(SCALED_TYPES)}"
            )
        self._frequencies = frequencies.to(kernels.device)
        self._dtype = kernels.dtype
        # M-RoPE: frequencies take turns between time, height and width, until the last two have their share.
        axes = torch.zeros(len(frequencies), dtype=torch.int64)
        for axis, share in enumerate(parameters.get("mrope_section", (24, 20, 20))[1:], start=1):
            axes[axis : 3 * share : 3] = axis
        self._axes = axes.to(kernels.device)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin, [tokens, 1, head_dim], in the form that `Kernels.rotation` takes.

        positions is [tokens], or for M-RoPE [tokens, 3].
        """
        positions = positions[:, None] if positions.ndim == 1 else positions[:, self._axes]
        angles = positions[:, None].float() * self._frequencies
        cos = (angles.cos() * self._scale).to(self._dtype)
        sin = (angles.sin() * self._scale).to(self._dtype)
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
