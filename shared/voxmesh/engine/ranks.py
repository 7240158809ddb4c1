"""The ranks of a tensor-parallel thinker. Rank 0 starts one more process for each further GPU.

Rank 0 alone schedules and samples. It writes each step's spans to the followers' stdin, and the end of that stream
tells them that it has died.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from voxmesh.core.settings import Settings, Stage
from voxmesh.kernels.layout import Layout, bare_span
from voxmesh.kernels.reference import Angles, Stack
from voxmesh.layers.ranks import Ranks

log = logging.getLogger(__name__)


class LeaderRank(Ranks):
    """If a rank dies or a step fails, the ranks can never be in step again, so this process exits to be restarted."""

    def __init__(self, settings: Settings, together: Sequence[Stage], follower_module: str) -> None:
        self._store = tempfile.TemporaryFile()  # noqa: SIM115
        super().__init__(0, settings.tensor_parallel, self._store.fileno())
        command = [sys.executable, "-P", "-m", follower_module]
        # Each follower has its own process group, so that Ctrl-C stops it only through this process.
        self.followers = [
            subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[self._store_fd], process_group=0)
            for _ in range(1, self.size)
        ]
        pids = [follower.pid for follower in self.followers]
        self._send([settings.model_dump(exclude_unset=True), together, self._store_fd, pids])
        for rank, follower in enumerate(self.followers, start=1):
            threading.Thread(target=self._watch, args=(rank, follower), daemon=True).start()

    def _watch(self, rank: int, follower: "subprocess.Popen[bytes]") -> None:
        log.error("rank %d ended with status %d, so the thinker exits", rank, follower.wait())
        os._exit(1)

    def _send(self, message: Any) -> None:
        line = json.dumps(message).encode() + b"\n"
        for follower in self.followers:
            assert follower.stdin is not None
            follower.stdin.write(line)
            follower.stdin.flush()

    def wrap(self, stack: Stack) -> Stack:
        def run(x: Tensor, angles: Angles, layout: Layout, layer_range: range) -> Tensor:
            parts = [x, angles[0][:, 0], angles[1][:, 0]]
            spans = [(span.start, len(span.tokens), list(span.blocks)) for span in layout.spans]
            try:
                self._send([spans, layer_range.start, layer_range.stop, [part.shape[1] for part in parts]])
                dist.broadcast(torch.cat(parts, 1), 0)
                return stack(x, angles, layout, layer_range)
            except Exception:
                log.exception("a step failed between the ranks, so the thinker exits")
                os._exit(1)

        return run


class FollowerRank(Ranks):
    def wrap(self, stack: Stack) -> Stack:
        self._stack = stack
        return stack

    @torch.inference_mode()
    def run_step(self, message: str) -> None:
        """Run this rank's shard of the step that the leader has described in `message`."""
        kernels = self._kernels
        spans, first_layer, end_layer, widths = json.loads(message)
        layout = Layout([bare_span(*span) for span in spans], kernels.device)
        joined = torch.empty(layout.offsets[-1], sum(widths), dtype=kernels.dtype, device=kernels.device)
        dist.broadcast(joined, 0)
        x, cos, sin = (part.clone(memory_format=torch.contiguous_format) for part in joined.split(widths, 1))
        self._stack(x, (cos[:, None], sin[:, None]), layout, range(first_layer, end_layer))
