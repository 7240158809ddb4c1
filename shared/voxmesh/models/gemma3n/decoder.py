"""Gemma 3n's decoder. It takes two embeddings of each token, and the towers' tables embed the media markers."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import Gemma3nForCausalLM
from transformers.models.gemma3n.modeling_gemma3n import Gemma3nMultimodalEmbedder

from voxmesh.chat.template import Template
from voxmesh.engine.language_model import Prompt
from voxmesh.engine.slow_path import TransformersModel
from voxmesh.engine.tower_chat import MediaChat, MediaPrompt
from voxmesh.kernels import Kernels
from voxmesh.layers.modules import load_module
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.tensors import Take, Weights, under


def load_embedder(take: Take, kernels: Kernels, config: Any, modality: str) -> Callable[..., torch.Tensor]:
    """`modality` is audio or vision."""
    tower = getattr(config, f"{modality}_config")
    take = under(take, f"model.embed_{modality}.")
    return load_module(lambda: Gemma3nMultimodalEmbedder(tower, config.text_config), take, kernels)


class Gemma3nDecoder(MediaChat, TransformersModel):
    def __init__(
        self, checkpoint: Checkpoint, template: Template, config: Any, kernels: Kernels, cache_tokens: int | None
    ) -> None:
        logging.getLogger("transformers.modeling_utils").setLevel(logging.ERROR)  # hides the unused tower tensors
        super().__init__(checkpoint, template, kernels, cache_tokens, Gemma3nForCausalLM, config=config.text_config)
        Weights(checkpoint, "model.language_model.", "lm_head.").check_all_finite()
        table = self._model.model.embed_tokens
        self._markers = []  # for each tower, the id of its first marker token and its markers' embeddings
        with Weights(checkpoint, "model.embed_vision.", "model.embed_audio.") as weights:
            for modality in ("vision", "audio"):
                tower = getattr(config, f"{modality}_config")
                tokens = torch.arange(tower.vocab_size, device=kernels.device) + tower.vocab_offset
                embeddings = load_embedder(weights.take, kernels, config, modality)(input_ids=tokens)
                self._markers.append((tower.vocab_offset, embeddings.to(table.weight)))

    def model_inputs(self, tokens: Sequence[int], start: int, prompt: Prompt) -> dict[str, Any]:
        assert isinstance(prompt, MediaPrompt)
        decoder = self._model.model
        ids = torch.tensor(tokens, device=self.kernels.device)
        x = decoder.embed_tokens(ids.clamp(min=0))
        for offset, embeddings in self._markers:
            is_marker = (ids >= offset) & (ids < offset + len(embeddings))
            x[is_marker] = embeddings[ids[is_marker] - offset]
        first, last = np.searchsorted(prompt.media_rows, [start, start + len(tokens)])
        if last > first:
            x[ids < 0] = torch.from_numpy(prompt.features[first:last]).to(x)
        has_per_layer_input = (ids >= 0) & (ids < decoder.config.vocab_size_per_layer_input)
        per_layer_inputs = decoder.get_per_layer_inputs((ids * has_per_layer_input)[None])
        return {"inputs_embeds": x[None], "per_layer_inputs": per_layer_inputs}
