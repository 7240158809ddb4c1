"""The C in csrc/, through ctypes: its builds, its structs and its functions. Nothing here imports torch."""

import ctypes
from ctypes import POINTER, c_float, c_int, c_size_t, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any

# The library is built at install, once for each instruction set. The fastest build comes first.
BUILDS = ("avx512bf16", "avx512vnni", "avx512", "avxvnni", "avx2", "neon")
BEST_BUILD_WITHIN = {"avx2": "avx2", "avx512": "avx512vnni"}  # for --cpu-isa


class Format(IntEnum):
    """The formats of a packed matrix, which csrc/matrix.h describes."""

    FLOAT16 = 0
    BFLOAT16 = 1
    INT16 = 2
    INT8 = 3
    INT4 = 4
    W8A8 = 5


ACTIVATIONS = {None: 0, "gelu": 1, "gelu_tanh": 1, "silu": 2}  # the two forms of GELU differ by under 5e-4


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class MatrixStruct(ctypes.Structure):
    _fields_ = _fields((c_void_p, "weights bias"), (c_int, "outputs inputs format taps dilation"))


class MemoryStruct(ctypes.Structure):
    _fields_ = _fields((c_void_p, "packed score_bias"), (c_int, "frames heads dim format"))


class MlpStruct(ctypes.Structure):
    _fields_ = _fields((MatrixStruct, "gate_up down"))


class DeltaNetStruct(ctypes.Structure):
    _fields_ = _fields(
        (c_void_p, "taps decay_speed decay_bias norm slots"),
        (c_int, "slot_floats heads key_heads key_dim value_dim num_taps"),
    )


class LayerStruct(ctypes.Structure):
    _fields_ = _fields(
        (c_void_p, "attention_norm mlp_norm qk_norm cache"),
        (POINTER(MlpStruct), "experts"),
        (MatrixStruct, "qkv out router dense_gate"),
        (MlpStruct, "dense"),
        (c_int, "heads kv_heads dim window top_k normalize"),
        (c_float, "eps"),
        (c_int, "has_output_gate"),
        (DeltaNetStruct, "delta_net"),
    )


class StepStruct(ctypes.Structure):
    _fields_ = _fields(
        (c_void_p, "x cos sin positions tables blocks"),
        (c_int, "rows first_key"),
        (c_void_p, "runs"),
        (c_int, "num_runs"),
    )


class NormStruct(ctypes.Structure):
    _fields_ = _fields((c_void_p, "weight bias"), (c_float, "eps"))


class CrossLayerStruct(ctypes.Structure):
    _fields_ = _fields(
        (NormStruct, "self_norm cross_norm mlp_norm"), (MatrixStruct, "qkv out cross_q cross_out up down")
    )


class FeedStruct(ctypes.Structure):
    _fields_ = _fields((POINTER(MemoryStruct), "memories"), (c_void_p, "cache queries"), (c_int, "position rows"))


MATRIX = POINTER(MatrixStruct)
MEMORY = POINTER(MemoryStruct)
ARRAY = c_void_p
SIGNATURES: dict[str, tuple[Any, list[Any]]] = {  # the result, and the arguments
    "panel_outputs": (c_int, []),
    "matrix_bytes": (c_size_t, [MATRIX]),
    "pack": (None, [MATRIX, ARRAY, c_int, c_int, c_int]),
    "unpack": (None, [MATRIX, ARRAY, c_int, ARRAY]),
    "linear": (None, [MATRIX, ARRAY, ARRAY, c_int, ARRAY, c_int]),
    "fused_linear": (None, [MATRIX, POINTER(NormStruct), c_int, ARRAY, c_int, ARRAY, ARRAY, c_int]),
    "convolve": (None, [MATRIX, ARRAY, c_int, c_int, c_int, c_float, ARRAY, ARRAY, ARRAY, c_int]),
    "normalize": (None, [ARRAY, ARRAY, c_float, c_int, c_int, ARRAY]),
    "gated_tanh": (None, [ARRAY, c_int, c_int, ARRAY, c_int]),
    "snake": (None, [ARRAY, ARRAY, ARRAY, c_int, c_int, ARRAY, c_int]),
    "instance_norm": (c_int, [ARRAY, ARRAY, c_int, c_float, c_int, c_int, ARRAY, c_int]),
    "snake_convolution": (
        c_int,
        [MATRIX, c_int, c_int, c_int, ARRAY, ARRAY, ARRAY, c_float, c_int, ARRAY, ARRAY, ARRAY, c_int],
    ),
    "lstm": (None, [MATRIX, ARRAY, c_int, ARRAY]),
    "memory_bytes": (c_size_t, [MEMORY]),
    "pack_memory": (None, [MEMORY, ARRAY, ARRAY, c_int, c_int]),
    "attend_memory": (None, [MEMORY, ARRAY, c_int, c_int, ARRAY, c_int]),
    "run_layers": (c_int, [POINTER(LayerStruct), c_int, POINTER(StepStruct), c_int]),
    "run_cross_layers": (c_int, [POINTER(CrossLayerStruct), c_int, POINTER(FeedStruct), c_int, c_int, ARRAY, c_int]),
    "sample": (None, [ARRAY, c_int, c_int, ARRAY, ARRAY, ARRAY, c_int]),
}


def load_library(build: Path) -> ctypes.CDLL:
    """Calls into the library release the GIL."""
    library = ctypes.CDLL(str(build))
    for name, (result, arguments) in SIGNATURES.items():
        function = getattr(library, name)
        function.restype = result
        function.argtypes = arguments
    return library


def usable_builds(cpu_isa: str | None = None) -> list[Path]:
    """The libraries that were built, that this CPU can run, and that --cpu-isa allows, best first."""
    allowed = BUILDS[BUILDS.index(BEST_BUILD_WITHIN[cpu_isa]) :] if cpu_isa else BUILDS
    paths = [Path(__file__).with_name(f"lib{name}.so") for name in allowed]
    return [path for path in paths if path.exists() and ctypes.CDLL(str(path)).runs_here()]
