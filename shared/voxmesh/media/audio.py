"""Decoding audio files to float samples, and converting float samples to 16-bit PCM."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import IO, Self

import av
import numpy as np
import soxr

from voxmesh.core.limits import MAX_AUDIO_SECONDS, MAX_FRAME_PIXELS, OUTPUT_RATE, check_audio_format, check_size
from voxmesh.errors import InvalidInput
from voxmesh.media.mp4 import check_sample_tables, is_mp4

# Playlist and script formats are left out, since they make the demuxer open other files and hosts.
CONTAINERS = "wav,w64,aiff,caf,au,flac,mp3,aac,ogg,matroska,webm,amr,asf,avi,mpeg,mpegts,flv"
# Files in these containers may be joined end to end or cut anywhere, which leaves packets that are not audio.
JOINABLE_CONTAINERS = ("mp3", "aac", "ogg", "mpeg", "mpegts")
# These containers state their exact length, so truncation shows. Any other is a valid, shorter file when it is cut.
EXACT_LENGTH_CONTAINERS = ("flac", "mov", "matroska")
MAX_CONSECUTIVE_BAD_PACKETS = 64
# Silence compresses to almost nothing, so a file's size does not bound the work of decoding it.
MAX_MEAN_SAMPLES_PER_SECOND = 8 * 48_000  # in all channels, over the longest length that is allowed
FREE_FORMAT_CHANGES = 16  # each costs a new resampler; a file may have these, and one more for each second
BLOCK_SECONDS = 2
PCM_PEAK = np.float32(32767)


def open_media(file: IO[bytes]) -> av.container.InputContainer:
    options = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none"}
    options["max_probe_packets"] = "1"  # otherwise FFmpeg spends 6 ms looking for compressed audio inside PCM
    options |= {"skip_frame": "all", "max_pixels": str(MAX_FRAME_PIXELS)}  # probing would decode a video's frames
    if is_mp4(file):
        check_sample_tables(file)
        options["format_whitelist"] += ",mov"  # only a file that was checked may reach this demuxer
    file.seek(0)
    return av.open(file, "r", options=options, metadata_errors="ignore")


class AudioFile:
    """A media file's audio, decoded as it is read. The constructor refuses a file whose header shows it to be bad."""

    def __init__(self, file: IO[bytes], max_seconds: int) -> None:
        self._max_seconds = max_seconds
        self.decoded_seconds = 0.0
        _check_wav_is_whole(file)
        with _as_invalid_input():
            self._container = open_media(file)
            if not self._container.streams.audio:
                raise InvalidInput("the file has no audio track")
            self.stated_seconds = (self._container.duration or 0) / av.time_base
            if self.stated_seconds > max_seconds:  # the header may hold only a poor estimate
                self.stated_seconds = self._count_seconds()
                self._container.close()
                self._container = open_media(file)
            codec = self._container.streams.audio[0].codec_context
            if codec and codec.sample_rate and codec.layout.nb_channels:  # otherwise only the frames tell
                check_audio_format(codec.sample_rate, codec.layout.nb_channels)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._container.close()

    def blocks(self, rate: int) -> Iterator[np.ndarray]:
        """Yield the audio as mono float32 at `rate`, in blocks of up to BLOCK_SECONDS."""
        with _as_invalid_input():
            for frame in self._resampled_frames(rate):
                samples = frame.to_ndarray().mean(0)
                if not np.isfinite(samples).all():
                    raise InvalidInput("the audio holds NaN or infinity")
                yield samples
        container = self._container
        has_exact_length = len(container.streams) == 1 and container.format.name.startswith(EXACT_LENGTH_CONTAINERS)
        if has_exact_length and self.decoded_seconds < 0.9 * self.stated_seconds - 0.2:
            lengths = f"{self.decoded_seconds:.1f} of {self.stated_seconds:.1f}"
            raise InvalidInput(f"the audio file is truncated: it has {lengths} seconds")
        if not self.decoded_seconds:
            raise InvalidInput("the audio is empty")

    def _count_seconds(self) -> float:
        """Add up the packets' durations, without decoding them."""
        seconds = 0.0
        for packet in self._container.demux(audio=0):
            seconds += (packet.duration or 0) * float(packet.time_base or 0)
            check_size("the audio", int(seconds), self._max_seconds, "seconds")
        return seconds

    def _resampled_frames(self, rate: int) -> Iterator[av.AudioFrame]:
        """The parts of a joined file may differ in rate and channels."""
        parts = groupby(self._frames(), lambda frame: (frame.sample_rate, frame.layout, frame.format.name))
        for num_changes, ((part_rate, layout, _), frames) in enumerate(parts):
            check_audio_format(part_rate, layout.nb_channels)
            check_size("the audio", num_changes, FREE_FORMAT_CHANGES + int(self.decoded_seconds), "changes of format")
            resampler = av.AudioResampler("fltp", rate=rate, frame_size=BLOCK_SECONDS * rate)
            for frame in frames:
                yield from resampler.resample(frame)
            yield from resampler.resample(None)

    def _frames(self) -> Iterator[av.AudioFrame]:
        max_bad_packets = MAX_CONSECUTIVE_BAD_PACKETS if self._container.format.name in JOINABLE_CONTAINERS else 0
        num_bad_packets = 0
        num_samples = 0
        max_samples = MAX_MEAN_SAMPLES_PER_SECOND * (self._max_seconds + 1)
        for packet in self._container.demux(self._container.streams.audio[0]):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                num_bad_packets += 1
                if num_bad_packets > max_bad_packets:
                    raise
                continue
            num_bad_packets = 0
            for frame in frames:
                self.decoded_seconds += frame.samples / frame.sample_rate
                check_size("the audio", round(self.decoded_seconds, 1), self._max_seconds, "seconds")
                num_samples += frame.samples * frame.layout.nb_channels
                check_size("the audio", num_samples, max_samples, "samples in all its channels")
                yield frame


def decode_audio(data: bytes, rate: int) -> np.ndarray:
    """Return a media file's audio as mono float32 at `rate`. A few samples may resample to none."""
    with AudioFile(io.BytesIO(data), MAX_AUDIO_SECONDS) as audio:
        return np.concatenate([np.zeros(0, np.float32), *audio.blocks(rate)])


def _check_wav_is_whole(file: IO[bytes]) -> None:
    """Refuse a truncated WAV, which FFmpeg would accept. A streamed WAV declares 2 GiB or more, and passes."""
    size = file.seek(0, io.SEEK_END)
    if not size:
        raise InvalidInput("the audio is empty")
    file.seek(0)
    header = file.read(8)
    declared_bytes = int.from_bytes(header[4:], "little")
    if header.startswith(b"RIFF") and size < declared_bytes < 0x7F000000:
        raise InvalidInput(f"the audio file is truncated: it has {size} of {declared_bytes + 8} bytes")


@contextmanager
def _as_invalid_input() -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, ValueError, OSError, ZeroDivisionError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidInput(f"cannot decode the audio: it is damaged or not an audio file ({reason})") from None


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
    scaled = samples * PCM_PEAK
    scaled.clip(-PCM_PEAK, PCM_PEAK, out=scaled)
    return np.rint(scaled, out=scaled).astype("<i2").tobytes()
