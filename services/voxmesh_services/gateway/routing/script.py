"""The text of a speech request."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import MAX_SPEECH_CHARACTERS, check_size
from voxmesh.errors import InvalidInput


class Script:
    """A text that is still arriving, which each attempt reads from its start."""

    def __init__(self, texts: AsyncIterable[str]) -> None:
        self._text, self._changed = "", asyncio.Event()
        self._receiver = asyncio.create_task(self._receive(texts))
        self._receiver.add_done_callback(lambda _: self._changed.set())

    async def _receive(self, texts: AsyncIterable[str]) -> None:
        async for text in texts:
            self._text += text
            check_size("the text", len(self._text), MAX_SPEECH_CHARACTERS, "characters")
            self._changed.set()
        if not self._text.strip():
            raise InvalidInput("the text is blank")

    async def read(self) -> AsyncIterator[Chunk]:
        sent = 0
        while True:
            self._changed.clear()
            if ended := self._receiver.done():
                self._receiver.result()
            if fresh := self._text[sent:]:
                sent += len(fresh)
                yield Chunk("text", fresh)
            if ended:
                return
            await self._changed.wait()

    def close(self) -> None:
        if not self._receiver.cancel() and not self._receiver.cancelled():
            self._receiver.exception()  # so that asyncio does not log one that nobody waited for
