"""A conversation's whole transcript as it was heard and played, for the hook after_conversation."""

from collections import deque
from typing import Any

from voxmesh_services.gateway.live.history import Entry
from voxmesh_services.gateway.routing.hooks import message_to_dict

MAX_RECORD_BYTES = 16 * 2**20  # of the items that the history has forgotten
ITEM_OVERHEAD_BYTES = 500


class ConversationRecord:
    """The history forgets old items to fit the context, and clients delete others. The record keeps their text."""

    def __init__(self) -> None:
        self._items: dict[str, Entry | dict[str, Any]] = {}  # by id, in the order in which they first came
        self._forgotten: deque[tuple[str, dict[str, Any], int]] = deque()
        self._num_bytes = 0

    def add(self, entry: Entry) -> None:
        self._items[entry.id] = entry

    def discard(self, entry: Entry) -> None:
        """Leave out an item that another replaces, such as the first part of a turn that went on."""
        self._items.pop(entry.id, None)

    def keep_text(self, entry: Entry) -> None:
        """The history is about to drop this entry. Its text is kept, and its audio is freed."""
        if self._items.get(entry.id) is not entry:
            return
        item = self._items[entry.id] = _as_played(entry)
        num_bytes = len(str(item)) + ITEM_OVERHEAD_BYTES
        self._forgotten.append((entry.id, item, num_bytes))
        self._num_bytes += num_bytes
        while self._num_bytes > MAX_RECORD_BYTES:
            item_id, oldest, num_bytes = self._forgotten.popleft()
            self._num_bytes -= num_bytes
            if self._items.get(item_id) is oldest:
                del self._items[item_id]

    def transcript(self) -> list[dict[str, Any]]:
        items = [_as_played(item) if isinstance(item, Entry) else item for item in self._items.values()]
        return [item for item in items if item["content"] or item.get("tool_calls") or item["role"] == "tool"]


def _as_played(entry: Entry) -> dict[str, Any]:
    text = entry.text or entry.transcript or ""
    if speech := entry.speech:  # The client may have cut the text already, or may have left in the middle of it.
        text = min(text, speech.played_text(speech.played_seconds), key=len)
    return message_to_dict(entry.message) | {"content": text.strip()}
