"""Speech in several languages and scripts, what it skips, its word times, and its WebSocket."""

import base64
import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from helpers import VOICES, api_of, assert_idle, audio_of, encode_audio, launch, process_of
from voxmesh import Client
from voxmesh.errors import InvalidInput
from voxmesh.models.piper.checkpoint import locate

RUSSIAN = "Привет, у меня 5 яблок."
GERMAN = "Das Wetter ist heute sehr schön. Wir gehen in den Park."
TEXT = "Please open the kitchen window. Tomorrow will be sunny."


@pytest.fixture(scope="module")
def polyglot_mesh(tmp_path_factory):
    """Besides the English voice, it has another's weights with the phonemes of three other languages."""
    folder = tmp_path_factory.mktemp("voices")
    model, config_path = locate(VOICES[1])
    voices = [VOICES[0]]
    for language, rate in (("de", 22050), ("ru", 22050), ("el", 16000)):
        config = json.loads(Path(config_path).read_text())
        config["espeak"]["voice"] = language
        config["audio"]["sample_rate"] = rate
        (folder / f"{language}.onnx").symlink_to(model)
        (folder / f"{language}.onnx.json").write_text(json.dumps(config))
        voices.append(str(folder / f"{language}.onnx"))
    with launch("talker", "vocoder", voice=voices, stream_window=2) as mesh:
        yield mesh


@pytest.fixture
def polyglot(polyglot_mesh):
    with Client(polyglot_mesh.grpc_address) as client:
        yield client
    assert_idle(polyglot_mesh)


def pcm_of(client, text, **options):
    return b"".join(event.audio for event in client.speak(text, seed=0, **options))


def skipped_of(events):
    return [(event.skipped.text.strip(), *event.skipped.scripts) for event in events if event.HasField("skipped")]


def words_of(events):
    return [word for event in events for word in event.word_times.words]


def post(mesh, text, response_format="pcm", stream_format="audio", **extensions):
    formats = {"response_format": response_format, "stream_format": stream_format}
    create = api_of(mesh).audio.speech.create
    return create(model="", voice="alloy", input=text, extra_body={"seed": 0} | extensions, **formats).response


def say(mesh, tmp_path, *arguments):
    command = [sys.executable, "-m", "voxmesh_services", "say", "--server", mesh.grpc_address, "-o", "out.pcm"]
    return subprocess.run([*command, "--seed=0", *arguments], capture_output=True, text=True, cwd=tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [(RUSSIAN, "Cyrillic.*ru_RU-"), ("请打开 PDF 文件。", "Chinese.*zh_CN-"), ("안녕하세요", "Hangul.*voxmesh voices")],
)
def test_a_text_that_no_voice_reads_is_refused_with_a_voice_for_it(mesh, client, text, message):
    with pytest.raises(openai.BadRequestError, match=message):
        post(mesh, text, "wav")
    with pytest.raises(InvalidInput, match=message):
        next(client.speak(text))


def test_a_stream_reports_what_it_skipped_and_fails_if_that_was_all(client):
    events = list(client.speak(["Good morning. ", "你好。", "Say привет to 3 friends. ", RUSSIAN]))
    assert skipped_of(events)[:2] == [("你好。", "Chinese"), ("привет", "Cyrillic")]
    assert " ".join(text for text, _ in skipped_of(events)[2:]) == RUSSIAN and audio_of(events).any()
    with pytest.raises(InvalidInput, match="Cyrillic"):
        list(client.speak([RUSSIAN]))


def test_http_and_say_report_a_few_skipped_words(mesh, tmp_path):
    text = "The capital is Tokyo (東京), by the bay."
    assert post(mesh, text).headers["X-Skipped-Scripts"] == "Chinese"
    assert "X-Skipped-Scripts" not in post(mesh, "π is near 3, and 5 μm is small.").headers
    events = [json.loads(line[6:]) for line in post(mesh, text, stream_format="sse").text.split("\n\n")[:-1]]
    assert [event["text"].strip() for event in events if event["type"] == "speech.skipped"] == ["東京"]
    partly = say(mesh, tmp_path, text)
    assert partly.returncode == 0 and "no voice reads Chinese script: '東京'" in partly.stderr
    silent = say(mesh, tmp_path, "<!-- nothing but a comment -->")
    assert silent.returncode == 1 and "none of the text was spoken" in silent.stderr


def test_plain_text_keeps_what_markdown_leaves_out(mesh, client, tmp_path):
    text = "Please open <!-- the kitchen --> window."
    plain = pcm_of(client, text, text_format="plain")
    assert "kitchen" in client.transcribe(encode_audio(audio_of(client.speak(text, text_format="plain")), 24000)).text
    assert plain == post(mesh, text, text_format="plain").content != post(mesh, text).content
    assert not say(mesh, tmp_path, "--text-format=plain", text).returncode
    assert (tmp_path / "out.pcm").read_bytes() == plain
    with pytest.raises(InvalidInput, match="markdown or plain"):
        pcm_of(client, text, text_format="ssml")


def test_language_picks_a_voice(polyglot_mesh, polyglot):
    german = pcm_of(polyglot, GERMAN, voice="de")
    assert pcm_of(polyglot, GERMAN, language="de") == post(polyglot_mesh, GERMAN, language="de-AT").content == german
    assert pcm_of(polyglot, GERMAN) != german
    with pytest.raises(InvalidInput, match="speaks 'fr', only de, el, en, ru"):
        pcm_of(polyglot, "Bonjour.", language="fr")


def test_a_detected_language_or_another_script_goes_to_its_voice(polyglot):
    assert pcm_of(polyglot, GERMAN, language="auto") == pcm_of(polyglot, GERMAN, voice="de")
    assert pcm_of(polyglot, TEXT, language="auto") == pcm_of(polyglot, TEXT)
    name = "The poem that you have in mind is by a German writer. Johann Wolfgang von Goethe."
    assert pcm_of(polyglot, name, language="auto") == pcm_of(polyglot, name)
    after_a_question = pcm_of(polyglot, "Ja.", detect_language=True, previous_text="Ist das Wetter heute schön?")
    assert after_a_question == pcm_of(polyglot, "Ja.", voice="de")
    assert pcm_of(polyglot, [RUSSIAN]) == pcm_of(polyglot, RUSSIAN, voice="ru")  # The number is Russian too.
    assert pcm_of(polyglot, "Καλημέρα σας.") == pcm_of(polyglot, "Καλημέρα σας.", voice="el")  # It has its own rate.
    assert skipped_of(polyglot.speak("Good morning is καλημέρα in Athens.")) == [("καλημέρα", "Greek")]


def test_word_times_skipped_text_and_the_voice_survive_a_kill(polyglot_mesh, polyglot):
    text = f"{GERMAN} 你好。 Ja. " * 4
    options = {"seed": 0, "word_times": True, "language": "auto"}
    whole = list(polyglot.speak(text, **options))
    events = polyglot.speak(text, **options)
    resumed = []
    while not skipped_of(resumed):
        resumed.append(next(events))
    process_of(polyglot_mesh, "talker").kill()
    resumed += events
    assert (
        words_of(resumed) == words_of(whole) and skipped_of(resumed) == skipped_of(whole) == [("你好。", "Chinese")] * 4
    )
    assert len(audio_of(resumed)) == len(audio_of(whole))


def test_word_times_agree_with_a_recognizer(client):
    events = list(client.speak(f"# {TEXT}", word_times=True, seed=0))
    words = words_of(events)
    assert "".join(word.text for word in words) == f" {TEXT}"
    transcription = client.transcribe(encode_audio(audio_of(events), 24000), timestamps="word")
    heard = [word for segment in transcription.segments for word in segment.words]
    for word, heard_word in zip(words, heard, strict=True):
        assert word.start_seconds < word.end_seconds == pytest.approx(heard_word.end_seconds, abs=0.35)
    assert words[-1].end_seconds <= len(audio_of(events)) / 24000
    before, after = words_of(client.speak('One <break time="2s"/> **two**', word_times=True, seed=0))
    assert (before.text, after.text) == (" One", " **two**") and after.start_seconds - before.end_seconds > 1.9


class SpeechSocket:
    def __init__(self, socket):
        self.socket = socket

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": f"speech.{kind}", **fields}))

    def until(self, kind):
        """Return the events up to the next of this type."""
        events = [json.loads(self.socket.recv(60))]
        while events[-1]["type"] != kind:
            assert "error" not in events[-1], events[-1]
            events.append(json.loads(self.socket.recv(60)))
        return events


@contextmanager
def speech_socket(mesh, **options):
    with connect(f"ws{mesh.http_url[4:]}/v1/audio/speech", proxy=None, max_size=None, **options) as socket:
        yield SpeechSocket(socket)


def test_a_socket_speaks_before_its_text_ends_and_equals_a_whole_request(mesh):
    with speech_socket(mesh) as socket:
        for speech_id in ("a", "b"):
            socket.send("start", id=speech_id, seed=0, word_times=True)
            socket.send("text", text=TEXT[:35])
            events = socket.until("speech.audio.delta")
            socket.send("end", text=TEXT[35:])
            events += socket.until("speech.audio.done")
            assert {event["id"] for event in events} == {speech_id}
            assert b"".join(base64.b64decode(event.get("audio", "")) for event in events) == post(mesh, TEXT).content
            assert [word["word"] for event in events for word in event.get("words", ())] == TEXT.split()
    with pytest.raises(openai.BadRequestError, match="sse"):
        post(mesh, TEXT, word_times=True)


def test_a_socket_outlives_cancels_and_mistakes(mesh):
    with speech_socket(mesh) as socket:
        socket.send("text", text="Too early.")
        assert "speech.start" in socket.until("error")[-1]["error"]["message"]
        socket.socket.send(b"\xff")
        socket.until("error")
        for settings, text, message in (
            ({"voice": "nobody"}, TEXT, "unknown voice"),
            ({"pitch": 2}, TEXT, "pitch"),
            ({}, " ", "blank"),
            ({}, "a " * 50_001, "100,000"),
        ):
            socket.send("start", **settings)
            socket.send("end", text=text)
            assert message in socket.until("speech.failed")[-1]["error"]["message"]
        socket.send("start")
        socket.send("text", text=f"{TEXT} " * 50)
        socket.until("speech.audio.delta")
        socket.send("start")
        assert "in progress" in socket.until("error")[-1]["error"]["message"]
        socket.send("cancel")
        socket.send("start", id="next")
        socket.send("text", text=f"{TEXT} " * 50)
        socket.until("speech.cancelled")
        assert socket.until("speech.audio.delta")[0]["id"] == "next"  # The fixture checks that the hang-up ends it.


def test_a_socket_has_the_keys_limits_and_drain_of_other_routes():
    key = "a-long-enough-key-for-a-test"
    headers = {"additional_headers": {"Authorization": f"Bearer {key}"}}
    with (
        launch("talker", "vocoder", api_key=key, max_conversations=1) as mesh,
        speech_socket(mesh, **headers) as socket,
    ):
        for options, status in (({}, 401), (headers | {"origin": "https://example.com"}, 403), (headers, 429)):
            with pytest.raises(InvalidStatus, match=str(status)), speech_socket(mesh, **options):
                pass
        socket.send("start")
        socket.send("text", text=TEXT)
        socket.until("speech.audio.delta")
        process_of(mesh, "gateway").terminate()
        socket.send("end")
        socket.until("speech.audio.done")
        assert socket.until("error")[-1]["error"]["reason"] == "draining"
        with pytest.raises(ConnectionClosed, match="1012"):
            socket.socket.recv(60)
