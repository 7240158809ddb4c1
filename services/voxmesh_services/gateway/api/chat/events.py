"""Our events in the shapes of OpenAI's chat completions."""

import asyncio
import sys
import time
import uuid
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing

from voxmesh.media.formats import make_encoder
from voxmesh.v1.gateway_pb2 import Reply
from voxmesh.v1.types_pb2 import Event, Finish, SkippedText, ToolCall, Usage
from voxmesh_services.gateway.api.bodies import Json
from voxmesh_services.gateway.api.caller_cache import CallerCache
from voxmesh_services.gateway.api.chat.requests import ChatBody
from voxmesh_services.gateway.api.to_json import logprob_json, skipped_json, to_base64, unreadable_json
from voxmesh_services.gateway.routing.choices import Choices
from voxmesh_services.gateway.routing.events import join_reply

KEPT_SECONDS = 3600
KEPT_BYTES = 2**24


class TranscriptStore(CallerCache[str]):
    """The text of spoken replies, which a later request may name by their audio's id."""

    def __init__(self) -> None:
        super().__init__(KEPT_BYTES, KEPT_SECONDS, lambda text: 256 + sys.getsizeof(text))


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


def _finish_json(finish: Finish) -> Json:
    cut_off = {"tool_call_cut_off": True} if finish.tool_call_cut_off else {}
    return {"finish_reason": finish.reason} | cut_off | unreadable_json(finish)


def _skipped_json(skipped: Sequence[SkippedText]) -> Json:
    return {"skipped": list(map(skipped_json, skipped))} if skipped else {}


def _tool_call_json(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class Completion:
    """One chat completion, whole or as chunks. With speech, the text is the audio's transcript."""

    def __init__(self, body: ChatBody, model: str, transcripts: TranscriptStore) -> None:
        self._body = body
        self._speaks = "audio" in body.modalities
        self._transcripts = transcripts
        self._encoder = make_encoder(body.audio_format, body.audio.sample_rate)
        name = uuid.uuid4().hex
        self._audio_id = f"audio_{name}"
        self._created = int(time.time())
        self._common_fields = {"id": f"chatcmpl-{name}", "created": self._created, "model": model}
        self._text = ""
        self._num_calls = [0] * body.n
        self._has_sent_audio = False

    async def whole(self, choices: Choices) -> Json:
        events: list[list[Event]] = [[] for _ in range(self._body.n)]
        async with aclosing(choices):
            async for index, event in choices:
                events[index].append(event)
        replies = [join_reply(choice_events) for choice_events in events]
        return self._common_fields | {
            "object": "chat.completion",
            "choices": [await self._whole_choice(index, reply) for index, reply in enumerate(replies)],
            "usage": _usage([reply.finish.usage for reply in replies]),
        }

    async def _whole_choice(self, index: int, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text or (None if reply.tool_calls else "")}
        if self._speaks and (reply.text or not reply.tool_calls):
            data = to_base64(await asyncio.to_thread(self._encoder.encode, reply.audio, last=True))
            expires_at = self._store_transcript(reply.text)
            audio = {"id": self._audio_id, "data": data, "transcript": reply.text, "expires_at": expires_at}
            message |= {"content": None, "audio": audio}
        if reply.tool_calls:
            message["tool_calls"] = [_tool_call_json(call) for call in reply.tool_calls]
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        choice = {"index": index, "message": message} | _skipped_json(reply.skipped)
        return choice | self._logprobs(reply) | _finish_json(reply.finish)

    def _logprobs(self, text: Reply | Event) -> Json:
        return {"logprobs": {"content": list(map(logprob_json, text.logprobs))}} if self._body.logprobs else {}

    async def chunks(self, choices: Choices) -> AsyncGenerator[Json, None]:
        common_fields = self._common_fields | {"object": "chat.completion.chunk"}
        begun = set()
        usages = []
        async with aclosing(choices):
            async for index, event in choices:
                deltas = list(self._deltas(index, event))
                if deltas and index not in begun:
                    begun.add(index)
                    deltas.insert(0, {"delta": {"role": "assistant"}})
                for delta in deltas:
                    yield common_fields | {"choices": [{"index": index, "finish_reason": None} | delta]}
                if event.HasField("finish"):
                    usages.append(event.finish.usage)
        if self._body.stream_options.include_usage:
            yield common_fields | {"choices": [], "usage": _usage(usages)}

    def _deltas(self, index: int, event: Event) -> Iterator[Json]:
        """Yield the deltas that an event makes to one choice."""
        if event.text or event.logprobs:
            self._text += event.text
            delta = self._audio(transcript=event.text) if self._speaks else {"delta": {"content": event.text}}
            yield delta | self._logprobs(event)
        elif event.audio:
            yield self._audio(data=to_base64(self._encoder.encode(event.audio)))
        elif event.reasoning:
            yield {"delta": {"reasoning_content": event.reasoning}}
        elif event.HasField("skipped"):
            yield {"delta": {}} | _skipped_json([event.skipped])
        elif event.HasField("tool_call"):
            yield {"delta": {"tool_calls": [_tool_call_json(event.tool_call) | {"index": self._num_calls[index]}]}}
            self._num_calls[index] += 1
        elif event.HasField("finish"):
            if self._has_sent_audio:
                tail = to_base64(self._encoder.encode(b"", last=True))
                yield self._audio(data=tail, expires_at=self._store_transcript(self._text))
            yield {"delta": {}} | _finish_json(event.finish)

    def _store_transcript(self, text: str) -> int:
        """Return the time at which the stored transcript expires."""
        self._transcripts[self._audio_id] = text
        return self._created + KEPT_SECONDS

    def _audio(self, **fields: object) -> Json:
        """The id goes once, since clients join the deltas' strings."""
        audio = fields if self._has_sent_audio else {"id": self._audio_id} | fields
        self._has_sent_audio = True
        return {"delta": {"audio": audio}}
