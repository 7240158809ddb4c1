"""Counting the seconds of audio in a prompt, which the gateway passes on without decoding."""

import asyncio
import io
from collections.abc import Sequence

from voxmesh.core.chunk import Chunk
from voxmesh.core.metrics import AUDIO_SECONDS
from voxmesh.media.audio import open_media
from voxmesh_services.gateway.routing.callers import CALLER


def count_clips_later(media: Sequence[Chunk]) -> None:
    """Call it after a reply, so that it delays none and reads only files that the encoder has accepted."""
    clips = [chunk for chunk in media if chunk.kind in ("audio", "video_with_audio") and "file" in chunk.tensors]
    if clips:
        counter = AUDIO_SECONDS.labels(CALLER.get().name, "in")
        asyncio.get_running_loop().run_in_executor(None, lambda: counter.inc(sum(map(_seconds_of, clips))))


def _seconds_of(clip: Chunk) -> float:
    """The packets are added up, since a header may state no length or a wrong one."""
    with open_media(io.BytesIO(clip.tensors["file"].data)) as container:
        packets = container.demux(audio=0) if container.streams.audio else ()
        return sum((packet.duration or 0) * float(packet.time_base or 0) for packet in packets)
