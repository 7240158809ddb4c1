"""A call's two audio tracks."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
from aiortc import MediaStreamTrack
from av import AudioFrame, AudioResampler

TRACK_RATE = 48_000
FRAME_SAMPLES = TRACK_RATE // 50
MAX_BUFFERED_SECONDS = 60
MAX_GAP_SECONDS = 1.0


def _mono_frame(pcm: bytes, rate: int) -> AudioFrame:
    frame = AudioFrame.from_ndarray(np.frombuffer(pcm, "<i2")[None], format="s16", layout="mono")
    frame.sample_rate = rate
    return frame


def _pcm_of(frames: list[AudioFrame]) -> bytes:
    return b"".join(frame.to_ndarray().tobytes() for frame in frames)


class InputAudio:
    """Turns decoded frames into mono PCM. Lost packets become silence, so that pauses keep their length."""

    def __init__(self) -> None:
        self._conversion: tuple[int, str, int] | None = None
        self._resampler = AudioResampler()
        self._end_seconds: float | None = None

    def to_pcm(self, frame: AudioFrame, rate: int) -> bytes:
        if self._conversion != (conversion := (frame.sample_rate, frame.layout.name, rate)):
            self._conversion = conversion
            self._resampler = AudioResampler("s16", "mono", rate)
        assert frame.time is not None
        gap_seconds = 0.0 if self._end_seconds is None else frame.time - self._end_seconds
        self._end_seconds = frame.time + frame.samples / frame.sample_rate
        silence = bytes(2 * round(rate * min(max(gap_seconds, 0), MAX_GAP_SECONDS)))
        return silence + _pcm_of(self._resampler.resample(frame))


@dataclass(eq=False)
class BufferedReply:
    response_id: str
    item_id: str
    resampler: AudioResampler = field(default_factory=lambda: AudioResampler("s16", "mono", TRACK_RATE))
    pcm: bytearray = field(default_factory=bytearray)  # what is still to be played
    played_samples: int = 0
    is_complete: bool = False

    @property
    def played_ms(self) -> int:
        return 1000 * self.played_samples // TRACK_RATE


class OutputAudioBuffer(MediaStreamTrack):
    """Replies are made faster than they are spoken. This track plays them in real time, with silence in between."""

    kind = "audio"

    def __init__(self) -> None:
        super().__init__()
        self.notify: Callable[[str, str], None] = lambda change, response_id: None  # a reply has started or stopped
        self.replies: deque[BufferedReply] = deque()
        self._played = asyncio.Event()
        self._started_at: float | None = None
        self._num_sent_samples = 0

    def append(self, response_id: str, item_id: str, pcm: bytes, rate: int) -> None:
        if not self.replies or self.replies[-1].response_id != response_id:
            self.replies.append(BufferedReply(response_id, item_id))
        reply = self.replies[-1]
        reply.pcm += _pcm_of(reply.resampler.resample(_mono_frame(pcm, rate)))

    def finish(self, response_id: str) -> None:
        if self.replies and (reply := self.replies[-1]).response_id == response_id:
            reply.pcm += _pcm_of(reply.resampler.resample(None))
            reply.is_complete = True

    def clear(self) -> list[BufferedReply]:
        """Stop at once, and return the replies that were cut."""
        replies = list(self.replies)
        self.replies.clear()
        self._played.set()
        return replies

    async def wait_for_room(self) -> None:
        while sum(len(reply.pcm) for reply in self.replies) > 2 * TRACK_RATE * MAX_BUFFERED_SECONDS:
            self._played.clear()
            await self._played.wait()

    async def recv(self) -> AudioFrame:
        self._started_at = self._started_at or time.monotonic()
        await asyncio.sleep(self._started_at + self._num_sent_samples / TRACK_RATE - time.monotonic())
        frame = _mono_frame(self._take_frame().ljust(2 * FRAME_SAMPLES, b"\0"), TRACK_RATE)
        frame.pts = self._num_sent_samples
        frame.time_base = Fraction(1, TRACK_RATE)
        self._num_sent_samples += FRAME_SAMPLES
        return frame

    def _take_frame(self) -> bytes:
        if not self.replies:
            return b""
        reply = self.replies[0]
        if len(reply.pcm) < 2 * FRAME_SAMPLES and not reply.is_complete:
            return b""
        if not reply.played_samples:
            self.notify("started", reply.response_id)
        pcm = bytes(reply.pcm[: 2 * FRAME_SAMPLES])
        del reply.pcm[: len(pcm)]
        reply.played_samples += len(pcm) // 2
        if reply.is_complete and not reply.pcm:
            self.replies.popleft()
            self.notify("stopped", reply.response_id)
        self._played.set()
        return pcm
