"""The GPU tests, then Qwen3-Omni and Qwen3-TTS at the published sizes, on random weights, under load.

What is likeliest to fail comes first, and each result is printed as soon as it is known, so a run that is cut short
still tells the most. Only --only cascade downloads anything. The mesh takes other settings from VOXMESH_* variables.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from harness.common import print_head, print_machine, print_row
from harness.omni_load import AnyWorkload, CallerPool, SpeechWorkload, TimedReply, Workload, audio_rate, first_audio_ms
from omni.stages import PUBLISHED, random_module
from tts import configs
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.core.settings import Settings
from voxmesh.models.qwen3_omni.source import Source, frame_seconds
from voxmesh_services.launch.launcher import Launcher

ROOT = Path(__file__).parent.parent
TESTS = {  # files of tests/model, and which of their tests run on the card
    "triton": "not compile_for",
    "static": "not no_captured_step and not fake_tensors",
    "gpu": "not downloads",
    "overlap": "",
    "triton_few_rows": "",
    "code2wav": "",
    "qwen3_tts_graphs": "static",
    "encoder_graphs": "not download",
    "recurrent_graphs": "",
    "fp8": "not compile",
    "quantized": "as_few_bits",
    "recurrent": "logits",
    "ranks": "split",
}
DOWNLOADING_TESTS = {"gpu": "downloads"}
PARTS = ("doctor", "tests", "mesh", "tts", "fp8", "int4", "no-graphs", "transformers", "cascade")
DEFAULT_PARTS = PARTS[:5]
CLIENT_PROCESSES = 6
SPOKEN_SECONDS = 4


def run_doctor(device: str) -> bool:
    return subprocess.run([sys.executable, "-m", "voxmesh_services", "doctor", f"--device={device}"]).returncode == 0


def run_tests(tests: dict[str, str]) -> bool:
    """Run each file in its own process, since most of their time is Triton compiling on one core."""

    def run(name: str) -> bool:
        command = [sys.executable, "-m", "pytest", "-q", "-rs", "--tb=short", "-k", tests[name]]
        command += ["-p", "no:cacheprovider", "-p", "no:browser", f"tests/model/test_{name}.py"]
        result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
        print(f"{command[-1]}\n{result.stdout}", flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(len(tests)) as pool:
        return all(list(pool.map(run, tests)))


def print_first_audio(name: str, replies: list[TimedReply], target: object = "") -> None:
    times = first_audio_ms(replies)
    print_row(f"first audio, ms, {name}", f"{np.median(times):.0f} (p95 {np.percentile(times, 95):.0f})", target)


def measure_busy(
    callers: CallerPool, workload: AnyWorkload, streams: int, seconds: float, targets: tuple[object, object]
) -> None:
    rate, replies = audio_rate(callers, workload, streams, seconds)
    print_first_audio(f"{streams} streams kept busy", replies, targets[0])
    print_row(f"seconds of audio a second, {streams} streams", round(rate), targets[1])


def measure_mesh(settings: Settings, workload: Workload, listeners: list[int], seconds: float) -> None:
    started_at = time.monotonic()
    spoken = replace(workload, spoken_seconds=SPOKEN_SECONDS)
    with Launcher(settings) as mesh, CallerPool(mesh.grpc_address, CLIENT_PROCESSES) as callers:
        print(f"ready after {time.monotonic() - started_at:.0f} s\n")
        print_head(f"{settings.quantize or 'bfloat16'}, graphs {settings.cuda_graphs}", "Measured", "Target")
        for kind in (workload, spoken):
            callers.run(replace(kind, tokens_out=8, frames=8), 2 * CLIENT_PROCESSES)
        texts = [callers.run(replace(workload, frames=0, tokens_out=200), 1)[0] for _ in range(3)]
        rates = [(reply.tokens - 1) / (reply.last_token_at - reply.first_token_at) for reply in texts]
        print_row("thinker, batch 1, tokens a second", round(statistics.median(rates)), 300)
        for name, kind in (("one caller, typed", workload), ("one caller, spoken", spoken)):
            short = replace(kind, tokens_out=8, frames=8)
            print_first_audio(name, [reply for _ in range(7) for reply in callers.run(short, 1)], 50)
        measure_busy(callers, workload, 32, seconds, (64, ""))
        measure_busy(callers, workload, 64, seconds, ("", 220))
        reply_seconds = workload.frames * frame_seconds(Source(settings).config)
        for count in listeners:
            replies = callers.run(spoken, count, "listen", 1.5 * reply_seconds, ramp_seconds=reply_seconds)
            without_gap = f"{sum(not reply.underruns for reply in replies)} of {len(replies)}"
            print_row(f"replies with no gap, {count} listeners who speak", without_gap, "all, at 200")
            print_first_audio(f"{count} listeners who speak", replies)


def measure_tts(settings: Settings, size: str, streams: int, seconds: float) -> None:
    workload = SpeechWorkload(words=25, frames=100)
    with tempfile.TemporaryDirectory() as folder:
        configs.write_configs(Path(folder), configs.PUBLISHED[size], "custom_voice")
        settings = settings.model_copy(update={"model": folder, "only": ["speech"]})
        with Launcher(settings) as mesh, CallerPool(mesh.grpc_address, CLIENT_PROCESSES) as callers:
            print_head(f"Qwen3-TTS {size}", "Measured", "Target")
            short = replace(workload, frames=8)
            callers.run(short, 2 * CLIENT_PROCESSES)
            print_first_audio("one caller", [reply for _ in range(15) for reply in callers.run(short, 1)], 15)
            measure_busy(callers, workload, streams, seconds, ("", "1,000 at 128"))


@torch.no_grad()
def measure_transformers(settings: Settings, workload: Workload) -> None:
    """transformers does not stream, so its first audio is its last."""
    from transformers import Qwen3OmniMoeForConditionalGeneration

    source = Source(settings)
    model = random_module(Qwen3OmniMoeForConditionalGeneration, source.config, settings.device)

    def run(workload: Workload) -> tuple[float, float]:
        tokens = source.template.encode([{"role": "user", "content": workload.arguments()["messages"]}])
        ids = torch.tensor([tokens], device=settings.device)
        started_at = time.perf_counter()
        _, audio = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            thinker_do_sample=True,
            thinker_eos_token_id=source.config.im_end_token_id,
            **{f"thinker_{bound}_new_tokens": workload.tokens_out for bound in ("min", "max")},
            **{f"talker_{bound}_new_tokens": workload.frames + 1 for bound in ("min", "max")},
        )
        return audio.cpu().numel() / OUTPUT_RATE, time.perf_counter() - started_at

    run(Workload(8, 8, 8))
    audio_seconds, seconds = run(workload)
    print_head("transformers", "Measured")
    print_row("first audio, ms, one caller, typed", round(1000 * seconds))
    print_row("seconds of audio a second, one stream", audio_seconds / seconds)


def in_subprocess(function: Callable[[], None]) -> bool:
    """Run the function in a new process, whose exit frees its GPU memory. Return whether it succeeded."""
    process = get_context("spawn").Process(target=function)
    process.start()
    process.join()
    return process.exitcode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=DEFAULT_PARTS)
    parser.add_argument("--model", default=str(PUBLISHED), help="a folder with a Qwen3-Omni config.json")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokens", type=int, default=100, help="of text, in and out")
    parser.add_argument("--frames", type=int, default=200, help="of speech in a reply")
    parser.add_argument("--seconds", type=float, default=10, help="for which busy streams are measured")
    parser.add_argument("--listeners", type=int, nargs="*", default=[200], help="a row for each of these")
    parser.add_argument("--tts-size", choices=configs.PUBLISHED, default="1.7B")
    parser.add_argument("--tts-streams", type=int, default=128)
    arguments = parser.parse_args()
    if arguments.device.startswith("cuda"):
        if not torch.cuda.is_available():
            sys.exit("PyTorch finds no GPU")
        print(f"{torch.cuda.get_device_name(arguments.device)}, CUDA {torch.version.cuda}")
    print_machine()
    workload = Workload(arguments.tokens, arguments.tokens, arguments.frames)
    settings = Settings(
        model=arguments.model,
        device=arguments.device,
        random_weights=True,
        dtype="bfloat16",
        speculate="off",  # Draft acceptance on random weights would mean nothing.
        admission="off",
        turn_model="off",
        http_port=0,
        grpc_port=0,
        log_level="warning",
    )

    def mesh(**changes: str) -> bool:
        changed = settings.model_copy(update=changes)
        return in_subprocess(partial(measure_mesh, changed, workload, arguments.listeners, arguments.seconds))

    parts = {
        "doctor": partial(run_doctor, arguments.device),
        "tests": partial(run_tests, TESTS),
        "mesh": mesh,
        "tts": lambda: in_subprocess(
            partial(measure_tts, settings, arguments.tts_size, arguments.tts_streams, arguments.seconds)
        ),
        "fp8": partial(mesh, quantize="fp8"),
        "int4": partial(mesh, quantize="int4"),
        "transformers": lambda: in_subprocess(partial(measure_transformers, settings, workload)),
        "no-graphs": partial(mesh, cuda_graphs="off"),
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
