"""A truncated file, or a weight that is NaN or infinite, stops the start with an error that names it."""

import re
import shutil
from contextlib import contextmanager

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file

from helpers import FLOAT32, VOICES
from quantizers import write_quantized
from tiny_omni import make_tokenizer, write_chat_model, write_omni
from tiny_towers import write_towers
from voxmesh.core.settings import Settings
from voxmesh.errors import StartupError
from voxmesh.models.kokoro.files import KokoroFiles
from voxmesh.models.kokoro.layers import OnnxWeights
from voxmesh.models.piper.checkpoint import locate
from voxmesh.registry.loading import load_worker
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.tensors import check_finite


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The options that choose each model. The first names its folder."""
    from transformers import GPT2Config, GPT2LMHeadModel

    root = tmp_path_factory.mktemp("models")
    write_omni(root / "omni", "a")
    write_chat_model(root / "moe", "qwen3_moe", hidden_size=128, moe_intermediate_size=64, head_dim=32)
    write_towers(root / "gemma3n", "gemma3n")
    vocab_size = len(make_tokenizer(1))
    GPT2LMHeadModel(GPT2Config(vocab_size=vocab_size, n_embd=8, n_layer=1, n_head=1)).save_pretrained(root / "gpt2")
    for pattern in ("tokenizer*", "chat_template*"):
        for path in (root / "moe").glob(pattern):
            shutil.copy(path, root / "gpt2")
    shutil.copytree(Checkpoint("openai/whisper-tiny").download_weights(), root / "whisper")
    return {
        "omni": {"model": root / "omni"},
        "moe": {"thinker": root / "moe", "quantize": "int4"},
        "fp8": {"thinker": write_quantized(root / "moe", "FP8")[0]},
        "gpt2": {"thinker": root / "gpt2"},
        "gemma3n": {"thinker": root / "gemma3n"},
        "whisper": {"ears": root / "whisper"},
    }


def load(stage, options):
    load_worker(
        stage, Settings(device="cpu", kv_cache_tokens=64, **{key: str(value) for key, value in options.items()})
    )


@contextmanager
def restored(path):
    original = path.read_bytes()
    try:
        yield original
    finally:
        path.write_bytes(original)


@pytest.mark.parametrize(
    ("model", "stage", "patterns"),
    [
        ("moe", "thinker", "config.json tokenizer.json tokenizer_config.json generation_config.json *.index.json"),
        ("moe", "thinker", "*.safetensors"),
        ("gpt2", "thinker", "config.json tokenizer.json generation_config.json model.safetensors"),
        ("omni", "encoder", "config.json preprocessor_config.json *.index.json"),
        ("omni", "talker", "tokenizer.json"),
        ("gemma3n", "encoder", "processor_config.json model.safetensors"),
        ("whisper", "encoder", "config.json tokenizer.json preprocessor_config.json generation_config.json"),
    ],
)
def test_a_truncated_file_is_named(models, model, stage, patterns):
    folder, *_ = models[model].values()
    for path in (min(folder.glob(pattern)) for pattern in patterns.split()):
        with restored(path) as original, pytest.raises(StartupError, match=rf"{folder}(/|: ){path.name}"):
            path.write_bytes(original[:-20])
            load(stage, models[model])


@pytest.mark.parametrize(
    ("model", "stage", "pattern", "value"),
    [
        ("moe", "thinker", r"experts\.1\.down_proj", torch.nan),
        ("moe", "thinker", "embed_tokens", -torch.inf),
        ("fp8", "thinker", r"q_proj\.weight$", torch.nan),
        ("fp8", "thinker", "weight_scale", torch.inf),
        ("gpt2", "thinker", "wpe", torch.nan),
        ("gemma3n", "thinker", "embed_tokens_per_layer", torch.nan),
        ("gemma3n", "encoder", r"audio_tower.*weight", torch.nan),
        ("omni", "encoder", "visual.pos_embed", torch.nan),
        ("omni", "talker", "code_predictor.*codec_embedding", torch.inf),
        ("omni", "vocoder", "code_embedding", torch.nan),
    ],
)
def test_one_weight_that_is_not_finite_is_found(models, model, stage, pattern, value):
    folder, *_ = models[model].values()
    shards = sorted(folder.glob("*.safetensors"))
    path, name = next((path, name) for path in shards for name in load_file(path) if re.search(pattern, name))
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensors[name].view(-1)[-1] = torch.tensor(value)
    with restored(path), pytest.raises(StartupError, match=f"{folder} is damaged: the tensor .* holds NaN or infinity"):
        save_file(tensors, path, {"format": "pt"})
        load(stage, models[model])


def test_finite_weights_whose_sum_overflows_are_accepted():
    weights = torch.full((8,), 60_000, dtype=torch.float16)
    assert check_finite(weights, "weight", "model") is weights


def test_a_damaged_piper_voice_is_named(tmp_path):
    graph, config = map(shutil.copy, locate(VOICES[0]), (tmp_path / "voice.onnx", tmp_path / "voice.onnx.json"))
    for path in (graph, config):
        with restored(path) as original, pytest.raises(StartupError, match=f"{path} is"):
            path.write_bytes(original[:1000])
            load_worker("talker", Settings(voice=[str(graph)], device="cpu"))
    model = onnx.load(graph)
    bias = next(tensor for tensor in model.graph.initializer if tensor.name == "dec.conv_pre.bias")
    bias.raw_data = bias.raw_data[:-4] + np.float32("nan").tobytes()
    onnx.save(model, graph)
    with pytest.raises(StartupError, match=f"{graph} is damaged: the tensor {bias.name}"):
        load_worker("vocoder", Settings(voice=[str(graph)], device="cpu"))


def test_damaged_kokoro_files_are_named(tmp_path):
    (tmp_path / "voices").mkdir()
    (tmp_path / "voices/af_own.bin").touch()
    (tmp_path / "tokenizer.json").write_text('{"model": {"vocab": {')
    with pytest.raises(StartupError, match=r"tokenizer\.json is not valid JSON"):
        KokoroFiles([str(tmp_path / "voices/af_own.bin")]).vocabulary()
    weight = onnx.numpy_helper.from_array(np.float32([1, np.inf]), "weight")
    node = onnx.helper.make_node("Add", ["x", "weight"], ["y"], "add")
    data = onnx.helper.make_model(onnx.helper.make_graph([node], "graph", [], [], [weight])).SerializeToString()
    path = tmp_path / "model.onnx"
    for length, problem in ((len(data), "damaged: the tensor weight"), (20, "damaged"), (0, "not Kokoro")):
        path.write_bytes(data[:length])
        with pytest.raises(StartupError, match=f"{path} is {problem}"):
            OnnxWeights(path, FLOAT32).weights("add")
