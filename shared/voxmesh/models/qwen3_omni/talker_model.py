"""Qwen3-Omni's talker as a model: rows of text and codes in, one frame of codes out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.draws import Stream
from voxmesh.engine.layout import Layout
from voxmesh.engine.sampler import Sampler, SamplingParams, penalize
from voxmesh.engine.scheduler import Span
from voxmesh.kernels import Kernels
from voxmesh.kernels.reference import Linear
from voxmesh.layers.decoder import Decoder
from voxmesh.layers.feed_forward import fused_linear
from voxmesh.models.qwen3_omni.predictor import CodePredictor
from voxmesh.weights import Take, under

NONE = -1
CONTROL_CODES = 1024  # the end of the talker's vocabulary, which transformers never lets it sample


@dataclass
class Row:
    """One request's part of a step."""

    span: Span
    # [tokens, 1 + groups]: a text token and a frame's codes. A text token of NONE takes a row of `hidden`,
    # and a code of NONE adds nothing.
    inputs: np.ndarray
    hidden: np.ndarray
    positions: np.ndarray
    frame: int
    params: SamplingParams
    seen: Sequence[int]


def _projection(take: Take, kernels: Kernels, config: Any) -> Linear:
    text = config.text_config
    up = fused_linear(take, kernels, config.thinker_hidden_size, True, linear_fc1=text.intermediate_size)
    down = fused_linear(take, kernels, text.intermediate_size, True, linear_fc2=text.hidden_size)
    return lambda x: down(F.silu(up(x)))


class TalkerModel:
    def __init__(
        self, config: Any, take: Take, kernels: Kernels, cache_tokens: int | None, max_rows: int
    ) -> None:
        talker, text, thinker = (
            config.talker_config,
            config.talker_config.text_config,
            config.thinker_config.text_config,
        )
        text.mlp_only_layers, text.decoder_sparse_step, text.sliding_window = (
            [],
            1,
            None,
        )  # as transformers builds it
        self._device, self._dtype, self.eos = kernels.device, kernels.dtype, talker.codec_eos_token_id
        table = take("thinker.model.embed_tokens.weight", thinker.vocab_size, thinker.hidden_size)
        self._text_embeddings = table.to(kernels.device, copy=True)
        take = under(take, "talker.")
        self._project_text = _projection(under(take, "text_projection."), kernels, talker)
        self._project_hidden = _projection(under(take, "hidden_projection."), kernels, talker)
        self._embeddings = kernels.place(
            take("model.codec_embedding.weight", text.vocab_size, text.hidden_size)
        )
        self._head = fused_linear(take, kernels, text.hidden_size, codec_head=text.vocab_size)
        self.predictor = CodePredictor(
            under(take, "code_predictor."), kernels, talker.code_predictor_config, max_rows
        )
        self.decoder = Decoder(under(take, "model."), kernels, text, cache_tokens)
        codes = config.code2wav_config.codebook_size
        self._allowed = torch.full((text.vocab_size,), -torch.inf, device=kernels.device)
        self._allowed[
            : min(codes, text.vocab_size - CONTROL_CODES) if text.vocab_size > CONTROL_CODES else codes
        ] = 0
        self._allowed[self.eos] = 0
        self._books = torch.arange(self.predictor.groups - 1, device=kernels.device)

    def _embed(self, rows: Sequence[Row]) -> Tensor:
        on_host = np.concatenate([row.inputs for row in rows])
        inputs = torch.as_tensor(on_host, device=self._device)
        x = self._project_text(self._text_embeddings[inputs[:, 0]].to(self._dtype))
        if len(media := np.flatnonzero(on_host[:, 0] == NONE)):
            hidden = torch.from_numpy(np.concatenate([row.hidden for row in rows])).to(x)
            x[torch.as_tensor(media, device=self._device)] = self._project_hidden(hidden)
        residuals = self.predictor.embeddings[self._books, inputs[:, 2:]].to(x.dtype)
        codes = torch.cat([self._embeddings[inputs[:, 1:2]], residuals], 1)
        return x + (codes * (inputs[:, 1:, None] != NONE)).sum(1)

    def step(self, rows: Sequence[Row]) -> list[list[int]]:
        """A frame for each row whose span samples. One that starts with `eos` ends the speech."""
        layout, decoder = Layout([row.span for row in rows], self._device), self.decoder
        angles = decoder.rotary(
            torch.as_tensor(np.concatenate([row.positions for row in rows]), device=self._device)
        )
        x = decoder.run_layers(self._embed(rows), angles, layout, range(len(decoder.layers)))
        rows = [row for row in rows if row.span.samples]
        if not rows:
            return []
        hidden, params = decoder.norm(x[layout.sampled]), [row.params for row in rows]
        logits = self._head(hidden).float() + self._allowed
        penalize(logits, params, [row.seen for row in rows])
        positions = np.array([row.frame for row in rows]) * self.predictor.groups
        first = Sampler(params, Stream.TALKER, self._device)(logits, positions)
        residual = [SamplingParams(0 if p.greedy else 1, top_k=50, top_p=0.8, seed=p.seed) for p in params]
        rest = self.predictor(
            hidden, self._embeddings[first], Sampler(residual, Stream.TALKER, self._device), positions
        )
        return torch.cat([first[:, None], rest], 1).tolist()
