"""The text layers of an encoder-decoder model as one C call, for csrc/cross_decoder.h."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxmesh.kernels.cpu.library import CrossLayerStruct, FeedStruct, MemoryStruct


class NativeCrossStack:
    def __init__(self, library: ctypes.CDLL, layers: Sequence[Any]) -> None:
        self._library = library
        self._layers = layers  # the structs point to their weights, so the layers must stay alive
        self._layer_structs = (CrossLayerStruct * len(layers))(*map(_layer_struct, layers))

    def __call__(self, x: Tensor, feeds: Sequence[Any]) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        positions = feeds[0].state.queries.shape[1]
        assert x.dtype == torch.float32 and len(x) == sum(len(feed.tokens) for feed in feeds)
        assert all(feed.position + len(feed.tokens) <= positions for feed in feeds)
        structs = [FeedStruct(*_pointers(feed.state), feed.position, len(feed.tokens)) for feed in feeds]
        feed_array = (FeedStruct * len(feeds))(*structs)
        arguments = (self._layer_structs, len(self._layers), feed_array, len(feeds), positions, x.data_ptr())
        if self._library.run_cross_layers(*arguments, torch.get_num_threads()):
            raise MemoryError("no memory for a step's activations")
        return x


def _pointers(state: Any) -> tuple[Any, int, int]:
    if state.described is None:
        assert state.cache.dtype == torch.float16 and state.cache.numel() == 2 * state.queries.numel()
        memories = (MemoryStruct * len(state.memories))(*(memory.struct for memory in state.memories))
        state.described = memories, state.cache.data_ptr(), state.queries.data_ptr()
    return state.described


def _layer_struct(layer: Any) -> CrossLayerStruct:
    block = layer.block
    return CrossLayerStruct(
        self_norm=block.qkv.norm,
        cross_norm=layer.cross_q.norm,
        mlp_norm=block.up.norm,
        qkv=block.qkv.matrix,
        out=block.out.matrix,
        cross_q=layer.cross_q.matrix,
        cross_out=layer.cross_out.matrix,
        up=block.up.matrix,
        down=block.down.matrix,
    )
