"""Keys, TLS, foreign pages, garbage, logs, traces and shutdown, on one `voxmesh serve` of small random weights."""

import base64
import json
import os
import re
import socket
import ssl
import subprocess
import sys
import threading
import wave
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
import numpy as np
import openai
import psutil
import pytest
import zmq
from grpc_health.v1 import health_pb2, health_pb2_grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families
from websockets import InvalidStatus
from websockets.sync.client import connect

from cluster import call, certificate, running
from helpers import QUESTION, encode_audio, wait_for
from tiny_omni import image, write_omni
from voxmesh import Client
from voxmesh.core.settings import STAGES
from voxmesh.errors import Unauthenticated, Unavailable
from voxmesh.transport.socket import WireOptions
from voxmesh.transport.stream import Key
from voxmesh.v1.gateway_pb2 import ChatRequest
from voxmesh.v1.stages_pb2 import DescribeRequest
from voxmesh.v1.stages_pb2_grpc import TalkerStub
from voxmesh_services.host.rpc import stage_key

CALLERS = "shop: shop-key\nlab: {key: lab-key, max_conversations: 1}\n"
KEY, BEARER = "sesame", {"Authorization": "Bearer sesame"}
STAGE_KEY = [("authorization", f"Bearer {stage_key('hush')}")]
PRIVATE = "my private words"


class Site(BaseHTTPRequestHandler):
    """Serves a picture, redirects to it, and collects spans."""

    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_response(302 if self.path == "/moved" else 200)
        self.send_header("Location", "/picture")
        self.end_headers()
        self.wfile.write(image(40, 30)[1].media.file)

    def do_POST(self):
        export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.spans += [span for r in export.resource_spans for s in r.scope_spans for span in s.spans]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def serve_site():
    site = ThreadingHTTPServer(("127.0.0.1", 0), Site)
    site.paths, site.spans, site.address = [], [], f"127.0.0.1:{site.server_port}"
    threading.Thread(target=site.serve_forever, daemon=True).start()
    return site


@contextmanager
def serve(folder):
    write_omni(folder, "a")
    (cert, key), site = certificate(folder, "127.0.0.1"), serve_site()
    flags = f"--http-port=0 --grpc-port=0 --api-key={KEY} --mesh-secret=hush --tls-cert={cert} --tls-key={key}"
    (keys_file := folder / "keys.yaml").write_text(CALLERS)
    flags += f" --api-keys={keys_file}"
    flags += f" --log-format=json --media-hosts={site.address} --allowed-origins=https://friend.example --device=cpu"
    env = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{site.address}", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    command = [sys.executable, "-m", "voxmesh_services", "serve", folder, "--admission=off", *flags.split()]
    with (
        (folder / "log").open("w") as log,
        running(command, stdout=subprocess.PIPE, stderr=log, env=env, text=True) as process,
    ):
        port, address = re.search(r"https://127.0.0.1:(\d+), gRPC (\S+)", process.stdout.readline()).groups()
        trust, websocket_trust = (ssl.create_default_context(cafile=cert) for _ in range(2))
        # Under TLS 1.3, the threaded client of `websockets` hangs in about one handshake of 300, with any server.
        websocket_trust.maximum_version = ssl.TLSVersion.TLSv1_2
        with Client(address, KEY, cert) as client:
            yield SimpleNamespace(**locals())
    site.shutdown()


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("omni")) as mesh:
        yield mesh


def get(mesh, path, **options):
    return call("127.0.0.1", int(mesh.port), path, mesh.trust, **options)


def samples(mesh):
    page = get(mesh, "/metrics", headers=BEARER)[1].decode()
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


def refused(mesh, port, reason):
    return sum(s.value for s in samples(mesh) if (s.labels.get("port"), s.labels.get("reason")) == (port, reason))


def api(mesh, key=KEY):
    client = openai.DefaultHttpxClient(verify=mesh.trust)
    return openai.OpenAI(
        base_url=f"https://127.0.0.1:{mesh.port}/v1",
        api_key=key,
        max_retries=0,
        http_client=client,
        _strict_response_validation=True,
    )


def test_the_key_guards_http_websockets_and_grpc_but_not_health(mesh):
    before = [refused(mesh, port, "key") for port in ("http", "grpc")]
    assert [get(mesh, path)[0] for path in ("/healthz", "/readyz", "/", "/v1/status", "/metrics")] == [200] * 3 + [
        401
    ] * 2
    with pytest.raises(openai.AuthenticationError):
        api(mesh, "wrong").audio.speech.create(model="", voice="alloy", input="Hi")
    url = f"wss://127.0.0.1:{mesh.port}/v1/realtime"
    with pytest.raises(InvalidStatus, match="401"):
        connect(url, ssl=mesh.websocket_trust)
    for way in ({"additional_headers": BEARER}, {"subprotocols": ["realtime", f"openai-insecure-api-key.{KEY}"]}):
        with connect(url, ssl=mesh.websocket_trust, **way) as line:
            assert json.loads(line.recv())["type"] == "session.created"
    with Client(mesh.address, "wrong", mesh.cert) as client, pytest.raises(Unauthenticated):
        next(client.chat("Hi"))
    with Client(mesh.address, KEY) as client, pytest.raises(Unavailable):
        client.status()
    with grpc.secure_channel(mesh.address, grpc.ssl_channel_credentials(mesh.cert.read_bytes())) as channel:
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
    assert [refused(mesh, port, "key") for port in ("http", "grpc")] == [before[0] + 4, before[1] + 1]


def test_a_client_secret_opens_live_conversations_and_nothing_else(mesh):
    session = {"type": "realtime", "instructions": "Be brief.", "output_modalities": ["text"]}
    secret = api(mesh).realtime.client_secrets.create(session=session).value
    url = f"wss://127.0.0.1:{mesh.port}/v1/realtime"
    with connect(url, ssl=mesh.websocket_trust, subprotocols=["realtime", f"openai-insecure-api-key.{secret}"]) as line:
        created = json.loads(line.recv())["session"]
        assert created["output_modalities"] == ["text"] and "instructions" not in created
    with pytest.raises(InvalidStatus, match="401"):
        connect(
            url, ssl=mesh.websocket_trust, additional_headers={"Authorization": f"Bearer {secret[:8]}x{secret[8:]}"}
        )
    for key in (secret, "wrong"):
        with pytest.raises(openai.AuthenticationError):
            api(mesh, key).realtime.client_secrets.create()
    assert get(mesh, "/v1/status", headers={"Authorization": f"Bearer {secret}"})[0] == 401


def usage(mesh, name, **labels):
    return sum(
        s.value for s in samples(mesh) if s.name == f"voxmesh_{name}_total" and labels.items() <= s.labels.items()
    )


def test_what_a_key_stores_or_has_cached_is_its_own(mesh):
    shop, lab = api(mesh, "shop-key"), api(mesh, "lab-key")
    made = shop.responses.create(model="", input="Hi", max_output_tokens=2)
    for use in (
        lambda api: api.responses.retrieve(made.id),
        lambda api: api.responses.create(model="", input="Hi", previous_response_id=made.id, max_output_tokens=1),
        lambda api: api.responses.delete(made.id),
    ):
        with pytest.raises(openai.NotFoundError):
            use(lab)
        use(shop)
    picture = "data:image/png;base64," + base64.b64encode(image(28, 44)[1].media.file).decode()
    content = [{"type": "input_image", "image_url": picture}]

    def uses_encoder(caller):
        before = usage(mesh, "requests", stage="encoder")
        caller.responses.create(model="", input=[{"role": "user", "content": content}], max_output_tokens=1)
        return usage(mesh, "requests", stage="encoder") > before

    assert [uses_encoder(caller) for caller in (shop, shop, lab)] == [True, False, True]

    def cached_tokens(caller):
        made = caller.responses.create(model="", input="what is this " * 20, max_output_tokens=1)
        return made.usage.input_tokens_details.cached_tokens

    assert [cached_tokens(caller) > 32 for caller in (shop, shop, lab, lab)] == [False, True, False, True]
    page = get(mesh, "/metrics", headers={"Authorization": "Bearer lab-key"})[1].decode()
    assert 'key="lab"' in page and 'key="shop"' not in page and usage(mesh, "tokens", key="shop")


def test_a_keys_name_is_in_the_log_and_the_usage_metrics(mesh):
    def totals():
        tokens = [usage(mesh, "tokens", key="lab", kind=kind) for kind in ("prompt", "completion")]
        return [*tokens, *(usage(mesh, "audio_seconds", key="lab", direction=way) for way in ("in", "out"))]

    before = totals()
    with Client(mesh.address, "lab-key", mesh.cert) as client, wave.open(str(QUESTION)) as question:
        events = list(client.chat(audio=QUESTION, max_tokens=3, max_frames=4, ignore_eos=True))
        seconds = [question.getnframes() / question.getframerate(), sum(len(e.audio) for e in events) / 48_000]
    used = [events[-1].finish.usage.prompt_tokens, 3, *seconds]
    wait_for(lambda: totals() == pytest.approx([old + new for old, new in zip(before, used, strict=True)]), 20)
    log = mesh.folder / "log"
    wait_for(lambda: '"route": "gRPC Chat"' in "".join(x for x in log.read_text().splitlines() if '"key": "lab"' in x))
    assert "lab-key" not in log.read_text()


def test_recordings_and_conversations_count_as_audio_in(mesh):
    before = usage(mesh, "audio_seconds", key="shop", direction="in")
    with Client(mesh.address, "shop-key", mesh.cert) as client:
        client.transcribe(encode_audio(np.zeros(32_000), 16_000))
        list(client.converse([bytes(48_000)]))
    wait_for(lambda: usage(mesh, "audio_seconds", key="shop", direction="in") == pytest.approx(before + 2 + 1), 20)


def test_a_key_is_limited_and_rotates_with_no_restart_which_ends_its_client_secrets(mesh):
    def converse(key):
        url = f"wss://127.0.0.1:{mesh.port}/v1/realtime"
        return connect(url, ssl=mesh.websocket_trust, additional_headers={"Authorization": f"Bearer {key}"})

    shop_secret, lab_secret = (api(mesh, key).realtime.client_secrets.create().value for key in ("shop-key", "lab-key"))
    with converse(lab_secret), converse(shop_secret), pytest.raises(InvalidStatus, match="429"):
        converse("lab-key")
    made = api(mesh, "lab-key").responses.create(model="", input="Hi", max_output_tokens=1)
    mesh.keys_file.write_text(CALLERS.replace("lab-key", "rotated-key"))
    try:
        assert api(mesh, "rotated-key").responses.retrieve(made.id) == made
        for revoked in ("lab-key", lab_secret):
            with pytest.raises(InvalidStatus, match="401"):
                converse(revoked)
        with Client(mesh.address, "lab-key", mesh.cert) as client, pytest.raises(Unauthenticated):
            client.status()
        with converse(shop_secret) as line:
            assert json.loads(line.recv())["type"] == "session.created"
    finally:
        mesh.keys_file.write_text(CALLERS)


def test_a_small_grpc_request_cannot_grow_in_the_gateway(mesh):
    metadata = [("authorization", f"Bearer {KEY}")]
    empty_messages = b"\x0a\x00" * 10**6
    with grpc.secure_channel(mesh.address, grpc.ssl_channel_credentials(mesh.cert.read_bytes())) as channel:
        chat = channel.unary_stream("/voxmesh.v1.Gateway/Chat")
        with pytest.raises(grpc.RpcError, match=r"(?s)OUT_OF_RANGE.*limit of 50,000 fields"):
            list(chat(empty_messages, metadata=metadata))
        in_upload = b"\x0a\x80\x89\x7a" + empty_messages
        with pytest.raises(grpc.RpcError, match=r"(?s)OUT_OF_RANGE.*limit of 50,000 fields"):
            channel.stream_unary("/voxmesh.v1.Gateway/Upload")(iter([in_upload]), metadata=metadata)
        with pytest.raises(grpc.RpcError, match=r"(?s)OUT_OF_RANGE.*limit of 1,000 empty messages"):
            channel.stream_unary("/voxmesh.v1.Gateway/Upload")(iter([b""] * 1001), metadata=metadata)
        text = ChatRequest(messages=[{"role": "user", "parts": [{"text": "x" * 10**7}]}]).SerializeToString()
        with pytest.raises(grpc.RpcError, match=r"(?s)UNIMPLEMENTED.*gzip"):
            list(chat(text, metadata=metadata, compression=grpc.Compression.Gzip))


def test_only_a_listed_site_may_call_from_a_page(mesh):
    for origin, status in [("https://evil.example", 403), ("null", 403), ("https://friend.example", 200)]:
        assert get(mesh, "/v1/models", headers=BEARER | {"Origin": origin})[0] == status
    with pytest.raises(InvalidStatus, match="403"):
        connect(
            f"wss://127.0.0.1:{mesh.port}/v1/realtime",
            ssl=mesh.websocket_trust,
            additional_headers=BEARER,
            origin="https://evil.example",
        )


def test_media_comes_only_from_listed_hosts_and_never_through_a_redirect_or_a_playlist(mesh):
    def ask(url, kind="image_url"):
        content = [{"type": kind, kind: {"url": url}}]
        return api(mesh).chat.completions.create(
            model="", messages=[{"role": "user", "content": content}], max_tokens=1
        )

    listed, other = mesh.site.address, serve_site()
    mesh.site.paths.clear()
    assert ask(f"http://{listed}/picture").usage.completion_tokens == 1
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://{other.address}/a.ts\n#EXT-X-ENDLIST\n"
    for arguments, message in [
        ([f"http://{other.address}/picture"], "--media-hosts"),
        ([f"http://{listed}@{other.address}/picture"], "--media-hosts"),
        ([f"file://{listed}{mesh.cert}"], "--media-hosts"),
        ([f"http://{listed}/moved"], "redirects are not followed"),
        ([f"data:audio/mpegurl;base64,{base64.b64encode(playlist.encode()).decode()}", "audio_url"], "cannot decode"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            ask(*arguments)
    other.shutdown()
    assert (mesh.site.paths, other.paths) == (["/picture", "/moved"], [])


def test_garbage_and_callers_without_the_secret_are_refused_and_counted_and_the_stage_goes_on(mesh):
    address = next(replica.address for replica in mesh.client.status().stages if replica.stage == "talker")
    with grpc.insecure_channel(address) as channel:
        port, before = (
            TalkerStub(channel).Describe(DescribeRequest(), metadata=STAGE_KEY).stream_port,
            refused(mesh, "grpc", "key"),
        )
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            TalkerStub(channel).Describe(DescribeRequest())
        for method in ("/voxmesh.v1.Talker/Describe", "/no.Such/Method"):
            with pytest.raises(grpc.RpcError):
                channel.unary_unary(method)(b"\xff" * 9, metadata=STAGE_KEY)
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
    assert [refused(mesh, "grpc", why) for why in ("key", "malformed", "method")] == [before + 1, 1, 1]

    for target in (port, int(address.partition(":")[2])):
        with socket.create_connection(("127.0.0.1", target), timeout=20) as raw, suppress(ConnectionError):
            raw.sendall(b"POST / HTTP/1.1\r\n\r\n" * 99)
            while raw.recv(4096):
                pass
    wait_for(lambda: refused(mesh, "stream", "handshake") == 1)
    opening = Key("intruder", 0).frame(open={"window": 1}).SerializeToString()
    for secret, message, reason in [
        ("", opening, "handshake"),
        ("wrong", opening, "handshake"),
        ("hush", b"\xff", "malformed"),
    ]:
        before = refused(mesh, "stream", reason)
        with zmq.Context.instance().socket(zmq.DEALER) as dealer:
            WireOptions(secret).apply(dealer, server=False)
            dealer.linger, dealer.reconnect_ivl = 0, -1
            dealer.connect(f"tcp://127.0.0.1:{port}")
            with suppress(zmq.Again):  # the handshake may have failed already
                dealer.send(message, zmq.NOBLOCK)
            wait_for(lambda before=before, reason=reason: refused(mesh, "stream", reason) > before)
            assert not dealer.poll(50)
    assert not any(replica.active for replica in mesh.client.status().stages)
    assert any(event.audio for event in mesh.client.speak("Hello.", max_frames=3))


def test_a_request_leaves_one_trace_metrics_and_log_lines_without_its_content(mesh):
    trace = "ab" * 16
    picture = "data:image/png;base64," + base64.b64encode(image(24, 36)[1].media.file).decode()  # new to the thinker
    content = [{"type": "text", "text": PRIVATE}, {"type": "image_url", "image_url": {"url": picture}}]
    stream = api(mesh).chat.completions.create(
        model="",
        messages=[{"role": "user", "content": content}],
        modalities=["audio"],
        max_tokens=4,
        stream=True,
        extra_headers={"traceparent": f"00-{trace}-{'cd' * 8}-01"},
        extra_body={"talker": {"max_frames": 4}},
    )
    request_id = stream.response.headers["x-request-id"]
    list(stream)
    wait_for(lambda: sum(span.trace_id.hex() == trace for span in mesh.site.spans) == 5)
    spans = {span.name: span for span in mesh.site.spans if span.trace_id.hex() == trace}
    assert {spans[stage].parent_span_id for stage in STAGES} == {spans["gateway"].span_id}
    log = (mesh.folder / "log").read_text()
    lines = [json.loads(line) for line in log.splitlines() if request_id in line]
    assert {line["stage"]: line["code"] for line in lines} == dict.fromkeys(["gateway", *STAGES], "OK")
    assert not any(secret in log + str(spans) for secret in (PRIVATE, KEY, "hush"))
    found = {(s.name.removeprefix("voxmesh_"), s.labels.get("stage")): s.value for s in samples(mesh)}
    assert all(found[name, stage] > 0 for name in ("batch_rows_sum", "step_seconds_sum") for stage in STAGES)
    assert found["first_audio_seconds_count", "gateway"] > 0
    assert {("queued_requests", "vocoder"), ("draft_tokens_total", None), ("underruns_total", "gateway")} <= set(found)


def log_lines(mesh, **fields):
    """The gateway's lines that have these fields, once there is one."""

    def find():
        lines = [json.loads(line) for line in (mesh.folder / "log").read_text().splitlines() if line.startswith("{")]
        return [line for line in lines if (fields | {"stage": "gateway"}).items() <= line.items()]

    wait_for(find)
    return find()


def test_one_line_under_the_callers_id_says_where_a_requests_time_went(mesh):
    stream = api(mesh).chat.completions.create(
        model="",
        messages=[{"role": "user", "content": "Hi"}],
        modalities=["audio"],
        max_tokens=4,
        stream=True,
        extra_headers={"X-Request-Id": "call-42"},
        extra_body={"talker": {"max_frames": 4}, "ignore_eos": True},
    )
    list(stream)
    [line] = log_lines(mesh, request_id="call-42")
    assert stream.response.headers["x-request-id"] == "call-42"
    assert (line["route"], line["status"], line["code"]) == ("POST /v1/chat/completions", 200, "OK")
    assert line["completion_tokens"] == 4 and line["prompt_tokens"] > 0
    assert 0 < line["first_audio_seconds"] <= line["seconds"] and line["worst_gap_seconds"] >= 0
    for stage in ("thinker", "talker", "vocoder"):
        assert 0 < line[f"{stage}_work_seconds"] < line["seconds"] and line[f"{stage}_queue_seconds"] >= 0


@pytest.mark.parametrize(
    ("status", "code", "headers"), [(400, "INVALID_ARGUMENT", BEARER), (401, "UNAUTHENTICATED", {})]
)
def test_a_refused_request_is_logged_and_counted(mesh, status, code, headers):
    def count():
        labels = {"stage": "gateway", "code": code}.items()
        return sum(s.value for s in samples(mesh) if s.name == "voxmesh_requests_total" and labels <= s.labels.items())

    before, headers = count(), headers | {"X-Request-Id": f"refused-{status}"}
    assert get(mesh, "/v1/chat/completions", method="POST", body={"messages": 7}, headers=headers)[0] == status
    [line] = log_lines(mesh, request_id=f"refused-{status}")
    assert (line["status"], line["code"], count()) == (status, code, before + 1)


def test_an_id_that_could_forge_a_log_line_is_replaced(mesh):
    headers = {"X-Request-Id": 'x" code=OK'}
    response = api(mesh).with_raw_response.models.list(extra_headers=headers)
    assert re.fullmatch("[0-9a-f]{32}", response.headers["x-request-id"])


def test_a_live_turns_request_names_its_session(mesh):
    with connect(
        f"wss://127.0.0.1:{mesh.port}/v1/realtime", ssl=mesh.websocket_trust, additional_headers=BEARER
    ) as line:
        session_id = json.loads(line.recv())["session"]["id"]
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
        line.send(json.dumps({"type": "conversation.item.create", "item": item}))
        line.send(json.dumps({"type": "response.create", "response": {"max_output_tokens": 2}}))
        next(event for event in line if json.loads(event)["type"] == "response.done")
    log_lines(mesh, session_id=session_id, route="GET /v1/realtime", status=101)
    assert [line["code"] for line in log_lines(mesh, session_id=session_id) if line.get("prompt_tokens")] == ["OK"]


def endless(mesh, frames):
    return mesh.client.chat("Hi", ignore_eos=True, max_tokens=frames, max_frames=frames)


def test_kv_cache_use_rises_with_a_request_and_falls_back_to_zero(mesh):
    def use():
        return {s.labels["stage"]: s.value for s in samples(mesh) if s.name == "voxmesh_kv_cache_use_ratio"}

    measured = threading.Event()

    def text():  # The talker cannot end while it waits for more text.
        yield "Hello there, my "
        measured.wait(60)

    next(events := mesh.client.speak(text(), max_frames=4000, seed=0))
    wait_for(lambda: 0 < use()["talker"] < 1)
    measured.set()
    events.close()
    wait_for(lambda: use() == {"thinker": 0, "talker": 0})


def test_a_dead_gateway_is_restarted_on_its_ports_and_the_stages_free_its_requests(mesh):
    next(events := endless(mesh, 4000))
    children = psutil.Process(mesh.process.pid).children(recursive=True)
    next(child for child in children if "voxmesh stage gateway" in " ".join(child.cmdline())).kill()
    with pytest.raises(Unavailable):
        list(events)
    wait_for(lambda: get(mesh, "/readyz")[0] == 200)
    wait_for(
        lambda: (
            not any(replica["active"] for replica in json.loads(get(mesh, "/v1/status", headers=BEARER)[1])["stages"])
        )
    )

    def reconnected():
        with suppress(Unavailable):
            return mesh.client.status()

    wait_for(reconnected)


def test_sigterm_stops_admission_lets_a_reply_and_a_call_go_on_and_exits_with_0(tmp_path):
    with serve(tmp_path) as mesh, Client(mesh.address, KEY, mesh.cert) as client:
        go_on = threading.Event()

        def text():
            yield "Hello there, my "
            go_on.wait(60)
            yield "friend."

        next(events := client.speak(text(), max_frames=60))
        with connect(
            f"wss://127.0.0.1:{mesh.port}/v1/realtime", ssl=mesh.websocket_trust, additional_headers=BEARER
        ) as line:
            line.recv()
            mesh.process.terminate()
            wait_for(lambda: get(mesh, "/readyz")[0] == 503)
            item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
            line.send(json.dumps({"type": "conversation.item.create", "item": item}))
            response = {"max_output_tokens": 2, "output_modalities": ["text"]}
            line.send(json.dumps({"type": "response.create", "response": response}))
            done = next(event for event in map(json.loads, line) if event["type"] in ("response.done", "error"))
            assert done["response"]["usage"]["output_tokens"] == 2
        assert get(mesh, "/healthz")[0] == 200
        with pytest.raises(Unavailable, match="shutting down"):
            next(client.speak("Hi"))
        go_on.set()
        assert list(events)[-1].HasField("finish") and mesh.process.wait(60) == 0
