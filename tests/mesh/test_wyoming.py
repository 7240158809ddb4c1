"""Wyoming, through its own package's client, in the order in which Home Assistant sends its events."""

import asyncio
import json
import random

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


async def replies_to(mesh, data):
    """Send the bytes and a `describe`. Return the events up to its answer, or up to an error."""
    reader, writer = await asyncio.open_connection(*mesh.wyoming_address.split(":"))
    writer.write(data + b'{"type": "describe"}\n')
    await writer.drain()
    events = [await async_read_event(reader)]
    while events[-1].type not in ("info", "error"):
        events.append(await async_read_event(reader))
    writer.close()
    return events


@pytest.mark.parametrize(("num_values", "limit"), [(10**7, "2,097,152 bytes"), (500_000, "100,000 JSON values")])
async def test_a_huge_ping_is_refused_unparsed(mesh, num_values, limit):
    data = b'{"text": [' + b"{}," * num_values + b"{}]}"
    [error] = await replies_to(mesh, b'{"type": "ping", "data_length": %d}\n' % len(data) + data)
    assert limit in error.data["text"]


@pytest.mark.parametrize("line", [b"hello", b"[]", b"{}", b"\xff", b"[" * 9999, b" " * 99_999], ids=range(6))
async def test_a_line_that_is_no_header_gets_an_error_event(mesh, line):
    [error] = await replies_to(mesh, line + b"\n")
    assert error.data["code"] in ("invalid_argument", "out_of_range")


async def test_a_field_of_any_type_or_range_gets_an_answer_or_the_clients_error(mesh):
    draws = random.Random(0)
    values = [None, True, -1, 0, 1, 3, 2**31, 10**30, 1.5, float("nan"), "", "\0", "\ud800", [], [1], {}, {"name": 1}]
    voice = {"name": VOICES[0], "speaker": "", "language": "en"}
    requests = [
        [("ping", {"text": "a"})],
        [
            ("transcribe", {"language": "en", "transcript_names": ["a"], "transcript_terms": ["b"]}),
            ("audio-chunk", FORMAT),
            ("audio-chunk", FORMAT),
            ("audio-stop", {}),
        ],
        [("synthesize", {"text": " ", "voice": voice})],
        [("synthesize-start", {"voice": voice}), ("synthesize-chunk", {"text": " "}), ("synthesize-stop", {})],
    ]
    for _ in range(300):
        request = draws.choice(requests)
        headers = json.loads(json.dumps([{"type": kind, "data": data, "data_length": 0} for kind, data in request]))
        header = draws.choice(headers[:-1] or headers)
        target = draws.choice([header, header["data"], header["data"], header["data"].get("voice", header["data"])])
        key = draws.choice(list(target))
        target[key] = draws.choice(values)
        if key == "type" and isinstance(target[key], str):
            continue  # an unknown event is skipped
        data = b"".join(json.dumps(header | {"payload_length": 6}).encode() + b"\n" + b"\1" * 6 for header in headers)
        last = (await replies_to(mesh, data))[-1]
        assert last.type == "info" or last.data["code"] in ("invalid_argument", "out_of_range"), (headers, last)


async def test_audio_whose_format_changes_is_refused(connection):
    await send(connection, AudioChunk(audio=b"ab", **FORMAT), AudioChunk(audio=b"ab", **FORMAT | {"rate": 8000}))
    assert "must not change" in Error.from_event(await connection.read_event()).text
