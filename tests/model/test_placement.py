"""Which GPU each stage takes and how much of it, for the published model on cards that are only described."""

import pytest
import torch
from transformers import Qwen3OmniMoeConfig

from helpers import ROOT
from voxmesh.core.settings import STAGES, Settings
from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels
from voxmesh.layers.decoder import _cache_bytes
from voxmesh.models.qwen3_omni import loading as qwen3_omni
from voxmesh.models.qwen3_omni.memory import GIB, WORKING_BYTES, check_fit
from voxmesh.registry import loading
from voxmesh.registry.loading import devices_of, load_worker

PUBLISHED = ROOT / "benchmarks/qwen3-omni-30b"
CONFIG = Qwen3OmniMoeConfig.from_pretrained(PUBLISHED)
THINKER_TOKEN_BYTES = 48 * 2 * 4 * 128 * 2


@pytest.fixture
def card(monkeypatch):
    def describe(free_gib, total_gib, dtype=torch.bfloat16):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (int(free_gib * GIB), int(total_gib * GIB)))
        return Kernels(torch.device("cuda:0"), dtype)

    return describe


def test_stages_take_their_own_device_and_ranks_the_next_ones():
    settings = Settings(device="cuda", devices="thinker=cuda:1,encoder=cpu", tensor_parallel=2)
    places = [devices_of(stage, settings) for stage in STAGES]
    assert places == [["cpu"], ["cuda:1", "cuda:2"], ["cuda:0"], ["cuda:0"]]


def test_the_whole_model_fits_80_gb_and_caches_take_only_what_is_free(card):
    check_fit("thinker", STAGES, CONFIG, thinker := card(78, 79))
    check_fit("talker", STAGES, CONFIG, talker := card(78, 79))
    planned = _cache_bytes(thinker)
    assert planned // THINKER_TOKEN_BYTES > 32_768
    assert planned + _cache_bytes(talker) < 79 * GIB - 2 * 35_259_818_545 - len(STAGES) * GIB
    card(5, 79)  # another program has taken some of it
    assert _cache_bytes(thinker) == 5 * GIB - len(STAGES) * WORKING_BYTES < planned


@pytest.mark.parametrize("memory", [(47, 47), (40, 79), (79, 79, torch.float32)])
def test_a_card_that_is_too_small_or_too_full_is_refused_with_the_settings_to_change(card, memory):
    with pytest.raises(StartupError, match=r"will not fit.*thinker \d+.*--dtype.*--devices.*--tensor-parallel"):
        check_fit("thinker", STAGES, CONFIG, card(*memory))


def test_two_48_gb_cards_hold_it_once_the_thinker_is_split(card, monkeypatch):
    monkeypatch.setattr(loading, "_kernels", lambda *_: card(47, 47))
    monkeypatch.setattr(qwen3_omni, "build_worker", lambda stage, source, settings, kernels, ranks: kernels)
    settings = Settings(model=str(PUBLISHED), device="cuda", devices="encoder=cuda:1", tensor_parallel=2)
    assert load_worker("talker", settings, STAGES)[0].cache_plan[1] == 3 * WORKING_BYTES
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(StartupError, match="--tensor-parallel 2 needs cuda:0, cuda:1, but there are 1 GPUs"):
        load_worker("thinker", settings, STAGES)


def test_running_out_of_memory_while_loading_names_the_settings(card, monkeypatch):
    def build(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(loading, "_kernels", lambda *_: card(79, 79))
    monkeypatch.setattr(qwen3_omni, "build_worker", build)
    with pytest.raises(StartupError, match=r"cuda:0 ran out of memory while the talker loaded.*--kv-cache-tokens"):
        load_worker("talker", Settings(model=str(PUBLISHED), device="cuda"))
