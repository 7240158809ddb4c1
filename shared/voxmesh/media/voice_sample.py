"""Decoding a recording of a voice to clone, and refusing one that cannot give a voice."""

import io

import numpy as np

from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.errors import InvalidInput, TooLarge
from voxmesh.media.audio import AudioFile

MIN_SECONDS = 1
MIN_SOUND_SECONDS = 0.5
FRAME_SAMPLES = OUTPUT_RATE // 50
SILENT_SWING = 1e-3  # from peak to peak within a frame, which is 66 dB under full scale


def decode_voice_sample(file: bytes, max_seconds: int) -> np.ndarray:
    """Return the recording as mono float32 at OUTPUT_RATE."""
    try:
        with AudioFile(io.BytesIO(file), max_seconds) as audio:
            samples = np.concatenate([np.zeros(0, np.float32), *audio.blocks(OUTPUT_RATE)])
    except TooLarge as error:
        raise InvalidInput(f"the voice sample is too long: {error}") from None
    except InvalidInput as error:
        raise InvalidInput(f"the voice sample cannot be used: {error}") from None
    if audio.unreadable:
        raise InvalidInput(f"the voice sample is damaged at {audio.unreadable[0][0]:.1f} s")
    if (seconds := len(samples) / OUTPUT_RATE) < MIN_SECONDS:
        raise InvalidInput(f"the voice sample is too short: it has {seconds:.2f} s, and needs {MIN_SECONDS}")
    frames = samples[: len(samples) - len(samples) % FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
    sound_seconds = np.count_nonzero(np.ptp(frames, axis=1) > SILENT_SWING) * FRAME_SAMPLES / OUTPUT_RATE
    if sound_seconds < MIN_SOUND_SECONDS:
        raise InvalidInput(f"the voice sample is silent: it has {sound_seconds:.2f} s of sound in {seconds:.1f} s")
    return samples[: max_seconds * OUTPUT_RATE]  # a codec's padding may pass the limit by a few milliseconds
