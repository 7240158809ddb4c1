"""code2wav on a GPU, with random weights at the published size: its error, its replays, and its convolutions' tiles.

With no GPU it runs a tiny copy in Triton's interpreter, which shows only that the program works.
"""

import argparse
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

STARTED_AT = time.perf_counter()
ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

from harness.common import print_head, print_row  # noqa: E402
from voxmesh.core.chunk import Chunk  # noqa: E402
from voxmesh.core.settings import Settings  # noqa: E402
from voxmesh.kernels import Kernels  # noqa: E402
from voxmesh.kernels.cuda.backend import CudaKernels  # noqa: E402
from voxmesh.kernels.cuda.fused.convolutions import ConvolutionTile, FusedConvolution, choose_tiles  # noqa: E402
from voxmesh.kernels.streaming import Chunks, Snake  # noqa: E402
from voxmesh.models.qwen3_omni.code2wav import Code2Wav  # noqa: E402
from voxmesh.models.qwen3_omni.source import Source  # noqa: E402
from voxmesh.weights.tensors import RandomWeights  # noqa: E402

DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter cannot multiply bfloat16
TINY = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "decoder_dim": 32,
    "upsampling_ratios": [2],
    "upsample_rates": [3],
}
CHECKED_STEPS = [(1, 1, 1), (2, 7, 1), (25, 3, 4)] if ON_GPU else [(1, 1), (2, 1)]  # each stream's frames
TIMED_STEPS = [(1, 1), (16, 1), (16, 4), (10, 25)] if ON_GPU else [(1, 1)]  # streams, and the frames of each
TILED_FRAMES = (1, 16, 250) if ON_GPU else (1,)
OTHER_TILES = [
    ConvolutionTile(64, 128, 32, 4, 4),
    ConvolutionTile(64, 64, 64, 4, 3),
    ConvolutionTile(128, 128, 32, 4, 4),
    ConvolutionTile(16, 16, 128, 4, 4),
]
CALLS = 10 if ON_GPU else 1


def seconds_of(step: Callable[[], Any]) -> float:
    """Of one call, with the device kept busy."""
    step()
    wait = torch.cuda.synchronize if ON_GPU else lambda: None
    wait()
    started_at = time.perf_counter()
    for _ in range(CALLS):
        step()
    wait()
    return (time.perf_counter() - started_at) / CALLS


def build(source: Source, settings: Settings, kernels: Kernels) -> Code2Wav:
    weights = RandomWeights(DEVICE)

    def take(name: str, *shape: int) -> torch.Tensor:
        """At full scale nearly every sample is clipped, and so equal whatever the kernels do."""
        tensor = weights.take(name, *shape)
        return tensor / 2 if name.startswith("code2wav.decoder") and len(shape) == 3 else tensor

    return Code2Wav(source, take, kernels, settings)


def next_rows(streams: Sequence[Any], lengths: Sequence[int], rng: np.random.Generator) -> list[Any]:
    for stream, frames in zip(streams, lengths, strict=True):
        stream.push(Chunk("codes", tensors={"codes": rng.integers(2048, size=(frames, 16))}))
    return [stream.take(frames) for stream, frames in zip(streams, lengths, strict=True)]


def checked_samples(model: Code2Wav) -> np.ndarray:
    streams = [model.open("") for _ in CHECKED_STEPS[0]]
    rng = np.random.default_rng(0)
    samples = [part for lengths in CHECKED_STEPS for part in model.decode(next_rows(streams, lengths, rng))]
    for stream in streams:
        stream.close()
    return np.concatenate(samples)


def check(fused: Code2Wav, source: Source, settings: Settings) -> bool:
    """The fused kernels may lose 3 dB more than PyTorch's do in the same dtype."""
    exact, rounded = (
        checked_samples(build(source, settings, Kernels(DEVICE, kind))) for kind in (torch.float32, DTYPE)
    )
    plain_db, fused_db = (
        10 * np.log10(exact.var() / np.square(samples - exact).mean()) for samples in (rounded, checked_samples(fused))
    )
    print(f"Signal to noise against float32: {fused_db:.1f} dB fused, {plain_db:.1f} dB on PyTorch's kernels\n")
    return bool(fused_db >= plain_db - 3)


def time_steps(model: Code2Wav) -> None:
    print_head("Streams x frames", "ms a step", "seconds of audio a second")
    for count, frames in TIMED_STEPS:
        streams = [model.open("") for _ in range(count)]
        seconds = seconds_of(partial(model.launch, next_rows(streams, [frames] * count, np.random.default_rng(0))))
        print_row(f"{count} x {frames}", f"{1000 * seconds:.2f}", f"{count * frames * 0.08 / seconds:.0f}")
        for stream in streams:
            stream.close()
    print()


def time_tile(
    kernels: CudaKernels, tile: ConvolutionTile, width: int, taps: int, frame_rows: int, frames: int
) -> float:
    """The seconds of one convolution of a residual unit."""
    noise = partial(torch.randn, device=DEVICE, dtype=DTYPE)
    weight = noise(width, taps, width) * (taps * width) ** -0.5
    convolve = FusedConvolution(weight, noise(width), 3, Snake(noise(width), noise(width)), (tile, tile))
    x = noise(1, frames * frame_rows, width)
    tails = noise(3, (taps - 1) * 3, width)
    chunks = Chunks(torch.tensor([[1, 2, frames]], device=DEVICE), frame_rows)

    def calls() -> torch.Tensor:
        for _ in range(CALLS):
            y, _ = convolve(x, tails, chunks, x if taps == 1 else None, keeps_sum=taps == 1)
        return y

    return seconds_of(kernels.capture(calls) if ON_GPU else calls) / CALLS


def time_tiles(kernels: CudaKernels, config: Any, deadline: float) -> None:
    """A row is a tile. Its cells are for one residual unit of each block, whose weights are in the L2 cache here."""
    rates = np.cumprod([np.prod(config.upsampling_ratios), *config.upsample_rates]).tolist()[1:]
    blocks = [(config.decoder_dim >> number, frame_rows) for number, frame_rows in enumerate(rates, start=1)]
    names = " / ".join(map(str, TILED_FRAMES))
    print_head(f"Tile; microseconds of 7 taps + 1 tap at {names} frames", *(f"width {width}" for width, _ in blocks))
    for name, choice in [("small", 0), ("large", 1), *((str(tuple(tile)), tile) for tile in OTHER_TILES)]:
        if time.perf_counter() > deadline:
            print_row(name, *["out of time"] * len(blocks))
            continue
        cells = []
        for width, frame_rows in blocks:
            tile = choice if isinstance(choice, ConvolutionTile) else choose_tiles(width, width, DTYPE)[choice]
            pairs = (
                "+".join(f"{1e6 * time_tile(kernels, tile, width, taps, frame_rows, frames):.0f}" for taps in (7, 1))
                for frames in TILED_FRAMES
            )
            cells.append(" / ".join(pairs))
        print_row(name, *cells)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=36, help="no further tile is compiled after this long")
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name(DEVICE) if ON_GPU else "Triton's interpreter, tiny sizes: the times mean nothing")
    torch.backends.cudnn.allow_tf32 = False
    folder = Path(__file__).parents[1] / "qwen3-omni-30b"
    settings = Settings(model=str(folder), random_weights=True, max_requests=16, max_conversations=1, max_batch_rows=16)
    source = Source(settings)
    if not ON_GPU:
        source.config.code2wav_config.update(TINY)
    kernels = CudaKernels(DEVICE, DTYPE)
    kernels.max_graph_tokens = 256 * ON_GPU
    model = build(source, settings, kernels)
    print(f"Compiled, checked and captured after {time.perf_counter() - STARTED_AT:.0f} s")
    is_close = check(model, source, settings)
    time_steps(model)
    time_tiles(kernels, source.config.code2wav_config, STARTED_AT + arguments.seconds)
    if not is_close:
        raise SystemExit("the fused kernels are further from float32 than rounding explains")


if __name__ == "__main__":
    main()
