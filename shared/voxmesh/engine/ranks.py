"""Rank 0 of a tensor-parallel thinker, which owns one more process for each further GPU.

It alone schedules and samples. It writes each step's spans to the others' stdin, whose end is also how they learn of
its death.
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
from voxmesh.kernels.layout import Layout
from voxmesh.kernels.reference import Angles, Stack
from voxmesh.layers.ranks import Ranks

log = logging.getLogger(__name__)


class Leader(Ranks):
    """If a rank dies or a step fails the ranks are out of step for good, so this process exits to be restarted."""

    def __init__(self, settings: Settings, together: Sequence[Stage], follower_module: str) -> None:
        self._store = tempfile.TemporaryFile()  # noqa: SIM115
        super().__init__(0, settings.tensor_parallel, self._store.fileno())
        command = [sys.executable, "-P", "-m", follower_module]
        self.followers = [  # each in a group of its own, so that Ctrl-C stops them through this process
            subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[self._store_fd], process_group=0)
            for _ in range(1, self.size)
        ]
        self._tell(
            [settings.model_dump(exclude_unset=True), together, self._store_fd, [own.pid for own in self.followers]]
        )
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
