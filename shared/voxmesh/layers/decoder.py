"""A Llama- or Qwen-style stack of decoder layers over a paged KV cache. Some may keep a recurrent state instead."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels
from voxmesh.kernels.graphs import GraphRunner, Inputs, Paging
from voxmesh.kernels.layout import Layout, bare_span
from voxmesh.kernels.reference import Angles
from voxmesh.layers import qwen3_5, sizes
from voxmesh.layers.attention import Attention, head_dim
from voxmesh.layers.delta_net import GatedDeltaNet
from voxmesh.layers.feed_forward import feed_forward
from voxmesh.layers.ranks import Ranks
from voxmesh.layers.rotary import Rotary, UnsupportedArchitecture
from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.scheduling.memory import DEFAULT_CACHE_BUDGET, CacheBudget, cache_tokens_in
from voxmesh.scheduling.scheduler import blocks_for
from voxmesh.scheduling.states import EMPTY
from voxmesh.weights.tensors import Take, under

MODEL_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe", "mellum", *qwen3_5.TEXT_TYPES)
MIN_STATES = 4


class DecoderLayer:
    def __init__(self, take: Take, kernels: Kernels, config: Any, layer: int, ranks: Ranks | None) -> None:
        self._all_reduce = ranks.all_reduce if ranks else lambda x: x
        self.before_attention, self.before_mlp = (
            kernels.rms_norm(take(f"{name}_layernorm.weight", config.hidden_size), config.rms_norm_eps)
            for name in ("input", "post_attention")
        )
        self.is_recurrent = sizes.is_recurrent_layer(config, layer)
        self.attention: Attention | GatedDeltaNet
        if self.is_recurrent:
            self.attention = GatedDeltaNet(under(take, "linear_attn."), kernels, config)
        else:
            self.attention = Attention(under(take, "self_attn."), kernels, config, layer)
        self.mlp = feed_forward(under(take, "mlp."), kernels, config, layer)

    def __call__(
        self, x: Tensor, delta: Tensor | None, angles: Angles, cache: Tensor, layout: Layout
    ) -> tuple[Tensor, Tensor]:
        """The hidden state is `x + delta`. The next norm computes that sum, in the same pass as its own work."""
        x, normed = self.before_attention.after(x, delta)
        x, normed = self.before_mlp.after(x, self._all_reduce(self.attention(normed, angles, cache, layout)))
        return x, self._all_reduce(self.mlp(normed))


@dataclass(frozen=True)
class Reserve:
    """The values, in the kernels' dtype, that a decoder's owner allocates after the cache has been sized."""

    fixed: int = 0
    per_token: int = 0


NO_RESERVE = Reserve()


def _free_gpu_bytes(device: torch.device, reserved_bytes: int) -> int | None:
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0] - reserved_bytes


def _pad_state_runs(state_runs: np.ndarray, tokens: int) -> np.ndarray:
    """Pad to one row a token, as a graph's inputs must have. The padding runs are empty, and touch no slot."""
    padded = np.zeros((tokens, state_runs.shape[1]), np.int32)
    padded[: len(state_runs)] = state_runs
    return padded


class Decoder:
    """Embeddings in, hidden states out. If `cache_tokens` is None, the KV cache is sized from `cache_budget`.

    With `ranks`, the decoder holds this rank's shard of each layer. No token attends to a position below `first_key`.
    """

    def __init__(
        self,
        take: Take,
        kernels: Kernels,
        config: Any,
        cache_tokens: int | None,
        ranks: Ranks | None = None,
        first_key: int = 0,
        reserve: Reserve = NO_RESERVE,
        cache_budget: CacheBudget = DEFAULT_CACHE_BUDGET,
    ) -> None:
        self.kernels = kernels
        self.first_key = first_key
        if config.hidden_act != "silu":
            raise UnsupportedArchitecture(f"the activation {config.hidden_act} is not supported; silu is")
        layer_types = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
        layer_types = [layer_type if layer_type in config.rope_parameters else None for layer_type in layer_types]
        self._rotaries = {
            layer_type: Rotary(config, head_dim(config), kernels, layer_type) for layer_type in set(layer_types)
        }
        self.rotary = self._rotaries[layer_types[0]]  # Most models have only this one.
        self._layer_type_by_range: dict[range, str | None] = {}  # Consecutive layers of one type run together.
        start = 0
        for layer_type, group in groupby(layer_types):
            end = start + len(list(group))
            self._layer_type_by_range[range(start, end)] = layer_type
            start = end
        if ranks and config.model_type in qwen3_5.TEXT_TYPES:
            raise StartupError("--tensor-parallel does not work for a model with recurrent layers")
        if ranks:
            take, config = ranks.split(take, config, head_dim(config))
        self.layers = [
            DecoderLayer(under(take, f"layers.{index}."), kernels, config, index, ranks)
            for index in range(config.num_hidden_layers)
        ]
        self.norm = kernels.rms_norm(take("norm.weight", config.hidden_size), config.rms_norm_eps)
        slot_shape = (2 * config.num_key_value_heads, head_dim(config))
        state_dim = getattr(config, "linear_value_head_dim", 0)
        dtype = kernels.dtype if ranks else kernels.cache_dtype(head_dim(config), state_dim)
        num_attending = sizes.num_attention_layers(config)
        is_recurrent = num_attending < len(self.layers)
        if cache_tokens is None:
            token_bytes = sizes.key_values_per_token(config) * dtype.itemsize
            token_bytes += sizes.state_floats_per_token(config) * torch.float32.itemsize
            token_bytes += reserve.per_token * kernels.dtype.itemsize
            free_bytes = _free_gpu_bytes(kernels.device, reserve.fixed * kernels.dtype.itemsize)
            cache_tokens = cache_tokens_in(cache_budget.usable_bytes(free_bytes), token_bytes)
        if ranks:
            ranks.join(kernels)
        self.num_blocks = (ranks.min_over_ranks(cache_tokens) if ranks else cache_tokens) // BLOCK_TOKENS
        self.context_tokens: int = min(config.max_position_embeddings, self.num_blocks * BLOCK_TOKENS)
        self.num_states = max(MIN_STATES, cache_tokens // sizes.TOKENS_PER_STATE) if is_recurrent else 0
        # Padding tokens write to the last block.
        shape = (num_attending, (self.num_blocks + 1) * BLOCK_TOKENS, *slot_shape)
        paged = iter(torch.empty(shape, dtype=dtype, device=kernels.device))
        self.caches = [
            torch.empty(self.num_states, sizes.state_slot_floats(config), device=kernels.device)
            if layer.is_recurrent
            else next(paged)
            for layer in self.layers
        ]
        self.paging = Paging(self.num_blocks, first_key, self.context_tokens)
        # A back end's fused stack would run whole layers without the all-reduces, so ranks use the reference stack.
        self.stack = (Kernels if ranks else type(kernels)).stack(kernels, self.layers, self.caches)
        self._ranks = ranks
        self.run_layers = ranks.wrap(self.stack) if ranks else self.stack

    def capture(self, name: str, parts: Sequence[range] = ()) -> None:
        """Make `run_layers` replay graphs, for the whole stack and for the layer ranges in `parts`.

        Recurrent layers take their state runs as one more input. A span that saves a snapshot has several runs, and
        each needs a launch, so its step runs without a graph.
        """
        if not self.kernels.max_graph_tokens:
            return
        device = self.kernels.device

        def step(layer_range: range, layout: Layout, x: Tensor, cos: Tensor, sin: Tensor, *runs: Tensor) -> Tensor:
            layout.state_waves = list(runs)
            return self.stack(x, (cos, sin), layout, layer_range)

        def example(rows: int) -> Inputs:
            tokens = min(rows, self.context_tokens - self.first_key)
            layout = Layout([bare_span(self.first_key, tokens, range(blocks_for(self.first_key + tokens)))], device)
            x = torch.randn(tokens, len(self.norm.weight), generator=torch.Generator().manual_seed(0))
            runs = _pad_state_runs(np.array([[EMPTY, 0, 0, tokens, 0, 0]], np.int32), tokens)
            inputs: Inputs = [layout, self.kernels.place(x), *self.rotary(layout.positions)]
            return [*inputs, runs] if self.num_states else inputs

        runners = {
            layer_range: GraphRunner(
                name, self.kernels, partial(step, layer_range), example, self.kernels.max_graph_tokens, self.paging
            )
            for layer_range in dict.fromkeys([*self._layer_type_by_range, *parts])
        }

        def run(x: Tensor, angles: Angles, layout: Layout, layer_range: range) -> Tensor:
            if layer_range not in runners or (self.num_states and len(layout.state_runs) > len(layout.spans)):
                return self.stack(x, angles, layout, layer_range)
            runs = [_pad_state_runs(layout.state_runs, len(x))] if self.num_states else []
            return runners[layer_range](layout, x, *angles, *runs)

        self.run_layers = self._ranks.wrap(run) if self._ranks else run

    def __call__(self, x: Tensor, layout: Layout) -> Tensor:
        """`x` is [tokens, hidden]. The result lacks the final norm, which only sampled rows need."""
        angles = {layer_type: rotary.look_up(layout) for layer_type, rotary in self._rotaries.items()}
        for layer_range, layer_type in self._layer_type_by_range.items():
            x = self.run_layers(x, angles[layer_type], layout, layer_range)
        return x
