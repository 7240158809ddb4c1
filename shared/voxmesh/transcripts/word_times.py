"""Correcting a recogniser's word times with the pauses that the voice activity detector found."""

from collections.abc import Sequence

import numpy as np

from voxmesh.v1.types_pb2 import Word

MIN_PAUSE_FRAMES = 3
MAX_STRETCH_SECONDS = 0.6  # a run's first or last word is stretched to the run's edge, if that is this close
# Recognisers mostly count a pause as part of the word after it. So when a word spans a pause, its overlap with the
# later run counts for this much more, unless the word ends with punctuation.
LATER_RUN_BONUS_SECONDS = 0.3


def speech_runs(is_speech: np.ndarray) -> np.ndarray:
    """Return [runs, 2]: the first frame of each unbroken run of speech, and the frame after its last."""
    frames = np.flatnonzero(is_speech)
    runs = np.split(frames, np.flatnonzero(np.diff(frames) > MIN_PAUSE_FRAMES) + 1)
    return np.array([(run[0], run[-1] + 1) for run in runs])


def fit_to_speech(words: Sequence[Word], runs: np.ndarray) -> list[int]:
    """Move each word inside one of the runs, in order, and return each word's run index. `runs` is in seconds."""
    run_indices = _choose_runs(words, runs)
    for index, (word, run) in enumerate(zip(words, run_indices, strict=True)):
        run_start, run_end = runs[run]
        start, end = np.clip([word.start_seconds, word.end_seconds], run_start, run_end)
        is_first = index == 0 or run_indices[index - 1] != run
        is_last = index + 1 == len(words) or run_indices[index + 1] != run
        if is_first and start - run_start < MAX_STRETCH_SECONDS:
            start = run_start
        if is_last and run_end - end < MAX_STRETCH_SECONDS:
            end = run_end
        word.start_seconds = start
        word.end_seconds = end
    return run_indices


def _choose_runs(words: Sequence[Word], runs: np.ndarray) -> list[int]:
    run_indices = []
    run = 0
    for word in words:
        # For a run that the word misses, the overlap is minus the distance between them.
        overlaps = np.minimum(word.end_seconds, runs[:, 1]) - np.maximum(word.start_seconds, runs[:, 0])
        overlapping_runs = np.flatnonzero(overlaps > 0)
        if len(overlapping_runs) > 1 and word.text[-1:].isalnum():
            overlaps[overlapping_runs[-1]] += LATER_RUN_BONUS_SECONDS
        run += int(overlaps[run:].argmax())
        run_indices.append(run)
    return run_indices
