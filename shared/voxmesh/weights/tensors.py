"""Reading a stage's tensors. A missing, misshapen, non-finite or unexpected one is an error."""

import fnmatch
import math
import re
import zlib
from collections.abc import Callable

import torch
from safetensors import safe_open
from torch import Tensor

from voxmesh.errors import StartupError
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.hub import INDEX, SINGLE
from voxmesh.weights.quantized import UNUSED, Quantization

Take = Callable[..., Tensor]  # (name, *shape), with the name relative to some prefix
EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<index>\d+)\.(?P<projection>gate|up|down)_proj\.weight")


def check_finite(tensor: Tensor, name: str, source: object) -> Tensor:
    # A sum is many times faster than `isfinite` and takes no memory, but finite values can overflow it.
    if not (math.isfinite(tensor.sum()) or tensor.isfinite().all()):
        raise StartupError(f"{source} is damaged: the tensor {name} holds NaN or infinity")
    return tensor


class Weights:
    """The tensors whose names start with one of `prefixes`. Leaving the context checks that all were taken.

    A quantized matrix is given in float32, and is widened on `device`.
    """

    def __init__(
        self, checkpoint: Checkpoint, *prefixes: str, device: torch.device | str = "cpu", file: str = ""
    ) -> None:
        """`file` holds the weights of a part of the model, apart from the checkpoint's main ones."""
        self._checkpoint = checkpoint
        self._device = device
        self._quantization = Quantization(checkpoint.name, checkpoint.quantization) if checkpoint.quantization else None
        self._open_shards: dict[str, safe_open] = {}
        if checkpoint.has(INDEX) and not file:
            self._shards: dict[str, str] = checkpoint.json(INDEX)["weight_map"]
        else:
            self._shards = dict.fromkeys(self._shard(file or SINGLE).keys(), file or SINGLE)
        self._untaken = {name for name in self._shards if name.startswith(prefixes or ("",))}
        for shard in sorted({self._shards[name] for name in self._untaken}):
            self._shard(shard)  # opening it now finds a missing shard before minutes of loading
        if checkpoint.quantization_config:
            self.skip(*UNUSED)

    def __enter__(self) -> "Weights":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._open_shards.clear()
        if self._untaken and error_type is None:
            raise StartupError(
                f"{self._checkpoint.name} has {len(self._untaken)} unexpected tensors, such as {min(self._untaken)}"
            )

    def _shard(self, shard: str) -> safe_open:
        if shard not in self._open_shards:
            with self._checkpoint.reading(shard):
                self._open_shards[shard] = safe_open(self._checkpoint.file(shard), "pt")
        return self._open_shards[shard]

    def take(self, name: str, *shape: int) -> Tensor:
        if self._quantization and len(shape) == 2:
            tensor = self._quantization.dequantize(name, shape, self._read_part)
            if tensor is not None:
                return check_finite(tensor, name, self._checkpoint.name)
        if name in self._shards:
            tensor = self._shard(self._shards[name]).get_tensor(name)
        elif (tensor := self._stacked_expert(name)) is None:
            raise StartupError(f"{self._checkpoint.name} lacks the tensor {name}")
        if tensor.shape != shape:
            raise StartupError(
                f"{self._checkpoint.name}: {name} has shape {list(tensor.shape)}, its config says {list(shape)}"
            )
        self._untaken.discard(name)
        return check_finite(tensor, name, self._checkpoint.name)

    def check_all_finite(self) -> None:
        """Check the tensors for a loader that does not `take` them. A scalar may be a mask's value, and infinite."""
        for name in sorted(self._untaken):
            if (tensor := self._shard(self._shards[name]).get_tensor(name)).ndim:
                check_finite(tensor, name, self._checkpoint.name)

    def _read_part(self, name: str) -> Tensor | None:
        if name not in self._shards:
            return None
        self._untaken.discard(name)
        return self._shard(self._shards[name]).get_tensor(name).to(self._device)

    def _stacked_expert(self, name: str) -> Tensor | None:
        """Some checkpoints hold all of a layer's experts in two tensors, with gate and up in one."""
        if not (expert := EXPERT.fullmatch(name)):
            return None
        projection = expert["projection"]
        stacked = expert["experts"] + (".down_proj" if projection == "down" else ".gate_up_proj")
        if stacked not in self._shards:
            return None
        experts = self._shard(self._shards[stacked]).get_slice(stacked)
        if int(expert["index"]) >= experts.get_shape()[0]:
            return None
        self._untaken.discard(stacked)
        matrix = experts[int(expert["index"])]
        if projection == "down":
            return matrix
        gate, up = matrix.chunk(2)
        return gate if projection == "gate" else up

    def refuse_outside(self, *prefixes: str) -> None:
        """Count as unexpected the tensors that belong to no stage at all."""
        self._untaken |= {name for name in self._shards if not name.startswith(prefixes)}

    def __contains__(self, name: str) -> bool:
        return name in self._shards or f"{name}_packed" in self._shards

    def skip(self, *patterns: str) -> None:
        """Pass over tensors that are known not to be needed, given as shell patterns."""
        self._untaken -= {name for pattern in patterns for name in fnmatch.filter(self._untaken, pattern)}


class RandomWeights:
    """Stands in for `Weights` when only speed matters. A tensor's values follow from its name."""

    POOL = 2**22
    # Were embeddings as small as other weights, attention would make all tokens alike within a few layers. A batch
    # would then visit a quarter of a mixture's experts, and be timed far too fast.
    EMBEDDING_SCALE = 8.0

    def __init__(self, device: torch.device | str = "cpu") -> None:
        pool = torch.randn(2 * self.POOL, generator=torch.Generator().manual_seed(0))
        self._pool = pool.to(device, torch.bfloat16)

    def __enter__(self) -> "RandomWeights":
        return self

    def __exit__(self, *_: object) -> None:
        return

    def skip(self, *patterns: str) -> None:
        return

    def take(self, name: str, *shape: int) -> Tensor:
        count = math.prod(shape)
        start = zlib.crc32(name.encode()) % self.POOL
        noise = self._pool[start : start + min(count, self.POOL - 1)]  # drawing billions would take minutes
        if "embed_tokens" in name or "codec_embedding" in name or "text_embedding" in name:
            noise = noise * self.EMBEDDING_SCALE
        elif len(shape) > 1:
            noise = noise * (shape[0] / count) ** 0.5
        else:
            is_scale = name.endswith(("weight", "cluster_usage"))
            noise = noise * 0.1 + is_scale
        return noise.repeat(-(-count // len(noise)))[:count].view(shape)


def under(take: Take, prefix: str) -> Take:
    return lambda name, *shape: take(prefix + name, *shape)
