"""The vision tower. It takes a picture's patches a slice at a time, so that it can pause for other requests."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from voxmesh.kernels import Kernels
from voxmesh.kernels.reference import Angles, Linear
from voxmesh.layers.layer_norm import layer_norm
from voxmesh.runtime.time_slicing import Sliceable
from voxmesh.weights.tensors import Take, under

NORM_EPS = 1e-6
CPU_SLICE_PATCHES = 128
CPU_SLICE_SCORES = 2**20  # This limits a slice's patches times the picture's, which sets the time of its attention.


def _linear(take: Take, kernels: Kernels, name: str, inputs: int, outputs: int) -> Linear:
    return kernels.linear(take(f"{name}.weight", outputs, inputs), take(f"{name}.bias", outputs))


def _merger(take: Take, kernels: Kernels, config: Any, norms_each_patch: bool) -> Linear:
    """Build the layer that merges each square of neighbouring patches into one token."""
    width = config.hidden_size * config.spatial_merge_size**2
    norm_width = config.hidden_size if norms_each_patch else width
    norm = layer_norm(take, kernels, "ln_q", norm_width, NORM_EPS)
    up = _linear(take, kernels, "mlp.0", width, width)
    down = _linear(take, kernels, "mlp.2", width, config.out_hidden_size)
    return lambda x: down(F.gelu(up(norm(x.view(-1, norm_width)).view(-1, width))))


class VisionBlock:
    def __init__(self, take: Take, kernels: Kernels, config: Any) -> None:
        width = config.hidden_size
        self._kernels = kernels
        self._heads = config.num_heads
        self._before_attention = layer_norm(take, kernels, "norm1", width, NORM_EPS)
        self._qkv = _linear(take, kernels, "attn.qkv", width, 3 * width)
        self._out = _linear(take, kernels, "attn.proj", width, width)
        self._before_mlp = layer_norm(take, kernels, "norm2", width, NORM_EPS)
        self._up = _linear(take, kernels, "mlp.linear_fc1", width, config.intermediate_size)
        self._activation = ACT2FN[config.hidden_act]
        self._down = _linear(take, kernels, "mlp.linear_fc2", config.intermediate_size, width)

    def update(self, x: Tensor, angles: Angles, slices: Sequence[slice]) -> Sliceable[None]:
        """`x` is [patches, width], and is changed in place."""
        cos, sin = angles
        qkv = x.new_empty(len(x), 3, self._heads, cos.shape[-1])
        for part in slices:
            qkv[part] = self._qkv(self._before_attention(x[part])).view_as(qkv[part])
            qk = qkv[part, :2].float()
            qkv[part, :2] = qk * cos[part] + qk.roll(qk.shape[-1] // 2, -1) * sin[part]
            yield
        queries, keys, values = qkv.unbind(1)
        attend = self._kernels.memory(keys, values)
        for part in slices:
            hidden = x[part]
            hidden += self._out(attend(queries[part]))
            hidden += self._down(self._activation(self._up(self._before_mlp(hidden))))
            yield


class VisionTower:
    def __init__(self, take: Take, kernels: Kernels, config: Any) -> None:
        width = config.hidden_size
        self._kernels = kernels
        self._config = config
        patch_shape = (config.in_channels, config.temporal_patch_size, config.patch_size, config.patch_size)
        patch_weight = take("patch_embed.proj.weight", width, *patch_shape).flatten(1)
        self._embed = kernels.linear(patch_weight, take("patch_embed.proj.bias", width))
        side = int(config.num_position_embeddings**0.5)
        table = take("pos_embed.weight", config.num_position_embeddings, width)[: side * side]
        self._position_grid = table.T.to(kernels.device, torch.float32, copy=True).reshape(1, width, side, side)
        axis_dim = width // config.num_heads // 2
        exponents = torch.arange(0, axis_dim, 2, device=kernels.device) / axis_dim
        self._frequencies = 1 / config.rope_parameters["rope_theta"] ** exponents
        self._blocks = [VisionBlock(under(take, f"blocks.{index}."), kernels, config) for index in range(config.depth)]
        self._merger = _merger(under(take, "merger."), kernels, config, norms_each_patch=True)
        self._deepstack_mergers = {
            block: _merger(under(take, f"merger_list.{level}."), kernels, config, norms_each_patch=False)
            for level, block in enumerate(config.deepstack_visual_indexes)
        }

    def __call__(self, patches: np.ndarray, rows: int, columns: int) -> Sliceable[np.ndarray]:
        """Return [1 + deepstack levels, rows of tokens, columns of tokens, width]."""
        device = self._kernels.device
        dtype = self._kernels.dtype
        slices = self._slices(len(patches))
        coordinates = self._coordinates(rows, columns)
        fractions = coordinates / coordinates[-1]
        x = torch.empty(len(patches), self._config.hidden_size, dtype=dtype, device=device)
        for part in slices:
            pixels = torch.from_numpy(patches[part]).to(device, dtype)
            x[part] = self._embed(pixels) + self._position_embeddings(fractions[part])
            yield
        angles = self._angles(coordinates)
        deepstack = []
        for index, block in enumerate(self._blocks):
            yield from block.update(x, angles, slices)
            if merger := self._deepstack_mergers.get(index):
                deepstack.append((yield from _merge(merger, x, slices)))
        tokens = yield from _merge(self._merger, x, slices)
        levels = torch.stack([tokens, *deepstack]).float().cpu()
        return levels.unflatten(1, (rows // self._config.spatial_merge_size, -1)).numpy()

    def _slices(self, patches: int) -> list[slice]:
        """Split the patches into slices of whole tokens. A GPU takes them all at once."""
        size = patches
        if self._kernels.device.type == "cpu":
            token_patches = self._config.spatial_merge_size**2
            size = max(1, min(CPU_SLICE_PATCHES, CPU_SLICE_SCORES // patches) // token_patches) * token_patches
        return [slice(start, start + size) for start in range(0, patches, size)]

    def _coordinates(self, rows: int, columns: int) -> Tensor:
        """Return each patch's row and column. The patches of one token are adjacent."""
        merge = self._config.spatial_merge_size
        order = torch.arange(rows * columns, device=self._kernels.device)
        order = order.view(rows // merge, merge, columns // merge, merge).transpose(1, 2).flatten()
        return torch.stack([order // columns, order % columns], 1)

    def _position_embeddings(self, fractions: Tensor) -> Tensor:
        """Stretch the learned grid over the picture. `fractions` run from 0 to 1, down it and across it."""
        points = 2 * fractions.flip(1) - 1
        return F.grid_sample(self._position_grid, points[None, None], align_corners=True)[0, :, 0].T

    def _angles(self, coordinates: Tensor) -> Angles:
        """Return cos and sin as [patches, 1, 1, head_dim], with the first half of the sines negated."""
        angles = (coordinates[:, :, None] * self._frequencies).view(len(coordinates), 1, 1, -1)
        return torch.cat([angles.cos(), angles.cos()], -1), torch.cat([-angles.sin(), angles.sin()], -1)


def _merge(merger: Linear, x: Tensor, slices: Sequence[slice]) -> Sliceable[Tensor]:
    tokens = []
    for part in slices:
        tokens.append(merger(x[part]))
        yield
    return torch.cat(tokens)
