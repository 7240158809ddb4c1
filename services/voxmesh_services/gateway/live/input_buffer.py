"""A caller's audio, and where the voice-activity model finds speech in it."""

from typing import Literal, NamedTuple

import numpy as np
import soxr

from voxmesh.core.limits import MAX_TURN_SECONDS, OUTPUT_RATE, check_size
from voxmesh.media.formats import make_encoder
from voxmesh.media.vad import FRAME_MS, FRAME_SAMPLES, RATE, Vad
from voxmesh.v1.live_pb2 import TurnDetection
from voxmesh_services.gateway.live.endpointing import is_semantic

DEFAULTS = TurnDetection(threshold=0.5, prefix_padding_ms=300)
ONSET_MS = 64  # a turn starts after this much speech, so that a click starts none
PAUSE_MS = 96  # after this much silence the turn may be over, and its clip ends there
SEMANTIC_PAUSE_MS = 32  # semantic detection pauses sooner, since it need not wait for a long silence
SILENCE_FRACTION = 0.7  # a frame under this fraction of the threshold is silent
KEPT_SILENCE_MS = 30_000  # a client may commit its audio even though turns are detected
NO_SAMPLES = np.zeros(0, np.float32)
# These are mean squares of samples.
MAX_NOISE_FLOOR_POWER = 1e-5  # -50 dB; over louder noise the model runs on every frame
DITHER_POWER = 1e-9
NOISE_FLOOR_MARGIN = 2  # 3 dB
NOISE_FLOOR_FRAMES = 16

SpeechTransition = Literal["started", "paused", "resumed"]


class TurnAudio(NamedTuple):
    """The audio of a turn that has ended."""

    start_ms: float
    pcm: bytes
    end_ms: float


def to_samples(pcm: bytes) -> np.ndarray:
    return np.frombuffer(pcm, "<i2") * np.float32(1 / 32768)


class NoiseFloor:
    """The level of quiet background noise. Audio that is no louder holds no speech, so the model can skip it."""

    def __init__(self) -> None:
        self._num_silent_frames = 0
        self._power = 0.0

    def is_background(self, samples: np.ndarray) -> bool:
        is_known = self._num_silent_frames >= NOISE_FLOOR_FRAMES and self._power < MAX_NOISE_FLOOR_POWER
        return is_known and _power(samples) <= NOISE_FLOOR_MARGIN * self._power + DITHER_POWER

    def observe(self, samples: np.ndarray, is_silent: bool) -> None:
        """Update the estimate from audio that the model has classified. It falls at once, and rises slowly."""
        power = _power(samples)
        if is_silent and self._num_silent_frames:
            self._power = min(power, 1.05 * self._power + DITHER_POWER)
        else:
            self._power = power
        self._num_silent_frames = self._num_silent_frames + len(samples) // FRAME_SAMPLES if is_silent else 0


def _power(samples: np.ndarray) -> float:
    return float(samples @ samples) / len(samples)


class InputBuffer:
    """Times are milliseconds of input. `append` whole samples, and `step` with each frame's probability of speech."""

    def __init__(self) -> None:
        self.rules = DEFAULTS
        self.rate = 0
        self.num_bytes = 0  # all the input so far
        self._pcm = bytearray()  # what is not yet in a turn
        self._pcm_start_ms = 0.0
        self.configure(TurnDetection(), OUTPUT_RATE)

    def configure(self, rules: TurnDetection, rate: int) -> bool:
        """Return whether the change dropped the buffered audio."""
        drops_audio = (rate, rules.off) != (self.rate, self.rules.off)
        if drops_audio:
            self._pcm_start_ms = self.now_ms = self.end_ms if self.rate else 0.0
            self._pcm = bytearray()
            self.rate = rate
            self._resampler = soxr.ResampleStream(rate, RATE, 1, quality="QQ")  # higher qualities add delay
            self._unresampled = b""
            self._partial_frame = NO_SAMPLES
            self.vad = Vad()
            self.noise_floor = NoiseFloor()
            self.clear()
        self.rules = TurnDetection()
        self.rules.MergeFrom(DEFAULTS)
        self.rules.MergeFrom(rules)
        self._pause_after_ms = SEMANTIC_PAUSE_MS if is_semantic(rules) else PAUSE_MS
        return drops_audio

    @property
    def end_ms(self) -> float:
        """The end of the input. `now_ms` lags it by the frames that have not been through `step`."""
        return self._pcm_start_ms + len(self._pcm) * 500 / self.rate

    @property
    def is_at_onset(self) -> bool:
        """Whether the last frame was speech, though too little so far to start a turn."""
        return not self.speaking and self._speech_ms > 0

    def start_at(self, ms: float) -> None:
        """Set the clock, before any audio is appended."""
        self._pcm_start_ms = self.now_ms = self.start_ms = ms

    @property
    def num_open_bytes(self) -> int:
        """The number of trailing bytes that are or may become part of a turn."""
        is_open = self.speaking or self.rules.off
        start_ms = self.start_ms if is_open else self.now_ms - ONSET_MS - self.rules.prefix_padding_ms
        return len(self._pcm) - self._offset(start_ms)

    def _offset(self, ms: float) -> int:
        return min(max(0, 2 * round((ms - self._pcm_start_ms) * self.rate / 1000)), len(self._pcm))

    def _drop(self, until_ms: float) -> None:
        offset = self._offset(until_ms)
        del self._pcm[:offset]
        self._pcm_start_ms += offset * 500 / self.rate

    def clear(self, until_ms: float | None = None) -> None:
        self._drop(self.end_ms if until_ms is None else until_ms)
        self.speaking = False
        self.start_ms = self._pcm_start_ms
        self.pause_ms = 0.0  # when the pause was found, while it lasts
        self.silence_ms = 0
        self._speech_ms = 0

    def take(self) -> TurnAudio:
        """End the turn, and keep the audio after `now_ms`."""
        start_ms = self.start_ms
        pcm = self.pcm(start_ms, self.now_ms)
        self.clear(self.now_ms)
        return TurnAudio(start_ms, pcm, self._pcm_start_ms)

    def put_back(self, audio: TurnAudio) -> bool:
        """Make the last turn the start of this one, unless some of the audio between them is gone."""
        if audio.end_ms != self._pcm_start_ms:
            return False
        self._pcm[:0] = audio.pcm
        self._pcm_start_ms -= len(audio.pcm) * 500 / self.rate
        self.start_ms = self._pcm_start_ms
        return True

    def pcm(self, start_ms: float, end_ms: float) -> bytes:
        return bytes(self._pcm[self._offset(start_ms) : self._offset(end_ms)])

    def clip(self, start_ms: float, end_ms: float) -> bytes:
        """Return a WAV file, or no bytes if there is no audio."""
        pcm = self.pcm(start_ms, end_ms)
        return pcm and make_encoder("wav", self.rate).encode(pcm, last=True)

    def check_turn_length(self, num_new_bytes: int) -> None:
        held = len(self._pcm) if self.rules.off else 0
        check_size("the turn", (held + num_new_bytes) / 2 / self.rate, MAX_TURN_SECONDS, "seconds")

    def try_defer(self, pcm: bytes, min_batch_ms: float) -> bool:
        """A fast path of `append`, for audio that would yield no frames yet. Return whether it took them."""
        size = len(pcm)
        if (len(self._unresampled) + size) * 500 >= min_batch_ms * self.rate or self.rules.off:
            return False
        self.num_bytes += size
        self._pcm += pcm
        self._unresampled += pcm
        return True

    def append(self, pcm: bytes, min_batch_ms: float = 0) -> np.ndarray:
        """Return the new whole frames for `vad`, if turns are detected and that much input has gathered."""
        self.num_bytes += len(pcm)
        self._pcm += pcm
        if self.rules.off:
            return NO_SAMPLES
        self._unresampled += pcm
        if len(self._unresampled) * 500 < min_batch_ms * self.rate:
            return NO_SAMPLES
        if not self.speaking and self.now_ms - self._pcm_start_ms > KEPT_SILENCE_MS + 1000:
            self._drop(self.now_ms - KEPT_SILENCE_MS)
            self.start_ms = self._pcm_start_ms
        samples = np.concatenate(
            [self._partial_frame, self._resample(to_samples(self._unresampled), min_batch_ms >= FRAME_MS)]
        )
        self._unresampled = b""
        whole = len(samples) // FRAME_SAMPLES * FRAME_SAMPLES
        self._partial_frame = samples[whole:]
        return samples[:whole]

    def _resample(self, samples: np.ndarray, may_skip: bool) -> np.ndarray:
        """The model would skip background noise, so zeros can stand for it if they keep the clock exact."""
        num_resampled, remainder = divmod(len(samples) * RATE, self.rate)
        if may_skip and not (remainder or self.speaking) and self.noise_floor.is_background(samples):
            return np.zeros(num_resampled, np.float32)
        return self._resampler.resample_chunk(samples)

    def step(self, speech_prob: float) -> SpeechTransition | None:
        rules = self.rules
        self.now_ms += FRAME_MS
        is_speech = speech_prob >= rules.threshold
        if not self.speaking:
            self._speech_ms = self._speech_ms + FRAME_MS if is_speech else 0
            if self._speech_ms < ONSET_MS:
                return None
            self.start_ms = max(self._pcm_start_ms, self.now_ms - ONSET_MS - rules.prefix_padding_ms)
            self.speaking = True
            return "started"
        if is_speech:
            was_paused = self.pause_ms > 0
            self.silence_ms = 0
            self.pause_ms = 0
            return "resumed" if was_paused else None
        if self.silence_ms or speech_prob < SILENCE_FRACTION * rules.threshold:
            self.silence_ms += FRAME_MS
        if self.silence_ms >= self._pause_after_ms and not self.pause_ms:
            self.pause_ms = self.now_ms
            return "paused"
        return None
