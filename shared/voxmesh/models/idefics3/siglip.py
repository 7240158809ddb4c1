"""Idefics3's vision tower and connector, which turn one square tile into the decoder's embeddings."""

from typing import Any

from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.layers.layer_norm import layer_norm
from voxmesh.layers.tower_block import siglip_blocks
from voxmesh.runtime.time_slicing import Sliceable
from voxmesh.weights.tensors import Take, under


def _merge_squares(x: Tensor, side: int) -> Tensor:
    """Flatten each `side` by `side` square of [rows, columns, width] into one row."""
    rows, columns, _ = x.shape
    return x.reshape(rows // side, side, columns // side, -1).transpose(1, 2).flatten(2).flatten(0, 1)


class Siglip:
    def __init__(self, take: Take, kernels: Kernels, config: Any) -> None:
        vision = self._vision = config.vision_config
        width = vision.hidden_size
        patch = vision.patch_size
        self._merged_side = config.scale_factor
        shape = config.text_config.hidden_size, width * config.scale_factor**2
        self._connect = kernels.linear(take("model.connector.modality_projection.proj.weight", *shape))
        take = under(take, "model.vision_model.")
        weight = take("embeddings.patch_embedding.weight", width, vision.num_channels, patch, patch)
        bias = take("embeddings.patch_embedding.bias", width)
        self._embed = kernels.linear(weight.movedim(1, 3).flatten(1), bias)
        positions = take("embeddings.position_embedding.weight", (vision.image_size // patch) ** 2, width)
        self._positions = kernels.place(positions)
        self._blocks = siglip_blocks(take, kernels.eight_bit(), vision)
        self._norm = layer_norm(take, kernels, "post_layernorm", width, vision.layer_norm_eps)

    def __call__(self, pixels: Tensor) -> Sliceable[Tensor]:
        """`pixels` is [side, side, channels], normalized."""
        vision = self._vision
        x = self._embed(_merge_squares(pixels, vision.patch_size)) + self._positions
        for block in self._blocks:
            x = yield from block(x, vision.num_attention_heads)
        grid = self._norm(x).unflatten(0, (len(pixels) // vision.patch_size, -1))
        return self._connect(_merge_squares(grid, self._merged_side))
