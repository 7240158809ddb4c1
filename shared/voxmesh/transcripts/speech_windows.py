"""Cutting audio into windows that fit a recogniser. Long silences are shortened, and the cuts fall in pauses.

The windows depend on the samples alone, and not on the blocks in which those arrive.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import IO, NamedTuple

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from voxmesh.media import vad
from voxmesh.media.audio import AudioFile
from voxmesh.media.channels import split_parties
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
SECTION_FRAMES = 960  # channels are compared in sections of about this length, each of which is mixed or kept apart
MAX_HELD_SECONDS = 120  # a channel that has fallen silent holds back the others' text for no longer than this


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
    channel: int = 0  # counted from 1, where each channel has a speaker of its own; otherwise 0
    settled_seconds: float = 0  # no later window of the file, on any channel, starts before this

    @property
    def is_doubtful(self) -> bool:
        return self.num_confident_frames < MIN_CONFIDENT_FRAMES

    @property
    def start_seconds(self) -> float:
        return float(self.frame_positions[0]) * self.frame_seconds

    @property
    def end_seconds(self) -> float:
        return float(self.frame_positions[-1] + 1) * self.frame_seconds

    def turns(self, rate: int) -> list["SpeechWindow"]:
        """Split the window where silence was removed, and leave out the parts that hold no speech."""
        frame_samples = round(self.frame_seconds * rate)
        cuts = [0, *np.flatnonzero(np.diff(self.frame_positions) > 1) + 1, len(self.frame_positions)]
        turns = [
            replace(
                self,
                samples=self.samples[first * frame_samples : end * frame_samples],
                frame_positions=self.frame_positions[first:end],
                is_speech=self.is_speech[first:end],
            )
            for first, end in pairwise(cuts)
            if np.count_nonzero(self.is_speech[first:end]) >= MIN_SPEECH_FRAMES
        ]
        return _in_order(turns, self.settled_seconds)

    def place(self, segment: Segment) -> None:
        """Convert a segment's times, which count from the start of this window, to times in the recording."""
        segment.channel = self.channel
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

    Channels that have a speaker each give windows of their own, which overlap in time.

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
        track: int = 0,
    ) -> None:
        self._on_block = on_block
        self._blocks = self._decode(file, max_file_seconds, rate, track)
        self.windows = channel_windows(self._blocks, rate, window_seconds, skip_vad)
        self.total_seconds = 0.0  # the length that the file states, and the exact one once it is all decoded
        self.unreadable: list[tuple[float, float]] = []  # set once it is all decoded

    def close(self) -> None:
        self._blocks.close()

    def _decode(self, file: IO[bytes], max_seconds: int, rate: int, track: int) -> Generator[np.ndarray, None, None]:
        with AudioFile(file, max_seconds, track) as audio:
            for index, block in enumerate(audio.channel_blocks(rate)):
                self._on_block(index)
                self.total_seconds = max(audio.stated_seconds, audio.decoded_seconds)
                yield block
            self.total_seconds = audio.decoded_seconds
            self.unreadable = audio.unreadable


def speech_windows(
    blocks: Iterable[np.ndarray], rate: int, window_seconds: float, skip_vad: bool = False
) -> Iterator[SpeechWindow]:
    """Cut a stream of mono sample blocks into windows. With `skip_vad`, every frame counts as speech."""
    return channel_windows((block[None] for block in blocks), rate, window_seconds, skip_vad)


def channel_windows(
    blocks: Iterable[np.ndarray], rate: int, window_seconds: float, skip_vad: bool = False
) -> Iterator[SpeechWindow]:
    """Cut a stream of [channels, samples] into windows, which come as soon as each is complete."""
    cutters: dict[int, WindowCutter] = {}
    num_samples = 0
    for section in _sections(blocks, rate * vad.FRAME_MS // 1000):
        parties = split_parties(section, rate)
        windows = [window for channel in cutters.keys() - parties.keys() for window in cutters.pop(channel).finish()]
        for channel, samples in parties.items():
            if channel not in cutters:
                cutters[channel] = WindowCutter(rate, window_seconds, skip_vad, channel, num_samples)
            windows += cutters[channel].push(samples)
        num_samples += section.shape[1]
        yield from _in_order(windows, min(cutter.settled_seconds for cutter in cutters.values()))
    yield from _in_order([window for cutter in cutters.values() for window in cutter.finish()], num_samples / rate)


def _in_order(windows: list[SpeechWindow], settled_seconds: float) -> list[SpeechWindow]:
    """Sort windows by their starts, and tell each where the earliest one after it may start."""
    windows.sort(key=lambda window: window.start_seconds)
    for window in reversed(windows):
        window.settled_seconds = settled_seconds
        settled_seconds = min(settled_seconds, window.start_seconds)
    return windows


def _sections(blocks: Iterable[np.ndarray], frame_samples: int) -> Iterator[np.ndarray]:
    """Regroup blocks of several channels as sections that end in a pause. Mono blocks pass as they are."""
    for num_channels, alike in groupby(blocks, len):
        if num_channels == 1:
            yield from alike
            continue
        held: list[np.ndarray] = []
        for block in alike:
            held.append(block)
            # A third of a section stays behind each cut, so that the last one is long enough to judge.
            while sum(part.shape[1] for part in held) >= SECTION_FRAMES * 4 // 3 * frame_samples:
                samples = np.concatenate(held, 1)
                first = SECTION_FRAMES * 2 // 3
                last_third = samples[:, first * frame_samples : SECTION_FRAMES * frame_samples]
                loudness = np.abs(last_third).reshape(num_channels, -1, frame_samples).mean((0, 2))
                cut = (first + quietest_moment(loudness, PAUSE_FRAMES)) * frame_samples
                yield samples[:, :cut]
                held = [samples[:, cut:]]
        yield np.concatenate(held, 1)


class WindowCutter:
    """Cuts one channel into windows as its samples arrive. It holds at most one window's audio."""

    def __init__(self, rate: int, window_seconds: float, skip_vad: bool, channel: int, first_sample: int) -> None:
        self._frame_samples = rate * vad.FRAME_MS // 1000
        self._frame_seconds = self._frame_samples / rate
        self._max_frames = int(window_seconds * rate) // self._frame_samples
        self._skip_vad = skip_vad
        self._channel = channel
        self._detector = GainControlledVad()
        self._position = first_sample // self._frame_samples
        self._partial_frame = np.zeros(0, np.float32)
        self._before_speech: deque[VadFrame] = deque(maxlen=MARGIN_FRAMES)
        self._margin_frames_left = 0
        self._run: list[VadFrame] = []  # the frames of the next window

    @property
    def settled_seconds(self) -> float:
        """No window that is yet to come starts before this."""
        held = self._run or self._before_speech
        return (held[0].position if held else self._position) * self._frame_seconds

    def push(self, samples: np.ndarray) -> list[SpeechWindow]:
        samples = np.concatenate([self._partial_frame, samples])
        whole, self._partial_frame = np.split(samples, [len(samples) // self._frame_samples * self._frame_samples])
        windows = self._add_frames(whole.reshape(-1, self._frame_samples))
        held_seconds = self._position * self._frame_seconds - self.settled_seconds
        if self._channel and held_seconds > MAX_HELD_SECONDS and not self._margin_frames_left:
            windows += self._take_window(len(self._run))
        return windows

    def finish(self) -> list[SpeechWindow]:
        """Samples that are left over make one shorter frame."""
        return self._add_frames(self._partial_frame[None]) + self._take_window(len(self._run))

    def _add_frames(self, frames: np.ndarray) -> list[SpeechWindow]:
        """A full window is cut at the best pause in its second half."""
        windows = []
        for frame in self._shorten_silences(self._detect_speech(frames)):
            if len(self._run) == self._max_frames:
                half = self._max_frames // 2
                windows += self._take_window(half + _best_pause(self._run[half:]))
            self._run.append(frame)
        return windows

    def _detect_speech(self, frames: np.ndarray) -> Iterator[VadFrame]:
        if not frames.size:
            return
        if self._skip_vad:
            probs = np.ones(len(frames))
        else:
            probs = self._detector.speech_probs(np.pad(frames, ((0, 0), (0, self._frame_samples - frames.shape[1]))))
        for samples, prob in zip(frames, probs.tolist(), strict=True):
            yield VadFrame(self._position, samples, prob)
            self._position += 1

    def _shorten_silences(self, frames: Iterable[VadFrame]) -> Iterator[VadFrame]:
        for frame in frames:
            if frame.speech_prob >= KEEP_PROB:
                yield from self._before_speech
                self._before_speech.clear()
                self._margin_frames_left = MARGIN_FRAMES
                yield frame
            elif self._margin_frames_left:
                self._margin_frames_left -= 1
                yield frame
            else:
                self._before_speech.append(frame)

    def _take_window(self, num_frames: int) -> list[SpeechWindow]:
        """Remove the first frames of the run, and return their window, or none if they hold no speech."""
        run, self._run = self._run[:num_frames], self._run[num_frames:]
        probs = np.array([frame.speech_prob for frame in run])
        if np.count_nonzero(probs >= SPEECH_PROB) < (1 if self._skip_vad else MIN_SPEECH_FRAMES):
            return []
        samples = np.concatenate([frame.samples for frame in run])
        positions = np.array([frame.position for frame in run])
        if self._skip_vad:
            num_confident = MIN_CONFIDENT_FRAMES
        else:
            num_confident = int(np.count_nonzero(probs >= CONFIDENT_PROB))
            samples *= _gain(np.abs(samples).max())
        return [SpeechWindow(samples, self._frame_seconds, positions, probs >= KEEP_PROB, num_confident, self._channel)]


def _gain(peak: np.ndarray) -> np.ndarray:
    return MIN_LEVEL / peak.clip(MIN_LEVEL / MAX_GAIN, MIN_LEVEL)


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
