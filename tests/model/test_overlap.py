"""Steps that overlap give what steps taken one at a time give. On a CPU the device only looks asynchronous."""

import asyncio
import threading

import numpy as np
import pytest
import torch

from helpers import ACCELERATOR, chain, eventually, prompt
from tiny_omni import image, request, sound, text, write_chat_model, write_omni
from voxmesh.client import make_options
from voxmesh.core.chunk import Chunk
from voxmesh.core.settings import Settings
from voxmesh.errors import MeshError
from voxmesh.kernels import Kernels, choose_kernels
from voxmesh.kernels.transfer import DeviceRows
from voxmesh.models.causal_lm.loading import load_chat_model
from voxmesh.models.qwen3_omni.loading import build_worker
from voxmesh.models.qwen3_omni.source import Source
from voxmesh.models.qwen3_omni.talker import _prefix_cache_keys
from voxmesh.runtime import steps
from voxmesh.runtime.executor import DeviceExecutor, DeviceLost, StepQueue
from voxmesh.stages.thinker.worker import ThinkerWorker
from voxmesh_services.gateway.routing.events import each


@pytest.fixture(autouse=True)
def always_launch_ahead(monkeypatch):
    monkeypatch.setattr(steps, "LAUNCH_AHEAD_SECONDS", 1000)


@pytest.fixture(scope="module")
def chat_folder(tmp_path_factory):
    model, _ = write_chat_model(folder := tmp_path_factory.mktemp("chat"), "llama")
    model.lm_head.weight[12:] = 0  # with so few likely tokens, replies repeat themselves and drafts are often right
    model.save_pretrained(folder, max_shard_size="100KB")
    return str(folder)


def kernels():
    if ACCELERATOR.type == "cuda":
        return choose_kernels(str(ACCELERATOR), "float32")
    return Kernels(ACCELERATOR, torch.float32)


def on_accelerator(*workers):
    return chain(*workers, executor=DeviceExecutor(str(ACCELERATOR), uses_torch=True))


def thinker(folder, cache_tokens=2048, max_steps_in_flight=2, **settings):
    worker = ThinkerWorker(load_chat_model(folder, kernels(), cache_tokens), Settings(**settings))
    worker.max_steps_in_flight = max_steps_in_flight
    return worker


async def replies(worker, all_options):
    async with on_accelerator(worker) as stage:
        runs = (
            stage.run([prompt("what is " * (1 + n))], make_options(**options)) for n, options in enumerate(all_options)
        )
        results = await asyncio.gather(*runs)
        await stage.idle()
    return [
        ([token for chunk in chunks for token in chunk.tokens], "".join(chunk.text for chunk in chunks), finish.reason)
        for chunks, finish in results
    ]


PLAIN = [{"max_tokens": 30 + 3 * seed, "seed": seed, "temperature": seed % 3 / 2, "top_k": 3} for seed in range(6)]
CHANGES = [
    {"repetition_penalty": 1.5},
    {"frequency_penalty": 0.5},
    {"presence_penalty": 1},
    {"forced_tokens": [5, 6, 7, 5], "logprobs": 0},
    {"logit_bias": {7: 2}},
    {"max_tokens": 1},
]


@pytest.mark.parametrize("speculate", ["off", "ngram"])
@pytest.mark.parametrize("cache_tokens", [2048, 96], ids=["roomy", "preempting"])
async def test_overlapped_tokens_equal_those_of_one_step_at_a_time(chat_folder, speculate, cache_tokens):
    all_options = PLAIN + [plain | change for plain, change in zip(PLAIN, CHANGES, strict=True)]
    all_options = [options | {"max_tokens": min(options["max_tokens"], 40)} for options in all_options]
    expected = await replies(thinker(chat_folder, max_steps_in_flight=1, speculate="off"), all_options)
    worker = thinker(chat_folder, cache_tokens, speculate=speculate, max_batch_tokens=24)
    assert await replies(worker, all_options) == expected
    gauges = worker.gauges()
    assert gauges["steps_overlapped"] > 20 and bool(gauges["preemptions"]) == (cache_tokens == 96)


async def test_plain_decoding_launches_each_step_before_the_last_is_read(chat_folder):
    worker, launched, read = thinker(chat_folder, speculate="off"), threading.Semaphore(0), []
    download = worker._model.kernels.download

    def late_download(tokens):
        wait, index = download(tokens), len(read)
        read.append(False)
        if index > 1:  # the first has nothing behind it, and the second may have
            launched.release()

        def wait_for_next_launch():
            assert index in (0, 19) or launched.acquire(timeout=30), "the next step waited for this one"
            read[index] = True
            return wait()

        return wait_for_next_launch

    expected = await replies(thinker(chat_folder, max_steps_in_flight=1), [PLAIN[1] | {"max_tokens": 20}])
    worker._model.kernels.download = late_download
    assert await replies(worker, [PLAIN[1] | {"max_tokens": 20}]) == expected and read == [True] * 20


@pytest.mark.parametrize("speculate", ["off", "ngram"])
async def test_a_stop_or_a_cancel_during_the_step_in_flight_loses_and_repeats_nothing(chat_folder, speculate):
    whole = await replies(thinker(chat_folder, max_steps_in_flight=1), PLAIN)
    stopping = [options | {"stop": text[-12:-4]} for options, (_, text, _) in zip(PLAIN, whole, strict=True)]
    expected = await replies(thinker(chat_folder, max_steps_in_flight=1), stopping)
    assert {reason for _, _, reason in expected} == {"stop"}
    worker = thinker(chat_folder, 128, speculate=speculate)
    async with on_accelerator(worker) as stage:

        async def hang_up(after_steps):
            first = worker.gauges()["steps_overlapped"]
            with stage.caller.open(stage.route, make_options(max_tokens=90, ignore_eos=True)) as call:
                await anext(call.exchange(each([prompt("what is")])))
                await eventually(lambda: worker.gauges()["steps_overlapped"] > first + after_steps or call.finishes)

        for after_steps in range(4):
            await hang_up(after_steps)
        await stage.idle()
    assert await replies(worker, stopping) == expected


async def test_a_failed_step_ends_its_own_requests_and_not_those_launched_behind_it(chat_folder):
    worker = thinker(chat_folder, speculate="off")
    [(expected, _, _)] = await replies(worker, PLAIN[:1])
    download, is_failing, go_on = worker._model.kernels.download, threading.Event(), threading.Event()

    def fail():
        is_failing.set()
        go_on.wait()
        raise RuntimeError("boom")

    downloads = iter([download, lambda _: fail])
    worker._model.kernels.download = lambda tokens: next(downloads, download)(tokens)
    async with on_accelerator(worker) as stage:
        victim = asyncio.create_task(stage.run([prompt("this")], make_options(max_tokens=2)))
        await eventually(is_failing.is_set)
        bystander = asyncio.create_task(stage.run([prompt("what is ")], make_options(**PLAIN[0])))
        await eventually(lambda: len(stage.actors[0].steps.in_flight) == 2)
        go_on.set()
        with pytest.raises(MeshError, match="boom"):
            await victim
        assert [token for chunk in (await bystander)[0] for token in chunk.tokens] == expected
        await stage.idle()


async def test_a_stage_whose_device_is_lost_stops_so_that_its_requests_resume_elsewhere(chat_folder, monkeypatch):
    worker = thinker(chat_folder)
    worker.launch = lambda rows: 1 / 0
    monkeypatch.setattr(StepQueue, "_device_error", lambda _: DeviceLost("gone"))
    with pytest.raises(AssertionError, match="gone"):  # the chain's check of how its actors ended
        async with on_accelerator(worker) as stage:
            with pytest.raises(MeshError, match=r"shutting down|out of reach"):
                await stage.run([prompt("this")])


@pytest.mark.parametrize("endless", [True, False], ids=["to its limit", "to its end"])
async def test_frames_made_several_to_a_launch_equal_those_made_one_by_one(tmp_path, endless):
    folder, launched = write_omni(tmp_path, "a", endless=endless), []

    async def speak(run, kernels, cache_tokens):
        settings = Settings(model=str(folder), kv_cache_tokens=cache_tokens)
        worker = build_worker("talker", Source(settings), settings, kernels)
        launch = worker.launch
        worker.launch = lambda rows: launched.extend(len(row.text_tokens) for row in rows) or launch(rows)
        async with run(worker) as stage:

            async def text():
                for token in range(20, 40):
                    yield Chunk("tokens", tokens=[token])
                    await asyncio.sleep(0.002)

            worker._frame_seconds = 0.08  # as published, so that a listener soon has audio in hand
            results = await asyncio.gather(
                *(stage.run(text(), make_options(seed=n, max_frames=60 + n)) for n in range(5))
            )
            await stage.idle()
        codes = [[chunk.tensors["codes"] for chunk in chunks] for chunks, _ in results]
        return [np.concatenate(chunks).tolist() for chunks in codes], [list(map(len, chunks)) for chunks in codes]

    expected, _ = await speak(chain, choose_kernels("cpu", "float32"), 1024)
    for cache_tokens in (1024, 160):
        codes, sizes = await speak(on_accelerator, kernels(), cache_tokens)
        assert codes == expected
        assert all(chunks[0] == 1 for chunks in sizes) and max(map(max, sizes)) >= 4 and max(launched) == 4
    assert endless or any(len(frames) < 60 for frames in expected)


async def test_hidden_states_stay_on_the_device_within_a_process_and_give_the_same_codes(tmp_path):
    settings = Settings(model=str(write_omni(tmp_path, "a", endless=True)), kv_cache_tokens=2048, max_batch_tokens=24)
    options = make_options(temperature=0, talker={"temperature": 0}, max_tokens=6, max_frames=8)
    # The pictures have one size, so the talker gets the same tokens and positions for each.
    questions = [request(text("what"), image(90, 60, seed), text("is"), sound(1.2))[1] for seed in (0, 0, 1)]

    async def speak(in_process):
        stages = ("encoder", "thinker", "talker")
        *_, talker = workers = [build_worker(stage, Source(settings), settings, kernels()) for stage in stages]
        received, accept = [], talker.accept
        talker.accept = lambda job, chunk: received.append(chunk) or accept(job, chunk)
        executor = DeviceExecutor(str(ACCELERATOR), uses_torch=True)
        async with chain(*workers, executor=executor, in_process=in_process) as mesh:
            replies = [(await mesh.run(question, options))[0] for question in questions]
            await mesh.idle()
        codes = [np.concatenate([chunk.tensors["codes"] for chunk in chunks]).tolist() for chunks in replies]
        return codes, [chunk.tensors for chunk in received if chunk.kind == "context"]

    expected, host_contexts = await speak(in_process=False)
    codes, contexts = await speak(in_process=True)
    assert codes == expected and codes[0] != codes[2]
    for context, host_context in zip(contexts, host_contexts, strict=True):
        assert isinstance(context["hidden"], DeviceRows)
        np.testing.assert_allclose(context["hidden"].tensor.cpu(), host_context["hidden"], atol=1e-5)
    first, again, other = map(_prefix_cache_keys, contexts)
    assert first == again and first[0] != other[0]
