"""Headless Chromium, whose microphone is the test's microphone.wav."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from realtime import question
from voxmesh import save_wav

# Notes each piece that the page plays: its start, its length and its peak.
LISTEN = """
window.played = [];
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when) {
  played.push([when, this.buffer.duration, this.buffer.getChannelData(0).reduce((a, b) => Math.max(a, b))]);
  start.call(this, when);
};
"""
# Notes the type of each event that the page sends, and each microphone track that it opens. The microphone is a file,
# which hears no loudspeaker, so Chromium's echo canceller is off: it would only distort the words at random.
# While `held` is a list, events wait in it until `release()`, as on a slow network.
WATCH = """
window.sent = [];
window.tracks = [];
window.release = () => {
  held.forEach((send) => send());
  held = null;
};
const send = WebSocket.prototype.send;
WebSocket.prototype.send = function (text) {
  const { type, session } = JSON.parse(text);
  sent.push(type);
  if (session) window.session = session;
  if (window.held) held.push(() => send.call(this, text));
  else send.call(this, text);
};
const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (wanted) => {
  if (window.denied) throw new DOMException("Permission denied", "NotAllowedError");
  window.askedForEchoCancellation = wanted.audio?.echoCancellation;
  const unprocessed = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
  const stream = await open({ ...wanted, audio: wanted.audio && { ...wanted.audio, ...unprocessed } });
  tracks.push(...stream.getTracks());
  return stream;
};
"""


@pytest.fixture
def browse(tmp_path):
    """Opens a mesh's page."""
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "this test needs chromium on PATH"
    flags = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream", "--disable-quic"]
    flags.append(f"--use-file-for-fake-audio-capture={tmp_path}/microphone.wav%noloop")
    flags += ["--allow-loopback-in-peer-connection", "--disable-features=WebRtcHideLocalIpsWithMdns"]
    save_wav(tmp_path / "microphone.wav", question(before=1))
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=flags) as browser:
        page, origins, urls, errors = browser.new_page(), [], [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", errors.append)
        page.add_init_script(LISTEN + WATCH)

        def open_page(mesh, path="/"):
            origins.append(f"{mesh.http_url}/")
            page.goto(mesh.http_url + path)
            return page

        yield open_page
        assert errors == []
        assert all(url.removeprefix("blob:").startswith(tuple(origins)) for url in urls)
