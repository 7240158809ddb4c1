"""Ways to run a stage or a mesh, and to make input for it."""

import asyncio
import http.client
import io
import json
import os
import time
import urllib.request
from contextlib import asynccontextmanager
from pathlib import Path

import av
import numpy as np
import openai
import psutil
import soxr
import torch
from prometheus_client.parser import text_string_to_metric_families

from voxmesh import Client
from voxmesh.core.chunk import Chunk
from voxmesh.core.settings import Settings
from voxmesh.errors import Cancelled
from voxmesh.kernels import choose_kernels
from voxmesh.runtime.actor import Actor
from voxmesh.runtime.executor import DeviceExecutor
from voxmesh.transport.call import Caller, Hop
from voxmesh.transport.stage import InProcessLinks, StageTransport
from voxmesh.v1.types_pb2 import Message, Options, Part
from voxmesh_services.gateway.routing.events import each
from voxmesh_services.launch.launcher import Launcher

ROOT = Path(__file__).parents[2]
QUESTION = ROOT / "examples/question.wav"
VOICES_V1 = ROOT / "tests/support/voices_v1"  # a --voices-dir of format version 1
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOICES = ["en_US-ljspeech-medium", "en_US-john-medium"]
KOKORO_VOICES = ROOT / ".tools-kokoro/voices"  # from install_tools.sh
TURN_MODEL = ROOT / ".tools-turn/smart-turn-v3.2-cpu.onnx"  # the same
FLOAT32 = choose_kernels("cpu", "float32")
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")  # for the CUDA back end's tests
# The runtime treats it as a GPU: it overlaps steps, keeps tokens on it, and makes several frames in a launch.
ACCELERATOR = DEVICE if DEVICE.type == "cuda" else torch.device("cpu", 1)
if DEVICE.type == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")  # it must be set before transformers imports Triton


def launch(*stages, **settings):
    """Admission is off unless asked for, since it follows the machine's speed."""
    defaults = {"http_port": 0, "grpc_port": 0, "device": "cpu", "log_level": "warning", "admission": "off"}
    defaults["turn_model"] = str(TURN_MODEL)
    settings = Settings(**defaults | settings)
    return Launcher(settings, stages) if stages else Launcher(settings)


def holds(gauges):
    return any(count for name, count in gauges.items() if name.endswith("_held"))


class Chain:
    """Workers behind real sockets in this process, called as one route."""

    def __init__(self, actors, caller):
        self.actors, self.caller = actors, caller
        self.route = [Hop(actor.stage, f"tcp://127.0.0.1:{actor.transport.port}") for actor in actors]

    async def run(self, chunks, options=None, delay=0):
        """The last stage's chunks, and its finish."""
        await asyncio.sleep(delay)
        last = self.route[-1].stage
        with self.caller.open(self.route, options or Options()) as call:
            stream = call.exchange(each(chunks) if isinstance(chunks, list) else chunks)
            return [chunk async for stage, chunk in stream if stage == last], call.finishes[last]

    async def idle(self):
        await eventually(lambda: not any(actor.jobs for actor in self.actors))
        assert not self.caller.calls
        assert all(not holds(actor.worker.gauges()) for actor in self.actors)


@asynccontextmanager
async def chain(*workers, window=16, stall_seconds=120, device="cpu", executor=None, in_process=False, **actor_options):
    """Without an `executor`, each stage has a device of its own."""
    links = InProcessLinks() if in_process else None
    actors = [
        Actor(
            f"stage{i}",
            worker,
            (executor or DeviceExecutor(str(device), uses_torch=True)).add_stage(f"stage{i}", i),
            StageTransport(in_process=links),
            **actor_options,
        )
        for i, worker in enumerate(workers)
    ]
    tasks = [asyncio.create_task(actor.serve()) for actor in actors]
    caller = Caller(window, 1000, stall_seconds)
    tasks.append(asyncio.create_task(caller.run()))
    try:
        yield Chain(actors, caller)
    finally:
        caller.close(Cancelled("the test is over"))
        for task in tasks:
            task.cancel()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            assert isinstance(outcome, asyncio.CancelledError), outcome


async def eventually(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


def stage_status(mesh):
    with Client(mesh.grpc_address) as client:
        return {replica.stage: replica for replica in client.status().stages}


def assert_idle(mesh):
    """Law 4."""
    wait_for(lambda: not any(r.active or holds(r.gauges) for r in stage_status(mesh).values()))


def prompt(text):
    return Chunk("prompt", messages=[Message(role="user", parts=[Part(text=text)])])


def audio_of(events):
    return np.frombuffer(b"".join(event.audio for event in events), "<i2").astype(np.float32) / 32767


def samples_of(chunks):
    return np.concatenate([chunk.tensors["samples"] for chunk in chunks])


def assert_same_audio(actual, expected, tolerance=1e-4):
    assert len(actual) == len(expected)
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def encode_audio(samples, rate, container="wav", codec="pcm_s16le", to_rate=None, channels=1):
    samples = soxr.resample(samples, rate, to_rate) if to_rate else samples
    file, layout = io.BytesIO(), "mono" if channels == 1 else "stereo"
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, to_rate or rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.tile(samples.astype(np.float32), (channels, 1)), "fltp", layout)
        frame.sample_rate = to_rate or rate
        output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def fetch(mesh, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection(mesh.http_url.removeprefix("http://"))
    connection.request(method, path, body, headers or {})
    response = connection.getresponse()
    return response.status, json.load(response)


def api_of(mesh, flavour=openai.OpenAI):
    """It checks every response and event against the package's own types."""
    return flavour(base_url=f"{mesh.http_url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)


def metric(mesh, name, api_key="none", **labels):
    """The sum of the samples that have these labels."""
    request = urllib.request.Request(f"{mesh.http_url}/metrics", headers={"Authorization": f"Bearer {api_key}"})
    with urllib.request.urlopen(request) as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [sample for family in families for sample in family.samples]
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def process_of(mesh, stage):
    return next(child.process for child in mesh.children if stage in child.slots)


def wait_until_ready(mesh):
    """Asking for the status first makes the gateway look at each replica now."""
    wait_for(lambda: all(replica.serving for replica in stage_status(mesh).values()), 200)


def text_of(events):
    return "".join(event.text for event in events)


def libraries_of(pid):
    return " ".join(region.path for region in psutil.Process(pid).memory_maps())


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def transcribe_all(recognizer, windows):
    """Each window's transcript, from a recogniser that gets those that are left at every step."""
    left, transcripts = dict(enumerate(windows)), {}
    while left:
        for index, transcript in zip(list(left), recognizer.transcribe(list(left.values())), strict=True):
            if transcript:
                transcripts[index] = transcript
                del left[index]
    return [transcripts[index] for index in range(len(windows))]
