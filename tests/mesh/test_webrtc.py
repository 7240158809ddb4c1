"""WebRTC calls on loopback, from Chromium and from aiortc."""

import asyncio
import json
import os
import random
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager, contextmanager
from fractions import Fraction
from types import SimpleNamespace

import aiohttp
import numpy as np
import openai
import psutil
import pytest
from aioice import stun
from aiortc import RTCConfiguration, RTCPeerConnection, RTCSessionDescription
from av import AudioFrame

from cluster import free_port, running
from helpers import api_of, fetch, metric, stage_status, wait_for
from realtime import EVENTS, question
from voxmesh.errors import InvalidInput
from voxmesh_services.gateway.api.realtime.webrtc import ice
from voxmesh_services.gateway.api.realtime.webrtc.audio import InputAudio, OutputAudioBuffer
from voxmesh_services.gateway.api.realtime.webrtc.peer import Peer

LONG_TEXT = "Once upon a time there was a dragon, who lived on a hill and counted the clouds. " * 4
TYPED = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Wait."}]}
OFFER = """v=0
o=- 1 1 IN IP4 127.0.0.1
s=-
t=0 0
a=group:BUNDLE 0
m=audio 9 UDP/TLS/RTP/SAVPF 0
c=IN IP4 127.0.0.1
a=mid:0
a=sendrecv
a=rtcp-mux
a=rtpmap:0 PCMU/8000
a=ice-ufrag:user
a=ice-pwd:0123456789012345678901
a=fingerprint:sha-256 00:11
a=setup:actpass
"""
# A page's side of a call. `peak` is the loudest sample that the page has received.
DIAL = """async (session) => {
  Object.assign(window, { events: [], peak: 0, peer: new RTCPeerConnection() });
  peer.ontrack = ({ streams: [stream] }) => {
    Object.assign(new Audio(), { srcObject: stream }).play();
    const context = new AudioContext(), analyser = new AnalyserNode(context, { fftSize: 8192 });
    context.createMediaStreamSource(stream).connect(analyser);
    const samples = new Float32Array(analyser.fftSize);
    setInterval(() => {
      analyser.getFloatTimeDomainData(samples);
      peak = Math.max(peak, ...samples);
    }, 50);
  };
  const { sender } = peer.addTransceiver("audio");
  window.channel = peer.createDataChannel("oai-events");
  channel.onmessage = ({ data }) => events.push(JSON.parse(data));
  channel.onopen = async () => {  // the file starts to play when the microphone opens
    await sender.replaceTrack((await navigator.mediaDevices.getUserMedia({ audio: true })).getTracks()[0]);
  };
  await peer.setLocalDescription();
  const body = new FormData();
  body.set("sdp", peer.localDescription.sdp);
  body.set("session", JSON.stringify(session));
  const response = await fetch("/v1/realtime/calls", { method: "POST", body });
  await peer.setRemoteDescription({ type: "answer", sdp: await response.text() });
  return response.status;
}"""


def conversations(mesh):
    return metric(mesh, "voxmesh_conversations", stage="gateway")


def udp_socket():
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.bind(("127.0.0.1", 0))
    udp.setblocking(False)
    return udp


def port_of(answer):
    return int(re.search(r"a=candidate:.* 127\.0\.0\.1 (\d+) typ host", answer)[1])


class Call:
    """Its microphone is the gateway's own kind of track, which plays what it is given in real time."""

    def __init__(self, media=("audio", "data")):
        self.peer = RTCPeerConnection(RTCConfiguration(iceServers=[]))
        self.microphone = OutputAudioBuffer()
        self.events, self.seen = asyncio.Queue(), []
        if "audio" in media:
            ice.restrict(self.peer.addTrack(self.microphone).transport.transport, ["127.0.0.1"])
        if "data" in media:
            self.channel = self.peer.createDataChannel("oai-events")
            self.channel.on("message", lambda text: self.events.put_nowait(json.loads(text)))
            self.channel.on("close", lambda: self.events.put_nowait({"type": "closed"}))
            ice.restrict(self.peer.sctp.transport.transport, ["127.0.0.1"])

    def send(self, kind, **fields):
        self.channel.send(json.dumps({"type": kind, **fields}))

    async def until(self, kind):
        async with asyncio.timeout(120):
            while True:
                self.seen.append(event := await self.events.get())
                if event["type"] != "closed":
                    EVENTS.validate_python(event)
                if event["type"] == kind:
                    return event
                assert event["type"] not in ("error", "closed"), event

    async def remembered(self, item_id):
        self.send("conversation.item.retrieve", item_id=item_id)
        return (await self.until("conversation.item.retrieved"))["item"]["content"][0]["transcript"]


@asynccontextmanager
async def dial(mesh, key="none", media=("audio", "data"), **options):
    call = Call(media)
    try:
        await call.peer.setLocalDescription()
        async with api_of(mesh, openai.AsyncOpenAI) as api:
            calls = api.with_options(api_key=key).realtime.calls
            answer = await calls.create(sdp=call.peer.localDescription.sdp, **options)
        call.id = answer.response.headers["Location"].rpartition("/")[2]
        await call.peer.setRemoteDescription(RTCSessionDescription(answer.text, "answer"))
        if "data" in media:
            call.session = (await call.until("session.created"))["session"]
        yield call
    finally:
        await call.peer.close()


@contextmanager
def gateway(mesh, *options, **environment):
    """Another gateway for the mesh's stages."""
    port = free_port()
    command = [sys.executable, "-m", "voxmesh_services", "stage", "gateway", "--grpc-port=0", f"--http-port={port}"]
    command += [f"--stages={stage}={replica.address}" for stage, replica in stage_status(mesh).items()]
    command += ["--turn-model=off", "--admission=off", *options]
    with running(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        assert any("ready" in line for line in process.stderr)
        yield SimpleNamespace(http_url=f"http://127.0.0.1:{port}", process=process)


def test_chromium_asks_aloud_and_hears_the_answer(mesh, browse):
    page = browse(mesh, "/healthz")
    session = {"type": "realtime", "instructions": "Answer briefly.", "max_output_tokens": 12}
    assert page.evaluate(DIAL, session | {"audio": {"input": {"transcription": {}}}}) == 201
    page.wait_for_function("() => events.some(({ type }) => type == 'output_audio_buffer.stopped')", timeout=120_000)
    events = page.evaluate("events")
    for event in events:
        EVENTS.validate_python(event)
    first = {event["type"]: event for event in reversed(events)}
    kinds = [event["type"] for event in events]
    assert kinds[0] == "session.created" and first["session.created"]["session"]["instructions"] == "Answer briefly."
    assert "capital of France" in first["conversation.item.input_audio_transcription.completed"]["transcript"]
    assert "Paris" in first["response.output_audio_transcript.done"]["transcript"]
    assert first["output_audio_buffer.started"]["response_id"] == first["response.done"]["response"]["id"]
    assert kinds.index("response.done") < kinds.index("output_audio_buffer.stopped")
    assert not {"error", "response.output_audio.delta", "output_audio_buffer.cleared"} & set(kinds)
    assert page.evaluate("peak") > 0.1
    page.evaluate("peer.close()")
    wait_for(lambda: conversations(mesh) == 0, 20)  # sooner than a vanished client is noticed


async def test_a_voice_or_the_client_cuts_a_reply_and_only_its_played_words_stay(mesh):
    session = {"type": "realtime", "audio": {"input": {"turn_detection": {"create_response": False}}}}
    async with dial(mesh, session=session) as call:
        for cut in (
            lambda: call.send("output_audio_buffer.clear"),
            lambda: call.send("conversation.item.create", item=TYPED),
            lambda: call.microphone.append("", "", question(before=0), 24000),
        ):
            call.send("response.create", response={"say": LONG_TEXT})
            created = await call.until("response.created")
            started = await call.until("output_audio_buffer.started")
            if not any(event["type"] == "response.done" for event in call.seen[call.seen.index(created) :]):
                await call.until("response.done")
            cut()
            assert (await call.until("output_audio_buffer.cleared"))["response_id"] == started["response_id"]
            added = [event for event in call.seen if event["type"] == "response.output_item.added"]
            played = await call.remembered(added[-1]["item"]["id"])
            assert LONG_TEXT.startswith(played) and len(played) < len(LONG_TEXT.strip())
        await call.until("input_audio_buffer.committed")
        call.send("response.create", response={"say": LONG_TEXT * 10})  # it outgrows the buffer, so it stays open
        await call.until("output_audio_buffer.started")
        call.send("response.cancel")
        await call.until("output_audio_buffer.cleared")
        call.send("response.create", response={"say": "Hi."})
        started = await call.until("output_audio_buffer.started")
        assert (await call.until("output_audio_buffer.stopped"))["response_id"] == started["response_id"]

        call.channel.send("not JSON")
        await call.until("error")
        async with api_of(mesh, openai.AsyncOpenAI) as api:
            await api.realtime.calls.hangup(call.id)
            await call.until("closed")
            assert conversations(mesh) == 0
            with pytest.raises(openai.NotFoundError):
                await api.realtime.calls.hangup(call.id)


async def test_a_call_needs_only_a_track_or_only_a_data_channel(mesh):
    async with dial(mesh, media=["data"]) as call:
        call.send("response.create", response={"say": "Hi."})
        assert (await call.until("response.output_audio.delta"))["delta"]
    async with dial(mesh, media=["audio"], session={"type": "realtime", "max_output_tokens": 4}) as call:
        call.microphone.append("", "", question(), 24000)
        async with asyncio.timeout(120):
            while (await call.peer.getReceivers()[0].track.recv()).to_ndarray().max() < 3000:
                pass
    wait_for(lambda: conversations(mesh) == 0)


async def test_an_oversized_event_and_a_flood_of_audio_get_errors(mesh):
    async with dial(mesh) as call:
        update = {"type": "session.update", "session": {"instructions": "é" * 50_000}}  # its echo is escaped
        call.channel.send(json.dumps(update, ensure_ascii=False))
        assert "more than the client's data channel takes" in (await call.until("error"))["error"]["message"]
        call.microphone._started_at = 1e-9  # the track now believes that it is far behind
        assert "faster than it plays" in (await call.until("error"))["error"]["message"]
        await call.until("closed")
    wait_for(lambda: conversations(mesh) == 0)


async def test_a_damaged_offer_is_answered_or_refused():
    call = Call()
    lines = (await call.peer.createOffer()).sdp.splitlines()
    await call.peer.close()
    rng = random.Random(0)
    outcomes = set()
    for _ in range(150):
        damaged = list(lines)
        index = rng.randrange(len(lines))
        damaged[index] = rng.choice(["", lines[index][: rng.randrange(len(lines[index]))], rng.choice(lines)])
        peer = Peer("", asyncio.Event())
        try:
            answer = await peer.answer("\n".join(damaged), ["127.0.0.1"])
            outcomes.add(len(set(re.findall("a=candidate.*", answer))))
        except InvalidInput:
            outcomes.add("refused")
        await peer.close()
    assert outcomes == {1, "refused"}, "each answer names one socket"


async def test_keys_secrets_limits_and_a_drain_apply_to_calls(mesh, tmp_path):
    (tmp_path / "keys.yaml").write_text("one: first-key-0123456789\ntwo: second-key-0123456789\n")
    key, other_key = "first-key-0123456789", "second-key-0123456789"
    site = "https://shop.example"
    options = [f"--api-keys={tmp_path}/keys.yaml", f"--allowed-origins={site}", "--max-conversations=2"]
    with gateway(mesh, *options, "--idle-seconds=4", "--drain-seconds=100") as guarded:
        async with aiohttp.ClientSession(guarded.http_url) as http:

            async def post(path, key, data=OFFER, **headers):
                headers |= {"Authorization": f"Bearer {key}", "Content-Type": "application/sdp"}
                async with http.post(f"/v1/realtime/{path}", data=data, headers=headers) as response:
                    await response.read()
                    return response

            async def new_secret():
                body = json.dumps({"session": {"instructions": "Keep this to yourself."}})
                return (await (await post("client_secrets", key, body)).json())["value"]

            secret, other_secret = await new_secret(), await new_secret()
            assert (await post("calls", "wrong")).status == 401
            assert (await post("calls", key, Origin="https://other.example")).status == 403
            with pytest.raises(openai.PermissionDeniedError, match="instructions"):
                async with dial(guarded, secret, session={"type": "realtime", "instructions": "Mine."}):
                    pass

            async with dial(guarded, secret) as call:
                assert "instructions" not in call.session
                call.send("session.update", session={"instructions": "Mine."})
                assert "does not allow" in (await call.until("error"))["error"]["message"]
                assert (await post("calls", secret)).status == 429, "a secret gets half of the places"
                for stranger in (other_key, other_secret):
                    assert (await post(f"calls/{call.id}/hangup", stranger)).status == 404
                assert (await post(f"calls/{call.id}/hangup", secret)).status == 200

            async with dial(guarded, key) as call:
                unused = await post("calls", key, Origin=site)
                assert (unused.status, unused.content_type) == (201, "application/sdp")
                assert unused.headers["Access-Control-Expose-Headers"] == "Location"
                assert (await post("calls", other_key)).status == 429
                process = psutil.Process(guarded.process.pid)
                assert [udp.laddr.ip for udp in process.net_connections("udp")] == ["127.0.0.1"] * 2
                async with asyncio.timeout(60):  # an offer that never connects frees its socket and its place
                    while (response := await post("calls", other_key)).status == 429:
                        await asyncio.sleep(0.1)
                assert port_of(await unused.text()) not in [udp.laddr.port for udp in process.net_connections("udp")]
                await post(f"{response.headers['Location'].removeprefix('/v1/realtime/')}/hangup", other_key)

                call.send("response.create", response={"say": "This sentence is played to its end."})
                await call.until("response.created")
                guarded.process.terminate()
                await call.until("output_audio_buffer.stopped")
        assert guarded.process.wait(60) == 0


@pytest.mark.parametrize(
    ("body", "kind", "status", "cause"),
    [
        (OFFER, "application/json", 400, "send the offer as application/sdp"),
        ("", "application/sdp", 400, "one audio track"),
        (b"\xff", "application/sdp", 400, "not UTF-8"),
        (OFFER * 200, "application/sdp", 413, "sdp"),
        (OFFER.replace("m=audio", "m=video"), "application/sdp", 400, "no video"),
        (OFFER.replace("t=0 0", "t=0 0\na=ice-lite"), "application/sdp", 400, "ice-lite"),
        (OFFER.replace("PCMU", "GSM").replace("F 0", "F 3").replace("p:0", "p:3"), "application/sdp", 400, "Opus"),
        (OFFER.replace("a=ice-pwd", "a=other"), "application/sdp", 400, "password is missing"),
        ('--b\r\nContent-Disposition: form-data; name="x"\r\n\r\n\r\n--b--', "form", 400, "only the fields"),
        ("--b--", "form", 400, "no field sdp"),
        ("nonsense", "form", 400, "malformed"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_offer_is_refused_with_its_cause_and_holds_no_place(mesh, body, kind, status, cause):
    headers = {"Content-Type": "multipart/form-data; boundary=b" if kind == "form" else kind}
    got, answer = fetch(mesh, "POST", "/v1/realtime/calls", body, headers)
    assert got == status and cause in answer["error"]["message"]
    assert conversations(mesh) == 0


def test_without_the_extra_the_error_says_how_to_install_it(mesh, tmp_path):
    (tmp_path / "aiortc.py").write_text("raise ModuleNotFoundError('aiortc')")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with gateway(mesh, PYTHONPATH=path) as bare:
        status, answer = fetch(bare, "POST", "/v1/realtime/calls", OFFER, {"Content-Type": "application/sdp"})
    assert status == 400 and re.search(r"pip install .*\[webrtc\]", answer["error"]["message"])


async def test_packets_go_only_to_a_few_addresses_that_sent_a_signed_check():
    loop = asyncio.get_running_loop()
    peer = Peer("", asyncio.Event())
    with ExitStack() as stack:
        named, unsigned, *signed = (stack.enter_context(udp_socket()) for _ in range(ice.MAX_REMOTE_ADDRESSES + 3))
        candidate = f"a=candidate:1 1 udp 9 127.0.0.1 {named.getsockname()[1]} typ host\na=end-of-candidates\n"
        answer = await peer.answer(OFFER + candidate, ["127.0.0.1"])
        assert answer.count("a=candidate") == 1
        name, password = (re.search(rf"a=ice-{field}:(\S+)", answer)[1] for field in ("ufrag", "pwd"))

        async def next_class(udp):
            return stun.parse_message(await loop.sock_recv(udp, 1500)).message_class

        for udp in (unsigned, *signed):
            check = stun.Message(stun.Method.BINDING, stun.Class.REQUEST)
            check.attributes.update({"USERNAME": f"{name}:user", "PRIORITY": 1, "ICE-CONTROLLING": 1})
            check.add_message_integrity(b"a guess" if udp is unsigned else password.encode())
            udp.sendto(bytes(check), ("127.0.0.1", port_of(answer)))
            assert await next_class(udp) == (stun.Class.ERROR if udp is unsigned else stun.Class.RESPONSE)
        for udp in signed[:-1] * 2:  # by the time that a check is repeated, any other would have been sent
            assert await next_class(udp) == stun.Class.REQUEST
        await peer.close()
        for udp in (named, unsigned, signed[-1]):
            with pytest.raises(BlockingIOError):
                udp.recv(1500)


def test_an_mdns_name_is_dropped_and_a_wildcard_host_gets_every_address(monkeypatch):
    assert "local" not in ice.checked_offer(OFFER + "a=candidate:1 1 udp 9 printer.local 631 typ host\n")
    monkeypatch.setattr(ice, "get_host_addresses", lambda use_ipv4, use_ipv6: ["127.0.0.2"] if use_ipv4 else [])
    assert ice.local_addresses("0.0.0.0", "127.0.0.1") == ["127.0.0.1", "127.0.0.2"]
    for host in ("localhost", "127.0.0.1"):
        assert ice.local_addresses(host, "127.0.0.1") == ["127.0.0.1"]


async def test_a_configured_stun_server_gives_the_answer_a_public_address():
    with udp_socket() as server:
        peer = Peer(f"127.0.0.1:{server.getsockname()[1]}", asyncio.Event())
        answer = asyncio.create_task(peer.answer(OFFER, ["127.0.0.1"]))
        data, address = await asyncio.get_running_loop().sock_recvfrom(server, 1500)
        response = stun.Message(stun.Method.BINDING, stun.Class.RESPONSE, stun.parse_message(data).transaction_id)
        response.attributes["XOR-MAPPED-ADDRESS"] = ("127.0.0.9", 4000)
        server.sendto(bytes(response), address)
        assert "127.0.0.9 4000 typ srflx" in await answer
        await peer.close()


def test_lost_packets_become_silence():
    audio, pcm = InputAudio(), b""
    for index in (0, 1, 5, 6):
        frame = AudioFrame.from_ndarray(np.full((1, 160), 1000, np.int16), format="s16", layout="mono")
        frame.sample_rate, frame.pts, frame.time_base = 8000, 160 * index, Fraction(1, 8000)
        pcm += audio.to_pcm(frame, 8000)
    assert np.frombuffer(pcm, np.int16).tolist() == [1000] * 320 + [0] * 480 + [1000] * 320
