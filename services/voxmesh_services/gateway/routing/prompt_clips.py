"""The audio files of a prompt, which the gateway passes on as they are: their length and their damage."""

import asyncio
import io
from collections.abc import Sequence
from contextlib import suppress

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import MAX_AUDIO_SECONDS
from voxmesh.core.metrics import AUDIO_SECONDS
from voxmesh.errors import InvalidInput
from voxmesh.media.audio import AudioFile, open_media
from voxmesh.v1.types_pb2 import UnreadableAudio
from voxmesh_services.gateway.routing.callers import CALLER


def _has_audio_file(chunk: Chunk) -> bool:
    return chunk.kind in ("audio", "video_with_audio") and "file" in chunk.tensors


async def find_unreadable(media: Sequence[Chunk]) -> list[UnreadableAudio]:
    """The gateway looks for itself, since a cache or a resumed reply may keep a file from reaching the encoder."""
    return await asyncio.to_thread(_find_unreadable, media) if any(map(_has_audio_file, media)) else []


def _find_unreadable(media: Sequence[Chunk]) -> list[UnreadableAudio]:
    found = []
    for index, chunk in enumerate(media):
        if _has_audio_file(chunk):
            # A file that cannot be read at all was refused by the encoder, unless a hook took it out of the prompt.
            with suppress(InvalidInput), AudioFile(io.BytesIO(chunk.tensors["file"].data), MAX_AUDIO_SECONDS) as audio:
                for start, end in audio.find_damage():
                    found.append(UnreadableAudio(media_index=index, start_seconds=start, end_seconds=end))
    return found


def count_clips_later(media: Sequence[Chunk]) -> None:
    """Call it after a reply, so that it delays none and reads only files that the encoder has accepted."""
    if clips := list(filter(_has_audio_file, media)):
        counter = AUDIO_SECONDS.labels(CALLER.get().name, "in")
        asyncio.get_running_loop().run_in_executor(None, lambda: counter.inc(sum(map(_seconds_of, clips))))


def _seconds_of(clip: Chunk) -> float:
    """The packets are added up, since a header may state no length or a wrong one."""
    with open_media(io.BytesIO(clip.tensors["file"].data)) as container:
        packets = container.demux(audio=0) if container.streams.audio else ()
        return sum((packet.duration or 0) * float(packet.time_base or 0) for packet in packets)
