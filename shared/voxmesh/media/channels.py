"""Mixing channels down, and telling a call with one party a channel from one sound that is on several channels."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

# Dialogue is in the centre, so that counts for more than in FFmpeg's downmix, where the front pair has 0.7 each.
SURROUND_WEIGHTS = {"FC": 1.0, "FL": 0.35, "FR": 0.35, "LFE": 0.0}
REAR_WEIGHT = 0.25
DEFAULT_5_1 = ("FL", "FR", "FC", "LFE", "BL", "BR")
MAX_SEPARATE_CHANNELS = 8
OPPOSITE_PHASE_CORRELATION = -0.3

FRAME_SECONDS = 0.064
SPEECH_BINS = slice(13, 256)  # 200 to 4,000 Hz
# Two channels carry one sound if their waveforms are coherent, as for a voice amid stereo music, or if their
# spectrograms are alike, as for two microphones in a room.
SAME_SOUND_COHERENCE = 0.2
SAME_SOUND_CORRELATION = 0.4
MAX_LAG_FRAMES = 3
CHANCE_COHERENCE_FRAMES = 2  # unrelated sounds of N frames reach a coherence of about sqrt(this / N)
CROSSTALK_FRAMES = 6
CROSSTALK_CORRELATION = 0.85


def fold_surround(samples: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Reduce surround sound to one channel, and return any other [channels, samples] as it is."""
    if len(names) == len(DEFAULT_5_1) and "FL" not in names:  # FFmpeg also takes six unnamed channels for 5.1
        names = DEFAULT_5_1
    if "FC" not in names or len(names) < 5:
        return samples
    weights = np.array([[SURROUND_WEIGHTS.get(name, REAR_WEIGHT) for name in names]], np.float32)
    return np.einsum("oc,cs->os", weights / weights.sum(), samples)


def mix_down(samples: np.ndarray) -> np.ndarray:
    """Average [channels, samples]. A channel in opposite phase to the loudest is inverted first, or it would cancel."""
    if len(samples) == 1:
        return samples[0]
    energies = np.einsum("cs,cs->c", samples, samples, dtype=np.float64)
    products = np.einsum("cs,s->c", samples, samples[energies.argmax()], dtype=np.float64)
    is_opposite = products < OPPOSITE_PHASE_CORRELATION * np.sqrt(energies * energies.max())
    return np.where(is_opposite[:, None], -samples, samples).mean(0)


def split_parties(samples: np.ndarray, rate: int) -> dict[int, np.ndarray]:
    """Return what is to be heard of [channels, samples]: each channel under its number from 1, or their mix under 0."""
    frame_samples = round(FRAME_SECONDS * rate)
    num_frames = samples.shape[1] // frame_samples
    if not 1 < len(samples) <= MAX_SEPARATE_CHANNELS or num_frames < CROSSTALK_FRAMES or (samples == samples[0]).all():
        return {0: mix_down(samples)}
    frames = samples[:, : num_frames * frame_samples].reshape(len(samples), num_frames, frame_samples)
    frames = frames / np.abs(samples).max(initial=1)  # a float file may hold values whose squares overflow
    spectra = np.fft.rfft(frames * np.hanning(frame_samples).astype(np.float32))[..., SPEECH_BINS]
    groups = list(range(len(samples)))  # for each channel, the first one that carries the same sound
    for first, second in combinations(range(len(samples)), 2):
        if groups[second] == second and _is_same_sound(spectra[first], spectra[second]):
            groups[second] = groups[first]
    if not any(groups):
        return {0: mix_down(samples)}
    parties = {group: mix_down(samples[np.equal(groups, group)]) for group in sorted(set(groups))}
    magnitudes = np.abs(spectra)
    for first, second in combinations(parties, 2):
        _mute_crosstalk(parties[first], parties[second], magnitudes[first], magnitudes[second], frame_samples)
    return {group + 1: party for group, party in parties.items()}


def _is_same_sound(first: np.ndarray, second: np.ndarray) -> bool:
    """Compare two complex spectrograms of [frames, bins]."""
    first_magnitudes, second_magnitudes = np.abs(first), np.abs(second)
    scale = np.linalg.norm(first_magnitudes) * np.linalg.norm(second_magnitudes)
    threshold = max(SAME_SOUND_COHERENCE, np.sqrt(CHANCE_COHERENCE_FRAMES / len(first)))
    if np.abs((first * second.conj()).sum(0)).sum() > threshold * scale:
        return True
    lags = range(-MAX_LAG_FRAMES, MAX_LAG_FRAMES + 1)
    correlations = (_correlation(first_magnitudes, np.roll(second_magnitudes, lag, 0)) for lag in lags)
    return any(correlation > SAME_SOUND_CORRELATION for correlation in correlations)


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Correlate two magnitude spectrograms, without each bin's mean, so that steady noise does not count."""
    first, second = first - first.mean(0), second - second.mean(0)
    scale = np.sqrt(np.square(first).sum()) * np.sqrt(np.square(second).sum())
    return float((first * second).sum() / scale) if scale else 0.0


def _mute_crosstalk(
    first: np.ndarray, second: np.ndarray, first_magnitudes: np.ndarray, second_magnitudes: np.ndarray, hop: int
) -> None:
    """Where one channel only repeats the other, silence the weaker in place. At like levels the first is kept."""
    for start in range(0, len(first_magnitudes), CROSSTALK_FRAMES):
        piece = slice(start, start + CROSSTALK_FRAMES)
        if _correlation(first_magnitudes[piece], second_magnitudes[piece]) > CROSSTALK_CORRELATION:
            weaker = first if 2 * first_magnitudes[piece].sum() < second_magnitudes[piece].sum() else second
            weaker[piece.start * hop : piece.stop * hop] = 0
