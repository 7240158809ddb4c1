"""/v1/audio/speech: its request, and its audio as server-sent events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Literal

from voxmesh.media.formats import Format, rate_of
from voxmesh.v1.types_pb2 import Options
from voxmesh_services.gateway.api.bodies import Extensions, Json, SampleRate, Voice
from voxmesh_services.gateway.api.to_json import to_base64


class SpeechBody(Extensions):
    model: str = ""
    input: str
    voice: Voice = ""
    instructions: str = ""  # a hint: neither family's talker takes a style
    response_format: Format = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"
    speed: float | None = None
    sample_rate: SampleRate | None = None

    def to_options(self) -> Options:
        rate = rate_of(self.response_format, self.sample_rate)
        return Options(voice=self.voice, speed=self.speed, sample_rate=rate, **self.extensions())


async def speech_events(chunks: AsyncGenerator[bytes, None]) -> AsyncGenerator[Json, None]:
    async with aclosing(chunks):
        async for chunk in chunks:
            yield {"type": "speech.audio.delta", "audio": to_base64(chunk)}
    yield {"type": "speech.audio.done", "usage": {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}}
