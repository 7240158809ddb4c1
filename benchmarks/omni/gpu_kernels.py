"""Checks the decoding kernels at Qwen3-Omni's published sizes, times them in CUDA graphs, and sweeps their tiles.

Times are microseconds. A star marks the constants in use. `differs` is the largest relative difference between a
line's first result and its others; a flipped route or draw shows there too. Without a GPU it interprets the kernels
at tiny sizes, and prints no times. It exits with 1 if a start-up check or a variant fails.
"""

import argparse
import copy
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # This must be set before Triton is imported.

import triton  # noqa: E402
from torch import Tensor  # noqa: E402

from voxmesh.kernels import Kernels, check  # noqa: E402
from voxmesh.kernels.cuda import backend, fused  # noqa: E402
from voxmesh.kernels.cuda.fused import expert_matvec, experts, frame_attention, matvec, sampling  # noqa: E402
from voxmesh.kernels.frames import code_sampling  # noqa: E402
from voxmesh.kernels.layout import Layout, bare_span  # noqa: E402
from voxmesh.kernels.reference import RmsNorm  # noqa: E402
from voxmesh.kernels.sampler import Sampler  # noqa: E402
from voxmesh.layers.code_predictor import CodePredictor  # noqa: E402
from voxmesh.layers.decoder import Decoder  # noqa: E402
from voxmesh.scheduling.scheduler import blocks_for  # noqa: E402

DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
KERNELS = backend.CudaKernels(DEVICE, torch.bfloat16 if ON_GPU else torch.float32)
COLD_BYTES = 200 * 2**20 if ON_GPU else 0  # A timed step reads this much, so that no weight stays in the L2 cache.
CONTEXT_TOKENS = 512 if ON_GPU else 8
MAX_DECODE_ROWS = 8
REPLAYS = 10
TINY = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "vocab_size": 40, "num_code_groups": 3}
TINY |= {"num_experts": 3, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 128}
MATVEC_TILES = [(4096, 4), (8192, 4), (16384, 4), (8192, 8), (16384, 8), (4096, 2)]
EXPERT_TILES = [(8192, 4), (16384, 4), (16384, 8), (32768, 8)]
SHORT_TILES = [(16, 64, 128, 4, 4), (16, 128, 128, 4, 3), (16, 64, 256, 4, 3), (32, 128, 64, 4, 4), (64, 128, 64, 4, 4)]
TALL_TILES = [
    (64, 128, 64, 4, 4),
    (64, 256, 64, 8, 4),
    (128, 128, 64, 8, 3),
    (128, 128, 64, 4, 3),
    (128, 256, 64, 8, 3),
]

Step = Callable[[], Tensor]


@dataclass
class Comparison:
    """Named variants of one operation. Each variant runs the operation `repeats` times."""

    label: str
    steps: dict[str, Step]
    repeats: int = 1


def all_on_gpu(values: list[Any]) -> list[Any]:
    """Return all the values on a GPU, and only the first in Triton's interpreter, which is slow."""
    return values if ON_GPU else values[:1]


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=KERNELS.dtype)


def random_weight(name: str, *shape: int) -> Tensor:
    return noise(*shape).mul_(shape[-1] ** -0.5).add_(int("norm" in name))


@cache
def config(model: str) -> SimpleNamespace:
    published = json.loads((Path(__file__).parents[1] / "qwen3-omni-30b/config.json").read_text())
    talker = published["talker_config"]
    sizes = {  # A few layers stand for all of them.
        "thinker": published["thinker_config"]["text_config"] | {"model_type": "qwen3_moe", "num_hidden_layers": 4},
        "talker": talker["text_config"] | {"model_type": "qwen3_omni_moe_talker_text", "num_hidden_layers": 8},
        "predictor": talker["code_predictor_config"] | {"model_type": "qwen3"},
        "code2wav": published["code2wav_config"] | {"model_type": "llama"},
    }[model] | {"rope_parameters": {"rope_theta": 1e6}, "layer_types": None}
    return SimpleNamespace(**sizes if ON_GPU else {name: TINY.get(name, size) for name, size in sizes.items()})


@cache
def decoder(model: str) -> Decoder:
    built = Decoder(random_weight, KERNELS, config(model), MAX_DECODE_ROWS * (CONTEXT_TOKENS + 16))
    for layer_cache in built.caches:
        layer_cache.normal_()
    return built


def with_constant(module: ModuleType, name: str, value: Any, step: Step) -> Step:
    def run() -> Tensor:
        with patch.object(module, name, value):
            return step()

    return run


def sweep(module: ModuleType, name: str, values: list[Any], step: Step, prefix: str = "") -> dict[str, Step]:
    return {
        f"{prefix}{value}{'*' * (value == getattr(module, name))}": with_constant(module, name, value, step)
        for value in all_on_gpu(values)
    }


def last_of(calls: list[Step]) -> Tensor:
    return [call() for call in calls][-1]


def layer_lines() -> Iterator[Comparison]:
    for model in ("thinker", "talker", "code2wav"):
        built = decoder(model)
        blocks = blocks_for(CONTEXT_TOKENS + 1)
        for rows in all_on_gpu([1, 2, 4, MAX_DECODE_ROWS]):
            tables = [list(range(row * blocks, (row + 1) * blocks)) for row in range(rows)]
            layout = Layout([bare_span(CONTEXT_TOKENS, 1, table) for table in tables], DEVICE)
            layout.longest = 32768 if ON_GPU else layout.longest  # A graph is captured for the longest context.
            x = noise(rows, config(model).hidden_size)
            inputs = (x, built.rotary(layout.positions), layout, range(len(built.layers)))
            plain = partial(Kernels.stack(KERNELS, built.layers, built.caches), *inputs)
            folded = with_constant(matvec, "MAX_ROWS", rows, partial(built.stack, *inputs))
            yield Comparison(f"{model} layer, {rows} rows", {"plain": plain, "folded": folded}, len(built.layers))


def predictor_lines() -> Iterator[Comparison]:
    sizes = config("predictor")
    all_rows = all_on_gpu([1, 2, 4, 8, 64, 256])
    fast = CodePredictor(random_weight, KERNELS, sizes, all_rows[-1])
    heads = [KERNELS.head(random_weight("head", sizes.vocab_size, sizes.hidden_size)) for _ in fast.embeddings]
    built = fast._decoder
    fast._sampling = KERNELS.code_sampling(built.norm, heads, fast.embeddings)
    plain = copy.copy(fast)
    plain._stack = Kernels.stack(KERNELS, built.layers, built.caches)
    plain._sampling = code_sampling(KERNELS.sampling(sizes.vocab_size), built.norm, heads, fast.embeddings)

    def cached_keys(predictor: CodePredictor, *inputs: Tensor) -> Tensor:
        """Return the cached keys of the first two positions, which no draw can change."""
        predictor(*inputs)
        return built.caches[-1][:2].clone()

    for rows in all_rows:
        settings = torch.tensor([[1, 50, 0.8]] * rows, device=DEVICE)
        keys = torch.arange(rows * fast.num_codebooks, device=DEVICE).view(rows, -1)
        inputs = (*noise(2, rows, sizes.hidden_size), settings, keys)
        step = partial(cached_keys, fast, *inputs)
        steps = {"plain": partial(cached_keys, plain, *inputs)}
        if rows <= MAX_DECODE_ROWS:
            steps["unfolded"] = with_constant(matvec, "MAX_ROWS", 0, step)
            step = with_constant(matvec, "MAX_ROWS", rows, step)
        warps = [1, 2, 4] if rows in (1, 64) else [frame_attention.WARPS]
        yield Comparison(
            f"predictor frame, {rows} rows", steps | sweep(frame_attention, "WARPS", warps, step, "warps ")
        )


def product_lines() -> Iterator[Comparison]:
    shapes = {  # outputs, inputs, and whether it follows a norm
        "thinker qkv": (5120, 2048, True),
        "thinker out": (2048, 4096, False),
        "predictor qkv": (4096, 1024, True),
        "predictor out": (1024, 2048, False),
        "predictor gate_up": (6144, 1024, True),
        "predictor down": (1024, 3072, False),
    }
    for name, (outputs, inputs, has_norm) in shapes.items():
        outputs, inputs = (outputs, inputs) if ON_GPU else (outputs // 256, 128)
        copies = [
            KERNELS.linear(random_weight(name, outputs, inputs))
            for _ in range(1 + COLD_BYTES // (2 * outputs * inputs))
        ]
        norm = KERNELS.rms_norm(random_weight("norm", inputs), 1e-6) if has_norm else None
        for rows in all_on_gpu([1, 4]):
            rest = (norm, "gate" in name, noise(rows, inputs), None if has_norm else noise(rows, outputs))
            plain, folded = (
                partial(last_of, [partial(run, dense, *rest) for dense in copies])
                for run in (matvec.project_reference, matvec.project)
            )
            steps = {"plain": plain} | sweep(matvec, "TILE", MATVEC_TILES, folded)
            yield Comparison(f"{name}, {rows} rows", steps, len(copies))


def add_mlp(norm: RmsNorm, mlp: Any, x: Tensor) -> Tensor:
    return x + mlp(norm(x))


def expert_lines() -> Iterator[Comparison]:
    for model in ("thinker", "talker"):
        layers = decoder(model).layers
        for rows in all_on_gpu([1, 4]):
            x = noise(rows, config(model).hidden_size) / 8
            plain = partial(last_of, [partial(add_mlp, layer.before_mlp, layer.mlp, x) for layer in layers])
            folded = partial(last_of, [partial(KERNELS._add_mlp(layer.mlp, layer.before_mlp), x) for layer in layers])
            for name in ("UP_TILE", "DOWN_TILE"):
                steps = {"plain": plain} | sweep(expert_matvec, name, EXPERT_TILES, folded)
                yield Comparison(f"{model} mixture, {rows} rows, {name}", steps, len(layers))


def grouped_lines() -> Iterator[Comparison]:
    for model in ("thinker", "talker"):
        layers = decoder(model).layers[:2]
        for tokens in all_on_gpu([16, 64, 256, 512, 1024, 2048] if model == "thinker" else [64, 256, 2048]):
            x = noise(tokens, config(model).hidden_size)
            logits = noise(tokens, config(model).num_experts)
            step = partial(last_of, [partial(layer.mlp.mix, x, logits) for layer in layers])
            steps = {"in use": step}
            for tile in all_on_gpu(SHORT_TILES if tokens <= 256 else TALL_TILES):
                table = "QUANTIZED_TILES" if KERNELS._quantize else "TILES"
                steps[str(tile)] = with_constant(experts, table, {tokens: experts.ExpertTile(*tile)}, step)
            yield Comparison(f"{model} grouped, {tokens} tokens", steps, len(layers))


def sampling_lines() -> Iterator[Comparison]:
    for vocabulary, all_rows in all_on_gpu([(2048, [1]), (3072, [1]), (152_064, [1, 256])]):
        KERNELS.sampling(vocabulary)
        kinds = [(1, 50, 0.8), (0, 0, 1), (1, 0, 0.9)] if vocabulary > 3072 else [(1, 50, 0.8)]
        for rows in all_rows:
            for kind in kinds:
                logits = noise(rows, vocabulary) * 3
                logits = logits if vocabulary == 2048 else logits.float()  # Only the predictor's are 16-bit.
                settings = torch.tensor([kind] * rows, dtype=torch.float32, device=DEVICE)
                keys = torch.arange(rows, device=DEVICE)
                expected = Sampler(settings)(logits.float(), keys)
                step = partial(last_of, [partial(sampling.sample, settings, logits, keys)] * 5)
                knob = ("CHUNK_WARPS", [4, 8, 16]) if vocabulary > sampling.MAX_HELD else ("WARPS", [2, 4, 8])
                steps = {"expected": expected.clone} | sweep(sampling, *knob, step, "warps ")
                yield Comparison(f"draw of {vocabulary}, {rows} rows, {kind}", steps, 5)


SECTIONS = {
    "layers": layer_lines,
    "predictor": predictor_lines,
    "products": product_lines,
    "experts": expert_lines,
    "grouped": grouped_lines,
    "sampling": sampling_lines,
}


def compile_together(steps: list[Callable[[], Any]]) -> None:
    """Compile on all cores and launch nothing. A step that fails here fails again when run, and is reported then."""

    def compile_only(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
        kernel.warmup(*arguments, grid=grid, **options)

    with (
        ThreadPoolExecutor(os.cpu_count()) as threads,
        triton.AsyncCompileMode(threads, ignore_errors=True),
        patch.object(fused, "launch", compile_only),
    ):
        for step in steps:
            with suppress(Exception):
                step()


def timed(step: Step) -> tuple[Tensor, float]:
    """Return the step's result, and the microseconds of one replay."""
    if not ON_GPU:
        return step(), float("nan")
    replay = KERNELS.capture(step)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    replay()
    start.record()
    for _ in range(REPLAYS):
        result = replay()
    end.record()
    end.synchronize()
    return result.clone(), 1000 * start.elapsed_time(end) / REPLAYS


def report(line: Comparison) -> bool:
    cells = []
    results = []
    for name, step in line.steps.items():
        try:
            result, microseconds = timed(step)
        except Exception as error:
            cells.append(f"{name} FAILED {type(error).__name__}: {str(error)[-200:]}")
            continue
        results.append(result.float())
        if name != "expected":
            cells.append(f"{name.replace(', ', ',')} {microseconds / line.repeats:.1f}" if ON_GPU else name)
    differences = [(result - results[0]).norm() / results[0].norm() for result in results]
    difference = float(torch.stack(differences).max()) if results else float("nan")
    print(f"{line.label:<42}differs {difference:.4f} | {' | '.join(cells)}", flush=True)
    return len(results) == len(line.steps)


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default=",".join(SECTIONS), help="some of %(default)s")
    parser.add_argument("--quantize", choices=["int8", "fp8"])
    options = parser.parse_args()
    KERNELS._quantize = options.quantize
    names = options.only.split(",")
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"--only takes {', '.join(SECTIONS)}, not {', '.join(sorted(unknown))}")
    began = time.monotonic()
    torch.manual_seed(0)
    print(torch.cuda.get_device_name() if ON_GPU else "no GPU: interpreted", f"Triton {triton.__version__}", sep=", ")
    trials = []
    with patch.object(backend, "agrees", lambda *trial: trials.append(trial[:4])):  # The checks run after compiling.
        lines = [line for name in names for line in SECTIONS[name]()]
    if ON_GPU:
        # Plain steps are left out. They need no kernel that the trials lack, and may index with uncomputed values.
        steps = [step for line in lines for name, step in line.steps.items() if name != "plain"]
        compile_together([*(fast for _, _, fast, _ in trials), *steps])
    passed = [check.agrees(*trial, print) for trial in trials]
    print(f"{sum(passed)} of {len(passed)} start-up checks passed, after {time.monotonic() - began:.0f} s", flush=True)
    passed += [report(line) for line in lines]
    print(f"done in {time.monotonic() - began:.0f} s")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
