"""Our live events, as the server's events of OpenAI's Realtime protocol."""

from collections.abc import Callable
from typing import Any

from voxmesh.errors import MeshError
from voxmesh.media.formats import make_encoder
from voxmesh.v1.types_pb2 import Event, Finish, Message, ToolCall
from voxmesh_services.gateway.api.bodies import Json
from voxmesh_services.gateway.api.realtime.requests import Session
from voxmesh_services.gateway.api.to_json import error_body, skipped_json, to_base64
from voxmesh_services.gateway.live.history import Entry, History, new_id

Send = Callable[..., None]  # an event's type, and its fields
STATUS_DETAILS = {
    "length": {"type": "incomplete", "reason": "max_output_tokens"},
    "content_filter": {"type": "incomplete", "reason": "content_filter"},
    "interrupted": {"type": "cancelled", "reason": "turn_detected"},
    "cancelled": {"type": "cancelled", "reason": "client_cancelled"},
    "failed": {"type": "failed"},
}


def item_json(entry: Entry, status: str = "completed") -> Json:
    message = entry.message
    common_fields = {"id": entry.id, "object": "realtime.item", "status": status}
    if message.tool_calls:
        call = message.tool_calls[0]
        return common_fields | {
            "type": "function_call",
            "call_id": call.id,
            "name": call.name,
            "arguments": call.arguments,
        }
    if message.role == "tool":
        return common_fields | {"type": "function_call_output", "call_id": message.tool_call_id, "output": entry.text}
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
    return common_fields | {"type": "message", "role": message.role, "content": content}


class RealtimeResponse:
    """The events of one reply. Its message opens with its first word, so a reply that only calls a tool has none."""

    def __init__(self, send: Send, entry: Entry, history: History, session: Session, metadata: Json | None) -> None:
        self.id = new_id("resp")
        self._send = send
        self._entry = entry
        self._history = history
        self.error: MeshError | None = None
        audio_out = session.audio.output
        self._encoder = make_encoder(audio_out.format.name, audio_out.format.samples_per_second)
        self._text_event = "response.output_audio_transcript" if entry.speech else "response.output_text"
        self._text_field = "transcript" if entry.speech else "text"
        self._output: list[Entry] = []
        self._text = ""
        self._skipped: list[Json] = []
        self._common_fields = {
            "id": self.id,
            "object": "realtime.response",
            "metadata": metadata,
            "output_modalities": ["audio" if entry.speech else "text"],
            "max_output_tokens": session.max_output_tokens,
            "audio": {"output": audio_out.model_dump(exclude={"speed"}, exclude_none=True)},
        }
        send(
            "response.created",
            response=self._common_fields | {"status": "in_progress", "status_details": None, "output": []},
        )

    def push(self, event: Event) -> None:
        if event.HasField("finish"):
            return self._finish(event.finish)
        if event.HasField("tool_call"):
            return self._call(event.tool_call)
        if event.HasField("skipped"):  # it goes in `response.done`, since some clients fail on an unknown event
            return self._skipped.append(skipped_json(event.skipped))
        if event.reasoning:  # the protocol has no place for it
            return
        if self._entry not in self._output:
            self._send_item(self._entry, "added", item_json(self._entry, "in_progress") | {"content": []})
            self._send_part("response.content_part.added", part=self._content(""))
        if event.text:
            self._text += event.text
            self._send_part(f"{self._text_event}.delta", delta=event.text)
        elif audio := self._encoder.encode(event.audio):
            self._send_part("response.output_audio.delta", delta=to_base64(audio))

    def _content(self, text: str) -> Json:
        return {"type": "audio" if self._entry.speech else "text", self._text_field: text}

    def _position(self, entry: Entry) -> Json:
        return {"response_id": self.id, "output_index": self._output.index(entry)}

    def _send_part(self, kind: str, **fields: Any) -> None:
        self._send(kind, **self._position(self._entry), item_id=self._entry.id, content_index=0, **fields)

    def _send_item(self, entry: Entry, phase: str, item: Json) -> None:
        if phase == "added":
            self._output.append(entry)
        self._send(f"response.output_item.{phase}", **self._position(entry), item=item)
        if any(other.id == entry.id for other in self._history.entries):
            self._send(
                f"conversation.item.{phase}", previous_item_id=self._history.id_before(entry.id) or None, item=item
            )

    def _call(self, call: ToolCall) -> None:
        entry = Entry(Message(role="assistant", tool_calls=[call]), call.id)
        self._send_item(entry, "added", item_json(entry, "in_progress") | {"arguments": ""})
        position = self._position(entry) | {"item_id": entry.id, "call_id": call.id}
        self._send("response.function_call_arguments.delta", **position, delta=call.arguments)
        self._send("response.function_call_arguments.done", **position, name=call.name, arguments=call.arguments)
        self._send_item(entry, "done", item_json(entry))

    def _finish(self, finish: Finish) -> None:
        details: Json | None = STATUS_DETAILS.get(finish.reason)
        if details and self.error and finish.reason == "failed":
            details = details | {"error": error_body(self.error)["error"]}
        output = [item_json(e, "incomplete" if details and e is self._entry else "completed") for e in self._output]
        if self._entry in self._output:
            if self._entry.speech:
                self._send_part("response.output_audio.done")
            self._send_part(f"{self._text_event}.done", **{self._text_field: self._text})
            self._send_part("response.content_part.done", part=self._content(self._text))
            self._send_item(self._entry, "done", output[self._output.index(self._entry)])
        num_input = finish.usage.prompt_tokens
        num_output = finish.usage.completion_tokens
        usage = {
            "total_tokens": num_input + num_output,
            "input_tokens": num_input,
            "output_tokens": num_output,
            "input_token_details": {
                "cached_tokens": finish.usage.cached_tokens,
                "text_tokens": num_input,
                "audio_tokens": 0,
            },
            "output_token_details": {"text_tokens": num_output, "audio_tokens": 0},
        }
        status_fields: Json = {"status": details["type"] if details else "completed", "status_details": details}
        if self._skipped:
            status_fields["skipped"] = self._skipped
        self._send("response.done", response=self._common_fields | status_fields | {"output": output, "usage": usage})
