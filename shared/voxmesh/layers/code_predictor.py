"""The code predictor: given a frame's first code, it fills the other codebooks, for all requests at once."""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.kernels.frames import FrameKernels, code_sampling, frame_layout
from voxmesh.kernels.layout import Layout
from voxmesh.kernels.reference import Linear
from voxmesh.layers.decoder import Decoder
from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.scheduling.scheduler import blocks_for
from voxmesh.weights.tensors import Take, under


class CodePredictor:
    """Each frame is a sequence of its own. Row r always uses the same blocks, so layouts are built once and cached."""

    def __init__(self, take: Take, kernels: Kernels, config: Any, max_rows: int, talker_width: int = 0) -> None:
        """If the talker's width is not the predictor's, the embeddings have the talker's, and inputs are projected."""
        talker_width = talker_width or config.hidden_size
        self.num_codebooks: int = config.num_code_groups
        self._device = kernels.device
        self._blocks_per_row = blocks_for(self.num_codebooks)
        config.sliding_window = None
        self._decoder = Decoder(under(take, "model."), kernels, config, max_rows * self._blocks_per_row * BLOCK_TOKENS)
        codebooks = range(self.num_codebooks - 1)
        vocab_size = config.vocab_size
        heads = [kernels.head(take(f"lm_head.{index}.weight", vocab_size, config.hidden_size)) for index in codebooks]
        tables = [take(f"model.codec_embedding.{index}.weight", vocab_size, talker_width) for index in codebooks]
        self.embeddings = inputs = torch.stack(tables).to(kernels.device)
        self._project: Linear = lambda x: x
        if talker_width != config.hidden_size:
            weight = take("small_to_mtp_projection.weight", config.hidden_size, talker_width)
            bias = take("small_to_mtp_projection.bias", config.hidden_size)
            self._project = kernels.linear(weight, bias)
            # The tables are projected once, here, so that a drawn code still needs only a look-up.
            inputs = F.linear(kernels.place(self.embeddings), kernels.place(weight), kernels.place(bias))
        decoder = self._decoder
        if isinstance(kernels, FrameKernels):
            self._stack = kernels.frame_stack(decoder.layers, decoder.caches, self._blocks_per_row)
            self._sampling = kernels.code_sampling(decoder.norm, heads, inputs)
        else:
            self._stack = decoder.stack
            self._sampling = code_sampling(kernels.sampling(config.vocab_size), decoder.norm, heads, inputs)
        self._layout_and_angles = lru_cache(maxsize=None)(self._make_layout_and_angles)

    def _make_layout_and_angles(self, num_rows: int, start: int, count: int) -> tuple[Layout, tuple[Tensor, Tensor]]:
        layout = frame_layout(num_rows, self._blocks_per_row, start, count, self._device)
        return layout, self._decoder.rotary(layout.positions)

    def __call__(self, hidden: Tensor, first_embedding: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        """Return codes [rows, codebooks - 1]. `hidden` is the talker's state, and both inputs are [rows, width]."""
        num_rows = len(hidden)
        codes = []
        next_code = self._sampling(settings)
        x = self._project(torch.stack([hidden, first_embedding], 1).flatten(0, 1))
        for codebook in range(self.num_codebooks - 1):
            # The first pass runs over two tokens a row, and draws from the second. Each later one runs over one.
            start, count = (codebook + 1, 1) if codebook else (0, 2)
            layout, angles = self._layout_and_angles(num_rows, start, count)
            x = self._stack(x, angles, layout, range(len(self._decoder.layers)))
            code, x = next_code(codebook, x if codebook else x[1::2], keys[:, codebook])
            codes.append(code)
        return torch.stack(codes, 1)
