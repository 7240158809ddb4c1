"""The playground in headless Chromium, whose microphone is a WAV file."""

import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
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


def test_a_file_that_cannot_be_used_is_explained_and_the_draft_is_kept(page):
    type_and_send(page, "Say hi.")
    expect(page.locator("#first-audio")).to_contain_text(" ms")
    page.fill("#text", "What is this?")
    for name, kind, size, explanation in [
        ("cat.png", "image/png", 9, "cannot see pictures"),
        ("paper.pdf", "application/pdf", 9, "takes only recordings"),
        ("long.wav", "audio/wav", 33_000_000, "over the limit of 30 MiB"),
        ("broken.wav", "audio/wav", 9, "broken.wav was not taken: cannot decode"),
    ]:
        attach(page, name, kind, bytes(size))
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
        for key, problem in (("wrong", "That API key is wrong."), ("wröng€", "That API key is wrong."), (KEY, [])):
            page.fill("#key", key)
            page.keyboard.press("Enter")
            expect(page.locator(".error")).to_have_text(problem)
        expect(page.locator("#state")).to_have_text("connected")
        page.select_option("#voice", VOICES[1])
        page.fill("#instructions", "Answer in one short sentence.")
        type_and_send(page, "What is the capital of France?")
        expect(page.locator(".assistant")).to_contain_text("Paris")
        expect(page.locator(".note")).to_contain_text("Connected again")  # after the idle limit
        page.reload()
        expect(page.locator("#state")).to_have_text("connected")
        expect(page.locator("#voice")).to_have_value(VOICES[1])
        expect(page.locator("#instructions")).to_have_value("Answer in one short sentence.")
    expect(page.locator("#state")).to_have_text("reconnecting")
    with gateway():
        expect(page.locator("#state")).to_have_text("connected")
        type_and_send(page, "And of Italy?")
        expect(page.locator(".assistant").last).to_contain_text("Rome")
        assert page.evaluate("sent").count("conversation.item.create") >= 5, "both connections were told the history"
        assert KEY not in page.inner_text("body") and page.locator(".error").count() == 0
        page.click("#restart")
        expect(page.locator("li")).to_have_count(0)
