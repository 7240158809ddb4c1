"""OpenAI's transcriptions and translations: the form that asks for one, and the formats of the response."""

import json
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal, Self

from aiohttp import web
from pydantic import Field, model_validator

from voxmesh.client import join_transcription
from voxmesh.errors import InvalidInput
from voxmesh.transcripts.subtitles import to_srt, to_vtt
from voxmesh.v1.gateway_pb2 import Transcription
from voxmesh.v1.types_pb2 import Options
from voxmesh_services.gateway.api.bodies import Body, Json, Seed, TranscriptionConfig
from voxmesh_services.gateway.api.forms import Receive, read_multipart
from voxmesh_services.gateway.api.spool import SpooledUpload
from voxmesh_services.gateway.api.to_json import transcript_logprob_json
from voxmesh_services.gateway.api.transcriptions.diarized_json import SPEAKER_NOTE, diarized_json, diarized_segment
from voxmesh_services.gateway.api.transcriptions.verbose_json import losses_json, verbose_json
from voxmesh_services.gateway.routing.recording import Parts

LIST_FIELDS = ("include", "keywords", "languages", "timestamp_granularities")
NO_FILE = "send a multipart form with the audio as its file field"
LOSS_HEADERS = {"unreadable": "X-Unreadable-Seconds", "cut_short": "X-Cut-Short-Seconds"}
MAX_HEADER_RANGES = 100


class ServerVadChunking(Body):
    """These hints are accepted and ignored: the windows are always cut in pauses that the detector finds."""

    type: Literal["server_vad"]
    prefix_padding_ms: int = 0
    silence_duration_ms: int = 0
    threshold: float = 0


class TranscriptionBody(TranscriptionConfig):
    """The form's fields beside `file`."""

    response_format: Literal["json", "text", "srt", "vtt", "verbose_json", "diarized_json"] = "json"
    stream: bool = False
    temperature: float = 0
    include: list[Literal["logprobs"]] = []
    timestamp_granularities: list[Literal["word", "segment"]] = ["segment"]
    chunking_strategy: Literal["auto"] | ServerVadChunking = "auto"
    # These are extensions of voxmesh.
    seed: Seed | None = None
    skip_vad: bool = False
    track: int = Field(0, ge=0, lt=2**31)
    timeout_seconds: float | None = None

    @model_validator(mode="after")
    def _check_response_format(self) -> Self:
        if "word" in self.timestamp_granularities and (self.stream or self.response_format != "verbose_json"):
            raise InvalidInput("timestamp_granularities needs the response_format verbose_json, and no stream")
        if self.include and not (self.stream or self.response_format in ("json", "verbose_json")):
            raise InvalidInput("include needs the response_format json or verbose_json")
        return self

    @property
    def _is_diarized(self) -> bool:
        return self.response_format == "diarized_json"

    def to_options(self, translate: bool) -> Options:
        if translate and self._is_diarized:
            raise InvalidInput("response_format: a translation has no diarized_json")
        hearing = self.to_hearing()
        hearing.temperature = self.temperature
        hearing.translate = translate
        hearing.logprobs = bool(self.include)
        hearing.skip_vad = self.skip_vad
        hearing.track = self.track
        if self._is_diarized or (self.response_format not in ("json", "text") and not self.stream):
            hearing.timestamps = "word" if "word" in self.timestamp_granularities else "segment"
        return Options(
            language=self.spoken_language, hearing=hearing, seed=self.seed, timeout_seconds=self.timeout_seconds
        )

    def respond(self, whole: Transcription, translate: bool) -> web.Response:
        headers = _loss_headers(whole)
        match self.response_format:
            case "text":
                return web.Response(text=whole.text, headers=headers)
            case "srt":
                return web.Response(text=to_srt(whole.segments), headers=headers)
            case "vtt":
                return web.Response(text=to_vtt(whole.segments), content_type="text/vtt", headers=headers)
            case "verbose_json":
                body = verbose_json(whole, self.timestamp_granularities, translate)
            case "diarized_json":
                body = diarized_json(whole)
            case "json":
                body = {"text": whole.text}
        usage = {"type": "duration", "seconds": whole.total_seconds}
        return web.json_response(body | self._closing_fields(whole) | {"usage": usage}, headers=headers)

    async def events(self, parts: Parts) -> AsyncGenerator[Json, None]:
        received = []
        num_segments = 0
        async with aclosing(parts):
            async for part in parts:
                received.append(part)
                if part.text:
                    yield {"type": "transcript.text.delta", "delta": part.text} | self._logprobs(part)
                if self._is_diarized:
                    for segment in part.segments:
                        yield diarized_segment(num_segments, segment)
                        num_segments += 1
        whole = join_transcription(received)
        yield {"type": "transcript.text.done", "text": whole.text} | self._closing_fields(whole)

    def _closing_fields(self, whole: Transcription) -> Json:
        note = {"speaker_note": SPEAKER_NOTE} if self._is_diarized else {}
        return self._logprobs(whole) | losses_json(whole) | note

    def _logprobs(self, part: Transcription) -> Json:
        if not self.include:
            return {}
        tokens = (token for segment in part.segments for token in segment.tokens)
        return {"logprobs": [transcript_logprob_json(token) for token in tokens]}


def _loss_headers(whole: Transcription) -> dict[str, str]:
    """Text and subtitles have no other place to say where words may be missing."""
    headers = {}
    for name, pieces in losses_json(whole).items():
        ranges = [f"{piece['start']}-{piece['end']}" for piece in pieces]
        if len(ranges) > MAX_HEADER_RANGES:
            ranges[MAX_HEADER_RANGES:] = ["..."]
        headers[LOSS_HEADERS[name]] = ", ".join(ranges)
    return headers


async def read_form(request: web.Request, receive: Receive, upload: SpooledUpload) -> TranscriptionBody:
    """The file goes to `upload` as it arrives."""
    if request.content_type != "multipart/form-data":
        raise InvalidInput(NO_FILE)
    form = await read_multipart(request, receive, "file", upload.write)
    if not form.has_file:
        raise InvalidInput(NO_FILE)
    fields: dict[str, Any] = {}
    for name, text in form.fields:
        _add_field(fields, name.removesuffix("[]"), text)
    return TranscriptionBody.parse(json.dumps(fields))


def _add_field(fields: dict[str, Any], name: str, text: str) -> None:
    if name in LIST_FIELDS:
        fields.setdefault(name, []).append(text)
    elif member := re.fullmatch(r"chunking_strategy\[(\w+)\]", name):  # this is how the SDK sends an object
        if not isinstance(strategy := fields.setdefault("chunking_strategy", {}), dict):
            raise InvalidInput("the form holds more than one chunking_strategy")
        strategy[member[1]] = text
    else:
        fields[name] = text
