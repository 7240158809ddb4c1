"""From a recording to windows that fit a recogniser: long silences are squeezed, and cuts fall in pauses.

The windows depend on the samples alone, and not on the blocks in which those arrive.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from voxmesh.media import vad
from voxmesh.media.word_times import fit_to_speech, speech_runs
from voxmesh.v1.types_pb2 import Segment

KEEP_PROB = 0.25  # a frame that may be speech is kept, with MARGIN_FRAMES to each side
MARGIN_FRAMES = 25
SPEECH_PROB = 0.5  # a window needs MIN_SPEECH_FRAMES that are this sure
MIN_SPEECH_FRAMES = 3
SURE_PROB = 0.9
SURE_FRAMES = 12  # animals and instruments seldom reach this many; a word mostly does
PAUSE_FRAMES = 9
# Quiet speech is raised until it peaks at MIN_LEVEL: for the detector over the last LEVEL_FRAMES, and then each window.
MIN_LEVEL = 0.1
MAX_GAIN = 300
LEVEL_FRAMES = 96


class Frame(NamedTuple):
    number: int  # in the recording
    samples: np.ndarray
    speech_prob: float


@dataclass
class SpeechWindow:
    samples: np.ndarray
    frame_seconds: float
    numbers: np.ndarray  # of each frame, in the recording
    is_speech: np.ndarray  # for each frame
    num_sure_frames: int

    @property
    def is_doubtful(self) -> bool:
        return self.num_sure_frames < SURE_FRAMES

    @property
    def end_seconds(self) -> float:
        return float(self.numbers[-1] + 1) * self.frame_seconds

    def place(self, segment: Segment) -> None:
        """Move the times of the window's segment from the window's seconds to the recording's."""
        runs = speech_runs(self.is_speech) * self.frame_seconds
        for word, run in zip(segment.words, fit_to_speech(segment.words, runs), strict=True):
            first = round(runs[run, 0] / self.frame_seconds)
            skipped_seconds = (self.numbers[first] - first) * self.frame_seconds
            word.start_seconds = round(word.start_seconds + skipped_seconds, 3)
            word.end_seconds = round(word.end_seconds + skipped_seconds, 3)
        if segment.words:
            segment.start_seconds = segment.words[0].start_seconds
            segment.end_seconds = segment.words[-1].end_seconds
        else:
            numbers = self.numbers[self.is_speech]
            segment.start_seconds = numbers[0] * self.frame_seconds
            segment.end_seconds = (numbers[-1] + 1) * self.frame_seconds


def speech_windows(
    blocks: Iterable[np.ndarray], rate: int, window_seconds: float, skip_vad: bool = False
) -> Iterator[SpeechWindow]:
    """With `skip_vad`, every frame counts as speech."""
    frame_samples = rate * vad.FRAME_MS // 1000
    max_frames = int(window_seconds * rate) // frame_samples
    min_speech_frames = 1 if skip_vad else MIN_SPEECH_FRAMES
    frames = _frames(blocks, frame_samples, skip_vad)
    for run in _cut_at_pauses(_squeeze_silences(frames), max_frames):
        probs = np.array([frame.speech_prob for frame in run])
        if np.count_nonzero(probs >= SPEECH_PROB) >= min_speech_frames:
            samples = np.concatenate([frame.samples for frame in run])
            numbers = np.array([frame.number for frame in run])
            if skip_vad:
                num_sure_frames = SURE_FRAMES
            else:
                num_sure_frames = int(np.count_nonzero(probs >= SURE_PROB))
                samples *= _gain(np.abs(samples).max())
            yield SpeechWindow(samples, frame_samples / rate, numbers, probs >= KEEP_PROB, num_sure_frames)


def _gain(peak: np.ndarray) -> np.ndarray:
    return MIN_LEVEL / peak.clip(MIN_LEVEL / MAX_GAIN, MIN_LEVEL)


def _whole_frames(blocks: Iterable[np.ndarray], frame_samples: int) -> Iterator[np.ndarray]:
    """Arrays of [frames, samples]. The last is one shorter frame, if samples are left over."""
    rest = np.zeros(0, np.float32)
    for block in blocks:
        samples = np.concatenate([rest, block])
        whole, rest = np.split(samples, [len(samples) // frame_samples * frame_samples])
        if len(whole):
            yield whole.reshape(-1, frame_samples)
    if len(rest):
        yield rest[None]


def _frames(blocks: Iterable[np.ndarray], frame_samples: int, skip_vad: bool) -> Iterator[Frame]:
    detector = LevelledVad()
    number = 0
    for frames in _whole_frames(blocks, frame_samples):
        if skip_vad:
            probs = np.ones(len(frames))
        else:
            probs = detector.speech_probs(np.pad(frames, ((0, 0), (0, frame_samples - frames.shape[1]))))
        for samples, prob in zip(frames, probs.tolist(), strict=True):
            yield Frame(number, samples, prob)
            number += 1


class LevelledVad:
    def __init__(self) -> None:
        self._vad = vad.Vad()
        self._peaks = np.zeros(LEVEL_FRAMES - 1, np.float32)

    def speech_probs(self, frames: np.ndarray) -> np.ndarray:
        """For [frames, samples], at any rate."""
        peaks = np.concatenate([self._peaks, np.abs(frames).max(1)])
        self._peaks = peaks[len(frames) :]
        gains = _gain(sliding_window_view(peaks, LEVEL_FRAMES).max(1))
        samples = (frames * gains[:, None]).clip(-1, 1).ravel()
        if frames.shape[1] != vad.FRAME_SAMPLES:
            samples = soxr.resample(samples, frames.shape[1], vad.FRAME_SAMPLES)
        return self._vad.speech_probs(samples)


def _squeeze_silences(frames: Iterable[Frame]) -> Iterator[Frame]:
    before_speech: deque[Frame] = deque(maxlen=MARGIN_FRAMES)
    margin_left = 0
    for frame in frames:
        if frame.speech_prob >= KEEP_PROB:
            yield from before_speech
            before_speech.clear()
            margin_left = MARGIN_FRAMES
            yield frame
        elif margin_left:
            margin_left -= 1
            yield frame
        else:
            before_speech.append(frame)


def _cut_at_pauses(frames: Iterable[Frame], max_frames: int) -> Iterator[Sequence[Frame]]:
    """Each run ends at the best pause of its second half."""
    run: list[Frame] = []
    for frame in frames:
        if len(run) == max_frames:
            half = run[max_frames // 2 :]
            loudness = np.stack([own.samples for own in half]).std(1)
            costs = np.array([own.speech_prob for own in half]) + loudness / max(loudness.max(), 1e-9)
            cut = max_frames // 2 + quietest_moment(costs, PAUSE_FRAMES)
            yield run[:cut]
            run = run[cut:]
        run.append(frame)
    if run:
        yield run


def quietest_moment(loudness: np.ndarray, pause_length: int) -> int:
    """The middle of the stretch with the least sum."""
    pause_length = min(pause_length, len(loudness))
    sums = np.concatenate([[0], np.cumsum(loudness, dtype=np.float64)])
    return int(np.argmin(sums[pause_length:] - sums[:-pause_length])) + pause_length // 2
