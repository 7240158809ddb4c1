"""A codec talker's model: rows of text and codes in, frames of codes out.

The decoder draws each frame's first code, and the code predictor draws the others. Each request has a slot on the
device, which holds its last frame and the codes that it has drawn, so the next frame can be launched before the host
has read this one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.core import draws
from voxmesh.core.sampling import SamplingParams, sampling_settings
from voxmesh.core.settings import Settings
from voxmesh.engine.memory import StageSize, step_activations
from voxmesh.kernels import Kernels
from voxmesh.kernels.graphs import GraphRunner, Inputs
from voxmesh.kernels.layout import Layout, bare_span
from voxmesh.kernels.reference import Linear
from voxmesh.kernels.sampler import penalized
from voxmesh.kernels.transfer import DeviceRows, concatenate_on, upload
from voxmesh.layers.code_predictor import CodePredictor
from voxmesh.layers.decoder import Decoder
from voxmesh.layers.feed_forward import fused_linear
from voxmesh.layers.sizes import attention_weights, feed_forward_weights, key_values_per_token
from voxmesh.scheduling.memory import CacheBudget
from voxmesh.scheduling.scheduler import Span, blocks_for
from voxmesh.weights.tensors import Take, under

NO_TOKEN = -1
PADDING_SLOT = 0
CONTROL_CODES = 1024  # The talker's vocabulary ends with this many codes that are never sampled.


@dataclass(frozen=True)
class CodecTalkerConfig:
    decoder: Any  # This and the next are transformers configs.
    predictor: Any
    predictor_sampling: SamplingParams  # The predictor uses these unless the request is greedy.
    codebook_size: int
    eos_code: int
    frame_seconds: float
    text_pad_token: int  # Frames read this once the text has ended.
    min_frames: int = 0  # The end code is not drawn before this many frames.
    reads_all_text: bool = False  # Nor is it drawn while there is text left to read, which would go unspoken.


@dataclass
class Prefill:
    """The rows of a span that come before the one that samples."""

    # Each row of `inputs` is a text token and then a frame's codes. A text token of NO_TOKEN takes the next row of
    # `hidden`, and a code of NO_TOKEN adds nothing.
    inputs: np.ndarray
    hidden: np.ndarray | DeviceRows
    positions: np.ndarray


@dataclass
class SlotState:
    """What a slot holds before its request's first draw."""

    params: SamplingParams
    position: np.ndarray  # This is the M-RoPE position of the row that draws frame 0.
    codes: Sequence[int]  # These are the input codes of the row that draws next.
    seen: Sequence[int] = ()  # The repetition penalty applies to these first codes.


@dataclass(slots=True)
class TalkerInput:
    """One request's part of a step."""

    span: Span
    slot: int
    frame: int  # This is the index of the first frame that the row draws.
    text_tokens: Sequence[int]  # The row draws a frame for each, so there are none if the span does not sample.
    prefill: Prefill | None = None
    new_state: SlotState | None = None


def talker_size(decoder: Any, predictor: Any, settings: Settings, text_weights: int) -> StageSize:
    """`text_weights` counts the values of the table that embeds text."""
    num_codes = predictor.num_code_groups * predictor.vocab_size
    widths = {predictor.hidden_size, decoder.hidden_size}  # The predictor has a table of each width, and its heads.
    predictor_cache = settings.rows("talker") * predictor.num_code_groups * key_values_per_token(predictor)
    return StageSize(
        unquantized=text_weights + num_codes * (sum(widths) + predictor.hidden_size),
        matrices=sum(attention_weights(config) + feed_forward_weights(config) for config in (decoder, predictor)),
        buffers=predictor_cache + step_activations(decoder, "talker", settings),
        per_token=key_values_per_token(decoder),
    )


def load_projection(take: Take, kernels: Kernels, inputs: int, inner: int, outputs: int) -> Linear:
    """Load the two-layer perceptron that maps text embeddings, or hidden states, to the decoder's width."""
    up = fused_linear(take, kernels, inputs, True, linear_fc1=inner)
    down = fused_linear(take, kernels, inner, True, linear_fc2=outputs)
    return lambda x: down(F.silu(up(x)))


class CodecModel:
    """`embed_text` and `project_hidden` map text tokens and hidden states to the decoder's width."""

    def __init__(
        self,
        config: CodecTalkerConfig,
        take: Take,
        kernels: Kernels,
        settings: Settings,
        embed_text: Linear,
        project_hidden: Linear,
        cache_budget: CacheBudget,
    ) -> None:
        self.config = config
        self.kernels = kernels
        device = self._device = kernels.device
        self._embed_text = embed_text
        self._project_hidden = project_hidden
        max_rows = settings.rows("talker")
        vocab_size = config.decoder.vocab_size
        width = config.decoder.hidden_size
        self._embeddings = kernels.place(take("model.codec_embedding.weight", vocab_size, width))
        self._head = kernels.head(take("codec_head.weight", vocab_size, width))
        self.predictor = CodePredictor(under(take, "code_predictor."), kernels, config.predictor, max_rows, width)
        self.decoder = Decoder(
            under(take, "model."), kernels, config.decoder, settings.kv_cache_tokens, cache_budget=cache_budget
        )
        num_audio_codes = config.codebook_size
        if vocab_size > CONTROL_CODES:
            num_audio_codes = min(num_audio_codes, vocab_size - CONTROL_CODES)
        self._logit_masks = torch.full((2, vocab_size), -torch.inf, device=device)  # Row 1 allows the end code too.
        self._logit_masks[:, :num_audio_codes] = 0
        self._logit_masks[1, config.eos_code] = 0
        self.num_codebooks = self.predictor.num_codebooks
        self._residual_codebooks = torch.arange(self.num_codebooks - 1, device=device)
        self._sampler = kernels.sampling(vocab_size)
        self._greedy_predictor = replace(config.predictor_sampling, temperature=0)
        num_slots = self.num_slots = 1 + 2 * settings.max_requests_with_turns
        # Frame n reads its input codes at [slot, n % 2] and writes the other entry, so a step may safely run twice.
        self._codes = torch.zeros(num_slots, 2, self.num_codebooks, dtype=torch.int64, device=device)
        self._seen = torch.zeros(num_slots, vocab_size, dtype=torch.bool, device=device)
        self._seeds = np.zeros((num_slots, 1), np.int64)
        self._positions = np.zeros((num_slots, 3), np.float32)
        self._penalties = np.ones((num_slots, 1), np.float32)
        self._settings = np.zeros((2, num_slots, 3), np.float32)  # Entry 0 is for the first code, and 1 for the others.
        # This buffer holds the projected hidden state of each media row, at that row's index in the step.
        self._media = torch.zeros(settings.max_batch_tokens, width, dtype=kernels.dtype, device=device)
        paging = self.decoder.paging
        self._frame_runner = GraphRunner(
            "the talker's frame", kernels, self._frame_step, self._frame_example, max_rows, paging
        )
        max_tokens = min(kernels.max_graph_tokens, settings.max_batch_tokens)
        self._prefill_runner = GraphRunner(
            "the talker's prefill", kernels, self._prefill_step, self._prefill_example, max_tokens, paging
        )

    def _forward(self, layout: Layout, text: Tensor, codes: Tensor, positions: Tensor) -> Tensor:
        decoder = self.decoder
        residuals = self.predictor.embeddings[self._residual_codebooks, codes[:, 1:]].to(text.dtype)
        embedded = torch.cat([self._embeddings[codes[:, :1]], residuals], 1)
        x = text + (embedded * (codes[:, :, None] != NO_TOKEN)).sum(1)
        return decoder.stack(x, decoder.rotary(positions), layout, range(len(decoder.layers)))

    def _prefill_step(self, layout: Layout, inputs: Tensor, positions: Tensor) -> Tensor:
        text = torch.where(inputs[:, :1] == NO_TOKEN, self._media[: len(inputs)], self._embed_text(inputs[:, 0]))
        return self._forward(layout, text, inputs[:, 1:], positions)

    def _prefill_example(self, count: int) -> Inputs:
        count = min(count, self.decoder.context_tokens)
        inputs = np.random.default_rng(0).integers(NO_TOKEN, 8, (count, 1 + self.num_codebooks))
        layout = Layout([bare_span(0, count, range(blocks_for(count)))], self._device)
        return [layout, inputs, np.arange(count, dtype=np.float32)[:, None].repeat(3, 1)]

    def prefill(self, prefills: Sequence[Prefill], layout: Layout) -> Tensor:
        inputs = np.concatenate([prefill.inputs for prefill in prefills])
        if len(indices := np.flatnonzero(inputs[:, 0] == NO_TOKEN)):
            hidden = concatenate_on(self._device, (prefill.hidden for prefill in prefills if len(prefill.hidden)))
            self._media[upload(indices, self._device)] = self._project_hidden(hidden.to(self.kernels.dtype))
        return self._prefill_runner(layout, inputs, np.concatenate([prefill.positions for prefill in prefills]))

    def _fill_slots(self, states: dict[int, SlotState]) -> None:
        slots = np.array(list(states))
        params = [state.params for state in states.values()]
        self._seeds[slots, 0] = [row.seed for row in params]
        self._positions[slots] = [state.position for state in states.values()]
        self._penalties[slots, 0] = [row.repetition_penalty for row in params]
        residual = [self._greedy_predictor if row.greedy else self.config.predictor_sampling for row in params]
        self._settings[:, slots] = sampling_settings(params), sampling_settings(residual)
        seen = np.zeros((len(states), self.config.decoder.vocab_size), bool)
        for mask, state in zip(seen, states.values(), strict=True):
            mask[list(state.seen)] = True
        indices = upload(slots, self._device)
        self._seen[indices] = upload(seen, self._device)
        self._codes[indices] = upload(np.array([[state.codes] for state in states.values()]), self._device)

    def _frame_step(
        self,
        layout: Layout,
        ids: Tensor,
        positions: Tensor,
        keys: Tensor,
        penalties: Tensor,
        settings: Tensor,
        residual_settings: Tensor,
    ) -> Tensor:
        """Draw all the codes of each row's next frame.

        A row of `ids` is a slot, a frame index, a text token, and 1 if the frame may be the end.
        """
        slots, frames, text_tokens, may_end = ids.unbind(1)
        parity = frames % 2
        codes = self._codes[slots, parity]
        self._seen[slots, codes[:, 0]] = frames > 0  # The input code of frame 0 comes from the prompt.
        hidden = self.decoder.norm(self._forward(layout, self._embed_text(text_tokens), codes, positions))
        logits = self._head(hidden).float() + self._logit_masks[may_end]
        logits = torch.where(self._seen[slots], penalized(logits, penalties), logits)
        first = self._sampler(settings)(logits, keys[:, 0])
        rest = self.predictor(hidden, self._embeddings[first], residual_settings, keys[:, 1:])
        frame = torch.cat([first[:, None], rest], 1)
        self._codes[slots, 1 - parity] = frame
        return frame

    def _frame_inputs(self, rows: Sequence[TalkerInput], lookahead: int) -> Inputs:
        """Return the inputs for the frame that comes `lookahead` frames after each row's first."""
        num_codebooks = self.num_codebooks
        ids = np.array([(row.slot, row.frame + lookahead, row.text_tokens[lookahead], 1) for row in rows])
        if self.config.reads_all_text:
            ids[:, 3] = ids[:, 2] == self.config.text_pad_token
        ids[:, 3] &= ids[:, 1] >= self.config.min_frames
        slots = ids[:, 0]
        frames = ids[:, 1:2]
        layout = Layout([bare_span(row.span.end - 1 + lookahead, 1, row.span.blocks) for row in rows], self._device)
        keys = draws.keys(self._seeds[slots], draws.Stream.TALKER, frames * num_codebooks + np.arange(num_codebooks))
        positions = self._positions[slots] + frames.astype(np.float32)
        return [layout, ids, positions, keys, self._penalties[slots], *self._settings[:, slots]]

    def _frame_example(self, count: int) -> Inputs:
        slots = range(1, min(count + 1, self.decoder.num_blocks + 1, len(self._seeds)))
        position = np.ones(3, np.float32)
        codes = [1] * self.num_codebooks
        params = {slot: SamplingParams(1, 9, repetition_penalty=2, seed=slot) for slot in slots}
        self._fill_slots({slot: SlotState(params[slot], position, codes) for slot in slots})
        rows = [TalkerInput(bare_span(0, 1, [slot - 1]), slot, slot, [1 + slot % 2]) for slot in slots]
        return self._frame_inputs(rows, 0)

    def launch(self, rows: Sequence[TalkerInput]) -> Callable[[], list[np.ndarray]]:
        """Return a function that waits for each row's codes, as [frames, codebooks]."""
        if new_states := {row.slot: row.new_state for row in rows if row.new_state}:
            self._fill_slots(new_states)
        outputs = []
        if prefills := [(row.span, row.prefill) for row in rows if row.prefill]:
            spans = [bare_span(span.start, len(prefill.inputs), span.blocks) for span, prefill in prefills]
            self.prefill([prefill for _, prefill in prefills], Layout(spans, self._device))
        counts = np.array([len(row.text_tokens) for row in rows])
        for lookahead in range(counts.max()):
            drawing = [row for row in rows if len(row.text_tokens) > lookahead]
            outputs.append(self._frame_runner(*self._frame_inputs(drawing, lookahead)))
        download = self.kernels.download(torch.cat(outputs) if outputs else self._codes[:0, 0])

        def collect() -> list[np.ndarray]:
            is_drawn = np.arange(len(outputs))[:, None] < counts
            codes = np.empty((len(rows), len(outputs), self.num_codebooks), np.int64)
            codes.swapaxes(0, 1)[is_drawn] = download()
            return [frames[:count] for frames, count in zip(codes, counts.tolist(), strict=True)]

        return collect
