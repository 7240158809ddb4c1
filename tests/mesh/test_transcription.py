"""Transcripts from the default mesh, through the openai package, the Python client and the command."""

import asyncio
import base64
import http.client
import json
import os
import subprocess
import sys

import numpy as np
import openai
import pytest
import soxr

from helpers import QUESTION, api_of, audio_of, encode_audio, launch, process_of, stage_status
from media_files import damaged, media_file
from sounds import QUESTION_TEXT, RATE, hiss, music, question, silence, tone
from voxmesh import AsyncClient, Client
from voxmesh.errors import InvalidInput, TooLarge

SENTENCES = ["Please open the kitchen window.", "Tomorrow will be sunny.", "Thank you for calling."]
DIALOGUE = [f"{label}: {text.lower()}" for label, text in zip("ABA", SENTENCES, strict=True)]
STARTS = [2.0, 9.5, 70.0]


@pytest.fixture
def api(mesh):
    return api_of(mesh).audio


def spoken(client, text):
    """Without the silence around it."""
    samples = soxr.resample(audio_of(client.speak(text, seed=0)), 24000, RATE)
    loud = np.flatnonzero(np.abs(samples) > 0.02)
    return samples[loud[0] : loud[-1]]


def wav(*sounds):
    return encode_audio(np.concatenate(sounds), RATE)


@pytest.fixture(scope="module")
def sparse(default_mesh):
    """The sentences at STARTS over a faint hiss, and when each ends."""
    samples, ends = hiss(80, 0.001), []
    with Client(default_mesh.grpc_address) as client:
        for start, text in zip(STARTS, SENTENCES, strict=True):
            speech = spoken(client, text)
            samples[int(start * RATE) :][: len(speech)] += speech
            ends.append(start + len(speech) / RATE)
    return wav(samples), ends


@pytest.fixture(scope="module")
def long(default_mesh):
    """Over three minutes of speech, and its number of questions."""
    with Client(default_mesh.grpc_address) as client:
        passage = [clip for text in SENTENCES for clip in (spoken(client, text), silence(0.5))]
    return np.concatenate([*passage, question(), silence(0.5)] * 24), 24


@pytest.mark.parametrize("sound", [silence, hiss, tone, music])
def test_no_words_where_nobody_speaks(api, client, sound):
    file = wav(sound(6))
    assert api.transcriptions.create(model="", file=("a.wav", file)).text == ""
    assert list(client.upload([file], text_only=True, max_tokens=1).heard) == [""]


def test_quiet_speech_one_word_and_speech_under_music_are_heard(client):
    quiet = question() * 10 ** (-47 / 20) / np.abs(question()).max()
    assert client.transcribe(wav(quiet)).text == QUESTION_TEXT
    assert client.transcribe(wav(silence(5), spoken(client, "Yes."), silence(5))).text.rstrip(".!") == "Yes"
    under_music = music(12)
    under_music *= question().std() / under_music.std() / 2
    under_music[5 * RATE :][: len(question())] += question()
    assert client.transcribe(wav(under_music)).text == QUESTION_TEXT


def test_segments_and_words_lie_where_they_are_spoken(api, sparse):
    file, ends = sparse
    verbose = api.transcriptions.create(
        model="", file=("a.wav", file), response_format="verbose_json", timestamp_granularities=["word", "segment"]
    )
    assert (verbose.language, verbose.duration, verbose.text) == ("english", 80, " ".join(SENTENCES))
    assert [segment.text.strip() for segment in verbose.segments] == SENTENCES
    assert [segment.start for segment in verbose.segments] == pytest.approx(STARTS, abs=0.3)
    assert [segment.end for segment in verbose.segments] == pytest.approx(ends, abs=0.3)
    assert [word.word for word in verbose.words] == verbose.text.split()
    times = [time for word in verbose.words for time in (word.start, word.end)]
    assert times == sorted(times)
    assert all(
        -1 < segment.avg_logprob < 0 and segment.tokens and segment.no_speech_prob < 0.6 for segment in verbose.segments
    )


@pytest.mark.filterwarnings("ignore:deprecated")
def test_subtitles_logprobs_and_translations(api, sparse):
    file = ("a.wav", sparse[0])
    srt = api.transcriptions.create(model="", file=file, response_format="srt")
    assert srt.startswith("1\n00:00:0") and srt.splitlines()[2::4] == SENTENCES
    assert api.translations.create(model="", file=file, response_format="vtt").startswith("WEBVTT\n\n00:00:0")
    reply = api.transcriptions.create(model="", file=QUESTION, include=["logprobs"])
    assert "".join(entry.token for entry in reply.logprobs).strip() == QUESTION_TEXT
    assert all(-2 < entry.logprob <= 0 for entry in reply.logprobs)
    as_french = {"model": "", "file": QUESTION, "extra_body": {"language": "fr"}}
    assert "capital of France" in api.translations.create(**as_french).text
    assert api.translations.create(**as_french, response_format="verbose_json").language == "english"


def test_a_prompt_and_keywords_guide_the_spelling_and_a_seed_repeats_a_draw(api, client):
    file = ("a.wav", wav(spoken(client, "My name is Katherine.")))
    assert "Kathryn" not in api.transcriptions.create(model="", file=file).text
    assert "Kathryn" in api.transcriptions.create(model="", file=file, prompt="Kathryn called Kathryn.").text
    assert "Kathryn" in api.transcriptions.create(model="", file=file, keywords=["Kathryn"]).text
    draws = [client.transcribe(file[1], temperature=1, seed=seed).segments for seed in (0, 0, 1, 2, 3)]
    assert draws[0] == draws[1] and any(draw != draws[0] for draw in draws) and draws[0][0].temperature == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "english"}, "ISO 639-1"),
        ({"temperature": 2}, "from 0 to 1"),
        ({"timestamp_granularities": ["word"]}, "verbose_json"),
        ({"response_format": "srt", "include": ["logprobs"]}, "include"),
        ({"response_format": "diarized_json", "include": ["logprobs"]}, "include"),
        ({"languages": ["en", "french"]}, "ISO 639-1"),
        ({"chunking_strategy": {"type": "by_size"}}, "chunking_strategy"),
    ],
    ids=str,
)
def test_options_are_checked_before_the_audio(api, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        api.transcriptions.create(model="", file=("a.wav", b"not audio"), **options)


def test_bad_recordings_are_refused(mesh, client):
    with pytest.raises(InvalidInput, match="does not know 'xx'"):
        client.transcribe(QUESTION, language="xx")
    with pytest.raises(InvalidInput, match="empty"):
        client.transcribe(b"")
    with pytest.raises(TooLarge, match="14,400 seconds"):
        client.transcribe(encode_audio(np.zeros(14_500 * 100), 100, "flac", "flac"))
    connection = http.client.HTTPConnection(mesh.http_url.removeprefix("http://"))
    connection.request("POST", "/v1/audio/transcriptions", headers={"Content-Length": str(3 * 2**30)})
    assert connection.getresponse().status == 413


def test_a_recording_past_a_clips_limits_streams_as_it_is_heard(api, long):
    samples, num_questions = long
    file = encode_audio(np.concatenate([samples, silence(900), question()]), RATE, codec="pcm_f32le")
    assert len(file) > 64 * 2**20
    *deltas, done = api.transcriptions.create(model="", file=("a.wav", file), languages=["en"], stream=True)
    assert len(deltas) > 5 and "".join(event.delta for event in deltas) == done.text
    assert done.text.count("France") == num_questions + 1


async def test_a_short_clip_overtakes_a_long_recording_and_a_hang_up_frees_the_encoder(mesh, long):
    async with AsyncClient(mesh.grpc_address) as client:
        parts = client.transcribe_stream(wav(*[long[0] * 0.9] * 4))
        progress = [await anext(parts)]

        async def follow():
            async for part in parts:
                progress.append(part)

        following = asyncio.create_task(follow())
        assert (await client.transcribe(wav(question() * 0.9))).text == QUESTION_TEXT
        assert progress[-1].language == "en" and progress[-1].heard_seconds < progress[-1].total_seconds / 4
        following.cancel()
        await asyncio.wait([following])


def test_a_recording_outlives_its_encoder(long):
    samples, num_questions = long
    with launch("encoder") as mesh, Client(mesh.grpc_address) as client:
        parts = client.transcribe_stream(wav(samples))
        text = next(parts).text
        process_of(mesh, "encoder").kill()
        text += "".join(part.text for part in parts)
        assert text.count("France") == num_questions and list(stage_status(mesh)) == ["encoder"]


def transcribe(folder, *arguments):
    command = [sys.executable, "-m", "voxmesh_services", "transcribe", *map(str, arguments)]
    environment = os.environ | {"VOXMESH_EARS": "openai/whisper-tiny"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_the_command_goes_on_past_bad_files(tmp_path, sparse):
    (tmp_path / "a talk.wav").write_bytes(sparse[0])
    (tmp_path / "a talk.mpeg").write_bytes(encode_audio(question(), RATE, "mpeg", "mp2"))
    (tmp_path / "bad.mp3").write_text("not audio")
    files = ["bad.mp3", "a talk.wav", "missing.wav", "a talk.mpeg", QUESTION]
    run = transcribe(tmp_path, *files, "--format", "srt", "-o", "out/new")
    saved = {path.name: path.read_text() for path in (tmp_path / "out/new").iterdir()}
    assert sorted(saved) == ["a talk.mpeg.srt", "a talk.wav.srt", "question.srt"]
    assert saved["a talk.wav.srt"].splitlines()[2::4] == SENTENCES and QUESTION_TEXT in saved["a talk.mpeg.srt"]
    assert run.returncode == 1 and "gateway, encoder ..." in run.stderr and "2 of 5 files" in run.stderr
    assert "bad.mp3: cannot decode" in run.stderr and "missing.wav: No such file" in run.stderr


def test_the_command_prints_from_a_server(tmp_path, mesh):
    run = transcribe(tmp_path, QUESTION, "--server", mesh.http_url)
    assert (run.returncode, run.stdout) == (0, f"{QUESTION_TEXT}\n")
    body = json.loads(transcribe(tmp_path, QUESTION, "--server", mesh.grpc_address, "--format=json").stdout)
    assert [word["word"] for word in body["words"]] == QUESTION_TEXT.split()
    run = transcribe(tmp_path, "a/x.wav", "b/x.wav", "-o", "out")
    assert run.returncode == 2 and "would both be saved" in run.stderr


@pytest.fixture(scope="module")
def call(default_mesh):
    """The right channel, 18 dB quieter, says the second sentence over the end of the first."""
    channels = np.zeros((2, 8 * RATE), np.float32)
    with Client(default_mesh.grpc_address) as client:
        for text, channel, start, gain in zip(SENTENCES, [0, 1, 0], [1, 2, 5], [1, 1 / 8, 1], strict=True):
            speech = spoken(client, text)
            channels[channel, start * RATE :][: len(speech)] = gain * speech
    return media_file(channels, container="wav", codec="pcm_s16le")


def test_both_parties_of_a_call_are_heard_in_order_and_labelled(api, call):
    request = {"model": "", "file": ("a.wav", call)}
    assert api.transcriptions.create(**request).text.lower() == " ".join(SENTENCES).lower()
    request |= {"response_format": "diarized_json", "chunking_strategy": {"type": "server_vad", "threshold": 0.4}}
    reply = api.transcriptions.create(**request)
    assert [f"{segment.speaker}: {segment.text.lower()}" for segment in reply.segments] == DIALOGUE
    assert [segment.start for segment in reply.segments] == pytest.approx([1, 2, 5], abs=0.3)
    events = api.transcriptions.create(**request, stream=True)
    segments = [event.to_dict() for event in events if event.type == "transcript.text.segment"]
    assert segments == [segment.to_dict() for segment in reply.segments]


def test_a_call_in_a_chat_is_merged_by_time(client, call):
    [heard] = client.upload([call], text_only=True, max_tokens=1).heard
    assert heard.lower() == " ".join(SENTENCES).lower()


def test_one_channel_is_given_no_speaker(api):
    reply = api.transcriptions.create(model="", file=QUESTION, response_format="diarized_json")
    assert [segment.speaker for segment in reply.segments] == ["unknown"] and "not told apart" in reply.speaker_note


def test_a_track_is_chosen_and_its_damage_reported(api, client):
    first = np.concatenate([hiss(2, 0.001), question()])
    file = damaged(media_file(first, spoken(client, SENTENCES[0]), default=1), 1, 1.07)
    whole = client.transcribe(file)
    assert whole.text == SENTENCES[0] and not whole.unreadable
    request = {"model": "", "file": ("a.mkv", file), "extra_body": {"track": 1}}
    reply = api.transcriptions.create(**request, response_format="verbose_json")
    assert [(segment.text.strip(), segment.language) for segment in reply.segments] == [(QUESTION_TEXT, "en")]
    [piece] = reply.unreadable
    assert (piece["start"], piece["end"]) == pytest.approx((1, 1.1), abs=0.1)
    subtitles = api.transcriptions.with_raw_response.create(**request, response_format="srt")
    assert subtitles.headers["X-Unreadable-Seconds"] == f"{piece['start']}-{piece['end']}"


def test_a_chat_says_where_its_clip_is_damaged_also_when_the_transcript_is_cached(mesh):
    api = api_of(mesh)
    whole = media_file(np.concatenate([hiss(2, 0.001), question()]))

    def extra_fields(file):
        part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(file).decode(), "format": "wav"}}
        messages = [{"role": "user", "content": [part]}]
        return api.chat.completions.create(model="", messages=messages, max_tokens=1).choices[0].model_extra

    assert not extra_fields(whole)
    for _ in range(2):
        [piece] = extra_fields(damaged(whole, 1, 1.07))["unreadable"]
        assert (piece["media_index"], piece["start"], piece["end"]) == pytest.approx((0, 1, 1.1), abs=0.1)


def test_the_command_labels_speakers_and_passes_its_options_on(tmp_path, mesh, call):
    (tmp_path / "call.wav").write_bytes(call)
    run = transcribe(tmp_path, "call.wav", "--server", mesh.grpc_address, "--languages", "en-US,de", "--track", 1)
    assert [line[0] + line[1:].lower() for line in run.stdout.splitlines()] == DIALOGUE
