"""Its tiles are squares of one size."""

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
from voxmesh.multimodal.tiled_towers import Tile, TiledTowerModel
from voxmesh.runtime.resumable import Parts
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

    def split(self, item: Chunk) -> list[Parts[Tile]]:
        splits = self._processor.do_image_splitting and item.detail != LOW_DETAIL
        options = {"do_rescale": False, "do_normalize": False, "do_pad": False}  # while they wait for their step
        needed_side = None
        if not (splits or self.is_exact):
            needed_side = 2 * self.config.vision_config.image_size  # with less, the embeddings change markedly
            options["do_resize"] = False  # or it is first scaled to the size of a whole grid, and only then to a tile
        image = decode_image(item.tensors["file"].tobytes(), needed_side)
        output = self.process(
            self._processor, [[image]], do_image_splitting=splits, return_row_col_info=True, **options
        )
        grid = output["rows"][0][0], output["cols"][0][0]
        return [self._see(tile, grid) for tile in output["pixel_values"][0]]

    def _see(self, tile: np.ndarray, grid: tuple[int, int]) -> Parts[Tile]:
        processor = self._processor
        pixels = (np.moveaxis(tile, 0, 2) * processor.rescale_factor - processor.image_mean) / processor.image_std
        embeddings = yield from self._tower(self._kernels.place(torch.from_numpy(pixels)))
        return Tile(grid, embeddings.float().cpu().numpy())

    def lay_out(self, chunk: Chunk, index: int, template: ChatTemplate) -> tuple[list[int], np.ndarray]:
        whole = chunk.tensors["embeddings"]
        tiles = chunk.tensors["tiles"]
        places = "<image>" * len(whole)
        markup = ""
        if tiles.size:
            for row, own in enumerate(tiles, 1):
                markup += "".join(f"{BORDER}<row_{row}_col_{column + 1}>{places}" for column in range(len(own))) + "\n"
            markup += "\n"
        markup += f"{BORDER}<global-img>{places}{BORDER}"
        return template.encode_markup(markup), np.concatenate([tiles.reshape(-1, whole.shape[1]), whole])
