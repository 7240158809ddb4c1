"""The playground in headless Chromium, whose microphone is a WAV file."""

import io
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from cluster import running
from helpers import QUESTION, VOICES, audio_of, encode_audio, stage_status
from voxmesh.media.audio import decode_audio

MARKUP = "<img src=x onerror=alert(1)><b>Tell</b> me a long story."
KEY = "a/b+c=="
# Replaces the microphone's signal with these 48 kHz samples. A busy machine drops samples of Chromium's fake device,
# which can turn one short word into another, but none of a buffer in the page's own audio graph.
SPEAK_INTO_MICROPHONE = """(samples) => {
  window.MediaStreamAudioSourceNode = function (context) {
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: context.sampleRate });
    buffer.copyToChannel(Float32Array.from(samples), 0);
    const source = new AudioBufferSourceNode(context, { buffer });
    source.start();
    return source;
  };
}"""


@pytest.fixture
def page(mesh, browse):
    page = browse(mesh)
    expect(page.locator("#state")).to_have_text("connected")
    yield page
    assert page.locator(".error").all_inner_texts() == []


def type_and_send(page, text):
    page.fill("#text", text)
    page.click("#send")


def attach(page, name, kind, content):
    page.set_input_files("#file", {"name": name, "mimeType": kind, "buffer": content})


def wait_for_state(page, condition):
    module = page.evaluate_handle("() => import('/playground/page.js')")
    page.wait_for_function(f"({{ state, player }}) => {condition}", arg=module, timeout=90_000)


def wait_until_played(page, seconds):
    while sum(length for _, length, _ in page.evaluate("played")) < seconds:
        page.wait_for_timeout(50)


def test_a_spoken_question_gets_a_spoken_answer_and_markup_stays_text(page):
    page.click("#microphone")
    expect(page.locator(".user").first).to_contain_text("capital of France")
    expect(page.locator(".user small").first).to_contain_text("sounded finished")
    assert page.evaluate("askedForEchoCancellation") is True
    expect(page.locator(".assistant").first).to_contain_text("Paris")
    expect(page.locator("#first-audio")).to_contain_text(" ms")
    expect(page.locator("#totals")).to_have_text(re.compile(r"thinker [1-9]\d* ms.* First audio at \d+ ms"))
    page.click("#microphone")
    wait_until_played(page, 1.2)
    starts, lengths, peaks = zip(*page.evaluate("played"), strict=True)
    assert max(peaks) > 0.1
    assert all(after > start + length - 1e-6 for start, length, after in zip(starts, lengths, starts[1:], strict=False))

    type_and_send(page, MARKUP)
    expect(page.locator(".user").last).to_have_text(MARKUP)
    assert page.locator("#messages img, #messages b").count() == 0
    page.focus("#stop")
    page.keyboard.press("Tab")
    expect(page.locator("#send")).to_have_css("outline-style", "solid")


def test_a_double_click_leaves_no_microphone_live_and_a_denial_is_explained(page):
    for wait_ms in (0, 500):
        page.dblclick("#microphone")
        page.wait_for_timeout(wait_ms)
        page.click("#microphone")
        expect(page.locator("#microphone")).to_have_attribute("aria-pressed", "false")
    page.wait_for_function("() => tracks.length == 2 && tracks.every((track) => track.readyState == 'ended')")
    sent = page.evaluate("sent")
    page.wait_for_timeout(300)
    assert page.evaluate("sent") == sent

    page.evaluate("denied = true")
    page.click("#microphone")
    expect(page.locator(".error")).to_contain_text(re.compile("blocks the microphone.*Allow it"))
    expect(page.locator("#microphone")).to_have_attribute("aria-pressed", "false")
    page.evaluate("denied = false")
    page.click("#microphone")
    page.wait_for_function("() => tracks.at(-1).onended && tracks.length == 3")
    page.evaluate("tracks.at(-1).dispatchEvent(new Event('ended'))")  # as when the permission is withdrawn
    expect(page.locator(".error")).to_contain_text("permission was withdrawn")
    expect(page.locator("#microphone")).to_have_attribute("aria-pressed", "false")
    page.click("#microphone")


def test_a_file_that_cannot_be_used_is_explained_and_the_draft_is_kept(page, tmp_path):
    type_and_send(page, "Say hi.")
    expect(page.locator("#first-audio")).to_contain_text(" ms")
    page.fill("#text", "What is this?")
    for name, size, explanation in [
        ("cat.png", 9, "cannot see pictures"),
        ("paper.pdf", 9, "takes only recordings"),
        ("long.wav", 33_000_000, "over the limit of 30 MiB"),
        ("broken.wav", 9, "broken.wav was not taken: cannot decode"),
    ]:
        (tmp_path / name).write_bytes(bytes(size))
        page.set_input_files("#file", tmp_path / name)  # a large buffer takes Playwright far longer
        page.click("#send")
        expect(page.locator(".error")).to_contain_text(explanation)
        expect(page.locator("#text")).to_have_value("What is this?")
        expect(page.locator("#file-name")).to_have_text(name)
        expect(page.locator("li")).to_have_count(2)
        page.click("#remove")
    page.click("#send")
    expect(page.locator(".user").last).to_have_text("What is this?")
    expect(page.locator(".assistant")).to_have_count(2)


def test_a_double_click_sends_a_recording_once(page):
    webm = encode_audio(decode_audio(QUESTION.read_bytes(), 48000), 48000, "webm", "libopus")
    attach(page, "question.webm", "video/webm", webm)
    page.dblclick("#send")
    expect(page.locator(".user")).to_have_text("[question.webm] What is the capital of France?")
    expect(page.locator(".assistant")).to_contain_text("Paris")
    assert page.evaluate("sent").count("conversation.item.create") == 1


def test_a_message_on_its_way_can_be_stopped_and_a_file_attached_meanwhile_is_kept(page):
    page.evaluate("held = []")
    type_and_send(page, "Say hi.")
    expect(page.locator("#activity")).to_have_text("Sending…")
    page.click("#stop")
    expect(page.locator("#activity")).to_have_text("")
    page.evaluate("release()")
    page.wait_for_function("() => sent.includes('conversation.item.delete')")
    assert "response.create" not in page.evaluate("sent") and page.locator("li").count() == 0

    page.evaluate("held = []")
    page.click("#send")
    attach(page, "next.wav", "audio/wav", QUESTION.read_bytes())
    page.evaluate("release()")
    expect(page.locator(".user")).to_have_text("Say hi.")
    expect(page.locator("#file-name")).to_have_text("next.wav")


def test_a_reload_marks_the_reply_as_cut_and_keeps_the_draft(page):
    page.locator("#instructions").press_sequentially("Hm. ")  # the focus stays in the box
    assert page.evaluate("session.instructions") == page.input_value("#instructions")
    type_and_send(page, "Tell me a long story about a dragon.")
    expect(page.locator(".assistant")).not_to_be_empty()
    page.fill("#text", "Answer this.")
    attach(page, "question.wav", "audio/wav", QUESTION.read_bytes())
    wait_for_state(page, "state.draft.attachment.url")
    page.reload()
    expect(page.locator(".assistant small")).to_have_text("cut off, since the page was reloaded")
    expect(page.locator("#state")).to_have_text("connected")
    page.click("#send")
    expect(page.locator(".user").last).to_have_text("[question.wav] What is the capital of France? Answer this.")


def test_a_message_that_is_too_long_is_refused_alone(page):
    type_and_send(page, "What is the capital of France?")
    expect(page.locator(".assistant")).to_contain_text("Paris")
    wait_for_state(page, "!state.reply.isOpen && !player.isPlaying")  # or the model would copy a reply that was cut
    type_and_send(page, long_text := " ".join(["word"] * 12_000))
    expect(page.locator(".error")).to_contain_text(re.compile("The message was not taken: .* does not fit"))
    assert page.input_value("#text") == long_text
    type_and_send(page, "And of Italy?")
    expect(page.locator(".assistant").last).to_contain_text("Rome")
    wait_for_state(page, "!state.reply.isOpen")
    assert page.locator("li").count() == 4 and page.locator(".forgotten").count() == 0


def test_on_a_phone_send_is_beside_the_message_box_and_a_picture_has_a_thumbnail(page):
    picture = io.BytesIO()
    Image.new("RGB", (1200, 600), "red").save(picture, "png")
    attach(page, "a-long-name-" * 8 + ".png", "image/png", picture.getvalue())
    expect(page.locator("#thumbnail")).to_have_js_property("naturalWidth", 240)
    for width in (320, 390, 600):
        page.set_viewport_size({"width": width, "height": 700})
        text, send = (page.locator(name).bounding_box() for name in ("#text", "#send"))
        assert abs(text["y"] - send["y"]) < 2 and text["width"] > 140
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.click("#remove")


def test_a_stopped_reply_keeps_its_text_and_a_reader_keeps_their_place(page):
    page.set_viewport_size({"width": 1000, "height": 360})
    type_and_send(page, "Tell me a long story about a dragon.\n" * 12)
    reply = page.locator(".assistant").last
    wait_until_played(page, 1)
    page.evaluate("messages.scrollTop = 0")
    shown = reply.inner_text()
    expect(reply).not_to_have_text(shown)
    assert page.evaluate("messages.scrollTop") == 0 < page.evaluate("messages.scrollHeight - messages.clientHeight")
    page.wait_for_timeout(700)
    page.click("#stop")
    expect(reply.locator("small")).to_contain_text("interrupted")
    assert reply.inner_text().startswith(shown) and reply.locator(".unspoken").inner_text()

    type_and_send(page, "Repeat after me: " + "one more word, " * 500)  # its prefill takes a while
    expect(page.locator("#activity")).to_have_text("A reply is on its way")
    page.click("#stop")
    expect(reply.locator("small")).to_have_text("stopped before it was spoken")


def test_an_acknowledgement_over_a_reply_is_shown_and_stops_nothing(page, client):
    okay = audio_of(client.speak("Okay.", seed=1, sample_rate=48000))
    page.evaluate(SPEAK_INTO_MICROPHONE, np.pad(okay, (24000, 96000)).tolist())
    type_and_send(page, "Tell me a long story.")
    wait_until_played(page, 1)
    page.click("#microphone")
    expect(page.locator(".note")).to_contain_text("an acknowledgement, did not stop the reply")
    assert page.locator(".cut").count() == 0


def test_keys_and_a_conversation_that_outlives_a_reload_the_idle_limit_and_its_gateway(mesh, browse):
    stages = {stage: [replica.address] for stage, replica in stage_status(mesh).items()}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "voxmesh_services", "stage", "gateway", "--grpc-port=0", f"--http-port={port}"]
    command += [f"--stages={stage}={address}" for stage, [address] in stages.items()]
    command += [f"--api-key={KEY}", "--idle-seconds=2", "--turn-model=off", "--drain-seconds=0", "--admission=off"]

    @contextmanager
    def gateway():
        with running(command, stderr=subprocess.PIPE, text=True) as process:
            assert any("ready" in line for line in process.stderr)
            yield SimpleNamespace(http_url=f"http://127.0.0.1:{port}")

    with gateway() as first:
        page = browse(first)
        expect(page.locator("#state")).to_have_text("needs a key")
        page.click("#microphone")
        expect(page.locator(".error")).to_contain_text("microphone stays off until you enter this mesh's API key")
        for key, problem in (("wrong", "That API key is wrong."), ("wröng€", "That API key is wrong."), (KEY, [])):
            page.fill("#key", key)
            page.keyboard.press("Enter")
            expect(page.locator(".error")).to_have_text(problem)
        expect(page.locator("#state")).to_have_text("connected")
        expect(page.locator("#text")).to_be_focused()
        page.select_option("#voice", VOICES[1])
        page.fill("#instructions", "Answer in one short sentence.")
        type_and_send(page, "What is the capital of France?")
        expect(page.locator(".assistant")).to_contain_text("Paris")
        expect(page.locator(".note")).to_contain_text("Connected again")  # after the idle limit
        page.reload()
        expect(page.locator("#state")).to_have_text("connected")
        expect(page.locator("#voice")).to_have_value(VOICES[1])
        expect(page.locator("#instructions")).to_have_value("Answer in one short sentence.")
        page.evaluate(SPEAK_INTO_MICROPHONE, [0])
        page.click("#microphone")
        expect(page.locator("#activity")).to_have_text("Listening")
    expect(page.locator("#state")).to_have_text("reconnecting")
    expect(page.locator(".note").last).to_contain_text("microphone was turned off")
    page.click("#microphone")
    expect(page.locator("#microphone")).to_have_attribute("aria-pressed", "false")
    expect(page.locator("#activity")).to_have_text("")
    with gateway():
        expect(page.locator("#state")).to_have_text("connected")
        type_and_send(page, "And of Italy?")
        expect(page.locator(".assistant").last).to_contain_text("Rome")
        assert page.evaluate("sent").count("conversation.item.create") >= 5, "both connections were told the history"
        assert KEY not in page.inner_text("body") and page.locator(".error").count() == 0
        attach(page, "question.wav", "audio/wav", QUESTION.read_bytes())
        expect(page.locator("#totals")).to_contain_text("thinker")
        page.click("#restart")
        expect(page.locator("li")).to_have_count(0)
        expect(page.locator("#attachment")).to_be_hidden()
        expect(page.locator("#totals")).to_have_text("")
        expect(page.locator("#first-audio")).to_have_text("–")
