"""What each attempt of a chat sends: its prompt, and the media that the stages do not have yet."""

import asyncio
import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from voxmesh.core.chunk import Chunk
from voxmesh.core.settings import Stage
from voxmesh.v1.types_pb2 import Media, Message, Part, Trail

if TYPE_CHECKING:
    from voxmesh_services.gateway.routing.mesh import Mesh


def _digest(chunk: Chunk) -> bytes:
    digest = hashlib.sha256(f"{chunk.kind} {chunk.detail}".encode())
    for name, tensor in sorted(chunk.tensors.items()):
        digest.update(f" {name!r} {tensor.dtype} {tensor.shape} ".encode())
        digest.update(tensor.data)
    return digest.digest()


class ChatPlan:
    """To the thinker and the stages `after` it.

    A clip that an earlier attempt has heard goes as its transcript. Media that a thinker has kept goes as its digest.
    """

    def __init__(
        self, mesh: "Mesh", messages: Sequence[Message], media: Sequence[Chunk], after: Sequence[Stage] = ()
    ) -> None:
        self._sent = mesh.sent_media
        self._messages = messages
        self._media = media
        self._after = after
        self._becomes_text = [mesh.becomes_text(chunk.kind) for chunk in media]
        self._uses_digests = not all(self._becomes_text) and mesh.replicas.all_keep_media
        self._digests = [b""] * len(media)
        self._must_resend = False
        self._has_arrived = False

    async def prepare(self) -> None:
        if self._uses_digests:
            self._digests = await asyncio.to_thread(self._make_digests)

    def _make_digests(self) -> list[bytes]:
        return [b"" if is_text else _digest(own) for own, is_text in zip(self._media, self._becomes_text, strict=True)]

    def __call__(self, trail: Trail) -> tuple[Sequence[Stage], Sequence[Chunk]]:
        left_out = [digest in self._sent and not self._must_resend for digest in self._digests]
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
        return [*stages, *self._after], sent

    def _prompt(self, left_out: Sequence[bool]) -> Chunk:
        if not self._media:
            return Chunk("prompt", messages=self._messages)
        stand_ins = (
            Part(media=Media(kind=chunk.kind, digest=digest, is_left_out=is_left_out))
            for chunk, digest, is_left_out in zip(self._media, self._digests, left_out, strict=True)
        )
        messages = [
            Message(
                role=message.role,
                parts=[next(stand_ins) if part.HasField("media") else part for part in message.parts],
                tool_calls=message.tool_calls,
                tool_call_id=message.tool_call_id,
            )
            for message in self._messages
        ]
        return Chunk("prompt", messages=messages)

    def note_arrival(self) -> None:
        """The thinker has begun its reply, so it holds the media."""
        if self._uses_digests and not self._has_arrived:
            self._has_arrived = True
            self._sent.update(dict.fromkeys(filter(None, self._digests), True))

    def resend(self) -> bool:
        """Leave nothing out from now on. False if that was so already."""
        was_partial = not self._must_resend
        self._must_resend = True
        return was_partial
