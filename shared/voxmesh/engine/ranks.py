"""Tensor parallelism: the thinker's process is rank 0, and owns one more process for each further GPU.

Every rank loads its share of each layer's heads and of each feed-forward's width. Rank 0 alone schedules and
samples. It writes each step's spans to the others' stdin, whose end is also how they learn of its death.
"""

import copy
import json
import logging
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from voxmesh.core.settings import Settings, Stage
from voxmesh.errors import StartupError
from voxmesh.kernels.layout import Layout, bare_span
from voxmesh.kernels.reference import Angles, Stack
from voxmesh.runtime.cores import available_cores
from voxmesh.weights.tensors import Take

if TYPE_CHECKING:
    from voxmesh.layers.decoder import Decoder

log = logging.getLogger(__name__)
LOAD_TIME = timedelta(hours=2)  # how long a rank that has loaded waits for the slowest
SPLIT_AXES = {"q_proj": 0, "k_proj": 0, "v_proj": 0, "gate_proj": 0, "up_proj": 0, "o_proj": 1, "down_proj": 1}


class Ranks:
    """One rank's view of the group. They meet in `store_fd`, a file without a name."""

    decoder: "Decoder"

    def __init__(self, rank: int, size: int, store_fd: int) -> None:
        self.rank, self.size, self._store_fd = rank, size, store_fd

    def split(self, take: Take, config: Any, head_dim: int) -> tuple[Take, Any]:
        """This rank's share of a decoder's tensors, and the config of that narrower decoder."""
        share, kv_parts = copy.copy(config), min(self.size, config.num_key_value_heads)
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

    def least(self, value: int) -> int:
        values = torch.tensor([int(value)], device=self.decoder.kernels.device)
        dist.all_reduce(values, dist.ReduceOp.MIN)
        return int(values)

    def leading(self, stack: Stack) -> Stack:
        return stack

    @torch.inference_mode()
    def follow(self, order: str) -> None:
        kernels, (spans, first, last, widths) = self.decoder.kernels, json.loads(order)
        layout = Layout([bare_span(*span) for span in spans], kernels.device)
        joined = torch.empty(layout.offsets[-1], sum(widths), dtype=kernels.dtype, device=kernels.device)
        dist.broadcast(joined, 0)
        x, cos, sin = (part.clone(memory_format=torch.contiguous_format) for part in joined.split(widths, 1))
        self.decoder.run_layers(x, (cos[:, None], sin[:, None]), layout, range(first, last))


class Leader(Ranks):
    """If a rank dies or a step fails the ranks are out of step for good, so this process exits to be restarted."""

    def __init__(self, settings: Settings, together: Sequence[Stage]) -> None:
        self._store = tempfile.TemporaryFile()  # noqa: SIM115
        super().__init__(0, settings.tensor_parallel, self._store.fileno())
        command = [sys.executable, "-P", "-m", __name__]
        self.followers = [  # each in a group of its own, so that Ctrl-C stops them through this process
            subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[self._store_fd], process_group=0)
            for _ in range(1, self.size)
        ]
        self._tell([settings.model_dump(), together, self._store_fd, [own.pid for own in self.followers]])
        for rank, follower in enumerate(self.followers, start=1):
            threading.Thread(target=self._watch, args=(rank, follower), daemon=True).start()

    def _watch(self, rank: int, follower: "subprocess.Popen[bytes]") -> None:
        log.error("rank %d ended with status %d, so the thinker exits", rank, follower.wait())
        os._exit(1)

    def _tell(self, message: Any) -> None:
        line = json.dumps(message).encode() + b"\n"
        for follower in self.followers:
            assert follower.stdin is not None
            follower.stdin.write(line)
            follower.stdin.flush()

    def leading(self, stack: Stack) -> Stack:
        def run(x: Tensor, angles: Angles, layout: Layout, which: range) -> Tensor:
            parts = [x, angles[0][:, 0], angles[1][:, 0]]
            spans = [(span.start, len(span.tokens), list(span.blocks)) for span in layout.spans]
            try:
                self._tell([spans, which.start, which.stop, [part.shape[1] for part in parts]])
                dist.broadcast(torch.cat(parts, 1), 0)
                return stack(x, angles, layout, which)
            except Exception:
                log.exception("a step failed between the ranks, so the thinker exits")
                os._exit(1)

        return run


def _follow() -> None:
    orders: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            orders.put(line)
        os._exit(0)  # even while the main thread loads, or waits for a sum that will never come

    threading.Thread(target=listen, daemon=True).start()
    values, together, store_fd, pids = json.loads(orders.get())
    settings = Settings(**values)
    ranks = Ranks(1 + pids.index(os.getpid()), settings.tensor_parallel, store_fd)
    logging.basicConfig(format=f"%(asctime)s thinker rank {ranks.rank} %(levelname)s %(message)s")
    torch.set_num_threads(max(1, (settings.threads or available_cores()) // ranks.size))
    try:
        from voxmesh.models import load_worker

        with torch.inference_mode():
            load_worker("thinker", settings, together, ranks)
        while True:
            ranks.follow(orders.get())
    except Exception as error:
        log.error("%s", error, exc_info=not isinstance(error, StartupError))
        os._exit(1)


if __name__ == "__main__":
    _follow()
