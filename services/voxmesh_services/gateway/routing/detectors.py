"""The small models that find turns. All of a gateway's conversations share them, on threads of their own."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voxmesh.core.metrics import TURN_MODEL_FAILED
from voxmesh.media.smart_turn import SmartTurn
from voxmesh.media.vad import Vad, speech_probs_together
from voxmesh.runtime.cores import ThreadAllocator, available_cores
from voxmesh.runtime.stage_table import StageTable
from voxmesh.v1.gateway_pb2 import TurnModelStatus
from voxmesh.weights.hub import first_line, hub_file

log = logging.getLogger(__name__)
TURN_MODEL_FILE = "smart-turn-v3.2-cpu.onnx"
LOAD_WAIT_SECONDS = 2.0  # turns wait this long for the turn model, and then end by silence until it has loaded
FIRST_RETRY_SECONDS = 2.0  # after a load that fails; each further wait is twice as long
MAX_RETRY_SECONDS = 120.0


class VadInput(NamedTuple):
    vad: Vad
    samples: np.ndarray
    probs: asyncio.Future[list[float]]


class VadBatcher:
    """A conversation awaits each result, so it has one row here at most."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "vad")
        self._rows: list[VadInput] = []
        self._timer: asyncio.TimerHandle | None = None
        self._is_running = False

    def speech_probs(self, vad: Vad, samples: np.ndarray, wait_seconds: float) -> asyncio.Future[list[float]]:
        """The samples may wait up to `wait_seconds` for others to join their batch."""
        loop = asyncio.get_running_loop()
        row = VadInput(vad, samples, loop.create_future())
        self._rows.append(row)
        if not wait_seconds:
            self._run()
        elif not self._timer:
            self._timer = loop.call_later(wait_seconds, self._run)
        return row.probs

    def _run(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._is_running or not self._rows:
            return
        rows = self._rows
        self._rows = []
        self._is_running = True
        streams = [(row.vad, row.samples) for row in rows]
        batch = asyncio.get_running_loop().run_in_executor(self._thread, speech_probs_together, streams)
        batch.add_done_callback(lambda _: self._deliver(rows, batch))

    def _deliver(self, rows: list[VadInput], batch: asyncio.Future[list[list[float]]]) -> None:
        self._is_running = False
        for index, row in enumerate(rows):
            if row.probs.cancelled():
                continue
            if error := batch.exception():
                row.probs.set_exception(error)
            else:
                row.probs.set_result(batch.result()[index])
        if not self._timer:
            self._run()


class TurnModel:
    """The end-of-turn model is loaded when the first conversation asks for it. A load that fails is tried again."""

    def __init__(self, source: str, table_fd: int = -1, slot: int = 0) -> None:
        self._cores = ThreadAllocator(1, lambda threads: None, StageTable(table_fd), slot)
        self._source = source
        self._first_attempt: asyncio.Future[None] | None = None
        self._loader: asyncio.Task[None] | None = None
        self._wait_until = 0.0
        self._error = ""
        self._model: SmartTurn | None = None
        self._threads: ThreadPoolExecutor | None = None
        TURN_MODEL_FAILED.labels("gateway").set(0)

    def status(self) -> TurnModelStatus:
        if self._source == "off":
            state = "off"
        elif self._model:
            state = "ready"
        elif self._error:
            state = "failed"
        else:
            state = "loading" if self._loader else "unused"
        return TurnModelStatus(state=state, error=self._error)

    def begin_loading(self) -> None:
        if not self._loader and self._source != "off":
            loop = asyncio.get_running_loop()
            self._first_attempt = loop.create_future()
            self._loader = loop.create_task(self._keep_trying(self._first_attempt))
            self._wait_until = loop.time() + LOAD_WAIT_SECONDS

    def close(self) -> None:
        if self._loader:
            self._loader.cancel()

    async def _keep_trying(self, first_attempt: asyncio.Future[None]) -> None:
        await self._attempt()
        first_attempt.set_result(None)
        delay_seconds = FIRST_RETRY_SECONDS
        while not self._model:
            await asyncio.sleep(delay_seconds)
            delay_seconds = min(2 * delay_seconds, MAX_RETRY_SECONDS)
            await self._attempt()

    async def _attempt(self) -> None:
        try:
            self._model = await asyncio.to_thread(self._load)
        except Exception as error:  # onnxruntime's errors have no base of their own
            is_first_failure = not self._error
            self._error = first_line(error) or type(error).__name__
            if is_first_failure:
                log.warning("turns end by silence until --turn-model loads, which is tried again: %s", self._error)
        else:
            self._threads = ThreadPoolExecutor(max(1, available_cores() // 2), "turn")
            if self._error:
                log.warning("--turn-model has now loaded")
            self._error = ""
        TURN_MODEL_FAILED.labels("gateway").set(bool(self._error))

    def _load(self) -> SmartTurn:
        path = Path(self._source).expanduser()
        if path.is_dir():
            path /= TURN_MODEL_FILE
        elif path.suffix != ".onnx":
            path = hub_file(self._source, TURN_MODEL_FILE)
        model = SmartTurn(path)
        model.finished_prob(np.zeros(1, np.float32))
        return model

    async def is_ready(self) -> bool:
        """A turn waits only for the first attempt, so later ones delay nobody."""
        if self._first_attempt and not self._first_attempt.done():
            timeout_seconds = max(0, self._wait_until - asyncio.get_running_loop().time())
            await asyncio.wait([self._first_attempt], timeout=timeout_seconds)
        return self._model is not None

    async def finished_prob(self, samples: np.ndarray, rate: int) -> float:
        """Await `is_ready` first. A conversation cancels one call before it makes the next, which bounds the queue."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._run, samples, rate)

    def _run(self, samples: np.ndarray, rate: int) -> float:
        """The stages on this machine leave a core free while the model runs."""
        assert self._model is not None
        self._cores.claim()
        try:
            return self._model.finished_prob(samples, rate)
        finally:
            self._cores.rest()
