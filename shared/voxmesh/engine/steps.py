"""The size of an autoregressive worker's step, on a CPU and on an accelerator."""

from voxmesh.core.settings import Settings, Stage
from voxmesh.kernels import Kernels
from voxmesh.runtime.cores import available_cores
from voxmesh.scheduling.budget import Budget

# On a CPU, a step of this many tokens keeps the multipliers busy, and takes as long as about five decodes. A mixture of
# experts needs more, since each of its tokens reads different weights.
MIN_CPU_TOKENS = 64
CPU_TOKENS_PER_CORE = 32
CPU_PIGGYBACK_TOKENS = 16
GPU_MAX_DRAFTS = 256  # Each draft takes a row of logits, which is about 1 MB for a large vocabulary.


def is_on_cpu(kernels: Kernels) -> bool:
    """On an accelerator a launch returns before its step has run. `cpu:1` is the simulated accelerator."""
    return str(kernels.device) == "cpu"


def step_budget(
    settings: Settings, stage: Stage, kernels: Kernels, has_experts: bool, attention_tokens: float
) -> Budget:
    max_tokens = settings.max_batch_tokens
    if not is_on_cpu(kernels):
        return Budget(max_tokens, settings.rows(stage), max_tokens, attention_tokens, GPU_MAX_DRAFTS)
    if not has_experts:
        cores = settings.threads or available_cores()
        max_tokens = min(max_tokens, max(MIN_CPU_TOKENS, CPU_TOKENS_PER_CORE * cores))
    return Budget(max_tokens, settings.rows(stage), CPU_PIGGYBACK_TOKENS, attention_tokens)
