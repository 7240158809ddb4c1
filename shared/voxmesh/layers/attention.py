"""Grouped-query attention over a paged KV cache."""

from typing import Any

import torch
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.kernels.layout import Layout
from voxmesh.kernels.reference import Angles
from voxmesh.layers import qwen3_5
from voxmesh.layers.feed_forward import fused_linear
from voxmesh.weights.tensors import Take


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class Attention:
    def __init__(self, take: Take, kernels: Kernels, config: Any, layer: int) -> None:
        self.heads = config.num_attention_heads
        kv_heads = config.num_key_value_heads
        self._dim = head_dim(config)
        q = self.heads * self._dim
        kv = kv_heads * self._dim
        hidden = config.hidden_size
        bias = getattr(config, "attention_bias", False)
        qkv_bias = bias or config.model_type == "qwen2"
        widths = {"q_proj": q, "k_proj": kv, "v_proj": kv}
        self.has_output_gate = config.model_type in qwen3_5.TEXT_TYPES
        if self.has_output_gate:
            widths["output_gate"] = q
        self.qkv = fused_linear(take, kernels, hidden, qkv_bias, **widths)
        self.out = fused_linear(take, kernels, q, bias, o_proj=hidden)
        self.qk_norm = None
        if config.model_type not in ("llama", "qwen2"):
            q_norm = take("q_norm.weight", self._dim)
            k_norm = take("k_norm.weight", self._dim)
            per_head = torch.stack([q_norm] * self.heads + [k_norm] * kv_heads)
            self.qk_norm = kernels.rms_norm(per_head, config.rms_norm_eps)
        layer_types = getattr(config, "layer_types", None)
        sliding = not layer_types or layer_types[layer] == "sliding_attention"
        self.window = getattr(config, "sliding_window", None) if sliding else None
        self._rotate = kernels.rotation(self.heads, kv_heads, self._dim, self.qk_norm)
        self._attend = kernels.attention(self.heads, kv_heads, self._dim, self.window)

    def __call__(self, x: Tensor, angles: Angles, cache: Tensor, layout: Layout) -> Tensor:
        return self.out(self.attend_projected(self.qkv(x), angles, cache, layout))

    def attend_projected(self, qkv: Tensor, angles: Angles, cache: Tensor, layout: Layout) -> Tensor:
        """Compute everything between the QKV projection and the output projection."""
        qkv = qkv.view(len(qkv), -1, self._dim)
        gate = None
        if self.has_output_gate:
            gate = qkv[:, -self.heads :].flatten(1).sigmoid()
            qkv = qkv[:, : -self.heads].contiguous()
        attended = self._attend(self._rotate(qkv, angles, cache, layout), cache, layout)
        return attended if gate is None else attended * gate
