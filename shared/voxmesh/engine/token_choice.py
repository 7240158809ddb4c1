"""From a step's logits to its tokens: penalties, biases, constraints, the draw, and log probabilities."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from voxmesh.core.draws import Stream, keys
from voxmesh.core.sampling import MIN_LOGPROB, SamplingParams, sampling_settings
from voxmesh.engine.language_model import LanguageModel, Prompt
from voxmesh.errors import MeshError
from voxmesh.kernels.sampler import likeliest, penalize
from voxmesh.kernels.transfer import upload
from voxmesh.scheduling.scheduler import Span
from voxmesh.text.constraint import Constraint
from voxmesh.v1.types_pb2 import TokenLogprob


@dataclass
class Row:
    span: Span
    prompt: Prompt
    params: SamplingParams
    seen: "array[int] | None" = None  # for the repetition penalty
    wants_context: bool = False
    forced: Sequence[int] = ()  # the reply's first tokens, which take the place of their draws
    constraint: Constraint | None = None
    num_top_logprobs: int | None = None  # None if no log probabilities are wanted

    def reply_tokens(self, start: int = 0) -> list[int]:
        return self.span.sequence.tokens[len(self.prompt.tokens) + start : self.span.end]


@dataclass
class Draw:
    """One row of logits. Each position gets the draw that it would get without speculation."""

    row: Row
    drafts: list[int]  # that come before it
    forbidden: np.ndarray | None = None

    @property
    def position(self) -> int:
        return self.row.span.end + len(self.drafts) - len(self.row.prompt.tokens)

    @property
    def is_plain(self) -> bool:
        """Only the sampler reads its logits, and nothing changes them."""
        row = self.row
        return self.forbidden is None and row.num_top_logprobs is None and not (row.seen or row.params.adjusts_logits)


def make_masks(rows: Sequence[Row], drafts: Sequence[list[int]]) -> list[np.ndarray | MeshError | None]:
    """Each constrained row's forbidden tokens. They need no logits, so they are made while the model runs."""
    masks: list[np.ndarray | MeshError | None] = []
    for row, own in zip(rows, drafts, strict=True):
        if row.constraint is None:
            masks.append(None)
            continue
        try:
            row.constraint.advance(row.reply_tokens(row.constraint.num_tokens))
            masks.append(row.constraint.forbidden(own))
        except MeshError as error:
            masks.append(error)
    return masks


def choose_tokens(
    model: LanguageModel, states: Tensor, draws: Sequence[Draw]
) -> tuple[list[int], list[TokenLogprob | None]]:
    """`states` are the model's `final_states`."""
    logprobs = {}
    if model.kernels.static_tokens and all(draw.is_plain for draw in draws):
        chosen = model.draw(states, *_sampler_inputs(draws))
    else:
        logits = model.logits(states)
        for index, draw in enumerate(draws):
            if draw.row.num_top_logprobs is not None:  # they are the model's own, from before any change
                logprobs[index] = logits[index].log_softmax(0)
        chosen = _choose_from_logits(model, logits, draws)
    tokens = chosen.tolist()  # here the step waits for a GPU
    described: list[TokenLogprob | None] = [None] * len(draws)
    for index, draw in enumerate(draws):
        if draw.row.forced and draw.position < len(draw.row.forced):
            tokens[index] = draw.row.forced[draw.position]
        if index in logprobs:
            described[index] = _describe(model, logprobs[index], tokens[index], draw.row.num_top_logprobs or 0)
    return tokens, described


def _sampler_inputs(draws: Sequence[Draw]) -> tuple[np.ndarray, np.ndarray]:
    params = [draw.row.params for draw in draws]
    row_keys = keys([own.seed for own in params], Stream.THINKER, [draw.position for draw in draws])
    return sampling_settings(params), row_keys


def _choose_from_logits(model: LanguageModel, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """It changes the logits in place."""
    params = [draw.row.params for draw in draws]
    penalize(logits, params, [draw.row.seen + array("q", draw.drafts) if draw.row.seen else () for draw in draws])
    for index, draw in enumerate(draws):
        if draw.forbidden is not None or draw.row.params.adjusts_logits:
            _adjust(logits[index], draw)
    if all(own.greedy for own in params):
        return likeliest(logits)
    settings, row_keys = (upload(own, logits.device) for own in _sampler_inputs(draws))
    return model.sampler(settings)(logits, row_keys)


def _adjust(logits: Tensor, draw: Draw) -> None:
    """Unlike the repetition penalty, the two here count only the reply's tokens."""
    params = draw.row.params
    if params.logit_bias:
        _add(logits, np.array(list(params.logit_bias)), np.array(list(params.logit_bias.values())))
    if params.frequency_penalty or params.presence_penalty:
        tokens, counts = np.unique(np.array(draw.row.reply_tokens() + draw.drafts, np.int64), return_counts=True)
        _add(logits, tokens, -params.frequency_penalty * counts - params.presence_penalty)
    if draw.forbidden is not None:
        _forbid(logits, draw.forbidden)
    if params.min_p and not params.greedy:
        logits.masked_fill_(logits < logits.max() + params.temperature * math.log(params.min_p), -torch.inf)


def _forbid(logits: Tensor, forbidden: np.ndarray) -> None:
    if logits.is_cpu:  # NumPy's is several times as fast
        np.copyto(logits.numpy(), -np.inf, where=forbidden)
    else:
        logits.masked_fill_(upload(forbidden, logits.device), -torch.inf)


def _add(logits: Tensor, tokens: np.ndarray, amounts: np.ndarray) -> None:
    logits.index_add_(0, upload(tokens, logits.device), upload(amounts.astype(np.float32), logits.device))


def _describe(model: LanguageModel, logprobs: Tensor, token: int, num_top: int) -> TokenLogprob:
    def entry(own: int, logprob: float) -> TokenLogprob:
        return TokenLogprob(token=model.token_vocabulary.bytes_of(own), logprob=max(logprob, MIN_LOGPROB))

    top = logprobs.topk(num_top)
    described = entry(token, logprobs[token].item())
    described.top.extend(map(entry, top.indices.tolist(), top.values.tolist()))
    return described
