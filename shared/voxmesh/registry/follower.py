"""The process of a tensor-parallel follower. It runs the steps that `LeaderRank` writes to its stdin."""

import json
import logging
import os
import queue
import sys
import threading

import torch

from voxmesh.core.settings import Settings
from voxmesh.engine.ranks import FollowerRank
from voxmesh.errors import StartupError
from voxmesh.registry.loading import load_worker
from voxmesh.runtime.cores import available_cores

log = logging.getLogger(__name__)


def follow() -> None:
    messages: queue.SimpleQueue[str] = queue.SimpleQueue()

    def read_stdin() -> None:
        for line in sys.stdin:
            messages.put(line)
        os._exit(0)  # The main thread may be loading, or stuck in an all-reduce that will never finish.

    threading.Thread(target=read_stdin, daemon=True).start()
    values, together, store_fd, pids = json.loads(messages.get())
    settings = Settings(**values)
    ranks = FollowerRank(1 + pids.index(os.getpid()), settings.tensor_parallel, store_fd)
    logging.basicConfig(format=f"%(asctime)s thinker rank {ranks.rank} %(levelname)s %(message)s")
    torch.set_num_threads(max(1, (settings.threads or available_cores()) // ranks.size))
    try:
        with torch.inference_mode():
            load_worker("thinker", settings, together, ranks)
        while True:
            ranks.run_step(messages.get())
    except Exception as error:
        log.error("%s", error, exc_info=not isinstance(error, StartupError))
        os._exit(1)


if __name__ == "__main__":
    follow()
