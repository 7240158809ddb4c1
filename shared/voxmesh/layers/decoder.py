"""A Llama- or Qwen-style stack of decoder layers over a paged KV cache."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from voxmesh.engine.blocks import BLOCK_TOKENS
from voxmesh.engine.layout import Layout
from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels
from voxmesh.layers.feed_forward import feed_forward, fused_linear
from voxmesh.layers.rotary import Rotary
from voxmesh.weights import Take, under

MIN_CACHE_TOKENS = 8192
MAX_CACHE_TOKENS = 131_072  # or a small stage that loads first would take the memory of a large one
CPU_CACHE_BYTES = 384 * 2**20


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class Attention:
    def __init__(self, take: Take, kernels: Kernels, config: Any, layer: int) -> None:
        self._kernels = kernels
        self.heads, kv_heads, self._dim = (
            config.num_attention_heads,
            config.num_key_value_heads,
            head_dim(config),
        )
        self._rotated = self.heads + kv_heads
        q, kv, hidden = self.heads * self._dim, kv_heads * self._dim, config.hidden_size
        bias = getattr(config, "attention_bias", False)
        qkv_bias = bias or config.model_type == "qwen2"
        self.qkv = fused_linear(take, kernels, hidden, qkv_bias, q_proj=q, k_proj=kv, v_proj=kv)
        self.out = fused_linear(take, kernels, q, bias, o_proj=hidden)
        self.qk_norm = None
        if config.model_type not in ("llama", "qwen2"):
            q_norm, k_norm = take("q_norm.weight", self._dim), take("k_norm.weight", self._dim)
            per_head = torch.stack([q_norm] * self.heads + [k_norm] * kv_heads)
            self.qk_norm = kernels.rms_norm(per_head, config.rms_norm_eps)
        kinds = getattr(config, "layer_types", None)
        sliding = not kinds or kinds[layer] == "sliding_attention"
        self.window = getattr(config, "sliding_window", None) if sliding else None

    def __call__(self, x: Tensor, angles: tuple[Tensor, Tensor], cache: Tensor, layout: Layout) -> Tensor:
        qkv = self.qkv(x).view(len(x), -1, self._dim)
        qk = qkv[:, : self._rotated]
        if self.qk_norm is not None:
            qk.copy_(self.qk_norm(qk))
        self._kernels.rotate(qk, *angles)
        q, kv = qkv.tensor_split([self.heads], 1)
        return self.out(self._kernels.attend(q, kv, cache, layout, self.window))


class DecoderLayer:
    def __init__(self, take: Take, kernels: Kernels, config: Any, layer: int) -> None:
        self.before_attention, self.before_mlp = (
            kernels.rms_norm(take(f"{name}_layernorm.weight", config.hidden_size), config.rms_norm_eps)
            for name in ("input", "post_attention")
        )
        self.attention = Attention(under(take, "self_attn."), kernels, config, layer)
        self.mlp = feed_forward(under(take, "mlp."), kernels, config, layer)

    def __call__(self, x: Tensor, angles: tuple[Tensor, Tensor], cache: Tensor, layout: Layout) -> Tensor:
        x = self.attention(self.before_attention(x), angles, cache, layout).add_(x)
        return self.mlp(self.before_mlp(x)).add_(x)


class Decoder:
    """Embeddings in, hidden states out. `cache_tokens` of None sizes the cache from the device."""

    def __init__(self, take: Take, kernels: Kernels, config: Any, cache_tokens: int | None) -> None:
        if config.hidden_act != "silu":
            raise StartupError(f"the activation {config.hidden_act} is not supported; silu is")
        kinds = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
        self._rope_kinds = [kind if kind in config.rope_parameters else None for kind in kinds]
        self._rotaries = {
            kind: Rotary(config, head_dim(config), kernels, kind) for kind in set(self._rope_kinds)
        }
        self.rotary = self._rotaries[self._rope_kinds[0]]  # in most models, the only one
        self.layers = [
            DecoderLayer(under(take, f"layers.{index}."), kernels, config, index)
            for index in range(config.num_hidden_layers)
        ]
        self.norm = kernels.rms_norm(take("norm.weight", config.hidden_size), config.rms_norm_eps)
        slot = (2 * config.num_key_value_heads, head_dim(config))
        if cache_tokens is None:
            on_gpu = kernels.device.type == "cuda"
            budget = torch.cuda.mem_get_info(kernels.device)[0] // 3 if on_gpu else CPU_CACHE_BYTES
            token_bytes = len(self.layers) * slot[0] * slot[1] * kernels.dtype.itemsize
            cache_tokens = min(max(MIN_CACHE_TOKENS, budget // token_bytes), MAX_CACHE_TOKENS)
        self.blocks = cache_tokens // BLOCK_TOKENS
        self.context_tokens: int = min(config.max_position_embeddings, self.blocks * BLOCK_TOKENS)
        shape = (len(self.layers), self.blocks * BLOCK_TOKENS, *slot)
        self.caches = torch.empty(shape, dtype=kernels.dtype, device=kernels.device).unbind()
        self.run_layers = kernels.stack(self.layers, self.caches)

    def __call__(self, x: Tensor, layout: Layout) -> Tensor:
        """x is [tokens, hidden]. The result lacks the final norm, which only sampled rows need."""
        angles, done = {kind: rotary(layout.positions) for kind, rotary in self._rotaries.items()}, 0
        for kind, run in groupby(self._rope_kinds):
            which = range(done, done + len(list(run)))
            x, done = self.run_layers(x, angles[kind], layout, which), which.stop
        return x
