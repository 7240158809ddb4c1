"""Correcting a recogniser's word times with the pauses that the voice activity detector found."""

from collections.abc import Sequence

import numpy as np

from voxmesh.v1.types_pb2 import Word

MIN_PAUSE_FRAMES = 3
MAX_STRETCH_SECONDS = 0.6
# Recognisers mostly count a pause into the word after it. So a word that straddles one leans to the later speech by
# this much, unless it ends with punctuation.
LEAN_SECONDS = 0.3


def speech_runs(is_speech: np.ndarray) -> np.ndarray:
    """[runs, 2]: the first frame of each stretch of speech, and the frame after its last."""
    frames = np.flatnonzero(is_speech)
    runs = np.split(frames, np.flatnonzero(np.diff(frames) > MIN_PAUSE_FRAMES) + 1)
    return np.array([(run[0], run[-1] + 1) for run in runs])


def fit_to_speech(words: Sequence[Word], runs: np.ndarray) -> list[int]:
    """Put each word inside one of the runs, given in seconds, and return which. Their order is kept."""
    chosen = _choose_runs(words, runs)
    for index, (word, run) in enumerate(zip(words, chosen, strict=True)):
        run_start, run_end = runs[run]
        start, end = np.clip([word.start_seconds, word.end_seconds], run_start, run_end)
        is_first = index == 0 or chosen[index - 1] != run
        is_last = index + 1 == len(words) or chosen[index + 1] != run
        if is_first and start - run_start < MAX_STRETCH_SECONDS:
            start = run_start
        if is_last and run_end - end < MAX_STRETCH_SECONDS:
            end = run_end
        word.start_seconds = start
        word.end_seconds = end
    return chosen


def _choose_runs(words: Sequence[Word], runs: np.ndarray) -> list[int]:
    chosen = []
    run = 0
    for word in words:
        # Negative for a run that the word misses, by their distance.
        overlaps = np.minimum(word.end_seconds, runs[:, 1]) - np.maximum(word.start_seconds, runs[:, 0])
        touched = np.flatnonzero(overlaps > 0)
        if len(touched) > 1 and word.text[-1:].isalnum():
            overlaps[touched[-1]] += LEAN_SECONDS
        run += int(overlaps[run:].argmax())
        chosen.append(run)
    return chosen
