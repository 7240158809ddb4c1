"""Which frames of a window Whisper computes.

A short clip is padded to 30 s, and cutting that padding off makes Whisper repeat itself. But its frames are much
alike, so one can stand for several: in every attention it then counts that many times.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# In frames of 20 ms.
MARGIN_FRAMES = 50  # of padding after the sound are all kept
END_FRAMES = 32  # and so are these at the window's end, which differ from the rest
STRIDE_FRAMES = 7
# A word or two has no context to settle its doubts, and is misheard more often at a wider stride.
SHORT_SOUND_FRAMES = 75
SHORT_STRIDE_FRAMES = 2


class Frames(NamedTuple):
    indices: Tensor
    log_counts: Tensor | None  # of the frames that each stands for


def all_frames(window_frames: int) -> Frames:
    return Frames(torch.arange(window_frames), None)


def thin_padding(sound_frames: int, window_frames: int) -> Frames:
    start = sound_frames + MARGIN_FRAMES
    end = window_frames - END_FRAMES
    if start >= end:
        return all_frames(window_frames)
    stride = SHORT_STRIDE_FRAMES if sound_frames <= SHORT_SOUND_FRAMES else STRIDE_FRAMES
    run_starts = torch.cat([torch.arange(start), torch.arange(start, end, stride), torch.arange(end, window_frames)])
    counts = run_starts.diff(append=torch.tensor([window_frames]))
    return Frames(run_starts + counts // 2, counts.log())
