"""The half of a Piper voice (VITS) that turns phoneme ids into latent frames. Tensors are [time, channels]."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.kernels.reference import Linear
from voxmesh.layers.batched_forward import BatchedForward, random_inputs
from voxmesh.layers.durations import at_speed
from voxmesh.layers.padding import Padding
from voxmesh.models.piper.checkpoint import PiperCheckpoint
from voxmesh.runtime.time_slicing import Sliceable

GRAPH_IDS = (96, 192, 384, 768)
GRAPH_FRAMES = (192, 384, 768, 1536)
MAX_BATCH_POSITIONS = 6144
SPLINE_BOUND = 5.0
SPLINE_FLOOR = 1e-3  # No bin has a smaller width, height or slope.


class LayerBuilder:
    """A builder makes layers from a checkpoint. Matrix products use the kernels' precision, and all else float32."""

    def __init__(self, checkpoint: PiperCheckpoint, kernels: Kernels) -> None:
        self.checkpoint = checkpoint
        self.kernels = kernels
        self.max_radius = 0  # No convolution that has been built reads further than this to either side.

    def tensor(self, name: str) -> Tensor:
        return self.checkpoint.tensor(name).to(self.kernels.device)

    def speaker_biases(self, name: str) -> Tensor | None:
        table = self.checkpoint.speaker_biases(name)
        return None if table is None else table.to(self.kernels.device)

    def norm(self, name: str) -> Linear:
        gamma = self.tensor(f"{name}.gamma")
        beta = self.tensor(f"{name}.beta")
        return lambda x: F.layer_norm(x, gamma.shape, gamma, beta)

    def conv(self, name: str) -> Linear:
        conv = self.checkpoint.convolution(name)
        dtype = self.kernels.dtype
        if (taps := conv.weight.shape[2]) == 1:
            linear = self.kernels.linear(conv.weight[:, :, 0], conv.bias)
            return lambda x: linear(x.to(dtype)).float()
        convolve = self.kernels.signal_convolution(conv.weight.mT, conv.bias, conv.dilation, slope=1)
        radius = taps // 2 * conv.dilation
        self.max_radius = max(self.max_radius, radius)
        return lambda x: convolve(x.to(dtype), -radius, len(x)).float()

    def depthwise(self, name: str) -> Linear:
        conv = self.checkpoint.convolution(name)
        device = self.kernels.device
        weight = conv.weight.permute(2, 1, 0).to(device)
        bias = self.tensor(f"{name}.bias")
        self.max_radius = max(self.max_radius, len(weight) // 2 * conv.dilation)
        return lambda x: (torch.stack(_shifted(x, len(weight), conv.dilation)) * weight).sum(0) + bias


def _shifted(x: Tensor, taps: int, dilation: int) -> list[Tensor]:
    radius = taps // 2 * dilation
    padded = F.pad(x, (0, 0, radius, radius))
    return [padded[tap * dilation : tap * dilation + len(x)] for tap in range(taps)]


class TextEncoderLayer:
    """Self-attention with relative positions inside a small window, then a convolutional feed-forward."""

    def __init__(self, build: LayerBuilder, index: int) -> None:
        prefix = "enc_p.encoder"
        attention = f"{prefix}.attn_layers.{index}"
        self._q, self._k, self._v, self._out = (build.conv(f"{attention}.conv_{name}") for name in "qkvo")
        self._relative_k, self._relative_v = (build.tensor(f"{attention}.emb_rel_{name}")[0] for name in "kv")
        self._up, self._down = (build.conv(f"{prefix}.ffn_layers.{index}.conv_{n}") for n in (1, 2))
        self._norms = [build.norm(f"{prefix}.norm_layers_{n}.{index}") for n in (1, 2)]

    def __call__(self, x: Tensor, padding: Padding) -> Tensor:
        window, dim = self._relative_k.shape
        projected = (padding.split(project(x)) for project in (self._q, self._k, self._v))
        q, k, v = (signals.unflatten(2, (-1, dim)).transpose(1, 2) for signals in projected)
        q = q * dim**-0.5
        length = q.shape[2]
        offsets = torch.arange(window, device=x.device) - window // 2
        neighbours = torch.arange(length, device=x.device)[:, None] + offsets
        inside = (neighbours >= 0) & (neighbours < length)
        neighbours = neighbours.clamp(0, length - 1).expand(*q.shape[:2], -1, -1)
        scores = (q @ k.mT).scatter_add_(3, neighbours, q @ self._relative_k.T * inside)
        if (key_mask := padding.key_mask(x)) is not None:
            scores.masked_fill_(~key_mask, -torch.inf)
        probs = scores.softmax(3)
        mixed = probs @ v + (probs.gather(3, neighbours) * inside) @ self._relative_v
        x = self._norms[0](x + self._out(mixed.transpose(1, 2).reshape(x.shape)))
        return self._norms[1](x + self._down(padding.mask(self._up(padding.mask(x)).relu_())))


class DurationNet:
    """A projection, dilated separable convolutions, and another projection."""

    def __init__(self, build: LayerBuilder, name: str) -> None:
        self._pre = build.conv(f"{name}.pre")
        self._proj = build.conv(f"{name}.proj")
        self._layers = [
            (
                build.depthwise(f"{name}.convs.convs_sep.{index}"),
                build.norm(f"{name}.convs.norms_1.{index}"),
                build.conv(f"{name}.convs.convs_1x1.{index}"),
                build.norm(f"{name}.convs.norms_2.{index}"),
            )
            for index in range(len(build.checkpoint.module_list(f"{name}.convs.convs_sep")))
        ]

    def __call__(self, x: Tensor, padding: Padding, condition: Tensor | float) -> Tensor:
        x = self._pre(x) + condition
        for depthwise, first_norm, pointwise, second_norm in self._layers:
            x = x + F.gelu(second_norm(pointwise(F.gelu(first_norm(depthwise(padding.mask(x)))))))
        return self._proj(x)


def invert_spline(y: Tensor, params: Tensor, channels: int) -> Tensor:
    """Invert, at y [time, 1], the monotonic rational-quadratic splines that `params` describes."""
    bins = (params.shape[1] + 1) // 3

    def knots(scores: Tensor) -> Tensor:
        sizes = SPLINE_FLOOR + (1 - SPLINE_FLOOR * bins) * (scores * channels**-0.5).softmax(1)
        inner = F.pad(sizes.cumsum(1)[:, :-1], (1, 0))
        return (2 * F.pad(inner, (0, 1), value=1.0) - 1) * SPLINE_BOUND

    xs = knots(params[:, :bins])
    ys = knots(params[:, bins : 2 * bins])
    slopes = F.pad(SPLINE_FLOOR + F.softplus(params[:, 2 * bins :]), (1, 1), value=1.0)
    bin_index = (y >= ys[:, 1:-1]).sum(1, keepdim=True)
    (x0, x1), (y0, y1), (d0, d1) = ((t.gather(1, bin_index), t.gather(1, bin_index + 1)) for t in (xs, ys, slopes))
    chord = (y1 - y0) / (x1 - x0)
    bend = (y - y0) * (d0 + d1 - 2 * chord)
    a = bend + (y1 - y0) * (chord - d0)
    b = (y1 - y0) * d0 - bend
    c = -chord * (y - y0)
    fraction = 2 * c / (-b - (b * b - 4 * a * c).clamp(min=0).sqrt())
    return torch.where(y.abs() <= SPLINE_BOUND, x0 + fraction * (x1 - x0), y)


class CouplingLayer:
    """A coupling layer runs one flow step in reverse: a WaveNet over half of the channels shifts the rest."""

    def __init__(self, build: LayerBuilder, name: str) -> None:
        self._pre = build.conv(f"{name}.pre")
        self._post = build.conv(f"{name}.post")
        self._gated_tanh = build.kernels.gated_tanh
        self._in_layers = [build.conv(layer) for layer in build.checkpoint.module_list(f"{name}.enc.in_layers")]
        self._res_skip_layers = [
            build.conv(layer) for layer in build.checkpoint.module_list(f"{name}.enc.res_skip_layers")
        ]
        self._speaker_biases = build.speaker_biases(f"{name}.enc.cond_layer")

    def __call__(self, z: Tensor, padding: Padding, speakers: Tensor) -> Sliceable[Tensor]:
        unchanged, shifted = z.flip(1).chunk(2, 1)
        x = self._pre(unchanged)
        skip = torch.zeros_like(x)
        width = x.shape[1]
        for index, (in_layer, res_skip_layer) in enumerate(zip(self._in_layers, self._res_skip_layers, strict=True)):
            gate_input = in_layer(padding.mask(x))
            if self._speaker_biases is not None:
                gate_input += padding.repeat(self._speaker_biases[speakers].chunk(len(self._in_layers), 1)[index], x)
            res_skip = res_skip_layer(self._gated_tanh(gate_input))
            x += res_skip[:, :width]  # The last layer has only a skip half, and its x is not used.
            skip += res_skip[:, -width:]
            yield
        return torch.cat([unchanged, shifted - self._post(skip)], 1)


class Vits:
    def __init__(self, checkpoint: PiperCheckpoint, kernels: Kernels) -> None:
        build = LayerBuilder(checkpoint, kernels)
        self.config = checkpoint.config
        self._embeddings = build.tensor("enc_p.emb.weight")
        self._text_layers = [
            TextEncoderLayer(build, i) for i in range(len(checkpoint.module_list("enc_p.encoder.attn_layers")))
        ]
        self._prior = build.conv("enc_p.proj")
        self._duration_condition = DurationNet(build, "dp")
        self._speaker_biases = build.speaker_biases("dp.cond")
        self._duration_flows = [DurationNet(build, name) for name in reversed(checkpoint.module_list("dp.flows"))]
        self._shift = build.tensor("dp.flows.0.m")[0]
        self._log_scale = build.tensor("dp.flows.0.negated_logs")[0]
        self._flows = [CouplingLayer(build, name) for name in reversed(checkpoint.module_list("flow.flows"))]
        speaker = torch.zeros(1, dtype=torch.int64)
        channels = checkpoint.convolution("enc_p.proj").weight.shape[0] // 2
        self._encode = BatchedForward(
            "Piper's text encoder",
            kernels,
            self._encode_ids,
            lambda size: [
                torch.arange(size) % len(self._embeddings),
                *random_inputs(torch.float32, (size, 2)),
                speaker,
            ],
            GRAPH_IDS,
            MAX_BATCH_POSITIONS,
            build.max_radius,
        )
        self._flow = BatchedForward(
            "Piper's flow",
            kernels,
            self._run_flows,
            lambda size: [*random_inputs(torch.float32, (size, channels)), speaker],
            GRAPH_FRAMES,
            MAX_BATCH_POSITIONS,
            build.max_radius,
        )

    def __call__(
        self,
        ids: list[int],
        duration_noise: Callable[..., Tensor],
        noise: Callable[..., Tensor],
        speed: float = 1.0,
        speaker: int = 0,
    ) -> Sliceable[tuple[Tensor, Tensor]]:
        """Return the latents, and how many frames each id has.

        Each noise function returns standard normal draws of the shape that it is given.
        """
        device = self._embeddings.device
        scales = self.config["inference"]
        speakers = torch.full((1,), speaker, device=device)
        scaled_noise = duration_noise(len(ids), 2).to(device) * scales["noise_w"]
        encoded = yield from self._encode(torch.tensor(ids, device=device), scaled_noise, speakers)
        durations = at_speed((encoded[:, 0].exp() * scales["length_scale"]).ceil(), speed)
        mean, log_std = encoded[:, 1:].repeat_interleave(durations, 0).chunk(2, 1)
        z = mean + noise(*mean.shape).to(device) * log_std.exp() * scales["noise_scale"]
        return (yield from self._flow(z, speakers)), durations

    def _encode_ids(self, padding: Padding, ids: Tensor, noise: Tensor, speakers: Tensor) -> Sliceable[Tensor]:
        """Return for each id the log of its frames, and then the mean and the log deviation of their prior."""
        width = self._embeddings.shape[1]
        x = self._embeddings[ids] * width**0.5
        for layer in self._text_layers:
            x = layer(x, padding)
            yield
        bias = 0.0 if self._speaker_biases is None else padding.repeat(self._speaker_biases[speakers], x)
        condition = self._duration_condition(x, padding, bias)
        first, second = noise.chunk(2, 1)
        for flow in self._duration_flows:  # Each flow swaps the two channels, then transforms the second.
            first, second = second, invert_spline(first, flow(second, padding, condition), width)
            yield
        return torch.cat([(second - self._shift) * self._log_scale.exp(), self._prior(x)], 1)

    def _run_flows(self, padding: Padding, z: Tensor, speakers: Tensor) -> Sliceable[Tensor]:
        for coupling in self._flows:
            z = yield from coupling(z, padding, speakers)
        return z
