"""The silence that Kokoro puts around an utterance: finding it, and decoding only a sample of it.

That silence is never played, but the decoder's norms average over it, and the level and timbre change without it. It
varies slowly, so a few of its frames can stand for all of it, each counted several times.
"""

import numpy as np
import torch
from torch import Tensor

from voxmesh.layers.padding import Padding

SILENT_ENERGY = -4.0
LEAD_FRAMES = 2  # Trimming keeps this much silence before the speech.
TAIL_FRAMES = 3  # Trimming keeps this much after it.
EDGE_FRAMES = 2  # An utterance's outermost frames are unlike the rest of its silence, so they are all decoded.
RUN_FRAMES = 4  # Any other silent frame that is decoded stands for up to this many.


def audible_frames(energy: np.ndarray) -> range:
    """`energy` has two values for each frame."""
    num_frames = len(energy) // 2
    loud = np.flatnonzero(energy > SILENT_ENERGY) // 2
    if not len(loud):
        return range(num_frames)
    return range(max(0, int(loud[0]) - LEAD_FRAMES), min(num_frames, int(loud[-1]) + 1 + TAIL_FRAMES))


def _sample(start: int, stop: int, run_frames: int = 1) -> list[tuple[int, int]]:
    """Divide the frames into runs, and return the middle frame and the length of each."""
    frames = np.arange(start, stop)
    runs = np.array_split(frames, -(-len(frames) // run_frames)) if len(frames) else []
    return [(int(run[len(run) // 2]), len(run)) for run in runs]


class SampledSilence(Padding):
    """One signal, of which only the `frames` are decoded. `played` is the position of the played ones among them.

    All the audible frames are decoded, so that playing fewer of them does not change their samples.
    """

    def __init__(self, energy: np.ndarray, played: range) -> None:
        self._num_frames = num_frames = len(energy) // 2
        audible = audible_frames(energy)
        start = min(audible.start, played.start)
        stop = max(audible.stop, played.stop)
        first_sampled = min(EDGE_FRAMES, start)
        last_edge = max(num_frames - EDGE_FRAMES, stop)
        before = _sample(0, first_sampled) + _sample(first_sampled, start, RUN_FRAMES)
        after = _sample(stop, last_edge, RUN_FRAMES) + _sample(last_edge, num_frames)
        self.frames, self._counts = torch.tensor([*before, *((frame, 1) for frame in range(start, stop)), *after]).T
        skipped = start - len(before)
        self.played = range(played.start - skipped, played.stop - skipped)
        self._weights: dict[int, Tensor] = {}

    def select(self, x: Tensor) -> Tensor:
        """Return the rows of the decoded frames, and any rows that follow the last frame."""
        end = len(x) // self._num_frames * self._num_frames
        return torch.cat([x[:end].unflatten(0, (self._num_frames, -1))[self.frames].flatten(0, 1), x[end:]])

    def weights(self, x: Tensor) -> Tensor:
        if len(x) not in self._weights:
            rate, extra_rows = divmod(len(x), len(self.frames))
            counts = torch.cat([self._counts.repeat_interleave(rate), self._counts.new_ones(extra_rows)])
            self._weights[len(x)] = counts[None].float()
        return self._weights[len(x)]
