"""Our live events, as the server's events of OpenAI's Realtime protocol."""

from collections.abc import Callable
from typing import Any

from voxmesh.errors import MeshError
from voxmesh.media.formats import make_encoder
from voxmesh.v1.types_pb2 import Event, Finish, Message, ToolCall
from voxmesh_services.gateway.api.bodies import Json
from voxmesh_services.gateway.api.openai_replies import error_body, to_base64
from voxmesh_services.gateway.api.realtime.requests import Session
from voxmesh_services.gateway.live.history import Entry, History, new_id

Send = Callable[..., None]  # an event's type, and its fields
ENDINGS = {
    "length": {"type": "incomplete", "reason": "max_output_tokens"},
    "content_filter": {"type": "incomplete", "reason": "content_filter"},
    "interrupted": {"type": "cancelled", "reason": "turn_detected"},
    "cancelled": {"type": "cancelled", "reason": "client_cancelled"},
    "failed": {"type": "failed"},
}


def item_json(entry: Entry, status: str = "completed") -> Json:
    message = entry.message
    head = {"id": entry.id, "object": "realtime.item", "status": status}
    if message.tool_calls:
        call = message.tool_calls[0]
        return head | {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}
    if message.role == "tool":
        return head | {"type": "function_call_output", "call_id": message.tool_call_id, "output": entry.text}
    side = "output" if message.role == "assistant" else "input"
    if entry.speech or entry.transcript is not None:
        content = [{"type": f"{side}_audio", "transcript": entry.transcript or entry.text}]
    else:
        kinds = (part.media.kind if part.HasField("media") else "text" for part in message.parts)
        content = [
            {"type": f"{side}_text", "text": part.text}
            if kind == "text"
            else {"type": "input_audio" if kind == "audio" else "input_image"}
            for kind, part in zip(kinds, message.parts, strict=True)
        ]
    return head | {"type": "message", "role": message.role, "content": content}


class Response:
    """One reply. Its message opens with its first word, so a reply that only calls a tool has none."""

    def __init__(self, send: Send, entry: Entry, history: History, session: Session, metadata: Json | None) -> None:
        self.id = new_id("resp")
        self._send = send
        self._entry = entry
        self._history = history
        self.error: MeshError | None = None
        spoken = session.audio.output
        self._encoder = make_encoder(spoken.format.name, spoken.format.samples_per_second)
        self._words = "response.output_audio_transcript" if entry.speech else "response.output_text"
        self._field = "transcript" if entry.speech else "text"
        self._output: list[Entry] = []
        self._text = ""
        self._head = {
            "id": self.id,
            "object": "realtime.response",
            "metadata": metadata,
            "output_modalities": ["audio" if entry.speech else "text"],
            "max_output_tokens": session.max_output_tokens,
            "audio": {"output": spoken.model_dump(exclude={"speed"}, exclude_none=True)},
        }
        send("response.created", response=self._head | {"status": "in_progress", "status_details": None, "output": []})

    def push(self, event: Event) -> None:
        if event.HasField("finish"):
            return self._finish(event.finish)
        if event.HasField("tool_call"):
            return self._call(event.tool_call)
        if event.reasoning:  # the protocol has no place for it
            return
        if self._entry not in self._output:
            self._announce(self._entry, "added", item_json(self._entry, "in_progress") | {"content": []})
            self._part("response.content_part.added", part=self._content(""))
        if event.text:
            self._text += event.text
            self._part(f"{self._words}.delta", delta=event.text)
        elif audio := self._encoder.encode(event.audio):
            self._part("response.output_audio.delta", delta=to_base64(audio))

    def _content(self, text: str) -> Json:
        return {"type": "audio" if self._entry.speech else "text", self._field: text}

    def _place(self, entry: Entry) -> Json:
        return {"response_id": self.id, "output_index": self._output.index(entry)}

    def _part(self, kind: str, **fields: Any) -> None:
        self._send(kind, **self._place(self._entry), item_id=self._entry.id, content_index=0, **fields)

    def _announce(self, entry: Entry, moment: str, item: Json) -> None:
        if moment == "added":
            self._output.append(entry)
        self._send(f"response.output_item.{moment}", **self._place(entry), item=item)
        if any(own.id == entry.id for own in self._history.entries):
            self._send(
                f"conversation.item.{moment}", previous_item_id=self._history.before(entry.id) or None, item=item
            )

    def _call(self, call: ToolCall) -> None:
        entry = Entry(Message(role="assistant", tool_calls=[call]), call.id)
        self._announce(entry, "added", item_json(entry, "in_progress") | {"arguments": ""})
        place = self._place(entry) | {"item_id": entry.id, "call_id": call.id}
        self._send("response.function_call_arguments.delta", **place, delta=call.arguments)
        self._send("response.function_call_arguments.done", **place, name=call.name, arguments=call.arguments)
        self._announce(entry, "done", item_json(entry))

    def _finish(self, finish: Finish) -> None:
        details: Json | None = ENDINGS.get(finish.reason)
        if details and self.error and finish.reason == "failed":
            details = details | {"error": error_body(self.error)["error"]}
        output = [item_json(e, "incomplete" if details and e is self._entry else "completed") for e in self._output]
        if self._entry in self._output:
            if self._entry.speech:
                self._part("response.output_audio.done")
            self._part(f"{self._words}.done", **{self._field: self._text})
            self._part("response.content_part.done", part=self._content(self._text))
            self._announce(self._entry, "done", output[self._output.index(self._entry)])
        read = finish.usage.prompt_tokens
        written = finish.usage.completion_tokens
        usage = {
            "total_tokens": read + written,
            "input_tokens": read,
            "output_tokens": written,
            "input_token_details": {
                "cached_tokens": finish.usage.cached_tokens,
                "text_tokens": read,
                "audio_tokens": 0,
            },
            "output_token_details": {"text_tokens": written, "audio_tokens": 0},
        }
        ending = {"status": details["type"] if details else "completed", "status_details": details}
        self._send("response.done", response=self._head | ending | {"output": output, "usage": usage})
