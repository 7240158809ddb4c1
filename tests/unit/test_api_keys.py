"""The file of --api-keys, the limits of each key, and what a gateway's ports refuse before any stage is asked."""

from contextlib import ExitStack

import grpc
import pytest
from aiohttp.test_utils import make_mocked_request

from voxmesh import Client, start_mesh
from voxmesh.core.settings import Settings
from voxmesh.errors import Forbidden, Overloaded, StartupError, TooLarge, Unauthenticated
from voxmesh.v1.gateway_pb2 import ChatRequest
from voxmesh.v1.stages_pb2 import DescribeRequest
from voxmesh.v1.stages_pb2_grpc import ThinkerStub
from voxmesh.v1.types_pb2 import Checkpoint, Message, Options, Trail
from voxmesh_services.gateway.api.access import AccessControl
from voxmesh_services.gateway.routing.api_keys import ApiKeys
from voxmesh_services.gateway.routing.callers import CALLER, Caller
from voxmesh_services.gateway.routing.concurrency import ConcurrencyLimits
from voxmesh_services.gateway.routing.drain import Drain
from voxmesh_services.host.message_limits import check_message_size

KEYS = "shop: 007\nCafé 2:\n  key: [sesame, '1e5']\n  max-requests: 1\n  max_conversations: 2\n"


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "keys.yaml").write_text(KEYS)
    return path


@pytest.fixture(autouse=True)
def no_caller_is_left():
    token = CALLER.set(Caller())
    yield
    CALLER.reset(token)


def name_of(keys, key):
    return CALLER.get().name if keys.authenticate(f"Bearer {key}") else None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_are_taken_as_written_however_the_file_is_saved(file, encoding):
    file.write_text(KEYS, encoding, newline="\r\n")
    keys = ApiKeys(Settings(api_keys=str(file), api_key="old"))
    names = [name_of(keys, key) for key in ("007", "7", "", "old", "sesame", "1e5")]
    assert names == ["shop", None, None, "", "Café 2", "Café 2"]
    assert (CALLER.get().max_requests, CALLER.get().max_conversations) == (1, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nobody yet", "holds no key"),
        ("shop:sesame", "a space after the colon"),
        ("- sesame", "key: value"),
        ("shop: sesame\nshop: sesame2", "duplicate key at line 2"),
        ("shop: sesame\nlab: sesame", "entry 2 has the same key as shop"),
        ("shop: sesame\nlab:", "entry 2 needs a key"),
        ("shop: null", "needs a key"),
        ("shop: “sesame”", "needs a key"),
        ("shop: sesame\n  lab", "needs a key"),
        ("shop: *sesame", "not valid YAML at line 1"),
        ("shop: {key: sesame, max_request: 1}", "may hold only key, max_requests, max_conversations"),
        ("shop: {key: x, max_requests: sesame}", "whole number for max_requests"),
        ("{shop:sesame}", "needs a name"),
    ],
)
def test_a_bad_file_stops_the_start_and_no_key_is_quoted(file, text, message):
    file.write_text(text)
    with pytest.raises(StartupError, match=message) as error:
        ApiKeys(Settings(api_keys=str(file)))
    assert "sesame" not in str(error.value)


def test_a_changed_file_counts_at_once_and_never_opens_the_mesh(tmp_path, caplog):
    """The links are those of a Kubernetes Secret's volume."""

    def publish(version, text):
        (tmp_path / version).mkdir()
        if text is not None:
            (tmp_path / version / "keys").write_text(text)
        (tmp_path / "next").symlink_to(version)
        (tmp_path / "next").replace(tmp_path / "..data")

    publish("first", "shop: one")
    (tmp_path / "keys").symlink_to("..data/keys")
    keys = ApiKeys(Settings(api_keys=str(tmp_path / "keys")))
    for version, text, valid in [
        ("rotated", "shop: two", ["two"]),
        ("broken", "shop: [sesame", ["two"]),
        ("missing", None, ["two"]),
        ("emptied", "", []),
        ("restored", "shop: one", ["one"]),
    ]:
        publish(version, text)
        assert [key for key in ("one", "two", "sesame", "") if name_of(keys, key) is not None] == valid
    assert caplog.text.count("the keys stay as they were") == 2
    assert "sesame" not in caplog.text


def count_admitted(limits, caller, kind, stack):
    CALLER.set(caller)
    for count in range(100):
        try:
            stack.enter_context(limits.admit(kind))
        except Overloaded:
            return count


@pytest.mark.parametrize(("places", "key_limit", "for_secret"), [(64, None, 4), (4, None, 2), (64, 2, 1)])
def test_a_client_secret_leaves_places_for_its_key(places, key_limit, for_secret):
    settings = Settings(max_conversations=places)
    limits = ConcurrencyLimits(settings, Drain(), ApiKeys(settings))
    for _ in range(2):
        with ExitStack() as stack:
            secret = Caller("shop", max_conversations=key_limit, secret_id="a")
            assert count_admitted(limits, secret, "conversations", stack) == for_secret
            key = Caller("shop", max_conversations=key_limit)
            assert count_admitted(limits, key, "conversations", stack) == (key_limit or places) - for_secret


@pytest.mark.parametrize("kind", ["calls", "requests"])
def test_a_key_at_its_limit_leaves_the_rest_to_others(kind):
    settings = Settings(max_requests=8)
    limits = ConcurrencyLimits(settings, Drain(), ApiKeys(settings))
    with ExitStack() as stack:
        assert count_admitted(limits, Caller("shop", max_requests=3), kind, stack) == 3
        assert count_admitted(limits, Caller("lab"), kind, stack) == 5


def test_an_open_conversation_outlives_a_rotation_but_not_its_callers_removal(file):
    settings = Settings(api_keys=str(file))
    keys = ApiKeys(settings)
    limits = ConcurrencyLimits(settings, Drain(), keys)
    assert name_of(keys, "007") == "shop"
    file.write_text("shop: rotated")
    with limits.admit("turns"):
        file.write_text("lab: other")
    with pytest.raises(Unauthenticated, match="revoked"), limits.admit("turns"):
        pass


@pytest.mark.parametrize("method", ["GET", "HEAD", "POST", "DELETE", "OPTIONS"])
def test_a_foreign_host_name_is_refused_for_every_method(method):
    settings = Settings(allowed_origins="http://proxy.example")
    access = AccessControl(settings, ApiKeys(settings))
    with pytest.raises(Forbidden, match="--allowed-origins"):
        access.check(make_mocked_request(method, "/v1/status", {"Host": "other.example"}))
    for host, path in [("localhost:8000", "/v1/status"), ("proxy.example", "/v1/status"), ("x.example", "/healthz")]:
        access.check(make_mocked_request(method, path, {"Host": host}))


def test_keys_alone_close_the_stages_ports_too(file):
    with start_mesh(only="text", thinker_url="http://127.0.0.1:1", api_keys=file) as mesh:
        [thinker] = mesh.status().stages
        assert thinker.serving
        with grpc.insecure_channel(thinker.address) as channel, pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            ThinkerStub(channel).Describe(DescribeRequest())
        with Client(mesh.grpc_address) as client, pytest.raises(Unauthenticated):
            client.status()
        with Client(mesh.grpc_address, "007") as client:
            assert client.status().stages[0].pid == thinker.pid


def varint(number):
    return bytes([number & 0x7F | 0x80]) + varint(number >> 7) if number > 127 else bytes([number])


def nested(number, data):
    return varint(8 * number + 2) + varint(len(data)) + data


@pytest.mark.parametrize(
    "data",
    [
        b"\x0a\x00" * 10**6,  # messages
        nested(1, b"\x12\x00" * 10**6),  # the parts of one message
        nested(2, b"\x22\x00" * 10**6),  # stop strings
        nested(2, nested(6, bytes(10**7))),  # packed tokens
    ],
    ids=["messages", "parts", "strings", "integers"],
)
def test_a_protobuf_message_is_counted_at_every_depth(data):
    with pytest.raises(TooLarge, match="over the limit of"):
        check_message_size(data, ChatRequest)


def test_the_longest_conversation_passes_that_count_with_any_bytes_in_its_media():
    message = Message(role="user", parts=[{"text": "Hi"}, {"text": "there"}], tool_calls=[{"id": "a", "name": "b"}])
    clip = Message(parts=[{"media": {"file": b"\x0a\x00" * 10**6}}])
    options = Options(seed=-1, speed=1.5, resume=Checkpoint(trail=Trail(codes=[2047] * 16 * 45_000)))
    data = ChatRequest(messages=[message] * 2047 + [clip], options=options).SerializeToString()
    assert check_message_size(data, ChatRequest) is None
