"""How long a voice holds each phoneme."""

from torch import Tensor


def at_speed(frames: Tensor, speed: float) -> Tensor:
    """Whole frames for each phoneme. Their ends are rounded, since rounded lengths would add up to a slower pace."""
    ends = (frames.double().cumsum(0) / speed).ceil().long()
    return ends.diff(prepend=ends.new_zeros(1))
