"""Models that encode an image as a grid of tiles, and a thumbnail of the whole image."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from voxmesh.core.schema import Dim, Field, Schema
from voxmesh.multimodal.towers import TowerModel

MAX_TILES_A_SIDE = 16


class EncodedTile(NamedTuple):
    grid: tuple[int, int]  # the number of rows and columns of tiles in the image
    embeddings: np.ndarray


class TiledTowerModel(TowerModel):
    """A subclass's `split` returns the tiles row by row, and then the thumbnail."""

    kinds = ("image",)
    head = "lm_head.weight"

    @cached_property
    def image_config(self) -> dict[str, Any]:
        return self.checkpoint.processor_config("image_processor")

    def tiled_schema(self, tokens: Dim, tile_tokens: Dim) -> Schema:
        grid = (Dim(name, dynamic=True, min=0, max=MAX_TILES_A_SIDE) for name in ("rows", "columns"))
        return Schema(
            embeddings=Field("float32", tokens, self.width),
            tiles=Field("float32", *grid, tile_tokens, self.width),
        )

    def assemble(self, results: Sequence[EncodedTile]) -> dict[str, np.ndarray]:
        *tiles, thumbnail = results
        stacked = np.array([tile.embeddings for tile in tiles], np.float32)
        tile_shape = results[0].embeddings.shape
        return {"embeddings": thumbnail.embeddings, "tiles": stacked.reshape(*thumbnail.grid, *tile_shape)}
