"""The audio towers that run through the graph runner, against transformers."""

import numpy as np
import pytest
import torch
from transformers import Qwen3OmniMoeAudioEncoderConfig, WhisperConfig
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import Qwen3OmniMoeAudioEncoder
from transformers.models.whisper import modeling_whisper

from graphs import run_on_fake_tensors, taped
from helpers import DEVICE
from tiny_thinkers import randomize
from voxmesh.kernels import Kernels, choose_kernels
from voxmesh.models.qwen3_omni import audio
from voxmesh.models.whisper.encoder import WhisperEncoder
from voxmesh.models.whisper.padding import all_frames
from voxmesh.runtime.time_slicing import run_to_end

SIZES = {"num_mel_bins": 20, "d_model": 16, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
# In mel frames: every remainder of a token, and each side of a chunk's end and of a window's.
LENGTHS = [*range(1, 18), *range(95, 110), 199, 200, 201, 250, 299]


@pytest.fixture(scope="module")
def omni():
    config = Qwen3OmniMoeAudioEncoderConfig(
        **SIZES, downsample_hidden_size=4, output_dim=12, n_window=50, n_window_infer=200
    )
    return randomize(Qwen3OmniMoeAudioEncoder(config)).eval()


@pytest.fixture(scope="module")
def whisper():
    return randomize(modeling_whisper.WhisperEncoder(WhisperConfig(**SIZES, max_source_positions=30))).eval()


def build(tower, module, kernels):
    weights = module.state_dict()
    return tower(lambda name, *shape: weights[name].view(shape), kernels, module.config)


def recording():
    kernels = choose_kernels(str(DEVICE), "float32")
    kernels.max_graph_tokens = 1
    if DEVICE.type == "cpu":
        kernels.capture = taped
    return kernels


@pytest.mark.parametrize("make_kernels", [recording, lambda: choose_kernels("cpu", "float32")], ids=["graphs", "cpu"])
@torch.inference_mode()
def test_clips_of_any_length_equal_transformers_alone_and_together(omni, make_kernels, monkeypatch):
    monkeypatch.setattr(audio, "PASS_CHUNKS", 8)
    tower = build(audio.AudioTower, omni, make_kernels())
    rng = np.random.default_rng(0)
    clips = [rng.standard_normal((length, 20), np.float32) for length in [*rng.permutation(LENGTHS), 901]]
    for clip, batched in zip(clips, tower(clips), strict=True):
        expected = omni(torch.from_numpy(clip.T), feature_lens=torch.tensor([len(clip)])).last_hidden_state
        for actual in (batched, *tower([clip])):
            np.testing.assert_allclose(actual, expected.numpy(), atol=1e-4, strict=True)


@torch.inference_mode()
def test_on_a_cpu_the_blocks_see_no_padding(omni):
    tower = build(audio.AudioTower, omni, choose_kernels("cpu", "float32"))
    project, seen = tower._blocks[0].qkv, []
    tower._blocks[0].qkv = lambda x: seen.append(len(x)) or project(x)
    outputs = tower([np.ones((length, 20), np.float32) for length in (9, 120, 57)])
    assert seen == [sum(map(len, outputs))]


@torch.inference_mode()
def test_whispers_encoder_replays_a_whole_window(whisper):
    tower = build(WhisperEncoder, whisper, recording())
    tower._blocks = None  # a replay runs none of the Python
    for features in torch.randn(2, 20, 60):
        actual = run_to_end(tower(features.to(DEVICE), all_frames(30)))
        torch.testing.assert_close(actual.cpu(), whisper(features[None]).last_hidden_state[0], atol=1e-4, rtol=0)


def test_neither_tower_reads_a_value_back_or_uses_host_memory(omni, whisper, monkeypatch):
    captured = []

    def capture(step):
        run_on_fake_tensors(step)
        captured.append(step.func.__self__.name)
        return step

    monkeypatch.setattr(audio, "PASS_CHUNKS", 2)
    monkeypatch.setattr("voxmesh.kernels.graphs.agrees", lambda *_: True)  # there are no values to compare
    kernels = Kernels(torch.device("meta"), torch.float16)
    kernels.max_graph_tokens = 1
    kernels.capture = capture
    build(audio.AudioTower, omni, kernels)
    build(WhisperEncoder, whisper, kernels)
    assert captured == ["the audio tower"] * 2 + ["Whisper's encoder"]
