"""Earlier responses, which a later request with the same key may continue. They live in this gateway's memory."""

import json
from collections.abc import Sequence

from pydantic_core import to_json

from voxmesh.errors import NotFound
from voxmesh.v1.gateway_pb2 import ChatRequest
from voxmesh.v1.types_pb2 import Message
from voxmesh_services.gateway.api.bodies import Json
from voxmesh_services.gateway.api.caller_cache import CallerCache

KEPT_SECONDS = 3600
KEPT_BYTES = 128 * 2**20
OBJECT_BYTES = 1024  # about what a response or an item costs beside its content


class StoredResponse:
    """It is held serialized, so its size is known. Parsed, it could take twenty times as much."""

    def __init__(self, response: Json, messages: Sequence[Message]) -> None:
        """`messages` are the whole conversation with the reply, and without the instructions."""
        self.id = response["id"]
        self.items = {item["id"]: to_json(item, exclude={"content": {0: {"logprobs"}}}) for item in response["output"]}
        self._response = to_json(response)
        self._chat = ChatRequest(messages=messages).SerializeToString()

    @property
    def response(self) -> Json:
        return json.loads(self._response)

    @property
    def messages(self) -> list[Message]:
        return list(ChatRequest.FromString(self._chat).messages)

    def count_bytes(self) -> int:
        return len(self._chat) + sum(OBJECT_BYTES + len(data) for data in (self._response, *self.items.values()))


class ResponseStore:
    def __init__(self, max_bytes: int = KEPT_BYTES) -> None:
        self._stored = CallerCache(max_bytes, KEPT_SECONDS, StoredResponse.count_bytes)

    def add(self, stored: StoredResponse) -> None:
        self._stored[stored.id] = stored

    def get(self, response_id: str) -> StoredResponse:
        if stored := self._stored.get(response_id):
            return stored
        raise NotFound(f"the response {response_id!r:.80} is unknown or expired; send the whole conversation as input")

    def pop(self, response_id: str) -> None:
        self.get(response_id)
        self._stored.pop(response_id, None)

    def get_item(self, item_id: str) -> bytes:
        """Return an output item's JSON, without its logprobs. Its id holds its response's: see `item_id`."""
        name = item_id.partition("_")[2].partition("_")[0]
        if (stored := self._stored.get(f"resp_{name}")) and item_id in stored.items:
            return stored.items[item_id]
        raise NotFound(f"the item {item_id!r:.80} is unknown or expired; send the item itself")


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"
