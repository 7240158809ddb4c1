"""Our events in the shapes of OpenAI's chat completions."""

import asyncio
import base64
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from cachetools import TTLCache

from voxmesh.errors import MeshError
from voxmesh.media.formats import make_encoder
from voxmesh.v1.gateway_pb2 import Reply
from voxmesh.v1.types_pb2 import Event, ToolCall, Usage
from voxmesh_services.gateway.api.openai_requests import ChatBody
from voxmesh_services.gateway.routing.leg import Events

Json = dict[str, Any]
KEPT_SECONDS, KEPT_CHARACTERS = 3600, 2**24


class Transcripts(TTLCache[str, str]):
    """The text of spoken replies, which a later request may name by their audio's id."""

    def __init__(self) -> None:
        super().__init__(KEPT_CHARACTERS, KEPT_SECONDS, getsizeof=lambda text: 256 + len(text))


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def error_body(error: MeshError) -> Json:
    kind = "server_error" if error.http_status >= 500 else "invalid_request_error"
    body = {"message": str(error), "type": kind, "param": None, "code": error.code.lower()}
    if error.reason:
        body["reason"] = error.reason.name.lower()
    return {"error": body}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": usage.accepted_prediction_tokens,
            "rejected_prediction_tokens": usage.rejected_prediction_tokens,
        },
    }


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class Completion:
    """One chat completion, whole or as chunks. With speech, the text is the audio's transcript."""

    def __init__(self, body: ChatBody, model: str, transcripts: Transcripts) -> None:
        self._body = body
        self._speaks = "audio" in body.modalities
        self._transcripts = transcripts
        self._encoder = make_encoder(body.audio_format, body.audio.sample_rate)
        name = uuid.uuid4().hex
        self._audio_id = f"audio_{name}"
        self._created = int(time.time())
        self._head = {"id": f"chatcmpl-{name}", "created": self._created, "model": model}
        self._text = ""
        self._calls = 0
        self._unsent_id = {"id": self._audio_id}

    async def whole(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text or (None if reply.tool_calls else "")}
        if self._speaks and (reply.text or not reply.tool_calls):
            data = to_base64(await asyncio.to_thread(self._encoder.encode, reply.audio, last=True))
            audio = {"id": self._audio_id, "data": data, "transcript": reply.text, "expires_at": self._keep(reply.text)}
            message |= {"content": None, "audio": audio}
        if reply.tool_calls:
            message["tool_calls"] = [_call(call) for call in reply.tool_calls]
        choice = {"index": 0, "message": message, "finish_reason": reply.finish.reason}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply.finish.usage)}

    async def chunks(self, events: Events) -> AsyncGenerator[Json, None]:
        opening = [self._chunk({"role": "assistant"})]
        async with aclosing(events):
            async for event in events:
                if chunks := list(self._chunks(event)):
                    for chunk in opening + chunks:
                        yield chunk
                    opening = []

    def _chunks(self, event: Event) -> Iterator[Json]:
        if event.text:
            self._text += event.text
            yield self._audio(transcript=event.text) if self._speaks else self._chunk({"content": event.text})
        elif event.audio:
            yield self._audio(data=to_base64(self._encoder.encode(event.audio)))
        elif event.HasField("tool_call"):
            yield self._chunk({"tool_calls": [_call(event.tool_call) | {"index": self._calls}]})
            self._calls += 1
        elif event.HasField("finish"):
            if not self._unsent_id:
                yield self._audio(data=to_base64(self._encoder.encode(b"", True)), expires_at=self._keep(self._text))
            yield self._chunk({}, event.finish.reason)
            if self._body.stream_options.include_usage:
                yield self._chunk({}) | {"choices": [], "usage": _usage(event.finish.usage)}

    def _keep(self, text: str) -> int:
        self._transcripts[self._audio_id] = text
        return self._created + KEPT_SECONDS

    def _audio(self, **fields: object) -> Json:
        """The id goes once, since clients join the deltas' strings."""
        audio = self._unsent_id | fields
        self._unsent_id = {}
        return self._chunk({"audio": audio})

    def _chunk(self, delta: Json, reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}


async def speech_events(pieces: AsyncGenerator[bytes, None]) -> AsyncGenerator[Json, None]:
    async with aclosing(pieces):
        async for piece in pieces:
            yield {"type": "speech.audio.delta", "audio": to_base64(piece)}
    yield {"type": "speech.audio.done", "usage": {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}}
