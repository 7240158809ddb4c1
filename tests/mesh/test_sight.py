"""SmolVLM beside Whisper and Piper, all on real weights: shown a picture, asked aloud, it answers aloud."""

import base64

import pytest
from PIL import Image, ImageDraw
from playwright.sync_api import expect

from helpers import api_of, assert_idle, audio_of, encode_audio, launch, metric, stage_status
from realtime import call
from tiny_towers import SMOL_VLM, to_file
from voxmesh import Client, save_wav

QUESTION = "Please tell me the color of the circle."


@pytest.fixture(scope="module")
def seeing_mesh():
    with launch(thinker=SMOL_VLM) as mesh:
        yield mesh


@pytest.fixture
def mesh(seeing_mesh):
    yield seeing_mesh
    assert_idle(seeing_mesh)


@pytest.fixture
def spoken_question(mesh):
    with Client(mesh.grpc_address) as client:
        return audio_of(client.speak(QUESTION, seed=1))


def circle(colour):
    image = Image.new("RGBA", (300, 300), (0, 0, 0, 0))
    ImageDraw.Draw(image).ellipse((60, 60, 240, 240), fill=colour)
    return f"data:image/png;base64,{base64.b64encode(to_file(image)).decode()}"


def test_chat_and_responses(mesh, spoken_question):
    shown = {"type": "image_url", "image_url": {"url": circle("red"), "detail": "low"}}
    clip = {"data": base64.b64encode(encode_audio(spoken_question, 24000)).decode(), "format": "wav"}
    messages = [{"role": "user", "content": [shown, {"type": "input_audio", "input_audio": clip}]}]
    spoken = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}}
    with api_of(mesh) as api:
        for _ in range(2):  # the second time the picture goes as its digest, beside the clip
            reply = api.chat.completions.create(model="m", messages=messages, max_tokens=16, **spoken)
            audio = reply.choices[0].message.audio
            assert "red" in audio.transcript.lower() and len(audio.data) > 10_000 and reply.usage.prompt_tokens < 100
        content = [{"type": "input_image", "image_url": circle("blue"), "detail": "low"}]
        content.append({"type": "input_text", "text": QUESTION})
        response = api.responses.create(model="m", input=[{"role": "user", "content": content}], max_output_tokens=16)
        assert "blue" in response.output_text.lower()


async def test_a_live_conversation_encodes_its_picture_once(mesh):
    before = stage_status(mesh)["encoder"].gauges["items_encoded"]
    async with call(mesh, max_output_tokens=16, audio={"input": {"transcription": {"language": "en"}}}) as line:
        content = [{"type": "input_image", "image_url": circle("green"), "detail": "low"}]
        await line.connection.conversation.item.create(item={"type": "message", "role": "user", "content": content})
        await line.add(QUESTION)
        assert "green" in (await line.respond()).output[0].content[0].transcript.lower()
        requests = metric(mesh, "voxmesh_requests_total", stage="encoder")
        await line.add("What is its shape?")
        assert (await line.respond()).usage.input_token_details.cached_tokens >= 64
        assert metric(mesh, "voxmesh_requests_total", stage="encoder") == requests
    assert stage_status(mesh)["encoder"].gauges["items_encoded"] == before + 1


def test_the_playgrounds_camera_and_a_spoken_question(mesh, browse, spoken_question, tmp_path):
    save_wav(
        tmp_path / "microphone.wav", bytes(48000) + (spoken_question * 32767).astype("<i2").tobytes() + bytes(96000)
    )
    page = browse(mesh)
    page.click("#camera")
    page.wait_for_function("() => document.querySelector('video').currentTime > 0")
    page.click("#take")
    expect(page.locator("#file-name")).to_have_text("camera.jpg")
    assert page.evaluate("tracks.map((track) => track.readyState)") == ["ended"]
    page.click("#microphone")
    expect(page.locator(".user")).to_contain_text(["[camera.jpg]", "of the circle"])
    expect(page.locator(".assistant")).to_contain_text("green", ignore_case=True)  # Chromium's test picture
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 240)
    expect(page.locator("#models")).to_contain_text(f"pictures: {SMOL_VLM}")
    assert page.locator(".error").count() == 0
