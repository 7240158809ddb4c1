"""A Llama- or Qwen-style stack of decoder layers over a paged KV cache. Some may keep a recurrent state instead."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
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
from voxmesh.scheduling.scheduler import blocks_for
from voxmesh.scheduling.states import EMPTY
from voxmesh.weights.tensors import Take, under

MODEL_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe", "mellum", *qwen3_5.TEXT_TYPES)
MIN_CACHE_TOKENS = 8192
MAX_CACHE_TOKENS = 131_072  # or a small stage that loads first would take the memory of a large one
CPU_CACHE_BYTES = 384 * 2**20
MIN_STATES = 4
ATTENTION_EFFICIENCY = 0.4  # its multiplications a second, against those of a matrix product
MIN_ATTENTION_TOKENS = 1024  # in a narrower model, the fixed costs of a step outweigh both


def attention_tokens(config: Any) -> float:
    """The length of context at which a token's attention takes as long as the rest of its layer."""
    queries = config.num_attention_heads * head_dim(config)
    if getattr(config, "num_experts", 0):
        inner = config.num_experts_per_tok * config.moe_intermediate_size
    else:
        inner = config.intermediate_size
    products = config.hidden_size * (2 * queries + 2 * config.num_key_value_heads * head_dim(config) + 3 * inner)
    attending_share = sizes.num_attending_layers(config) / config.num_hidden_layers
    return max(MIN_ATTENTION_TOKENS, ATTENTION_EFFICIENCY * products / (2 * queries * attending_share))


class DecoderLayer:
    def __init__(self, take: Take, kernels: Kernels, config: Any, layer: int, ranks: Ranks | None) -> None:
        self._sum = ranks.sum if ranks else lambda x: x
        self.before_attention, self.before_mlp = (
            kernels.rms_norm(take(f"{name}_layernorm.weight", config.hidden_size), config.rms_norm_eps)
            for name in ("input", "post_attention")
        )
        self.keeps_state = sizes.keeps_state(config, layer)
        self.attention: Attention | GatedDeltaNet
        if self.keeps_state:
            self.attention = GatedDeltaNet(under(take, "linear_attn."), kernels, config)
        else:
            self.attention = Attention(under(take, "self_attn."), kernels, config, layer)
        self.mlp = feed_forward(under(take, "mlp."), kernels, config, layer)

    def __call__(
        self, x: Tensor, change: Tensor | None, angles: Angles, cache: Tensor, layout: Layout
    ) -> tuple[Tensor, Tensor]:
        """The hidden state is x + change. That sum is left to the next norm, which makes it in the same pass."""
        x, normed = self.before_attention.after(x, change)
        x, normed = self.before_mlp.after(x, self._sum(self.attention(normed, angles, cache, layout)))
        return x, self._sum(self.mlp(normed))


@dataclass(frozen=True)
class Reserve:
    """What a decoder's owner allocates once the cache is sized, in values of the kernels' dtype."""

    fixed: int = 0
    per_token: int = 0


NO_RESERVE = Reserve()


def _cache_bytes(kernels: Kernels, reserved_bytes: int = 0) -> int:
    if kernels.device.type != "cuda":
        return CPU_CACHE_BYTES
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(kernels.device)[0] - reserved_bytes
    if kernels.cache_plan is None:
        return free // 3  # others may be about to load
    most, headroom = kernels.cache_plan
    return min(most, free - headroom)


def _for_each_token(state_runs: np.ndarray, tokens: int) -> np.ndarray:
    """A graph's inputs have a row for each token. Runs of no tokens fill the rest, and touch no slot."""
    padded = np.zeros((tokens, state_runs.shape[1]), np.int32)
    padded[: len(state_runs)] = state_runs
    return padded


class Decoder:
    """Embeddings in, hidden states out. `cache_tokens` of None sizes the cache from the device.

    With `ranks` it holds this rank's share of each layer. Nothing attends below `first_key`.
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
    ) -> None:
        self.kernels = kernels
        self.first_key = first_key
        if config.hidden_act != "silu":
            raise UnsupportedArchitecture(f"the activation {config.hidden_act} is not supported; silu is")
        kinds = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
        kinds = [kind if kind in config.rope_parameters else None for kind in kinds]
        self._rotaries = {kind: Rotary(config, head_dim(config), kernels, kind) for kind in set(kinds)}
        self.rotary = self._rotaries[kinds[0]]  # in most models, the only one
        runs = [(kind, len(list(run))) for kind, run in groupby(kinds)]
        ends = accumulate(count for _, count in runs)
        self._runs = {range(end - count, end): kind for (kind, count), end in zip(runs, ends, strict=True)}
        if ranks and config.model_type in qwen3_5.TEXT_TYPES:
            raise StartupError("--tensor-parallel does not work for a model with recurrent layers")
        if ranks:
            take, config = ranks.split(take, config, head_dim(config))
        self.layers = [
            DecoderLayer(under(take, f"layers.{index}."), kernels, config, index, ranks)
            for index in range(config.num_hidden_layers)
        ]
        self.norm = kernels.rms_norm(take("norm.weight", config.hidden_size), config.rms_norm_eps)
        slot = (2 * config.num_key_value_heads, head_dim(config))
        dtype = kernels.dtype if ranks else kernels.cache_dtype(slot[1], getattr(config, "linear_value_head_dim", 0))
        num_attending = sizes.num_attending_layers(config)
        is_recurrent = num_attending < len(self.layers)
        if cache_tokens is None:
            token_bytes = sizes.key_values_per_token(config) * dtype.itemsize
            token_bytes += sizes.state_floats_per_token(config) * torch.float32.itemsize
            token_bytes += reserve.per_token * kernels.dtype.itemsize
            room = _cache_bytes(kernels, reserve.fixed * kernels.dtype.itemsize)
            cache_tokens = min(max(MIN_CACHE_TOKENS, room // token_bytes), MAX_CACHE_TOKENS)
        if ranks:
            ranks.join(self)
        self.blocks = (ranks.min_over_ranks(cache_tokens) if ranks else cache_tokens) // BLOCK_TOKENS
        self.context_tokens: int = min(config.max_position_embeddings, self.blocks * BLOCK_TOKENS)
        self.num_states = max(MIN_STATES, cache_tokens // sizes.TOKENS_PER_STATE) if is_recurrent else 0
        shape = (num_attending, (self.blocks + 1) * BLOCK_TOKENS, *slot)  # the last is for padding
        paged = iter(torch.empty(shape, dtype=dtype, device=kernels.device))
        self.caches = [
            torch.empty(self.num_states, sizes.state_slot_floats(config), device=kernels.device)
            if layer.keeps_state
            else next(paged)
            for layer in self.layers
        ]
        self.paging = Paging(self.blocks, first_key, self.context_tokens)
        # A back end's own stack would run whole layers, without the sums over the ranks.
        self.stack = (Kernels if ranks else type(kernels)).stack(kernels, self.layers, self.caches)
        self._ranks = ranks
        self.run_layers = ranks.leading(self.stack) if ranks else self.stack

    def capture(self, name: str, parts: Sequence[range] = ()) -> None:
        """Make `run_layers` replay graphs, for the whole stack and for these parts of it.

        Recurrent layers take their state runs as one more input. A step in which a span has several, since it leaves a
        snapshot on its way, needs a launch for each and runs without a graph.
        """
        if not self.kernels.static_tokens:
            return
        device = self.kernels.device

        def step(which: range, layout: Layout, x: Tensor, cos: Tensor, sin: Tensor, *runs: Tensor) -> Tensor:
            layout.state_waves = list(runs)
            return self.stack(x, (cos, sin), layout, which)

        def example(rows: int) -> Inputs:
            tokens = min(rows, self.context_tokens - self.first_key)
            layout = Layout([bare_span(self.first_key, tokens, range(blocks_for(self.first_key + tokens)))], device)
            x = torch.randn(tokens, len(self.norm.weight), generator=torch.Generator().manual_seed(0))
            runs = _for_each_token(np.array([[EMPTY, 0, 0, tokens, 0, 0]], np.int32), tokens)
            return [layout, self.kernels.place(x), *self.rotary(layout.positions), *[runs] * bool(self.num_states)]

        runners = {
            which: GraphRunner(
                name, self.kernels, partial(step, which), example, self.kernels.static_tokens, self.paging
            )
            for which in dict.fromkeys([*self._runs, *parts])
        }

        def run(x: Tensor, angles: Angles, layout: Layout, which: range) -> Tensor:
            if which not in runners or (self.num_states and len(layout.state_runs) > len(layout.spans)):
                return self.stack(x, angles, layout, which)
            runs = [_for_each_token(layout.state_runs, len(x))] if self.num_states else []
            return runners[which](layout, x, *angles, *runs)

        self.run_layers = self._ranks.leading(run) if self._ranks else run

    def __call__(self, x: Tensor, layout: Layout) -> Tensor:
        """x is [tokens, hidden]. The result lacks the final norm, which only sampled rows need."""
        angles = {kind: rotary.look_up(layout) for kind, rotary in self._rotaries.items()}
        for which, kind in self._runs.items():
            x = self.run_layers(x, angles[kind], layout, which)
        return x
