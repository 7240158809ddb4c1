"""A recording's windows of speech, decoded off the event loop as they are asked for."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Self

from voxmesh.core.limits import MAX_RECORDING_SECONDS
from voxmesh.errors import Cancelled, TimedOut
from voxmesh.runtime.cores import lower_priority
from voxmesh.transcripts.speech_windows import FileWindows, SpeechWindow
from voxmesh.v1.gateway_pb2 import TimeRange
from voxmesh.v1.types_pb2 import Hearing

NORMAL_PRIORITY_BLOCKS = 20  # the first window lies within these blocks; the rest is decoded at a low priority


class WindowReader:
    """One thread does all the work, so that the decoder is never closed while it runs."""

    def __init__(
        self, file: IO[bytes], rate: int, window_seconds: float, hearing: Hearing, expires_at: float | None
    ) -> None:
        self._file = FileWindows(
            file, MAX_RECORDING_SECONDS, rate, window_seconds, hearing.skip_vad, self._on_block, hearing.track
        )
        self._expires_at = expires_at
        self._thread = ThreadPoolExecutor(1, "recording")
        self._stopped = False

    @property
    def total_seconds(self) -> float:
        return self._file.total_seconds

    @property
    def unreadable(self) -> list[TimeRange]:
        return [TimeRange(start_seconds=start, end_seconds=end) for start, end in self._file.unreadable]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> SpeechWindow:
        window = await asyncio.get_running_loop().run_in_executor(self._thread, next, self._file.windows, None)
        if window is None:
            raise StopAsyncIteration
        return window

    async def aclose(self) -> None:
        self._stopped = True
        closed = self._thread.submit(self._file.close)
        self._thread.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(closed))

    def _on_block(self, index: int) -> None:
        if index == NORMAL_PRIORITY_BLOCKS:
            lower_priority()
        if self._stopped:
            raise Cancelled("the request was cancelled")
        if self._expires_at and time.monotonic() > self._expires_at:
            raise TimedOut("the request's deadline passed while its audio was decoded")
