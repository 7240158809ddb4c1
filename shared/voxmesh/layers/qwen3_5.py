"""Adapts Qwen3.5 and Qwen3.6 to our layers, by rearranging their tensors as they load."""

import copy
from typing import Any

import torch
from torch import Tensor

from voxmesh.weights.tensors import Take

TEXT_TYPES = ("qwen3_5_text", "qwen3_5_moe_text")


def rotary_dim(config: Any) -> int:
    """Return the number of a head's elements that RoPE rotates."""
    return int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1.0))


def adapt(take: Take, config: Any) -> tuple[Take, Any]:
    """Return `take` and the config in our layers' form. Other models pass through unchanged."""
    if config.model_type not in TEXT_TYPES:
        return take, config
    config = copy.copy(config)
    config.norm_topk_prob = True
    config.mlp_only_layers = []
    config.decoder_sparse_step = 1
    order = _head_order(config.head_dim, rotary_dim(config))

    def reorder_heads(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (-1, config.head_dim))[:, order].flatten(0, 1)

    def take_adapted(name: str, *shape: int) -> Tensor:
        module = name.rpartition(".")[0].rpartition(".")[2]
        if module in ("q_proj", "output_gate"):  # The checkpoint stores these two as one matrix, head by head.
            both = take(name.replace("output_gate", "q_proj"), 2 * shape[0], *shape[1:])
            q, gate = both.unflatten(0, (-1, 2, config.head_dim)).unbind(1)
            return reorder_heads(q.flatten(0, 1)) if module == "q_proj" else gate.flatten(0, 1)
        tensor = take(name, *shape)
        if "norm" in module and "linear_attn." not in name:  # The checkpoint stores these norms' weights minus 1.
            tensor = tensor.float() + 1
        return reorder_heads(tensor) if module in ("k_proj", "q_norm", "k_norm") else tensor

    return take_adapted, config


def mtp_config(config: Any) -> Any:
    """The MTP head's decoder is one layer of full attention."""
    config = copy.copy(config)
    config.num_hidden_layers = 1
    config.layer_types = ["full_attention"]
    return config


def _head_order(head_dim: int, num_rotated: int) -> Tensor:
    """Our kernels rotate element i of a head with element i + head_dim / 2, so each half starts with rotated ones.

    Queries and keys take the same order, which leaves their products as they were.
    """
    rotated = torch.arange(num_rotated).view(2, -1)
    fixed = torch.arange(num_rotated, head_dim).view(2, (head_dim - num_rotated) // 2)
    return torch.cat([rotated, fixed], 1).flatten()
