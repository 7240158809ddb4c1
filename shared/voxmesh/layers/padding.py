"""How the rows of a [time, channels] tensor divide into signals, so that a layer serves one or a padded batch."""

import torch
from torch import Tensor


class Padding:
    """The base class stands for one signal with no padding, and costs nothing."""

    batch_size = 1

    def split(self, x: Tensor) -> Tensor:
        """Return x as [signals, time, ...]."""
        return x.unflatten(0, (self.batch_size, -1))

    def repeat(self, vectors: Tensor, x: Tensor) -> Tensor:
        """Return for each row of x its signal's row of `vectors`."""
        return vectors[:, None].expand(-1, len(x) // self.batch_size, -1).flatten(0, 1)

    def weights(self, x: Tensor) -> Tensor | None:
        """Return float32 [signals, time]: how many times each row counts in a statistic. None means once each."""
        return None

    def mask(self, x: Tensor) -> Tensor:
        """Return x with zeros in the padding, as a convolution needs its input."""
        return x

    def reverse(self, signals: Tensor) -> Tensor:
        """Reverse each of [signals, time, channels] in time. Its padding stays at its end."""
        return signals.flip(1)

    def key_mask(self, x: Tensor) -> Tensor | None:
        """Return bool [signals, 1, 1, time], which is true for the keys that attention may read."""
        return None


UNPADDED = Padding()


class RightPadding(Padding):
    """Signals of these `lengths` lie end to end, each padded to `size` positions. No method reads a value on the host.

    A tensor may have several rows for each position, and then fewer than `size` extra rows at the end of each signal.
    """

    def __init__(self, lengths: Tensor, size: int) -> None:
        self.batch_size = len(lengths)
        self._lengths = lengths.clamp(min=1)[:, None]  # A graph's spare rows have length 0.
        self._size = size
        self._masks: dict[int, Tensor] = {}
        self._weights: dict[int, Tensor] = {}

    def _is_real(self, x: Tensor) -> Tensor:
        if len(x) not in self._masks:
            rows = len(x) // self.batch_size
            rate, extra_rows = divmod(rows, self._size)
            self._masks[len(x)] = torch.arange(rows, device=x.device) < self._lengths * rate + extra_rows
        return self._masks[len(x)]

    def weights(self, x: Tensor) -> Tensor:
        if len(x) not in self._weights:
            self._weights[len(x)] = self._is_real(x).float()
        return self._weights[len(x)]

    def mask(self, x: Tensor) -> Tensor:
        return x.where(self._is_real(x).view(-1, 1), 0)

    def reverse(self, signals: Tensor) -> Tensor:
        sources = (self._lengths - 1 - torch.arange(self._size, device=signals.device)) % self._size
        return signals.gather(1, sources[..., None].expand_as(signals))

    def key_mask(self, x: Tensor) -> Tensor:
        return self._is_real(x)[:, None, None]
