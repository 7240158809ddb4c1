"""The audio formats of the HTTP API, as encoders of a PCM stream."""

import io
import struct
from typing import Literal

import av
import numpy as np

from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.errors import InvalidInput

Format = Literal["mp3", "opus", "aac", "flac", "wav", "pcm", "pcm16", "pcmu", "pcma"]
CONTENT_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg", "pcm16": "audio/pcm"}
BITS_PER_SAMPLE = {"mp3": 4, "aac": 4, "opus": 2}  # 96, 96 and 48 kbit/s at 24 kHz
MAX_BIT_RATE = 128_000
G711_RATE = 8000
G711 = ("pcmu", "pcma")
CODECS = {  # each format's container, codec and container options in FFmpeg
    "mp3": ("mp3", "libmp3lame", {"id3v2_version": "0"}),
    "opus": ("ogg", "libopus", {"page_duration": "60000"}),  # microseconds; the default holds back a second
    "aac": ("adts", "aac", {}),
    "flac": ("flac", "flac", {}),
    "pcmu": ("mulaw", "pcm_mulaw", {}),
    "pcma": ("alaw", "pcm_alaw", {}),
}


class PcmEncoder:
    def __init__(self, name: Format, rate: int) -> None:
        self.rate = rate
        self.content_type = CONTENT_TYPES.get(name, f"audio/{name}")

    def encode(self, pcm: bytes, last: bool = False) -> bytes:
        return pcm


class WavEncoder(PcmEncoder):
    _started = False

    def encode(self, pcm: bytes, last: bool = False) -> bytes:
        if self._started:
            return pcm
        self._started = True
        # A stream's length is not known yet. Readers take the largest possible size to mean that.
        riff_bytes, data_bytes = (len(pcm) + 36, len(pcm)) if last else (0xFFFFFFFF, 0xFFFFFFFF)
        layout = (b"fmt ", 16, 1, 1, self.rate, 2 * self.rate, 2, 16)
        return struct.pack("<4sI4s4sIHHIIHH4sI", b"RIFF", riff_bytes, b"WAVE", *layout, b"data", data_bytes) + pcm


class CodecEncoder(PcmEncoder):
    def __init__(self, name: Format, rate: int) -> None:
        super().__init__(name, rate)
        container, codec, options = CODECS[name]
        if rate not in (rates := av.Codec(codec, "w").audio_rates or [rate]):
            raise InvalidInput(f"sample_rate: {name} takes {', '.join(map(str, sorted(rates)))}")
        self._written = bytearray()
        self._container = av.open(self, "w", format=container, options={"flush_packets": "1", **options})
        self._stream = _add_stream(self._container, name, rate)
        self._num_samples = 0

    def write(self, data: bytes) -> None:
        """Collect the container's output. This object is its file, and has no `seek`, so FFmpeg writes a stream."""
        self._written += data

    def encode(self, pcm: bytes, last: bool = False) -> bytes:
        if pcm:
            frame = _frame_of(pcm, self.rate, self._num_samples)
            self._num_samples += frame.samples
            self._container.mux(self._stream.encode(frame))
        if last:
            self._container.mux(self._stream.encode(None))
            self._container.close()
        data = self._written
        self._written = bytearray()
        return bytes(data)


def _add_stream(container: av.container.OutputContainer, name: Format, rate: int) -> av.AudioStream:
    stream = container.add_stream(CODECS[name][1], rate, layout="mono")
    assert isinstance(stream, av.AudioStream)
    if name in BITS_PER_SAMPLE:
        stream.bit_rate = min(BITS_PER_SAMPLE[name] * rate, MAX_BIT_RATE)
    return stream


def _frame_of(pcm: bytes, rate: int, start_samples: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, "<i2")[None], "s16", "mono")
    frame.sample_rate = rate
    frame.pts = start_samples
    return frame


def encode_file(name: Format, pcm: bytes, in_mp4: bool = False) -> bytes:
    """Encode a whole file, which, unlike a stream, states its length."""
    if name not in CODECS:
        return make_encoder(name).encode(pcm, last=True)
    file = io.BytesIO()
    with av.open(file, "w", format="ipod" if in_mp4 else CODECS[name][0]) as container:
        stream = _add_stream(container, name, OUTPUT_RATE)
        container.mux(stream.encode(_frame_of(pcm, OUTPUT_RATE, 0)) + stream.encode(None))
    return file.getvalue()


def rate_of(name: Format, rate: int | None) -> int:
    return rate or (G711_RATE if name in G711 else OUTPUT_RATE)


def make_encoder(name: Format, rate: int | None = None) -> PcmEncoder:
    rate = rate_of(name, rate)
    if name in CODECS:
        return CodecEncoder(name, rate)
    return WavEncoder(name, rate) if name == "wav" else PcmEncoder(name, rate)


def decode_g711(name: Format, data: bytes) -> bytes:
    decoder = av.CodecContext.create(CODECS[name][1], "r")
    assert isinstance(decoder, av.AudioCodecContext)
    decoder.sample_rate = G711_RATE
    decoder.layout = "mono"
    return b"".join(frame.to_ndarray().tobytes() for frame in decoder.decode(av.Packet(data))) if data else b""
