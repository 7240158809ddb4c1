"""Token timestamps, from the cross-attention of the decoder's alignment heads."""

import numpy as np
from torch import Tensor

FRAME_SECONDS = 0.02


def token_starts(attention: Tensor) -> np.ndarray:
    """Return each token's first frame, which never decreases. `attention` is [heads, tokens, frames]."""
    scores = attention.mean(0).sqrt()
    return best_path(scores.cpu().numpy().astype(np.float64))


def best_path(scores: np.ndarray) -> np.ndarray:
    """Assign each frame of [tokens, frames] to one token, in order, so that the scores have the highest sum.

    Returns each token's first frame. A token may get no frame.
    """
    num_tokens, num_frames = scores.shape
    sums = np.pad(scores.cumsum(1), ((0, 0), (1, 0)))
    best = sums[0]  # the best sum so far, for each frame at which the latest token may end
    start_scores = np.zeros_like(sums)  # [token, frame] rates that frame as the token's first
    for token in range(1, num_tokens):
        start_scores[token] = best - sums[token]
        best = np.maximum.accumulate(start_scores[token]) + sums[token]
    starts = np.zeros(num_tokens, np.int64)
    end = num_frames
    for token in range(num_tokens - 1, 0, -1):
        end = starts[token] = start_scores[token, : end + 1].argmax()
    return starts
