"""Whisper's text decoder, greedy and batched, on packed weights."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.kernels.reference import Memory
from voxmesh.models.whisper.encoder import Block, layer_norm, projections
from voxmesh.runtime.cores import reshare
from voxmesh.weights.tensors import Take, under


class Layer:
    def __init__(self, take: Take, kernels: Kernels, config: Any) -> None:
        self._kernels = kernels
        self._heads = config.decoder_attention_heads
        width = config.d_model
        self._block = Block(take, kernels, width, config.decoder_ffn_dim)
        self._cross_norm = layer_norm(take, kernels, "encoder_attn_layer_norm", width)
        self._cross_q, self._cross_kv, self._cross_out = (
            projections(under(take, "encoder_attn."), kernels, width, width, *names)
            for names in (["q_proj"], ["k_proj", "v_proj"], ["out_proj"])
        )

    def listen(self, audio: Tensor) -> Memory:
        kv = self._cross_kv(audio.flatten(0, 1)).view(*audio.shape[:2], 2, self._heads, -1)
        return self._kernels.memory(*kv.unbind(2))

    def __call__(self, x: Tensor, past: Tensor | None, heard: Memory, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        """One token of each row, x [rows, width]. Also returns `past` with that token's keys and values."""
        block = self._block
        qkv = block.qkv(block.norm(x)).view(len(x), 3, self._heads, 1, -1)
        past = qkv[:, 1:] if past is None else torch.cat([past, qkv[:, 1:]], 3)
        x = x + block.out(F.scaled_dot_product_attention(qkv[:, 0], past[:, 0], past[:, 1]).flatten(1))
        q = self._cross_q(self._cross_norm(x)).view(len(x), 1, self._heads, -1)
        return block.feed_forward(x + self._cross_out(heard(q, rows).flatten(1))), past


class WhisperDecoder:
    def __init__(self, take: Take, kernels: Kernels, config: Any, generation: dict[str, Any]) -> None:
        width = config.d_model
        embeddings = take("embed_tokens.weight", config.vocab_size, width)
        self._head = kernels.linear(embeddings)
        self._embed = kernels.embedding(embeddings, self._head)
        self._positions = kernels.place(take("embed_positions.weight", config.max_target_positions, width))
        self._layers = [Layer(under(take, f"layers.{i}."), kernels, config) for i in range(config.decoder_layers)]
        self._norm = layer_norm(take, kernels, "layer_norm", width)
        self._eos = generation["eos_token_id"]

        def only(allowed: Sequence[int]) -> Tensor:
            return (
                torch.full((config.vocab_size,), -torch.inf).index_fill(0, torch.tensor(allowed), 0).to(kernels.device)
            )

        # A prompt entry is a token, or a mask within which the model chooses: that detects the language.
        self.languages = {name[2:-2]: token for name, token in generation.get("lang_to_id", {"<|en|>": 0}).items()}
        self._prompt: list[int | Tensor] = [generation["decoder_start_token_id"]]
        if generation.get("is_multilingual"):
            self._prompt += [only(list(generation["lang_to_id"].values())), generation["task_to_id"]["transcribe"]]
        self._prompt.append(generation["no_timestamps_token_id"])
        text = set(range(self._eos + 1)) - set(generation.get("suppress_tokens") or ())
        self._text = only(sorted(text))
        self._first_text = only(sorted(text - set(generation.get("begin_suppress_tokens") or ())))

    def transcribe(
        self, audio: Tensor, max_tokens: Sequence[int], languages: Sequence[str]
    ) -> tuple[list[list[int]], list[str]]:
        """Each row's text tokens and language, which is detected if empty. A row leaves the batch when it ends."""
        heard = [layer.listen(audio) for layer in self._layers]
        pasts: list[Any] = [None] * len(heard)
        texts: list[list[int]] = [[] for _ in max_tokens]
        rows = list(range(len(texts)))
        spoken_in = ["en"] * len(texts)
        tokens = torch.full((len(rows),), int(self._prompt[0]), device=audio.device)
        for position, position_embedding in enumerate(self._positions[:-1], start=1):
            reshare()
            x = self._embed(tokens) + position_embedding
            for index, layer in enumerate(self._layers):
                x, pasts[index] = layer(x, pasts[index], heard[index], rows)
            written = position - len(self._prompt)
            choice = self._prompt[position] if written < 0 else self._text if written else self._first_text
            if isinstance(choice, int):
                tokens = torch.full_like(tokens, choice)
                continue
            tokens = (self._head(self._norm(x)) + choice).argmax(-1)
            if written < 0:
                names = {token: name for name, token in self.languages.items()}
                spoken_in = [own or names[token] for own, token in zip(languages, tokens.tolist(), strict=True)]
                tokens = tokens.new_tensor([self.languages[name] for name in spoken_in])
                continue
            going = []
            for index, (row, token) in enumerate(zip(rows, tokens.tolist(), strict=True)):
                if token != self._eos and written < max_tokens[row]:
                    texts[row].append(token)
                    going.append(index)
            if not going:
                break
            if len(going) < len(rows):
                rows = [rows[index] for index in going]
                tokens = tokens[going]
                pasts = [keys[going] for keys in pasts]
        return texts, spoken_in
