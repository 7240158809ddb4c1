"""The half of Kokoro that turns phonemes into frames of 25 ms, with their pitch and energy."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.layers.batched_forward import BatchedForward, random_inputs
from voxmesh.layers.durations import at_speed
from voxmesh.layers.padding import Padding
from voxmesh.models.kokoro.layers import LEAKY_RELU_SLOPE, AdaInResBlock, OnnxWeights, PaddedConv, StyleProjection
from voxmesh.runtime.time_slicing import Sliceable

ALBERT_DEPTH = 12
ALBERT_HEADS = 12
ALBERT_EPS = 1e-12
EPS = 1e-5
GRAPH_PHONEMES = (48, 96, 192, 304)
GRAPH_FRAMES = (96, 192, 384, 768)
MAX_BATCH_POSITIONS = 4096
MIN_PADDING = 2  # The widest convolution has five taps.
ONNX_GATES = [0, 2, 3, 1]  # Indexing ONNX's LSTM gates with this puts them in torch's order.


class Prosody(NamedTuple):
    frames: Tensor  # [frames, 512]
    pitch: Tensor  # [2 * frames], in Hz
    energy: Tensor  # [2 * frames]


class Albert:
    """One transformer layer, run twelve times."""

    def __init__(self, graph: OnnxWeights) -> None:
        embeddings = "/encoder/bert/embeddings"
        layer = "/encoder/bert/encoder/albert_layer_groups.0/albert_layers.0"
        self._words, positions, token_types = (
            graph.device_weights(f"{embeddings}/{name}_embeddings/Gather")[0]
            for name in ("word", "position", "token_type")
        )
        self._positions = positions + token_types[0]
        self._embedding_norm = graph.layer_norm(f"{embeddings}/LayerNorm", ALBERT_EPS)
        self._embedding_projection = graph.linear("/encoder/bert/encoder/embedding_hidden_mapping_in")
        self._qkv = graph.linear(*(f"{layer}/attention/{name}" for name in ("query", "key", "value")))
        self._out = graph.linear(f"{layer}/attention/dense")
        self._attention_norm = graph.layer_norm(f"{layer}/attention/LayerNorm", ALBERT_EPS)
        self._up = graph.linear(f"{layer}/ffn")
        self._down = graph.linear(f"{layer}/ffn_output")
        self._final_norm = graph.layer_norm(f"{layer}/full_layer_layer_norm", ALBERT_EPS)
        self._output_projection = graph.linear("/encoder/bert_encoder")

    def __call__(self, ids: Tensor, padding: Padding) -> Sliceable[Tensor]:
        words = padding.split(self._words[ids])
        x = self._embedding_projection(self._embedding_norm(words + self._positions[: words.shape[1]]).flatten(0, 1))
        for _ in range(ALBERT_DEPTH):
            q, k, v = self._qkv(x).view(*words.shape[:2], 3, ALBERT_HEADS, -1).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(q, k, v, padding.key_mask(x)).transpose(1, 2).reshape(x.shape)
            x = self._attention_norm(self._out(mixed).add_(x))
            x = self._final_norm(self._down(F.gelu(self._up(x), approximate="tanh")).add_(x))
            yield
        return self._output_projection(x)


class BiLstm:
    def __init__(self, graph: OnnxWeights, module: str) -> None:
        from_input, from_hidden, biases = graph.weights(f"{module}/LSTM")[:3]
        tensors = (from_input, from_hidden, biases.unflatten(1, (2, -1)).sum(1))
        reordered = (tensor.unflatten(1, (4, -1))[:, ONNX_GATES].flatten(1, 2) for tensor in tensors)
        self._forward, self._backward = map(graph.kernels.lstm, *reordered)

    def __call__(self, x: Tensor, padding: Padding) -> Tensor:
        signals = padding.split(x)
        backward = padding.reverse(self._backward(padding.reverse(signals)))
        return torch.cat([self._forward(signals), backward], 2).flatten(0, 1)


class CurvePredictor:
    """A predictor outputs either the pitch or the energy, at two values for each frame."""

    def __init__(self, graph: OnnxWeights, name: str) -> None:
        self._blocks = [AdaInResBlock(graph, f"/encoder/{name}.{index}") for index in range(3)]
        self._projection = PaddedConv(graph, f"/encoder/{name}_proj")

    def __call__(self, x: Tensor, style: Tensor, padding: Padding) -> Sliceable[Tensor]:
        for block in self._blocks:
            yield
            x = block(x, style, padding)
        return self._projection(x)


class ProsodyNetwork:
    def __init__(self, graph: OnnxWeights) -> None:
        self._albert = Albert(graph)
        lstms = "/encoder/predictor/text_encoder/lstms"
        self._duration_encoder = [
            (BiLstm(graph, f"{lstms}.{i}"), StyleProjection(graph, f"{lstms}.{i + 1}")) for i in (0, 2, 4)
        ]
        self._duration_lstm = BiLstm(graph, "/encoder/predictor/lstm")
        self._duration_bins = graph.linear("/encoder/predictor/duration_proj/linear_layer")
        self._frame_lstm = BiLstm(graph, "/encoder/shared")
        self._pitch = CurvePredictor(graph, "F0")
        self._energy = CurvePredictor(graph, "N")
        text = "/encoder/text_encoder"
        [self._embeddings] = graph.device_weights(f"{text}/embedding/Gather")
        self._text_layers = [
            (PaddedConv(graph, f"{text}/cnn.{i}/cnn.{i}.0"), graph.layer_norm(f"{text}/cnn.{i}/cnn.{i}.1", EPS))
            for i in range(3)
        ]
        self._text_lstm = BiLstm(graph, f"{text}/lstm")
        self._dtype = graph.kernels.dtype
        self._encode = BatchedForward(
            "Kokoro's text encoders",
            graph.kernels,
            self._encode_phonemes,
            lambda size: [torch.arange(size) % len(self._embeddings), *random_inputs(self._dtype, (1, 128))],
            GRAPH_PHONEMES,
            MAX_BATCH_POSITIONS,
            MIN_PADDING,
        )
        self._predict = BatchedForward(
            "Kokoro's pitch and energy",
            graph.kernels,
            self._predict_curves,
            lambda size: random_inputs(self._dtype, (size, 640), (1, 128)),
            GRAPH_FRAMES,
            MAX_BATCH_POSITIONS,
            MIN_PADDING,
        )

    def __call__(self, phoneme_ids: list[int], style: Tensor, speed: float = 1) -> Sliceable[tuple[Prosody, Tensor]]:
        """Return the prosody, and the frames of each id and of the padding token at each end.

        `style` is [1, 128], the second half of a voice's.
        """
        encoded = yield from self._encode(torch.tensor([0, *phoneme_ids, 0], device=style.device), style)
        durations = at_speed(encoded[:, 0], speed)
        text, x = encoded[:, 1:].repeat_interleave(durations, 0).tensor_split([self._embeddings.shape[1]], 1)
        pitch, energy = (yield from self._predict(x, style)).T
        return Prosody(text, pitch, energy), durations

    def _encode_phonemes(self, padding: Padding, ids: Tensor, style: Tensor) -> Sliceable[Tensor]:
        """Return each phoneme's frames, then its features for the decoder, then those for pitch and energy."""
        styles = padding.repeat(style, ids)
        x = torch.cat([(yield from self._albert(ids, padding)), styles], 1)
        for lstm, style_projection in self._duration_encoder:
            x = lstm(x, padding)
            gain, shift = (padding.repeat(vectors, x) for vectors in style_projection(style))
            x = torch.cat([torch.addcmul(shift, F.layer_norm(x, x.shape[1:], eps=EPS), gain), styles], 1)
            yield
        bins = self._duration_bins(self._duration_lstm(x, padding))
        durations = bins.sigmoid().sum(1, keepdim=True).round().clamp(min=1)
        yield
        text = self._embeddings[ids]
        for conv, norm in self._text_layers:
            text = F.leaky_relu(norm(conv(padding.mask(text))), LEAKY_RELU_SLOPE)
        return torch.cat([durations, self._text_lstm(text, padding), x], 1)

    def _predict_curves(self, padding: Padding, x: Tensor, style: Tensor) -> Sliceable[Tensor]:
        x = self._frame_lstm(x, padding)
        pitch = yield from self._pitch(x, style, padding)
        energy = yield from self._energy(x, style, padding)
        return torch.cat([pitch, energy], 1)
