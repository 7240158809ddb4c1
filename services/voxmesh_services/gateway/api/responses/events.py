"""Our events, as a response and the events that stream it."""

import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

from voxmesh.errors import MeshError
from voxmesh.v1.types_pb2 import Event, Finish, Message, Part, ToolCall
from voxmesh_services.gateway.api.bodies import Json
from voxmesh_services.gateway.api.responses.requests import ResponseBody
from voxmesh_services.gateway.api.responses.store import ResponseStore, StoredResponse, item_id
from voxmesh_services.gateway.api.to_json import error_body, logprob_json, unreadable_json
from voxmesh_services.gateway.routing.events import Events

INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}


def error_event(error: MeshError) -> Json:
    """The `openai` package raises on an event with the key `error`."""
    body = error_body(error)
    return {"type": "error"} | {name: body["error"][name] for name in ("code", "message", "param")} | body


class ResponseBuilder:
    """The output is a list of items. The last may be open: reasoning, or a message that is being written."""

    def __init__(self, body: ResponseBody, model: str, conversation: list[Message], store: ResponseStore) -> None:
        self._conversation = conversation
        self._store = store
        self._output: list[Json] = []
        self._open_part: Json | None = None
        self._reply = Message(role="assistant", parts=[Part(text="")])
        self._num_events = 0
        self.json: Json = body.echo() | {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }

    async def whole(self, events: Events) -> Json:
        async with aclosing(self.stream(events)) as stream:
            async for _ in stream:
                pass
        return self.json

    async def stream(self, events: Events) -> AsyncGenerator[Json, None]:
        """Nothing comes before the first event, so that a request can still be refused with a status."""
        async with aclosing(events):
            async for event in events:
                if not self._num_events:
                    yield self._event("created", response=self.json)
                    yield self._event("in_progress", response=self.json)
                for translated in self._translate(event):
                    yield translated

    def error_event(self, error: MeshError) -> Json:
        return error_event(error) | {"sequence_number": self._num_events}

    def store(self) -> None:
        self._store.add(StoredResponse(self.json, [*self._conversation, self._reply]))

    def _event(self, kind: str, **fields: object) -> Json:
        self._num_events += 1
        return {"type": f"response.{kind}", "sequence_number": self._num_events - 1, **fields}

    def _translate(self, event: Event) -> Iterator[Json]:
        if event.reasoning:
            yield from self._write("reasoning_text", event.reasoning)
        elif event.text or event.logprobs:
            self._reply.parts[0].text += event.text
            yield from self._write("output_text", event.text, logprobs=list(map(logprob_json, event.logprobs)))
        elif event.HasField("tool_call"):
            self._reply.tool_calls.append(event.tool_call)
            yield from self._call(event.tool_call)
        elif event.HasField("finish"):
            yield from self._finish(event.finish)

    def _item_event(self, kind: str, **fields: object) -> Json:
        return self._event(kind, output_index=len(self._output) - 1, **fields)

    def _part_event(self, kind: str, **fields: object) -> Json:
        return self._item_event(kind, item_id=self._output[-1]["id"], content_index=0, **fields)

    def _add_item(self, prefix: str, **fields: object) -> Iterator[Json]:
        yield from self._close_item()
        item = {"id": item_id(prefix, self.json["id"], len(self._output)), "status": "in_progress", **fields}
        self._output.append(item)
        yield self._item_event("output_item.added", item=item)

    def _write(self, kind: str, text: str, **logprobs: list[Json]) -> Iterator[Json]:
        if not (self._open_part and self._open_part["type"] == kind):
            part: Json = {"type": kind, "text": ""}
            if kind == "reasoning_text":
                yield from self._add_item("rs", type="reasoning", summary=[], content=[])
            else:
                yield from self._add_item("msg", type="message", role="assistant", content=[])
                part |= {"annotations": [], "logprobs": []}
            self._open_part = part
            yield self._part_event("content_part.added", part=part)
        self._open_part["text"] += text
        if logprobs:
            self._open_part["logprobs"] += logprobs["logprobs"]
        yield self._part_event(f"{kind}.delta", delta=text, **logprobs)

    def _close_item(self, status: str = "completed") -> Iterator[Json]:
        if part := self._open_part:
            self._open_part = None
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._part_event(f"{part['type']}.done", **whole)
            yield self._part_event("content_part.done", part=part)
            self._output[-1] |= {"status": status, "content": [part]}
            yield self._item_event("output_item.done", item=self._output[-1])

    def _call(self, call: ToolCall) -> Iterator[Json]:
        yield from self._add_item("fc", type="function_call", call_id=call.id, name=call.name, arguments="")
        item = self._output[-1]
        item |= {"status": "completed", "arguments": call.arguments}
        yield self._item_event("function_call_arguments.delta", item_id=item["id"], delta=call.arguments)
        yield self._item_event(
            "function_call_arguments.done", item_id=item["id"], name=call.name, arguments=call.arguments
        )
        yield self._item_event("output_item.done", item=item)

    def _finish(self, finish: Finish) -> Iterator[Json]:
        reason = INCOMPLETE_REASONS.get(finish.reason)
        status = "incomplete" if reason else "completed"
        if not (self._output or reason):  # an agent takes a response without a message for an unfinished turn
            yield from self._write("output_text", "", logprobs=[])
        yield from self._close_item(status)
        usage = finish.usage
        self.json = self.json | {
            **unreadable_json(finish),
            "status": status,
            "incomplete_details": {"reason": reason} if reason else None,
            "output": self._output,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        if finish.tool_call_cut_off:
            self.json["tool_call_cut_off"] = True
        if self.json["store"]:
            self.store()
        yield self._event(status, response=self.json)
