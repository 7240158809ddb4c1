"""A whole transcript as the `verbose_json` of OpenAI's API."""

from collections.abc import Collection
from typing import Any

from voxmesh.transcripts.languages import LANGUAGE_NAMES
from voxmesh.transcripts.segments import compression_ratio
from voxmesh.transcripts.speakers import speaker_label
from voxmesh.v1.gateway_pb2 import Transcription
from voxmesh.v1.types_pb2 import Segment

SEEKS_PER_SECOND = 100


def verbose_json(whole: Transcription, granularities: Collection[str], translated: bool) -> dict[str, Any]:
    language = "en" if translated else whole.language
    body: dict[str, Any] = {
        "task": "translate" if translated else "transcribe",
        "language": LANGUAGE_NAMES.get(language, language),
        "duration": whole.total_seconds,
        "text": whole.text,
    }
    if "segment" in granularities:
        body["segments"] = [_segment(index, segment) for index, segment in enumerate(whole.segments)]
    if "word" in granularities:
        words = (word for segment in whole.segments for word in segment.words)
        body["words"] = [{"word": w.text.strip(), "start": w.start_seconds, "end": w.end_seconds} for w in words]
    return body


def losses_json(whole: Transcription) -> dict[str, list[dict[str, float]]]:
    """The fields that say where words may be missing. They are absent if nothing was lost."""
    losses = {"unreadable": whole.unreadable, "cut_short": whole.cut_short}
    return {
        name: [{"start": round(piece.start_seconds, 3), "end": round(piece.end_seconds, 3)} for piece in pieces]
        for name, pieces in losses.items()
        if pieces
    }


def _segment(index: int, segment: Segment) -> dict[str, Any]:
    return {
        "id": index,
        "seek": int(SEEKS_PER_SECOND * segment.start_seconds),
        "start": segment.start_seconds,
        "end": segment.end_seconds,
        "text": segment.text,
        "tokens": [token.id for token in segment.tokens],
        "temperature": segment.temperature,
        "avg_logprob": sum(token.logprob for token in segment.tokens) / max(1, len(segment.tokens)),
        "compression_ratio": compression_ratio(segment.text),
        "no_speech_prob": segment.no_speech_prob,
        "language": segment.language,
    } | ({"speaker": speaker_label(segment.channel)} if segment.channel else {})
