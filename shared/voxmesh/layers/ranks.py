"""Tensor parallelism: each rank holds its share of every layer's heads and of every feed-forward's width."""

import copy
import json
import os
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from voxmesh.errors import StartupError
from voxmesh.kernels.layout import Layout, bare_span
from voxmesh.kernels.reference import Stack
from voxmesh.weights.tensors import Take

if TYPE_CHECKING:
    from voxmesh.layers.decoder import Decoder

LOAD_TIME = timedelta(hours=2)  # how long a rank that has loaded waits for the slowest
SPLIT_AXES = {"q_proj": 0, "k_proj": 0, "v_proj": 0, "gate_proj": 0, "up_proj": 0, "o_proj": 1, "down_proj": 1}


class Ranks:
    """One rank's view of the group. They meet in `store_fd`, a file without a name."""

    decoder: "Decoder"

    def __init__(self, rank: int, size: int, store_fd: int) -> None:
        self.rank = rank
        self.size = size
        self._store_fd = store_fd

    def split(self, take: Take, config: Any, head_dim: int) -> tuple[Take, Any]:
        """This rank's share of a decoder's tensors, and the config of that narrower decoder."""
        share = copy.copy(config)
        kv_parts = min(self.size, config.num_key_value_heads)
        share.head_dim = head_dim
        for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size", "moe_intermediate_size"):
            parts = kv_parts if name == "num_key_value_heads" else self.size  # ranks may share a key head
            if whole := getattr(config, name, 0):
                if whole % parts or self.size % parts:
                    raise StartupError(f"--tensor-parallel {self.size} does not divide the {name} of {whole}")
                setattr(share, name, whole // parts)

        def take_share(name: str, *shape: int) -> Tensor:
            projection = name.split(".")[-2]
            if (axis := SPLIT_AXES.get(projection)) is None:
                return take(name, *shape)
            if axis == len(shape):  # the bias of a sum over the ranks is added once
                return take(name, *shape) * (self.rank == 0)
            parts = kv_parts if projection in ("k_proj", "v_proj") else self.size
            whole = (size * parts if index == axis else size for index, size in enumerate(shape))
            return take(name, *whole).chunk(parts, axis)[self.rank * parts // self.size]

        return take_share, share

    def join(self, decoder: "Decoder") -> None:
        self.decoder = decoder
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[name] = "lo"
        store = dist.FileStore(f"/proc/self/fd/{self._store_fd}", self.size)
        store.set_timeout(LOAD_TIME)
        backend = "nccl" if decoder.kernels.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=LOAD_TIME)

    def sum(self, x: Tensor) -> Tensor:
        dist.all_reduce(x)
        return x

    def min_over_ranks(self, value: int) -> int:
        values = torch.tensor([int(value)], device=self.decoder.kernels.device)
        dist.all_reduce(values, dist.ReduceOp.MIN)
        return int(values)

    def leading(self, stack: Stack) -> Stack:
        return stack

    @torch.inference_mode()
    def follow(self, order: str) -> None:
        kernels = self.decoder.kernels
        (spans, first, last, widths) = json.loads(order)
        layout = Layout([bare_span(*span) for span in spans], kernels.device)
        joined = torch.empty(layout.offsets[-1], sum(widths), dtype=kernels.dtype, device=kernels.device)
        dist.broadcast(joined, 0)
        x, cos, sin = (part.clone(memory_format=torch.contiguous_format) for part in joined.split(widths, 1))
        self.decoder.run_layers(x, (cos[:, None], sin[:, None]), layout, range(first, last))
