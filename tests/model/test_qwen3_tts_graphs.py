"""Qwen3-TTS on each back end, against its float32 result on the CPU. With a GPU, the static steps are real graphs."""

import asyncio
from collections import Counter

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from graphs import run_on_fake_tensors
from helpers import ACCELERATOR, DEVICE, FLOAT32, assert_same_audio, chain, samples_of
from tiny_tts import LARGE
from tts.configs import write_configs
from voxmesh.core.chunk import Chunk
from voxmesh.core.settings import Settings
from voxmesh.kernels import choose_kernels
from voxmesh.kernels.cuda import backend, fused
from voxmesh.models.qwen3_tts import segments
from voxmesh.models.qwen3_tts.loading import build_worker
from voxmesh.models.qwen3_tts.source import Source
from voxmesh.v1.types_pb2 import EncodedVoice, Options
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.tensors import RandomWeights

TEXT = "The sun is up. We should go now."


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return Source(Checkpoint(str(write_configs(tmp_path_factory.mktemp("tts"), LARGE, "base"))), random_weights=True)


def static():
    kernels = choose_kernels(str(DEVICE), "float32")
    kernels.device, kernels.max_graph_tokens = ACCELERATOR, 24
    return kernels


def voice(num_frames):
    random = np.random.default_rng(num_frames)
    codes = random.integers(LARGE.codebook_size, size=num_frames * LARGE.codebooks)
    return EncodedVoice(speaker_embedding=random.normal(size=64), codes=codes, transcript="It is me.")


async def speak(source, make_kernels, device="cpu", **options):
    """Each voice speaks twice, so that the second reply starts from the stages' caches."""
    settings = Settings(kv_cache_tokens=1024, max_batch_rows=4, max_chunk_frames=5, max_requests=4)
    workers = [build_worker(stage, source, settings, make_kernels()) for stage in ("talker", "vocoder")]
    requests = [Options(encoded_voice=voice(frames), is_whole_text=True, **options) for frames in (0, 3, 41)]
    replies = []
    async with chain(*workers, device=device) as stages:
        for _ in range(2):
            replies += await asyncio.gather(*(stages.run([Chunk("text", text=TEXT)], each) for each in requests))
        await stages.idle()
    return [samples_of(chunks) for chunks, _ in replies]


@pytest.mark.parametrize(
    ("make_kernels", "device", "options", "tolerance"),
    [
        (static, ACCELERATOR, {"seed": 3}, 1e-4),
        (lambda: choose_kernels("cpu", "float16"), "cpu", {"talker": {"temperature": 0}}, 1e-2),
    ],
    ids=["static", "native"],
)
async def test_cloned_voices_and_segments(source, monkeypatch, make_kernels, device, options, tolerance):
    monkeypatch.setattr(segments, "MIN_SEGMENT_BYTES", 10)
    monkeypatch.setattr("voxmesh.models.qwen3_tts.talker.frame_budget", lambda num_tokens: 3 + num_tokens)
    take = RandomWeights.take  # Halving the waveform layers' weights keeps the audio from clipping.
    quiet = "decoder.decoder."
    monkeypatch.setattr(RandomWeights, "take", lambda *given: take(*given) / (2 if given[1].startswith(quiet) else 1))
    expected = await speak(source, lambda: FLOAT32, **options)
    for audio, reference in zip(await speak(source, make_kernels, device, **options), expected, strict=True):
        assert_same_audio(audio, reference, tolerance)


def test_no_captured_step_reads_a_value_back_or_uses_host_memory(source, monkeypatch):
    captured = Counter()

    def capture(step):
        step()
        run_on_fake_tensors(step)
        captured[step.func.__self__.name] += 1
        return step

    monkeypatch.setattr(fused, "launch", lambda *_, **__: None)
    for module in ("kernels.cuda.backend", "kernels.graphs"):  # There are no values to compare.
        monkeypatch.setattr(f"voxmesh.{module}.agrees", lambda *_: True)
    kernels = backend.CudaKernels(torch.device("meta"), torch.bfloat16)
    kernels.max_graph_tokens, kernels.capture = 1, capture
    for stage in ("talker", "vocoder"):
        build_worker(stage, source, Settings(kv_cache_tokens=64, max_batch_rows=1, max_chunk_frames=1), kernels)
    assert set(captured) == {"the talker's prefill", "the talker's frame", "code2wav's chunks of 1 frames"}
