"""A recording's windows of speech, decoded off the event loop as they are asked for."""

import asyncio
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Self

import numpy as np

from voxmesh.core.limits import MAX_RECORDING_SECONDS
from voxmesh.errors import Cancelled, TimedOut
from voxmesh.media.audio import AudioFile
from voxmesh.media.speech_windows import SpeechWindow, speech_windows
from voxmesh.runtime.cores import lower_priority

PROMPT_BLOCKS = 20  # the first window lies within these; the rest is decoded at a low priority


class WindowReader:
    """One thread does all the work, so that the decoder is never closed while it runs."""

    def __init__(
        self, file: IO[bytes], rate: int, window_seconds: float, skip_vad: bool, expires_at: float | None
    ) -> None:
        self._blocks = self._decode(file, rate)
        self._windows = speech_windows(self._blocks, rate, window_seconds, skip_vad)
        self._expires_at = expires_at
        self._thread = ThreadPoolExecutor(1, "recording")
        self._stopped = False
        self.total_seconds = 0.0  # as the file states it, and exact once it has been read

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> SpeechWindow:
        window = await asyncio.get_running_loop().run_in_executor(self._thread, next, self._windows, None)
        if window is None:
            raise StopAsyncIteration
        return window

    async def aclose(self) -> None:
        self._stopped = True
        closed = self._thread.submit(self._blocks.close)
        self._thread.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(closed))

    def _decode(self, file: IO[bytes], rate: int) -> Generator[np.ndarray, None, None]:
        """Hours of silence may lie between two windows, so each block checks that it is still wanted."""
        with AudioFile(file, MAX_RECORDING_SECONDS) as audio:
            for index, block in enumerate(audio.blocks(rate)):
                if index == PROMPT_BLOCKS:
                    lower_priority()
                if self._stopped:
                    raise Cancelled("the request was cancelled")
                if self._expires_at and time.monotonic() > self._expires_at:
                    raise TimedOut("the request's deadline passed while its audio was decoded")
                self.total_seconds = max(audio.stated_seconds, audio.decoded_seconds)
                yield block
            self.total_seconds = audio.decoded_seconds
