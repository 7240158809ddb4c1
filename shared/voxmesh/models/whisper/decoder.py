"""Whisper's text decoder: greedy, a token at a time for any windows, each at its own position."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.kernels.reference import Memory
from voxmesh.kernels.sampler import likeliest
from voxmesh.layers.layer_norm import layer_norm
from voxmesh.models.whisper.encoder import Block, projections
from voxmesh.models.whisper.padding import Frames
from voxmesh.weights.tensors import Take, under


@dataclass
class Decoding:
    """One window's state."""

    heard: list[Memory]  # for each layer
    cache: Tensor  # [layers, keys and values, heads, positions, dim]
    prompt: list[int | None]  # None is a language that is yet to be detected
    max_tokens: int
    position: int = 0  # of the token that the next step takes
    text: list[int] = field(default_factory=list)
    done: bool = False

    @property
    def token(self) -> int | None:
        return self.text[-1] if self.text else self.prompt[self.position]


class Layer:
    def __init__(self, take: Take, kernels: Kernels, config: Any, index: int) -> None:
        self._kernels = kernels
        self._index = index
        self._heads = config.decoder_attention_heads
        width = config.d_model
        self._block = Block(take, kernels, width, config.decoder_ffn_dim)
        self._cross_norm = layer_norm(take, kernels, "encoder_attn_layer_norm", width)
        self._cross_q, self._cross_kv, self._cross_out = (
            projections(under(take, "encoder_attn."), kernels, width, width, *names)
            for names in (["q_proj"], ["k_proj", "v_proj"], ["out_proj"])
        )

    def listen(self, audio: Tensor, frames: Frames) -> Memory:
        keys, values = self._cross_kv(audio).view(len(audio), 2, self._heads, -1).unbind(1)
        return self._kernels.memory(keys, values, frames.log_counts)

    def __call__(self, x: Tensor, rows: Sequence[Decoding]) -> Tensor:
        """x is [rows, width]."""
        block = self._block
        qkv = block.qkv(block.norm(x)).view(len(rows), 3, self._heads, 1, -1)
        mixed = [self._attend_to_text(own, row) for own, row in zip(qkv, rows, strict=True)]
        x = block.out(torch.cat(mixed)).add_(x)
        q = self._cross_q(self._cross_norm(x)).view(len(rows), 1, self._heads, -1)
        mixed = [row.heard[self._index](own) for own, row in zip(q, rows, strict=True)]
        return block.feed_forward(self._cross_out(torch.cat(mixed)).add_(x))

    def _attend_to_text(self, qkv: Tensor, row: Decoding) -> Tensor:
        past = row.cache[self._index, :, :, : row.position + 1]
        past[:, :, -1:] = qkv[1:]
        return F.scaled_dot_product_attention(qkv[:1], past[:1], past[1:]).flatten(1)


class WhisperDecoder:
    def __init__(self, take: Take, kernels: Kernels, config: Any, generation: dict[str, Any]) -> None:
        width = config.d_model
        self._heads = config.decoder_attention_heads
        embeddings = take("embed_tokens.weight", config.vocab_size, width)
        self._head = kernels.head(embeddings)
        self._embed = kernels.embedding(embeddings, self._head)
        self._positions = kernels.place(take("embed_positions.weight", config.max_target_positions, width))
        self._layers = [Layer(under(take, f"layers.{i}."), kernels, config, i) for i in range(config.decoder_layers)]
        self._norm = layer_norm(take, kernels, "layer_norm", width)
        self._generation = generation
        self._eos = generation["eos_token_id"]

        def only(allowed: set[int]) -> Tensor:
            mask = torch.full((config.vocab_size,), -torch.inf)
            return mask.index_fill(0, torch.tensor(sorted(allowed)), 0).to(kernels.device)

        self.languages = {name[2:-2]: token for name, token in generation.get("lang_to_id", {"<|en|>": 0}).items()}
        self._language_names = {token: name for name, token in self.languages.items()}
        text = set(range(self._eos + 1)) - set(generation.get("suppress_tokens") or ())
        self._language_mask = only(set(self.languages.values()))
        self._text_mask = only(text)
        self._first_text_mask = only(text - set(generation.get("begin_suppress_tokens") or ()))

    def begin(self, audio: Tensor, frames: Frames, max_tokens: int, language: str) -> Decoding:
        """`audio` is the encoder's output. An empty language is detected."""
        generation = self._generation
        prompt = [generation["decoder_start_token_id"]]
        if generation.get("is_multilingual"):
            prompt += [self.languages.get(language), generation["task_to_id"]["transcribe"]]
        prompt.append(generation["no_timestamps_token_id"])
        max_tokens = min(max_tokens, len(self._positions) - len(prompt))
        dim = audio.shape[1] // self._heads
        cache = audio.new_empty(len(self._layers), 2, self._heads, len(prompt) + max_tokens, dim)
        return Decoding([layer.listen(audio, frames) for layer in self._layers], cache, prompt, max_tokens)

    def language_of(self, row: Decoding) -> str:
        return self._language_names[row.prompt[1]] if self._generation.get("is_multilingual") else "en"

    def step(self, rows: Sequence[Decoding]) -> None:
        device = self._positions.device
        x = self._embed(torch.tensor([row.token for row in rows], device=device))
        x = x + self._positions[[row.position for row in rows]]
        for layer in self._layers:
            x = layer(x, rows)
        for row in rows:
            row.position += 1
        masks = {index: mask for index, row in enumerate(rows) if (mask := self._mask(row)) is not None}
        if masks:
            logits = self._head(self._norm(x[list(masks)])) + torch.stack(list(masks.values()))
            for index, token in zip(masks, likeliest(logits).tolist(), strict=True):
                self._take(rows[index], token)

    def _mask(self, row: Decoding) -> Tensor | None:
        """The tokens among which the model chooses the row's next, or None if the prompt gives it."""
        if row.position < len(row.prompt):
            return self._language_mask if row.prompt[row.position] is None else None
        return self._text_mask if row.text else self._first_text_mask

    def _take(self, row: Decoding, token: int) -> None:
        if row.position < len(row.prompt):
            row.prompt[row.position] = token
        elif token == self._eos:
            row.done = True
        else:
            row.text.append(token)
            row.done = len(row.text) == row.max_tokens
