"""The media that a thinker has been sent, so that a conversation's later turns need only name it."""

from collections.abc import Sequence

from cachetools import LRUCache

from voxmesh.core.chunk import Chunk
from voxmesh.errors import NotFound, Reason

STORE_BYTES = 512 * 2**20  # of the host's memory


def _size(chunk: Chunk) -> int:
    return 1024 + sum(tensor.nbytes for tensor in chunk.tensors.values())


class MediaStore:
    def __init__(self, max_bytes: int = STORE_BYTES) -> None:
        self._chunks: LRUCache[bytes, Chunk] = LRUCache(max_bytes, _size)

    def complete(self, inputs: Sequence[Chunk]) -> list[Chunk]:
        """A prompt's chunks with those that were left out. Those that came are kept."""
        if not inputs:
            return []
        prompt, *sent = inputs
        media = [part.media for message in prompt.messages for part in message.parts if part.HasField("media")]
        if sum(not own.is_left_out for own in media) != len(sent):
            return list(inputs)  # `split_prompt` says what is wrong
        if any(own.is_left_out and own.digest not in self._chunks for own in media):
            raise NotFound("the thinker no longer holds the prompt's earlier media", reason=Reason.MEDIA_LOST)
        fresh = iter(sent)
        chunks = [self._chunks[own.digest] if own.is_left_out else next(fresh) for own in media]
        for own, chunk in zip(media, chunks, strict=True):
            if own.digest and _size(chunk) <= self._chunks.maxsize:
                self._chunks[own.digest] = chunk
        return [prompt, *chunks]
