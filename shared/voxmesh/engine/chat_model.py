"""A chat checkpoint on the engine's decoder: prompts in, logits out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxmesh.chat.template import Template
from voxmesh.core.sampling import SamplingParams, sampling_settings
from voxmesh.engine.drafters import Drafter
from voxmesh.engine.language_model import DeviceTokens, LanguageModel, Prompt
from voxmesh.kernels import Kernels
from voxmesh.kernels.graphs import GraphRunner, Inputs
from voxmesh.kernels.layout import Layout
from voxmesh.kernels.transfer import upload
from voxmesh.layers import qwen3_5, sizes
from voxmesh.layers.decoder import NO_RESERVE, Decoder, Reserve
from voxmesh.layers.ranks import Ranks
from voxmesh.scheduling.memory import DEFAULT_CACHE_BUDGET, CacheBudget
from voxmesh.scheduling.scheduler import Span
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.tensors import Take, under

MAX_GRAPH_DRAWS = 256


def with_decoder_at(take: Take, prefix: str, head: str = "lm_head.weight") -> Take:
    """Adapt `take` to a checkpoint whose decoder's tensors are under `prefix` and not under `model.`."""

    def take_renamed(name: str, *shape: int) -> Tensor:
        return take(head if name == "lm_head.weight" else prefix + name.removeprefix("model."), *shape)

    return take_renamed


def packed_tokens(spans: Sequence[Span]) -> np.ndarray:
    return np.array([token for span in spans for token in span.tokens])


class ChatModel(LanguageModel):
    """The model's keys and values are paged, so it can reuse prefixes and verify drafts."""

    is_paged = True

    def __init__(
        self,
        checkpoint: Checkpoint,
        template: Template,
        config: Any,
        take: Take,
        kernels: Kernels,
        cache_tokens: int | None,
        ranks: Ranks | None = None,
        reserve: Reserve = NO_RESERVE,
        cache_budget: CacheBudget = DEFAULT_CACHE_BUDGET,
        layer_ranges: Sequence[range] = (),
    ) -> None:
        """`layer_ranges` are the parts of the stack that a subclass runs separately, so each needs its own graphs."""
        super().__init__(checkpoint, template, config, kernels)
        take, config = qwen3_5.adapt(take, config)
        self.has_experts = sizes.has_experts(config)
        self.attention_tokens = sizes.attention_tokens(config)
        shape = (config.vocab_size, config.hidden_size)
        embeddings = take("model.embed_tokens.weight", *shape)
        tied = config.tie_word_embeddings
        self.head = kernels.head(embeddings if tied else take("lm_head.weight", *shape))
        self._embed = kernels.embedding(embeddings, self.head if tied else None)
        self.decoder = Decoder(
            under(take, "model."), kernels, config, cache_tokens, ranks, reserve=reserve, cache_budget=cache_budget
        )
        self.decoder.capture("the thinker's step", layer_ranges)
        max_draws = min(kernels.max_graph_tokens, MAX_GRAPH_DRAWS)
        self._draw_runner = GraphRunner("the thinker's draw", kernels, self._draw, self._draw_example, max_draws)
        self.num_blocks = self.decoder.num_blocks
        self.num_states = self.decoder.num_states
        self.context_tokens = self.decoder.context_tokens

    def embed(
        self, tokens: np.ndarray, layout: Layout | None = None, device_tokens: DeviceTokens | None = None
    ) -> Tensor:
        device = self.kernels.device
        if layout is None or device_tokens is None:
            return self._embed(upload(tokens, device))
        indices_by_token = np.repeat(device_tokens.indices, np.diff(layout.offsets))
        known, indices = upload(np.stack([tokens, indices_by_token]), device)
        return self._embed(torch.where(indices < 0, known, device_tokens.drawn[indices]))

    def final_states(
        self,
        spans: Sequence[Span],
        prompts: Sequence[Prompt],
        drafter: Drafter | None = None,
        device_tokens: DeviceTokens | None = None,
    ) -> Tensor:
        layout = Layout(spans, self.kernels.device)
        hidden = self.hidden_states(layout, prompts, device_tokens)
        if drafter:
            drafter.observe(layout, hidden)
        # In a decode step, every row is sampled.
        if all(span.draws_token and len(span.tokens) == 1 + span.num_drafts for span in spans):
            return hidden
        return hidden.index_select(0, layout.sampled)

    def hidden_states(
        self, layout: Layout, prompts: Sequence[Prompt], device_tokens: DeviceTokens | None = None
    ) -> Tensor:
        return self.decoder(self.embed(packed_tokens(layout.spans), layout, device_tokens), layout)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.decoder.norm(hidden)).float() if hidden.shape[0] else hidden.float()

    def draw(self, hidden: Tensor, settings: np.ndarray, keys: np.ndarray) -> Tensor:
        return self._draw_runner(hidden, settings, keys)

    def _draw(self, hidden: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        return self.sampler(settings)(self.logits(hidden), keys)

    def _draw_example(self, rows: int) -> Inputs:
        hidden = torch.randn(rows, len(self.decoder.norm.weight), generator=torch.Generator().manual_seed(0))
        settings = sampling_settings([SamplingParams(temperature=row % 2, top_k=20) for row in range(rows)])
        return [self.kernels.place(hidden), settings, np.arange(rows)]
