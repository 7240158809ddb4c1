"""The audio formats of the HTTP API, as encoders of a PCM stream."""

import struct
from typing import Literal

import av
import numpy as np

from voxmesh.limits import OUTPUT_RATE

Format = Literal["mp3", "opus", "aac", "flac", "wav", "pcm", "pcm16"]
CONTENT_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg", "pcm16": "audio/pcm"}
CODECS = {
    "mp3": ("mp3", "libmp3lame", {"id3v2_version": "0"}),
    "opus": ("ogg", "libopus", {"page_duration": "60000"}),  # microseconds; the default holds back a second
    "aac": ("adts", "aac", {}),
    "flac": ("flac", "flac", {}),
}


class PcmEncoder:
    def __init__(self, name: Format) -> None:
        self.content_type = CONTENT_TYPES.get(name, f"audio/{name}")

    def encode(self, pcm: bytes, last: bool = False) -> bytes:
        return pcm


class WavEncoder(PcmEncoder):
    _started = False

    def encode(self, pcm: bytes, last: bool = False) -> bytes:
        if self._started:
            return pcm
        self._started = True
        # A stream's length is unknown, which readers understand from the largest size.
        riff, data = (len(pcm) + 36, len(pcm)) if last else (0xFFFFFFFF, 0xFFFFFFFF)
        layout = (b"fmt ", 16, 1, 1, OUTPUT_RATE, 2 * OUTPUT_RATE, 2, 16)
        return struct.pack("<4sI4s4sIHHIIHH4sI", b"RIFF", riff, b"WAVE", *layout, b"data", data) + pcm


class CodecEncoder(PcmEncoder):
    def __init__(self, name: Format) -> None:
        super().__init__(name)
        container, codec, options = CODECS[name]
        self._written = bytearray()
        self._container = av.open(self, "w", format=container, options={"flush_packets": "1", **options})
        stream = self._container.add_stream(codec, OUTPUT_RATE, layout="mono")
        assert isinstance(stream, av.AudioStream)
        self._stream, self._samples = stream, 0

    def write(self, data: bytes) -> None:
        """Makes this the container's file, and one that cannot seek."""
        self._written += data

    def encode(self, pcm: bytes, last: bool = False) -> bytes:
        if pcm:
            frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, "<i2")[None], "s16", "mono")
            frame.sample_rate, frame.pts = OUTPUT_RATE, self._samples
            self._samples += frame.samples
            self._container.mux(self._stream.encode(frame))
        if last:
            self._container.mux(self._stream.encode(None))
            self._container.close()
        data, self._written = self._written, bytearray()
        return bytes(data)


def make_encoder(name: Format) -> PcmEncoder:
    return CodecEncoder(name) if name in CODECS else WavEncoder(name) if name == "wav" else PcmEncoder(name)
