"""A transcript as the `diarized_json` of OpenAI's API, with a speaker for each channel that has its own."""

from typing import Any

from voxmesh.transcripts.speakers import UNKNOWN_SPEAKER, speaker_label
from voxmesh.v1.gateway_pb2 import Transcription
from voxmesh.v1.types_pb2 import Segment

SPEAKER_NOTE = (
    "Speakers within one channel are not told apart. A letter names a channel, and the speaker is"
    f" '{UNKNOWN_SPEAKER}' where the audio has one channel or its channels carry the same sound."
)


def diarized_json(whole: Transcription) -> dict[str, Any]:
    return {
        "task": "transcribe",
        "duration": whole.total_seconds,
        "text": whole.text,
        "segments": [diarized_segment(index, segment) for index, segment in enumerate(whole.segments)],
    }


def diarized_segment(index: int, segment: Segment) -> dict[str, Any]:
    return {
        "type": "transcript.text.segment",
        "id": f"seg_{index}",
        "start": segment.start_seconds,
        "end": segment.end_seconds,
        "text": segment.text.strip(),
        "speaker": speaker_label(segment.channel),
    }
