"""Cutting audio into windows that fit a recogniser. Long silences are shortened, and the cuts fall in pauses.

The windows depend on the samples alone, and not on the blocks in which those arrive.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from voxmesh.media import vad
from voxmesh.media.audio import AudioFile
from voxmesh.transcripts.word_times import fit_to_speech, speech_runs
from voxmesh.v1.types_pb2 import Segment

KEEP_PROB = 0.25  # a frame with this speech probability is kept, with MARGIN_FRAMES to each side
MARGIN_FRAMES = 25
SPEECH_PROB = 0.5  # a window is dropped unless MIN_SPEECH_FRAMES of its frames reach this probability
MIN_SPEECH_FRAMES = 3
CONFIDENT_PROB = 0.9  # a window is doubtful unless MIN_CONFIDENT_FRAMES of its frames reach this probability
MIN_CONFIDENT_FRAMES = 12  # animals and instruments seldom reach this many; a word mostly does
PAUSE_FRAMES = 9
# Quiet speech is amplified until it peaks at MIN_LEVEL. The detector's input goes by the peak of the last
# LEVEL_FRAMES, and the recogniser's by the peak of the window.
MIN_LEVEL = 0.1
MAX_GAIN = 300
LEVEL_FRAMES = 96


class VadFrame(NamedTuple):
    position: int  # in frames from the start of the recording
    samples: np.ndarray
    speech_prob: float


@dataclass
class SpeechWindow:
    samples: np.ndarray
    frame_seconds: float
    frame_positions: np.ndarray  # each frame's position in the recording, which jumps where silence was removed
    is_speech: np.ndarray  # one flag for each frame
    num_confident_frames: int

    @property
    def is_doubtful(self) -> bool:
        return self.num_confident_frames < MIN_CONFIDENT_FRAMES

    @property
    def end_seconds(self) -> float:
        return float(self.frame_positions[-1] + 1) * self.frame_seconds

    def place(self, segment: Segment) -> None:
        """Convert a segment's times, which count from the start of this window, to times in the recording."""
        runs = speech_runs(self.is_speech) * self.frame_seconds
        for word, run in zip(segment.words, fit_to_speech(segment.words, runs), strict=True):
            first = round(runs[run, 0] / self.frame_seconds)
            skipped_seconds = (self.frame_positions[first] - first) * self.frame_seconds
            word.start_seconds = round(word.start_seconds + skipped_seconds, 3)
            word.end_seconds = round(word.end_seconds + skipped_seconds, 3)
        if segment.words:
            segment.start_seconds = segment.words[0].start_seconds
            segment.end_seconds = segment.words[-1].end_seconds
        else:
            speech_positions = self.frame_positions[self.is_speech]
            segment.start_seconds = speech_positions[0] * self.frame_seconds
            segment.end_seconds = (speech_positions[-1] + 1) * self.frame_seconds


class FileWindows:
    """An audio file's windows of speech, for the gateway and the encoder alike. Iterating `windows` decodes the file.

    Hours of silence may lie between two windows, so `on_block` is called with the index of each decoded block, and
    may raise to stop the work.
    """

    def __init__(
        self,
        file: IO[bytes],
        max_file_seconds: int,
        rate: int,
        window_seconds: float,
        skip_vad: bool,
        on_block: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._on_block = on_block
        self._blocks = self._decode(file, max_file_seconds, rate)
        self.windows = speech_windows(self._blocks, rate, window_seconds, skip_vad)
        self.total_seconds = 0.0  # the length that the file states, and the exact one once it is all decoded

    def close(self) -> None:
        self._blocks.close()

    def _decode(self, file: IO[bytes], max_seconds: int, rate: int) -> Generator[np.ndarray, None, None]:
        with AudioFile(file, max_seconds) as audio:
            for index, block in enumerate(audio.blocks(rate)):
                self._on_block(index)
                self.total_seconds = max(audio.stated_seconds, audio.decoded_seconds)
                yield block
            self.total_seconds = audio.decoded_seconds


def speech_windows(
    blocks: Iterable[np.ndarray], rate: int, window_seconds: float, skip_vad: bool = False
) -> Iterator[SpeechWindow]:
    """Cut a stream of sample blocks into windows. With `skip_vad`, every frame counts as speech."""
    frame_samples = rate * vad.FRAME_MS // 1000
    max_frames = int(window_seconds * rate) // frame_samples
    min_speech_frames = 1 if skip_vad else MIN_SPEECH_FRAMES
    frames = _detect_speech(blocks, frame_samples, skip_vad)
    for run in _cut_at_pauses(_shorten_silences(frames), max_frames):
        probs = np.array([frame.speech_prob for frame in run])
        if np.count_nonzero(probs >= SPEECH_PROB) >= min_speech_frames:
            samples = np.concatenate([frame.samples for frame in run])
            positions = np.array([frame.position for frame in run])
            if skip_vad:
                num_confident_frames = MIN_CONFIDENT_FRAMES
            else:
                num_confident_frames = int(np.count_nonzero(probs >= CONFIDENT_PROB))
                samples *= _gain(np.abs(samples).max())
            yield SpeechWindow(samples, frame_samples / rate, positions, probs >= KEEP_PROB, num_confident_frames)


def _gain(peak: np.ndarray) -> np.ndarray:
    return MIN_LEVEL / peak.clip(MIN_LEVEL / MAX_GAIN, MIN_LEVEL)


def _whole_frames(blocks: Iterable[np.ndarray], frame_samples: int) -> Iterator[np.ndarray]:
    """Regroup the blocks as arrays of [frames, samples]. Samples left over at the end make one shorter frame."""
    rest = np.zeros(0, np.float32)
    for block in blocks:
        samples = np.concatenate([rest, block])
        whole, rest = np.split(samples, [len(samples) // frame_samples * frame_samples])
        if len(whole):
            yield whole.reshape(-1, frame_samples)
    if len(rest):
        yield rest[None]


def _detect_speech(blocks: Iterable[np.ndarray], frame_samples: int, skip_vad: bool) -> Iterator[VadFrame]:
    detector = GainControlledVad()
    position = 0
    for frames in _whole_frames(blocks, frame_samples):
        if skip_vad:
            probs = np.ones(len(frames))
        else:
            probs = detector.speech_probs(np.pad(frames, ((0, 0), (0, frame_samples - frames.shape[1]))))
        for samples, prob in zip(frames, probs.tolist(), strict=True):
            yield VadFrame(position, samples, prob)
            position += 1


class GainControlledVad:
    """The voice activity detector behind an automatic gain control."""

    def __init__(self) -> None:
        self._vad = vad.Vad()
        self._peaks = np.zeros(LEVEL_FRAMES - 1, np.float32)

    def speech_probs(self, frames: np.ndarray) -> np.ndarray:
        """`frames` is [frames, samples], at any sample rate."""
        peaks = np.concatenate([self._peaks, np.abs(frames).max(1)])
        self._peaks = peaks[len(frames) :]
        gains = _gain(sliding_window_view(peaks, LEVEL_FRAMES).max(1))
        samples = (frames * gains[:, None]).clip(-1, 1).ravel()
        if frames.shape[1] != vad.FRAME_SAMPLES:
            samples = soxr.resample(samples, frames.shape[1], vad.FRAME_SAMPLES)
        return self._vad.speech_probs(samples)


def _shorten_silences(frames: Iterable[VadFrame]) -> Iterator[VadFrame]:
    before_speech: deque[VadFrame] = deque(maxlen=MARGIN_FRAMES)
    margin_frames_left = 0
    for frame in frames:
        if frame.speech_prob >= KEEP_PROB:
            yield from before_speech
            before_speech.clear()
            margin_frames_left = MARGIN_FRAMES
            yield frame
        elif margin_frames_left:
            margin_frames_left -= 1
            yield frame
        else:
            before_speech.append(frame)


def _cut_at_pauses(frames: Iterable[VadFrame], max_frames: int) -> Iterator[Sequence[VadFrame]]:
    """Split the frames into runs of at most `max_frames`. Each is cut at the best pause in its second half."""
    run: list[VadFrame] = []
    for frame in frames:
        if len(run) == max_frames:
            cut = max_frames // 2 + _best_pause(run[max_frames // 2 :])
            yield run[:cut]
            run = run[cut:]
        run.append(frame)
    if run:
        yield run


def _best_pause(frames: Sequence[VadFrame]) -> int:
    """Return the index at which the frames are both quiet and unlikely to be speech."""
    loudness = np.stack([frame.samples for frame in frames]).std(1)
    speech_probs = np.array([frame.speech_prob for frame in frames])
    return quietest_moment(speech_probs + loudness / max(loudness.max(), 1e-9), PAUSE_FRAMES)


def quietest_moment(loudness: np.ndarray, pause_length: int) -> int:
    """Return the middle index of the `pause_length` consecutive values that have the least sum."""
    pause_length = min(pause_length, len(loudness))
    sums = np.concatenate([[0], np.cumsum(loudness, dtype=np.float64)])
    return int(np.argmin(sums[pause_length:] - sums[:-pause_length])) + pause_length // 2
