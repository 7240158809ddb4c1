"""What the workers that use the engine's scheduler share: the size of a step, and who leads it."""

from collections.abc import Sequence
from typing import Any

from voxmesh.core.settings import Settings, Stage
from voxmesh.kernels import Kernels
from voxmesh.runtime.cores import available_cores
from voxmesh.runtime.deadline import PRESSING_SECONDS, START_SECONDS
from voxmesh.runtime.worker import Job
from voxmesh.scheduling.budget import Budget

# On a CPU these keep the multipliers busy, and take as long as about five decodes. A mixture of experts needs more for
# that, since each token reads other weights.
MIN_CPU_TOKENS = 64
CPU_TOKENS_PER_CORE = 32
CPU_RIDER_TOKENS = 16
LEADING_SECONDS = 0.15


def step_budget(
    settings: Settings, stage: Stage, kernels: Kernels, has_experts: bool, attention_tokens: float
) -> Budget:
    max_tokens = settings.max_batch_tokens
    if kernels.device.type != "cpu":
        return Budget(max_tokens, settings.rows(stage), max_tokens, attention_tokens)
    if not has_experts:
        cores = settings.threads or available_cores()
        max_tokens = min(max_tokens, max(MIN_CPU_TOKENS, CPU_TOKENS_PER_CORE * cores))
    return Budget(max_tokens, settings.rows(stage), CPU_RIDER_TOKENS, attention_tokens)


def count_leaders(jobs: Sequence[Job[Any]]) -> int:
    """Of jobs in order: those that are about as urgent as the first, or as a newcomer. Pressing ones lead alone."""
    first = jobs[0].due_in_seconds if jobs else 0
    limit = PRESSING_SECONDS if first < PRESSING_SECONDS else max(first, START_SECONDS) + LEADING_SECONDS
    return sum(job.due_in_seconds < limit for job in jobs)
