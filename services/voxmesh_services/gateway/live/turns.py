"""Finding turns in a stream of audio, with the Silero voice-activity model."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import soxr

from voxmesh.core.limits import MAX_TURN_SECONDS, OUTPUT_RATE, check_size
from voxmesh.media.formats import make_encoder
from voxmesh.media.vad import FRAME_MS, FRAME_SAMPLES, RATE, Vad
from voxmesh.v1.live_pb2 import TurnDetection

DEFAULTS = TurnDetection(threshold=0.5, prefix_padding_ms=300, silence_duration_ms=500)
ONSET_MS = 64  # of speech, so that a click starts no turn
PAUSE_MS = 96  # of silence, after which the turn may be over. Its clip ends here.
SILENCE_SHARE = 0.7  # of the threshold, under which a frame is silent
KEPT_SILENCE_MS = 30_000  # for a client that commits although turns are detected

Change = Literal["started", "paused", "resumed", "stopped"]


class Turns:
    """Times are milliseconds of input. Give each piece to `append` and `listen`, and the chances to `changes`."""

    def __init__(self) -> None:
        self.rules = DEFAULTS
        self.rate = 0
        self._pcm, self._pcm_start_ms = bytearray(), 0.0  # what is not yet in a turn
        self.configure(TurnDetection(), OUTPUT_RATE)

    def configure(self, rules: TurnDetection, rate: int) -> None:
        if (rate, rules.off) != (self.rate, self.rules.off):
            self._pcm_start_ms = self.now_ms = self._end_ms if self.rate else 0.0
            self._pcm = bytearray()
            self.rate = rate
            self._resampler = soxr.ResampleStream(rate, RATE, 1, quality="QQ")  # the others hold samples back
            self._samples = np.zeros(0, np.float32)
            self._vad = Vad()
            self._odd_byte = b""
            self.clear()
        self.rules = TurnDetection()
        self.rules.MergeFrom(DEFAULTS)
        self.rules.MergeFrom(rules)

    @property
    def _end_ms(self) -> float:
        return self._pcm_start_ms + len(self._pcm) * 500 / self.rate

    def _offset(self, ms: float) -> int:
        return min(max(0, 2 * round((ms - self._pcm_start_ms) * self.rate / 1000)), len(self._pcm))

    def _drop(self, until_ms: float) -> None:
        del self._pcm[: (offset := self._offset(until_ms))]
        self._pcm_start_ms += offset * 500 / self.rate

    def clear(self, until_ms: float | None = None) -> None:
        self._drop(self._end_ms if until_ms is None else until_ms)
        self.speaking, self.start_ms, self.pause_ms, self._run_ms = False, self._pcm_start_ms, 0.0, 0

    def clip(self, whole: bool = False) -> bytes:
        """A WAV file of the turn up to its pause, or of all that is held. Empty if there is no audio."""
        start = self._offset(self.start_ms) if self.speaking else 0
        pcm = bytes(self._pcm[start : None if whole or not self.pause_ms else self._offset(self.pause_ms)])
        return pcm and make_encoder("wav", self.rate).encode(pcm, last=True)

    def check_room(self, pcm: bytes) -> None:
        held = len(self._pcm) if self.rules.off else 0
        check_size("the turn", (held + len(pcm)) / 2 / self.rate, MAX_TURN_SECONDS, "seconds")

    def append(self, pcm: bytes) -> bytes:
        """Returns the whole samples."""
        pcm = self._odd_byte + pcm
        pcm, self._odd_byte = pcm[: len(pcm) & ~1], pcm[len(pcm) & ~1 :]
        self._pcm += pcm
        return pcm

    def listen(self, pcm: bytes) -> list[float]:
        """The chance of speech in each new frame. It may run on another thread."""
        fresh = self._resampler.resample_chunk(np.frombuffer(pcm, "<i2").astype(np.float32) / 32768)
        samples = np.concatenate([self._samples, fresh])
        whole = len(samples) // FRAME_SAMPLES * FRAME_SAMPLES
        self._samples = samples[whole:]
        return self._vad.speech_probs(samples[:whole]).tolist()

    def changes(self, chances: list[float]) -> Iterator[Change]:
        """After "stopped", the caller takes the clip and clears up to `now_ms`."""
        rules = self.rules
        for chance in chances:
            self.now_ms += FRAME_MS
            speech = chance >= rules.threshold
            if not self.speaking:
                self._run_ms = self._run_ms + FRAME_MS if speech else 0
                if self._run_ms >= ONSET_MS:
                    self.start_ms = max(self._pcm_start_ms, self.now_ms - ONSET_MS - rules.prefix_padding_ms)
                    self.speaking = True
                    self._run_ms = 0
                    yield "started"
                continue
            if speech:
                self._run_ms, paused, self.pause_ms = 0, self.pause_ms, 0
                if paused:
                    yield "resumed"
            elif self._run_ms or chance < SILENCE_SHARE * rules.threshold:
                self._run_ms += FRAME_MS
            if (
                self._run_ms >= max(1, rules.silence_duration_ms)
                or self.now_ms - self.start_ms > 1000 * MAX_TURN_SECONDS
            ):
                yield "stopped"
            elif self._run_ms >= PAUSE_MS and not self.pause_ms:
                self.pause_ms = self.now_ms
                yield "paused"
        if not self.speaking:
            self._drop(self.now_ms - KEPT_SILENCE_MS)
