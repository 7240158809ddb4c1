"""The transformer block of towers such as Whisper and SigLIP: pre-norm, with biases and no attention mask."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels
from voxmesh.kernels.reference import Activation, Linear
from voxmesh.layers.layer_norm import layer_norm
from voxmesh.runtime.time_slicing import Sliceable
from voxmesh.weights.tensors import Take, under


class BlockStyle(NamedTuple):
    """The tensor names and options in which towers differ. The defaults are Whisper's."""

    attention_norm: str = "self_attn_layer_norm"
    mlp_norm: str = "final_layer_norm"
    mlp: str = ""  # the prefix of `fc1` and `fc2`
    has_key_bias: bool = False
    activation: Activation = "gelu"
    eps: float = 1e-5


WHISPER = BlockStyle()


def projections(take: Take, kernels: Kernels, outputs: int, inputs: int, *names: str, key_bias: bool = False) -> Linear:
    """Load the named linear layers, which have one shape and one input, as a single fused layer."""
    weights = [take(f"{name}.weight", outputs, inputs) for name in names]
    biases = [
        torch.zeros(outputs) if "k_proj" in name and not key_bias else take(f"{name}.bias", outputs) for name in names
    ]
    return kernels.linear(torch.cat(weights), torch.cat(biases))


class WhisperStem:
    """The two convolutions and the positions that come before Whisper's blocks."""

    def __init__(self, take: Take, kernels: Kernels, config: Any) -> None:
        width = config.d_model
        self._first, self._second = (
            kernels.convolution(take(f"{name}.weight", width, inputs, 3).mT, take(f"{name}.bias", width), 1)
            for name, inputs in (("conv1", config.num_mel_bins), ("conv2", width))
        )
        self._positions = kernels.place(take("embed_positions.weight", config.max_source_positions, width))

    def __call__(self, mels: Tensor, frames: Tensor) -> Tensor:
        """Map [mel frames, bins] to a row for each index in `frames`. An encoder frame is two mel frames."""
        x = F.gelu(self._first(F.pad(mels, (0, 0, 1, 1)), torch.arange(len(mels), device=mels.device)))
        x = F.gelu(self._second(F.pad(x, (0, 0, 1, 1)), 2 * frames.to(x.device)))
        x += self._positions[frames]
        return x


class TowerBlock:
    """Self-attention and an MLP. Whisper's decoder calls the projections itself, around its KV cache."""

    def __init__(self, take: Take, kernels: Kernels, width: int, inner: int, style: BlockStyle = WHISPER) -> None:
        self._kernels = kernels
        names = (f"self_attn.{letter}_proj" for letter in "qkv")
        qkv = projections(take, kernels, width, width, *names, key_bias=style.has_key_bias)
        up = projections(take, kernels, inner, width, f"{style.mlp}fc1")
        down = projections(take, kernels, width, inner, f"{style.mlp}fc2")
        self.qkv = kernels.projection(qkv, layer_norm(take, kernels, style.attention_norm, width, style.eps))
        self.out = kernels.projection(projections(take, kernels, width, width, "self_attn.out_proj"))
        self.up = kernels.projection(up, layer_norm(take, kernels, style.mlp_norm, width, style.eps))
        self.down = kernels.projection(down, activation=style.activation)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.down(self.up(x), residual=x)

    def __call__(self, x: Tensor, heads: int, score_bias: Tensor | None = None) -> Sliceable[Tensor]:
        """x is [rows, width], and every row attends to all rows."""
        yield
        q, k, v = self.qkv(x).view(len(x), 3, heads, -1).unbind(1)
        x = self.out(self._kernels.memory(k, v, score_bias)(q), residual=x)
        yield
        return self.feed_forward(x)


def siglip_blocks(take: Take, kernels: Kernels, config: Any) -> list[TowerBlock]:
    if config.hidden_act != "gelu_pytorch_tanh":
        raise StartupError(f"the vision tower's activation {config.hidden_act} is not supported")
    style = BlockStyle("layer_norm1", "layer_norm2", "mlp.", True, "gelu_tanh", config.layer_norm_eps)
    return [
        TowerBlock(
            under(take, f"encoder.layers.{index}."), kernels, config.hidden_size, config.intermediate_size, style
        )
        for index in range(config.num_hidden_layers)
    ]
