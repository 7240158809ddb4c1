"""Where the speech and the pauses of one window are. All positions are in seconds from its start."""

from itertools import pairwise

import numpy as np

from voxmesh.media.vad import FRAME_MS
from voxmesh.transcripts.speech_windows import CONFIDENT_PROB, PAUSE_FRAMES, SPEECH_PROB, GainControlledVad

FRAME_SECONDS = FRAME_MS / 1000
MIN_PART_SPEECH_SECONDS = 0.3  # a cut leaves at least this much speech on each side
MIN_PAUSE_FRAMES = 4


class SpeechMap:
    def __init__(self, samples: np.ndarray, rate: int) -> None:
        frame_samples = rate * FRAME_MS // 1000
        frames = np.pad(samples, (0, -len(samples) % frame_samples)).reshape(-1, frame_samples)
        self.seconds = len(samples) / rate
        self._probs = GainControlledVad().speech_probs(frames)
        loudness = frames.std(1)
        activity = self._probs + loudness / max(loudness.max(), 1e-9)
        self._activity = np.convolve(activity, np.hanning(PAUSE_FRAMES + 2) / (PAUSE_FRAMES + 1) * 2, "same")

    def speech_seconds(self, start: float = 0, end: float | None = None) -> float:
        """Count only what the detector is confident of, which music and noise seldom are."""
        probs = self._probs[_frame(start) : None if end is None else _frame(end)]
        return np.count_nonzero(probs >= CONFIDENT_PROB) * FRAME_SECONDS

    def quietest(self, start: float, end: float) -> float:
        first = min(_frame(max(0, start)), len(self._activity) - 1)
        return (first + int(self._activity[first : max(first, _frame(end)) + 1].argmin())) * FRAME_SECONDS

    def pauses(self) -> list[float]:
        """Return the middle of each pause, the longest pause first."""
        edges = self._pause_edges()
        longest_first = edges[np.argsort(edges[:, 0] - edges[:, 1], kind="stable")]
        return (longest_first.mean(1) * FRAME_SECONDS).tolist()

    def has_whole_phrase(self) -> bool:
        """Whether there is speech with a pause on each side."""
        middles = [
            (start + end) / 2 * FRAME_SECONDS for start, end in self._pause_edges() if end - start >= MIN_PAUSE_FRAMES
        ]
        return bool(middles) and self.speech_seconds(middles[0], middles[-1]) >= MIN_PART_SPEECH_SECONDS

    def _pause_edges(self) -> np.ndarray:
        """Return [pauses, 2]: each pause's first frame, and the frame after its last."""
        return np.flatnonzero(np.diff(self._probs < SPEECH_PROB, prepend=False, append=False)).reshape(-1, 2)

    def split(
        self, cuts: list[float], min_speech_seconds: float = MIN_PART_SPEECH_SECONDS
    ) -> list[tuple[float, float]]:
        """Make each cut in turn, unless it leaves a part with too little speech. Return the parts' starts and ends."""
        edges = [0, self.seconds]
        for cut in cuts:
            before = max(edge for edge in edges if edge <= cut)
            after = min((edge for edge in edges if edge > cut), default=cut)
            if min(self.speech_seconds(before, cut), self.speech_seconds(cut, after)) >= min_speech_seconds:
                edges = sorted([*edges, cut])
        return list(pairwise(edges))


def _frame(seconds: float) -> int:
    return round(seconds / FRAME_SECONDS)
