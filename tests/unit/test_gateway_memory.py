"""What a gateway hands out for later requests: stored responses, and client secrets."""

import time

import pytest

from voxmesh.core.settings import Settings
from voxmesh.errors import NotFound, TooLarge, Unauthenticated
from voxmesh.v1.types_pb2 import Message
from voxmesh_services.gateway.api.client_secrets import ClientSecrets
from voxmesh_services.gateway.api.responses.store import ResponseStore, StoredResponse


def test_a_full_store_forgets_the_response_that_was_used_longest_ago():
    store = ResponseStore(max_bytes=250_000)
    for name in "abc":
        store.add(StoredResponse({"id": name}, [Message(parts=[{"text": "x" * 100_000}])]))
        assert store.get("a").response == {"id": "a"}
    with pytest.raises(NotFound):
        store.get("b")


def test_a_secret_works_at_every_gateway_of_its_mesh_until_it_expires_or_the_key_changes():
    def gateway(**changes):
        return ClientSecrets(Settings(**{"api_key": "key", "mesh_secret": "hush"} | changes))

    later = int(time.time()) + 60
    secret = gateway().issue({"instructions": "Hi"}, later)
    assert gateway().session_of(secret) == {"instructions": "Hi"}
    for refused, other in (
        (secret, gateway(api_key="new")),
        (secret + "\udcff", gateway()),
        (gateway(mesh_secret="").issue({}, later), gateway(mesh_secret="")),
        (gateway().issue({}, later - 62), gateway()),
    ):
        with pytest.raises(Unauthenticated):
            other.session_of(refused)
    with pytest.raises(TooLarge):
        gateway().issue({"instructions": " ".join(str(n**3) for n in range(20_000))}, later)
