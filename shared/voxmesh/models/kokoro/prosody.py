"""The half of Kokoro that turns phonemes into frames of 25 ms, with their pitch and energy."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.layers.durations import at_speed
from voxmesh.models.kokoro.layers import LEAKY_RELU_SLOPE, AdaInResBlock, OnnxWeights, PaddedConv, StyleProjection
from voxmesh.runtime.time_slicing import Sliceable

ALBERT_DEPTH = 12
ALBERT_HEADS = 12
ALBERT_EPS = 1e-12
EPS = 1e-5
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

    def __call__(self, ids: Tensor) -> Sliceable[Tensor]:
        x = self._embedding_projection(self._embedding_norm(self._words[ids] + self._positions[: len(ids)]))
        for _ in range(ALBERT_DEPTH):
            q, k, v = self._qkv(x).view(1, len(x), 3, ALBERT_HEADS, -1).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)
            x = self._attention_norm(self._out(mixed).add_(x))
            x = self._final_norm(self._down(F.gelu(self._up(x), approximate="tanh")).add_(x))
            yield
        return self._output_projection(x)


class BiLstm:
    def __init__(self, graph: OnnxWeights, module: str) -> None:
        from_input, from_hidden, biases = graph.weights(f"{module}/LSTM")[:3]
        self._lstm = torch.nn.LSTM(from_input.shape[2], from_hidden.shape[2], bidirectional=True).requires_grad_(False)
        for direction, suffix in enumerate(("", "_reverse")):
            tensors = (from_input[direction], from_hidden[direction], *biases[direction].chunk(2))
            for name, tensor in zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), tensors, strict=True):
                getattr(self._lstm, f"{name}_l0{suffix}").copy_(tensor.unflatten(0, (4, -1))[ONNX_GATES].flatten(0, 1))
        self._lstm.to(graph.kernels.device, graph.kernels.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return self._lstm(x)[0]


class CurvePredictor:
    """A predictor outputs either the pitch or the energy, at two values for each frame."""

    def __init__(self, graph: OnnxWeights, name: str) -> None:
        self._blocks = [AdaInResBlock(graph, f"/encoder/{name}.{index}") for index in range(3)]
        self._projection = PaddedConv(graph, f"/encoder/{name}_proj")

    def __call__(self, x: Tensor, style: Tensor) -> Sliceable[Tensor]:
        for block in self._blocks:
            yield
            x = block(x, style)
        return self._projection(x)[:, 0]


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

    def __call__(self, phoneme_ids: list[int], style: Tensor, speed: float = 1) -> Sliceable[tuple[Prosody, Tensor]]:
        """Return the prosody, and the frames of each id and of the padding token at each end.

        `style` is [1, 128], the second half of a voice's.
        """
        ids = torch.tensor([0, *phoneme_ids, 0], device=style.device)
        styles = style.expand(len(ids), -1)
        x = torch.cat([(yield from self._albert(ids)), styles], 1)
        for lstm, style_projection in self._duration_encoder:
            x = lstm(x)
            gain, shift = style_projection(style)
            x = torch.cat([F.layer_norm(x, x.shape[1:], gain, shift, EPS), styles], 1)
            yield
        durations = self._duration_bins(self._duration_lstm(x)).sigmoid().sum(1).round().clamp(min=1)
        durations = at_speed(durations, speed)
        yield
        x = self._frame_lstm(x.repeat_interleave(durations, 0))
        pitch = yield from self._pitch(x, style)
        energy = yield from self._energy(x, style)
        yield
        return Prosody(self._encode_text(ids).repeat_interleave(durations, 0), pitch, energy), durations

    def _encode_text(self, ids: Tensor) -> Tensor:
        x = self._embeddings[ids]
        for conv, norm in self._text_layers:
            x = F.leaky_relu(norm(conv(x)), LEAKY_RELU_SLOPE)
        return self._text_lstm(x)
