"""A live conversation's items, and the prompt that they make."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from voxmesh.chat.messages import append_message
from voxmesh.core.limits import MAX_HISTORY_BYTES, MAX_HISTORY_ITEMS, MAX_MEDIA_ITEMS
from voxmesh.errors import InvalidInput, NotFound
from voxmesh.v1.types_pb2 import Message, Part
from voxmesh_services.gateway.live.agreement import TimedWord, text_of
from voxmesh_services.gateway.live.speech import Speech

LastPass = Callable[[], Awaitable[list[TimedWord]]]


def new_id(kind: str = "item") -> str:
    return f"{kind}_{uuid.uuid4().hex[:22]}"


@dataclass(eq=False)
class Entry:
    message: Message
    id: str = field(default_factory=new_id)
    hearing: asyncio.Task[None] | None = None  # in the cascade, it turns the message's audio into text
    last_pass: LastPass | None = None  # of a spoken turn, until it has been heard
    words: list[TimedWord] | None = None  # that were heard in its audio
    num_told_words: int = 0  # that the client was sent during the turn
    speech: Speech | None = None  # of a spoken reply

    @property
    def transcript(self) -> str | None:
        return None if self.words is None else text_of(self.words).strip()

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.message.parts)

    @property
    def media(self) -> int:
        return sum(part.HasField("media") for part in self.message.parts)

    @property
    def blank(self) -> bool:
        return not (self.media or self.text.strip() or self.message.tool_calls or self.message.role == "tool")


class History:
    def __init__(self) -> None:
        self.entries: list[Entry] = []

    def __getitem__(self, item_id: str) -> Entry:
        for entry in self.entries:
            if entry.id == item_id:
                return entry
        raise NotFound(f"the conversation has no item {item_id!r:.60}")

    def insert(self, entry: Entry, previous_id: str | None = None) -> None:
        if any(other.id == entry.id for other in self.entries):
            raise InvalidInput(f"the conversation already has an item {entry.id!r:.60}")
        index = len(self.entries) if previous_id is None else previous_id and self.entries.index(self[previous_id]) + 1
        self.entries.insert(index or 0, entry)

    def before(self, item_id: str) -> str:
        index = self.entries.index(self[item_id])
        return self.entries[index - 1].id if index else ""


def over_limits(entries: Sequence[Entry], media_items: int = MAX_MEDIA_ITEMS) -> bool:
    return (
        len(entries) > MAX_HISTORY_ITEMS
        or sum(entry.media for entry in entries) > media_items
        or sum(entry.message.ByteSize() for entry in entries) > MAX_HISTORY_BYTES
    )


def older_half(entries: Sequence[Entry]) -> list[Entry]:
    """What to forget. Half goes at once, since any cut loses the cached prefix. The rest starts with a user's turn."""
    turns = [entry for entry in entries if entry.message.role != "system"]
    questions = [index for index, entry in enumerate(turns) if entry.message.role == "user" and index]
    return turns[: next((index for index in questions if 2 * index >= len(turns)), max(questions, default=0))]


def to_messages(instructions: str, entries: Sequence[Entry]) -> list[Message]:
    messages: list[Message] = []
    for entry in entries:
        if not entry.blank:
            append_message(messages, entry.message)
    if instructions.strip():  # alone, as for a greeting, they are what the model answers
        messages.insert(0, Message(role="system", parts=[Part(text=instructions)]))
    if not messages:
        raise InvalidInput("there is nothing to answer: add an item, or give instructions")
    if not any(message.role == "user" for message in messages) and messages[-1].role == "system":
        messages[-1] = Message(role="user", parts=messages[-1].parts)
    return messages
