"""The media that a thinker has been sent, so that a conversation's later turns need only name it."""

from collections.abc import Sequence

from cachetools import LRUCache

from voxmesh.core.chunk import Chunk
from voxmesh.errors import NotFound, Reason

MAX_STORE_BYTES = 512 * 2**20  # The store is in the host's memory.


def _num_bytes(chunk: Chunk) -> int:
    return 1024 + sum(tensor.nbytes for tensor in chunk.tensors.values())


class MediaStore:
    def __init__(self, max_bytes: int = MAX_STORE_BYTES) -> None:
        self._chunks: LRUCache[bytes, Chunk] = LRUCache(max_bytes, _num_bytes)

    def complete(self, inputs: Sequence[Chunk]) -> list[Chunk]:
        """Return a prompt's chunks with the omitted media filled in, and keep the media that was sent."""
        if not inputs:
            return []
        prompt, *sent = inputs
        media = [part.media for message in prompt.messages for part in message.parts if part.HasField("media")]
        if sum(not item.is_left_out for item in media) != len(sent):
            return list(inputs)  # `split_prompt` reports the mismatch.
        if any(item.is_left_out and item.digest not in self._chunks for item in media):
            raise NotFound("the thinker no longer holds the prompt's earlier media", reason=Reason.MEDIA_LOST)
        sent_chunks = iter(sent)
        chunks = [self._chunks[item.digest] if item.is_left_out else next(sent_chunks) for item in media]
        for item, chunk in zip(media, chunks, strict=True):
            if item.digest and _num_bytes(chunk) <= self._chunks.maxsize:
                self._chunks[item.digest] = chunk
        return [prompt, *chunks]
