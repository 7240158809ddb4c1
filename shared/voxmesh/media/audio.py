"""Audio files in, PCM out."""

import io

import av
import numpy as np
import soxr

from voxmesh.core.limits import MAX_AUDIO_SECONDS, OUTPUT_RATE, check_size
from voxmesh.errors import InvalidInput

# Playlist and script formats are left out, since they make the demuxer open other files and hosts.
CONTAINERS = "wav,w64,aiff,caf,au,flac,mp3,aac,ogg,matroska,webm,mov,mp4,m4a,amr,asf,avi"


def open_media(data: bytes) -> av.container.InputContainer:
    options = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none"}
    options["max_probe_packets"] = "1"  # or it spends 6 ms looking for compressed sound inside PCM
    return av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore")


def decode_audio(data: bytes, rate: int) -> np.ndarray:
    """The sound in a media file as mono float32 at `rate`."""
    pieces = []
    seconds = 0.0
    # FFmpeg reads half a WAV without complaint. Streamed ones declare 2 GiB or more.
    declared = int.from_bytes(data[4:8], "little")
    if data.startswith(b"RIFF") and len(data) < declared < 0x7F000000:
        raise InvalidInput(f"the audio file is truncated: it has {len(data)} of {declared + 8} bytes")
    try:
        with open_media(data) as container:
            if not container.streams.audio:
                raise InvalidInput("the file has no audio track")
            resampler = av.AudioResampler("fltp", rate=rate)
            for frame in container.decode(audio=0):
                pieces += resampler.resample(frame)
                seconds += frame.samples / frame.sample_rate
                check_size("the audio", seconds, MAX_AUDIO_SECONDS, "seconds")
            pieces += resampler.resample(None)
            # Other formats only estimate their length, and a cut leaves them a valid shorter file.
            if len(container.streams) == 1 and container.format.name.startswith(("flac", "mov", "matroska")):
                stated = (container.duration or 0) / av.time_base
                if seconds < 0.9 * stated - 0.2:
                    raise InvalidInput(f"the audio file is truncated: it has {seconds:.1f} of {stated:.1f} seconds")
    except (av.FFmpegError, ValueError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidInput(f"cannot decode the audio: it is damaged or not an audio file ({reason})") from None
    if not pieces:
        raise InvalidInput("the audio is empty")
    return np.concatenate([piece.to_ndarray().mean(0) for piece in pieces])


class PcmStream:
    """Turns a stream of float samples into 16-bit PCM at one rate."""

    def __init__(self, rate: int = OUTPUT_RATE) -> None:
        self._rate = rate
        self._resampler: soxr.ResampleStream | None = None

    def push(self, samples: np.ndarray, rate: int) -> bytes:
        if rate != self._rate:
            self._resampler = self._resampler or soxr.ResampleStream(rate, self._rate, 1)
            samples = self._resampler.resample_chunk(samples)
        return _pcm16(samples)

    def flush(self) -> bytes:
        if self._resampler is None:
            return b""
        return _pcm16(self._resampler.resample_chunk(np.zeros(0, np.float32), last=True))


def _pcm16(samples: np.ndarray) -> bytes:
    return np.rint(samples.clip(-1, 1) * 32767).astype("<i2").tobytes()
