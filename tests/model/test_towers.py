"""Tower-and-decoder models against transformers: real sockets, float32, greedy."""

import asyncio
import json
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import Idefics3ForConditionalGeneration

from helpers import chain
from tiny_towers import SMOL_VLM, clip, picture, reference_tokens, smolvlm_processor, to_file, write_towers
from voxmesh.core.chunk import Chunk
from voxmesh.core.settings import Settings
from voxmesh.errors import InvalidInput
from voxmesh.kernels import choose_kernels
from voxmesh.kernels.cpu.library import Format
from voxmesh.media.audio import decode_audio
from voxmesh.media.pictures import decode_image
from voxmesh.models.gemma3n import towers as gemma3n
from voxmesh.models.minicpm_v.towers import MiniCpmV
from voxmesh.registry import plan_mesh
from voxmesh.registry.loading import load_worker
from voxmesh.stages.declaration import LoadContext
from voxmesh.v1.types_pb2 import Media, Message, Options, Part, Sampling
from voxmesh.weights.checkpoint import Checkpoint

QUESTION = "What is this?"
TOKENS = 8
GREEDY = Options(thinker=Sampling(temperature=0), max_tokens=TOKENS)


def workers_of(folder, dtype="float32", max_batch_tokens=19):
    settings = Settings(thinker=str(folder), device="cpu", dtype=dtype, max_batch_tokens=max_batch_tokens)
    return [load_worker(stage, settings)[0] for stage in ("encoder", "thinker")]


def file_chunk(kind, file, detail=""):
    return Chunk(kind, tensors={"file": np.frombuffer(file, np.uint8)}, detail=detail)


async def answer(stages, *items, question=QUESTION):
    parts = [*(Part(media=Media(kind=item.kind)) for item in items), Part(text=question)]
    chunks, _ = await stages.run([Chunk("prompt", messages=[Message(role="user", parts=parts)]), *items], GREEDY)
    return [token for chunk in chunks for token in chunk.tokens]


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *((family, "audio") for family in ("qwen2_audio", "audioflamingo3", "gemma3n")),
        *((family, "image") for family in ("idefics3", "minicpm_v")),
        pytest.param("gemma3n", "image", marks=pytest.mark.skipif(not find_spec("timm"), reason="needs timm")),
    ],
)
async def test_items_of_different_sizes_equal_transformers_together_alone_and_as_embeddings(family, kind, tmp_path):
    model, processor = write_towers(tmp_path, family)
    if kind == "image":
        files = [picture(*size) for size in ((50, 50), (200, 40), (60, 90), (7, 300))]
    else:  # transformers' Qwen2-Audio drops what lies past one window
        files = [clip(seconds) for seconds in (0.31, 0.72, 2, 1.33 if family == "qwen2_audio" else 4.57)]
    expected = [reference_tokens(model, processor, kind, [file], QUESTION, TOKENS) for file in files]
    assert len(set(map(tuple, expected))) == len(files)
    items = [file_chunk(kind, file) for file in files]
    encoder, thinker = workers_of(tmp_path)
    async with chain(encoder, thinker) as stages:
        assert await asyncio.gather(*(answer(stages, item) for item in items)) == expected
        assert [await answer(stages, item) for item in items] == expected
        assert encoder.gauges()["items_encoded"] == len(files)
        assert await answer(stages, items[0], question="<image> <sound> <|AUDIO|> <|image_pad|> <audio_soft_token>"), (
            "they stay text"
        )
        if kind == "image":  # transformers pads clips to the longest, which changes them
            both = reference_tokens(model, processor, kind, files[1:3], QUESTION, TOKENS)
            assert await answer(stages, *items[1:3]) == both
        await stages.idle()
    async with chain(encoder) as towers:
        embedded = [(await towers.run([item]))[0][0] for item in items]
    good = embedded[0]
    rows = good.tensors["embeddings"]
    bad = {"field 'embeddings': expected rank 2": rows[None], "dimension 'width': expected 32, got 31": rows[:, :31]}
    wrong = [Chunk(good.kind, tensors={**good.tensors, "embeddings": tensor.copy()}) for tensor in bad.values()]
    async with chain(*workers_of(tmp_path)) as stages:
        results = await asyncio.gather(*(answer(stages, item) for item in wrong + embedded), return_exceptions=True)
        assert results[len(bad) :] == expected
        for message, error in zip(bad, results, strict=False):
            assert isinstance(error, InvalidInput) and message in str(error)
        await stages.idle()
    async with chain(workers_of(tmp_path, "float16")[0]) as native:
        [chunk], _ = await native.run([items[0]])
        np.testing.assert_allclose(chunk.tensors["embeddings"], rows, atol=0.05)


def test_minicpms_tower_takes_8_bits_only_with_quantize(tmp_path):
    def format_of(**options):
        context = LoadContext("encoder", [str(tmp_path)], Settings(**options))
        context.backend = choose_kernels("cpu", "auto")
        return MiniCpmV.load(context).model._model._blocks[0].qkv.matrix.format

    write_towers(tmp_path, "minicpm_v")
    assert format_of() in (Format.INT16, Format.FLOAT16, Format.BFLOAT16)
    assert format_of(quantize="int8") == Format.W8A8


async def test_an_image_follows_its_detail_and_is_refused_with_text(tmp_path):
    write_towers(tmp_path, "idefics3")
    image = file_chunk("image", picture(60, 90))
    encoder, _ = load_worker("encoder", Settings(thinker=str(tmp_path), device="cpu", dtype="float32"))
    async with chain(encoder) as stages:
        [default], _ = await stages.run([image])
        [low], _ = await stages.run([replace(image, detail="low")])  # the cache must not answer with the first
        assert default.tensors["tiles"].shape[:2] == (3, 2)
        assert low.tensors["tiles"].shape[:2] == (0, 0)
        with pytest.raises(InvalidInput, match="takes no `text`"):
            await stages.run([replace(image, text="low")])
        await stages.idle()


async def test_gemma3n_takes_a_long_clip_as_several_and_says_that_images_need_timm(tmp_path, monkeypatch):
    write_towers(tmp_path, "gemma3n")
    monkeypatch.setattr(gemma3n, "WINDOW_SECONDS", 4)
    monkeypatch.setattr(gemma3n, "find_spec", lambda _: None)
    config = json.loads((tmp_path / "config.json").read_text()) | {"audio_soft_tokens_per_image": 25}
    (tmp_path / "config.json").write_text(json.dumps(config))
    samples = decode_audio(clip(5.5), 16000)
    whole, *windows = (
        Chunk("audio_samples", tensors={"samples": part}) for part in (samples, *np.split(samples, [64000]))
    )
    async with chain(*workers_of(tmp_path)) as stages:
        assert await answer(stages, whole) == await answer(stages, *windows) != await answer(stages, windows[0])
        with pytest.raises(InvalidInput, match="needs timm"):
            await answer(stages, file_chunk("image", picture(50, 50)))
        with pytest.raises(InvalidInput, match="shorter than 33 ms"):
            await answer(stages, file_chunk("audio", clip(0.02)))


async def test_smolvlm_on_its_real_weights_equals_transformers(tmp_path):
    """Its pictures are scaled to half their usual side, since each tile takes seconds."""
    checkpoint = Checkpoint(SMOL_VLM)
    for file in checkpoint.download_weights().iterdir():
        (tmp_path / file.name).symlink_to(file)
    size = {"size": {"longest_edge": 1024}}
    (tmp_path / "preprocessor_config.json").unlink()
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(checkpoint.json("preprocessor_config.json") | size))
    image = Image.new("RGB", (400, 150), "white")
    ImageDraw.Draw(image).ellipse((30, 20, 140, 130), fill="red")
    file = to_file(image)
    model = Idefics3ForConditionalGeneration.from_pretrained(checkpoint.folder, dtype=torch.float32)
    expected = [
        reference_tokens(model, smolvlm_processor(**size), "image", [file], QUESTION, TOKENS, do_image_splitting=splits)
        for splits in (True, False)
    ]
    async with chain(*workers_of(tmp_path, max_batch_tokens=256)) as stages:
        replies = await asyncio.gather(*(answer(stages, file_chunk("image", file, detail)) for detail in ("", "low")))
        assert stages.actors[0].steps.largest_batch > 1
    assert replies == expected


def test_towers_take_the_encoder_only_in_a_mesh_that_has_their_thinker(tmp_path, caplog):
    def encoder_of(stages=None, **settings):
        return plan_mesh(Settings(**settings), stages)["encoder"].model.name

    (tmp_path / "config.json").write_text('{"model_type": "qwen2_audio"}')
    assert encoder_of(thinker=str(tmp_path)) == encoder_of(model=str(tmp_path)) == "Qwen2-Audio"
    assert encoder_of(thinker=str(tmp_path), only="transcription") == "Whisper"
    (tmp_path / "config.json").unlink()
    assert encoder_of(["encoder"], thinker=str(tmp_path)) == "Whisper" and "runs --ears alone" in caplog.text


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_picture_is_seen_upright_and_on_white(mode):
    image = Image.new("RGBA", (4, 2), (0, 0, 0, 0))
    image.putpixel((0, 0), (0, 0, 0, 255))
    exif = Image.Exif()
    exif[0x0112] = 6  # a phone that was held upright
    seen = np.array(decode_image(to_file(image.convert(mode), exif=exif)))
    assert seen.shape == (4, 2, 3) and seen[0, 1].max() == 0 and np.count_nonzero(seen == 255) == 7 * 3


@pytest.mark.parametrize(
    ("form", "min_side_pixels", "size"),
    [("JPEG", None, (300, 400)), ("JPEG", 150, (150, 200)), ("JPEG", 151, (300, 400)), ("PNG", 150, (300, 400))],
)
def test_a_jpeg_is_decoded_smaller_where_that_leaves_the_needed_side(form, min_side_pixels, size):
    image = Image.new("RGB", (400, 300), "white")
    image.paste("black", (0, 0, 200, 300))
    exif = Image.Exif()
    exif[0x0112] = 6
    seen = decode_image(to_file(image, form, exif=exif), min_side_pixels)
    assert seen.size == size
    assert seen.getpixel((0, 0)) == (0, 0, 0) and seen.getpixel((0, seen.height - 1)) == (255, 255, 255)
