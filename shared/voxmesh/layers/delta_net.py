"""Gated DeltaNet: linear attention, which keeps a state of fixed size for a sequence in place of keys and values."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.kernels.delta_rule import DeltaInputs, delta_rule
from voxmesh.kernels.layout import Layout
from voxmesh.kernels.reference import Angles
from voxmesh.layers.feed_forward import fused_linear
from voxmesh.scheduling.states import EMPTY
from voxmesh.weights.tensors import Take

UNIT_EPS = 1e-6


class GatedDeltaNet:
    """Its cache is float32, [slots, `sizes.state_slot_floats`].

    A slot holds each head's state, and then a history of inputs: those that the convolution reaches back to, and
    those of the last drafts. A token's inputs are its q, k and v before the convolution, its rates and its decays.
    """

    def __init__(self, take: Take, kernels: Kernels, config: Any) -> None:
        self.heads = config.linear_num_value_heads
        self.key_heads = config.linear_num_key_heads
        self.key_dim = config.linear_key_head_dim
        self.value_dim = config.linear_value_head_dim
        self._eps = config.rms_norm_eps
        taps = config.linear_conv_kernel_dim
        values = self.heads * self.value_dim
        channels = 2 * self.key_heads * self.key_dim + values
        self._reach = taps - 1
        self._input_width = channels + 2 * self.heads
        self._state_shape = (self.heads, self.key_dim, self.value_dim)
        self._state_floats = values * self.key_dim
        widths = {"in_proj_qkv": channels, "in_proj_b": self.heads, "in_proj_a": self.heads, "in_proj_z": values}
        self.qkv = fused_linear(take, kernels, config.hidden_size, False, **widths)
        self.out = fused_linear(take, kernels, values, out_proj=config.hidden_size)

        def place(tensor: Tensor) -> Tensor:
            return tensor.to(kernels.device, torch.float32, copy=True).contiguous()

        self.taps = place(take("conv1d.weight", channels, 1, taps)[:, 0].T)
        self.decay_speed = place(take("A_log", self.heads)).exp()
        self.decay_bias = place(take("dt_bias", self.heads))
        self.norm_weight = place(take("norm.weight", self.value_dim))

    def __call__(self, x: Tensor, angles: Angles, cache: Tensor, layout: Layout) -> Tensor:
        projected = self.qkv(x).float()
        inputs = projected[:, : self._input_width]
        outputs = []
        for source, target, first, count, num_replayed, num_drafts in layout.state_runs.tolist():
            before = torch.zeros_like(cache[0]) if source == EMPTY else cache[source]
            outputs.append(self._run(before, cache[target], inputs[first : first + count], num_replayed, num_drafts))
        mixed = torch.cat(outputs, 1).transpose(0, 1)
        normed = torch.rms_norm(mixed, [self.value_dim], self.norm_weight, self._eps).flatten(1)
        return self.out((normed * F.silu(projected[:, self._input_width :])).to(x.dtype))

    def _open(self, slot: Tensor) -> tuple[Tensor, Tensor]:
        state = slot[: self._state_floats].view(self._state_shape)
        return state, slot[self._state_floats :].view(-1, self._input_width)

    def _run(self, source: Tensor, target: Tensor, rows: Tensor, num_replayed: int, num_drafts: int) -> Tensor:
        """See `StateRun`. Returns [heads, tokens, value dim]."""
        state, history = self._open(source)
        rows = torch.cat([history[: self._reach + num_replayed], rows])
        inputs = self._prepare(rows)
        num_known = len(rows) - self._reach - num_drafts
        outputs, state = delta_rule(state, inputs.between(0, num_known))
        if num_drafts:
            drafted, _ = delta_rule(state, inputs.between(num_known, num_known + num_drafts))
            outputs = torch.cat([outputs, drafted], 1)
        new_state, new_history = self._open(target)
        new_state.copy_(state)
        new_history[: self._reach + num_drafts] = rows[num_known:]
        return outputs[:, num_replayed:]

    def _prepare(self, rows: Tensor) -> DeltaInputs:
        """For all but the first rows, which only the convolution reads."""
        channels = self.taps.shape[1]
        windows = rows[:, :channels].unfold(0, len(self.taps), 1)
        convolved = F.silu((windows * self.taps.T).sum(2))
        keys = self.key_heads * self.key_dim
        q, k, v = convolved.split([keys, keys, channels - 2 * keys], 1)
        rate, decay = rows[self._reach :, channels:].chunk(2, 1)
        log_decay = -self.decay_speed * F.softplus(decay + self.decay_bias)
        return DeltaInputs(
            q=self._unit_heads(q) * self.key_dim**-0.5,
            k=self._unit_heads(k),
            v=v.unflatten(1, (self.heads, -1)).transpose(0, 1),
            rate=rate.sigmoid().T[:, :, None],
            log_decay=log_decay.T[:, :, None],
        )

    def _unit_heads(self, x: Tensor) -> Tensor:
        x = x.unflatten(1, (self.key_heads, -1)).transpose(0, 1)
        x = x * (x.square().sum(2, keepdim=True) + UNIT_EPS).rsqrt()
        return x.repeat_interleave(self.heads // self.key_heads, 0)
