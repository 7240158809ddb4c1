"""Our events in the shapes of OpenAI's chat completions."""

import base64
import time
import uuid
from collections.abc import Iterator
from typing import Any

from voxmesh.errors import MeshError
from voxmesh.v1.gateway_pb2 import Reply
from voxmesh.v1.types_pb2 import Event, Usage
from voxmesh_services.gateway.formats import make_encoder
from voxmesh_services.gateway.openai_requests import ChatBody

Json = dict[str, Any]


def error_body(error: MeshError) -> Json:
    kind = "server_error" if error.http_status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code.lower()}}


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


class Completion:
    """One chat completion, whole or as chunks. With speech, the text is the audio's transcript."""

    def __init__(self, body: ChatBody, model: str) -> None:
        self._body, self._speaks = body, "audio" in body.modalities
        self._encoder = make_encoder(body.audio.format or ("pcm16" if body.stream else "wav"))
        name = uuid.uuid4().hex
        self._audio_id, self._created = f"audio_{name}", int(time.time())
        self._head = {"id": f"chatcmpl-{name}", "created": self._created, "model": model}

    def whole(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text}
        if self._speaks:
            audio = self._audio(reply.audio, last=True) | {"transcript": reply.text}
            message |= {"content": None, "audio": audio}
        choice = {"index": 0, "message": message, "finish_reason": reply.finish.reason}
        return self._head | {
            "object": "chat.completion",
            "choices": [choice],
            "usage": _usage(reply.finish.usage),
        }

    def opening(self) -> Json:
        return self._chunk({"role": "assistant"})

    def chunks(self, event: Event) -> Iterator[Json]:
        if event.text:
            spoken = {"audio": {"id": self._audio_id, "transcript": event.text}}
            yield self._chunk(spoken if self._speaks else {"content": event.text})
        elif event.audio:
            yield self._chunk({"audio": self._audio(event.audio)})
        elif event.HasField("finish"):
            if self._speaks:
                yield self._chunk({"audio": self._audio(b"", last=True)})
            yield self._chunk({}, event.finish.reason)
            if self._body.stream_options.include_usage:
                yield self._chunk({}) | {"choices": [], "usage": _usage(event.finish.usage)}

    def _audio(self, pcm: bytes, last: bool = False) -> Json:
        audio = {"id": self._audio_id, "data": base64.b64encode(self._encoder.encode(pcm, last)).decode()}
        return audio | {"expires_at": self._created} if last else audio

    def _chunk(self, delta: Json, reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}
