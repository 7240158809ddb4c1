"""Our events in the shapes of OpenAI's chat completions."""

import asyncio
import base64
import time
import uuid
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing

from cachetools import TTLCache

from voxmesh.errors import MeshError
from voxmesh.media.formats import make_encoder
from voxmesh.v1.gateway_pb2 import Reply
from voxmesh.v1.types_pb2 import Event, Finish, HeardToken, TokenLogprob, ToolCall, Usage
from voxmesh_services.gateway.api.bodies import Json
from voxmesh_services.gateway.api.openai_requests import ChatBody
from voxmesh_services.gateway.routing.choices import Choices
from voxmesh_services.gateway.routing.mesh import join_reply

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


def logprob_json(logprob: TokenLogprob) -> Json:
    def entry(own: TokenLogprob) -> Json:
        return {"token": own.token.decode(errors="backslashreplace"), "logprob": own.logprob, "bytes": list(own.token)}

    return entry(logprob) | {"top_logprobs": [entry(own) for own in logprob.top]}


def heard_logprob_json(token: HeardToken) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}


def _usage(choices: Sequence[Usage]) -> Json:
    """The prompt counts once."""
    first = choices[0]
    completion_tokens = sum(usage.completion_tokens for usage in choices)
    details = ("accepted_prediction_tokens", "rejected_prediction_tokens", "reasoning_tokens")
    return {
        "prompt_tokens": first.prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": first.prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": min(usage.cached_tokens for usage in choices)},
        "completion_tokens_details": {name: sum(getattr(usage, name) for usage in choices) for name in details},
    }


def _ending(finish: Finish) -> Json:
    return {"finish_reason": finish.reason} | ({"tool_call_cut_off": True} if finish.tool_call_cut_off else {})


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
        self._num_calls = [0] * body.n
        self._unsent_id = {"id": self._audio_id}

    async def whole(self, choices: Choices) -> Json:
        events: list[list[Event]] = [[] for _ in range(self._body.n)]
        async with aclosing(choices):
            async for index, event in choices:
                events[index].append(event)
        replies = [join_reply(own) for own in events]
        return self._head | {
            "object": "chat.completion",
            "choices": [await self._whole_choice(index, reply) for index, reply in enumerate(replies)],
            "usage": _usage([reply.finish.usage for reply in replies]),
        }

    async def _whole_choice(self, index: int, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text or (None if reply.tool_calls else "")}
        if self._speaks and (reply.text or not reply.tool_calls):
            data = to_base64(await asyncio.to_thread(self._encoder.encode, reply.audio, last=True))
            audio = {"id": self._audio_id, "data": data, "transcript": reply.text, "expires_at": self._keep(reply.text)}
            message |= {"content": None, "audio": audio}
        if reply.tool_calls:
            message["tool_calls"] = [_call(call) for call in reply.tool_calls]
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        return {"index": index, "message": message} | self._logprobs(reply) | _ending(reply.finish)

    def _logprobs(self, text: Reply | Event) -> Json:
        return {"logprobs": {"content": list(map(logprob_json, text.logprobs))}} if self._body.logprobs else {}

    async def chunks(self, choices: Choices) -> AsyncGenerator[Json, None]:
        head = self._head | {"object": "chat.completion.chunk"}
        begun = set()
        usages = []
        async with aclosing(choices):
            async for index, event in choices:
                changes = list(self._changes(index, event))
                if changes and index not in begun:
                    begun.add(index)
                    changes.insert(0, {"delta": {"role": "assistant"}})
                for change in changes:
                    yield head | {"choices": [{"index": index, "finish_reason": None} | change]}
                if event.HasField("finish"):
                    usages.append(event.finish.usage)
        if self._body.stream_options.include_usage:
            yield head | {"choices": [], "usage": _usage(usages)}

    def _changes(self, index: int, event: Event) -> Iterator[Json]:
        """To one choice."""
        if event.text or event.logprobs:
            self._text += event.text
            change = self._audio(transcript=event.text) if self._speaks else {"delta": {"content": event.text}}
            yield change | self._logprobs(event)
        elif event.audio:
            yield self._audio(data=to_base64(self._encoder.encode(event.audio)))
        elif event.reasoning:
            yield {"delta": {"reasoning_content": event.reasoning}}
        elif event.HasField("tool_call"):
            yield {"delta": {"tool_calls": [_call(event.tool_call) | {"index": self._num_calls[index]}]}}
            self._num_calls[index] += 1
        elif event.HasField("finish"):
            if not self._unsent_id:
                yield self._audio(data=to_base64(self._encoder.encode(b"", True)), expires_at=self._keep(self._text))
            yield {"delta": {}} | _ending(event.finish)

    def _keep(self, text: str) -> int:
        self._transcripts[self._audio_id] = text
        return self._created + KEPT_SECONDS

    def _audio(self, **fields: object) -> Json:
        """The id goes once, since clients join the deltas' strings."""
        audio = self._unsent_id | fields
        self._unsent_id = {}
        return {"delta": {"audio": audio}}


async def speech_events(pieces: AsyncGenerator[bytes, None]) -> AsyncGenerator[Json, None]:
    async with aclosing(pieces):
        async for piece in pieces:
            yield {"type": "speech.audio.delta", "audio": to_base64(piece)}
    yield {"type": "speech.audio.done", "usage": {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}}
