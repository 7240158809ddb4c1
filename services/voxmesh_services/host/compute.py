"""A stage's compute thread: loading its model, and what surrounds each step."""

import ctypes
import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from voxmesh.core.settings import Settings, Stage
from voxmesh.registry import plan_mesh
from voxmesh.registry.loading import load_worker
from voxmesh.runtime.cores import CoreShare, available_cores
from voxmesh.runtime.worker import Worker
from voxmesh_services.host.supervision import Supervisor


class LoadedStage:
    """Make it on the thread that will run the steps."""

    def __init__(self, stage: Stage, settings: Settings, supervisor: Supervisor) -> None:
        self._inference_mode: Callable[[], AbstractContextManager[object]] = nullcontext
        set_threads: Callable[[int], None] = _ignore
        if plan_mesh(settings, [stage])[stage].spec.uses_torch:
            import torch

            self._inference_mode = torch.inference_mode
            set_threads = torch.set_num_threads
        self.cores = CoreShare(settings.threads or available_cores(), set_threads, supervisor.board_fd, supervisor.seat)
        self.worker: Worker[Any, Any]
        with self.step_context(0):
            self.worker, self.device = load_worker(stage, settings, supervisor.together)
            self.worker.warm_up()
        self.cores.rest()
        gc.collect()
        gc.freeze()  # or each full collection walks all of torch and transformers, and stalls a reply
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # glibc keeps the unpacked weights' memory otherwise

    def step_context(self, due: float) -> AbstractContextManager[object]:
        self.cores.claim(due)
        return self._inference_mode()

    def check_device(self) -> None:
        """After an error such as an illegal address, a GPU fails every call until its process has ended."""
        if self.device.startswith("cuda"):
            import torch

            torch.cuda.synchronize(self.device)


def _ignore(threads: int) -> None:
    return
