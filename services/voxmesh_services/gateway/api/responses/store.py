"""Earlier responses, which a later request may continue. They live in this gateway's memory."""

import json
from dataclasses import dataclass

from cachetools import TTLCache

from voxmesh.errors import NotFound
from voxmesh.v1.types_pb2 import Message
from voxmesh_services.gateway.api.bodies import Json

KEPT_SECONDS = 3600
KEPT_BYTES = 128 * 2**20
OBJECT_BYTES = 1024  # about what a message costs beside its content


@dataclass
class StoredResponse:
    response: Json
    messages: list[Message]  # the whole conversation with the reply, and without the instructions

    def count_bytes(self) -> int:
        return len(json.dumps(self.response)) + sum(OBJECT_BYTES + message.ByteSize() for message in self.messages)


class ResponseStore:
    """When the store is full, the least recently used response is evicted."""

    def __init__(self, max_bytes: int = KEPT_BYTES) -> None:
        self._stored: TTLCache[str, StoredResponse] = TTLCache(
            max_bytes, KEPT_SECONDS, getsizeof=StoredResponse.count_bytes
        )

    def add(self, stored: StoredResponse) -> None:
        self._stored[stored.response["id"]] = stored

    def get(self, response_id: str) -> StoredResponse:
        if stored := self._stored.get(response_id):
            return stored
        raise NotFound(f"the response {response_id!r:.80} is unknown or expired; send the whole conversation as input")

    def pop(self, response_id: str) -> None:
        self.get(response_id)
        self._stored.pop(response_id, None)

    def get_item(self, item_id: str) -> Json:
        """An output item's id holds its response's: see `item_id`."""
        name = item_id.partition("_")[2].partition("_")[0]
        if stored := self._stored.get(f"resp_{name}"):
            for item in stored.response["output"]:
                if item["id"] == item_id:
                    return item
        raise NotFound(f"the item {item_id!r:.80} is unknown or expired; send the item itself")


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"
