"""The playground in headless Chromium, whose microphone is a WAV file."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from helpers import QUESTION, encode_audio
from realtime import question
from voxmesh import save_wav
from voxmesh.media.audio import decode_audio

# Notes each piece that the page plays: its start, its length and its peak.
LISTEN = """
window.played = [];
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when) {
  played.push([when, this.buffer.duration, this.buffer.getChannelData(0).reduce((a, b) => Math.max(a, b))]);
  start.call(this, when);
};
"""
MARKUP = "<img src=x onerror=alert(1)><b>Tell</b> me a long story."


@pytest.fixture
def page(mesh, tmp_path):
    save_wav(tmp_path / "microphone.wav", question(before=1))
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "this test needs chromium on PATH"
    flags = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream", "--disable-quic"]
    flags.append(f"--use-file-for-fake-audio-capture={tmp_path}/microphone.wav%noloop")
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=flags) as browser:
        page, urls, errors = browser.new_page(), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", errors.append)
        page.add_init_script(LISTEN)
        page.goto(mesh.http_url)
        yield page
        assert page.locator(".error").all_inner_texts() == errors == []
        assert all(url.removeprefix("blob:").startswith(mesh.http_url) for url in urls)


def test_a_spoken_question_gets_a_spoken_answer_and_markup_stays_text(page, tmp_path):
    page.click("#microphone")
    expect(page.locator(".user").first).to_contain_text("capital of France")
    expect(page.locator(".assistant").first).to_contain_text("Paris")
    expect(page.locator("#first-audio")).to_contain_text(" ms")
    page.click("#microphone")
    while sum(seconds for _, seconds, _ in page.evaluate("played")) < 1.2:
        page.wait_for_timeout(50)
    starts, lengths, peaks = zip(*page.evaluate("played"), strict=True)
    assert max(peaks) > 0.1
    assert all(after > start + length - 1e-6 for start, length, after in zip(starts, lengths, starts[1:], strict=False))

    page.fill("#text", MARKUP)
    page.click("#send")
    expect(page.locator(".user").last).to_have_text(MARKUP)
    expect(page.locator("#first-audio")).to_contain_text(" ms")
    page.click("#stop")
    expect(page.locator("li").last).to_contain_class("cut")
    assert page.locator("#messages li *").count() == 0

    (file := tmp_path / "question.webm").write_bytes(
        encode_audio(decode_audio(QUESTION.read_bytes(), 48000), 48000, "webm", "libopus")
    )
    page.set_input_files("#file", file)
    page.click("#send")
    expect(page.locator(".user").last).to_contain_text("[question.webm] What is the capital of France?")
