"""Whisper's text decoder: one step takes some tokens of each window, each at its own position."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.kernels.reference import Memory
from voxmesh.layers.layer_norm import layer_norm
from voxmesh.layers.tower_block import TowerBlock, projections
from voxmesh.models.whisper.padding import KeptFrames
from voxmesh.runtime.time_slicing import Sliceable
from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.scheduling.scheduler import blocks_for
from voxmesh.weights.tensors import Take, under


@dataclass
class WindowCache:
    """The decoder's caches for one window."""

    memories: list[Memory]  # each layer's cross-attention keys and values
    cache: Tensor  # [layers, keys and values, heads, positions, dim], or as the back end arranges it
    queries: Tensor  # [layers, positions, heads, dim]: the cross-attention queries, which alignment reads
    alignment_keys: Tensor  # [alignment heads, frames of sound, dim]
    described: Any = None  # the native back end keeps its pointers to these tensors here


class Feed(NamedTuple):
    """A window's input to one step. The KV cache is written by position, so an earlier `position` rolls it back."""

    state: WindowCache
    position: int
    tokens: Sequence[int]

    @property
    def positions(self) -> slice:
        return slice(self.position, self.position + len(self.tokens))


class WhisperDecoderLayer:
    def __init__(self, take: Take, kernels: Kernels, config: Any, index: int) -> None:
        self._index = index
        self._heads = config.decoder_attention_heads
        width = config.d_model
        cross = under(take, "encoder_attn.")
        self.block = TowerBlock(take, kernels, width, config.decoder_ffn_dim)
        cross_norm = layer_norm(take, kernels, "encoder_attn_layer_norm", width)
        self.cross_q = kernels.projection(projections(cross, kernels, width, width, "q_proj"), cross_norm)
        self.cross_kv = projections(cross, kernels, width, width, "k_proj", "v_proj")
        self.cross_out = kernels.projection(projections(cross, kernels, width, width, "out_proj"))

    def __call__(self, x: Tensor, feeds: Sequence[Feed]) -> Tensor:
        """x is [the feeds' tokens, width]."""
        block = self.block
        num_tokens = [len(feed.tokens) for feed in feeds]
        qkv = block.qkv(x).view(len(x), 3, self._heads, -1)
        x = block.out(torch.cat(list(map(self._self_attention, qkv.split(num_tokens), feeds))), residual=x)
        q = self.cross_q(x).view(len(x), self._heads, -1)
        x = self.cross_out(torch.cat(list(map(self._cross_attention, q.split(num_tokens), feeds))), residual=x)
        return block.feed_forward(x)

    def _self_attention(self, qkv: Tensor, feed: Feed) -> Tensor:
        qkv = qkv.permute(1, 2, 0, 3)
        past = feed.state.cache[self._index, :, :, : feed.positions.stop]
        past[:, :, feed.positions] = qkv[1:]
        mask = None
        if len(feed.tokens) > 1:
            mask = qkv.new_ones(len(feed.tokens), feed.positions.stop, dtype=torch.bool).tril(feed.position)
        return F.scaled_dot_product_attention(qkv[:1], past[:1], past[1:], mask)[0].transpose(0, 1).flatten(1)

    def _cross_attention(self, q: Tensor, feed: Feed) -> Tensor:
        feed.state.queries[self._index, feed.positions] = q
        return feed.state.memories[self._index](q)


class WhisperDecoder:
    """`alignment_heads` are the (layer, head) pairs whose attention follows the speech."""

    def __init__(self, take: Take, kernels: Kernels, config: Any, alignment_heads: Sequence[Sequence[int]]) -> None:
        width = config.d_model
        self.max_positions = config.max_target_positions
        kernels = self._kernels = kernels.eight_bit()
        self._layers = [
            WhisperDecoderLayer(under(take, f"layers.{i}."), kernels, config, i) for i in range(config.decoder_layers)
        ]
        self._heads = config.decoder_attention_heads
        self._alignment_heads = sorted(map(tuple, alignment_heads))
        embeddings = take("embed_tokens.weight", config.vocab_size, width)
        head = kernels.head(embeddings)
        self._head = kernels.projection(head, layer_norm(take, kernels, "layer_norm", width))
        self._embed = kernels.embedding(embeddings, head)
        self._positions = kernels.place(take("embed_positions.weight", self.max_positions, width))
        self._stack = kernels.cross_stack(self._layers, width // self._heads)

    def begin(self, audio: Tensor, frames: KeptFrames, sound_frames: int) -> Sliceable[WindowCache]:
        """Compute the cross-attention keys and values from `audio`, the encoder's output, and allocate the caches."""
        memories = []
        alignment_keys = []
        for index, layer in enumerate(self._layers):
            yield
            keys, values = layer.cross_kv(audio).view(len(audio), 2, self._heads, -1).unbind(1)
            memories.append(self._kernels.memory(keys, values, frames.log_counts))
            heads = [head for layer_index, head in self._alignment_heads if layer_index == index]
            alignment_keys.append(keys[:sound_frames, heads].transpose(0, 1))
        dim = audio.shape[1] // self._heads
        positions = blocks_for(self.max_positions) * BLOCK_TOKENS
        cache = audio.new_empty(len(self._layers), 2, self._heads, positions, dim, dtype=self._kernels.cache_dtype(dim))
        queries = audio.new_empty(len(self._layers), positions, self._heads, dim)
        return WindowCache(memories, cache, queries, torch.cat(alignment_keys))

    def step(self, feeds: Sequence[Feed]) -> Tensor:
        """Return the logits after each feed's last token, in float32 on the CPU."""
        tokens = [token for feed in feeds for token in feed.tokens]
        positions = [feed.position + offset for feed in feeds for offset in range(len(feed.tokens))]
        x = self._embed(torch.tensor(tokens, device=self._positions.device)) + self._positions[positions]
        x = self._stack(x, feeds)
        if len(x) > len(feeds):
            x = x[[end - 1 for end in accumulate(len(feed.tokens) for feed in feeds)]]
        return self._head(x).float().cpu()

    def attention(self, state: WindowCache, positions: slice) -> Tensor:
        """Return the cross-attention weights of these positions, as [alignment heads, positions, frames of sound]."""
        queries = torch.stack([state.queries[layer, positions, head] for layer, head in self._alignment_heads])
        scores = queries.float() @ state.alignment_keys.float().mT
        return (scores * queries.shape[-1] ** -0.5).softmax(-1)
