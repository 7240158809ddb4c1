"""Whether stages fit their device, judged from configs before anything large is downloaded, and what is left."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from voxmesh.core.processes import process_groups
from voxmesh.core.settings import Settings, Stage
from voxmesh.errors import StartupError
from voxmesh.kernels import GPU_ADVICE, Kernels
from voxmesh.layers.attention import head_dim
from voxmesh.layers.decoder import MAX_CACHE_TOKENS, MIN_CACHE_TOKENS
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.quantized import Quantization

GIB = 2**30
PROCESS_BYTES = 2 * GIB  # on a GPU, beyond weights and cache: a process's context, graphs and workspaces
WORKING_BYTES = GIB  # the part of that which a stage may not have taken yet when a cache is sized
CONTEXT_BYTES = PROCESS_BYTES - WORKING_BYTES  # the rest, which stages in one process have in common
QUANTIZED_BYTES = {"int8": 34 / 32, "int4": 18 / 32, "fp8": 132 / 128}  # for a weight, with its share of a scale
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
CPU_ADVICE = "Use a 16-bit --dtype or --quantize, or run the stages on separate devices with `voxmesh stage`"


@dataclass(frozen=True)
class Need:
    """Of one replica of a stage, in numbers of values."""

    plain: int = 0  # weights that are never quantized
    matrices: int = 0  # weights that may be
    experts: int = 0  # the same, but a 4-bit checkpoint is sure to hold these in 4 bits
    buffers: int = 0  # caches of a fixed size, and the activations of the largest step
    per_token: int = 0  # of its KV cache, with all that is paged beside it


@dataclass(frozen=True)
class Share:
    """Of one replica of a stage, in bytes."""

    stage: Stage
    weights: int
    overhead: int  # its buffers, and on a GPU PROCESS_BYTES
    per_token: int
    min_tokens: int

    @property
    def least(self) -> int:
        return self.weights + self.overhead + self.min_tokens * self.per_token


def step_activations(config: Any, stage: Stage, settings: Settings) -> int:
    """The values that a decoder's largest step holds at once: one layer's, and logits in 16 and in 32 bits."""
    if getattr(config, "num_experts", 0):
        feed_forward = config.num_experts_per_tok * (config.moe_intermediate_size + config.hidden_size)
    else:
        feed_forward = 3 * config.intermediate_size
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * head_dim(config)
    per_token = 3 * config.hidden_size + max(attention, feed_forward)
    return settings.max_batch_tokens * per_token + settings.rows(stage) * 3 * config.vocab_size


def share_of(stage: Stage, need: Need, checkpoint: Checkpoint, settings: Settings, size: int, on_gpu: bool) -> Share:
    """`size` is the bytes of a value that is not quantized."""
    matrix_bytes = expert_bytes = QUANTIZED_BYTES[settings.quantize] if settings.quantize else size
    if checkpoint.quantization and size == 2 and not settings.quantize:
        is_int4 = Quantization(checkpoint.name, checkpoint.quantization).is_int4
        matrix_bytes = QUANTIZED_BYTES["int8"]  # for FP8 too, which becomes int8 on a card that lacks it
        expert_bytes = QUANTIZED_BYTES["int4" if is_int4 else "int8"]
    weights = int(need.plain * size + need.matrices * matrix_bytes + need.experts * expert_bytes)
    overhead = need.buffers * size + PROCESS_BYTES if on_gpu else 0  # a CPU's buffers take memory only once used
    min_tokens = (settings.kv_cache_tokens or MIN_CACHE_TOKENS) if need.per_token else 0
    return Share(stage, weights, overhead, need.per_token * size, min_tokens)


def with_shared_contexts(shares: Sequence[Share], settings: Settings) -> list[Share]:
    """The shares of one card, where the first stage of each process pays for its CUDA context."""
    groups = process_groups(settings, [share.stage for share in shares], on_gpu=lambda _: True)
    joined = {stage for group in groups for stage in group[1:]}
    return [replace(share, overhead=share.overhead - CONTEXT_BYTES * (share.stage in joined)) for share in shares]


def cache_tokens(shares: Sequence[Share], total_bytes: int, settings: Settings) -> int:
    """The size of each KV cache on a card that holds just these stages."""
    per_token = sum(share.per_token for share in shares)
    if settings.kv_cache_tokens or not per_token:
        return settings.kv_cache_tokens or 0
    spare = total_bytes - sum(share.weights + share.overhead for share in shares)
    return min(max(spare // per_token, MIN_CACHE_TOKENS), MAX_CACHE_TOKENS)


def machine_memory() -> tuple[int, int]:
    """The bytes that are free, and all, within the container's limit."""
    memory = psutil.virtual_memory()
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
    most = memory.total if limit == "max" else int(limit)
    return min(memory.available, most), min(memory.total, most)


def check_fit(
    stage: Stage, together: Sequence[Stage], shares: Mapping[Stage, Share], kernels: Kernels, settings: Settings
) -> None:
    """`together` lists the replicas that share the device, this one included. On a GPU it plans the cache."""
    on_gpu = kernels.device.type == "cuda"
    free, total = torch.cuda.mem_get_info(kernels.device) if on_gpu else machine_memory()
    neighbours = [shares[neighbour] for neighbour in together]
    if on_gpu:
        neighbours = with_shared_contexts(neighbours, settings)
    # The others are loading too, so their sum is held against all the memory and not what is free.
    for group, room in ((neighbours, total), ([shares[stage]], free)):
        if (needed := sum(share.least for share in group)) > room:
            parts = ", ".join(f"{share.stage} {share.least / GIB:.1f}" for share in group)
            raise StartupError(
                f"the model will not fit in memory: it needs about {needed / GIB:.1f} GiB ({parts}), and "
                f"{kernels.device} has {room / GIB:.1f} GiB. {GPU_ADVICE if on_gpu else CPU_ADVICE}"
            )
    if on_gpu and together:
        most = cache_tokens(neighbours, total, settings) * shares[stage].per_token
        kernels.cache_plan = most, WORKING_BYTES * len(together)
