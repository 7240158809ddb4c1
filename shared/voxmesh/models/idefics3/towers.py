"""Idefics3's image processing and prompt layout. Its tiles are squares of one size."""

import numpy as np
import torch
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from voxmesh.chat.template import ChatTemplate
from voxmesh.core.chunk import LOW_DETAIL, Chunk
from voxmesh.core.schema import Dim, Schema
from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels
from voxmesh.media.pictures import decode_image
from voxmesh.models.idefics3.siglip import Siglip
from voxmesh.multimodal.tiled_towers import EncodedTile, TiledTowerModel
from voxmesh.runtime.time_slicing import Sliceable
from voxmesh.weights.tensors import Take

BORDER = "<fake_token_around_image>"


class Idefics3(TiledTowerModel):
    tower_prefixes = ("model.vision_model.", "model.connector.")
    decoder_prefix = "model.text_model."

    def schema(self) -> Schema:
        vision = self.config.vision_config
        tokens = Dim("tokens", (vision.image_size // vision.patch_size // self.config.scale_factor) ** 2)
        return self.tiled_schema(tokens, tokens)

    def load_towers(self, take: Take, kernels: Kernels) -> None:
        self._kernels = kernels
        self._tower = Siglip(take, kernels, self.config)
        self._processor = Idefics3ImageProcessorPil.from_dict(self.image_config)
        if self._processor.max_image_size["longest_edge"] != self.config.vision_config.image_size:
            raise StartupError(f"{self.checkpoint.name}: its processor's tiles are not of its tower's size")

    def split(self, item: Chunk) -> list[Sliceable[EncodedTile]]:
        splits = self._processor.do_image_splitting and item.detail != LOW_DETAIL
        # Tiles stay uint8 while they wait for their step, and `_encode_tile` normalizes them.
        options = {"do_rescale": False, "do_normalize": False, "do_pad": False}
        min_side_pixels = None
        if not (splits or self.is_exact):
            min_side_pixels = 2 * self.config.vision_config.image_size  # with less, the embeddings change markedly
            options["do_resize"] = False  # otherwise the image is scaled to a whole grid first, and then to a tile
        image = decode_image(item.tensors["file"].tobytes(), min_side_pixels)
        output = self.process(
            self._processor, [[image]], do_image_splitting=splits, return_row_col_info=True, **options
        )
        grid = output["rows"][0][0], output["cols"][0][0]
        return [self._encode_tile(tile, grid) for tile in output["pixel_values"][0]]

    def _encode_tile(self, tile: np.ndarray, grid: tuple[int, int]) -> Sliceable[EncodedTile]:
        processor = self._processor
        pixels = (np.moveaxis(tile, 0, 2) * processor.rescale_factor - processor.image_mean) / processor.image_std
        embeddings = yield from self._tower(self._kernels.place(torch.from_numpy(pixels)))
        return EncodedTile(grid, embeddings.float().cpu().numpy())

    def lay_out(self, chunk: Chunk, index: int, template: ChatTemplate) -> tuple[list[int], np.ndarray]:
        thumbnail = chunk.tensors["embeddings"]
        tiles = chunk.tensors["tiles"]
        placeholders = "<image>" * len(thumbnail)
        markup = ""
        if tiles.size:
            num_rows, num_columns = tiles.shape[:2]
            for row in range(1, num_rows + 1):
                for column in range(1, num_columns + 1):
                    markup += f"{BORDER}<row_{row}_col_{column}>{placeholders}"
                markup += "\n"
            markup += "\n"
        markup += f"{BORDER}<global-img>{placeholders}{BORDER}"
        return template.encode_markup(markup), np.concatenate([tiles.reshape(-1, thumbnail.shape[1]), thumbnail])
