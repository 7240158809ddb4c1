"""The GPU tests, then Qwen3-Omni at the published sizes, on random bfloat16 weights, beside transformers.

It downloads nothing. The mesh takes its other settings from VOXMESH_* variables.
"""

import argparse
import asyncio
import os
import random
import statistics
import string
import subprocess
import sys
import time
from dataclasses import dataclass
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
TESTS = ["triton", "static", "ranks", "gpu", "recurrent"]
NEED_NO_GPU = "not compile_for and not no_captured_step and not fake_tensors"


@dataclass
class Load:
    tokens: int  # of text, in and out
    frames: int

    def text(self) -> str:
        """Without a tokenizer a letter is a token. No two texts share a prefix that could be reused."""
        return "".join(random.choices(string.ascii_letters, k=self.tokens))


WARM_UP = Load(8, 8)


def run_tests() -> bool:
    """A process for each file, since most of their time is Triton compiling on one core."""
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "-k", NEED_NO_GPU]
    command += ["-p", "no:cacheprovider", "-p", "no:browser"]
    runs = [
        subprocess.Popen([*command, f"tests/model/test_{name}.py"], cwd=ROOT, stdout=subprocess.PIPE, text=True)
        for name in TESTS
    ]
    for name, run in zip(TESTS, runs, strict=True):
        print(f"tests/model/test_{name}.py\n{run.communicate()[0]}", flush=True)
    return not any(run.returncode for run in runs)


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
        for streams in (1, crowd):
            asyncio.run(reply(mesh.grpc_address, streams, WARM_UP))
            timings = [asyncio.run(reply(mesh.grpc_address, streams, load)) for _ in range(rounds)]
            report(f"voxmesh, graphs {settings.cuda_graphs}", timings)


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
    report("transformers", [[run(load)]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["tests", "mesh", "transformers"])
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
    os.environ["HF_HUB_OFFLINE"] = "1"
    passed = arguments.only not in (None, "tests") or run_tests()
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
    if arguments.only != "tests":
        print_head(
            "Server", "Streams", "First audio, ms", "Worst, ms", "Real-time factor", "Underruns", "Text tokens/s"
        )
    if arguments.only in (None, "mesh"):
        for graphs, rounds in (("on", arguments.rounds), ("off", 1)):
            measure_mesh(settings.model_copy(update={"cuda_graphs": graphs}), load, arguments.streams, rounds)
    if arguments.only in (None, "transformers"):  # last, since this process then keeps memory on the card
        measure_transformers(settings, load)
    if not passed:
        sys.exit("The GPU tests failed, so these figures may be of wrong results.")


if __name__ == "__main__":
    main()
