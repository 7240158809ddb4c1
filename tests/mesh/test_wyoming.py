"""Wyoming, through its own package's client, in the order in which Home Assistant sends its events."""

import asyncio
import json

import numpy as np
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
async def connection(mesh):
    async with AsyncClient.from_uri(f"tcp://{mesh.wyoming_address}") as client, asyncio.timeout(120):
        yield client


async def send(connection, *messages):
    for message in messages:
        await connection.write_event(message if isinstance(message, Event) else message.event())


async def until(connection, kind):
    events = [await connection.read_event()]
    while events[-1].type != kind:
        assert events[-1].type != "error", events[-1]
        events.append(await connection.read_event())
    return events


async def transcribe(connection, pcm, request=None, **form):
    form = FORMAT | form
    chunks = [AudioChunk(audio=pcm[at : at + 2048], **form) for at in range(0, len(pcm), 2048)]
    await send(connection, request or Transcribe(), AudioStart(**form), *chunks, AudioStop())
    return Transcript.from_event((await until(connection, "transcript"))[-1]).text


async def test_it_lists_its_languages_and_voices(connection):
    await send(connection, Event("from-a-later-version"), Describe())
    info = Info.from_event(await connection.read_event())
    assert {"en", "de"} < set(info.asr[0].models[0].languages)
    assert [(voice.name, voice.languages[0][:2]) for voice in info.tts[0].voices] == [(name, "en") for name in VOICES]
    assert info.tts[0].supports_synthesize_streaming


async def test_it_transcribes_one_request_after_another(connection):
    request = Transcribe(language="en-US", transcript_names=["Kitchen light"])
    assert "capital of France" in await transcribe(connection, question(16000), request)
    assert await transcribe(connection, bytes(32_000)) == await transcribe(connection, b"") == ""


async def test_speech_starts_before_its_text_ends_and_is_said_once(connection):
    first, second = "The kitchen light is on. ", "The door is locked."
    await send(connection, SynthesizeStart(), SynthesizeChunk(first))
    events = await until(connection, "audio-chunk")
    await send(connection, SynthesizeChunk(second), Synthesize(first + second), SynthesizeStop())
    events += await until(connection, "synthesize-stopped")
    assert (events[0].type, events[-2].type) == ("audio-start", "audio-stop")
    transcript = await transcribe(
        connection, b"".join(event.payload or b"" for event in events), rate=events[0].data["rate"]
    )
    assert transcript.count("kitchen") == transcript.count("locked") == 1
    await send(connection, Synthesize("Hello.", SynthesizeVoice(language="en_GB")))
    assert len(await until(connection, "audio-stop")) > 2


def median_pitch_hz(events):
    """Each loud frame of 50 ms votes with the peak of its autocorrelation between 70 and 400 Hz."""
    rate = events[0].data["rate"]
    samples = np.frombuffer(b"".join(event.payload or b"" for event in events), "<i2").astype(float)
    frames = np.lib.stride_tricks.sliding_window_view(samples, rate // 20)[:: rate // 100]
    loud_frames = frames[frames.std(1) > samples.std()]
    correlations = np.fft.irfft(np.abs(np.fft.rfft(loud_frames, rate // 10)) ** 2)
    periods = rate // 400 + correlations[:, rate // 400 : rate // 70].argmax(1)
    return rate / np.median(periods)


@pytest.mark.parametrize("streamed", [True, False], ids=["streamed", "whole"])
async def test_speech_is_in_the_voice_that_was_asked_for(connection, streamed):
    """Wyoming has no seed, so the voices are told apart by pitch: the first is a woman's, and the second a man's."""
    text = "All the lamps in the living room are now on."
    pitches_hz = []
    for name in VOICES:
        voice = SynthesizeVoice(name=name)
        if streamed:
            await send(connection, SynthesizeStart(voice=voice), SynthesizeChunk(text), SynthesizeStop())
        else:
            await send(connection, Synthesize(text, voice))
        pitches_hz.append(median_pitch_hz(await until(connection, "synthesize-stopped" if streamed else "audio-stop")))
    assert pitches_hz[0] > 155 > pitches_hz[1]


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
async def test_bad_input_gets_an_error_event(connection, events, message):
    await send(connection, *events)
    assert message in Error.from_event(await connection.read_event()).text


async def test_an_event_past_the_limit_is_refused_before_it_is_read(mesh):
    reader, writer = await asyncio.open_connection(*mesh.wyoming_address.split(":"))
    writer.write(json.dumps({"type": "audio-chunk", "payload_length": 2**40}).encode() + b"\n")
    assert "limit" in (await async_read_event(reader)).data["text"]
    writer.close()


async def test_a_hang_up_in_mid_speech_frees_every_stage(connection):
    """The mesh's fixture checks that."""
    await send(connection, SynthesizeStart(), SynthesizeChunk("This goes on and on. " * 2000))
    assert (await until(connection, "audio-chunk"))[-1].payload
