"""An upload of a recording, kept in an unnamed temporary file."""

import asyncio
import tempfile
from contextlib import suppress
from typing import Self

from voxmesh.core.limits import MAX_RECORDING_BYTES, check_size
from voxmesh.errors import Overloaded

MEMORY_BYTES = 2**21  # a smaller upload never reaches the disk


class SpooledUpload:
    def __init__(self) -> None:
        self.file = tempfile.SpooledTemporaryFile(MEMORY_BYTES)  # noqa: SIM115
        self._num_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # on a full disk, closing fails to write the same bytes again
            self.file.close()

    async def write(self, data: bytes) -> None:
        self._num_bytes += len(data)
        check_size("the file", self._num_bytes, MAX_RECORDING_BYTES, "bytes")
        if self._num_bytes <= MEMORY_BYTES:
            self.file.write(data)
            return
        try:
            await asyncio.to_thread(self._write_through, data)
        except OSError as error:
            raise Overloaded(f"the gateway cannot store the upload in its TMPDIR: {error.strerror}") from None

    def _write_through(self, data: bytes) -> None:
        self.file.write(data)
        self.file.flush()
