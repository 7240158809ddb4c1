"""Reading the matrices of a quantized checkpoint: compressed-tensors' integers and FP8, and transformers' FP8."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from voxmesh.errors import StartupError

# Activations, attention and the KV cache are never quantized here, so their scales are not needed.
UNUSED = (
    *(
        f"*.{activation}_{parameter}"
        for activation in ("input", "output", "q", "k", "v")
        for parameter in ("scale", "zero_point", "global_scale")
    ),
    "*.activation_scale",
    "*.weight_shape",
)
FORMATS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision")
Read = Callable[[str], Tensor | None]


class Quantization:
    """How a checkpoint is quantized, from the `quantization_config` of its config."""

    def __init__(self, name: str, config: Mapping[str, Any]) -> None:
        self._name = name
        schemes = [group["weights"] for group in config.get("config_groups", {}).values() if group.get("weights")]
        if problem := _find_problem(config, schemes):
            raise StartupError(
                f"{name} is quantized with {problem}, which is not supported. These are: FP8, and compressed-tensors' "
                "integers of 4 or 8 bits. Or use the model's 16-bit checkpoint with --quantize"
            )
        blocks = [config.get("weight_block_size"), *(scheme.get("block_structure") for scheme in schemes)]
        self._block = next(filter(None, blocks), None)
        # The kernels' int4 format holds such a checkpoint without loss.
        self.is_int4 = bool(schemes) and all(
            scheme["num_bits"] == 4 and scheme.get("symmetric", True) and scheme.get("actorder") != "group"
            for scheme in schemes
        )

    def dequantize(self, name: str, shape: tuple[int, ...], read: Read) -> Tensor | None:
        """The matrix in float32, or None if it is not quantized. `read` gives None for a tensor that is absent."""
        scales = read(f"{name}_scale")
        if scales is None and (scales := read(f"{name}_scale_inv")) is None:
            return None
        outputs, inputs = shape
        zero_points = read(f"{name}_zero_point")
        if (packed := read(f"{name}_packed")) is not None:
            bits = 4 if packed.shape[1] == -(-inputs // 8) else 8
            levels: Tensor | None = _unpack(packed, bits, inputs)
            if zero_points is not None and zero_points.dtype == torch.int32:
                zero_points = _unpack(zero_points.T, bits, outputs).T
        else:
            levels = read(name)
        if levels is None or levels.shape != shape:
            raise StartupError(f"{self._name}: {name} lacks quantized values of the shape {list(shape)}")
        groups = read(f"{name}_g_idx")
        weight = levels.float()
        if zero_points is not None:
            weight -= self._broadcast(zero_points, shape, groups)
        return weight.mul_(self._broadcast(scales, shape, groups))

    def _broadcast(self, values: Tensor, shape: tuple[int, ...], groups: Tensor | None) -> Tensor:
        """Repeat a value per tensor, row, group or block to one per weight. `groups` has each column's group."""
        values = values.float().view(len(values) if values.ndim else 1, -1)
        if groups is not None and groups.min() >= 0:
            return values[:, groups.long()]
        for axis, size in enumerate(shape):
            count = values.shape[axis]
            is_block = self._block and count == -(-size // self._block[axis])
            repeats = self._block[axis] if self._block and is_block else -(-size // count)
            values = values.repeat_interleave(repeats, axis).narrow(axis, 0, size)
        return values


def _find_problem(config: Mapping[str, Any], schemes: list[Mapping[str, Any]]) -> str:
    method = config.get("quant_method")
    if method == "fp8":
        return "scales in ue8m0" if config.get("scale_fmt") == "ue8m0" else ""
    if method != "compressed-tensors":
        return f"the method {method}"
    if config.get("format") not in FORMATS:
        return f"the format {config.get('format')}"
    if config.get("transform_config") or (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "transforms or sparsity"
    for scheme in schemes:
        if (scheme["type"], scheme["num_bits"]) not in (("int", 4), ("int", 8), ("float", 8)):
            return f"{scheme['num_bits']}-bit {scheme['type']} weights"
    return ""


def _unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """Each int32 holds several values of a row, the first in its lowest bits, each plus half of its range."""
    values = packed.flatten().view(torch.uint8).view(len(packed), -1)
    if bits == 4:
        values = torch.stack([values & 15, values >> 4], 2).flatten(1)
    return values[:, :count].float() - 2 ** (bits - 1)
