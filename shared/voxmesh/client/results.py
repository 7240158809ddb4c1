"""Helpers for what a call returns."""

import os
import wave
from collections.abc import (
    Sequence,
)

from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.v1.gateway_pb2 import (
    Transcription,
)


def save_wav(path: str | os.PathLike[str], pcm: bytes) -> None:
    """Write the audio of a reply to a WAV file."""
    with open(path, "wb") as raw, wave.open(raw, "wb") as file:
        file.setparams((1, 2, OUTPUT_RATE, 0, "NONE", ""))
        file.writeframes(pcm)


def join_transcription(parts: Sequence[Transcription]) -> Transcription:
    """Join all the parts that `transcribe_stream` gave."""
    whole = Transcription()
    whole.CopyFrom(parts[-1])
    whole.text = "".join(part.text for part in parts)
    del whole.segments[:]
    whole.segments.extend(segment for part in parts for segment in part.segments)
    return whole
