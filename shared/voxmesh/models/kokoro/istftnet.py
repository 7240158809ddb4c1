"""Kokoro's decoder (iSTFTNet). Its instance norms span a whole utterance, so it cannot decode in chunks."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.layers.batched_forward import BatchedForward, pads_batches, random_inputs
from voxmesh.layers.padding import UNPADDED, Padding
from voxmesh.models.kokoro.layers import AdaInResBlock, OnnxWeights, PaddedConv, StyleProjection
from voxmesh.models.kokoro.prosody import Prosody
from voxmesh.models.kokoro.silence import SampledSilence
from voxmesh.runtime.time_slicing import Sliceable

SAMPLE_RATE = 24_000
FRAME_SAMPLES = 600
FFT_SAMPLES = 20
HOP_SAMPLES = 5
MIN_VOICED_HZ = 10
SINE_AMPLITUDE = 0.1
LEAKY_RELU_SLOPE = 0.1
LAST_LEAKY_RELU_SLOPE = 0.01
DILATIONS = (1, 3, 5)
BLOCKS_PER_STAGE = 3
GRAPH_FRAMES = (64, 128, 192, 256, 384, 512, 768)
MAX_BATCH_FRAMES = 2048
MIN_PADDING = 2  # The widest convolution reads 25 rows to each side, at 20 rows a frame.
DECODER = "/decoder/decoder"
GENERATOR = f"{DECODER}/generator"


class HarmonicSource:
    """The source turns pitch into the spectrum of a harmonic excitation. Like the ONNX graph, it adds no noise."""

    def __init__(self, graph: OnnxWeights) -> None:
        device = graph.kernels.device
        [self._mix] = (weight.to(device) for weight in graph.weights(f"{GENERATOR}/m_source/l_linear/MatMul"))
        [self._bias] = (weight.to(device) for weight in graph.weights(f"{GENERATOR}/m_source/l_linear/Add"))
        self._harmonics = torch.arange(1, len(self._mix) + 1, device=device)[:, None]
        self._window = torch.hann_window(FFT_SAMPLES, device=device)

    def excitation(self, pitch: Tensor) -> Tensor:
        samples = FRAME_SAMPLES // 2
        cycles = (pitch.float() * self._harmonics / SAMPLE_RATE % 1).cumsum(1)
        phases = F.interpolate((cycles * 2 * math.pi * samples)[None], scale_factor=samples, mode="linear")[0]
        is_voiced = (pitch > MIN_VOICED_HZ).repeat_interleave(samples)
        return ((SINE_AMPLITUDE * self._mix.T @ phases.sin_())[0] * is_voiced + self._bias).tanh()

    def __call__(self, pitch: Tensor) -> Tensor:
        """Return one row for each hop, which holds the magnitudes and then the phases."""
        spectrum = torch.stft(
            self.excitation(pitch), FFT_SAMPLES, HOP_SAMPLES, window=self._window, return_complex=True
        ).T
        phases = spectrum.angle()
        return torch.cat([spectrum.abs(), torch.where(spectrum.imag == 0, -phases.abs(), phases)], 1)


class SnakeBlock:
    """Three residual pairs of convolutions, each after an adaptive instance norm and a Snake activation."""

    def __init__(self, graph: OnnxWeights, module: str) -> None:
        self._pairs = []
        for index, dilation in enumerate(DILATIONS):
            pair = []
            for number in (1, 2):
                alpha = graph.parameter(f"{module}/alpha{number}.{index}").flatten()
                weight, bias = graph.weights(f"{module}/convs{number}.{index}/Conv")
                conv = graph.kernels.snake_convolution(weight.mT, bias, dilation if number == 1 else 1, alpha)
                pair.append((StyleProjection(graph, f"{module}/adain{number}.{index}"), conv))
            self._pairs.append(pair)

    def __call__(self, x: Tensor, style: Tensor, padding: Padding, total: Tensor | None = None) -> Sliceable[Tensor]:
        """Return the block's output, added to `total`."""
        for pair in self._pairs:
            y = x
            for layer in pair:
                yield
                style_projection, conv = layer
                addends = [x] if layer is pair[-1] else []
                if total is not None and layer is self._pairs[-1][-1]:
                    addends.append(total)
                gain, shift = style_projection(style)
                y = conv(y, gain, shift, padding.weights(y), addends)
            x = y
        return x


class IstftNetStage:
    """A stage upsamples, adds the harmonic source, and takes the mean of three blocks."""

    def __init__(self, graph: OnnxWeights, index: int) -> None:
        kernels = graph.kernels
        weight, bias = graph.weights(f"{GENERATOR}/ups.{index}/ConvTranspose")
        self._rate = weight.shape[2] // 2
        # The transposed convolution runs as a plain one whose output row holds `rate` samples.
        weight = weight.unflatten(2, (2, self._rate)).flip(2).permute(3, 1, 2, 0).flatten(0, 1)
        self._upsample = kernels.signal_convolution(weight, bias.repeat(self._rate), 1, LEAKY_RELU_SLOPE)
        weight, bias = graph.weights(f"{GENERATOR}/noise_convs.{index}/Conv")
        self._source_stride = weight.shape[2] // 2  # This is 0 in the stage that runs at the source's rate.
        # The strided convolution runs as a plain one whose input row holds a whole stride.
        weight = weight.mT.reshape(len(weight), 2 if self._source_stride else 1, -1)
        self._from_source = kernels.signal_convolution(weight, bias, 1, slope=1)
        self._source_block = SnakeBlock(graph, f"{GENERATOR}/noise_res.{index}")
        numbers = range(index * BLOCKS_PER_STAGE, (index + 1) * BLOCKS_PER_STAGE)
        self._blocks = [SnakeBlock(graph, f"{GENERATOR}/resblocks.{number}") for number in numbers]

    def __call__(self, x: Tensor, source: Tensor, style: Tensor, padding: Padding) -> Sliceable[Tensor]:
        length = len(x) * self._rate
        x = self._upsample(padding.mask(x), -1, len(x) + 1).view(length + self._rate, -1)[self._rate // 2 :][:length]
        if stride := self._source_stride:
            rows = length // padding.batch_size + 1
            strides = F.pad(padding.split(source), (0, 0, stride // 2, stride))[:, : rows * stride]
            source = strides.reshape(padding.batch_size * rows, -1)
            source = padding.split(self._from_source(source, 0, len(source)))[:, :-1].flatten(0, 1)
        else:
            signals = padding.split(x)
            x = torch.cat([signals[:, 1:2], signals], 1).flatten(0, 1)  # A spectrum has one more hop than its signal.
            source = self._from_source(source, 0, len(x))
        x = yield from self._source_block(source, style, padding, x)
        total = None
        for block in self._blocks:
            total = yield from block(x, style, padding, total)
        assert total is not None
        return total.div_(len(self._blocks))


class IstftNet:
    def __init__(self, graph: OnnxWeights) -> None:
        self._curve_convs = [graph.device_weights(f"{DECODER}/{name}_conv/Conv") for name in ("F0", "N")]
        self._encode = AdaInResBlock(graph, f"{DECODER}/encode")
        self._text_projection = PaddedConv(graph, f"{DECODER}/asr_res/asr_res.0")
        self._blocks = [AdaInResBlock(graph, f"{DECODER}/decode.{index}") for index in range(4)]
        self.source = HarmonicSource(graph)
        self._stages = [IstftNetStage(graph, index) for index in range(2)]
        self._post = PaddedConv(graph, f"{GENERATOR}/conv_post", LAST_LEAKY_RELU_SLOPE)
        [basis] = graph.weights(f"{GENERATOR}/istft/stft/ConvTranspose")
        self._inverse_basis = basis[:, 0].to(graph.kernels.device) * (FFT_SAMPLES / HOP_SAMPLES)
        self._dtype = graph.kernels.dtype
        # Sampling is an approximation, which float32 does without.
        self._samples_silence = graph.kernels.weight_bytes < 4 and not pads_batches(graph.kernels)
        self._decode = BatchedForward(
            "Kokoro's decoder", graph.kernels, self._forward, self._example, GRAPH_FRAMES, MAX_BATCH_FRAMES, MIN_PADDING
        )

    def __call__(self, prosody: Prosody, style: Tensor, played: range) -> Sliceable[Tensor]:
        """Return the samples of the `played` frames. `style` is [1, 128], the first half of a voice's."""
        curves = torch.stack([prosody.pitch, prosody.energy], 1)
        source = self.source(prosody.pitch).to(self._dtype)
        if self._samples_silence and len(played) < len(prosody.frames):
            sample = SampledSilence(prosody.energy.float().numpy(), played)
            x = yield from self._encode_frames(UNPADDED, prosody.frames, curves, style)
            samples = yield from self._generate(sample, sample.select(x), sample.select(source), style)
            played = sample.played
        else:
            samples = yield from self._decode(prosody.frames, curves, source, style)
        return samples[played.start * FRAME_SAMPLES : played.stop * FRAME_SAMPLES]

    def _example(self, frames: int) -> list[Tensor]:
        hops = frames * FRAME_SAMPLES // HOP_SAMPLES + 1
        return random_inputs(self._dtype, (frames, 512), (2 * frames, 2), (hops, FFT_SAMPLES + 2), (1, 128))

    def _forward(
        self, padding: Padding, frames: Tensor, curves: Tensor, source: Tensor, style: Tensor
    ) -> Sliceable[Tensor]:
        x = yield from self._encode_frames(padding, frames, curves, style)
        return (yield from self._generate(padding, x, source, style))

    def _encode_frames(self, padding: Padding, frames: Tensor, curves: Tensor, style: Tensor) -> Sliceable[Tensor]:
        frame_curves = [
            F.conv1d(curve[None], weight, bias, stride=2, padding=1).T
            for curve, (weight, bias) in zip(curves.T, self._curve_convs, strict=True)
        ]
        x = self._encode(torch.cat([frames, *frame_curves], 1), style, padding)
        text = self._text_projection(frames)
        for block in self._blocks:
            yield
            x = block(torch.cat([x, text, *frame_curves], 1), style, padding)
        return x

    def _generate(self, padding: Padding, x: Tensor, source: Tensor, style: Tensor) -> Sliceable[Tensor]:
        for stage in self._stages:
            x = yield from stage(x, source, style, padding)
        return self._inverse_stft(self._post(padding.mask(x)).float(), padding)

    def _inverse_stft(self, x: Tensor, padding: Padding) -> Tensor:
        log_magnitudes, phases = x.T.contiguous().chunk(2)  # Contiguous rows let torch vectorize.
        magnitudes = log_magnitudes.exp()
        phases = phases.sin()
        spectrum = torch.cat([magnitudes * phases.cos(), magnitudes * phases.sin()]).T
        hops = padding.split(padding.mask(spectrum @ self._inverse_basis))
        batch_size, num_hops, _ = hops.shape
        overlap = FFT_SAMPLES // HOP_SAMPLES
        signals = hops.new_zeros(batch_size, num_hops + overlap - 1, HOP_SAMPLES)
        for offset, part in enumerate(hops.chunk(overlap, 2)):
            signals[:, offset : offset + num_hops].add_(part)
        return signals.flatten(1)[:, FFT_SAMPLES // 2 : -FFT_SAMPLES // 2].flatten()
