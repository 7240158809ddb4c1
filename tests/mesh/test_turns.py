"""Taking turns by meaning, on the cascade's real weights. The caller's speech is synthetic and seeded."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import jiwer
import numpy as np
import pytest

import sounds
from helpers import ROOT, VOICES, audio_of, encode_audio, fetch, launch, metric, process_of, wait_until_ready
from realtime import call, question
from voxmesh import AsyncClient
from voxmesh.media.formats import make_encoder
from voxmesh.v1.live_pb2 import LiveRequest, Respond

STARTED = "input_audio_buffer.speech_started"
DELTA = "conversation.item.input_audio_transcription.delta"
TRANSCRIBED = "conversation.item.input_audio_transcription.completed"
AUDIO = "response.output_audio.delta"
STORY = "The old man walked slowly along the river, and he thought about the years that had passed. " * 8
LONG_TURN = (
    "Yesterday morning I went to the market with my brother and we bought some apples and a large bottle of milk "
    "before we walked home through the park and made breakfast for the whole family in the garden behind the house."
)


def semantic(**rules):
    return {"input": {"transcription": {"language": "en"}, "turn_detection": {"type": "semantic_vad", **rules}}}


def silence(seconds):
    return bytes(int(seconds * 24000) * 2)


@pytest.fixture
def spoken(client):
    def speak(text, after=1.0):
        samples = audio_of(client.speak(text, seed=1, voice=VOICES[0]))
        end = np.flatnonzero(np.abs(samples) > 0.02)[-1]
        return silence(0.3) + (samples[:end] * 32767).astype("<i2").tobytes() + silence(after)

    return speak


async def say(line, text, **fields):
    return (await line.respond(say=text, **fields)).output[0]


async def speak_at_once(line, audio):
    """The gateway counts a delay between two messages as silence. Within one message only the audio's time counts."""
    await line.speak(audio, len(audio))


@contextmanager
def stopped(mesh, stage):
    process = process_of(mesh, stage)
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)
    wait_until_ready(mesh)


async def test_a_pause_inside_a_sentence_is_waited_for_and_a_finished_one_is_not(mesh, spoken):
    async with call(mesh, audio=semantic(), max_output_tokens=4, timeline=True) as line:
        await speak_at_once(line, spoken("Book a table for", after=0.6) + spoken("four people, please."))
        await line.until("response.done")
        [turn] = line.all(TRANSCRIBED) or [await line.until(TRANSCRIBED)]  # A short reply may finish first.
        assert "table for" in turn.transcript and "people" in turn.transcript
        assert len(line.all("voxmesh.turn_ended")) == 1
    async with call(mesh, audio=semantic(), max_output_tokens=4, timeline=True) as line:
        await speak_at_once(line, question())
        end = await line.until("voxmesh.turn_ended")
        assert end.reason == "finished" and end.silence_ms <= 512


async def test_an_unfinished_turn_ends_at_its_limit_though_no_more_audio_comes(mesh, spoken):
    async with call(mesh, audio=semantic(eagerness="high"), max_output_tokens=2, timeline=True) as line:
        await line.speak(spoken("I would like to book a table for", after=0.3))
        end = await line.until("voxmesh.turn_ended")
        assert end.reason == "waited" and end.silence_ms >= 675


async def test_going_on_before_the_reply_is_heard_makes_one_turn(mesh, spoken):
    second = spoken("And what is the capital of Italy?")
    async with call(mesh, audio=semantic(), max_output_tokens=4) as line:
        with stopped(mesh, "vocoder"):  # The first reply then has no audio, however fast the machine is.
            await speak_at_once(line, question() + second)
            assert (await line.until("response.done")).response.status == "cancelled" and not line.audio()
        assert (await line.until("response.done")).response.output
        first, whole = line.all(STARTED)
        assert whole.audio_start_ms == first.audio_start_ms
        assert [event.item_id for event in line.all("conversation.item.deleted")] == [first.item_id]
        transcript = await line.remembered(whole.item_id)
        assert "France" in transcript and "Italy" in transcript
        assert "".join(event.delta for event in line.all(DELTA) if event.item_id == whole.item_id) == transcript


async def test_an_acknowledgement_lets_the_reply_go_on_and_stop_ends_it(mesh, spoken):
    okay, stop = spoken("Okay."), spoken("Stop.")
    async with call(mesh, audio=semantic(create_response=False), timeline=True) as line:
        await line.connection.response.create(response={"say": STORY * 40})
        await line.until(AUDIO)
        await line.speak(okay)
        ignored = await line.until("voxmesh.sound_ignored")
        assert (ignored.reason, ignored.transcript) == ("acknowledgement", "Okay.")
        assert not line.all(STARTED) and not line.all("response.done")
        await line.speak(stop)
        assert (await line.until("response.done")).response.status_details.reason == "turn_detected"
        assert "stop" in (await line.until(TRANSCRIBED)).transcript.lower() and len(line.all(STARTED)) == 1


@pytest.mark.parametrize("detection", ["semantic_vad", "server_vad"])
async def test_our_own_echo_is_no_turn_and_a_caller_over_it_is(mesh, detection):
    audio = semantic(type=detection, create_response=False, interrupt_response=False)  # The echo plays on.
    async with call(mesh, audio=audio, seed=1) as line:
        await say(line, STORY)
        heard = np.frombuffer(silence(0.2) + line.audio(), "<i2")[: 8 * 24000] * 0.03
        caller = np.frombuffer(question(before=4), "<i2")
        heard[: len(caller)] += caller
        await speak_at_once(line, heard[: len(caller)].astype("<i2").tobytes())
        assert (await line.until(STARTED)).audio_start_ms > 3500
        transcript = (await line.until(TRANSCRIBED)).transcript
        assert "capital" in transcript and not {"man", "walked", "slowly", "river", "years"} & set(transcript.split())


async def test_keypad_tones_are_events_and_noise_reduction_keeps_the_words(mesh):
    audio = {"input": {"format": {"type": "audio/pcmu"}, "noise_reduction": {"type": "far_field"}}}
    samples = np.concatenate([sounds.keypad("911#"), sounds.silence(1), sounds.question(), sounds.silence(1)])
    noisy = (samples + sounds.hiss(20, 0.005)[: len(samples)])[::2]
    async with call(mesh, type="transcription", audio=audio) as line:
        await line.speak(make_encoder("pcmu").encode((noisy * 32767).astype("<i2").tobytes(), last=True), 160)
        assert "France" in (await line.until(TRANSCRIBED)).transcript
        assert [event.event for event in line.all("input_audio_buffer.dtmf_event_received")] == list("911#")
        await line.send({"type": "session.update", "session": {"audio": {"input": {"noise_reduction": {"type": "x"}}}}})
        assert "noise_reduction" in (await line.until("error")).error.message


async def test_the_meaning_of_okay_depends_on_what_is_playing(mesh, spoken):
    okay = spoken("Okay.")
    async with call(mesh, audio=semantic(create_response=False), timeline=True) as line:
        story = await say(line, STORY)  # The reply is complete long before it has played.
        await line.speak(okay)
        await line.until("voxmesh.sound_ignored")
        await line.connection.conversation.item.truncate(item_id=story.id, content_index=0, audio_end_ms=1000)
        await line.speak(okay)
        await line.until("input_audio_buffer.committed")
        await line.connection.response.create(response={"say": "Shall I go on? " * 60})
        await line.until(AUDIO)
        await line.speak(okay)
        await line.until("input_audio_buffer.committed")
        assert len(line.all("voxmesh.sound_ignored")) == 1


@pytest.mark.parametrize("detection", ["semantic_vad", "server_vad"])
async def test_speech_over_an_uninterruptible_reply_waits_until_that_has_played(mesh, detection):
    async with call(mesh, audio=semantic(type=detection), max_output_tokens=8) as line:
        asked_at = asyncio.get_running_loop().time()
        await line.connection.response.create(response={"say": "This call is being recorded.", "interruptible": False})
        await line.speak(question())
        await line.until(STARTED)
        assert asyncio.get_running_loop().time() - asked_at > len(line.audio()) / 48000 > 1
        assert line.all("response.done")[0].response.status == "completed"
        assert "Paris" in (await line.until("response.output_audio_transcript.done")).transcript


async def test_exact_words_are_spoken_remembered_and_cut_where_the_talker_put_them(mesh, client):
    text = "Your code is 482913, and Dr. Smith will see you at 9:45 on Monday."
    async with call(mesh, seed=3, max_output_tokens=24, temperature=0) as line:
        item = await say(line, text)
        assert item.content[0].transcript == text
        samples = np.frombuffer(line.audio(), "<i2") / 32767
        np.testing.assert_allclose(samples, audio_of(client.speak(text, seed=3)), atol=1e-3)
        await line.add("Which day did you say?")
        assert "Monday" in (await line.respond(output_modalities=["text"])).output[0].content[0].text
        transcription = client.transcribe(encode_audio(samples, 24000), timestamps="word")
        ends = {word.text.strip(): word.end_seconds for segment in transcription.segments for word in segment.words}
        for word in ("see", "Smith", "is"):
            ms = int(1000 * ends[word])
            await line.connection.conversation.item.truncate(item_id=item.id, content_index=0, audio_end_ms=ms)
            assert (await line.remembered(item.id)).endswith(f" {word}")
        for blank in ("", " "):
            await line.connection.response.create(response={"say": blank})
            assert "blank" in (await line.until("error")).error.message
        assert (await say(line, text, output_modalities=["text"])).content[0].text == text


@pytest.mark.parametrize("manual", [False, True])
async def test_words_come_while_they_are_spoken_and_none_is_taken_back(mesh, spoken, manual):
    rules = None if manual else {"type": "server_vad", "silence_duration_ms": 1000}
    sound = spoken(LONG_TURN, after=1.5)
    async with call(mesh, type="transcription", audio={"input": {"turn_detection": rules}}) as line:
        for start in range(0, len(sound) - 96_000, 32_000):
            await line.speak(sound[start : start + 32_000])
            await asyncio.sleep(0.5)
        await line.until(DELTA)
        await line.speak(sound[start + 32_000 :])
        if manual:
            await line.connection.input_audio_buffer.commit()
        done = await line.until(TRANSCRIBED)
        assert {event.item_id for event in line.all(DELTA)} == {done.item_id}
        assert "".join(event.delta for event in line.all(DELTA)) == done.transcript
        assert jiwer.wer(LONG_TURN.lower(), done.transcript.lower().replace(",", "")) < 0.12


async def test_grpc_goes_by_meaning_unless_it_names_a_silence(mesh, spoken):
    sound = spoken("Book a table for", after=0.6) + spoken("four people, please.", after=0.7)
    async with AsyncClient(mesh.grpc_address) as client:

        async def events(*inputs, **settings):
            return [event async for event in client.converse(inputs, max_tokens=2, **settings)]

        for rules, turns in (({}, 1), ({"silence_duration_ms": 500}, 2)):
            assert sum(event.HasField("committed") for event in await events(sound, turn_detection=rules)) == turns
        said = await events(LiveRequest(respond=Respond(say=STORY)), spoken("Okay."))
        assert "".join(event.reply.text for event in said) == STORY and said[-1].reply.finish.reason != "interrupted"
        assert [event.ignored.reason for event in said if event.HasField("ignored")] == ["acknowledgement"]
        assert "eagerness" in (await events(turn_detection={"eagerness": "very"}))[0].error.message


async def test_without_the_turn_model_silence_ends_a_turn(tmp_path):
    with launch("encoder", turn_model=str(tmp_path / "missing.onnx")) as mesh:
        async with call(mesh, type="transcription", audio=semantic(), timeline=True) as line:
            await line.speak(question())
            assert (await line.until("voxmesh.turn_ended")).reason == "silence"
        turn_model = fetch(mesh, "GET", "/v1/status")[1]["turn_model"]
        assert turn_model["state"] == "failed" and "missing.onnx" in turn_model["error"]
        assert metric(mesh, "voxmesh_turn_model_failed") == 1


async def test_a_refused_file_gets_no_answer_to_the_question_before_it(mesh):
    junk = {"type": "input_file", "file_url": "data:audio/wav;base64,AAAA"}
    async with call(mesh) as line:
        await line.add("What is the capital of France?")
        with stopped(mesh, "encoder"):  # The response then begins before the file is refused.
            await line.send({"type": "conversation.item.create", "item": {"role": "user", "content": [junk]}})
            await line.connection.response.create()
            await line.until("response.created")
        await line.until("error")
        response = (await line.until("response.done")).response
        assert response.status == "failed" and not response.output


def test_the_phone_agent_example(mesh, tmp_path):
    command = [sys.executable, ROOT / "examples/phone_agent.py"]
    printed = subprocess.check_output(
        command, env=os.environ | {"OPENAI_BASE_URL": f"{mesh.http_url}/v1"}, cwd=tmp_path
    )
    assert printed.startswith(b"agent: This call is recorded.") and b"Your code is 482913." in printed
    assert (tmp_path / "call.ulaw").stat().st_size > 5 * 8000
