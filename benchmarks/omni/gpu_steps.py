"""The time of single steps of Qwen3-Omni's stages on a GPU, each alone on the card, and the kernels that take it.

The weights are random, in bfloat16, at the published sizes.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from harness.common import print_head, print_row
from omni.stages import PUBLISHED
from voxmesh.core.chunk import Chunk
from voxmesh.core.sampling import SamplingParams
from voxmesh.core.settings import Settings
from voxmesh.models.qwen3_omni import encoder
from voxmesh.registry.loading import load_worker
from voxmesh.scheduling.scheduler import Span, TokenSequence, blocks_for
from voxmesh.stages.talker import codec_model, codec_talker
from voxmesh.stages.thinker import worker as thinker
from voxmesh.v1.types_pb2 import Message, Part

Steps = Iterator[tuple[str, Callable[[], object]]]
SHAPES = [(1, 150, 1), (8, 150, 1), (32, 150, 1), (64, 150, 1), (1, 4000, 1), (1, 0, 110), (16, 0, 110)]
REPEATS = 15
rng = np.random.default_rng(0)


def spans_of(rows: int, start: int, tokens: int) -> tuple[str, list[Span]]:
    blocks = blocks_for(start + tokens)
    spans = [
        Span(TokenSequence([]), start, rng.integers(100_000, size=tokens).tolist(), range(first, first + blocks), True)
        for first in range(0, rows * blocks, blocks)
    ]
    return f"{rows} x {tokens} tokens after {start}", spans


def thinker_steps(worker: Any) -> Steps:
    prompt = worker._model.prompt([Message(role="user", parts=[Part(text="Hi")])], [])
    prompt.tokens.clear()
    for name, spans in (spans_of(*shape) for shape in SHAPES):
        yield (
            name,
            partial(worker.run, [thinker.ThinkerInput(span, prompt, SamplingParams(0.7, 20, 0.8)) for span in spans]),
        )


def talker_steps(worker: Any) -> Steps:
    def row(slot: int, span: Span) -> codec_model.TalkerInput:
        inputs = rng.integers(2048, size=(len(span.tokens), 17))
        positions = np.arange(span.start, span.end, dtype=np.float32)[:, None].repeat(3, 1)
        prefill = codec_model.Prefill(inputs[:-1], positions[:0], positions[:-1]) if len(inputs) > 1 else None
        state = codec_model.SlotState(codec_talker.DEFAULT_SAMPLING, positions[-1], inputs[-1, 1:].tolist())
        worker._model._fill_slots({slot: state})
        return codec_model.TalkerInput(span, slot, 0, inputs[-1, :1].tolist(), prefill)

    for name, spans in (spans_of(*shape) for shape in SHAPES):
        yield name, partial(worker.run, [row(slot, span) for slot, span in enumerate(spans, 1)])


def vocoder_steps(worker: Any) -> Steps:
    for rows, frames in ((1, 1), (1, 4), (1, 25), (32, 1), (32, 4), (5, 25)):
        streams = [worker._model.open("") for _ in range(rows)]
        for stream in streams:
            stream.push(Chunk("codes", tensors={"codes": rng.integers(2048, size=(frames, 16))}))
        yield f"{rows} x {frames} frames", partial(worker._model.decode, [stream.take(frames) for stream in streams])
        for stream in streams:
            stream.close()


def encoder_steps(worker: Any) -> Steps:
    for rows, seconds in ((1, 4), (32, 4)):
        sounds = [encoder.AudioWindow(rng.standard_normal((100 * seconds, 128), np.float32)) for _ in range(rows)]
        yield f"{rows} x {seconds} s of sound", partial(worker._model.encode, sounds)


STAGES = {"encoder": encoder_steps, "thinker": thinker_steps, "talker": talker_steps, "vocoder": vocoder_steps}


def seconds_of(step: Callable[[], object]) -> float:
    started_at = time.perf_counter()
    step()  # every step ends by reading its result back
    return time.perf_counter() - started_at


def kernels_of(step: Callable[[], object]) -> Sequence[Any]:
    """Those that take the longest first."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        step()
    kernels = [event for event in trace.key_averages() if event.device_type == DeviceType.CUDA]
    return sorted(kernels, key=lambda kernel: -kernel.device_time_total)


@torch.inference_mode()
def measure(stage: Any, settings: Settings, kernels_shown: int) -> None:
    worker, _ = load_worker(stage, settings)
    steps = []
    for name, step in STAGES[stage](worker):  # all are timed first, since the profiler slows every later launch
        step()
        steps.append((name, step, statistics.median(seconds_of(step) for _ in range(REPEATS))))
    for name, step, seconds in steps:
        kernels = kernels_of(step)
        busy_ms = sum(kernel.device_time_total for kernel in kernels) / 1000
        print_row(stage, name, 1000 * seconds, busy_ms, sum(kernel.count for kernel in kernels))
        for kernel in kernels[:kernels_shown]:
            print_row("", kernel.key[:90], "", kernel.device_time_total / 1000, kernel.count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("--model", default=str(PUBLISHED), help="a folder with a Qwen3-Omni config.json")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--kernels", type=int, default=0, help="how many of each step's kernels to list")
    arguments = parser.parse_args()
    settings = Settings(
        model=arguments.model,
        device=arguments.device,
        random_weights=True,
        dtype="bfloat16",
        speculate="off",
        kv_cache_tokens=16_384,
        max_batch_tokens=2048,
    )
    print_head("Stage", "Step", "Time, ms", "In kernels, ms", "Kernels")
    measure(arguments.stage, settings, arguments.kernels)


if __name__ == "__main__":
    main()
