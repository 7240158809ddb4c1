"""Which frames of a window Whisper computes.

A short clip is padded to 30 s, and cutting that padding off makes Whisper repeat itself. But the padding's frames
are much alike, so one can stand for several. Attention then weights it by their number, through a bias on its score.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# A frame is 20 ms.
MARGIN_FRAMES = 50  # the padding right after the sound is all kept
END_FRAMES = 32  # the window's last frames are all kept, since they differ from the rest
STRIDE_FRAMES = 7
# A clip of a word or two has no context to resolve ambiguity, and gets more errors at the wider stride.
SHORT_SOUND_FRAMES = 75
SHORT_STRIDE_FRAMES = 2


class KeptFrames(NamedTuple):
    indices: Tensor
    log_counts: Tensor | None  # the log of how many frames each index stands for; None if all are computed


def all_frames(window_frames: int) -> KeptFrames:
    return KeptFrames(torch.arange(window_frames), None)


def thin_padding(sound_frames: int, window_frames: int) -> KeptFrames:
    start = sound_frames + MARGIN_FRAMES
    end = window_frames - END_FRAMES
    if start >= end:
        return all_frames(window_frames)
    stride = SHORT_STRIDE_FRAMES if sound_frames <= SHORT_SOUND_FRAMES else STRIDE_FRAMES
    run_starts = torch.cat([torch.arange(start), torch.arange(start, end, stride), torch.arange(end, window_frames)])
    counts = run_starts.diff(append=torch.tensor([window_frames]))
    return KeptFrames(run_starts + counts // 2, counts.log())
