"""A clip that arrives as a stream of `audio_samples` chunks, at any sample rate."""

from dataclasses import replace

import numpy as np
import soxr

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import MAX_AUDIO_SECONDS, MAX_RATE, check_audio_format, check_size
from voxmesh.errors import InvalidInput


class StreamedClip:
    """The first chunk's `sample_rate` holds for the clip. Without one, the samples are at the model's rate."""

    def __init__(self, rate: int) -> None:
        check_audio_format(rate)
        self._rate = rate
        self._data = bytearray()
        self._num_samples = 0

    def append(self, chunk: Chunk) -> None:
        if chunk.sample_rate not in (0, self._rate):
            raise InvalidInput(f"sample_rate changes within a clip, from {self._rate} to {chunk.sample_rate}")
        samples = chunk.tensors["samples"]
        self._num_samples += len(samples)
        check_size("the audio", self._num_samples / self._rate, MAX_AUDIO_SECONDS, "seconds")
        check_size("the audio", self._num_samples, MAX_AUDIO_SECONDS * MAX_RATE, "samples")
        self._data.extend(np.ascontiguousarray(samples).data)

    def whole(self) -> Chunk:
        samples = np.frombuffer(self._data, np.float32)
        return Chunk("audio_samples", tensors={"samples": samples}, sample_rate=self._rate)


def resampled(item: Chunk, rate: int) -> Chunk:
    """Return the item with its samples, if it has any, at `rate`."""
    if item.kind != "audio_samples" or item.sample_rate == rate:
        return item
    samples = soxr.resample(item.tensors["samples"], item.sample_rate, rate)
    if not np.isfinite(samples).all():
        raise InvalidInput("the audio holds samples that are far out of range")
    # Models are promised at least one sample.
    return replace(item, tensors={"samples": samples if len(samples) else np.zeros(1, np.float32)}, sample_rate=rate)
