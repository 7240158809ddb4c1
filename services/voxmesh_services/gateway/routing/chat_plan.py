"""What each attempt of a chat sends: its prompt, and the media that the stages do not have yet."""

import asyncio
import hashlib
from collections.abc import Callable, Sequence

from voxmesh.core.chunk import Chunk
from voxmesh.core.settings import Stage
from voxmesh.v1.types_pb2 import Media, Message, Part, Trail
from voxmesh_services.gateway.routing.callers import CALLER
from voxmesh_services.gateway.routing.context import Backend


def _digest(chunk: Chunk, key_name: str) -> bytes:
    """The digest depends on the key, so that one caller never gets what a thinker keeps for another."""
    digest = hashlib.sha256(f"{key_name!r} {chunk.kind} {chunk.detail}".encode())
    for name, tensor in sorted(chunk.tensors.items()):
        digest.update(f" {name!r} {tensor.dtype} {tensor.shape} ".encode())
        digest.update(tensor.data)
    return digest.digest()


class ChatPlan:
    """The plan of a call to the thinker, and on to `later_stages`.

    A clip that an earlier attempt has transcribed is sent as its transcript. Media that a thinker has cached is sent
    as its digest alone.
    """

    def __init__(
        self,
        backend: Backend,
        messages: Sequence[Message],
        media: Sequence[Chunk],
        becomes_text: Callable[[str], bool],
        later_stages: Sequence[Stage] = (),
    ) -> None:
        self._sent_digests = backend.sent_digests
        self._messages = messages
        self._media = media
        self._later_stages = later_stages
        self._becomes_text = [becomes_text(chunk.kind) for chunk in media]
        self._uses_digests = (
            not all(self._becomes_text) and backend.replicas.describe("thinker").capabilities.keeps_media
        )
        self._digests = [b""] * len(media)
        self._is_marked_sent = False
        self.sends_all_media = False  # set once a thinker has evicted media that was left out

    async def hash_media(self) -> None:
        if self._uses_digests:
            self._digests = await asyncio.to_thread(self._make_digests)

    def _make_digests(self) -> list[bytes]:
        pairs = zip(self._media, self._becomes_text, strict=True)
        return [b"" if becomes_text else _digest(chunk, CALLER.get().name) for chunk, becomes_text in pairs]

    def __call__(self, trail: Trail) -> tuple[Sequence[Stage], Sequence[Chunk]]:
        left_out = [digest in self._sent_digests and not self.sends_all_media for digest in self._digests]
        transcripts = list(trail.heard)
        sent = [self._prompt(left_out)]
        needs_encoder = False
        for chunk, becomes_text, is_left_out in zip(self._media, self._becomes_text, left_out, strict=True):
            if becomes_text and transcripts:
                sent.append(Chunk("transcript", transcripts.pop(0)))
            elif not is_left_out:
                sent.append(chunk)
                needs_encoder = True
        stages: list[Stage] = ["encoder", "thinker"] if needs_encoder else ["thinker"]
        return [*stages, *self._later_stages], sent

    def _prompt(self, left_out: Sequence[bool]) -> Chunk:
        if not self._media:
            return Chunk("prompt", messages=self._messages)
        placeholders = (
            Part(media=Media(kind=chunk.kind, digest=digest, is_left_out=is_left_out))
            for chunk, digest, is_left_out in zip(self._media, self._digests, left_out, strict=True)
        )
        messages = [
            Message(
                role=message.role,
                parts=[next(placeholders) if part.HasField("media") else part for part in message.parts],
                tool_calls=message.tool_calls,
                tool_call_id=message.tool_call_id,
            )
            for message in self._messages
        ]
        return Chunk("prompt", messages=messages)

    def mark_media_sent(self) -> None:
        """The thinker has begun its reply, so it holds the media."""
        if self._uses_digests and not self._is_marked_sent:
            self._is_marked_sent = True
            self._sent_digests.update(dict.fromkeys(filter(None, self._digests), True))
