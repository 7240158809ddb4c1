"""What one live client can read, change and use up. The gateway is real, and its stages are stand-ins."""

import asyncio
import base64
import json
import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import grpc
import pytest
from aiohttp import web

from helpers import eventually
from realtime import question
from voxmesh.core.limits import MAX_HISTORY_ITEMS, MAX_PROMPT_CHARACTERS, MAX_SPEECH_CHARACTERS
from voxmesh.core.settings import Settings
from voxmesh.errors import InvalidInput
from voxmesh.scheduling.playback import PlaybackClock
from voxmesh.v1.gateway_pb2_grpc import GatewayStub, add_GatewayServicer_to_server
from voxmesh.v1.live_pb2 import LiveRequest
from voxmesh.v1.stages_pb2 import Description
from voxmesh.v1.types_pb2 import Event, Finish
from voxmesh_services.gateway.api import websocket
from voxmesh_services.gateway.api.grpc_api import GrpcApi
from voxmesh_services.gateway.api.http_api import HttpApi
from voxmesh_services.gateway.live.items import MAX_BACKLOG_ITEMS
from voxmesh_services.gateway.live.microphone import Microphone
from voxmesh_services.gateway.live.pacing import TICK_SECONDS
from voxmesh_services.gateway.live.playback import ClientPlayer
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.gateway.routing.transcriber import ClipTranscript, MeshTranscriber

TOOL = {"type": "function", "name": "hidden_tool"}
HEARING = {"transcription": {"prompt": "hidden hint"}, "turn_detection": None}
SERVER_SET = {"instructions": "hidden rules", "tools": [TOOL], "max_output_tokens": 9, "audio": {"input": HEARING}}
CLIP = {"type": "input_audio", "audio": base64.b64encode(bytes(480)).decode()}
STAGE = Description(inputs={"audio": ""}, outputs={"transcript": ""}, capabilities={"takes_tools": True})


class Gateway:
    def __init__(self, mesh):
        self.mesh = mesh
        self.chats = []
        self.reply = [Event(text="Hi."), Event(finish=Finish(reason="stop"))]  # without a finish, it never ends
        self.can_hear = asyncio.Event()
        self.words = "words"
        self.num_heard = 0

    def prepare_chat(self, chat):
        async def events():
            with self.mesh.limits.admit("turns"):
                for event in self.reply:
                    if isinstance(event, Exception):
                        raise event
                    yield event
                if not event.HasField("finish"):
                    await asyncio.Future()

        self.chats.append(chat)
        progress = SimpleNamespace(trail=SimpleNamespace(codes=[], utterances=[]))
        return SimpleNamespace(events=events, call=SimpleNamespace(progress=progress))

    async def encode(self, *_):
        with self.mesh.limits.admit("turns"):
            await self.can_hear.wait()
        self.num_heard += 1
        return ClipTranscript(self.words)

    def active(self, kind):
        return self.mesh.limits.num_active[kind]

    async def mint(self, **body):
        async with self.http.post("/v1/realtime/client_secrets", json=body) as response:
            return await response.json()

    async def connect(self, **secret):
        headers = {"Authorization": f"Bearer {(await self.mint(**secret))['value']}"} if secret else {}
        page = Page(await self.http.ws_connect("/v1/realtime", headers=headers, max_msg_size=0))
        await page.until("session.created")
        return page


class Page:
    def __init__(self, line):
        self.line = line
        self.seen = []

    async def send(self, kind, **fields):
        await self.line.send_json({"type": kind, **fields})

    async def add(self, item_id, role="user", content=None):
        content = content or {"type": "input_text", "text": "Hello."}
        await self.send("conversation.item.create", item={"id": item_id, "role": role, "content": [content]})

    async def speak(self, pcm):
        await self.send("input_audio_buffer.append", audio=base64.b64encode(pcm).decode())

    async def until(self, kind):
        while True:
            self.seen.append(event := await self.line.receive_json(timeout=60))
            if event["type"] == kind:
                return event
            assert event["type"] != "error", event

    async def error(self):
        return (await self.until("error"))["error"]["message"]

    async def sync(self):
        """Wait until everything sent so far has been handled."""
        await self.send("input_audio_buffer.clear")
        await self.until("input_audio_buffer.cleared")

    def deleted(self):
        return [event["item_id"] for event in self.seen if event["type"] == "conversation.item.deleted"]


@asynccontextmanager
async def serve(monkeypatch, **settings):
    stages = {"encoder": ["127.0.0.1:0"], "thinker": ["127.0.0.1:0"]}  # never dialled, since the mesh does not run
    gateway = Gateway(mesh := Mesh(Settings(stages=stages, max_conversations=2, admission="off", **settings)))
    monkeypatch.setattr(mesh.replicas, "describe", lambda _: STAGE)
    monkeypatch.setattr(mesh, "prepare_chat", gateway.prepare_chat)
    monkeypatch.setattr(MeshTranscriber, "encode", gateway.encode)
    runner = web.AppRunner(HttpApi(mesh, 0).application(), handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    gateway.server = runner.server
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{runner.addresses[0][1]}") as gateway.http:
            yield gateway
    finally:
        await runner.cleanup()
        mesh.caller.close(InvalidInput("the test is over"))


@pytest.fixture
async def gateway(monkeypatch):
    async with serve(monkeypatch) as gateway:
        yield gateway


async def test_a_page_neither_reads_nor_changes_what_the_server_set(gateway):
    page = await gateway.connect(session=SERVER_SET)
    mine = {"instructions": "mine", "tools": [], "chat_template_kwargs": {"a": 1}, "max_output_tokens": 99}
    await page.send("session.update", session=mine | {"seed": 7, "audio": {"input": {"transcription": None}}})
    session = (await page.until("session.updated"))["session"]
    assert (session["seed"], session["max_output_tokens"]) == (7, 9)
    skipped = "chat_template_kwargs, instructions, max_output_tokens, tools;"
    assert f"audio.input.transcription, {skipped}" in await page.error()
    await page.add("rules", "system")
    assert "system item" in await page.error()
    for response, refused in [({"input": [{"role": "system"}]}, "system item"), ({"say": "Yes."}, "`say`")]:
        await page.send("response.create", response=response)
        assert refused in await page.error()
    await page.add("question")
    await page.send("response.create", response=mine)
    assert skipped in await page.error()
    await page.until("response.done")
    [chat] = gateway.chats
    assert [message.parts[0].text for message in chat.messages] == ["hidden rules", "Hello."]
    assert (chat.options.tools[0].name, chat.options.max_tokens, chat.options.seed) == ("hidden_tool", 9, 7)
    gateway.reply = [InvalidInput("the schema of hidden_tool is too deep")]
    await page.send("response.create")
    assert "no details" in await page.error()
    await page.until("response.done")
    assert "hidden" not in json.dumps(page.seen)


async def test_a_readable_setting_may_be_repeated_and_a_right_guess_at_a_hidden_one_learns_nothing(gateway):
    page = await gateway.connect(session=SERVER_SET | {"type": "realtime"})
    await page.send("session.update", session={"type": "realtime", "audio": {"input": {"turn_detection": None}}})
    await page.sync()
    for guess in ("hidden rules", "wrong"):
        await page.send("session.update", session={"instructions": guess})
    assert await page.error() == await page.error()


@pytest.mark.parametrize(
    "secret",
    [
        {"session": {}},
        {"session": SERVER_SET, "unlocked": ["*"]},
        {"session": SERVER_SET, "unlocked": ["instructions"]},
    ],
)
async def test_a_page_controls_what_the_server_unlocks_or_leaves_unset(gateway, secret):
    page = await gateway.connect(**secret)
    assert page.seen[0]["session"]["instructions"] == secret["session"].get("instructions", "")
    assert ("tools" in page.seen[0]["session"]) == (secret.get("unlocked") != ["instructions"])
    await page.send("session.update", session={"instructions": "mine"})
    await page.add("rules", "system")
    await page.add("question")
    await page.send("response.create")
    await page.until("response.done")
    assert gateway.chats[0].messages[0].parts[0].text == "mine"


async def test_a_misspelt_unlock_is_refused_and_a_secret_for_transcription_gets_no_reply(gateway):
    assert "'tool' is not a setting" in (await gateway.mint(unlocked=["tool"]))["error"]["message"]
    page = await gateway.connect(session={"type": "transcription"})
    await page.send("response.create", response={"type": "realtime", "instructions": "Write a poem."})
    assert "transcription" in await page.error() and not gateway.chats


@pytest.mark.parametrize(
    ("role", "num_items", "length"),
    [("user", MAX_HISTORY_ITEMS, 1), ("assistant", MAX_HISTORY_ITEMS, 1), ("assistant", 9, MAX_PROMPT_CHARACTERS)],
)
async def test_a_full_history_spares_the_system_item(gateway, role, num_items, length):
    page = await gateway.connect()
    await page.add("rules", "system")
    await page.until("conversation.item.done")
    for index in range(num_items):
        item = {"id": str(index), "role": role, "content": [{"type": "input_text", "text": "😀" * length}]}
        await page.line.send_str(json.dumps({"type": "conversation.item.create", "item": item}, ensure_ascii=False))
        await page.until("conversation.item.done")
    await page.sync()
    assert page.deleted()[0] == "0" and "rules" not in page.deleted()


async def test_system_items_leave_room_for_turns_and_replies_keep_to_the_limit(gateway):
    page = await gateway.connect()
    for index in range(MAX_HISTORY_ITEMS // 2 + 1):
        await page.add(f"rule{index}", "system")
    assert "256 items" in await page.error()
    for _ in range(MAX_HISTORY_ITEMS // 2 + 1):
        await page.send("response.create", response={"say": "Hi."})
        await page.until("response.done")
    await page.sync()
    [forgotten] = page.deleted()
    assert not forgotten.startswith("rule")


async def test_many_clips_take_one_request_and_deleting_them_ends_their_work(gateway):
    page, neighbour = await gateway.connect(), await gateway.connect()
    for index in range(200):
        await page.add(str(index), content=CLIP)
    await page.send("response.create")
    await page.sync()
    await neighbour.add("question")
    await neighbour.send("response.create")
    assert (await neighbour.until("response.done"))["response"]["status"] == "completed"
    assert gateway.active("turns") == 1
    for index in range(200):
        await page.send("conversation.item.delete", item_id=str(index))
    assert (await page.until("response.done"))["response"]["status"] == "cancelled"
    assert (gateway.active("turns"), gateway.num_heard, len(gateway.chats)) == (0, 0, 1)


async def test_forgotten_clips_are_not_transcribed(gateway):
    page = await gateway.connect()
    for index in range(MAX_HISTORY_ITEMS + 1):
        await page.add(str(index), content=CLIP)
        await page.until("conversation.item.done")
    await page.send("response.create")
    await page.sync()
    gateway.can_hear.set()
    await page.until("response.done")
    assert gateway.num_heard == MAX_HISTORY_ITEMS // 2


async def test_audio_that_outruns_the_recogniser_waits_and_loses_no_turn(gateway):
    page = await gateway.connect(session={"type": "transcription", "audio": {"input": {"turn_detection": None}}})
    for _ in range(2 * MAX_BACKLOG_ITEMS):
        await page.send("input_audio_buffer.append", audio=CLIP["audio"])
        await page.send("input_audio_buffer.commit")
    for _ in range(MAX_BACKLOG_ITEMS + 1):
        await page.until("conversation.item.done")
    gateway.can_hear.set()
    assert (await page.line.receive_json())["type"].endswith("transcription.delta")
    for _ in range(2 * MAX_BACKLOG_ITEMS):
        await page.until("conversation.item.input_audio_transcription.completed")


async def test_deleting_the_reply_in_progress_cancels_it(gateway):
    gateway.reply = [Event(text="Once")]
    page = await gateway.connect()
    await page.send("response.create", response={"instructions": "Tell a story."})
    await page.send("conversation.item.delete", item_id=(await page.until("response.output_text.delta"))["item_id"])
    assert (await page.until("response.done"))["response"]["status"] == "cancelled"
    await page.until("conversation.item.deleted")
    await eventually(lambda: not gateway.active("turns"))


@pytest.fixture
async def talking(monkeypatch):
    """A page whose question is being answered. Its microphone counts as live, and its player's clock stands still."""
    monkeypatch.setattr(Microphone, "is_live", True)
    monkeypatch.setattr(
        PlaybackClock, "buffered_seconds", lambda clock, _: gateway.sent_seconds - gateway.played_seconds
    )
    async with serve(monkeypatch, turn_model="off") as gateway:

        def play(player, speech, pcm, *arguments, play=ClientPlayer.play):
            gateway.sent_seconds += len(pcm) / 48_000
            play(player, speech, pcm, *arguments)

        monkeypatch.setattr(gateway.mesh.validator, "check_options", lambda *_, **__: None)
        monkeypatch.setattr(ClientPlayer, "play", play)
        gateway.sent_seconds = gateway.played_seconds = 0
        gateway.words = "Book a table."
        gateway.can_hear.set()
        gateway.reply = [Event(text="Of course."), Event(audio=bytes(240_000)), Event(finish=Finish(reason="stop"))]
        page = await gateway.connect()
        hearing = {"turn_detection": {"type": "semantic_vad"}, "transcription": {"language": "en"}}
        await page.send("session.update", session={"output_modalities": ["audio"], "audio": {"input": hearing}})
        await page.speak(question())
        await page.until("response.output_audio.delta")
        yield gateway, page


async def test_a_voice_holds_the_reply_which_goes_on_after_an_acknowledgement(talking):
    gateway, page = talking
    assert gateway.sent_seconds <= 0.2
    gateway.words = "Mm-hmm."
    await page.speak(question(before=0, after=0)[:16_000])
    await page.send("conversation.item.retrieve", item_id=page.seen[-1]["item_id"])
    await page.until("conversation.item.retrieved")
    gateway.played_seconds = 100
    await asyncio.sleep(3 * TICK_SECONDS)
    assert gateway.sent_seconds <= 0.2
    await page.speak(bytes(48_000))
    assert (await page.until("response.done"))["response"]["status"] == "completed"
    assert gateway.sent_seconds == pytest.approx(5)


@pytest.mark.parametrize(
    ("words", "played_seconds", "is_joined"),
    [("For four people.", 0, True), ("Stop.", 0, False), ("And me.", 2, False)],
)
async def test_a_caller_who_goes_on_over_the_first_words_of_a_reply_has_one_turn(
    talking, words, played_seconds, is_joined
):
    gateway, page = talking
    reply_id = page.seen[-1]["item_id"]
    gateway.words, gateway.played_seconds = words, played_seconds
    await eventually(lambda: gateway.sent_seconds > played_seconds)
    await page.speak(question())
    assert (await page.until("response.done"))["response"]["status"] == "cancelled"
    await page.send("conversation.item.truncate", item_id=reply_id, audio_end_ms=100)
    await page.until("conversation.item.truncated")
    first, second = [event for event in page.seen if event["type"] == "input_audio_buffer.speech_started"]
    assert (first["audio_start_ms"] == second["audio_start_ms"]) == is_joined
    assert page.deleted() == ([reply_id, first["item_id"]] if is_joined else [])


async def test_a_change_of_rate_reports_the_audio_that_it_drops(gateway):
    page = await gateway.connect()
    await page.send("session.update", session={"audio": {"input": {"turn_detection": None}}})
    await page.send("input_audio_buffer.append", audio=CLIP["audio"])
    await page.send("session.update", session={"audio": {"input": {"format": {"rate": 16_000}}}})
    await page.until("input_audio_buffer.cleared")
    assert [event["type"] for event in page.seen] == [
        "session.created",
        "session.updated",
        "input_audio_buffer.cleared",
    ]


async def test_no_event_makes_later_small_ones_costly(gateway):
    page = await gateway.connect()
    await page.send("session.update", session={"tracing": {"a": "a" * 3_000_000}})
    assert "3,000,000 characters" in await page.error()
    await page.send("session.update", session={"tracing": {"a": [{}] * 100_000}})
    assert "100,000 JSON values" in await page.error()
    await page.add("a")
    await page.send("response.create", response={"input": [{"type": "item_reference", "id": "a"}] * 2})
    assert "twice" in await page.error()


@pytest.mark.parametrize(
    ("path", "event"),
    [
        ("/v1/realtime", {"response": {"say": "a" * MAX_SPEECH_CHARACTERS}}),
        ("/v1/realtime", {"response": {"say": "This fits in the buffers."}}),
        ("/v1/responses", {"input": "Hello."}),
    ],
)
async def test_a_client_that_stops_reading_loses_its_place_and_its_socket(monkeypatch, path, event):
    monkeypatch.setattr(websocket, "CLOSE_SECONDS", 0.1)
    async with serve(monkeypatch, stall_seconds=0.3) as gateway:
        gateway.reply = [Event(text="a" * 10**6)] * 2
        line = await gateway.http.ws_connect(path)
        [connection] = gateway.server.connections
        served = connection.transport.get_extra_info("socket")
        served.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        line._conn.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        line._conn.transport.pause_reading()
        await line.send_json({"type": "response.create", **event})
        await eventually(lambda: served.fileno() == -1 and not gateway.active("conversations"))


async def test_a_grpc_client_that_stops_reading_loses_its_place(monkeypatch):
    async with serve(monkeypatch, stall_seconds=0.3) as gateway:
        gateway.reply = [Event(text="a" * 10**6)] * 8
        server = grpc.aio.server()
        add_GatewayServicer_to_server(GrpcApi(gateway.mesh), server)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        async with grpc.aio.insecure_channel(address, [("grpc.http2.bdp_probe", 0)]) as channel:
            call = GatewayStub(channel).Converse()
            await call.write(LiveRequest(respond={"settings": {"instructions": "Talk.", "text_only": True}}))
            await eventually(lambda: gateway.chats and not gateway.active("conversations"))
            with pytest.raises(grpc.aio.AioRpcError, match="the client read nothing"):
                while await call.read() is not grpc.aio.EOF:
                    pass
        await server.stop(0)
