"""Live conversation on the cascade's real weights, through the openai package and through gRPC."""

import asyncio
import base64
import json

import numpy as np
import openai
import pytest

from helpers import api_of, assert_idle, audio_of, metric, stage_status
from realtime import call, question
from voxmesh import Client
from voxmesh.errors import InvalidInput
from voxmesh.media.audio import PcmStream
from voxmesh.media.formats import decode_g711, make_encoder
from voxmesh.v1.live_pb2 import LiveRequest
from voxmesh.v1.types_pb2 import Options
from voxmesh_services.gateway.live.playback import ReplySpeech
from voxmesh_services.gateway.routing.progress import CallProgress

HEARD = "What is the capital of France?"
TRANSCRIBED = "conversation.item.input_audio_transcription.completed"
HEARING = {"input": {"transcription": {"model": "whisper-1", "language": "en"}}}
ENDLESS = {"ignore_eos": True, "max_output_tokens": 4000}


async def test_a_spoken_turn_is_found_answered_and_remembered(mesh):
    async with call(mesh, audio=HEARING, max_output_tokens=16) as line:
        await line.speak(question(before=2))
        first = (await line.until("response.done")).response
        [started], [stopped] = (line.all(f"input_audio_buffer.speech_{edge}") for edge in ("started", "stopped"))
        assert 1600 < started.audio_start_ms < 2100 and 3900 < stopped.audio_end_ms < 4600
        assert [(event.item_id, event.transcript) for event in line.all(TRANSCRIBED)] == [(started.item_id, HEARD)]
        text = "".join(event.delta for event in line.all("response.output_audio_transcript.delta"))
        assert "Paris" in text and first.output[0].content[0].transcript == text and len(line.audio()) > 48000
        assert line.all("conversation.item.added")[-1].previous_item_id == started.item_id
        await line.add("And of Italy?")
        second = await line.respond(output_modalities=["text"], metadata={"a": "b"})
        assert "Rome" in second.output[0].content[0].text and second.metadata == {"a": "b"}
        assert second.usage.input_token_details.cached_tokens >= first.usage.input_tokens // 16 * 16


async def test_a_pause_ends_no_turn_and_noise_starts_none(mesh):
    hiss = (np.random.default_rng(0).standard_normal(48000) * 600).astype("<i2").tobytes()
    rules = {"type": "server_vad", "silence_duration_ms": 1500, "create_response": False}
    async with call(mesh, audio={"input": HEARING["input"] | {"turn_detection": rules}}) as line:
        await line.speak(hiss + question(after=0.5) + question(after=2))
        assert (await line.until(TRANSCRIBED)).transcript.count("France") == 2
        assert len(line.all("input_audio_buffer.speech_started")) == 1 and not line.all("response.created")


async def test_speaking_over_a_reply_cancels_it_everywhere_and_the_history_keeps_what_was_heard(mesh):
    quiet = {"input": {"turn_detection": {"type": "semantic_vad", "create_response": False}}}
    async with call(mesh, audio=quiet, **ENDLESS) as line:
        await line.add("Tell me a long story.")
        await line.connection.response.create()
        while len(line.audio()) < 8 * 48000:
            item_id = (await line.until("response.output_audio.delta")).item_id
        await line.speak(question())
        details = (await line.until("response.done")).response.status_details
        assert (details.type, details.reason) == ("cancelled", "turn_detected")
        await asyncio.to_thread(assert_idle, mesh)
        written, played = line.all("response.output_audio_transcript.done")[0].transcript, line.audio()
        assert written.startswith(kept := await line.remembered(item_id)) and len(kept) < len(written)

        await line.connection.conversation.item.truncate(item_id=item_id, content_index=0, audio_end_ms=5000)
        kept = await line.remembered(item_id)
        assert line.audio() == played and written.startswith(kept)
        clip = {"type": "input_audio", "audio": base64.b64encode(played[: 5 * 48000]).decode()}
        await line.update(audio=HEARING)
        await line.connection.conversation.item.create(
            item={"id": "echo", "type": "message", "role": "user", "content": [clip]}
        )
        while (heard := await line.until(TRANSCRIBED)).item_id != "echo":
            pass
        assert abs(len(heard.transcript.split()) - len(kept.split())) <= 2, "the cut is where the audio was"


@pytest.mark.parametrize("law", ["pcmu", "pcma"])
async def test_manual_turns_in_g711(mesh, law):
    telephone = {"format": {"type": f"audio/{law}"}}
    audio = {"input": telephone | HEARING["input"] | {"turn_detection": None}, "output": telephone}
    async with call(mesh, audio=audio, max_output_tokens=8) as line:

        async def hear(sound):
            await line.speak(sound)
            await line.connection.input_audio_buffer.commit()
            return (await line.until(TRANSCRIBED)).transcript

        await line.speak(sound := make_encoder(law).encode(question(8000), last=True))
        await line.connection.input_audio_buffer.clear()
        assert await hear(sound) == HEARD and not line.all("input_audio_buffer.speech_started")
        text = (await line.respond(seed=1)).output[0].content[0].transcript
        with Client(mesh.grpc_address) as client:
            expected = audio_of(client.speak(text, seed=1, sample_rate=8000))
        decoded = np.frombuffer(decode_g711(law, line.audio()), "<i2") / 32767
        assert len(decoded) == len(expected) and np.corrcoef(decoded, expected)[0, 1] > 0.99
        assert "Paris" in await hear(line.audio())


async def test_malformed_events_get_errors_and_the_conversation_goes_on(mesh):
    def session(**fields):
        return {"type": "session.update", "session": fields}

    def item(*content, **fields):
        return {"type": "conversation.item.create", "item": {"role": "user", "content": content, **fields}}

    junk = {"type": "input_file", "file_url": "data:audio/wav;base64,AAAA"}
    async with call(mesh, max_output_tokens=8) as line:
        for event, message in [
            ({"type": "dance"}, "'dance' are not supported"),
            ({"type": "input_audio_buffer.append"}, "needs audio"),
            ({"type": "input_audio_buffer.append", "audio": "!"}, "base64"),
            ({"type": "input_audio_buffer.append", "audio": "A" * 20_000_000}, "300 seconds"),
            ({"type": "input_audio_buffer.commit"}, "no audio"),
            ({"type": "response.create"}, "nothing to answer"),
            ({"type": "response.create", "response": {"prompt": {"id": "x"}}}, "prompt: this option"),
            ({"type": "response.cancel"}, "no reply"),
            ({"type": "conversation.item.delete", "item_id": "x"}, "no item 'x'"),
            ({"type": "conversation.item.truncate", "item_id": "x", "audio_end_ms": 2**40}, "audio_end_ms"),
            (session(audio={"output": {"voice": "nobody"}}), "unknown voice"),
            (session(audio={"input": {"format": {"rate": 5}}}), "rate must be"),
            (session(audio={"input": {"turn_detection": {"threshold": 2}}}), "threshold"),
            (session(audio=[]), "audio"),
            (session(tool_choice="required"), "not among the tools"),
            (item({"type": "input_text", "text": " "}), "blank"),
            (item({"type": "input_image", "image_url": "data:image/png;base64,AAAA"}), "does not take 'image'"),
            (item(type="function_call", name="f", arguments="{"), "not valid JSON"),
        ]:
            await line.connection.send_raw(json.dumps(event | {"event_id": "mine"}))
            error = (await line.until("error")).error
            assert message in error.message and error.event_id == "mine"
        for text in ("{", "[]", "[" * 9999, json.dumps(item(junk))):
            await line.connection.send_raw(text)
            await line.until("error")
        await line.until("conversation.item.deleted")
        await line.add(HEARD)
        assert "Paris" in (await line.respond()).output[0].content[0].transcript


async def test_items_can_be_placed_deleted_and_answered_aside(mesh):
    async with call(mesh, output_modalities=["text"], max_output_tokens=12) as line:
        assert (await line.respond(instructions="Greet the caller.", conversation="none")).output[0].content[0].text
        assert not line.all("conversation.item.added")
        italy = await line.add("What is the capital of Italy?")
        france = await line.add(HEARD, previous_item_id="root")
        assert line.seen[-1].previous_item_id is None
        aside = await line.respond(conversation="none", input=[{"type": "item_reference", "id": italy}])
        assert "Rome" in aside.output[0].content[0].text
        await line.connection.conversation.item.delete(item_id=italy)
        assert "Paris" in (await line.respond()).output[0].content[0].text
        assert line.all("conversation.item.added")[-1].previous_item_id == france


async def test_silence_after_a_reply_starts_another_and_a_hang_up_ends_it(mesh):
    rules = {"type": "server_vad", "idle_timeout_ms": 100}
    async with call(mesh, output_modalities=["text"], audio={"input": {"turn_detection": rules}}, **ENDLESS) as line:
        await line.add("Hello.")
        await line.respond(max_output_tokens=2)
        await asyncio.sleep(0.2)
        await line.speak(bytes(4800))
        await line.until("input_audio_buffer.timeout_triggered")
        await line.until("response.output_text.delta")
        await line.connection.response.create()
        assert (await line.until("error")).error.code == "conversation_already_has_active_response"
        assert stage_status(mesh)["thinker"].active == metric(mesh, "voxmesh_conversations") == 1


def test_grpc_answers_a_turn_that_the_input_ends_and_goes_on_after_an_error(client):
    sound = question(16000, after=0)
    inputs = [LiveRequest(cancel={}), *(sound[at : at + 641] for at in range(0, len(sound), 641))]
    events = list(client.converse(inputs, input_rate=16000, max_tokens=8, timeline=True))
    kinds = [event.WhichOneof("event") for event in events if not event.HasField("reply")]
    assert kinds[:4] == ["error", "speech_started", "speech_stopped", "committed"]
    assert [event.heard.message.parts[0].text for event in events if event.HasField("heard")] == [HEARD]
    assert "Paris" in "".join(event.reply.text for event in events) and events[-1].reply.finish.reason
    assert {event.reply.work.stage for event in events} >= {"thinker", "talker", "vocoder"}
    [refusal] = client.converse([], voice="nobody")
    assert refusal.error.code == InvalidInput.code


@pytest.mark.parametrize(
    ("text", "seconds", "heard"),
    [
        ("one two six ten", 0, ""),
        ("one two six ten", 2.1, "one two"),
        ("one two six ten", 9, "one two six ten"),
        ("你好世界", 2, "你好"),
    ],
)
def test_without_utterances_text_is_spread_evenly_over_its_audio(text, seconds, heard):
    assert ReplySpeech(text=text, seconds=4, is_complete=True).played_text(seconds) == heard


@pytest.mark.parametrize(("seconds", "heard"), [(1, "One"), (2, "One two."), (2.5, "One two. Six ten")])
def test_audio_past_the_last_reported_utterance_counts_at_the_pace_of_speech(seconds, heard):
    progress = CallProgress(Options(), PcmStream(24000))
    progress.vocoder_rate = 24000
    progress.trail.utterances.add(characters=7, samples=48000)
    assert ReplySpeech(progress, "One two. Six ten red.", seconds=3).played_text(seconds) == heard


async def test_a_session_takes_what_stock_clients_send_and_gives_a_transcripts_logprobs(mesh):
    heard = {"transcription": {"model": "gpt-4o-transcribe", "prompt": "Geography.", "delay": "low"}}
    hints = {"tracing": "auto", "reasoning": {"effort": "low"}}
    hints["truncation"] = {"type": "retention_ratio", "retention_ratio": 0.8}
    async with call(mesh, **hints, audio={"input": heard}, max_output_tokens=2) as line:
        session = await line.update(include=["item.input_audio_transcription.logprobs"], tracing={"group_id": "g"})
        assert (session.tracing.group_id, session.reasoning.effort) == ("g", "low")
        assert session.audio.input.transcription.to_dict() == heard["transcription"]
        await line.speak(question())
        done = await line.until("conversation.item.input_audio_transcription.completed")
        assert "".join(entry.token for entry in done.logprobs).strip() == done.transcript == HEARD
        assert all(-5 < entry.logprob <= 0 for entry in done.logprobs)


async def test_without_truncation_a_full_context_fails_the_reply_and_forgets_nothing(mesh):
    async with call(mesh, truncation="disabled", output_modalities=["text"], max_output_tokens=1) as line:
        await line.add("word " * 9000)
        await line.add("Hello.")
        await line.connection.response.create()
        assert "truncation is disabled" in (await line.until("error")).error.message
        assert (await line.until("response.done")).response.status == "failed"
        await line.update(truncation="auto")
        assert not line.all("conversation.item.deleted")
        assert (await line.respond()).output


async def test_a_conversation_full_of_clips_fails_no_other_and_deleting_them_ends_the_work(mesh):
    clip = {"type": "input_audio", "audio": base64.b64encode(question(before=0, after=0)).decode()}
    async with call(mesh) as line, call(mesh, max_output_tokens=8) as neighbour:
        for index in range(200):
            await line.connection.conversation.item.create(item={"id": str(index), "role": "user", "content": [clip]})
            await line.until("conversation.item.done")
        await neighbour.speak(question())
        assert "Paris" in (await neighbour.until("response.done")).response.output[0].content[0].transcript
        assert stage_status(mesh)["encoder"].active <= 2  # one may be just ending
        for index in range(200):
            await line.connection.conversation.item.delete(item_id=str(index))
            await line.until("conversation.item.deleted")
        await asyncio.to_thread(assert_idle, mesh)


async def test_a_client_secret_carries_a_long_session(mesh):
    instructions = np.random.default_rng(0).bytes(12_000).hex()
    async with api_of(mesh, openai.AsyncOpenAI) as api:
        session = {"type": "realtime", "instructions": instructions}
        made = await api.realtime.client_secrets.create(session=session, extra_body={"unlocked": ["instructions"]})
        async with api.with_options(api_key=made.value).realtime.connect(model="gpt-realtime") as connection:
            assert (await connection.recv()).session.instructions == made.session.instructions == instructions
        with pytest.raises(openai.BadRequestError, match="unknown voice"):
            await api.realtime.client_secrets.create(session={"audio": {"output": {"voice": "nobody"}}})
