"""The code predictor: given a frame's first code, it fills the other codebooks, for all requests at once."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.kernels.frames import FrameKernels, code_sampling, frame_layout
from voxmesh.kernels.layout import Layout
from voxmesh.layers.decoder import Decoder
from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.scheduling.scheduler import blocks_for
from voxmesh.weights.tensors import Take, under


class CodePredictor:
    """A frame is a sequence of its own. Row r always uses the same blocks, so a step's layout is made once."""

    def __init__(self, take: Take, kernels: Kernels, config: Any, max_rows: int) -> None:
        self.groups: int = config.num_code_groups
        self._device = kernels.device
        self._row_blocks = blocks_for(self.groups)
        config.sliding_window = None
        self._decoder = Decoder(under(take, "model."), kernels, config, max_rows * self._row_blocks * BLOCK_TOKENS)
        books = range(self.groups - 1)
        shape = (config.vocab_size, config.hidden_size)
        heads = [kernels.head(take(f"lm_head.{book}.weight", *shape)) for book in books]
        self.embeddings = torch.stack([take(f"model.codec_embedding.{book}.weight", *shape) for book in books])
        self.embeddings = self.embeddings.to(kernels.device)
        decoder = self._decoder
        if isinstance(kernels, FrameKernels):
            self._stack = kernels.frame_stack(decoder.layers, decoder.caches, self._row_blocks)
            self._sampling = kernels.code_sampling(decoder.norm, heads, self.embeddings)
        else:
            self._stack = decoder.stack
            self._sampling = code_sampling(kernels.sampling(config.vocab_size), decoder.norm, heads, self.embeddings)
        self._plan = lru_cache(maxsize=None)(self._make_plan)

    def _make_plan(self, rows: int, start: int, count: int) -> tuple[Layout, tuple[Tensor, Tensor]]:
        layout = frame_layout(rows, self._row_blocks, start, count, self._device)
        return layout, self._decoder.rotary(layout.positions)

    def __call__(self, hidden: Tensor, first: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        """Codes [rows, groups - 1] from the talker's hidden state and its code's embedding, both [rows, width]."""
        rows = len(hidden)
        codes = []
        next_code = self._sampling(settings)
        x = torch.stack([hidden, first], 1).flatten(0, 1)
        for book in range(self.groups - 1):
            layout, angles = self._plan(rows, book + 1, 1) if book else self._plan(rows, 0, 2)
            x = self._stack(x, angles, layout, range(len(self._decoder.layers)))
            code, x = next_code(book, x if book else x[1::2], keys[:, book])
            codes.append(code)
        return torch.stack(codes, 1)
