"""A caller's audio on its way to turn detection: keypad tones are found, and our echo and noise are removed."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import soxr
from pywebrtc_audio import AudioProcessor

from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.media.dtmf import DtmfDetector
from voxmesh.media.echo import EchoCanceller
from voxmesh.scheduling.playback import PlaybackClock
from voxmesh_services.gateway.live.input_buffer import to_samples

NOISE_REDUCTION_LEVELS = {"near_field": 1, "far_field": 2}  # WebRTC's levels, which take off 12 and 18 dB
MAX_REFERENCE_SECONDS = 150
STALE_REFERENCE_SECONDS = 3.0  # the microphone was off, if it has not reached audio that ended this long ago
STOP_SECONDS = 0.2  # a player that is told to stop may play this much more
# Input is live while it keeps coming, no faster than this many times real time.
MAX_LIVE_SPEED = 1.25
MAX_LIVE_BURST_SECONDS = 1.0
MAX_LIVE_GAP_SECONDS = 0.5


class EchoReference:
    """The audio that was sent to the client and that its microphone has not reached yet, at the microphone's rate."""

    def __init__(self, rate: int) -> None:
        self._rate = rate
        self.pcm = bytearray()
        self._clock = PlaybackClock()
        self._resampler: soxr.ResampleStream | None = None
        self._source_rate = 0

    def add(self, pcm: bytes, rate: int) -> bool:
        """Return whether the player had run dry."""
        self.drop_if_stale()
        if not self._clock.ends_at:
            self.pcm.clear()
        was_dry = not self.pcm
        self._clock.add_audio(time.monotonic(), len(pcm) / 2 / rate)
        if rate != self._rate:
            if not self._resampler or rate != self._source_rate:
                self._resampler = soxr.ResampleStream(rate, self._rate, 1, "int16", "LQ")
                self._source_rate = rate
            pcm = self._resampler.resample_chunk(np.frombuffer(pcm, "<i2")).tobytes()
        if len(self.pcm) < 2 * self._rate * MAX_REFERENCE_SECONDS:
            self.pcm += pcm
        return was_dry

    def drop_if_stale(self) -> None:
        if self._clock.underrun_seconds(time.monotonic()) > STALE_REFERENCE_SECONDS:
            self.pcm.clear()

    def stop(self) -> None:
        del self.pcm[2 * int(STOP_SECONDS * self._rate) :]
        self._clock = PlaybackClock()

    def take(self, num_samples: int) -> np.ndarray:
        pcm = bytes(self.pcm[: 2 * num_samples])
        del self.pcm[: 2 * num_samples]
        return to_samples(pcm.ljust(2 * num_samples, b"\0"))


class Microphone:
    """Every byte that goes into `process` comes out of it or of `flush`, so times in the input stay as they are."""

    def __init__(self, on_key: Callable[[str], None]) -> None:
        self._on_key = on_key
        self._rate = 0
        self._noise_reduction = ""
        self._arrivals = PlaybackClock()
        self.configure(OUTPUT_RATE, "")

    def configure(self, rate: int, noise_reduction: str) -> None:
        """A new rate drops the audio that is held."""
        if (rate, noise_reduction) != (self._rate, self._noise_reduction):
            level = NOISE_REDUCTION_LEVELS.get(noise_reduction)
            self._suppressor = AudioProcessor(rate, noise_suppression=True, ns_level=level) if level else None
            self._noise_reduction = noise_reduction
        if rate != self._rate:
            self._rate = rate
            self._keypad = DtmfDetector(rate)
            self._canceller = EchoCanceller(rate)
            self._reference = EchoReference(rate)
            self._odd_byte = b""
            self._partial_block = b""

    @property
    def num_held_bytes(self) -> int:
        return 2 * self._canceller.num_held_samples + len(self._partial_block) + len(self._odd_byte)

    @property
    def is_live(self) -> bool:
        """Whether audio is arriving as it is recorded, and not from a file or only while a button is pressed."""
        return -MAX_LIVE_GAP_SECONDS < self._arrivals.ends_at - time.monotonic() < MAX_LIVE_BURST_SECONDS

    def on_played(self, pcm: bytes, rate: int) -> None:
        if self._reference.add(pcm, rate):
            self._canceller.restart_playback()

    def on_player_stopped(self) -> None:
        self._reference.stop()

    def process(self, pcm: bytes) -> bytes:
        """Return the next cleaned audio, which may lag the input."""
        self._arrivals.add_audio(time.monotonic(), len(pcm) / 2 / self._rate / MAX_LIVE_SPEED)
        if self._odd_byte or len(pcm) % 2:
            pcm = self._odd_byte + pcm
            whole = len(pcm) // 2 * 2
            pcm, self._odd_byte = pcm[:whole], pcm[whole:]
        for key in self._keypad.push(np.frombuffer(pcm, "<i2")):
            self._on_key(key)
        pcm = self._partial_block + pcm
        self._partial_block = b""
        if self._reference.pcm:
            self._reference.drop_if_stale()
        may_echo = self._reference.pcm or not self._canceller.is_idle
        if not (may_echo or self._suppressor):
            return pcm
        size = self._canceller.block_samples
        whole = len(pcm) - len(pcm) % (2 * size)
        self._partial_block = pcm[whole:]
        blocks = list(to_samples(pcm[:whole]).reshape(-1, size))
        if may_echo:
            blocks = [out for block in blocks for out in self._canceller.process(block, self._reference.take(size))]
        return self._denoised_pcm(blocks)

    def release_held(self) -> bytes:
        """Return the audio that is waiting for evidence of an echo."""
        return self._denoised_pcm(self._canceller.flush())

    def flush(self) -> bytes:
        """Return all the whole samples that are held."""
        pcm = self.release_held() + self._partial_block
        self._reference.take(len(self._partial_block) // 2)
        self._partial_block = b""
        return pcm

    def _denoised_pcm(self, blocks: Sequence[np.ndarray]) -> bytes:
        if not blocks:
            return b""
        samples = np.concatenate(blocks)
        if self._suppressor and samples.any():
            samples = self._suppressor.process(samples)
        return (samples * 32768).clip(-32768, 32767).astype("<i2").tobytes()
