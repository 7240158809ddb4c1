"""The front half of a Piper voice (VITS): phoneme ids to latent frames. Tensors are [time, channels]."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.kernels.reference import Linear
from voxmesh.layers.durations import at_speed
from voxmesh.models.piper.voice import Voice
from voxmesh.runtime.resumable import Parts

SPLINE_BOUND = 5.0
SPLINE_FLOOR = 1e-3  # the least width, height and slope of a bin


class Builder:
    """Builds a voice's layers. Matrix products use the kernels' precision, and all else float32."""

    def __init__(self, voice: Voice, kernels: Kernels) -> None:
        self.voice = voice
        self.kernels = kernels

    def tensor(self, name: str) -> Tensor:
        return self.voice.tensor(name).to(self.kernels.device)

    def by_speaker(self, name: str) -> Tensor | None:
        table = self.voice.by_speaker(name)
        return None if table is None else table.to(self.kernels.device)

    def norm(self, name: str) -> Linear:
        gamma = self.tensor(f"{name}.gamma")
        beta = self.tensor(f"{name}.beta")
        return lambda x: F.layer_norm(x, gamma.shape, gamma, beta)

    def conv(self, name: str) -> Linear:
        conv = self.voice.convolution(name)
        dtype = self.kernels.dtype
        if (taps := conv.weight.shape[2]) == 1:
            linear = self.kernels.linear(conv.weight[:, :, 0], conv.bias)
            return lambda x: linear(x.to(dtype)).float()
        convolve = self.kernels.signal_convolution(conv.weight.mT, conv.bias, conv.dilation, slope=1)
        reach = taps // 2 * conv.dilation
        return lambda x: convolve(x.to(dtype), -reach, len(x)).float()

    def depthwise(self, name: str) -> Linear:
        conv = self.voice.convolution(name)
        device = self.kernels.device
        weight = conv.weight.permute(2, 1, 0).to(device)
        bias = self.tensor(f"{name}.bias")
        return lambda x: (torch.stack(_shifted(x, len(weight), conv.dilation)) * weight).sum(0) + bias


def _shifted(x: Tensor, taps: int, dilation: int) -> list[Tensor]:
    reach = taps // 2 * dilation
    padded = F.pad(x, (0, 0, reach, reach))
    return [padded[tap * dilation : tap * dilation + len(x)] for tap in range(taps)]


class TextLayer:
    """Self-attention with relative positions inside a small window, then a convolutional feed-forward."""

    def __init__(self, build: Builder, index: int) -> None:
        attention = f"enc_p.encoder.attn_layers.{index}"
        prefix = "enc_p.encoder"
        self._q, self._k, self._v, self._out = (build.conv(f"{attention}.conv_{name}") for name in "qkvo")
        self._near_k, self._near_v = (build.tensor(f"{attention}.emb_rel_{name}")[0] for name in "kv")
        self._up, self._down = (build.conv(f"{prefix}.ffn_layers.{index}.conv_{n}") for n in (1, 2))
        self._norms = [build.norm(f"{prefix}.norm_layers_{n}.{index}") for n in (1, 2)]

    def __call__(self, x: Tensor) -> Tensor:
        span, dim = self._near_k.shape
        q, k, v = (project(x).unflatten(1, (-1, dim)).transpose(0, 1) for project in (self._q, self._k, self._v))
        q = q * dim**-0.5
        near = torch.arange(len(x), device=x.device)[:, None] + torch.arange(span, device=x.device) - span // 2
        inside = (near >= 0) & (near < len(x))
        near = near.clamp(0, len(x) - 1).expand(len(q), -1, -1)
        shares = (q @ k.mT).scatter_add_(2, near, q @ self._near_k.T * inside).softmax(2)
        mixed = shares @ v + (shares.gather(2, near) * inside) @ self._near_v
        x = self._norms[0](x + self._out(mixed.transpose(0, 1).flatten(1)))
        return self._norms[1](x + self._down(self._up(x).relu_()))


class DurationNet:
    """A projection, dilated separable convolutions, and another projection."""

    def __init__(self, build: Builder, name: str) -> None:
        self._pre = build.conv(f"{name}.pre")
        self._proj = build.conv(f"{name}.proj")
        self._layers = [
            (
                build.depthwise(f"{name}.convs.convs_sep.{index}"),
                build.norm(f"{name}.convs.norms_1.{index}"),
                build.conv(f"{name}.convs.convs_1x1.{index}"),
                build.norm(f"{name}.convs.norms_2.{index}"),
            )
            for index in range(len(build.voice.numbered(f"{name}.convs.convs_sep")))
        ]

    def __call__(self, x: Tensor, condition: Tensor | float = 0.0) -> Tensor:
        x = self._pre(x) + condition
        for depthwise, first_norm, pointwise, second_norm in self._layers:
            x = x + F.gelu(second_norm(pointwise(F.gelu(first_norm(depthwise(x))))))
        return self._proj(x)


def invert_spline(y: Tensor, shape: Tensor, channels: int) -> Tensor:
    """Invert, at y [time, 1], the monotonic rational-quadratic splines that `shape` describes."""
    bins = (shape.shape[1] + 1) // 3

    def knots(scores: Tensor) -> Tensor:
        sizes = SPLINE_FLOOR + (1 - SPLINE_FLOOR * bins) * (scores * channels**-0.5).softmax(1)
        inner = F.pad(sizes.cumsum(1)[:, :-1], (1, 0))
        return (2 * F.pad(inner, (0, 1), value=1.0) - 1) * SPLINE_BOUND

    xs = knots(shape[:, :bins])
    ys = knots(shape[:, bins : 2 * bins])
    slopes = F.pad(SPLINE_FLOOR + F.softplus(shape[:, 2 * bins :]), (1, 1), value=1.0)
    at = (y >= ys[:, 1:-1]).sum(1, keepdim=True)
    (x0, x1), (y0, y1), (d0, d1) = ((t.gather(1, at), t.gather(1, at + 1)) for t in (xs, ys, slopes))
    chord = (y1 - y0) / (x1 - x0)
    bend = (y - y0) * (d0 + d1 - 2 * chord)
    a = bend + (y1 - y0) * (chord - d0)
    b = (y1 - y0) * d0 - bend
    c = -chord * (y - y0)
    fraction = 2 * c / (-b - (b * b - 4 * a * c).clamp(min=0).sqrt())
    return torch.where(y.abs() <= SPLINE_BOUND, x0 + fraction * (x1 - x0), y)


class Coupling:
    """One step of the flow, in reverse: a WaveNet over half of the channels shifts the other half."""

    def __init__(self, build: Builder, name: str) -> None:
        self._pre = build.conv(f"{name}.pre")
        self._post = build.conv(f"{name}.post")
        self._activate = build.kernels.gated_tanh
        self._gates = [build.conv(layer) for layer in build.voice.numbered(f"{name}.enc.in_layers")]
        self._mixes = [build.conv(layer) for layer in build.voice.numbered(f"{name}.enc.res_skip_layers")]
        self._speakers = build.by_speaker(f"{name}.enc.cond_layer")

    def __call__(self, z: Tensor, speaker: int) -> Parts[Tensor]:
        kept, moved = z.flip(1).chunk(2, 1)
        x = self._pre(kept)
        skip = torch.zeros_like(x)
        width = x.shape[1]
        for index, (gate, mix) in enumerate(zip(self._gates, self._mixes, strict=True)):
            opening = gate(x)
            if self._speakers is not None:
                opening += self._speakers[speaker].chunk(len(self._gates))[index]
            mixed = mix(self._activate(opening))
            x += mixed[:, :width]  # the last layer has only a skip half, and its x is not used
            skip += mixed[:, -width:]
            yield
        return torch.cat([kept, moved - self._post(skip)], 1)


class Vits:
    def __init__(self, voice: Voice, kernels: Kernels) -> None:
        build = Builder(voice, kernels)
        self.config = voice.config
        self._embeddings = build.tensor("enc_p.emb.weight")
        self._text = [TextLayer(build, i) for i in range(len(voice.numbered("enc_p.encoder.attn_layers")))]
        self._prior = build.conv("enc_p.proj")
        self._duration_condition = DurationNet(build, "dp")
        self._speakers = build.by_speaker("dp.cond")
        self._duration_flows = [DurationNet(build, name) for name in reversed(voice.numbered("dp.flows"))]
        self._shift = build.tensor("dp.flows.0.m")[0]
        self._log_scale = build.tensor("dp.flows.0.negated_logs")[0]
        self._flows = [Coupling(build, name) for name in reversed(voice.numbered("flow.flows"))]

    def __call__(
        self,
        ids: list[int],
        duration_noise: Callable[..., Tensor],
        noise: Callable[..., Tensor],
        speed: float = 1.0,
        speaker: int = 0,
    ) -> Parts[tuple[Tensor, Tensor]]:
        """The latents, and how many frames each id has.

        Each noise function returns standard normal draws of the shape that it is given.
        """
        device = self._embeddings.device
        width = self._embeddings.shape[1]
        scales = self.config["inference"]
        x = self._embeddings[torch.tensor(ids, device=device)] * width**0.5
        for layer in self._text:
            x = layer(x)
            yield
        condition = self._duration_condition(x, 0.0 if self._speakers is None else self._speakers[speaker])
        first, second = (duration_noise(len(ids), 2).to(device) * scales["noise_w"]).chunk(2, 1)
        for flow in self._duration_flows:  # each swaps the two channels, then transforms the second
            first, second = second, invert_spline(first, flow(second, condition), width)
            yield
        frames = (((second[:, 0] - self._shift) * self._log_scale.exp()).exp() * scales["length_scale"]).ceil()
        durations = at_speed(frames, speed)
        mean, log_spread = self._prior(x).repeat_interleave(durations, 0).chunk(2, 1)
        z = mean + noise(*mean.shape).to(device) * log_spread.exp() * scales["noise_scale"]
        for coupling in self._flows:
            z = yield from coupling(z, speaker)
        return z, durations
