"""Finding speech that got no words. Recognisers skip whole sentences, mostly when the speaker or the language changes.

They seldom skip a sentence that they hear alone, so the window is cut around it and the parts are heard again.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from voxmesh.stages.encoder.speech_map import SpeechMap
from voxmesh.transcripts.segments import Token

MIN_GAP_SECONDS = 1.2  # the detector runs only where the starts of two tokens are this far apart
MIN_SKIPPED_SECONDS = 0.9  # no token takes this much speech
SEARCH_SECONDS = 1.0  # a cut falls this close to an end of the gap


def _is_skipped(gap: SpeechMap) -> bool:
    return gap.speech_seconds() >= MIN_SKIPPED_SECONDS or gap.has_whole_phrase()


def parts_to_hear_again(samples: np.ndarray, rate: int, tokens: Sequence[Token]) -> list[tuple[float, float]]:
    """Return the start and end seconds of parts that make up the window, or none if nothing was skipped."""
    seconds = len(samples) / rate
    starts = [min(token.start_seconds, seconds) for token in tokens if any(map(str.isalnum, token.text))]
    gaps = [
        (start, end)
        for start, end in pairwise([0, *starts, seconds])
        if end - start >= MIN_GAP_SECONDS and _is_skipped(SpeechMap(samples[int(start * rate) : int(end * rate)], rate))
    ]
    if not gaps:
        return []
    speech = SpeechMap(samples, rate)
    parts = speech.split(
        [speech.quietest(edge - SEARCH_SECONDS, edge + SEARCH_SECONDS) for gap in gaps for edge in gap]
    )
    if len(parts) == 1:  # the gap is the whole window, or nearly
        parts = speech.split([speech.quietest(seconds / 3, 2 * seconds / 3)])
    return parts if len(parts) > 1 else []
