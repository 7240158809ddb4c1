"""A checkpoint's multi-token prediction head, in the `mtp.*` layout, as a drafter."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxmesh.engine.chat_model import ChatModel, packed_tokens
from voxmesh.engine.drafters import Drafter
from voxmesh.errors import StartupError
from voxmesh.kernels.layout import Layout, cache_slots
from voxmesh.kernels.transfer import upload
from voxmesh.layers import qwen3_5, sizes
from voxmesh.layers.decoder import Decoder, Reserve
from voxmesh.layers.feed_forward import fused_linear
from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.scheduling.scheduler import Span
from voxmesh.weights.tensors import Take


def no_mtp_head(name: str) -> StartupError:
    return StartupError(f"--speculate mtp needs mtp.* tensors, but {name} has no MTP head; use ngram")


def declares_mtp_head(config: Any) -> bool:
    return config.model_type in qwen3_5.TEXT_TYPES or bool(getattr(config, "num_mtp_layers", 0))


def _head_config(config: Any) -> Any:
    if config.model_type in qwen3_5.TEXT_TYPES:
        return qwen3_5.mtp_config(config)
    # These are Mellum's defaults, which transformers 5.17 does not fill in.
    for name, default in (("mtp_layer_types", "sliding_attention"), ("mtp_mlp_layer_types", "sparse")):
        setattr(config, name, getattr(config, name, None) or [default])
    return config.get_mtp_config()


def mtp_reserve(config: Any) -> Reserve:
    """Count the head's weights, and for each token the head's keys and values and the model's hidden state."""
    head = _head_config(config)
    weights = sizes.attention_weights(head) + sizes.feed_forward_weights(head) + 2 * config.hidden_size**2
    return Reserve(weights, sizes.key_values_per_token(head) + config.hidden_size)


class MtpDrafter(Drafter):
    """The head predicts the next token from a token and the hidden state before it.

    The head's keys and the hidden states are paged in the same slots as the model's keys, so prefix reuse and
    preemption need nothing more. Position 0 has no hidden state before it, so it has no key.
    """

    default_tokens = 2

    def __init__(self, model: ChatModel, take: Take, config: Any) -> None:
        take, config = qwen3_5.adapt(take, config)
        kernels = model.kernels
        width = config.hidden_size
        slots = model.decoder.num_blocks * BLOCK_TOKENS
        self._model = model
        self._device = kernels.device
        self._token_norm, self._hidden_norm = (
            kernels.rms_norm(take(f"pre_fc_norm_{name}.weight", width), config.rms_norm_eps)
            for name in ("embedding", "hidden")
        )
        self._fc = fused_linear(take, kernels, 2 * width, fc=width)
        self._decoder = Decoder(take, kernels, _head_config(config), slots, first_key=1)
        self._decoder.capture("the drafter's step")
        self._hidden = torch.empty(slots, width, dtype=kernels.dtype, device=kernels.device)

    def _run(self, spans: Sequence[Span], previous_hidden: Tensor | None = None) -> Tensor:
        if previous_hidden is None:
            slots = np.concatenate([cache_slots(span.blocks, np.arange(span.start, span.end) - 1) for span in spans])
            previous_hidden = self._hidden[upload(slots, self._device)]
        tokens = self._model.embed(packed_tokens(spans))
        x = self._fc(torch.cat([self._token_norm(tokens), self._hidden_norm(previous_hidden)], 1))
        return self._decoder.norm(self._decoder(x, Layout(spans, self._device, first_key=1)))

    def propose(self, spans: Sequence[Span]) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in spans]
        rows = list(range(len(spans)))
        next_spans = list(spans)
        hidden = None
        while rows:
            hidden = self._run(next_spans, hidden)
            for row, token in zip(rows, self._model.head(hidden).argmax(1).tolist(), strict=True):
                drafts[row].append(token)
            unfinished = [index for index, row in enumerate(rows) if len(drafts[row]) < spans[row].num_draft_slots]
            rows = [rows[index] for index in unfinished]
            hidden = hidden[unfinished]
            next_spans = [
                replace(spans[row], start=spans[row].start + len(drafts[row]), tokens=drafts[row][-1:]) for row in rows
            ]
        return drafts

    def observe(self, layout: Layout, hidden: Tensor) -> None:
        """Rewrite the head's keys from the true hidden states, in place of those from drafting."""
        self._hidden[layout.slots] = self._model.decoder.norm(hidden)
        spans = [span if span.start else replace(span, start=1, tokens=span.tokens[1:]) for span in layout.spans]
        if spans := [span for span in spans if span.tokens]:
            self._run(spans)
