"""Whisper's text decoder, greedy and batched, on packed weights."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.kernels.reference import Linear
from voxmesh.weights import Take, under


def _norm(take: Take, kernels: Kernels, name: str, width: int) -> Linear:
    weight, bias = (kernels.place(take(f"{name}.{part}", width)) for part in ("weight", "bias"))
    return lambda x: F.layer_norm(x, (width,), weight, bias)


class Layer:
    def __init__(self, take: Take, kernels: Kernels, config: Any) -> None:
        width, inner, self._heads = config.d_model, config.decoder_ffn_dim, config.decoder_attention_heads

        def joined(*names: str, outputs: int = width, inputs: int = width) -> tuple[Tensor, Tensor]:
            weights = [take(f"{name}.weight", outputs, inputs) for name in names]
            biases = [torch.zeros(outputs) if "k_proj" in name else take(f"{name}.bias", outputs) for name in names]
            return torch.cat(weights), torch.cat(biases)

        names = ("self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm")
        self._norms = [_norm(take, kernels, name, width) for name in names]
        self._qkv = kernels.linear(*joined("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"))
        self._out = kernels.linear(*joined("self_attn.out_proj"))
        self._cross_q = kernels.linear(*joined("encoder_attn.q_proj"))
        self._cross_kv = kernels.linear(*joined("encoder_attn.k_proj", "encoder_attn.v_proj"))
        self._cross_out = kernels.linear(*joined("encoder_attn.out_proj"))
        self._up = kernels.linear(*joined("fc1", outputs=inner))
        self._down = kernels.linear(*joined("fc2", inputs=inner))

    def listen(self, audio: Tensor) -> Tensor:
        """The audio's keys and values, [2, rows, heads, frames, dim]."""
        kv = self._cross_kv(audio.flatten(0, 1)).view(*audio.shape[:2], 2, self._heads, -1)
        return kv.permute(2, 0, 3, 1, 4).contiguous()

    def __call__(self, x: Tensor, past: Tensor, heard: Tensor) -> tuple[Tensor, Tensor]:
        """One token of each row, x [rows, width]. Also returns `past` with that token's keys and values."""
        qkv = self._qkv(self._norms[0](x)).view(len(x), 3, self._heads, 1, -1)
        past = torch.cat([past, qkv[:, 1:]], 3)
        x = x + self._out(F.scaled_dot_product_attention(qkv[:, 0], past[:, 0], past[:, 1]).flatten(1))
        q = self._cross_q(self._norms[1](x)).view(len(x), self._heads, 1, -1)
        x = x + self._cross_out(F.scaled_dot_product_attention(q, heard[0], heard[1]).flatten(1))
        return x + self._down(F.gelu(self._up(self._norms[2](x)))), past


class WhisperDecoder:
    def __init__(self, take: Take, kernels: Kernels, config: Any, generation: dict[str, Any]) -> None:
        width = config.d_model
        embeddings = take("embed_tokens.weight", config.vocab_size, width)
        self._embeddings = embeddings.to(kernels.device, kernels.dtype, copy=True)
        self._positions = kernels.place(take("embed_positions.weight", config.max_target_positions, width))
        self._layers = [Layer(under(take, f"layers.{i}."), kernels, config) for i in range(config.decoder_layers)]
        self._norm, self._head = _norm(take, kernels, "layer_norm", width), kernels.linear(embeddings)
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
        pasts = [keys[:, :, :, :0].transpose(0, 1) for keys in heard]
        texts: list[list[int]] = [[] for _ in max_tokens]
        rows, spoken_in = list(range(len(texts))), ["en"] * len(texts)
        tokens = torch.full((len(rows),), int(self._prompt[0]), device=audio.device)
        for position, position_embedding in enumerate(self._positions[:-1], start=1):
            x = self._embeddings[tokens] + position_embedding
            for index, layer in enumerate(self._layers):
                x, pasts[index] = layer(x, pasts[index], heard[index])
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
                rows, tokens = [rows[index] for index in going], tokens[going]
                heard, pasts = [keys[:, going] for keys in heard], [keys[going] for keys in pasts]
        return texts, spoken_in
