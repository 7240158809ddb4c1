"""The layers that Kokoro's two halves share, built from the nodes of its ONNX graph. Signals are [time, channels]."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels
from voxmesh.kernels.reference import LayerNorm, Linear
from voxmesh.layers.padding import Padding
from voxmesh.weights.onnx_file import read_graph, read_tensor

LEAKY_RELU_SLOPE = 0.2


class OnnxWeights:
    """A weight is looked up by the node that reads it, since folding weight norm lost many weights' own names."""

    def __init__(self, path: Path, kernels: Kernels) -> None:
        graph = read_graph(path)
        self._path = path
        self.kernels = kernels
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._nodes = {node.name: node for node in graph.node}

    def __contains__(self, node: str) -> bool:
        return node in self._nodes

    def weights(self, node: str) -> list[Tensor]:
        """Return the node's constant inputs."""
        if node not in self._nodes:
            raise StartupError(f"{self._path} is not Kokoro-82M v1.0 in float32: it has no node {node}")
        tensors = (self._tensors[name] for name in self._nodes[node].input if name in self._tensors)
        return [read_tensor(tensor, self._path) for tensor in tensors]

    def device_weights(self, node: str) -> list[Tensor]:
        return [self.kernels.place(weight) for weight in self.weights(node)]

    def parameter(self, path: str) -> Tensor:
        """Return a weight that kept its own name. `path` has slashes, as a node's name does."""
        tensor = self._tensors[path.strip("/").replace("/", ".")]
        return self.kernels.place(read_tensor(tensor, self._path))

    def linear(self, *modules: str) -> Linear:
        """Fuse linear layers that share an input into one matrix product."""
        weight = torch.cat([self.weights(f"{module}/MatMul")[0].T for module in modules])
        return self.kernels.linear(weight, torch.cat([self.weights(f"{module}/Add")[0] for module in modules]))

    def layer_norm(self, module: str, eps: float) -> LayerNorm:
        weight, bias = self.device_weights(f"{module}/LayerNormalization")
        return LayerNorm(weight, bias, eps)


class PaddedConv:
    """A leaky ReLU of `slope`, and then a convolution that is padded to keep the length."""

    def __init__(self, graph: OnnxWeights, module: str, slope: float = 1, dilation: int = 1) -> None:
        weight, *bias = graph.weights(f"{module}/Conv")
        self._radius = weight.shape[2] // 2 * dilation
        self._convolve = graph.kernels.signal_convolution(weight.mT, bias[0] if bias else None, dilation, slope)

    def __call__(self, x: Tensor, addends: Sequence[Tensor] = ()) -> Tensor:
        return self._convolve(x, -self._radius, len(x), addends)


class StyleProjection:
    """The projection turns the styles [signals, 128] into a gain and a shift for each channel."""

    def __init__(self, graph: OnnxWeights, module: str) -> None:
        weight, bias = graph.weights(f"{module}/fc/Gemm")
        bias[: len(bias) // 2] += 1
        self._linear = graph.kernels.linear(weight, bias)

    def __call__(self, style: Tensor) -> Sequence[Tensor]:
        return self._linear(style).chunk(2, 1)


class AdaInResBlock:
    """A residual block with adaptive instance norms. A block that has a `pool` doubles the length."""

    def __init__(self, graph: OnnxWeights, module: str) -> None:
        self._norm = graph.kernels.instance_norm
        self._styles = [StyleProjection(graph, f"{module}/norm{number}") for number in (1, 2)]
        self._pool = (
            graph.device_weights(f"{module}/pool/ConvTranspose") if f"{module}/pool/ConvTranspose" in graph else None
        )
        self._first = PaddedConv(graph, f"{module}/conv1", slope=1 if self._pool else LEAKY_RELU_SLOPE)
        self._second = PaddedConv(graph, f"{module}/conv2", LEAKY_RELU_SLOPE)
        self._shortcut = PaddedConv(graph, f"{module}/conv1x1") if f"{module}/conv1x1/Conv" in graph else None

    def __call__(self, x: Tensor, style: Tensor, padding: Padding) -> Tensor:
        gain, shift = self._styles[0](style)
        y = self._norm(x, gain, shift, weights=padding.weights(x))
        if self._shortcut:
            x = self._shortcut(x)
        if self._pool:
            x = x.repeat_interleave(2, 0)
            y = padding.mask(_upsample_by_two(F.leaky_relu(y, LEAKY_RELU_SLOPE), *self._pool))
        gain, shift = self._styles[1](style)
        y = self._norm(self._first(y), gain, shift, weights=padding.weights(y))
        return self._second(y, [x]).div_(math.sqrt(2))


def _upsample_by_two(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A depthwise transposed convolution with three taps and a stride of 2."""
    before, middle, after = weight[:, 0].T
    following = F.pad(x[1:], (0, 0, 0, 1))
    return torch.stack([x * middle, x * after + following * before], 1).flatten(0, 1) + bias
