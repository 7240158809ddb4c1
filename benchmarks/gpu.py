"""The GPU tests, then Qwen3-Omni at the published sizes, on random weights, beside transformers.

What is likeliest to fail comes first, and each result is printed as soon as it is known, so a run that is cut short
still tells the most. Only --only cascade downloads anything. The mesh takes other settings from VOXMESH_* variables.
"""

import argparse
import asyncio
import random
import statistics
import string
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
from transformers import Qwen3OmniMoeForConditionalGeneration

from common import Timing, decode_rate, print_head, print_machine, print_row, time_stream
from qwen3_omni import PUBLISHED, random_module
from voxmesh import AsyncClient
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.core.settings import Settings
from voxmesh.models.qwen3_omni.source import Source
from voxmesh_services.launch.launcher import Launcher

ROOT = Path(__file__).parent.parent
TESTS = {  # files of tests/model, and which of their tests run on the card
    "triton": "not compile_for",
    "static": "not no_captured_step and not fake_tensors",
    "gpu": "not downloads",
    "quantized": "as_few_bits",
    "recurrent": "logits",
    "ranks": "split",
}
DOWNLOADING_TESTS = {"gpu": "downloads"}
COLUMNS = ("Server", "Streams", "First audio, ms", "Worst, ms", "Real-time factor", "Underruns", "Text tokens/s")
PARTS = ("doctor", "tests", "mesh", "int4", "transformers", "no-graphs", "cascade")


@dataclass
class Load:
    tokens: int  # of text, in and out
    frames: int

    def text(self) -> str:
        """Without a tokenizer a letter is a token. No two texts share a prefix that could be reused."""
        return "".join(random.choices(string.ascii_letters, k=self.tokens))


WARM_UP = Load(8, 8)


def run_doctor(device: str) -> bool:
    return subprocess.run([sys.executable, "-m", "voxmesh_services", "doctor", f"--device={device}"]).returncode == 0


def run_tests(tests: dict[str, str]) -> bool:
    """A process for each file, since most of their time is Triton compiling on one core."""

    def run(name: str) -> bool:
        command = [sys.executable, "-m", "pytest", "-q", "-rs", "--tb=short", "-k", tests[name]]
        command += ["-p", "no:cacheprovider", "-p", "no:browser", f"tests/model/test_{name}.py"]
        result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
        print(f"{command[-1]}\n{result.stdout}", flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(len(tests)) as pool:
        return all(list(pool.map(run, tests)))


def report(name: str, rounds: list[list[Timing]]) -> None:
    """A talker with random weights may end its speech at any frame, the first too."""
    timings = [timing for own in rounds for timing in own if timing.audio_seconds]
    first = [1000 * timing.first_audio for timing in timings]
    print_row(
        name,
        len(rounds[0]),
        round(statistics.median(first)),
        round(max(first)),
        f"{statistics.median(timing.end / timing.audio_seconds for timing in timings):.3f}",
        sum(timing.gaps for timing in timings),
        round(statistics.median(map(decode_rate, rounds))),
    )


async def reply(address: str, streams: int, load: Load) -> list[Timing]:
    options = {"max_tokens": load.tokens, "max_frames": load.frames, "ignore_eos": True, "temperature": 1}
    async with AsyncClient(address) as client:
        await client.status()
        calls = (client.chat(load.text(), seed=seed, **options) for seed in range(streams))
        return await asyncio.gather(*map(time_stream, calls))


def measure_mesh(settings: Settings, load: Load, crowd: int, rounds: int) -> None:
    with Launcher(settings.model_copy(update={"admission": "off"})) as mesh:
        print_head(*COLUMNS)
        for streams in (1, crowd):
            asyncio.run(reply(mesh.grpc_address, streams, WARM_UP))
            timings = [asyncio.run(reply(mesh.grpc_address, streams, load)) for _ in range(rounds)]
            report(f"voxmesh, {settings.quantize or '16-bit'}, graphs {settings.cuda_graphs}", timings)


@torch.no_grad()
def measure_transformers(settings: Settings, load: Load) -> None:
    """It does not stream, so its first audio is its last."""
    source = Source(settings)
    model = random_module(Qwen3OmniMoeForConditionalGeneration, source.config, settings.device)

    def run(load: Load) -> Timing:
        tokens = source.template.encode([{"role": "user", "content": load.text()}])
        ids, timing = torch.tensor([tokens], device=settings.device), Timing()

        def tick(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            timing.token_times.append(time.perf_counter())
            return scores

        started_at = time.perf_counter()
        _, audio = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            thinker_do_sample=True,
            thinker_eos_token_id=source.config.im_end_token_id,
            thinker_logits_processor=[tick],
            **{f"thinker_{bound}_new_tokens": load.tokens for bound in ("min", "max")},
            **{f"talker_{bound}_new_tokens": load.frames + 1 for bound in ("min", "max")},
        )
        timing.audio_seconds = audio.cpu().numel() / OUTPUT_RATE
        timing.first_audio = timing.end = time.perf_counter() - started_at
        return timing

    run(WARM_UP)
    print_head(*COLUMNS)
    report("transformers", [[run(load)]])


def in_own_process(work: Callable[[], None]) -> bool:
    """So that its memory on the card is given back."""
    process = get_context("spawn").Process(target=work)
    process.start()
    process.join()
    return process.exitcode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS[:-1])
    parser.add_argument("--model", default=str(PUBLISHED), help="a folder with a Qwen3-Omni config.json")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokens", type=int, default=100, help="of text, in and out")
    parser.add_argument("--frames", type=int, default=200, help="of speech in a reply")
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3, help="with graphs on; the slower rows take one")
    arguments = parser.parse_args()
    if arguments.device.startswith("cuda"):
        if not torch.cuda.is_available():
            sys.exit("PyTorch finds no GPU")
        print(f"{torch.cuda.get_device_name(arguments.device)}, CUDA {torch.version.cuda}")
    print_machine()
    load = Load(arguments.tokens, arguments.frames)
    settings = Settings(
        model=arguments.model,
        device=arguments.device,
        random_weights=True,
        dtype="bfloat16",
        speculate="off",  # what drafts gain on random weights says nothing
        http_port=0,
        grpc_port=0,
        log_level="warning",
    )

    def mesh(rounds: int, **changes: str) -> bool:
        changed = settings.model_copy(update=changes)
        return in_own_process(partial(measure_mesh, changed, load, arguments.streams, rounds))

    parts = {
        "doctor": partial(run_doctor, arguments.device),
        "tests": partial(run_tests, TESTS),
        "mesh": partial(mesh, arguments.rounds),
        "int4": partial(mesh, 1, quantize="int4"),
        "transformers": partial(in_own_process, partial(measure_transformers, settings, load)),
        "no-graphs": partial(mesh, 1, cuda_graphs="off"),
        "cascade": partial(run_tests, DOWNLOADING_TESTS),
    }
    failed = []
    for name in arguments.only:
        print(f"\n## {name}\n", flush=True)
        if not parts[name]():
            failed.append(name)
    if failed:
        sys.exit(f"These parts failed, so the figures may be of wrong results: {', '.join(failed)}")


if __name__ == "__main__":
    main()
