"""The process of a tensor-parallel thinker's further rank. It does what `engine.ranks.Leader` writes to its stdin."""

import json
import logging
import os
import queue
import sys
import threading

import torch

from voxmesh.core.settings import Settings
from voxmesh.errors import StartupError
from voxmesh.layers.ranks import Ranks
from voxmesh.registry.loading import load_worker
from voxmesh.runtime.cores import available_cores

log = logging.getLogger(__name__)


def follow() -> None:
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
        with torch.inference_mode():
            load_worker("thinker", settings, together, ranks)
        while True:
            ranks.follow(orders.get())
    except Exception as error:
        log.error("%s", error, exc_info=not isinstance(error, StartupError))
        os._exit(1)


if __name__ == "__main__":
    follow()
