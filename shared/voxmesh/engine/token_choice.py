"""From a step's logits to its tokens: penalties, biases, constraints, the draw, and log probabilities."""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from voxmesh.chat.constraint import Constraint
from voxmesh.core.draws import Stream, keys
from voxmesh.core.sampling import MIN_LOGPROB, SamplingParams, sampling_settings
from voxmesh.engine.language_model import LanguageModel, Prompt
from voxmesh.errors import MeshError
from voxmesh.kernels.sampler import likeliest, penalize
from voxmesh.kernels.transfer import upload
from voxmesh.scheduling.scheduler import Span
from voxmesh.v1.types_pb2 import TokenLogprob

ReadLogprob = Callable[[], TokenLogprob]  # Calling it waits for the device.


@dataclass(slots=True)
class ThinkerInput:
    span: Span
    prompt: Prompt
    params: SamplingParams
    seen: "array[int] | None" = None  # The repetition penalty applies to these tokens.
    needs_talker_context: bool = False
    talker_is_in_process: bool = False
    forced_tokens: Sequence[int] = ()  # The reply starts with these, whatever is drawn.
    constraint: Constraint | None = None
    num_top_logprobs: int | None = None  # This is None if no log probabilities are wanted.

    @property
    def reads_history(self) -> bool:
        """Whether a penalty or a grammar makes the draw depend on the earlier tokens."""
        return bool(self.seen or self.constraint or self.params.frequency_penalty or self.params.presence_penalty)

    def reply_tokens(self, start: int = 0) -> list[int]:
        return self.span.history(len(self.prompt.tokens) + start)


@dataclass(slots=True)
class Draw:
    """One row of logits. Each position gets the draw that it would get without speculation."""

    row: ThinkerInput
    drafts: list[int]  # These drafts come before the draw's position.
    forbidden: np.ndarray | None = None

    @property
    def position(self) -> int:
        return self.row.span.end + len(self.drafts) - len(self.row.prompt.tokens)

    @property
    def uses_raw_logits(self) -> bool:
        """Whether only the sampler reads the draw's logits, and nothing changes them."""
        row = self.row
        return self.forbidden is None and row.num_top_logprobs is None and not (row.seen or row.params.adjusts_logits)


def grammar_masks(row: ThinkerInput) -> np.ndarray | MeshError | None:
    """Wait for a constrained row's forbidden tokens."""
    try:
        return row.constraint.forbidden() if row.constraint else None
    except MeshError as error:
        return error


def choose_tokens(model: LanguageModel, states: Tensor, draws: Sequence[Draw]) -> tuple[Tensor, dict[int, ReadLogprob]]:
    """Return each draw's token on the device, and the requested log probabilities by the draw's index.

    `states` are the model's `final_states`. Nothing here waits for the device.
    """
    if not draws:
        return torch.empty(0, dtype=torch.int64, device=states.device), {}
    logprobs = {}
    if model.kernels.max_graph_tokens and all(draw.uses_raw_logits for draw in draws):
        tokens = model.draw(states, *_sampler_inputs(draws))
    else:
        logits = model.logits(states)
        for index, draw in enumerate(draws):
            if draw.row.num_top_logprobs is not None:  # Log probabilities are taken before any penalty or mask.
                logprobs[index] = logits[index].log_softmax(0)
        tokens = _choose_from_logits(model, logits, draws)
    forced = [
        (index, draw.row.forced_tokens[draw.position])
        for index, draw in enumerate(draws)
        if draw.row.forced_tokens and draw.position < len(draw.row.forced_tokens)
    ]
    if forced:
        indices, values = upload(np.array(forced).T, tokens.device)
        tokens[indices] = values
    return tokens, {
        index: _download_logprobs(
            model, logprobs[index], tokens[index : index + 1], draws[index].row.num_top_logprobs or 0
        )
        for index in logprobs
    }


def _sampler_inputs(draws: Sequence[Draw]) -> tuple[np.ndarray, np.ndarray]:
    params = [draw.row.params for draw in draws]
    row_keys = keys([row.seed for row in params], Stream.THINKER, [draw.position for draw in draws])
    return sampling_settings(params), row_keys


def _choose_from_logits(model: LanguageModel, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Apply the penalties, biases and masks to `logits` in place, and draw from the result."""
    params = [draw.row.params for draw in draws]
    seen = [
        draw.row.seen + array("q", [*draw.row.span.recent, *draw.drafts]) if draw.row.seen else () for draw in draws
    ]
    penalize(logits, params, seen)
    for index, draw in enumerate(draws):
        if draw.forbidden is not None or draw.row.params.adjusts_logits:
            _adjust_logits(logits[index], draw)
    if all(row.greedy for row in params):
        return likeliest(logits)
    settings, row_keys = (upload(values, logits.device) for values in _sampler_inputs(draws))
    return model.sampler(settings)(logits, row_keys)


def _adjust_logits(logits: Tensor, draw: Draw) -> None:
    """Unlike the repetition penalty, the frequency and presence penalties count only the reply's tokens."""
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
    if logits.is_cpu:  # NumPy does this several times as fast as torch.
        np.copyto(logits.numpy(), -np.inf, where=forbidden)
    else:
        logits.masked_fill_(upload(forbidden, logits.device), -torch.inf)


def _add(logits: Tensor, tokens: np.ndarray, amounts: np.ndarray) -> None:
    logits.index_add_(0, upload(tokens, logits.device), upload(amounts.astype(np.float32), logits.device))


def _download_logprobs(model: LanguageModel, logprobs: Tensor, token: Tensor, num_top: int) -> ReadLogprob:
    tokens = torch.cat([token, logprobs.topk(num_top).indices])
    downloads = [model.kernels.download(tensor) for tensor in (tokens, logprobs[tokens])]

    def entry(token: int, logprob: float) -> TokenLogprob:
        return TokenLogprob(token=model.token_vocabulary.bytes_of(token), logprob=max(logprob, MIN_LOGPROB))

    def read() -> TokenLogprob:
        chosen, *top = map(entry, *(download().tolist() for download in downloads))
        chosen.top.extend(top)
        return chosen

    return read
