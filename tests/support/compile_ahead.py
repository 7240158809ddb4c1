"""Compiles, without a GPU, the Triton kernels that the published Qwen3-Omni launches, and prints their names.

It is a process of its own, run with TRITON_INTERPRET=0, because Triton either interprets or compiles. With
`--all` it compiles every stage's sizes of a kernel, and otherwise those of the first stage that uses it.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import triton

from compile_target import SHARED_BYTES, use_card
from tiny_omni import write_shallow
from voxmesh.core.chunk import Chunk
from voxmesh.core.sampling import SamplingParams
from voxmesh.core.settings import Settings
from voxmesh.kernels import quantized
from voxmesh.kernels.cuda import backend, fused
from voxmesh.kernels.cuda.fused import experts
from voxmesh.models.qwen3_omni.loading import build_worker
from voxmesh.models.qwen3_omni.source import Source
from voxmesh.scheduling.scheduler import Span, TokenSequence
from voxmesh.stages.talker import codec_model
from voxmesh.stages.thinker import worker as thinker
from voxmesh.v1.types_pb2 import Message, Part
from voxmesh.weights.tensors import RandomWeights

STEPS = [(1, 0, 1), (1, 900, 1), (3, 40, 5), (16, 300, 16), (1, 7, 255)]  # rows, their start, their tokens


def spans(rows, start, tokens):
    return [Span(TokenSequence([]), start, [1] * tokens, range(64), True)] * rows


def think(worker, *step):
    prompt = worker._model.prompt([Message(role="user", parts=[Part(text="Hi")])], [])
    prompt.tokens.clear()
    worker.run([thinker.ThinkerInput(span, prompt, SamplingParams(1)) for span in spans(*step)])


def talk(worker, rows, start, tokens):
    inputs, at = np.ones((tokens, 17), np.int64), np.ones((tokens, 3), np.float32)
    prefill = codec_model.Prefill(inputs[1:], at[:0], at[1:]) if tokens > 1 else None
    state = codec_model.SlotState(SamplingParams(1), at[0], [1] * 16)
    worker.run([codec_model.TalkerInput(*spans(1, start, tokens), 1, 0, [1], prefill, state)] * rows)


def decode(worker, rows, _, frames):
    stream = worker._model.open("")
    stream.push(Chunk("codes", tensors={"codes": np.zeros((frames, 16), np.int64)}))
    worker._model.decode([stream.take(min(frames, 25))] * rows)


def main(folder):
    launches, latest = {}, []  # by Triton's own key for a variant

    def note(key, **_):
        launches.setdefault(key, latest[-1])
        return True  # compile nothing yet

    def launch(kernel, grid, *arguments, **options):
        latest[:] = [(kernel, arguments, options)]
        kernel.warmup(*arguments, grid=grid, **options)

    # The tensors are on the meta device, so they have no values to compare or to read.
    fused.launch, triton.knobs.runtime.jit_cache_hook = launch, note
    quantized.PLACES = [8]
    backend.agrees = lambda _, __, fast, *___: bool(fast())
    RandomWeights.take = lambda _, __, *shape: torch.empty(shape, dtype=torch.bfloat16, device="meta")
    torch.Tensor.cpu = lambda tensor: torch.zeros(tensor.shape, dtype=tensor.dtype)
    torch.Tensor.tolist = lambda tensor: tensor.cpu().numpy().tolist()
    use_card(80)
    settings, chosen = Settings(model=str(write_shallow(folder, 1)), random_weights=True), []
    stages = [("thinker", think, None), ("talker", talk, None), ("vocoder", decode, None), ("thinker", think, "int4")]
    for stage, serve, quantize in stages + [("talker", talk, "int8")] * ("--all" in sys.argv):
        launches.clear()
        kernels = backend.CudaKernels(torch.device("meta"), torch.bfloat16, quantize)
        worker = build_worker(stage, Source(settings), settings, kernels)
        at_start = set(launches)
        for step in STEPS:
            serve(worker, *step)
        assert set(launches) == at_start, f"the {stage} compiles while serving: {set(launches) - at_start}"
        known = set() if "--all" in sys.argv else {kernel for kernel, *_ in chosen}
        known -= {experts._multiply} if quantize else set()
        chosen += [variant for variant in launches.values() if variant[0] not in known]
    triton.knobs.runtime.jit_cache_hook = None
    for arch in (80, 90):
        use_card(arch)
        for kernel, arguments, options in chosen:
            binary = kernel.warmup(*arguments, grid=(1,), **options)
            assert binary.asm["cubin"] and f".target sm_{arch}" in binary.asm["ptx"]
            assert binary.metadata.shared <= SHARED_BYTES, (binary.name, binary.metadata.shared)
            print(binary.name, f"sm_{arch}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, torch.inference_mode():
        main(Path(name))
