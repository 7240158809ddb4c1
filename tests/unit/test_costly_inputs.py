"""Small inputs that would cost much to parse or decode, and the large ones that must still pass."""

import errno
import io
import json
import random
import struct
import tempfile
import zlib

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pydantic import ValidationError

from helpers import encode_audio
from sounds import RATE, tone
from voxmesh.core import limits
from voxmesh.core.chunk import Chunk
from voxmesh.errors import InvalidInput, Overloaded, TooLarge
from voxmesh.media import pictures
from voxmesh.media.audio import AudioFile, decode_audio
from voxmesh.media.pictures import decode_image, decode_video
from voxmesh.stages.encoder.streamed_clip import StreamedClip, resampled
from voxmesh.v1.types_pb2 import Options, Tool
from voxmesh_services.gateway.api import spool
from voxmesh_services.gateway.api.chat.requests import ChatBody
from voxmesh_services.gateway.api.realtime.requests import ClientEvent
from voxmesh_services.gateway.api.responses.connection import CreateEvent

TEXTS = st.text('"\\,[{}]a', max_size=12)
JSON_VALUES = st.recursive(TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner))


def count_marks(value):
    """Count the commas and opening brackets of a value's JSON."""
    if not isinstance(value, list | dict):
        return 0
    return max(1, len(value)) + sum(map(count_marks, value.values() if isinstance(value, dict) else value))


@settings(max_examples=50)
@given(JSON_VALUES, st.integers(1, 9))
def test_the_count_of_json_values_is_exact_wherever_its_blocks_end(value, block_bytes):
    text = json.dumps([value]).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "JSON_BLOCK_BYTES", block_bytes)
        patch.setattr(limits, "MAX_JSON_VALUES", count_marks([value]))
        limits.check_json_values("it", text)
        patch.setattr(limits, "MAX_JSON_VALUES", count_marks([value]) - 1)
        with pytest.raises(TooLarge):
            limits.check_json_values("it", text)


@pytest.mark.parametrize("body", [ChatBody, CreateEvent, ClientEvent])
def test_a_million_values_are_refused_unparsed(body):
    with pytest.raises(TooLarge, match="100,000 JSON values"):
        body.parse(b'{"messages": [' + b"{}," * 10**6 + b"this is never parsed")


def test_json_inside_a_string_is_counted_too():
    with pytest.raises(TooLarge, match="100,000 JSON values"):
        limits.check_options(Options(tools=[Tool(name="f", parameters=json.dumps({"enum": [[]] * 200_000}))]))


def test_long_text_full_of_commas_and_brackets_passes():
    text = '[{"a\\",' * 140_000
    assert (
        ChatBody.parse(json.dumps({"messages": [{"role": "user", "content": text}]})).messages[0].content[0].text
        == text
    )


def test_a_list_of_bad_items_gives_the_errors_of_its_first():
    with pytest.raises(ValidationError) as refusal:
        ChatBody.model_validate({"messages": [{"role": "user", "content": [1] * 99}] * 99, "tools": [1] * 99})
    assert refusal.value.error_count() == 2


@pytest.mark.parametrize("last_bytes", [1, 100_000])
async def test_a_disk_that_fills_in_an_uploads_last_bytes_gives_a_429(monkeypatch, last_bytes):
    class SmallDisk(io.BytesIO):
        def write(self, data):
            if self.tell() + len(data) > 2 * spool.MEMORY_BYTES:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: io.BufferedRandom(SmallDisk()))
    with pytest.raises(Overloaded, match="No space left"), spool.SpooledUpload() as upload:
        await upload.write(bytes(2 * spool.MEMORY_BYTES))
        await upload.write(bytes(last_bytes))


def wav(rate, num_channels, num_samples):
    data = b"\1\0" * num_samples * num_channels
    layout = (b"fmt ", 16, 1, num_channels, rate, 2 * rate * num_channels, 2 * num_channels, 16)
    return struct.pack("<4sI4s4sIHHIIHH4sI", b"RIFF", 36 + len(data), b"WAVE", *layout, b"data", len(data)) + data


@pytest.mark.parametrize(
    ("rate", "num_channels", "message"),
    [(100_000_007, 1, "768,000 Hz"), (1, 1, "4,000 to"), (RATE, 500, "64 channels")],
)
def test_an_absurd_audio_format_is_refused_from_its_header(rate, num_channels, message):
    with pytest.raises(InvalidInput, match=message):
        AudioFile(io.BytesIO(wav(rate, num_channels, 100)), 600)


@pytest.mark.parametrize("rate", [4000, 8000, 16000, 44100, 768_000])
def test_a_few_samples_decode_at_any_rate(rate):
    for num_samples in range(1, 21):
        assert len(decode_audio(wav(rate, 1, num_samples), RATE)) <= num_samples * RATE / rate + 1


def test_the_work_of_decoding_audio_is_bounded():
    parts = [encode_audio(tone(0.05), RATE, "adts", "aac", to_rate=rate) for rate in (44100, 48000)]
    with pytest.raises(TooLarge, match="changes of format"):
        decode_audio(b"".join(parts) * 50, RATE)
    with pytest.raises(TooLarge, match="samples in all"), AudioFile(io.BytesIO(wav(192_000, 8, 192_000)), 2) as audio:
        list(audio.blocks(RATE))


def test_an_mp4_that_declares_samples_that_it_lacks_is_refused_unopened():
    file = bytearray(encode_audio(tone(1), RATE, "ipod", "aac"))
    assert len(decode_audio(bytes(file), RATE)) >= RATE
    struct.pack_into(">II", file, file.index(b"stsz") + 8, 4, 2_000_000)
    with pytest.raises(TooLarge, match="index is over the limit"):
        decode_audio(bytes(file), RATE)
    with pytest.raises(InvalidInput, match="cannot decode"):  # FFmpeg would skip a box that it does not know
        decode_audio(b"\0\0\0\10what" + file, RATE)


def png_header(width, height):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0), b"IDAT"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def saved(image, form, **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("size", "message"),
    [((1, 20_000_000), "aspect ratio"), ((201, 1), "aspect ratio"), ((5000, 5000), "for a file of its size")],
)
def test_a_thin_or_inflated_image_is_refused_from_its_header(size, message):
    with pytest.raises((InvalidInput, TooLarge), match=message):
        decode_image(png_header(*size))


def test_a_jpeg_of_many_scans_and_a_tiff_of_huge_tiles_are_refused():
    image = Image.new("RGB", (16, 16))
    jpeg = saved(image, "JPEG", progressive=True)
    with pytest.raises(TooLarge, match="scans"):
        decode_image(jpeg[:-2] + jpeg[jpeg.rindex(b"\xff\xda") : -2] * 1000 + jpeg[-2:])
    tiff = saved(image, "TIFF", tiffinfo={65000: 20_000, 65001: 20_000})
    for private_tag, tile_tag in ((65000, 322), (65001, 323)):  # Pillow writes no tiles itself
        tiff = tiff.replace(struct.pack("<H", private_tag), struct.pack("<H", tile_tag))
    with pytest.raises(TooLarge, match="a tile"):
        decode_image(tiff)


@pytest.mark.parametrize("form", ["GIF", "PNG", "WEBP"])
def test_an_animation_is_seen_as_its_first_frame(form):
    first, *others = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue", "green"))
    seen = decode_image(saved(first, form, save_all=True, append_images=others, lossless=True))
    assert seen.getpixel((4, 4)) == (255, 0, 0)


def test_a_large_image_is_scaled_down_in_strips_that_leave_no_seam(monkeypatch):
    monkeypatch.setattr(pictures, "MAX_DECODED_PIXELS", 1000)
    monkeypatch.setattr(pictures, "STRIP_PIXELS", 700)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (83, 100, 3), np.uint8))
    np.testing.assert_array_equal(decode_image(saved(image, "PNG")), image.reduce(3))


def test_a_16_bit_image_keeps_its_greys():
    image = Image.fromarray(np.array([[0, 100 * 257, 65535]], np.uint16))
    assert np.array(decode_image(saved(image, "PNG")))[0, :, 0].tolist() == [0, 100, 255]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", pictures.FORMATS)
def test_a_damaged_image_gives_a_picture_or_a_4xx(form):
    draws = random.Random(0)
    clean = saved(Image.linear_gradient("L").resize((24, 16)).convert("RGB"), form)
    for _ in range(40):
        file = bytearray(clean)
        file[draws.randrange(min(200, len(file)))] = draws.randrange(256)
        try:
            assert decode_image(bytes(file)).mode == "RGB"
        except (InvalidInput, TooLarge) as error:
            assert "image" in str(error)


def video(width, height):
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        stream = output.add_stream("mpeg4", 2, width=width, height=height)
        for index in range(4):
            frame = av.VideoFrame.from_ndarray(np.zeros((height * 3 // 2, width), np.uint8), "yuv420p")
            frame.pts = index
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def test_a_videos_frames_are_bounded_in_shape_size_and_total(monkeypatch):
    assert len(list(decode_video(video(64, 64), 2))) == 4
    with pytest.raises(InvalidInput, match="aspect ratio"):
        next(decode_video(video(4, 1000), 2))
    monkeypatch.setattr(pictures, "MAX_VIDEO_PIXELS", 3 * 64 * 64)
    with pytest.raises(TooLarge, match="all its frames"):
        list(decode_video(video(64, 64), 2))
    monkeypatch.setattr(pictures, "MAX_FRAME_PIXELS", 64 * 63)
    with pytest.raises(TooLarge, match="a frame of the video"):
        next(decode_video(video(64, 64), 2))


@settings(max_examples=20)
@given(st.integers(1, 20), st.sampled_from([4000, 16000, 48000, 768_000]))
def test_a_streamed_clip_of_a_few_samples_gives_its_model_at_least_one(num_samples, rate):
    clip = StreamedClip(rate)
    clip.append(Chunk("audio_samples", tensors={"samples": np.ones(num_samples, np.float32)}))
    assert 1 <= len(resampled(clip.whole(), RATE).tensors["samples"]) <= num_samples * RATE / rate + 1


def test_a_streamed_clip_has_one_rate_and_a_bounded_length():
    clip = StreamedClip(4000)
    minute = {"samples": np.zeros(60 * 4000, np.float32)}
    with pytest.raises(InvalidInput, match="changes within a clip"):
        clip.append(Chunk("audio_samples", tensors=minute, sample_rate=8000))
    with pytest.raises(TooLarge, match="600 seconds"):
        for _ in range(11):
            clip.append(Chunk("audio_samples", tensors=minute))
