"""Recordings of speech with their transcripts, as float32 samples at RATE."""

import io
import json
import wave
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voxmesh.media.audio import decode_audio

RATE = 16_000


class LabelledClip(NamedTuple):
    samples: np.ndarray
    text: str


def read_manifest(path: Path) -> list[LabelledClip]:
    """Return the English recordings that have a transcript."""
    entries = [json.loads(line) for line in path.read_text().splitlines()]
    return [
        LabelledClip(decode_audio((path.parent / entry["file"]).read_bytes(), RATE), entry["text"])
        for entry in entries
        if entry["text"] and entry["language"] == "en"
    ]


def to_wav(samples: np.ndarray) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return file.getvalue()
