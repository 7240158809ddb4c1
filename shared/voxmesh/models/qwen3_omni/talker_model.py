"""Qwen3-Omni's talker as a model: rows of text and codes in, one frame of codes out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.core import draws
from voxmesh.core.sampling import SamplingParams, sampling_settings
from voxmesh.kernels import Kernels
from voxmesh.kernels.graphs import GraphRunner, Inputs
from voxmesh.kernels.layout import Layout, bare_span
from voxmesh.kernels.reference import Linear
from voxmesh.kernels.sampler import penalized
from voxmesh.kernels.transfer import upload
from voxmesh.layers.decoder import Decoder
from voxmesh.layers.feed_forward import fused_linear
from voxmesh.models.qwen3_omni.predictor import CodePredictor
from voxmesh.scheduling.scheduler import Span
from voxmesh.weights.tensors import Take, under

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

    def before(self, end: int) -> "Row":
        span = bare_span(self.span.start, end, self.span.blocks)
        return replace(self, span=span, inputs=self.inputs[:end], positions=self.positions[:end])


def _projection(take: Take, kernels: Kernels, config: Any) -> Linear:
    text = config.text_config
    up = fused_linear(take, kernels, config.thinker_hidden_size, True, linear_fc1=text.intermediate_size)
    down = fused_linear(take, kernels, text.intermediate_size, True, linear_fc2=text.hidden_size)
    return lambda x: down(F.silu(up(x)))


class TalkerModel:
    def __init__(self, config: Any, take: Take, kernels: Kernels, cache_tokens: int | None, max_rows: int) -> None:
        talker = config.talker_config
        text = config.talker_config.text_config
        thinker = config.thinker_config.text_config
        text.mlp_only_layers, text.decoder_sparse_step, text.sliding_window = ([], 1, None)  # as transformers builds it
        self._device = kernels.device
        self._dtype = kernels.dtype
        self.eos = talker.codec_eos_token_id
        table = take("thinker.model.embed_tokens.weight", thinker.vocab_size, thinker.hidden_size)
        self._text_embeddings = table.to(kernels.device, copy=True)
        take = under(take, "talker.")
        self._project_text = _projection(under(take, "text_projection."), kernels, talker)
        self._project_hidden = _projection(under(take, "hidden_projection."), kernels, talker)
        self._embeddings = kernels.place(take("model.codec_embedding.weight", text.vocab_size, text.hidden_size))
        self._head = kernels.head(take("codec_head.weight", text.vocab_size, text.hidden_size))
        self.predictor = CodePredictor(under(take, "code_predictor."), kernels, talker.code_predictor_config, max_rows)
        self.decoder = Decoder(under(take, "model."), kernels, text, cache_tokens)
        codes = config.code2wav_config.codebook_size
        self._allowed = torch.full((text.vocab_size,), -torch.inf, device=kernels.device)
        self._allowed[: min(codes, text.vocab_size - CONTROL_CODES) if text.vocab_size > CONTROL_CODES else codes] = 0
        self._allowed[self.eos] = 0
        self._books = torch.arange(self.predictor.groups - 1, device=kernels.device)
        self._sampler = kernels.sampling(text.vocab_size)
        self._frames = None
        if kernels.static_tokens:
            self._frames = GraphRunner(
                "the talker's frame", kernels, self._frame, self._example, max_rows, self.decoder.paging
            )
            self.decoder.capture("the talker's prefill")

    def _embed(self, inputs: Tensor, media: tuple[Tensor, Tensor] | None = None) -> Tensor:
        x = self._project_text(self._text_embeddings[inputs[:, 0]].to(self._dtype))
        if media:
            x[media[0]] = self._project_hidden(media[1].to(x))
        residuals = self.predictor.embeddings[self._books, inputs[:, 2:]].to(x.dtype)
        codes = torch.cat([self._embeddings[inputs[:, 1:2]], residuals], 1)
        return x + (codes * (inputs[:, 1:, None] != NONE)).sum(1)

    def _compute(self, rows: Sequence[Row], layout: Layout) -> Tensor:
        decoder = self.decoder
        device = self._device
        media = None
        inputs = np.concatenate([row.inputs for row in rows])
        if len(places := np.flatnonzero(inputs[:, 0] == NONE)):
            media = upload(places, device), upload(np.concatenate([row.hidden for row in rows]), device)
        angles = decoder.rotary(upload(np.concatenate([row.positions for row in rows]), device))
        x = self._embed(upload(inputs, device), media)
        return decoder.run_layers(x, angles, layout, range(len(decoder.layers)))

    def _choices(self, rows: Sequence[Row]) -> list[np.ndarray]:
        """What `_codes` needs of the rows that sample."""
        params = [row.params for row in rows]
        groups = self.predictor.groups
        seen = np.zeros((len(rows), len(self._allowed)), bool)
        for own, row in zip(seen, rows, strict=True):
            own[list(row.seen)] = True
        penalties = np.array([[own.repetition_penalty] for own in params], np.float32)
        residual = [SamplingParams(0 if own.greedy else 1, top_k=50, top_p=0.8) for own in params]
        positions = np.array([[row.frame * groups] for row in rows]) + np.arange(groups)
        keys = draws.keys(np.array([[own.seed] for own in params]), draws.Stream.TALKER, positions)
        return [seen, penalties, sampling_settings(params), sampling_settings(residual), keys]

    def _codes(self, x: Tensor, *choices: Tensor) -> Tensor:
        (seen, penalties, settings, residual, keys) = choices
        hidden = self.decoder.norm(x)
        logits = self._head(hidden).float() + self._allowed
        first = self._sampler(settings)(torch.where(seen, penalized(logits, penalties), logits), keys[:, 0])
        rest = self.predictor(hidden, self._embeddings[first], residual, keys[:, 1:])
        return torch.cat([first[:, None], rest], 1)

    def _frame(self, layout: Layout, inputs: Tensor, positions: Tensor, *choices: Tensor) -> Tensor:
        """The static step: from one token of each row to all the codes of its next frame."""
        decoder = self.decoder
        x = decoder.stack(self._embed(inputs), decoder.rotary(positions), layout, range(len(decoder.layers)))
        return self._codes(x, *choices)

    def _frame_inputs(self, rows: Sequence[Row]) -> Inputs:
        inputs = np.array([row.inputs[-1] for row in rows])
        positions = np.array([row.positions[-1] for row in rows])
        spans = [bare_span(row.span.end - 1, 1, row.span.blocks) for row in rows]
        return [Layout(spans, self._device), inputs, positions, *self._choices(rows)]

    def _example(self, count: int) -> Inputs:
        def row(index: int) -> Row:
            inputs = np.full((1, 1 + self.predictor.groups), 1 + index % 2)
            at = np.ones((1, 3), np.float32)
            params = SamplingParams(1, 9, repetition_penalty=2, seed=index)
            return Row(bare_span(0, 1, [index]), inputs, at[:0], at, index, params, [1])

        return self._frame_inputs([row(index) for index in range(min(count, self.decoder.blocks))])

    def step(self, rows: Sequence[Row]) -> list[list[int]]:
        """A frame for each row whose span samples. One that starts with `eos` ends the speech."""
        sampling = [row for row in rows if row.span.samples]
        if self._frames is None:
            layout = Layout([row.span for row in rows], self._device)
            x = self._compute(rows, layout)
            if not sampling:
                return []
            choices = [upload(array, self._device) for array in self._choices(sampling)]
            return self._codes(x[layout.sampled], *choices).tolist()
        # A token that samples is never a media row. All the tokens before it are computed first.
        if early := [row.before(count) for row in rows if (count := len(row.inputs) - row.span.samples)]:
            self._compute(early, Layout([row.span for row in early], self._device))
        if not sampling:
            return []
        return self._frames(*self._frame_inputs(sampling)).tolist()
