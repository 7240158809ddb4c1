"""A live conversation's items, and the prompt that they make."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from voxmesh.chat.messages import append_message
from voxmesh.core.limits import MAX_HISTORY_BYTES, MAX_HISTORY_ITEMS, MAX_MEDIA_ITEMS, check_size
from voxmesh.errors import InvalidInput, NotFound
from voxmesh.v1.types_pb2 import Message, Part
from voxmesh_services.gateway.live.agreement import TimedWord, text_of
from voxmesh_services.gateway.live.playback import ReplySpeech

FinalPass = Callable[[], Awaitable[list[TimedWord]]]


def new_id(kind: str = "item") -> str:
    return f"{kind}_{uuid.uuid4().hex[:22]}"


@dataclass(eq=False)
class Entry:
    message: Message
    id: str = field(default_factory=new_id)
    encoding: asyncio.Task[None] | None = None  # it encodes the media; in a cascade, that turns audio into text
    final_pass: FinalPass | None = None  # set on a spoken turn until it has been transcribed
    words: list[TimedWord] | None = None  # the transcript of its audio
    num_sent_words: int = 0  # the client got this many words during the turn
    speech: ReplySpeech | None = None  # set on a spoken reply

    @property
    def transcript(self) -> str | None:
        return None if self.words is None else text_of(self.words).strip()

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.message.parts)

    @property
    def num_media(self) -> int:
        return sum(part.HasField("media") for part in self.message.parts)

    @property
    def is_system(self) -> bool:
        return self.message.role == "system"

    @property
    def blank(self) -> bool:
        return not (self.num_media or self.text.strip() or self.message.tool_calls or self.message.role == "tool")


class History:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.after_insert: Callable[[Entry], None] = lambda _: None

    def __getitem__(self, item_id: str) -> Entry:
        for entry in self.entries:
            if entry.id == item_id:
                return entry
        raise NotFound(f"the conversation has no item {item_id!r:.60}")

    def insert(self, entry: Entry, previous_id: str | None = None) -> None:
        """A `previous_id` of None appends the entry, and an empty one puts it first."""
        if any(other.id == entry.id for other in self.entries):
            raise InvalidInput(f"the conversation already has an item {entry.id!r:.60}")
        if entry.is_system:
            _check_system_items([entry, *(other for other in self.entries if other.is_system)])
        if previous_id is None:
            self.entries.append(entry)
        else:
            self.entries.insert(self.entries.index(self[previous_id]) + 1 if previous_id else 0, entry)
        self.after_insert(entry)

    def id_before(self, item_id: str) -> str:
        index = self.entries.index(self[item_id])
        return self.entries[index - 1].id if index else ""


def _check_system_items(entries: Sequence[Entry]) -> None:
    """These are never forgotten, so they may take only half of each of the history's limits."""
    what = "the sum of the system items"
    check_size(what, len(entries), MAX_HISTORY_ITEMS // 2, "items")
    check_size(what, sum(entry.num_media for entry in entries), MAX_MEDIA_ITEMS // 2, "media items")
    check_size(what, sum(entry.message.ByteSize() for entry in entries), MAX_HISTORY_BYTES // 2, "bytes")


def over_limits(entries: Sequence[Entry], max_media: int = MAX_MEDIA_ITEMS) -> bool:
    return (
        len(entries) > MAX_HISTORY_ITEMS
        or sum(entry.num_media for entry in entries) > max_media
        or sum(entry.message.ByteSize() for entry in entries) > MAX_HISTORY_BYTES
    )


def older_half(entries: Sequence[Entry]) -> list[Entry]:
    """Return the entries to drop: about half, since any cut loses the cached prefix. A user's turn starts the rest."""
    turns = [entry for entry in entries if not entry.is_system]
    user_indices = [index for index, entry in enumerate(turns) if entry.message.role == "user" and index]
    past_middle = (index for index in user_indices if 2 * index >= len(turns))
    return turns[: next(past_middle, max(user_indices, default=0))]


def entries_to_omit(entries: Sequence[Entry]) -> list[Entry]:
    """Return the entries to leave out of a prompt that does not fit.

    An earlier turn with more text than all the others together goes alone, so that it does not take them with it.
    """
    turns: list[list[Entry]] = []
    for entry in entries:
        if not entry.is_system:
            if entry.message.role == "user" or not turns:
                turns.append([])
            turns[-1].append(entry)
    lengths = [sum(len(entry.text) for entry in turn) for turn in turns]
    total = sum(lengths)
    oversized = (turn for turn, length in zip(turns[:-1], lengths, strict=False) if 2 * length > total)
    return next(oversized, None) or older_half(entries)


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
