"""When each token is spoken, from where the decoder's alignment heads listened as it wrote that token."""

import numpy as np
from torch import Tensor

FRAME_SECONDS = 0.02


def token_starts(attention: Tensor) -> np.ndarray:
    """From [heads, tokens, frames] to each token's first frame. They never go back."""
    scores = attention.mean(0).sqrt()
    return best_path(scores.cpu().numpy().astype(np.float64))


def best_path(scores: np.ndarray) -> np.ndarray:
    """Give each frame of [tokens, frames] to one token, in order, for the highest sum. Returns their first frames.

    A token may get no frame.
    """
    num_tokens, num_frames = scores.shape
    sums = np.pad(scores.cumsum(1), ((0, 0), (1, 0)))
    best = sums[0]  # by the frame at which the latest token ends
    merits = np.zeros_like(sums)  # of each frame as a token's first
    for token in range(1, num_tokens):
        merits[token] = best - sums[token]
        best = np.maximum.accumulate(merits[token]) + sums[token]
    starts = np.zeros(num_tokens, np.int64)
    end = num_frames
    for token in range(num_tokens - 1, 0, -1):
        end = starts[token] = merits[token, : end + 1].argmax()
    return starts
