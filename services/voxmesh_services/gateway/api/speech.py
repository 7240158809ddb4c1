"""/v1/audio/speech: its request, and its reply as JSON events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Literal

from pydantic import Field

from voxmesh.errors import InvalidInput
from voxmesh.media.formats import Format, PcmEncoder, rate_of
from voxmesh.v1.types_pb2 import Event, Options, Word
from voxmesh_services.gateway.api.bodies import CloneBody, Extensions, Json, SampleRate, Voice
from voxmesh_services.gateway.api.to_json import skipped_json, to_base64
from voxmesh_services.gateway.routing.events import Events


class SpeechSettings(Extensions):
    model: str = ""
    voice: Voice = ""
    clone: CloneBody | None = None
    instructions: str = ""  # a talker that takes no style ignores them
    response_format: Format = "mp3"
    speed: float | None = None
    sample_rate: SampleRate | None = None
    language: Annotated[str, Field(max_length=35)] = ""
    word_times: bool = False

    def to_options(self) -> Options:
        return Options(
            voice=self.voice,
            clone=self.clone.to_sample() if self.clone else None,
            instructions=self.instructions,
            speed=self.speed,
            sample_rate=rate_of(self.response_format, self.sample_rate),
            language=self.language,
            word_times=self.word_times,
            **self.extensions(),
        )


class SpeechBody(SpeechSettings):
    input: str
    stream_format: Literal["audio", "sse"] = "audio"

    def to_options(self) -> Options:
        if self.word_times and self.stream_format != "sse":
            raise InvalidInput('word_times: they need "stream_format": "sse", since audio has no place for them')
        return super().to_options()


def _word_json(word: Word) -> Json:
    return {"word": word.text.strip(), "start": word.start_seconds, "end": word.end_seconds}


def _encode(encoder: PcmEncoder, event: Event) -> bytes:
    """A format's header waits for the first audio, so that an error before that still gets its HTTP status."""
    is_last = event.HasField("finish")
    return encoder.encode(event.audio, last=is_last) if event.audio or is_last else b""


async def speech_events(encoder: PcmEncoder, events: Events) -> AsyncGenerator[Json, None]:
    async with aclosing(events):
        async for event in events:
            if event.HasField("word_times"):
                yield {"type": "speech.words", "words": list(map(_word_json, event.word_times.words))}
            elif event.HasField("skipped"):
                yield {"type": "speech.skipped"} | skipped_json(event.skipped)
            elif chunk := _encode(encoder, event):
                yield {"type": "speech.audio.delta", "audio": to_base64(chunk)}
    yield {"type": "speech.audio.done", "usage": {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}}


async def speech_audio(encoder: PcmEncoder, events: Events) -> AsyncGenerator[bytes, None]:
    async with aclosing(events):
        async for event in events:
            if chunk := _encode(encoder, event):
                yield chunk
