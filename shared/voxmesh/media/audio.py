"""Decoding audio files to float samples, and converting float samples to 16-bit PCM."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import IO, Self

import av
import numpy as np
import soxr

from voxmesh.core.limits import MAX_AUDIO_SECONDS, MAX_FRAME_PIXELS, OUTPUT_RATE, check_audio_format, check_size
from voxmesh.errors import InvalidInput
from voxmesh.media.channels import fold_surround, mix_down
from voxmesh.media.mp4 import check_sample_tables, is_mp4

# Playlist and script formats are left out, since they make the demuxer open other files and hosts.
CONTAINERS = "wav,w64,aiff,caf,au,flac,mp3,aac,ogg,matroska,webm,amr,asf,avi,mpeg,mpegts,flv"
# Files in these containers may be joined end to end or cut anywhere, which leaves packets that are not audio.
JOINABLE_CONTAINERS = ("mp3", "aac", "ogg", "mpeg", "mpegts")
# These containers state their exact length, so truncation shows. Any other is a valid, shorter file when it is cut.
EXACT_LENGTH_CONTAINERS = ("flac", "mov", "matroska")
JOIN_HEADER = re.compile(rb"ID3|TAG|OpusHead|OpusTags|vorbis")  # such a packet marks a join, and is no damage
# These containers store their packets' times. For the others, the demuxer only estimates them.
TIMED_CONTAINERS = ("mov", "matroska", "mpeg", "ogg", "flac", "flv", "asf", "avi")
CHECKSUMMED_CONTAINERS = ("ogg", "flac")  # their demuxers skip damage, so that it shows only as a gap
MIN_GAP_SECONDS = 0.1  # a smaller step in the timestamps is jitter
MIN_SKIPPED_SECONDS = 0.05  # the same for checksummed containers, where a lost frame may be shorter than that
CLOCK_RESET_SECONDS = 300  # in a joinable container, a larger step starts another recording
SILENT_FRAME_SAMPLES = 2**14
FREE_BAD_PACKETS = 1024  # a file may have these, and BAD_PACKETS_PER_SECOND more for each second
BAD_PACKETS_PER_SECOND = 50
UNREADABLE_MERGE_SECONDS = 1  # damaged pieces this close together are reported as one
# Silence compresses to almost nothing, so a file's size does not bound the work of decoding it.
MAX_MEAN_SAMPLES_PER_SECOND = 8 * 48_000  # in all channels, over the longest length that is allowed
FREE_FORMAT_CHANGES = 16  # each costs a new resampler; a file may have these, and one more for each second
BLOCK_SECONDS = 2
PCM_PEAK = np.float32(32767)


def open_media(file: IO[bytes]) -> av.container.InputContainer:
    options = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none"}
    options["max_probe_packets"] = "1"  # otherwise FFmpeg spends 6 ms looking for compressed audio inside PCM
    options["max_size"] = "65536"  # of a WAV's packets, since each costs time in Python
    options |= {"skip_frame": "all", "max_pixels": str(MAX_FRAME_PIXELS)}  # probing would decode a video's frames
    if is_mp4(file):
        check_sample_tables(file)
        options["format_whitelist"] += ",mov"  # only a file that was checked may reach this demuxer
    file.seek(0)
    return av.open(file, "r", options=options, metadata_errors="ignore")


class AudioFile:
    """A media file's audio, decoded as it is read. The constructor refuses a file whose header shows it to be bad.

    The audio keeps the container's times: a late start, a gap and a damaged packet all become silence.
    `track` counts the sound tracks from 1, and 0 is the default one.
    """

    def __init__(self, file: IO[bytes], max_seconds: int, track: int = 0) -> None:
        self._max_seconds = max_seconds
        self.decoded_seconds = 0.0
        self.unreadable: list[tuple[float, float]] = []  # the start and end of each damaged piece so far, in seconds
        _check_wav_is_whole(file)
        with _as_invalid_input():
            self._container = open_media(file)
            self._track_index = _choose_track(self._container, track)
            self.stated_seconds = (self._container.duration or 0) / av.time_base
            self._start_seconds = (self._container.start_time or 0) / av.time_base
            if self._container.format.name.startswith("matroska"):  # it states the time of its end
                self.stated_seconds = max(0, self.stated_seconds - self._start_seconds)
            if self.stated_seconds > max_seconds:  # the header may hold only a poor estimate
                self.stated_seconds = self._count_seconds()
                self._container.close()
                self._container = open_media(file)
            codec = self._container.streams.audio[self._track_index].codec_context
            if codec and codec.sample_rate and codec.layout.nb_channels:  # otherwise only the frames tell
                check_audio_format(codec.sample_rate, codec.layout.nb_channels)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._container.close()

    def blocks(self, rate: int) -> Iterator[np.ndarray]:
        """Yield the audio as mono float32 at `rate`, in blocks of up to BLOCK_SECONDS."""
        return map(mix_down, self.channel_blocks(rate))

    def channel_blocks(self, rate: int) -> Iterator[np.ndarray]:
        """Like `blocks`, but each is [channels, samples]. Surround sound comes as one channel."""
        with _as_invalid_input():
            for frame in self._resampled_frames(rate):
                samples = frame.to_ndarray()
                if not np.isfinite(samples).all():
                    raise InvalidInput("the audio holds NaN or infinity")
                yield fold_surround(samples, [channel.name for channel in frame.layout.channels])
        container = self._container
        has_exact_length = len(container.streams) == 1 and container.format.name.startswith(EXACT_LENGTH_CONTAINERS)
        if has_exact_length and self.decoded_seconds < 0.9 * self.stated_seconds - 0.2:
            lengths = f"{self.decoded_seconds:.1f} of {self.stated_seconds:.1f}"
            raise InvalidInput(f"the audio file is truncated: it has {lengths} seconds")
        if not self.decoded_seconds:
            raise InvalidInput("the audio is empty")

    def find_damage(self) -> list[tuple[float, float]]:
        """Decode the whole file for its `unreadable` pieces alone."""
        with _as_invalid_input():
            for _ in self._frames():
                pass
        return self.unreadable

    def _count_seconds(self) -> float:
        """Add up the packets' durations, without decoding them."""
        seconds = 0.0
        for packet in self._container.demux(audio=self._track_index):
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
        num_samples = 0
        max_samples = MAX_MEAN_SAMPLES_PER_SECOND * (self._max_seconds + 1)
        for frame in self._frames_with_gaps_filled():
            self.decoded_seconds += frame.samples / frame.sample_rate
            check_size("the audio", round(self.decoded_seconds, 1), self._max_seconds, "seconds")
            num_samples += frame.samples * frame.layout.nb_channels
            check_size("the audio", num_samples, max_samples, "samples in all its channels")
            yield frame

    def _frames_with_gaps_filled(self) -> Iterator[av.AudioFrame]:
        is_timed = self._container.format.name.startswith(TIMED_CONTAINERS)
        is_joinable = self._container.format.name in JOINABLE_CONTAINERS
        is_checksummed = self._container.format.name in CHECKSUMMED_CONTAINERS
        min_gap_seconds = MIN_SKIPPED_SECONDS if is_checksummed else MIN_GAP_SECONDS
        origin_seconds = self._start_seconds
        for frame, gap_seconds in self._readable_frames():
            if is_timed and frame.time is not None:
                step_seconds = frame.time - origin_seconds - self.decoded_seconds
                if step_seconds < -1 or (is_joinable and step_seconds > CLOCK_RESET_SECONDS):
                    origin_seconds += step_seconds
                elif step_seconds > min_gap_seconds:
                    gap_seconds = step_seconds
                    if is_checksummed:
                        self._note_unreadable(self.decoded_seconds, self.decoded_seconds + gap_seconds)
            if gap_seconds:
                check_size("the audio", int(self.decoded_seconds + gap_seconds), self._max_seconds, "seconds")
                yield from _silence_like(frame, gap_seconds)
            yield frame

    def _readable_frames(self) -> Iterator[tuple[av.AudioFrame, float]]:
        """Yield each frame with the seconds that damaged packets took just before it."""
        is_joinable = self._container.format.name in JOINABLE_CONTAINERS
        last_error = None
        num_bad_packets = 0
        lost_seconds = 0.0
        for packet in self._packets():
            try:
                frames = packet.decode()
            except av.FFmpegError as error:
                last_error = error
                num_bad_packets += 1
                if num_bad_packets > FREE_BAD_PACKETS + BAD_PACKETS_PER_SECOND * self.decoded_seconds:
                    raise
                if not is_joinable or (self.decoded_seconds and not JOIN_HEADER.search(bytes(packet))):
                    lost_seconds += max(0, packet.duration or 0) * float(packet.time_base or 0)
                    self._note_unreadable(self.decoded_seconds, self.decoded_seconds + lost_seconds)
                continue
            for frame in frames:
                yield frame, lost_seconds
                lost_seconds = 0
        if last_error and not self.decoded_seconds:
            raise last_error

    def _packets(self) -> Iterator[av.Packet]:
        """A demuxer of raw frames stops at a damaged header, and finds the next frame if it is asked again."""
        for _ in range(FREE_BAD_PACKETS if self._container.format.name in JOINABLE_CONTAINERS else 0):
            try:
                yield from self._container.demux(audio=self._track_index)
                return
            except av.InvalidDataError:
                self._note_unreadable(self.decoded_seconds, self.decoded_seconds)
        yield from self._container.demux(audio=self._track_index)

    def _note_unreadable(self, start_seconds: float, end_seconds: float) -> None:
        if self.unreadable and start_seconds < self.unreadable[-1][1] + UNREADABLE_MERGE_SECONDS:
            start_seconds, _ = self.unreadable.pop()
        self.unreadable.append((round(start_seconds, 3), round(end_seconds, 3)))


def _choose_track(container: av.container.InputContainer, track: int) -> int:
    """Return an index among the audio streams."""
    streams = container.streams.audio
    if not streams:
        raise InvalidInput("the file has no audio track")
    if not 0 <= track <= len(streams):
        raise InvalidInput(f"track: the file has no sound track {track}, as it has only {len(streams)}")
    defaults = (index for index, stream in enumerate(streams) if stream.disposition & av.stream.Disposition.default)
    return track - 1 if track else next(defaults, 0)


def _silence_like(frame: av.AudioFrame, seconds: float) -> Iterator[av.AudioFrame]:
    """Yield silence in the frame's own format, in short frames, so that a long gap takes no memory."""
    zero = b"\x80" if frame.format.name.startswith("u8") else b"\0"
    for num_left in range(round(seconds * frame.sample_rate), 0, -SILENT_FRAME_SAMPLES):
        silence = av.AudioFrame(frame.format.name, frame.layout, min(num_left, SILENT_FRAME_SAMPLES))
        silence.sample_rate = frame.sample_rate
        for plane in silence.planes:
            plane.update(zero * plane.buffer_size)
        yield silence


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
