"""Wyoming, through its own package's client, in the order in which Home Assistant sends its events."""

import asyncio
import json

import pytest
from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncClient
from wyoming.error import Error
from wyoming.event import Event, async_read_event
from wyoming.info import Describe, Info
from wyoming.tts import Synthesize, SynthesizeChunk, SynthesizeStart, SynthesizeStop, SynthesizeVoice

from helpers import VOICES
from realtime import question

FORMAT = {"rate": 16000, "width": 2, "channels": 1}


@pytest.fixture
async def line(mesh):
    async with AsyncClient.from_uri(f"tcp://{mesh.wyoming_address}") as client, asyncio.timeout(120):
        yield client


async def send(line, *messages):
    for message in messages:
        await line.write_event(message if isinstance(message, Event) else message.event())


async def until(line, kind):
    events = [await line.read_event()]
    while events[-1].type != kind:
        assert events[-1].type != "error", events[-1]
        events.append(await line.read_event())
    return events


async def hear(line, pcm, wanted=None, **form):
    form = FORMAT | form
    chunks = [AudioChunk(audio=pcm[at : at + 2048], **form) for at in range(0, len(pcm), 2048)]
    await send(line, wanted or Transcribe(), AudioStart(**form), *chunks, AudioStop())
    return Transcript.from_event((await until(line, "transcript"))[-1]).text


async def test_it_lists_its_languages_and_voices(line):
    await send(line, Event("from-a-later-version"), Describe())
    info = Info.from_event(await line.read_event())
    assert {"en", "de"} < set(info.asr[0].models[0].languages)
    assert [(voice.name, voice.languages[0][:2]) for voice in info.tts[0].voices] == [(name, "en") for name in VOICES]
    assert info.tts[0].supports_synthesize_streaming


async def test_it_hears_one_request_after_another(line):
    wanted = Transcribe(language="en-US", transcript_names=["Kitchen light"])
    assert "capital of France" in await hear(line, question(16000), wanted)
    assert await hear(line, bytes(32_000)) == await hear(line, b"") == ""


async def test_speech_starts_before_its_text_ends_and_is_said_once(line):
    first, second = "The kitchen light is on. ", "The door is locked."
    await send(line, SynthesizeStart(voice=SynthesizeVoice(name=VOICES[0])), SynthesizeChunk(first))
    events = await until(line, "audio-chunk")
    await send(line, SynthesizeChunk(second), Synthesize(first + second), SynthesizeStop())
    events += await until(line, "synthesize-stopped")
    assert (events[0].type, events[-2].type) == ("audio-start", "audio-stop")
    heard = await hear(line, b"".join(event.payload or b"" for event in events), rate=events[0].data["rate"])
    assert heard.count("kitchen") == heard.count("locked") == 1
    await send(line, Synthesize("Hello.", SynthesizeVoice(language="en_GB")))
    assert len(await until(line, "audio-stop")) > 2


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([Synthesize("Hi", SynthesizeVoice(name="nobody"))], "unknown voice"),
        ([Synthesize("Hi", SynthesizeVoice(language="fi"))], "no voice"),
        ([Synthesize(" ")], "blank"),
        ([Event("synthesize")], "malformed"),
        ([AudioChunk(rate=0, width=2, channels=1, audio=b"ab"), AudioStop()], "malformed"),
    ],
)
async def test_bad_input_gets_an_error_event(line, events, message):
    await send(line, *events)
    assert message in Error.from_event(await line.read_event()).text


async def test_an_event_past_the_limit_is_refused_before_it_is_read(mesh):
    reader, writer = await asyncio.open_connection(*mesh.wyoming_address.split(":"))
    writer.write(json.dumps({"type": "audio-chunk", "payload_length": 2**40}).encode() + b"\n")
    assert "limit" in (await async_read_event(reader)).data["text"]
    writer.close()


async def test_a_hang_up_in_mid_speech_frees_every_stage(line):
    """The mesh's fixture checks that."""
    await send(line, SynthesizeStart(), SynthesizeChunk("This goes on and on. " * 2000))
    assert (await until(line, "audio-chunk"))[-1].payload
