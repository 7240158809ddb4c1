"""Choosing a voice, and `voxmesh say`."""

import subprocess
import sys

import av
import numpy as np
import pytest
import soxr

from helpers import KOKORO_VOICES, VOICES, api_of, assert_idle, audio_of, encode_audio, fetch, launch, process_of
from voxmesh import Client

TEXT = "Please open the kitchen window. Tomorrow will be sunny. Thank you for calling."


def voxmesh(*arguments, **options):
    command = [sys.executable, "-m", "voxmesh_services", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, **options)


def transcribe(client, samples):
    return client.transcribe(encode_audio(soxr.resample(samples, 24000, 16000), 16000)).text


def test_kokoro_is_understood_and_resumes_after_a_kill(client):
    voice = str(KOKORO_VOICES / "af_heart.bin")
    with launch("talker", "vocoder", voice=voice) as mesh, Client(mesh.grpc_address) as kokoro:
        whole = audio_of(kokoro.speak(TEXT, voice="am_michael"))
        assert transcribe(client, whole) == TEXT
        events = kokoro.speak(TEXT, voice="am_michael")
        first = next(events)
        process_of(mesh, "vocoder").kill()
        np.testing.assert_allclose(audio_of([first, *events]), whole, atol=1e-3)
        assert kokoro.status().voice_languages["ff_siwis"] == "fr"
        assert_idle(mesh)


@pytest.mark.parametrize("text", ["...", "—", "*", "🙂"])
def test_nothing_to_say_is_a_short_silence(mesh, text):
    speech = api_of(mesh).audio.speech.create(model="", voice="alloy", input=text, response_format="pcm")
    assert speech.content == bytes(9600)


def test_a_long_run_of_dotted_letters_is_spoken_by_the_same_talker(mesh):
    pid = process_of(mesh, "talker").pid
    create = api_of(mesh).audio.speech.create
    short, long = (create(model="", voice="alloy", input="é." * n, response_format="pcm", speed=4) for n in (10, 100))
    assert len(long.content) > 3 * len(short.content)  # The voice hurries a long clause, so it is about 6 times.
    assert process_of(mesh, "talker").pid == pid


def test_the_voices_are_listed_and_openai_names_spread_over_them(mesh):
    _, body = fetch(mesh, "GET", "/v1/audio/voices")
    assert [voice["id"] for voice in body["voices"]] == VOICES and body["voices"] == body["data"]
    assert voxmesh("voices", "--server", mesh.grpc_address).stdout.split()[3::3] == [name.encode() for name in VOICES]
    listed = [line.split() for line in voxmesh("voices", text=True).stdout.splitlines()]
    assert ["bf_emma", "en-gb-x-rp", "Kokoro"] in listed and [VOICES[0], "en-us", "Piper"] in listed

    def speech(voice, name="pcm"):
        options = {"input": "Hello there.", "response_format": name, "extra_body": {"seed": 0}}
        return api_of(mesh).audio.speech.create(model="", voice=voice, **options).content

    assert speech("alloy") == speech(VOICES[0]) != speech("ash") == speech(VOICES[1])
    assert 8 * len(speech("ash", "mp3")) / (len(speech("ash")) / 48000) > 90_000


@pytest.mark.parametrize(("extension", "codec"), [("mp3", "mp3"), ("FLAC", "flac"), ("ogg", "opus"), ("m4a", "aac")])
def test_say_writes_the_format_that_the_extension_names(mesh, client, tmp_path, extension, codec):
    path = tmp_path / f"out.{extension}"
    assert not voxmesh("say", "--server", mesh.grpc_address, "--seed=0", "-o", path, input=TEXT.encode()).returncode
    with av.open(path) as file:
        assert file.streams.audio[0].codec.canonical_name == codec and file.duration > 3e6
    assert client.transcribe(path).text == TEXT


def test_say_reads_a_file_as_people_save_it(mesh, tmp_path):
    def say(data, *options):
        (tmp_path / "in.md").write_bytes(data)
        arguments = ("--file", "in.md", "--server", mesh.grpc_address, "--seed=0", "-o", "out.pcm", *options)
        assert not voxmesh("say", *arguments, cwd=tmp_path).returncode
        return (tmp_path / "out.pcm").read_bytes()

    text = "# The café\n\nIt’s open until nine, and the crème brûlée is good.\n"
    clean = say(text.encode())
    for encoding in ("utf-8-sig", "utf-16"):
        assert say(text.replace("\n", "\r\n").encode(encoding)) == clean
    assert len(say(text.encode(), "--speed=2")) == pytest.approx(len(clean) / 2, rel=0.05)


def test_say_names_a_mistake(tmp_path):
    assert b"extension must be" in voxmesh("say", "Hi", "-o", tmp_path / "a.txt").stderr
    assert b"did you mean en_US-john-medium?" in voxmesh("say", "Hi", "--voice", "en_US-jonh-medium").stderr
