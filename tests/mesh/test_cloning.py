"""Cloned, designed and stored voices through every API, on small random Qwen3-TTS checkpoints.

The speech is noise, but with one seed it depends only on the voice, so equal samples show that two voices are one.
"""

import asyncio
import base64
import shutil
import subprocess
import sys
from itertools import combinations

import numpy as np
import openai
import pytest
from wyoming.client import AsyncClient as WyomingClient
from wyoming.info import Describe, Info
from wyoming.tts import Synthesize, SynthesizeVoice

from helpers import (
    QUESTION,
    VOICES_V1,
    assert_idle,
    assert_same_audio,
    audio_of,
    encode_audio,
    fetch,
    launch,
    metric,
    process_of,
    stage_status,
)
from realtime import Line
from tiny_tts import write_tiny_tts
from voxmesh import AsyncClient, Client
from voxmesh.errors import InvalidInput
from voxmesh.media.audio import decode_audio

TEXT = "Good morning."
TRANSCRIPT = "What is the capital of France?"
RECORDING = QUESTION.read_bytes()
SPEECH = decode_audio(RECORDING, 24000)
SEED = 1
MAX_FRAMES = 12
SAMPLING = {"seed": SEED, "talker": {"max_frames": MAX_FRAMES}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in ("base", "custom_voice", "voice_design")}
    for kind, folder in folders.items():
        write_tiny_tts(folder, kind)
    return {kind: str(folder) for kind, folder in folders.items()}


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    """The settings of meshes that share one folder, which starts as that of an earlier release."""
    folder = tmp_path_factory.mktemp("storage")
    (folder / "keys.yaml").write_text("shop: shop-key\nwyoming: wyoming-key\n")
    voices_dir = shutil.copytree(VOICES_V1, folder / "voices")
    return {"voices_dir": str(voices_dir), "api_key": "main-key", "api_keys": str(folder / "keys.yaml")}


@pytest.fixture(scope="module")
def cascade(models, storage):
    with launch(voice=models["base"], dtype="float32", wyoming_port=0, allow_anonymous=True, **storage) as mesh:
        yield mesh


def api_with(mesh, key="main-key", flavour=openai.OpenAI):
    return flavour(base_url=f"{mesh.http_url}/v1", api_key=key, max_retries=0, _strict_response_validation=True)


def speak(api, voice, **fields):
    extra_body = SAMPLING | fields
    return api.audio.speech.create(
        model="", input=TEXT, voice=voice, response_format="pcm", extra_body=extra_body
    ).read()


def speak_by_grpc(mesh, **options):
    with Client(mesh.grpc_address, "main-key") as client:
        return b"".join(event.audio for event in client.speak(TEXT, seed=SEED, max_frames=MAX_FRAMES, **options))


def create(api, name, audio=RECORDING, **fields):
    return api.audio.voices.create(name=name, audio_sample=("me.wav", audio), consent="cons_1", extra_body=fields)


def get(mesh, path, key="main-key"):
    return fetch(mesh, "GET", f"/v1/audio/voices{path}", headers={"Authorization": f"Bearer {key}"})


def names(mesh, key="main-key"):
    return [voice["name"] for voice in get(mesh, "", key)[1]["data"]]


def is_same(first, second):
    first, second = (np.frombuffer(pcm, "<i2").astype(int) for pcm in (first, second))
    assert first.any() and second.any()
    return len(first) == len(second) and np.abs(first - second).max() <= 4


def assert_all_differ(*speeches):
    assert not [(i, j) for (i, first), (j, second) in combinations(enumerate(speeches), 2) if is_same(first, second)]


def test_a_stored_voice_is_its_recording_in_speech_and_grpc_until_it_is_deleted(cascade):
    api = api_with(cascade)
    voice = create(api, "Me", transcript=TRANSCRIPT)
    assert get(cascade, f"/{voice.id}") == get(cascade, "/me") == (200, voice.to_dict())
    assert (voice.consent, voice.transcript) == ("cons_1", TRANSCRIPT)
    assert names(cascade)[0] == "default" and "Me" in names(cascade)
    expected = speak(api, {"id": voice.id})
    clone = {"audio": base64.b64encode(RECORDING).decode(), "transcript": TRANSCRIPT}
    assert is_same(speak(api, "me"), expected)
    assert is_same(speak(api, "", clone=clone), expected)
    assert is_same(speak_by_grpc(cascade, voice=voice.id), expected)
    assert is_same(speak_by_grpc(cascade, clone={"audio": QUESTION, "transcript": TRANSCRIPT}), expected)
    hum = encode_audio(np.sin(np.arange(48000) / 20) / 2, 24000)
    others = [speak_by_grpc(cascade, clone=audio) for audio in (QUESTION, hum)]
    assert_all_differ(expected, speak(api, "alloy"), speak(api, "me", language="de"), *others)
    with pytest.raises(openai.ConflictError, match="already named"):
        create(api, "ME")
    assert api.audio.voices.delete(voice.id).deleted
    assert "Me" not in names(cascade) and get(cascade, f"/{voice.id}")[0] == 404
    with pytest.raises(openai.BadRequestError, match="unknown voice"):
        speak(api, {"id": voice.id})


def test_the_recogniser_supplies_a_transcript_only_when_asked(cascade):
    api = api_with(cascade)
    assert "transcript" not in create(api, "unheard").to_dict()
    assert "capital of France" in create(api, "heard", transcribe=True).transcript
    assert is_same(speak_by_grpc(cascade, clone={"audio": QUESTION, "transcribe": True}), speak(api, "heard"))
    assert_all_differ(speak(api, "heard"), speak(api, "unheard"))


def test_a_voice_belongs_to_its_key(cascade):
    voice = create(api_with(cascade), "private")
    shop = api_with(cascade, "shop-key")
    assert names(cascade, "shop-key") == ["default", "Café / guide"]
    assert get(cascade, "/Caf%C3%A9%20%2F%20guide", "shop-key")[0] == 200
    assert get(cascade, f"/{voice.id}", "shop-key")[0] == 404
    with pytest.raises(openai.BadRequestError, match="unknown voice"):
        speak(shop, voice.id)
    with pytest.raises(openai.NotFoundError):
        shop.audio.voices.delete(voice.id)
    assert_all_differ(speak(shop, "Café / guide"), speak(shop, "default"))


async def test_chat_and_realtime_speak_in_a_stored_voice(cascade):
    async with api_with(cascade, flavour=openai.AsyncOpenAI) as api:

        async def chat(voice, **audio):
            reply = await api.chat.completions.create(
                model="",
                messages=[{"role": "user", "content": "Say hello."}],
                modalities=["text", "audio"],
                audio={"voice": voice, "format": "pcm16", **audio},
                max_tokens=4,
                temperature=0,
                extra_body=SAMPLING,
            )
            return base64.b64decode(reply.choices[0].message.audio.data)

        async def converse(voice):
            async with api.realtime.connect(model="gpt-realtime") as connection:
                line = Line(connection)
                await line.update(audio={"output": {"voice": voice}}, temperature=0, max_output_tokens=4, **SAMPLING)
                await line.add("Say hello.")
                await line.respond()
                await connection.session.update(session={"type": "realtime", "audio": {"output": {"voice": "nobody"}}})
                assert "unknown voice" in (await line.until("error")).error.message
                return line.audio()

        voice = {"id": (await create(api, "caller")).id}
        expected = await chat(voice)
        assert is_same(await chat("", clone={"audio": base64.b64encode(RECORDING).decode()}), expected)
        assert is_same(await converse(voice), expected)
        assert_all_differ(expected, await chat("default"))


async def test_a_client_secret_reaches_a_stored_voice_only_by_its_id_or_as_its_session_names_it(cascade):
    api = api_with(cascade)
    voice = create(api, "another user")
    session = {"type": "realtime", "audio": {"output": {"voice": "Narrator"}}}
    secret = api.realtime.client_secrets.create(session=session, extra_body={"unlocked": ["audio.output.voice"]})
    assert get(cascade, "", secret.value)[0] == 401
    async with api_with(cascade, secret.value, openai.AsyncOpenAI) as page, page.realtime.connect(model="m") as socket:
        line = Line(socket)
        await socket.session.update(session={"type": "realtime", "audio": {"output": {"voice": voice.name}}})
        assert "give a stored voice's id" in (await line.until("error")).error.message
        for allowed in (voice.id, "Narrator"):
            assert (await line.update(audio={"output": {"voice": allowed}})).audio.output.voice == allowed


async def test_wyoming_has_the_voices_of_the_key_of_its_name(cascade):
    create(api_with(cascade, "wyoming-key"), "kitchen")
    async with WyomingClient.from_uri(f"tcp://{cascade.wyoming_address}") as client, asyncio.timeout(120):
        await client.write_event(Describe().event())
        voices = Info.from_event(await client.read_event()).tts[0].voices
        assert [voice.name for voice in voices] == ["default", "kitchen"] and "de" in voices[1].languages
        await client.write_event(Synthesize("Hi.", SynthesizeVoice("kitchen")).event())
        assert [(await client.read_event()).type for _ in range(2)] == ["audio-start", "audio-chunk"]
        while (await client.read_event()).type != "audio-stop":
            pass
        await client.write_event(Synthesize("Hi.", SynthesizeVoice("Narrator")).event())
        assert "unknown voice" in (await client.read_event()).data["text"]


async def test_requests_that_come_together_encode_their_recording_once(cascade):
    def count_talker_calls():
        return metric(cascade, "voxmesh_requests_total", "main-key", stage="talker")

    recording = encode_audio(SPEECH / 2, 24000)
    before = count_talker_calls()
    speeches = await asyncio.gather(*(asyncio.to_thread(speak_by_grpc, cascade, clone=recording) for _ in range(3)))
    assert is_same(speeches[0], speeches[2])
    assert count_talker_calls() == before + 3 + 1


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (np.zeros(48000), "is silent"),
        (SPEECH[:12000], "too short"),
        (np.resize(SPEECH, 31 * 24000), "too long"),
        (bytes(17 * 2**20), "too long"),
        (b"not audio", "cannot be used"),
    ],
    ids=["silent", "short", "long", "large", "text"],
)
def test_a_useless_recording_gets_a_400_and_is_not_stored(cascade, audio, message):
    file = audio if isinstance(audio, bytes) else encode_audio(audio, 24000)
    with pytest.raises(openai.BadRequestError, match=message):
        create(api_with(cascade), "useless", file)
    with pytest.raises(InvalidInput, match=message):
        speak_by_grpc(cascade, clone=file)
    assert "useless" not in names(cascade)


def test_other_bad_requests_say_what_is_wrong(cascade):
    api = api_with(cascade)
    for name in ("alloy", "Default", "voice_" + "0" * 48, "a\tb", " ", "a" * 65):
        with pytest.raises(openai.BadRequestError, match="name"):
            create(api, name)
    with pytest.raises(openai.BadRequestError, match="consent"):
        api.audio.voices.create(name="a", audio_sample=RECORDING, consent=" ")
    with pytest.raises(openai.BadRequestError, match="cannot design a voice"):
        api.audio.voices.create(name="a", type="prompt", prompt="A deep voice")
    with pytest.raises(openai.BadRequestError, match="does not speak 'tlh'"):
        speak(api, "default", language="tlh")


async def test_a_live_transcript_omits_what_the_talker_skips(cascade):
    code = "```python\n" + "print(1)\n" * 9 + "```"
    async with api_with(cascade, flavour=openai.AsyncOpenAI) as api, api.realtime.connect(model="m") as socket:
        line = Line(socket)
        response = await line.respond(say=f"Привет.\n\n{code}\n\nDone.")
    transcript = response.output[0].content[0].transcript
    assert transcript.startswith("Привет.") and transcript.endswith("Done.") and "print" not in transcript
    assert {skipped["reason"] for skipped in response.skipped} == {"markup"}
    assert "".join(skipped["text"] for skipped in response.skipped).count("print(1)") == 9


@pytest.mark.parametrize("stage", ["talker", "vocoder"])
async def test_a_cloned_reply_is_the_same_after_a_stage_is_killed(cascade, stage):
    """The end of the text is held back until the kill, so the reply cannot have finished."""
    pieces = ["It was a bright morning. ", "The boats were leaving the harbour, one by one. Nobody ", "saw them go."]
    is_killed = asyncio.Event()

    async def held_back():
        for piece in pieces:
            if piece == pieces[-1]:
                await is_killed.wait()
            yield piece

    before = metric(cascade, "voxmesh_resumes_total", "main-key")
    async with AsyncClient(cascade.grpc_address, "main-key") as client, asyncio.timeout(200):
        expected = audio_of([event async for event in client.speak(pieces, voice="Narrator", seed=5)])
        events = []
        async for event in client.speak(held_back(), voice="Narrator", seed=5):
            events.append(event)
            if event.audio and not is_killed.is_set():
                process_of(cascade, stage).kill()
                is_killed.set()
    assert_same_audio(audio_of(events), expected)
    assert metric(cascade, "voxmesh_resumes_total", "main-key") > before


def test_a_designed_voice_stays_the_same_and_a_mesh_of_another_model_clones_it(models, storage, cascade):
    with launch(model=models["voice_design"], **storage) as mesh:
        api = api_with(mesh)
        design = {"type": "prompt", "script_hint": "Hello there.", "extra_body": {"seed": 1}}
        voice = api.audio.voices.create(name="deep", prompt="A deep voice", **design)
        api.audio.voices.create(name="high", prompt="A high voice", **design)
        assert (voice.type, voice.prompt, voice.transcript) == ("prompt", "A deep voice", "Hello there.")
        expected = speak(api, "deep")
        assert is_same(speak(api, {"id": voice.id}), expected)
        others = [speak(api, "", instructions=voice.prompt), speak(api, "deep", instructions="Whisper.")]
        assert_all_differ(expected, speak(api, "high"), *others)
        with pytest.raises(openai.BadRequestError, match="cannot clone"):
            speak(api, "Narrator")
        assert_all_differ(*(speak(api_with(cascade), name) for name in ("deep", "high", "default")))
        api_with(cascade).audio.voices.delete(voice.id)
        with pytest.raises(openai.BadRequestError, match="unknown voice"):
            speak(api, "deep")


def test_a_model_with_named_speakers_is_served_alone_and_says_that_it_cannot_clone(models):
    with launch(model=models["custom_voice"]) as mesh:
        assert set(stage_status(mesh)) == {"talker", "vocoder"}
        api = api_with(mesh)
        first, second, *_ = names(mesh)
        assert is_same(speak(api, "alloy"), speak(api, first.upper()))
        others = [speak(api, first, instructions="Whisper."), speak(api, first, language="de-DE")]
        assert_all_differ(speak(api, first), speak(api, second), *others)
        with pytest.raises(InvalidInput, match="cannot clone"):
            speak_by_grpc(mesh, clone=QUESTION)
        with pytest.raises(openai.BadRequestError, match="--voices-dir"):
            create(api, "me")
        assert_idle(mesh)


def test_say_clones_a_recording_and_never_writes_over_it(models, tmp_path):
    def say(*arguments):
        command = [sys.executable, "-m", "voxmesh_services", "say", "Hi.", "--device=cpu", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=tmp_path)

    shutil.copy(QUESTION, tmp_path / "reply.wav")
    assert "would replace the recording" in say("--clone", "reply.wav").stderr
    result = say("--voice", models["base"], "--clone", "reply.wav", "-o", "hello.mp3")
    assert result.returncode == 0, result.stderr
    assert decode_audio((tmp_path / "hello.mp3").read_bytes(), 24000).any()
    assert (tmp_path / "reply.wav").read_bytes() == RECORDING
