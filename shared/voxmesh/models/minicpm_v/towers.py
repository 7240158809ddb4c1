"""MiniCPM-V's vision tower and prompt layout. Its tiles keep the image's aspect ratio, so their sizes vary."""

from functools import partial

import numpy as np
import torch
from transformers.models.minicpmv4_6 import modeling_minicpmv4_6 as modeling
from transformers.models.minicpmv4_6.image_processing_pil_minicpmv4_6 import MiniCPMV4_6ImageProcessorPil

from voxmesh.chat.template import ChatTemplate
from voxmesh.core.chunk import LOW_DETAIL, Chunk
from voxmesh.core.schema import Dim, Schema
from voxmesh.kernels import Kernels
from voxmesh.layers.layer_norm import layer_norm
from voxmesh.layers.modules import load_module
from voxmesh.layers.tower_block import siglip_blocks
from voxmesh.media.pictures import decode_image
from voxmesh.multimodal.tiled_towers import EncodedTile, TiledTowerModel
from voxmesh.runtime.time_slicing import Sliceable
from voxmesh.weights.tensors import Take, under


class MiniCpmV(TiledTowerModel):
    tower_prefixes = ("model.vision_tower.", "model.merger.")
    decoder_prefix = "model.language_model."

    def schema(self) -> Schema:
        limit = self.config.text_config.max_position_embeddings
        return self.tiled_schema(Dim("tokens", dynamic=True, max=limit), Dim("tile_tokens", dynamic=True, max=limit))

    def load_towers(self, take: Take, kernels: Kernels) -> None:
        vision = self.config.vision_config
        vision._attn_implementation = "sdpa"
        self._kernels = kernels
        self._processor = MiniCPMV4_6ImageProcessorPil.from_dict(self.image_config)
        merger = partial(modeling.MiniCPMV4_6Merger, self.config)
        self._merger = load_module(merger, under(take, "model.merger."), kernels)
        take = under(take, "model.vision_tower.")
        embeddings = partial(modeling.MiniCPMV4_6VisionEmbeddings, vision)
        self._embed = load_module(embeddings, under(take, "embeddings."), kernels)
        window_merger = partial(modeling.MiniCPMV4_6ViTWindowAttentionMerger, vision)
        self._merge_windows = load_module(window_merger, under(take, "vit_merger."), kernels)
        self._blocks = siglip_blocks(take, kernels.eight_bit() if self.is_quantized else kernels, vision)
        self._norm = layer_norm(take, kernels, "post_layernorm", vision.hidden_size, vision.layer_norm_eps)

    def split(self, item: Chunk) -> list[Sliceable[EncodedTile]]:
        splits = self._processor.slice_mode and item.detail != LOW_DETAIL
        output = self.process(self._processor, decode_image(item.tensors["file"].tobytes()), slice_mode=splits)
        sizes = torch.as_tensor(output["target_sizes"])  # in patches
        widths = sizes.prod(1) * self._processor.patch_size  # the processor puts all patches side by side
        pixels = torch.as_tensor(output["pixel_values"]).split(widths.tolist(), 3)
        thumbnail, *tiles = (
            self._encode_tile(tile, size[None], output["grids"][0]) for tile, size in zip(pixels, sizes, strict=True)
        )
        return [*tiles, thumbnail]

    def _encode_tile(self, pixels: torch.Tensor, size: torch.Tensor, grid: tuple[int, int]) -> Sliceable[EncodedTile]:
        [x] = self._embed(self._kernels.place(pixels), target_sizes=size)
        for index, block in enumerate(self._blocks):
            x = yield from block(x, self.config.vision_config.num_attention_heads)
            if index == self.config.insert_layer_id and self.config.downsample_mode != "4x":
                [x] = self._merge_windows(x[None], size)
                size = size // 2
        [embeddings] = self._merger(self._norm(x)[None], size)
        return EncodedTile(grid, embeddings.float().cpu().numpy())

    def lay_out(self, chunk: Chunk, index: int, template: ChatTemplate) -> tuple[list[int], np.ndarray]:
        def marked(name: str, text: str) -> str:
            return template.named_token(f"{name}_start_token") + text + template.named_token(f"{name}_end_token")

        thumbnail = chunk.tensors["embeddings"]
        tiles = chunk.tensors["tiles"]
        placeholder = template.named_token("image_token")
        markup = marked("image_id", str(index)) if self.image_config.get("use_image_id", True) else ""
        markup += marked("image", placeholder * len(thumbnail))
        if tiles.size:
            rows, columns, tile_tokens, _ = tiles.shape
            markup += "\n".join([marked("slice", placeholder * tile_tokens) * columns] * rows)
        return template.encode_markup(markup), np.concatenate([thumbnail, tiles.reshape(-1, thumbnail.shape[1])])
