"""The owner of a device. It holds the memory plan, runs the stages' steps, and decides which stage may launch."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from voxmesh.core.settings import STAGES
from voxmesh.runtime.cores import ThreadAllocator
from voxmesh.runtime.stage_table import StageTable, device_number
from voxmesh.scheduling.deadline import CPU_HORIZONS, GPU_HORIZONS, Priority
from voxmesh.scheduling.memory import MemoryPlan

# A `Launch` starts a step, and returns a function that waits for the results.
Launch = Callable[[], Callable[[], Sequence[Any]]]
# A `Done` takes the results, and the time at which they came.
Done = Callable[[Sequence[Any] | Exception, float], None]

MAX_YIELD_SECONDS = 0.25  # A stage yields for at most this long, since the one that it waits for may be stuck.
HANDOFF_SECONDS = 0.01  # The next stage takes at most this long to receive a chunk and ask for the device.
CPU_POLL_SECONDS = 0.01
GPU_POLL_SECONDS = 0.001
# CUDA runs the kernels of a lower number first. The later a stage, the shorter its steps and the nearer its deadline.
STREAM_PRIORITIES = {"talker": -1, "vocoder": -2}


class DeviceLost(Exception):
    """After an error such as an illegal address, a GPU fails every call until its process has ended."""


class DeviceExecutor:
    """Each process has one executor. Those of several processes on one device coordinate through `table`.

    A `device` of "" is for a stage that computes nothing here. With `uses_torch`, steps run in inference mode.
    """

    def __init__(
        self, device: str = "", table: StageTable | None = None, num_cores: int = 1, uses_torch: bool = False
    ) -> None:
        self.device = device
        self.table = table or StageTable()
        self.is_accelerator = device not in ("", "cpu")
        self.horizons = GPU_HORIZONS if self.is_accelerator else CPU_HORIZONS
        self.memory_plan: MemoryPlan | None = None  # The first stage to load makes it, if its model enforces one.
        self.queues: list[StepQueue] = []
        self.num_cores = num_cores
        self.torch: Any = None
        if uses_torch:
            import torch

            self.torch = torch

    def add_stage(self, stage: str, slot: int) -> "StepQueue":
        self.queues.append(StepQueue(self, stage, slot))
        return self.queues[-1]


class StepQueue:
    """One stage's part of an executor: its compute thread, its CUDA stream and its row of the table.

    `wake` is called on the event loop when a stage that had to yield may launch.
    """

    def __init__(self, executor: DeviceExecutor, stage: str, slot: int) -> None:
        self._executor = executor
        self._table = table = executor.table
        self._slot = slot
        self.horizons = executor.horizons
        self.is_accelerator = executor.is_accelerator
        self.wake: Callable[[], None] = lambda: None
        self._torch = torch = executor.torch
        self._stream = None
        if executor.device.startswith("cuda"):
            self._stream = torch.cuda.Stream(executor.device, STREAM_PRIORITIES.get(stage, 0))
        self._cores = ThreadAllocator(
            executor.num_cores, torch.set_num_threads if torch else lambda _: None, table, slot
        )
        self._compute = ThreadPoolExecutor(1, "compute", self.enter_thread)
        self._collector = ThreadPoolExecutor(1, "collect")
        self._device = table.device[slot] = device_number(executor.device) if executor.device else -slot - 1
        self._pipeline_position = table.position[slot] = 1 + STAGES.index(stage) if stage in STAGES else 0
        # This is the priority at which the stage waits to launch, and the time since when.
        self._waiting: tuple[Priority, float] | None = None
        self._poll: asyncio.TimerHandle | None = None

    def enter_thread(self) -> None:
        """Call this on each thread that touches the stage's tensors, so that all its work is ordered on one stream."""
        if self._stream is not None:
            self._torch.cuda.set_device(self._stream.device)
            self._torch.cuda.set_stream(self._stream)

    def _computing(self) -> AbstractContextManager[object]:
        self._cores.claim(is_busy=self._executor.device == "cpu")
        return self._torch.inference_mode() if self._torch else nullcontext()

    async def load(self, loader: Callable[[], Any]) -> Any:
        def run() -> Any:
            with self._computing():
                return loader()

        try:
            return await asyncio.get_running_loop().run_in_executor(self._compute, run)
        finally:
            self._cores.rest()

    def submit(self, launch: Launch, done: Done) -> None:
        """Run a step on the compute thread. `done` is called on the event loop, in the order of submission."""
        loop = asyncio.get_running_loop()

        def collect(wait: Callable[[], Sequence[Any]] | Exception) -> None:
            try:
                outcome = wait if isinstance(wait, Exception) else wait()
            except Exception as error:
                outcome = error
            if isinstance(outcome, Exception):
                outcome = self._device_error() or outcome
            loop.call_soon_threadsafe(done, outcome, time.monotonic())

        def run() -> None:
            wait: Callable[[], Sequence[Any]] | Exception
            try:
                with self._computing():
                    wait = launch()
            except Exception as error:
                wait = error
            if self.is_accelerator:  # This frees the compute thread to launch the next step.
                self._collector.submit(collect, wait)
            else:
                collect(wait)

        self._compute.submit(run)

    def _device_error(self) -> DeviceLost | None:
        try:
            if self._stream is not None:
                self._stream.synchronize()
        except RuntimeError as error:
            return DeviceLost(f"{self._executor.device} is lost: {error}")
        return None

    @property
    def is_yielding(self) -> bool:
        return self._waiting is not None

    def may_launch(self, priority: Priority, now: float) -> bool:
        """Return whether the stage may launch now. If not, it yields to a higher priority, and is woken later."""
        since = self._waiting[1] if self._waiting else now
        if now - since >= MAX_YIELD_SECONDS or not self._is_outranked(priority):
            self._waiting = None
            return True
        self._waiting = priority, since
        self._poll_soon()
        return False

    def stop_yielding(self) -> None:
        self._waiting = None

    def _neighbours(self) -> list[int]:
        """Return the slots of all stages on this device, this one included."""
        return [slot for slot, device in enumerate(self._table.device.tolist()) if device == self._device]

    def _is_outranked(self, priority: Priority) -> bool:
        table = self._table
        now = time.monotonic()
        for slot in self._neighbours():
            if slot != self._slot and table.priority[slot] > priority:
                return True
            must_await_handoff = priority < Priority.FIRST_AUDIO and table.handoff_until[slot] > now
            if must_await_handoff and table.position[slot] >= self._pipeline_position:
                return True
        return False

    def _poll_soon(self) -> None:
        """Poll the table, since a stage in another process cannot wake this one."""

        def poll() -> None:
            self._poll = None
            self._wake_if_not_outranked()
            if self._waiting:
                self._poll_soon()

        if self._poll is None:
            seconds = GPU_POLL_SECONDS if self.is_accelerator else CPU_POLL_SECONDS
            self._poll = asyncio.get_running_loop().call_later(seconds, poll)

    def _wake_if_not_outranked(self) -> None:
        if self._waiting and not self._is_outranked(self._waiting[0]):
            self.wake()

    def publish(self, priority: Priority | None) -> None:
        """Publish the priority of the stage's steps in flight, or None when it is idle."""
        table = self._table
        previous_priority = table.priority[self._slot]
        table.priority[self._slot] = priority or 0
        if priority is None:
            self._cores.rest()
        elif priority >= Priority.FIRST_AUDIO > previous_priority:
            for slot in self._neighbours():
                if table.position[slot] == self._pipeline_position - 1:
                    table.handoff_until[slot] = 0
        if (priority or 0) < previous_priority:
            for queue in self._executor.queues:
                queue._wake_if_not_outranked()

    def hand_off(self) -> None:
        """Announce that urgent output is on its way to the next stage.

        If that stage is on this device, this stage and the earlier ones wait for it to launch. The later stages need
        not wait, since their steps are short.
        """
        position = self._pipeline_position
        if position and any(self._table.position[slot] == position + 1 for slot in self._neighbours()):
            self._table.handoff_until[self._slot] = time.monotonic() + HANDOFF_SECONDS

    def close(self) -> None:
        self._waiting = None
        self.publish(None)
