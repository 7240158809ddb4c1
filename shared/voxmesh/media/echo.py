"""Removing the echo of our own audio from a caller's microphone.

WebRTC's AEC3 does the cancelling. Alone it leaks until it has found the delay, which changes with every reply, and it
damps a caller whose line has no echo. So cross-correlation first finds whether there is an echo, and how late it is.
A line without one gets its samples back unchanged.
"""

from collections import deque

import numpy as np
from pywebrtc_audio import AudioProcessor

# Lengths are in blocks of 20 ms. Powers are a block's mean square, and gains are ratios of powers.
MAX_DELAY_BLOCKS = 50  # from sending a sample to receiving its echo
MIN_DELAY_SECONDS = 0.005  # our audio that is back sooner was not played, but sent to us as a clip
WINDOW_BLOCKS = 25  # this much of the microphone is correlated with the reference
HISTORY_BLOCKS = MAX_DELAY_BLOCKS + WINDOW_BLOCKS
MAX_HELD_BLOCKS = 16  # a sound that might be an echo waits this long for the evidence
SEARCH_INTERVAL_BLOCKS = 4
TRACKING_INTERVAL_BLOCKS = 12  # once the delay is known
EARLY_BLOCKS = 2  # an echo may come this much sooner than the delay says,
REVERB_BLOCKS = 10  # and ring on for this long
HANGOVER_BLOCKS = 15  # the gate stays open this long after the caller was last heard
SILENT_POWER = 1e-8
LOUD_POWER = 1e-3  # a reference of this power would show an echo, if there were one
INITIAL_GAIN = 0.125  # until the line has been measured, the echo may be as loud as -9 dB
MIN_GAIN = 1e-5  # a line that returns less than -50 dB has no echo
GAIN_MARGIN = 4
GAIN_RISE = 1.25  # the estimate rises slowly, since the caller's own voice inflates it
RESIDUAL_FRACTION = 0.25  # AEC3's output is the caller's voice if it exceeds this fraction of the echo's power
MIN_UNCANCELLED_BLOCKS = 5  # for this long, since AEC3 sometimes lets a consonant through
MASKING_RATIO = 4  # a caller who is this much louder than the echo is heard as they are
CORRELATION_RATE = 8000
CORRELATION_HERTZ = (200, 3400)
MIN_PEAK_DEVIATIONS = 7


def power_of(samples: np.ndarray) -> float:
    return float(np.square(samples).mean())


def find_delay(microphone: np.ndarray, reference: np.ndarray, rate: int) -> int | None:
    """Return by how many samples the microphone lags the longer reference, by GCC-PHAT. Both end at the same moment."""
    step = max(1, rate // CORRELATION_RATE)
    near, far = (x[len(x) % step :].reshape(-1, step).mean(1) for x in (microphone, reference))
    size = 1 << len(far).bit_length()
    taper = np.hanning(len(near)).astype(np.float32) ** 0.25  # the abrupt ends would correlate with each other
    spectrum = np.fft.rfft(far, size) * np.fft.rfft(near * taper, size).conj()
    low, high = (hertz * size * step // rate for hertz in CORRELATION_HERTZ)
    whitened = np.zeros_like(spectrum)
    whitened[low:high] = spectrum[low:high] / (np.abs(spectrum[low:high]) + 1e-12)
    by_delay = np.abs(np.fft.irfft(whitened, size)[len(far) - len(near) :: -1])
    delay = int(by_delay.argmax())
    # Chance correlations are larger near the lags at which loud passages meet, so the peak is compared with its own.
    reach = rate // step // 20
    deviation = np.sqrt(power_of(by_delay[max(0, delay - reach) : delay + reach]))
    return delay * step if by_delay[delay] > MIN_PEAK_DEVIATIONS * deviation else None


def _shift_in(history: np.ndarray, values: np.ndarray | list[float]) -> None:
    history[: -len(values)] = history[len(values) :]
    history[-len(values) :] = values


class EchoCanceller:
    """Give `process` each block of the microphone, with the block of our audio that was due to play at that time."""

    def __init__(self, rate: int) -> None:
        self._rate = rate
        self.block_samples = 2 * (rate // 100)
        self._microphone = np.zeros(WINDOW_BLOCKS * self.block_samples, np.float32)
        self._reference = np.zeros(HISTORY_BLOCKS * self.block_samples, np.float32)
        self._microphone_powers = np.zeros(HISTORY_BLOCKS)
        self._reference_powers = np.zeros(HISTORY_BLOCKS)
        self._held: deque[np.ndarray] = deque()
        self._aec: AudioProcessor | None = None  # set while the line has an echo
        self._gain = INITIAL_GAIN
        self._delay_samples = 0
        self._delay_is_current = False
        self._blocks_since_played = HISTORY_BLOCKS
        self._blocks_since_search = 0
        self._num_uncancelled = 0
        self._hangover_blocks = 0
        self._caller_power = 0.0  # the peak since the gate opened

    @property
    def is_idle(self) -> bool:
        """Whether all that was played has had time to return. Blocks may then bypass `process` until more plays."""
        return not self._held and self._blocks_since_played >= HISTORY_BLOCKS

    @property
    def num_held_samples(self) -> int:
        return len(self._held) * self.block_samples

    def restart_playback(self) -> None:
        """The player had run dry, so the next audio has a slightly different delay."""
        self._delay_is_current = False

    def process(self, microphone: np.ndarray, reference: np.ndarray) -> list[np.ndarray]:
        """Return the next blocks of the cleaned microphone. There are none while it is unclear what a sound is."""
        power = power_of(microphone)
        _shift_in(self._microphone, microphone)
        _shift_in(self._reference, reference)
        _shift_in(self._microphone_powers, [power])
        _shift_in(self._reference_powers, [power_of(reference)])
        self._blocks_since_played = 0 if self._reference_powers[-1] else self._blocks_since_played + 1
        self._held.append(microphone)
        self._bound_gain()
        reference_peak = self._reference_powers[-MAX_DELAY_BLOCKS:].max()
        self._blocks_since_search += 1
        interval = TRACKING_INTERVAL_BLOCKS if self._delay_is_current else SEARCH_INTERVAL_BLOCKS
        is_audible = self._microphone_powers[-interval:].max() > max(SILENT_POWER, MIN_GAIN * reference_peak)
        if reference_peak and is_audible and self._blocks_since_search >= interval:
            self._search()
        may_be_echo = self._gain > MIN_GAIN and power < GAIN_MARGIN * self._gain * reference_peak
        return self.flush(MAX_HELD_BLOCKS if may_be_echo and not self._delay_is_current else 0)

    def flush(self, num_kept: int = 0) -> list[np.ndarray]:
        """Return the blocks that are held, but for the last `num_kept`."""
        return [self._release() for _ in range(len(self._held) - num_kept)]

    def _bound_gain(self) -> None:
        """A loud block's echo must be back within the longest delay, so the microphone's peak since then bounds it."""
        played = self._reference_powers[-MAX_DELAY_BLOCKS]
        if played > LOUD_POWER:
            self._gain = min(self._gain, self._microphone_powers[-MAX_DELAY_BLOCKS:].max() / played)
        if self._gain <= MIN_GAIN:
            self._aec = None

    def _search(self) -> None:
        self._blocks_since_search = 0
        delay = find_delay(self._microphone, self._reference, self._rate)
        if delay is None or delay < MIN_DELAY_SECONDS * self._rate:
            return
        played = power_of(self._reference[: len(self._reference) - delay][-len(self._microphone) :])
        gain = power_of(self._microphone) / (played + SILENT_POWER)
        if gain > 1:  # an echo is no louder than its source
            return
        self._gain = min(gain, GAIN_RISE * self._gain) if self._aec else gain
        self._aec = self._aec or AudioProcessor(self._rate, echo_cancellation=True)
        # AEC3 follows a small drift by itself, whereas a shift of its reference makes it learn the echo again.
        if not self._delay_is_current or abs(delay - self._delay_samples) > self.block_samples:
            self._delay_samples = delay
        self._delay_is_current = True

    def _release(self) -> np.ndarray:
        block = self._held.popleft()
        if not self._aec:
            return block
        size = self.block_samples
        age = len(self._held)
        lag = max(0, self._delay_samples - size)  # AEC3 needs its reference a little ahead of the echo
        end = max(size, len(self._reference) - age * size - lag)
        cleaned = self._aec.process(block, self._reference[end - size : end])
        delay = self._delay_samples // size
        soonest, latest = (
            (delay - EARLY_BLOCKS, delay + REVERB_BLOCKS) if self._delay_is_current else (0, HISTORY_BLOCKS)
        )
        echo_power = self._gain * self._reference_powers[::-1][age + max(0, soonest) : age + latest].max()
        return self._gate(block, cleaned, echo_power)

    def _gate(self, block: np.ndarray, cleaned: np.ndarray, echo_power: float) -> np.ndarray:
        """A voice-activity model finds speech even in a faint residue, so all but the caller's voice is muted."""
        if echo_power < SILENT_POWER:
            return cleaned
        is_uncancelled = power_of(cleaned) > RESIDUAL_FRACTION * echo_power
        self._num_uncancelled = self._num_uncancelled + 1 if is_uncancelled else 0
        power = power_of(block)
        is_caller = power > GAIN_MARGIN * echo_power or self._num_uncancelled >= MIN_UNCANCELLED_BLOCKS
        self._hangover_blocks = HANGOVER_BLOCKS if is_caller else self._hangover_blocks - 1
        if self._hangover_blocks < 0:
            self._caller_power = 0
            return np.zeros_like(cleaned)
        # AEC3 also damps a voice that overlaps the echo, which harms its words more than a much fainter echo does.
        self._caller_power = max(self._caller_power, power)
        return block if self._caller_power > MASKING_RATIO * echo_power else cleaned
