"""A thinker with a damaged checkpoint does not start, and says why."""

import re
import shutil

import pytest
import torch

from helpers import FLOAT32
from tiny_thinkers import write_thinker
from voxmesh.chat.template import ChatTemplate
from voxmesh.core.settings import Settings
from voxmesh.engine.slow_path import TransformersModel
from voxmesh.errors import StartupError
from voxmesh.kernels import choose_kernels
from voxmesh.models.causal_lm.loading import load_chat_model
from voxmesh.stages.thinker.worker import ThinkerWorker
from voxmesh.weights.checkpoint import Checkpoint


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    model, _ = write_thinker(folder, "qwen3", intermediate_size=64)
    return folder, model


def test_a_truncated_file_is_named(intact, tmp_path):
    shutil.copytree(intact[0], tmp_path, dirs_exist_ok=True)
    files = [*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"]
    assert {"tokenizer.json", "tokenizer_config.json", "generation_config.json"} < {file.name for file in files}
    for file in files:
        whole = file.read_bytes()
        file.write_bytes(whole[: len(whole) // 2])
        name = re.escape(file.name) if file.suffix == ".json" else "the chat template of"
        with pytest.raises(StartupError, match=name):
            load_chat_model(str(tmp_path), FLOAT32, 512)
        file.write_bytes(whole)


@pytest.fixture(
    scope="module", params=["model.layers.0.input_layernorm", "model.layers.2.post_attention_layernorm", "model.norm"]
)
def overflowing(intact, request, tmp_path_factory):
    """The weights are all finite, so only running them shows the fault."""
    folder = shutil.copytree(intact[0], tmp_path_factory.mktemp("overflowing"), dirs_exist_ok=True)
    model = intact[1]
    name = f"{request.param}.weight"
    weights = model.state_dict() | {name: torch.full_like(model.state_dict()[name], 3e38)}
    model.save_pretrained(folder, state_dict=weights, max_shard_size="2MB")
    return str(folder)


@pytest.mark.parametrize("back_end", ["reference", "transformers", "native", "int8", "int4"])
def test_the_warm_up_refuses_a_model_that_computes_nan(overflowing, back_end):
    if back_end == "transformers":
        model = TransformersModel(Checkpoint(overflowing), ChatTemplate(Checkpoint(overflowing)), FLOAT32, 512)
    else:
        quantize = back_end if back_end.startswith("int") else None
        kernels = FLOAT32 if back_end == "reference" else choose_kernels("cpu", "auto", quantize)
        model = load_chat_model(overflowing, kernels, 512)
    with pytest.raises(StartupError, match=f"{re.escape(overflowing)} computes NaN"):
        ThinkerWorker(model, Settings()).warm_up()
