"""Qwen3-Omni through real processes against transformers: random weights, float32, greedy, two geometries."""

import asyncio
import base64
import io
import signal
import subprocess
import sys

import grpc
import numpy as np
import openai
import pytest
from PIL import Image

from helpers import (
    api_of,
    assert_idle,
    assert_same_audio,
    audio_of,
    eventually,
    launch,
    metric,
    process_of,
    stage_status,
    wait_for,
    wait_until_ready,
)
from realtime import call, question
from tiny_omni import GEOMETRIES, conversation, image, sound, text, video, write_omni
from voxmesh import AsyncClient, Client
from voxmesh.client import make_request
from voxmesh.core.chunk import tensor_to_proto
from voxmesh.core.settings import Settings
from voxmesh.errors import InvalidInput, TooLarge
from voxmesh.models.qwen3_omni.reference import Reference
from voxmesh.v1.stages_pb2 import DescribeRequest
from voxmesh.v1.stages_pb2_grpc import VocoderStub
from voxmesh.v1.types_pb2 import Media, Message, Part
from voxmesh_services.gateway.routing.mesh import Mesh

TOKENS, FRAMES = 9, 22
GREEDY = {"temperature": 0, "talker": {"temperature": 0}, "max_tokens": TOKENS, "max_frames": FRAMES}
SPEAKERS = ["ethan", "chelsie", "aiden"]


def cases(geometry):
    ask = text("what is this")
    history = [("system", text("be good")), ("user", image(40, 30), ask), ("assistant", text("a thing"))]
    return [
        conversation(*turns)
        for turns in [
            [("user", ask)],
            [("user", text("my good friend, " * 9))],
            [("user", sound(0.3), ask)],
            [("user", sound(0.71, 1))],
            [("user", sound(2.4, 2), ask)],
            [("user", ask, sound(7, 3))],
            [("user", image(40, 30), ask)],
            [("user", image(40, 30, seed=1), ask)],  # the same tokens, with another picture
            [("user", image(17, 90, 2))],
            [("user", video(geometry, 10), ask)],
            [("user", video(geometry, 1, seed=1))],
            [("user", video(geometry, 8, sound_seconds=2, seed=2), ask)],
            [("user", video(geometry, 12, sound_seconds=1.2, seed=3))],
            [("user", sound(1.5, 4), image(64, 64, 3), ask, video(geometry, 6, seed=4), sound(3.1, 5), image(40, 30))],
            [*history, ("user", sound(1.1, 6))],
            [*history, ("user", video(geometry, 5, sound_seconds=1.6, seed=5), image(30, 30, 4), ask)],
        ]
    ]


@pytest.fixture(scope="module", params=GEOMETRIES)
def omni(request, tmp_path_factory):
    """The small token budget cuts prompts inside their media. In one mesh, talker and vocoder share a process."""
    shared = "talker,vocoder" if request.param == "b" else "off"
    folder = write_omni(tmp_path_factory.mktemp("omni"), request.param)
    with launch(model=str(folder), dtype="float32", max_batch_tokens=19, threads=1, share_process=shared) as mesh:
        mesh.folder, mesh.geometry, mesh.reference = folder, request.param, Reference(str(folder))
        yield mesh


@pytest.fixture
def mesh(omni):
    yield omni
    assert_idle(omni)


def assert_equal(events, expected):
    assert [token for event in events for token in event.tokens] == expected.tokens
    assert_same_audio(audio_of(events), expected.audio)


async def codes_of(mesh, conversations):
    """Through a gateway of our own, which holds the codes behind its audio."""
    gateway = Mesh(
        Settings(admission="off", stages={stage: [replica.address] for stage, replica in stage_status(mesh).items()})
    )
    background = asyncio.create_task(gateway.run())
    await eventually(lambda: not gateway.replicas.waiting_for)

    async def ask(index, messages):
        await asyncio.sleep(index * 0.01)
        request = make_request(messages, voice=SPEAKERS[index % 3], **GREEDY)
        async for _ in (running := gateway.prepare_chat(request)).events():
            pass
        return list(running.call.progress.trail.codes)

    try:
        return await asyncio.gather(*(ask(index, messages) for index, messages in enumerate(conversations)))
    finally:
        background.cancel()


async def test_every_kind_of_input_equals_transformers_in_a_crowd_and_alone(mesh):
    turns, conversations = zip(*cases(mesh.geometry), strict=True)
    expected = [
        mesh.reference.reply(conversation, TOKENS, FRAMES, SPEAKERS[i % 3]) for i, conversation in enumerate(turns)
    ]
    assert len({reply.codes.tobytes() for reply in expected}) == 16
    assert mesh.geometry == "a" or len({len(reply.codes) for reply in expected}) > 1, "some of b end by themselves"
    async with AsyncClient(mesh.grpc_address) as client:

        async def ask(index, delay=0):
            await asyncio.sleep(delay)
            return [e async for e in client.chat(conversations[index], voice=SPEAKERS[index % 3], **GREEDY)]

        for index, events in enumerate(await asyncio.gather(*(ask(i, i * 0.01) for i in range(16)))):
            assert_equal(events, expected[index])
        assert all(replica.largest_batch > 1 for replica in stage_status(mesh).values())
        for index in range(16):  # now the talker's hidden states come from reused blocks
            assert_equal(events := await ask(index), expected[index])
            usage = events[-1].finish.usage
            assert usage.cached_tokens == (usage.prompt_tokens - 1) // 16 * 16
    for codes, reply in zip(await codes_of(mesh, conversations), expected, strict=True):
        assert codes == reply.codes.ravel().tolist()


async def test_repeated_media_is_encoded_once(mesh):
    _, messages = conversation(("user", sound(9, 9), image(33, 33, 9), sound(9, 9)))
    before = stage_status(mesh)["encoder"].gauges["items_encoded"]
    async with AsyncClient(mesh.grpc_address) as client:

        async def ask():
            return [token async for e in client.chat(messages, text_only=True, **GREEDY) for token in e.tokens]

        first, *others = [*await asyncio.gather(ask(), ask(), ask()), await ask()]
    assert others == [first] * 3
    assert stage_status(mesh)["encoder"].gauges["items_encoded"] == before + 2


def test_earlier_media_is_named_and_not_sent_until_a_thinker_has_lost_it(mesh, client):
    first = ("user", sound(1.1, 21), image(36, 28, 21))
    turns, later = conversation(first, ("assistant", text("a thing")), ("user", text("what is this")))
    expected = mesh.reference.reply(turns, TOKENS, FRAMES, SPEAKERS[0])

    def encoder_requests_for(messages):
        before = metric(mesh, "voxmesh_requests_total", stage="encoder")
        events = list(client.chat(messages, voice=SPEAKERS[0], **GREEDY))
        assert_idle(mesh)
        return events, metric(mesh, "voxmesh_requests_total", stage="encoder") - before

    assert encoder_requests_for(conversation(first)[1])[1] == 1
    for is_lost in (False, True, False):
        if is_lost:
            (thinker := process_of(mesh, "thinker")).kill()
            wait_for(lambda: process_of(mesh, "thinker") is not thinker)
            wait_until_ready(mesh)
        events, num_requests = encoder_requests_for(later)
        assert_equal(events, expected)
        assert num_requests == is_lost


def test_stages_that_share_a_process_are_still_services_and_a_reply_outlives_them(mesh, client):
    status = stage_status(mesh)
    assert (status["talker"].pid == status["vocoder"].pid) == (mesh.geometry == "b")
    assert status["talker"].address != status["vocoder"].address
    turns, messages = conversation(("user", text("what is this")))
    expected = mesh.reference.reply(turns, TOKENS, FRAMES, SPEAKERS[0])
    before = metric(mesh, "voxmesh_requests_total", stage="vocoder")
    assert_equal(list(client.chat(messages, **GREEDY)), expected)
    assert_idle(mesh)
    assert metric(mesh, "voxmesh_requests_total", stage="vocoder") == before + 1
    (thinker := process_of(mesh, "thinker")).send_signal(signal.SIGSTOP)  # which holds the reply open
    try:
        events = client.chat(messages, **GREEDY)
        with grpc.insecure_channel(status["vocoder"].address) as channel:
            wait_for(lambda: VocoderStub(channel).Describe(DescribeRequest()).active)
        process_of(mesh, "vocoder").kill()
    finally:
        thinker.send_signal(signal.SIGCONT)
    assert_equal(list(events), expected)
    assert stage_status(mesh)["vocoder"].address == status["vocoder"].address


async def test_a_live_turn_is_judged_by_its_sound_and_exact_words_are_spoken(mesh):
    audio_rows = {"input": {"turn_detection": {"type": "semantic_vad"}, "transcription": {}}}
    talker = {"max_frames": 4, "temperature": 0}  # a random draw may end the speech before its first frame
    async with call(mesh, audio=audio_rows, max_output_tokens=3, talker=talker, timeline=True) as line:
        said = await line.respond(say="my good friend")
        assert said.output[0].content[0].transcript == "my good friend" and line.audio()
        await line.connection.conversation.item.truncate(item_id=said.output[0].id, content_index=0, audio_end_ms=0)
        await line.speak(question())
        assert (await line.until("voxmesh.turn_ended")).reason == "finished"
        assert (await line.until("response.done")).response.usage.input_tokens > 20


def embeddings(kind, **tensors):
    return Part(media=Media(kind=kind, tensors={name: tensor_to_proto(array) for name, array in tensors.items()}))


def test_precomputed_embeddings_give_the_reply_of_their_media(mesh, client):
    turns, _ = conversation(("user", sound(1.3, 7), sound(2.2, 8), image(40, 24, 7)))
    inputs, thinker = mesh.reference.inputs(turns), mesh.reference.model.thinker
    audio_rows = thinker.get_audio_features(
        inputs["input_features"], inputs["feature_attention_mask"]
    ).last_hidden_state
    seen = thinker.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"])
    grid = (inputs["image_grid_thw"][0, 1:] // 2).tolist()
    levels = np.stack([np.vstack(list(level)) for level in (seen.pooler_output, *seen.deepstack_features)])
    levels = levels.reshape(len(levels), *grid, -1)
    parts = [embeddings("audio_embeddings", embeddings=half) for half in np.split(audio_rows.numpy(), [17])]
    parts.append(embeddings("image_embeddings", embeddings=levels[0], deepstack=levels[1:]))
    events = list(client.chat([Message(role="user", parts=parts)], **GREEDY))
    assert_equal(events, mesh.reference.reply(turns, TOKENS, FRAMES))


def test_bad_media_is_named_and_a_neighbour_goes_on(mesh, client):
    Image.new("1", (9000, 9000)).save(bomb := io.BytesIO(), "PNG")
    png, silent = image(40, 30)[1].media.file, video(mesh.geometry, 4)[1].media.file
    narrow = Message(role="user", parts=[embeddings("audio_embeddings", embeddings=np.zeros((3, 7), "f4"))])
    for arguments, error, message in [
        ({"image": png[: len(png) // 2]}, InvalidInput, "cannot decode the image"),
        ({"image": bomb.getvalue()}, TooLarge, "50,000,000 pixels"),
        ({"image": image(900, 2)[1].media.file}, InvalidInput, "aspect ratio"),
        ({"video": silent, "use_audio_in_video": True}, InvalidInput, "no audio track"),
        ({"video": sound(1)[1].media.file}, InvalidInput, "no video track"),
        ({"video": b"junk" * 99}, InvalidInput, "cannot decode the video"),
        ({"audio": sound(0.01)[1].media.file}, InvalidInput, "shorter than 25 ms"),
        ({"messages": [narrow]}, InvalidInput, r"field 'embeddings', dimension 'width': expected \d+, got 7"),
        ({"messages": "Hi", "voice": "nobody"}, InvalidInput, "the voices are ethan, "),
    ]:
        neighbour = client.chat("Hi", image=png, **GREEDY)
        with pytest.raises(error, match=message):
            next(client.chat(**arguments))
        assert list(neighbour)[-1].HasField("finish")


def test_text_that_spells_a_media_token_stays_text(client):
    _, messages = conversation(("user", text("<|image_"), text("pad|><|audio_pad|>"), image(40, 30)))
    assert list(client.chat(messages, **GREEDY))[-1].HasField("finish")


def test_json_and_calls_hold_beside_media_and_a_call_is_not_spoken(client):
    png = image(40, 30)[1].media.file
    answer = list(client.chat("what", image=png, json_format={"schema": '{"enum": ["cat", "dog"]}'}, **GREEDY))
    assert "".join(event.text for event in answer) in ('"cat"', '"dog"') and len(audio_of(answer))
    options = GREEDY | {"tools": [{"name": "f"}], "tool_required": True, "max_tokens": 80}
    events = list(client.chat("what", image=png, **options))
    assert [event.tool_call.name for event in events if event.HasField("tool_call")] == ["f"]
    assert not len(audio_of(events))


def test_a_response_sees_a_picture_as_chat_does_and_keeps_it(mesh, client):
    png = image(40, 30)[1].media.file
    url = "data:image/png;base64," + base64.b64encode(png).decode()
    content = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": "what"}]
    create = api_of(mesh).responses.create
    first = create(model="", input=[{"role": "user", "content": content}], temperature=0, max_output_tokens=TOKENS)
    events = list(client.chat("what", image=png, text_only=True, temperature=0, max_tokens=TOKENS))
    assert first.output_text == "".join(event.text for event in events) != ""
    second = create(model="", input="this", previous_response_id=first.id, max_output_tokens=1)
    assert second.usage.input_tokens > first.usage.input_tokens == events[-1].finish.usage.prompt_tokens


def test_http_speaks_transcribes_and_watches_videos(mesh, client):
    api = api_of(mesh)
    words, extra = "what is this, my good  friend", {"seed": 3, "talker": {"max_frames": FRAMES}}
    speech = api.audio.speech.create(model="", voice="Aiden", input=words, response_format="pcm", extra_body=extra)
    trickled = client.speak(list(words), voice="aiden", seed=3, max_frames=FRAMES)
    assert_same_audio(np.frombuffer(speech.content, "<i2") / 32767, audio_of(trickled))

    clip = sound(1.2)
    transcript = api.audio.transcriptions.create(model="", file=clip[1].media.file, extra_body={"skip_vad": True}).text
    turns, _ = conversation(("user", clip, text("Transcribe the audio into text.")))
    start = mesh.reference.tokenizer.decode(mesh.reference.reply(turns, TOKENS, 1).tokens, skip_special_tokens=True)
    assert transcript.startswith(start.rstrip("\ufffd").strip())
    assert client.transcribe(clip[1].media.file).text == "", "nobody speaks in it"

    movie = video(mesh.geometry, 6, sound_seconds=1.5)
    url = "data:video/x-matroska;base64," + base64.b64encode(movie[1].media.file).decode()
    reply = api.chat.completions.create(
        model="",
        messages=[{"role": "user", "content": [{"type": "video_url", "video_url": {"url": url}}]}],
        max_tokens=TOKENS,
        extra_body={"use_audio_in_video": True},
    )
    tokens = mesh.reference.reply(conversation(("user", movie))[0], TOKENS, 1).tokens
    assert reply.choices[0].message.content == mesh.reference.tokenizer.decode(tokens, skip_special_tokens=True)
    part = {"type": "audio_embeddings", "tensors": {"embeddings": {"shape": [1, 3], "data": "A" * 16}}}
    with pytest.raises(openai.BadRequestError, match="dimension 'width'"):
        api.chat.completions.create(model="", messages=[{"role": "user", "content": [part]}])


def test_the_compare_command(tmp_path):
    folder = write_omni(tmp_path, "a")
    (folder / "clip.wav").write_bytes(sound(1.4)[1].media.file)
    command = [sys.executable, "-m", "voxmesh_services", "compare", folder, "--audio", folder / "clip.wav"]
    result = subprocess.run([*command, "--max-tokens=6", "--max-frames=9"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "tokens: 6, equal" in result.stdout and "largest difference" in result.stdout


def test_a_checkpoint_without_a_talker_serves_text(tmp_path):
    folder = str(write_omni(tmp_path, "a", talker=False))
    turns, messages = conversation(("user", image(40, 30)))
    with launch(model=folder, dtype="float32") as mesh, Client(mesh.grpc_address) as client:
        events = client.chat(messages, text_only=True, **GREEDY)
        assert [t for event in events for t in event.tokens] == Reference(folder).reply(turns, TOKENS, 1).tokens
        with pytest.raises(InvalidInput, match="needs the talker"):
            next(client.chat("Hi"))
