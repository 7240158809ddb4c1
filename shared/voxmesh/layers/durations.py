"""Phoneme durations at a requested speed."""

from torch import Tensor


def at_speed(frames: Tensor, speed: float) -> Tensor:
    """Return each phoneme's whole frames. End times are rounded up, since rounding each length would slow speech."""
    ends = (frames.double().cumsum(0) / speed).ceil().long()
    return ends.diff(prepend=ends.new_zeros(1))
