"""Tensor parallelism: each rank holds a shard of every layer's heads and of every feed-forward's width."""

import copy
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels
from voxmesh.kernels.reference import Stack
from voxmesh.weights.tensors import Take

LOAD_TIMEOUT = timedelta(hours=2)  # A rank that has loaded waits this long for the slowest.
SPLIT_AXES = {"q_proj": 0, "k_proj": 0, "v_proj": 0, "gate_proj": 0, "up_proj": 0, "o_proj": 1, "down_proj": 1}


class Ranks:
    """One rank's view of the process group. The ranks meet in `store_fd`, a file without a name."""

    def __init__(self, rank: int, size: int, store_fd: int) -> None:
        self.rank = rank
        self.size = size
        self._store_fd = store_fd

    def split(self, take: Take, config: Any, head_dim: int) -> tuple[Take, Any]:
        """Return this rank's shard of a decoder's tensors, and the config of that narrower decoder."""
        shard_config = copy.copy(config)
        num_kv_shards = min(self.size, config.num_key_value_heads)
        shard_config.head_dim = head_dim
        for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size", "moe_intermediate_size"):
            # Several ranks may hold the same KV head.
            num_shards = num_kv_shards if name == "num_key_value_heads" else self.size
            if whole := getattr(config, name, 0):
                if whole % num_shards or self.size % num_shards:
                    raise StartupError(f"--tensor-parallel {self.size} does not divide the {name} of {whole}")
                setattr(shard_config, name, whole // num_shards)

        def take_shard(name: str, *shape: int) -> Tensor:
            projection = name.split(".")[-2]
            if (axis := SPLIT_AXES.get(projection)) is None:
                return take(name, *shape)
            if axis == len(shape):  # A row-parallel projection's bias must be added on one rank only.
                return take(name, *shape) * (self.rank == 0)
            num_shards = num_kv_shards if projection in ("k_proj", "v_proj") else self.size
            whole = (size * num_shards if index == axis else size for index, size in enumerate(shape))
            return take(name, *whole).chunk(num_shards, axis)[self.rank * num_shards // self.size]

        return take_shard, shard_config

    def join(self, kernels: Kernels) -> None:
        self._kernels = kernels
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[name] = "lo"
        store = dist.FileStore(f"/proc/self/fd/{self._store_fd}", self.size)
        store.set_timeout(LOAD_TIMEOUT)
        backend = "nccl" if kernels.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=LOAD_TIMEOUT)

    def all_reduce(self, x: Tensor) -> Tensor:
        dist.all_reduce(x)
        return x

    def min_over_ranks(self, value: int) -> int:
        values = torch.tensor([int(value)], device=self._kernels.device)
        dist.all_reduce(values, dist.ReduceOp.MIN)
        return int(values)

    def wrap(self, stack: Stack) -> Stack:
        """Return what the decoder calls in place of `stack`, so that all ranks run each step together."""
        return stack
