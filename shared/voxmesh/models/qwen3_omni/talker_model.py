"""Qwen3-Omni's talker as a model: rows of text and codes in, frames of codes out.

Each request has a slot. Its last frame and the codes that it has seen stay there on the device, so the next frame can
be launched before the host has read this one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.core import draws
from voxmesh.core.sampling import SamplingParams, sampling_settings
from voxmesh.core.settings import Settings
from voxmesh.kernels import Kernels
from voxmesh.kernels.graphs import GraphRunner, Inputs
from voxmesh.kernels.layout import Layout, bare_span
from voxmesh.kernels.reference import Linear
from voxmesh.kernels.sampler import penalized
from voxmesh.kernels.transfer import upload
from voxmesh.layers.decoder import Decoder
from voxmesh.layers.feed_forward import fused_linear
from voxmesh.models.qwen3_omni.predictor import CodePredictor
from voxmesh.scheduling.scheduler import Span, blocks_for
from voxmesh.weights.tensors import Take, under

NONE = -1
PADDING_SLOT = 0
CONTROL_CODES = 1024  # the end of the talker's vocabulary, which transformers never lets it sample


@dataclass
class Prefill:
    """The tokens of a span that come before the one that samples."""

    # [tokens, 1 + groups]: a text token and a frame's codes. A text token of NONE takes a row of `hidden`,
    # and a code of NONE adds nothing.
    inputs: np.ndarray
    hidden: np.ndarray
    positions: np.ndarray


@dataclass
class SlotState:
    """What a slot holds before its request's first draw."""

    params: SamplingParams
    position: np.ndarray  # [3], of the token that draws frame 0
    codes: Sequence[int]  # of the token that draws next
    seen: Sequence[int] = ()


@dataclass(slots=True)
class TalkerInput:
    """One request's part of a step."""

    span: Span
    slot: int
    frame: int  # the number of the first frame that it draws
    texts: Sequence[int]  # a text token for each frame that it draws; none if its span does not sample
    prefill: Prefill | None = None
    new_state: SlotState | None = None


def _projection(take: Take, kernels: Kernels, config: Any) -> Linear:
    text = config.text_config
    up = fused_linear(take, kernels, config.thinker_hidden_size, True, linear_fc1=text.intermediate_size)
    down = fused_linear(take, kernels, text.intermediate_size, True, linear_fc2=text.hidden_size)
    return lambda x: down(F.silu(up(x)))


class TalkerModel:
    def __init__(self, config: Any, take: Take, kernels: Kernels, settings: Settings, num_slots: int) -> None:
        max_rows = settings.rows("talker")
        talker = config.talker_config
        text = config.talker_config.text_config
        thinker = config.thinker_config.text_config
        text.mlp_only_layers, text.decoder_sparse_step, text.sliding_window = ([], 1, None)  # as transformers builds it
        self._kernels = kernels
        device = self._device = kernels.device
        self.eos = talker.codec_eos_token_id
        table = take("thinker.model.embed_tokens.weight", thinker.vocab_size, thinker.hidden_size)
        self._text_embeddings = table.to(device, copy=True)
        take = under(take, "talker.")
        self._project_text = _projection(under(take, "text_projection."), kernels, talker)
        self._project_hidden = _projection(under(take, "hidden_projection."), kernels, talker)
        self._embeddings = kernels.place(take("model.codec_embedding.weight", text.vocab_size, text.hidden_size))
        self._head = kernels.head(take("codec_head.weight", text.vocab_size, text.hidden_size))
        self.predictor = CodePredictor(under(take, "code_predictor."), kernels, talker.code_predictor_config, max_rows)
        self.decoder = Decoder(under(take, "model."), kernels, text, settings.kv_cache_tokens)
        codes = config.code2wav_config.codebook_size
        self._allowed = torch.full((text.vocab_size,), -torch.inf, device=device)
        self._allowed[: min(codes, text.vocab_size - CONTROL_CODES) if text.vocab_size > CONTROL_CODES else codes] = 0
        self._allowed[self.eos] = 0
        groups = self.predictor.groups
        self._books = torch.arange(groups - 1, device=device)
        self._sampler = kernels.sampling(text.vocab_size)
        # Frame n reads its input codes at [slot, n % 2] and writes the other, so running a step twice does no harm.
        self._codes = torch.zeros(num_slots, 2, groups, dtype=torch.int64, device=device)
        self._seen = torch.zeros(num_slots, text.vocab_size, dtype=torch.bool, device=device)
        self._seeds = np.zeros((num_slots, 1), np.int64)
        self._positions = np.zeros((num_slots, 3), np.float32)
        self._penalties = np.ones((num_slots, 1), np.float32)
        self._settings = np.zeros((2, num_slots, 3), np.float32)  # of the first code, and of the others
        # The projected hidden state of each media row, at its place in the step.
        self._media = torch.zeros(settings.max_batch_tokens, text.hidden_size, dtype=kernels.dtype, device=device)
        paging = self.decoder.paging
        self._next_frame = GraphRunner("the talker's frame", kernels, self._frame, self._example, max_rows, paging)
        max_tokens = min(kernels.static_tokens, settings.max_batch_tokens)
        self._prefill = GraphRunner(
            "the talker's prefill", kernels, self._prefill_step, self._prefill_example, max_tokens, paging
        )

    def _embed_text(self, texts: Tensor) -> Tensor:
        return self._project_text(self._text_embeddings[texts].to(self._kernels.dtype))

    def _layers(self, layout: Layout, text: Tensor, codes: Tensor, positions: Tensor) -> Tensor:
        decoder = self.decoder
        residuals = self.predictor.embeddings[self._books, codes[:, 1:]].to(text.dtype)
        embedded = torch.cat([self._embeddings[codes[:, :1]], residuals], 1)
        x = text + (embedded * (codes[:, :, None] != NONE)).sum(1)
        return decoder.stack(x, decoder.rotary(positions), layout, range(len(decoder.layers)))

    def _prefill_step(self, layout: Layout, inputs: Tensor, positions: Tensor) -> Tensor:
        text = torch.where(inputs[:, :1] == NONE, self._media[: len(inputs)], self._embed_text(inputs[:, 0]))
        return self._layers(layout, text, inputs[:, 1:], positions)

    def _prefill_example(self, count: int) -> Inputs:
        count = min(count, self.decoder.context_tokens)
        inputs = np.random.default_rng(0).integers(NONE, 8, (count, 1 + self.predictor.groups))
        layout = Layout([bare_span(0, count, range(blocks_for(count)))], self._device)
        return [layout, inputs, np.arange(count, dtype=np.float32)[:, None].repeat(3, 1)]

    def prefill(self, prefills: Sequence[Prefill], layout: Layout) -> Tensor:
        inputs = np.concatenate([prefill.inputs for prefill in prefills])
        if len(places := np.flatnonzero(inputs[:, 0] == NONE)):
            hidden = upload(np.concatenate([prefill.hidden for prefill in prefills]), self._device)
            self._media[upload(places, self._device)] = self._project_hidden(hidden.to(self._kernels.dtype))
        return self._prefill(layout, inputs, np.concatenate([prefill.positions for prefill in prefills]))

    def _fill_slots(self, states: dict[int, SlotState]) -> None:
        slots = np.array(list(states))
        params = [state.params for state in states.values()]
        self._seeds[slots, 0] = [row.seed for row in params]
        self._positions[slots] = [state.position for state in states.values()]
        self._penalties[slots, 0] = [row.repetition_penalty for row in params]
        residual = [SamplingParams(0 if row.greedy else 1, top_k=50, top_p=0.8) for row in params]
        self._settings[:, slots] = sampling_settings(params), sampling_settings(residual)
        seen = np.zeros((len(states), len(self._allowed)), bool)
        for mask, state in zip(seen, states.values(), strict=True):
            mask[list(state.seen)] = True
        places = upload(slots, self._device)
        self._seen[places] = upload(seen, self._device)
        self._codes[places] = upload(np.array([[state.codes] for state in states.values()]), self._device)

    def _frame(self, layout: Layout, ids: Tensor, positions: Tensor, *choices: Tensor) -> Tensor:
        """From one token of each row to all the codes of its next frame. `ids` holds slot, frame number and text."""
        (slots, frames, texts) = ids.unbind(1)
        (keys, penalties, settings, residual_settings) = choices
        parity = frames % 2
        codes = self._codes[slots, parity]
        self._seen[slots, codes[:, 0]] = frames > 0  # the code before frame 0 was not drawn
        hidden = self.decoder.norm(self._layers(layout, self._embed_text(texts), codes, positions))
        logits = self._head(hidden).float() + self._allowed
        logits = torch.where(self._seen[slots], penalized(logits, penalties), logits)
        first = self._sampler(settings)(logits, keys[:, 0])
        rest = self.predictor(hidden, self._embeddings[first], residual_settings, keys[:, 1:])
        frame = torch.cat([first[:, None], rest], 1)
        self._codes[slots, 1 - parity] = frame
        return frame

    def _frame_inputs(self, rows: Sequence[TalkerInput], ahead: int) -> Inputs:
        """For the frame that lies `ahead` of each row's first."""
        groups = self.predictor.groups
        ids = np.array([(row.slot, row.frame + ahead, row.texts[ahead]) for row in rows])
        slots = ids[:, 0]
        frames = ids[:, 1:2]
        layout = Layout([bare_span(row.span.end - 1 + ahead, 1, row.span.blocks) for row in rows], self._device)
        keys = draws.keys(self._seeds[slots], draws.Stream.TALKER, frames * groups + np.arange(groups))
        positions = self._positions[slots] + frames.astype(np.float32)
        return [layout, ids, positions, keys, self._penalties[slots], *self._settings[:, slots]]

    def _example(self, count: int) -> Inputs:
        slots = range(1, min(count + 1, self.decoder.blocks + 1, len(self._seeds)))
        position = np.ones(3, np.float32)
        codes = [1] * self.predictor.groups
        params = {slot: SamplingParams(1, 9, repetition_penalty=2, seed=slot) for slot in slots}
        self._fill_slots({slot: SlotState(params[slot], position, codes) for slot in slots})
        return self._frame_inputs(
            [TalkerInput(bare_span(0, 1, [slot - 1]), slot, slot, [1 + slot % 2]) for slot in slots], 0
        )

    def launch(self, rows: Sequence[TalkerInput]) -> Callable[[], list[np.ndarray]]:
        """Returns what waits for each row's codes, [frames, groups]. A frame that starts with `eos` ends the speech."""
        if new_states := {row.slot: row.new_state for row in rows if row.new_state}:
            self._fill_slots(new_states)
        outputs = []
        if prefills := [(row.span, row.prefill) for row in rows if row.prefill]:
            spans = [bare_span(span.start, len(prefill.inputs), span.blocks) for span, prefill in prefills]
            self.prefill([prefill for _, prefill in prefills], Layout(spans, self._device))
        counts = np.array([len(row.texts) for row in rows])
        for ahead in range(counts.max()):
            outputs.append(
                self._next_frame(*self._frame_inputs([row for row in rows if len(row.texts) > ahead], ahead))
            )
        download = self._kernels.download(torch.cat(outputs) if outputs else self._codes[:0, 0])

        def collect() -> list[np.ndarray]:
            is_drawn = np.arange(len(outputs))[:, None] < counts
            codes = np.empty((len(rows), len(outputs), self.predictor.groups), np.int64)
            codes.swapaxes(0, 1)[is_drawn] = download()
            return [frames[:count] for frames, count in zip(codes, counts.tolist(), strict=True)]

        return collect
