"""What a gateway hands out for later requests: stored responses, and client secrets."""

import base64
import json
import time
import tracemalloc
import zlib
from contextlib import contextmanager

import pytest

from voxmesh.core.settings import Settings
from voxmesh.errors import NotFound, TooLarge, Unauthenticated
from voxmesh.v1.types_pb2 import Message
from voxmesh_services.gateway.api.chat.events import TranscriptStore
from voxmesh_services.gateway.api.client_secrets import ClientSecrets
from voxmesh_services.gateway.api.fetch import MediaFetcher
from voxmesh_services.gateway.api.responses.requests import ResponseBody
from voxmesh_services.gateway.api.responses.store import ResponseStore, StoredResponse
from voxmesh_services.gateway.routing.api_keys import ApiKeys
from voxmesh_services.gateway.routing.callers import CALLER, Caller


@contextmanager
def calling_as(name):
    token = CALLER.set(Caller(name))
    yield
    CALLER.reset(token)


def test_a_full_store_forgets_the_response_that_was_used_longest_ago():
    store = ResponseStore(max_bytes=250_000)
    for name in "abc":
        store.add(StoredResponse({"id": name, "output": []}, [Message(parts=[{"text": "x" * 100_000}])]))
        assert store.get("a").response == {"id": "a", "output": []}
    with pytest.raises(NotFound):
        store.get("b")


def test_a_caller_neither_sees_nor_crowds_out_what_another_has_stored():
    store, transcripts = ResponseStore(max_bytes=250_000), TranscriptStore()
    with calling_as("shop"):
        store.add(StoredResponse({"id": "resp_a", "output": [{"id": "msg_a_0"}]}, []))
        transcripts["audio_a"] = "Hello."
    with calling_as("lab"):
        for name in "bcde":
            store.add(StoredResponse({"id": name, "output": []}, [Message(parts=[{"text": "x" * 100_000}])]))
        for use, name in ((store.get, "resp_a"), (store.pop, "resp_a"), (store.get_item, "msg_a_0"), (store.get, "b")):
            with pytest.raises(NotFound):
                use(name)
        assert transcripts.get("audio_a") is None
    with calling_as("shop"):
        assert json.loads(store.get_item("msg_a_0")) == {"id": "msg_a_0"}
        assert transcripts.get("audio_a") == "Hello."


def test_a_stored_response_holds_no_more_memory_than_it_counts():
    text = json.dumps({"id": "a", "output": [], "tools": [{"parameters": {"enum": [{}] * 100_000}}]})
    tracemalloc.start()
    stored = StoredResponse(json.loads(text), [])
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held_bytes < 1.1 * stored.count_bytes()
    assert stored.response == json.loads(text)


HUGE = {"description": "x" * 2_000_000}
TOOL = {"type": "function", "name": "look"}


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [TOOL | HUGE], "tool_choice": "none"},
        {"tools": [TOOL] * 129, "tool_choice": "none"},
        {"tools": [TOOL | {"output_schema": HUGE}]},
        {"tools": [TOOL], "tool_choice": TOOL | HUGE},
        {"text": {"format": {"type": "text", "schema": HUGE}}},
        {"metadata": HUGE},
    ],
)
def test_what_a_response_only_repeats_has_a_limit_too(fields):
    with pytest.raises(TooLarge, match="over the limit of"):
        ResponseBody.parse(json.dumps({"input": "Hi"} | fields))


async def test_references_cannot_multiply_a_stored_item():
    store = ResponseStore()
    store.add(StoredResponse({"id": "resp_a", "output": [{"id": "msg_a_0", "content": [{"text": "x" * 10**5}]}]}, []))
    body = ResponseBody.parse(json.dumps({"input": [{"id": "msg_a_0"}] * 2000}))
    with pytest.raises(TooLarge, match="referenced items"):
        await body.to_conversation(MediaFetcher([]), store)


def gateway(**changes):
    settings = Settings(**{"api_key": "key", "mesh_secret": "hush"} | changes)
    return ClientSecrets(settings, ApiKeys(settings))


def issue(session, seconds=60, **changes):
    token = CALLER.set(Caller())
    ApiKeys(Settings(api_key=changes.get("api_key", "key"))).authenticate("Bearer key")
    try:
        return gateway(**changes).issue(session, int(time.time()) + seconds)
    finally:
        CALLER.reset(token)


def test_a_secret_works_at_every_gateway_of_its_mesh_until_it_expires_or_the_key_changes():
    secret = issue({"instructions": "Hi"})
    assert gateway().verify(secret)[1] == {"instructions": "Hi"}
    for refused, other in (
        (secret, gateway(api_key="new")),
        (secret + "\udcff", gateway()),
        (issue({}, mesh_secret=""), gateway(mesh_secret="")),
        (issue({}, api_key=""), gateway()),
        (issue({}, -2), gateway()),
    ):
        with pytest.raises(Unauthenticated):
            other.verify(refused)
    with pytest.raises(TooLarge):
        issue({"instructions": " ".join(str(n**3) for n in range(20_000))})


def test_a_page_cannot_decode_its_secret():
    issued = [issue({"instructions": "Offer 20% off."}) for _ in range(2)]
    first, second = (base64.urlsafe_b64decode(secret[3:] + "==")[9:] for secret in issued)  # after version and time
    assert not any(first[start : start + 8] in second for start in range(len(first) - 8))
    for start in range(len(first)):
        with pytest.raises(zlib.error):
            zlib.decompress(first[start:])
    assert gateway().verify(issued[0])[0].secret_id != gateway().verify(issued[1])[0].secret_id
