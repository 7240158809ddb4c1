"""The text of a request for speech."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import MAX_SPEECH_CHARACTERS, check_size
from voxmesh.errors import InvalidInput


class TextBuffer:
    """The text may still be arriving. Each attempt reads it from its start."""

    def __init__(self) -> None:
        self._text = ""
        self.ended = False
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    def append(self, text: str) -> None:
        check_size("the text", len(self._text) + len(text), MAX_SPEECH_CHARACTERS, "characters")
        self._text += text
        self._changed.set()

    def end(self) -> None:
        self.ended = True
        self._changed.set()

    async def receive(self, texts: AsyncIterable[str]) -> None:
        """Append a client's stream of text. An error in it is raised from `read`."""
        try:
            async for text in texts:
                self.append(text)
            if not self._text.strip():
                raise InvalidInput("the text is blank")
        except Exception as error:
            self._error = error
        finally:
            self.end()

    async def wait_for_words(self) -> bool:
        """Return False if the text ended blank."""
        while not (self.ended or self._text.strip()):
            self._changed.clear()
            await self._changed.wait()
        return bool(self._text.strip())

    async def read(self) -> AsyncIterator[Chunk]:
        num_sent = 0
        while True:
            self._changed.clear()
            if self._error:
                raise self._error
            ended = self.ended
            if unsent := self._text[num_sent:]:
                num_sent += len(unsent)
                yield Chunk("text", unsent)
            if ended:
                return
            await self._changed.wait()
