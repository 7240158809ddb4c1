"""The random inputs on which each Triton kernel is compared with its reference at start-up."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxmesh.core.sampling import SamplingParams, sampling_settings
from voxmesh.kernels.cuda.folded import AttendProjected
from voxmesh.kernels.cuda.fused import experts, products
from voxmesh.kernels.delta_rule import DeltaRecurrence, Recurrence
from voxmesh.kernels.frames import frame_layout
from voxmesh.kernels.layout import Layout, bare_span
from voxmesh.kernels.reference import Attend, LayerNorm, Linear, Mix, RmsNorm, Rotate, Sampling
from voxmesh.kernels.sampler import Sampler
from voxmesh.kernels.streaming import SILENCE, Chunks, Snake, StreamingConvolution
from voxmesh.kernels.transfer import upload
from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.scheduling.states import EMPTY, MAX_DRAFTS

NUM_BLOCKS = 40
DRAW_MARGIN = 1e-3  # a draw is not compared if this relative change of temperature and top-p changes it
# Rows of `Layout.state_runs`: a prompt, a token after a snapshot, and drafts after a replay within one slot.
STATE_RUNS = np.array([[EMPTY, 0, 0, 4, 0, 0], [1, 2, 4, 1, 0, 0], [3, 3, 5, 2, 1, 1]], np.int32)
STATE_TOKENS = 7
STATE_SLOTS = 4
CHUNK_FRAMES = (3, 1)  # one stream starts, and another continues with a padded chunk
FRAME_ROWS = 5


class Trials:
    """A trial takes a kernel's sizes and then the kernel or its reference, and returns the tensors to compare.

    The inputs depend on the sizes alone. They reach every variant of a kernel, so nothing is left to compile later.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype

    def _randn(self, *shape: int, seed: int = 0) -> Tensor:
        values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
        return torch.from_numpy(values).to(self._device, self._dtype)

    def linear(self, inputs: int, multiply: Linear) -> list[Tensor]:
        return [multiply(self._randn(rows, inputs)) for rows in (3, products.MANY_ROWS + 3)]

    def matvec(self, outputs: int, inputs: int, adds_residual: bool, project: Callable[..., Tensor]) -> list[Tensor]:
        residual = self._randn(3, outputs, seed=1) / 8 if adds_residual else None
        return [project(self._randn(3, inputs), residual)]

    def rms_norm(self, width: int, norm: RmsNorm) -> list[Tensor]:
        x = self._randn(6, width)
        return [norm(x[1::2]), *norm.after(x, self._randn(*x.shape, seed=1))]

    def activation(self, inner: int, activate: Linear) -> list[Tensor]:
        return [activate(self._randn(3, 2 * inner))]

    def _layouts(self) -> list[Layout]:
        """A long context alone; then decoding, verification and prefill together, in scattered blocks."""
        blocks = np.random.default_rng(0).permutation(NUM_BLOCKS).tolist()
        mixed = [bare_span(70, 1, blocks[:5]), bare_span(14, 4, blocks[5:7]), bare_span(1, 19, blocks[7:9])]
        return [Layout([bare_span(600, 2, blocks)], self._device), Layout(mixed, self._device, first_key=1)]

    def rotation(self, heads: int, kv_heads: int, dim: int, rotate: Rotate) -> list[Tensor]:
        layout = self._layouts()[1]
        kv_cache = self._randn(NUM_BLOCKS * BLOCK_TOKENS, 2 * kv_heads, dim)
        radians = self._randn(layout.offsets[-1], 1, dim)
        qkv = self._randn(len(radians), heads + 2 * kv_heads, dim)
        return [rotate(qkv, (radians.cos(), radians.sin()), kv_cache, layout), kv_cache]

    def attention(self, heads: int, kv_heads: int, dim: int, attend: Attend) -> list[Tensor]:
        kv_cache = self._randn(NUM_BLOCKS * BLOCK_TOKENS, 2 * kv_heads, dim)
        return [attend(self._randn(layout.offsets[-1], heads, dim), kv_cache, layout) for layout in self._layouts()]

    def frame_attention(
        self, heads: int, kv_heads: int, dim: int, row_blocks: int, qk_norm: RmsNorm | None, attend: AttendProjected
    ) -> list[Tensor]:
        slots = row_blocks * BLOCK_TOKENS
        # Trained norms can make scores so large that one rounding of q or k decides the softmax.
        damping = 1 if qk_norm is None else qk_norm.weight.abs().max().clamp(min=1)
        outputs = []
        for start, count in ((0, 2), (slots - 1, 1)):
            kv_cache = self._randn(2 * slots, 2 * kv_heads, dim)
            radians = self._randn(2 * count, 1, dim)
            angles = (radians.cos() / damping, radians.sin() / damping)
            qkv = self._randn(2 * count, (heads + 2 * kv_heads) * dim)
            layout = frame_layout(2, row_blocks, start, count, self._device)
            outputs += [attend(qkv, angles, kv_cache, layout), kv_cache]
        return outputs

    def recurrence(self, net: DeltaRecurrence, run: Recurrence) -> list[Tensor]:
        history_floats = (len(net.taps) - 1 + MAX_DRAFTS) * net.input_width
        states = self._randn(STATE_SLOTS, net.state_floats + history_floats).float()
        projected = self._randn(STATE_TOKENS, net.input_width + net.heads * net.value_dim)
        layout = Layout([], self._device)
        layout.state_runs = STATE_RUNS
        layout.state_waves = [upload(STATE_RUNS, self._device)]
        return [run(projected, states, layout), states]

    def _router_logits(self, tokens: int, num_experts: int) -> Tensor:
        """The logits are exact in 16 bits and have no ties, since a tie may go either way."""
        order = np.random.default_rng(0).random((tokens, num_experts)).argsort(1)
        return (torch.from_numpy(order - num_experts // 2) / 8).to(self._device, self._dtype)

    def mixture(self, num_experts: int, top_k: int, hidden: int, mix: Mix) -> list[Tensor]:
        token_counts = experts.trial_tokens(num_experts, top_k)
        x = self._randn(token_counts[-1], hidden)
        logits = self._router_logits(len(x), num_experts)
        return [mix(x[:tokens], logits[:tokens]) for tokens in token_counts]

    def add_experts(self, num_experts: int, hidden: int, add: Mix) -> list[Tensor]:
        """x is small, so that it cannot hide an error in what the experts add to it."""
        return [add(self._randn(2, hidden) / 64, self._router_logits(2, num_experts))]

    def _sampling_inputs(self, vocabulary: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Settings, logits and keys for each kind of row, and a mask of the rows whose draws rounding cannot change."""
        kinds = [(0, 0, 1), (1.3, 0, 1), (0.9, 5, 1), (0.7, 0, 0.6), (1, 50, 0.8), (1, 1000, 0.9)]
        settings = torch.from_numpy(sampling_settings([SamplingParams(*kind) for kind in kinds]))
        logits = self._randn(len(kinds), vocabulary)
        keys = torch.arange(len(kinds), device=self._device)
        below, above = (
            Sampler((settings * torch.tensor([factor, 1, factor])).to(self._device))(logits.float(), keys)
            for factor in (1 - DRAW_MARGIN, 1 + DRAW_MARGIN)
        )
        return settings.to(self._device), logits, keys, below == above

    def sampling(self, vocabulary: int, sampler: Sampling) -> list[Tensor]:
        settings, logits, keys, is_stable = self._sampling_inputs(vocabulary)
        return [sampler(settings)(logits.float(), keys) * is_stable]

    def code_sampling(self, table: Tensor, sample_and_embed: Callable[..., tuple[Tensor, Tensor]]) -> list[Tensor]:
        settings, logits, keys, is_stable = self._sampling_inputs(len(table))
        codes, embedded = sample_and_embed(settings, logits, keys, table)
        return [codes * is_stable, embedded * is_stable[:, None]]

    def _chunks(self, tail_rows: int, channels: int) -> tuple[Tensor, Tensor, Chunks]:
        table = torch.tensor([[SILENCE, 1, CHUNK_FRAMES[0]], [3, 2, CHUNK_FRAMES[1]]], device=self._device)
        x = self._randn(len(table), max(CHUNK_FRAMES) * FRAME_ROWS, channels)
        return x, self._randn(4, tail_rows, channels), Chunks(table, FRAME_ROWS, lead_rows=2)

    def convolution_trial(
        self, outputs: int, taps: int, inputs: int, dilation: int
    ) -> Callable[[Callable[..., StreamingConvolution]], list[Tensor]]:
        """Returns a trial that draws its large weights once, however many tile sizes it is run for."""

        @cache
        def parameters() -> tuple[Tensor, Tensor, int, Snake]:
            # The Snake's frequencies are low, since the reference holds a phase in 16 bits.
            bias, frequency, gain = self._randn(3, outputs).clamp(-1, 1)
            return self._randn(outputs, taps, inputs) * (taps * inputs) ** -0.5, bias, dilation, Snake(frequency, gain)

        def trial(build: Callable[..., StreamingConvolution]) -> list[Tensor]:
            x, tails, chunks = self._chunks((taps - 1) * dilation, inputs)
            residual = self._randn(*x.shape[:2], outputs, seed=1)
            signals = build(*parameters())(x, tails, chunks, residual, keeps_sum=True)
            results = [_without_padding(signal) for signal in signals]
            return [*results, tails] if taps > 1 else results

        return trial

    def depthwise(self, taps: int, channels: int, norm: LayerNorm, convolve: Callable[..., Tensor]) -> list[Tensor]:
        x, tails, chunks = self._chunks(taps - 1, channels)
        y = convolve(self._randn(taps, channels), self._randn(channels), norm, x, tails, chunks)
        return [_without_padding(y), tails]


def _without_padding(signal: Any) -> Tensor:
    return torch.cat([chunk[: frames * FRAME_ROWS] for chunk, frames in zip(signal, CHUNK_FRAMES, strict=True)])
