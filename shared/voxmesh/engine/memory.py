"""Estimates of a stage's memory from its config alone, so that a model too large is refused before it downloads."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from voxmesh.core.settings import Settings, Stage
from voxmesh.errors import StartupError
from voxmesh.kernels import GPU_ADVICE
from voxmesh.layers.attention import head_dim
from voxmesh.scheduling.memory import GIB, MIN_CACHE_TOKENS, PROCESS_BYTES, StageMemory
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.quantized import Quantization

QUANTIZED_BYTES = {"int8": 34 / 32, "int4": 18 / 32, "fp8": 132 / 128}  # These are per weight, scales included.
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
CPU_ADVICE = "Use a 16-bit --dtype or --quantize, or run the stages on separate devices with `voxmesh stage`"


@dataclass(frozen=True)
class StageSize:
    """The size of one replica of a stage, in numbers of values."""

    unquantized: int = 0  # These weights are never quantized.
    matrices: int = 0  # These weights may be quantized.
    experts: int = 0  # These may be too, and a 4-bit checkpoint is sure to hold them in 4 bits.
    buffers: int = 0  # This counts the caches of a fixed size, and the activations of the largest step.
    per_token: int = 0  # This counts the KV cache, and all that is paged beside it.

    def in_bytes(
        self, stage: Stage, checkpoint: Checkpoint, settings: Settings, value_bytes: int, on_gpu: bool
    ) -> StageMemory:
        """`value_bytes` is the size of a value that is not quantized."""
        matrix_bytes = expert_bytes = QUANTIZED_BYTES[settings.quantize] if settings.quantize else value_bytes
        if checkpoint.quantization and value_bytes == 2 and not settings.quantize:
            is_int4 = Quantization(checkpoint.name, checkpoint.quantization).is_int4
            matrix_bytes = QUANTIZED_BYTES["int8"]  # FP8 counts as int8, which it becomes on a card without FP8.
            expert_bytes = QUANTIZED_BYTES["int4" if is_int4 else "int8"]
        weight_bytes = int(self.unquantized * value_bytes + self.matrices * matrix_bytes + self.experts * expert_bytes)
        # On a CPU, a buffer takes memory only once it is used.
        overhead_bytes = self.buffers * value_bytes + PROCESS_BYTES if on_gpu else 0
        min_cache_tokens = (settings.kv_cache_tokens or MIN_CACHE_TOKENS) if self.per_token else 0
        return StageMemory(stage, weight_bytes, overhead_bytes, self.per_token * value_bytes, min_cache_tokens)


def step_activations(config: Any, stage: Stage, settings: Settings) -> int:
    """Count the values that a decoder's largest step holds at once: one layer's, and logits in 16 and in 32 bits."""
    if getattr(config, "num_experts", 0):
        feed_forward = config.num_experts_per_tok * (config.moe_intermediate_size + config.hidden_size)
    else:
        feed_forward = 3 * config.intermediate_size
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * head_dim(config)
    per_token = 3 * config.hidden_size + max(attention, feed_forward)
    return settings.max_batch_tokens * per_token + settings.rows(stage) * 3 * config.vocab_size


def machine_memory() -> tuple[int, int]:
    """Return the host's free and total bytes, within the container's limit."""
    memory = psutil.virtual_memory()
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
    limit_bytes = memory.total if limit == "max" else int(limit)
    return min(memory.available, limit_bytes), min(memory.total, limit_bytes)


def check_fit(stages: Sequence[StageMemory], available_bytes: int, device: torch.device) -> None:
    needed_bytes = sum(memory.min_bytes for memory in stages)
    if needed_bytes > available_bytes:
        parts = ", ".join(f"{memory.stage} {memory.min_bytes / GIB:.1f}" for memory in stages)
        advice = GPU_ADVICE if device.type == "cuda" else CPU_ADVICE
        raise StartupError(
            f"the model will not fit in memory: it needs about {needed_bytes / GIB:.1f} GiB ({parts}), and "
            f"{device} has {available_bytes / GIB:.1f} GiB. {advice}"
        )
