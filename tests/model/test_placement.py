"""Which GPU each stage takes and how much of it, for the published model on cards that are only described."""

import gc
import re
import shlex

import pytest
import torch
from click.testing import CliRunner
from ruamel.yaml import YAML

from helpers import ROOT
from tiny_omni import write_omni
from tiny_qwen3_5 import write_qwen3_5
from voxmesh.core.settings import STAGES, Settings
from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels
from voxmesh.layers.decoder import _free_gpu_bytes
from voxmesh.models.qwen3_omni import loading as qwen3_omni
from voxmesh.models.qwen3_omni.memory import stage_size
from voxmesh.registry import loading
from voxmesh.registry.devices import devices_of
from voxmesh.registry.loading import load_worker
from voxmesh.registry.memory_plan import plan_cards
from voxmesh.runtime.executor import DeviceExecutor
from voxmesh.scheduling import memory as memory_policy
from voxmesh.scheduling.memory import CONTEXT_BYTES, GIB, WORKING_BYTES
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh_services.cli.doctor import doctor
from voxmesh_services.cli.plan import plan

PUBLISHED = ROOT / "benchmarks/qwen3-omni-30b"
HUB_NAME = "Qwen/Qwen3-Omni-30B-A3B-Instruct"
THINKER_TOKEN_BYTES = (48 * 2 * 4 * 128 + 2048) * 2
# By the GB on its box, the usable GiB of the smallest such card: a T4, an RTX 5090, an L40 and an H100.
USABLE_GIB = {16: 14.5, 32: 31.3, 48: 44.4, 80: 79.1}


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


@pytest.fixture
def cache_budget(card, monkeypatch):
    """Return the cache budget that a stage's loader is given."""

    def load(stage, memory, executor=None, **settings):
        monkeypatch.setattr(loading, "_kernels", lambda *_: card(*memory))
        monkeypatch.setattr(qwen3_omni, "build_worker", lambda stage, source, settings, kernels, ranks, budget: budget)
        return load_worker(stage, Settings(model=str(PUBLISHED), device="cuda", **settings), STAGES, executor=executor)[
            0
        ]

    return load


def run_plan(gigabytes, *arguments):
    arguments = [str(PUBLISHED) if argument == HUB_NAME else argument for argument in arguments]
    return CliRunner().invoke(plan, [*arguments, f"--card-gib={USABLE_GIB[gigabytes]}"])


def test_every_documented_command_fits_the_cards_that_it_names():
    pages = "".join(
        page.read_text() for page in (ROOT / "docs/gpu.md", ROOT / "docs/qwen3-omni.md", ROOT / "README.md")
    )
    commands = re.findall(rf"^voxmesh serve ({HUB_NAME} .*--device.*)", pages, re.MULTILINE)
    assert len(commands) >= 4
    for command in commands:
        result = run_plan(int(re.search(r"#.* (\d+) GB", command)[1]), *shlex.split(command, comments=True))
        assert result.exit_code == 0, command + result.output


def test_every_gpu_profile_of_the_chart_fits_the_cards_that_it_names():
    def flags(name, stage="thinker"):
        values = YAML().load(ROOT / f"deploy/helm/voxmesh/values-{name}.yaml")
        options = values.get("stages", {}).get(stage, {}).get("options", {})
        return [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]

    apart = ["--devices=encoder=cpu,talker=cpu,vocoder=cpu"]
    assert run_plan(80, HUB_NAME, *flags("one-gpu")).exit_code == 0
    assert run_plan(80, HUB_NAME, "--kv-cache-tokens=32768").exit_code == 0  # as the released profile has it
    assert run_plan(80, HUB_NAME, *flags("one-gpu"), *flags("fp8")).exit_code == 0
    assert run_plan(48, HUB_NAME, *flags("one-gpu"), *flags("int4")).exit_code == 0
    assert run_plan(80, HUB_NAME, *flags("qwen3-omni"), *apart).exit_code == 0
    assert run_plan(48, HUB_NAME, *flags("tensor-parallel"), *apart).exit_code == 0
    others = "--devices=thinker=cpu,encoder=cuda:1,talker=cuda:2"
    assert run_plan(16, HUB_NAME, others).exit_code == 0


def planned_overheads(card_gib, **options):
    cards = plan_cards(Settings(model=str(PUBLISHED), **options), int(card_gib * GIB))
    return {memory.stage: memory.overhead_bytes for memory in cards["cuda:0"].stages}


def test_the_plan_counts_what_grows_with_a_large_cards_defaults():
    small, large = planned_overheads(16), planned_overheads(140)
    by_hand = {"max_batch_tokens": 2048, "max_batch_rows": 256, "max_requests": 512, "max_conversations": 256}
    assert large == planned_overheads(16, **by_hand)
    assert all(large[stage] > small[stage] for stage in ("thinker", "talker", "vocoder"))


def test_the_plan_counts_all_that_the_vocoder_holds_for_its_requests(tmp_path):
    def live_bytes():
        gc.collect()
        storages = (value.untyped_storage() for value in gc.get_objects() if type(value) is torch.Tensor)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def held_and_planned(**limits):
        settings = Settings(model=model, device="cpu", dtype="float32", **limits)
        before = live_bytes()
        workers.append(load_worker("vocoder", settings)[0])
        return live_bytes() - before, stage_size("vocoder", Checkpoint(model), settings).buffers * 4

    model, workers = str(write_omni(tmp_path, "a")), []
    few, many = held_and_planned(max_requests=1), held_and_planned(max_requests=300, max_conversations=100)
    assert many[0] - few[0] == pytest.approx(many[1] - few[1], rel=0.01)


def test_stages_in_one_process_pay_for_one_context():
    apart, joined = planned_overheads(80, share_process="off"), planned_overheads(80)
    assert joined == apart | {"vocoder": apart["vocoder"] - CONTEXT_BYTES}
    assert planned_overheads(80, replicas="talker=2") == apart
    with pytest.raises(StartupError, match="need the same device"):
        planned_overheads(80, share_process="talker,vocoder", devices="talker=cuda:1")


def test_with_no_flags_an_80_gb_card_holds_the_whole_context():
    thinker_tokens = re.search(r"thinker.* ([\d,]+)\n", run_plan(80, HUB_NAME).output)[1]
    assert int(thinker_tokens.replace(",", "")) >= 32_768


def test_a_plan_that_does_not_fit_says_so():
    result = run_plan(48, HUB_NAME, "--tensor-parallel=2")
    assert result.exit_code == 1 and "cuda:0: does not fit" in result.output and "cuda:1: fits" in result.output


def test_a_cache_leaves_room_for_the_mtp_head_and_all_that_is_paged_beside_it(tmp_path, monkeypatch):
    budget = 24 * 2**20
    write_qwen3_5(tmp_path, "Qwen3_5Moe")
    monkeypatch.setattr(memory_policy, "CPU_CACHE_BYTES", budget)
    settings = Settings(thinker=str(tmp_path), device="cpu", dtype="float32", speculate="mtp", only="text")
    model = load_worker("thinker", settings)[0]._model
    held = sum(cache.nbytes for cache in (*model.decoder.caches, *model.mtp._decoder.caches, model.mtp._hidden))
    assert held == pytest.approx(budget, rel=0.02)
    [memory] = plan_cards(settings.model_copy(update={"device": "cuda"}))["cuda:0"].stages
    assert memory.token_bytes * model.num_blocks * 16 == pytest.approx(held, rel=0.02)


def test_the_doctor_checks_the_kernels(monkeypatch):
    result = CliRunner().invoke(doctor, ["--device=cpu"])
    assert result.exit_code == 0 and result.output.count("ok: cpu") == 3 and "GiB free" in result.output
    monkeypatch.setattr("voxmesh.kernels.cpu.backend.NativeKernels.stack", lambda *_: lambda x, *_: x)
    result = CliRunner().invoke(doctor, ["--device=cpu"])
    assert result.exit_code == 1 and "FAILED" in result.output


def cache_bytes(budget):
    return budget.usable_bytes(_free_gpu_bytes(torch.device("cuda:0"), reserved_bytes=0))


def test_the_stages_of_a_process_get_their_budgets_from_the_plan_of_its_executor(cache_budget):
    executor = DeviceExecutor()
    cache_budget("vocoder", (78, 79), executor)
    first_plan = executor.memory_plan
    assert [memory.stage for memory in first_plan.stages] == list(STAGES)
    assert cache_budget("talker", (78, 79), executor) == cache_budget("talker", (78, 79))
    assert executor.memory_plan is first_plan


def test_the_whole_model_fits_80_gb_and_caches_take_only_what_is_free(card, cache_budget):
    thinker, talker = (cache_budget(stage, (78, 79)) for stage in ("thinker", "talker"))
    planned = cache_bytes(thinker)
    assert planned // THINKER_TOKEN_BYTES > 32_768
    assert planned + cache_bytes(talker) < 79 * GIB - 2 * 35_259_818_545 - len(STAGES) * GIB
    card(5, 79)  # another program has taken some of it
    assert cache_bytes(thinker) == 5 * GIB - len(STAGES) * WORKING_BYTES < planned


@pytest.mark.parametrize("memory", [(47, 47), (40, 79), (79, 79, torch.float32)])
def test_a_card_that_is_too_small_or_too_full_is_refused_with_the_settings_to_change(cache_budget, memory):
    with pytest.raises(StartupError, match=r"will not fit.*thinker \d+.*--dtype.*--devices.*--tensor-parallel"):
        cache_budget("thinker", memory)


def test_ranks_count_on_their_own_cards_and_need_as_many(cache_budget, monkeypatch):
    split = {"devices": "encoder=cuda:1", "tensor_parallel": 2}
    assert cache_budget("talker", (47, 47), **split).headroom_bytes == 3 * WORKING_BYTES
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(StartupError, match="--tensor-parallel 2 needs cuda:0, cuda:1, but there are 1 GPUs"):
        cache_budget("thinker", (47, 47), **split)


def test_running_out_of_memory_while_loading_names_the_settings(card, monkeypatch):
    def build(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(loading, "_kernels", lambda *_: card(79, 79))
    monkeypatch.setattr(qwen3_omni, "build_worker", build)
    with pytest.raises(StartupError, match=r"cuda:0 ran out of memory while the talker loaded.*--kv-cache-tokens"):
        load_worker("talker", Settings(model=str(PUBLISHED), device="cuda"))
