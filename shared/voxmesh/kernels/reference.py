"""The kernel interface, with its plain PyTorch implementation. A back end overrides what it does faster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.kernels.delta_rule import DeltaRecurrence, Recurrence
from voxmesh.kernels.layout import AttentionGroup, Layout
from voxmesh.kernels.sampler import Sampler
from voxmesh.kernels.streaming import JoinedConvolution, Snake, StreamingConvolution, StreamingDepthwise, depthwise
from voxmesh.kernels.transfer import Download, download

INSTANCE_NORM_EPS = 1e-5
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}

Linear = Callable[[Tensor], Tensor]
Memory = Callable[[Tensor], Tensor]
Convolution = Callable[[Tensor, Tensor], Tensor]
Angles = tuple[Tensor, Tensor]
Stack = Callable[[Tensor, Angles, Layout, range], Tensor]
# From (x, delta, angles, cache, layout) to (x, delta). The hidden state is their sum.
DecoderLayer = Callable[[Tensor, Tensor | None, Angles, Tensor, Layout], tuple[Tensor, Tensor]]
Rotate = Callable[[Tensor, Angles, Tensor, Layout], Tensor]
Attend = Callable[[Tensor, Tensor, Layout], Tensor]
Mix = Callable[[Tensor, Tensor], Tensor]
Draw = Callable[[Tensor, Tensor], Tensor]
Sampling = Callable[[Tensor], Draw]
Activation = Literal["gelu", "gelu_tanh", "silu"]
CrossStack = Callable[[Tensor, Sequence[Any]], Tensor]


class Projection(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """linear(activation(norm(x))) + residual, for x of [rows, inputs]."""


class SignalConvolution(Protocol):
    def __call__(self, x: Tensor, first: int, rows: int, addends: Sequence[Tensor] = ()) -> Tensor:
        """[rows, outputs], plus up to two addends. Output row r reads the rows first + r + tap * dilation of x.

        x is [time, inputs], and counts as zero before its start and after its end.
        """


class SnakeConvolution(Protocol):
    def __call__(
        self, x: Tensor, gain: Tensor, shift: Tensor, weights: Tensor | None = None, addends: Sequence[Tensor] = ()
    ) -> Tensor:
        """Convolve `Kernels.instance_norm` of these arguments, keeping its shape, and add up to two addends."""


@dataclass
class Dense:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


@dataclass
class LayerNorm:
    weight: Tensor
    bias: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


@dataclass
class RmsNorm:
    """The norm is over the last dimension. `weight` may have more dimensions, such as one row for each head."""

    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return torch.rms_norm(x, x.shape[-1:], None, self.eps).mul_(self.weight)

    def after(self, x: Tensor, delta: Tensor | None) -> tuple[Tensor, Tensor]:
        """x + delta, and its norm. `delta` may be overwritten."""
        x = x if delta is None else delta.add_(x)
        return x, self(x)


class Kernels:
    """`dtype` is that of a decoder's activations and KV cache.

    `dense_dtype` is that of a model which runs on PyTorch's own modules.
    """

    has_graphs = False
    max_graph_tokens = 0  # steps of up to this many tokens run over fixed buffers, which a GPU replays as graphs

    def __init__(self, device: torch.device, dtype: torch.dtype, dense_dtype: torch.dtype | None = None) -> None:
        self.device = device
        self.dtype = dtype
        self.dense_dtype = dense_dtype or dtype

    def place(self, weight: Tensor) -> Tensor:
        """A copy that no longer holds the checkpoint's file in memory."""
        return weight.to(self.device, self.dtype, copy=True)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return Dense(self.place(weight), None if bias is None else self.place(bias))

    def projection(
        self, linear: Linear, norm: LayerNorm | None = None, activation: Activation | None = None
    ) -> Projection:
        """Fuse one of this back end's products with the norm and activation before it, and the residual after it."""

        def project(x: Tensor, residual: Tensor | None = None) -> Tensor:
            x = x if norm is None else norm(x)
            y = linear(x if activation is None else ACTIVATIONS[activation](x))
            return y if residual is None else y.add_(residual)

        return project

    def eight_bit(self) -> "Kernels":
        """This back end with weights and inputs in 8 bits, if it can, and no other precision was asked for."""
        return self

    def head(self, weight: Tensor) -> Linear:
        """A product whose outputs decide a choice: logits, or a router's scores. It keeps at least 8 bits."""
        return self.linear(weight)

    def embedding(self, table: Tensor, tied_head: Linear | None = None) -> Callable[[Tensor], Tensor]:
        """From tokens to their rows. `tied_head` is `head(table)`, whose copy then serves both."""
        # Only rows are read, so a copy is not widened.
        table = tied_head.weight if isinstance(tied_head, Dense) else table.to(self.device, copy=True)
        return lambda tokens: table.index_select(0, tokens).to(self.dtype)

    @property
    def weight_bytes(self) -> int:
        """The bytes that one element of a matrix takes once it is loaded."""
        return self.dtype.itemsize

    def convolution(self, weight: Tensor, bias: Tensor, dilation: int) -> Convolution:
        """weight is [outputs, taps, inputs]. Output row r reads the rows starts[r] + tap * dilation of x."""
        linear = self.linear(weight.flatten(1), bias)
        offsets = torch.arange(weight.shape[1], device=self.device)
        return lambda x, starts: linear(x[starts[:, None] + offsets * dilation].flatten(1))

    def streaming_convolution(
        self, weight: Tensor, bias: Tensor, dilation: int, snake: Snake | None
    ) -> StreamingConvolution:
        """weight is [outputs, taps, inputs]."""
        multiply = self.convolution(weight, bias, dilation) if weight.shape[1] > 1 else self.linear(weight[:, 0], bias)
        return JoinedConvolution(multiply, self.snake(*snake) if snake else None)

    def streaming_depthwise(self, taps: Tensor, bias: Tensor, norm: LayerNorm) -> StreamingDepthwise:
        """taps is [taps, channels]."""
        return partial(depthwise, self.place(taps).contiguous(), self.place(bias), norm)

    def signal_convolution(self, weight: Tensor, bias: Tensor | None, dilation: int, slope: float) -> SignalConvolution:
        """A leaky ReLU of `slope`, then a convolution. weight is [outputs, taps, inputs].

        The reference does a product for each tap. A library's convolution would need a set-up for each length.
        """
        taps = self.place(weight.permute(1, 2, 0)).contiguous()
        start = self.place(torch.zeros(len(weight)) if bias is None else bias)

        def convolve(x: Tensor, first: int, rows: int, addends: Sequence[Tensor] = ()) -> Tensor:
            x = F.leaky_relu(x, slope)
            y = start.repeat(rows, 1)
            for index, tap in enumerate(taps):
                offset = first + index * dilation
                begin = max(0, -offset)
                end = min(rows, len(x) - offset)
                if begin < end:
                    y[begin:end].addmm_(x[begin + offset : end + offset], tap)
            for addend in addends:
                y += addend
            return y

        return convolve

    def gated_tanh(self, x: Tensor) -> Tensor:
        """From [rows, 2 * width] to tanh(the first half) * sigmoid(the second)."""
        signal, gate_logits = x.chunk(2, 1)
        return signal.tanh() * gate_logits.sigmoid()

    def snake(self, frequency: Tensor, gain: Tensor) -> Linear:
        """x + gain * sin(frequency * x) ** 2, for each channel."""
        frequency = self.place(frequency)
        gain = self.place(gain)
        return lambda x: torch.addcmul(x, (x * frequency).sin_().square_(), gain)

    def instance_norm(
        self, x: Tensor, gain: Tensor, shift: Tensor, alpha: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        """Normalize each channel of [time, channels] over time. `alpha` makes it y + sin(alpha * y) ** 2 / alpha.

        With `weights` [signals, time], x is that many signals end to end, each with its row of `gain` and `shift`. A
        weight is how many times a row counts in the statistics. A row of weight 0 is padding, and comes out as zeros.
        """
        if weights is None:
            variance, mean = torch.var_mean(x, 0, correction=0)
            y = torch.addcmul(shift, x - mean, gain * (variance + INSTANCE_NORM_EPS).rsqrt())
        else:
            shares = (weights / weights.sum(1, keepdim=True))[:, None]
            is_real = weights[..., None] > 0
            signals = x.float().unflatten(0, weights.shape).where(is_real, 0)  # Padding may hold a neighbour's NaN.
            centered = signals - shares @ signals
            scale = gain[:, None] * (shares @ centered.square() + INSTANCE_NORM_EPS).rsqrt()
            y = torch.addcmul(shift[:, None], centered, scale).where(is_real, 0).flatten(0, 1).to(x.dtype)
        return y if alpha is None else y.addcdiv_((y * alpha).sin_().square_(), alpha)

    def snake_convolution(self, weight: Tensor, bias: Tensor, dilation: int, alpha: Tensor) -> SnakeConvolution:
        """An instance norm with a snake of `alpha`, then a convolution. weight is [channels, odd taps, channels]."""
        alpha = self.place(alpha)
        convolution = self.signal_convolution(weight, bias, dilation, slope=1)
        radius = weight.shape[1] // 2 * dilation

        def convolve(
            x: Tensor, gain: Tensor, shift: Tensor, weights: Tensor | None = None, addends: Sequence[Tensor] = ()
        ) -> Tensor:
            return convolution(self.instance_norm(x, gain, shift, alpha, weights), -radius, len(x), addends)

        return convolve

    def lstm(self, from_input: Tensor, from_hidden: Tensor, bias: Tensor) -> Linear:
        """An LSTM over [signals, time, inputs] that starts from zeros. The weights have torch's layout."""
        lstm = torch.nn.LSTM(from_input.shape[1], from_hidden.shape[1], batch_first=True).requires_grad_(False)
        for parameter, values in zip(lstm.parameters(), (from_input, from_hidden, bias, 0 * bias), strict=True):
            parameter.copy_(values)
        lstm.to(self.device, self.dtype)
        return lambda x: lstm(x)[0]

    def rms_norm(self, weight: Tensor, eps: float) -> RmsNorm:
        return RmsNorm(self.place(weight), eps)

    def memory(self, keys: Tensor, values: Tensor, score_bias: Tensor | None = None) -> Memory:
        """Unmasked attention over keys and values [frames, heads, dim], with a bias [frames] on its scores.

        It takes queries [count, heads, dim], and joins their heads.
        """
        k = keys.transpose(0, 1)[None]
        v = values.transpose(0, 1)[None]
        mask = None if score_bias is None else score_bias[None]

        def attend(q: Tensor) -> Tensor:
            return F.scaled_dot_product_attention(q.transpose(0, 1)[None], k, v, mask)[0].transpose(0, 1).flatten(1)

        return attend

    def cache_dtype(self, head_dim: int, state_dim: int = 0) -> torch.dtype:
        """The dtype of the KV caches that `stack` takes. `state_dim` is the value width of any recurrent layers."""
        return self.dtype

    def stack(self, layers: Sequence[DecoderLayer], caches: Sequence[Tensor]) -> Stack:
        """A function that runs a range of the layers. The back end chooses the layout within a cache's block."""

        def run(x: Tensor, angles: Angles, layout: Layout, layer_range: range) -> Tensor:
            delta = None
            for index in layer_range:
                x, delta = layers[index](x, delta, angles, caches[index], layout)
            return x if delta is None else delta.add_(x)

        return run

    def cross_stack(self, layers: Sequence[Any], head_dim: int) -> CrossStack:
        """A function of (x, feeds) that runs the text layers of an encoder-decoder model."""

        def run(x: Tensor, feeds: Sequence[Any]) -> Tensor:
            for layer in layers:
                x = layer(x, feeds)
            return x

        return run

    def activation(self, inner: int) -> Linear:
        """From [tokens, 2 * inner] to silu(gate) * up."""
        return gate

    def rotation(self, heads: int, kv_heads: int, dim: int, norm: RmsNorm | None) -> Rotate:
        """Norms and rotates the q and k of qkv [tokens, all heads, dim], caches k and v, and returns q."""

        def rotate(qkv: Tensor, angles: Angles, cache: Tensor, layout: Layout) -> Tensor:
            qk = qkv[:, : heads + kv_heads]
            cos, sin = angles  # the first half of `sin` is negated
            if norm is not None:
                qk.copy_(norm(qk))
            swapped = qk.roll(dim // 2, -1)
            qk.mul_(cos).addcmul_(swapped, sin)
            cache.index_copy_(0, layout.slots, qkv[:, heads:])
            return qkv[:, :heads]

        return rotate

    def attention(self, heads: int, kv_heads: int, dim: int, window: int | None) -> Attend:
        """From q [tokens, heads, dim] and a cache [slots, 2 * kv_heads, dim] to [tokens, heads * dim]."""
        return partial(_attend, window)

    def recurrence(self, reference: DeltaRecurrence) -> Recurrence:
        return reference

    def mixture(self, mlps: Sequence[Linear], top_k: int, normalize: bool) -> Mix:
        """From tokens and their router logits to the weighted sum of each one's `top_k` experts."""

        def mix(x: Tensor, logits: Tensor) -> Tensor:
            topk_weights, topk_ids = logits.softmax(-1, torch.float32).topk(top_k)
            if normalize:
                topk_weights /= topk_weights.sum(-1, keepdim=True)
            ids, order = topk_ids.flatten().sort(stable=True)
            used, counts = ids.unique_consecutive(return_counts=True)
            inputs = x[order // top_k].split(counts.tolist())
            outputs = torch.cat([mlps[i](rows) for i, rows in zip(used.tolist(), inputs, strict=True)])
            return (outputs[order.argsort()].view(*topk_ids.shape, -1) * topk_weights.to(x.dtype)[..., None]).sum(1)

        return mix

    def sampling(self, vocabulary: int) -> Sampling:
        """From a batch's `sampling_settings` to a function of its logits and `draws.keys`."""
        return Sampler

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a function that replays `step` on whatever its input tensors hold at that time."""
        return step

    def download(self, tensor: Tensor) -> Download:
        """Start reading a step's result. This is the one way in which a stage waits for its device."""
        return download(tensor)


def gate(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate).mul_(up)


def _attend(window: int | None, q: Tensor, cache: Tensor, layout: Layout) -> Tensor:
    if layout.uniform:
        return _attend_group(q, cache, layout.groups[0], window)
    out = q.new_empty(len(q), q.shape[1] * q.shape[2])
    for group in layout.groups:
        out[group.queries] = _attend_group(q[group.queries], cache, group, window)
    return out


def _attend_group(q: Tensor, cache: Tensor, group: AttentionGroup, window: int | None) -> Tensor:
    tokens, heads, dim = q.shape
    kv_heads = cache.shape[1] // 2
    context = cache.index_select(0, group.context).view(group.rows, -1, 2 * kv_heads, dim)
    k, v = context.transpose(1, 2).chunk(2, 1)
    mask = group.mask(window, q.dtype)
    if tokens == group.rows:  # the heads that share a key head act as its queries, so it is read once
        return F.scaled_dot_product_attention(q.view(tokens, kv_heads, -1, dim), k, v, mask).reshape(tokens, -1)
    q = q.view(group.rows, -1, heads, dim).transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2).reshape(tokens, -1)
