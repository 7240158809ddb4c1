"""What the stages of one process share: the executor of their device, and the links between them."""

import asyncio
import ctypes
import gc
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from voxmesh.core.device_defaults import with_card_defaults
from voxmesh.core.settings import Settings, Stage
from voxmesh.registry import plan_mesh
from voxmesh.registry.devices import devices_of
from voxmesh.registry.loading import load_worker
from voxmesh.runtime.cores import available_cores
from voxmesh.runtime.executor import DeviceExecutor, StepQueue
from voxmesh.runtime.stage_table import StageTable
from voxmesh.runtime.worker import Worker
from voxmesh.transport.stage import InProcessLinks
from voxmesh_services.host.supervision import Supervisor

# A thread that asks for the GIL gets it this soon. By default, a launch could wait 5 ms at each of its operations.
SWITCH_INTERVAL_SECONDS = 0.0005


@dataclass
class LoadedStage:
    worker: Worker[Any, Any]
    queue: StepQueue
    device: str
    settings: Settings  # These include the defaults for the stage's device.


class StageProcess:
    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages
        self.links = InProcessLinks()
        self._executor: DeviceExecutor | None = None
        self._loading = asyncio.Lock()  # A graph cannot be captured while another thread loads onto the same GPU.
        self._all_loaded = asyncio.Barrier(len(stages))

    async def load(self, stage: Stage, settings: Settings, supervisor: Supervisor) -> LoadedStage:
        """Load one stage, and return once every stage of the process has loaded."""
        async with self._loading:
            queue, settings = await asyncio.to_thread(self._add_stage, stage, settings, supervisor)
            worker, device = await queue.load(
                lambda: _load_and_warm_up(stage, settings, supervisor.launched_stages, self._executor)
            )
        await self._all_loaded.wait()
        return LoadedStage(worker, queue, device, settings)

    def _add_stage(self, stage: Stage, settings: Settings, supervisor: Supervisor) -> tuple[StepQueue, Settings]:
        uses_torch = plan_mesh(settings, [stage])[stage].spec.uses_torch
        device = ""
        if uses_torch:
            from voxmesh.kernels import card_bytes

            device = devices_of(stage, settings)[0]
            settings = with_card_defaults(settings, card_bytes(device))
        if self._executor is None or self._executor.device != device:
            table = self._executor.table if self._executor else StageTable(supervisor.table_fd)
            self._executor = DeviceExecutor(device, table, settings.threads or available_cores(), uses_torch)
        if self._executor.is_accelerator:
            sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
        return self._executor.add_stage(stage, supervisor.slot), settings


def _load_and_warm_up(
    stage: Stage, settings: Settings, together: Sequence[Stage], executor: DeviceExecutor | None
) -> tuple[Worker[Any, Any], str]:
    worker, device = load_worker(stage, settings, together, executor=executor)
    worker.warm_up()
    gc.collect()
    gc.freeze()  # Otherwise each full collection walks all of torch and transformers, and stalls a reply.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # Otherwise glibc keeps the memory of the unpacked weights.
    return worker, device
