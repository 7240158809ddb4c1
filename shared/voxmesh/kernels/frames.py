"""The part of the kernel interface that only a code predictor uses. A frame is a short sequence of its own."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from voxmesh.kernels.layout import Layout, bare_span
from voxmesh.kernels.reference import Linear, RmsNorm, Sampling, Stack

# From (codebook, hidden states before the final norm, `draws.keys`) to the codes and their embeddings.
NextCode = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
# From a batch's `sampling_settings` to its `NextCode`.
CodeSampling = Callable[[Tensor], NextCode]


@runtime_checkable
class FrameKernels(Protocol):
    """A back end with faster forms of `Kernels.stack` and `code_sampling` for frames."""

    def frame_stack(self, layers: Sequence[Any], caches: Sequence[Tensor], row_blocks: int) -> Stack:
        """A stack that takes only a `frame_layout`."""

    def code_sampling(self, norm: RmsNorm, heads: Sequence[Linear], embeddings: Tensor) -> CodeSampling: ...


def frame_layout(rows: int, row_blocks: int, start: int, count: int, device: torch.device) -> Layout:
    """Every row is at the same position, and row r has the r-th run of blocks."""
    tables = [list(range(row * row_blocks, (row + 1) * row_blocks)) for row in range(rows)]
    return Layout([bare_span(start, count, table) for table in tables], device)


def code_sampling(sampling: Sampling, norm: RmsNorm, heads: Sequence[Linear], embeddings: Tensor) -> CodeSampling:
    """`embeddings` is [codebooks, codes, width]."""

    def for_batch(settings: Tensor) -> NextCode:
        draw = sampling(settings)

        def next_code(codebook: int, x: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
            codes = draw(heads[codebook](norm(x)).float(), keys)
            return codes, embeddings[codebook, codes].to(x.dtype)

        return next_code

    return for_batch
