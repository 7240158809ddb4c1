"""What the workers that use the engine's scheduler share: the size of a step, and who leads it."""

from collections.abc import Sequence
from typing import Any

from voxmesh.core.settings import DEFAULT_BATCH_TOKENS, Settings, Stage
from voxmesh.kernels import Kernels
from voxmesh.runtime.deadline import START_SECONDS
from voxmesh.runtime.worker import Job
from voxmesh.scheduling.budget import Budget

# On a CPU this many keep the multipliers busy, and take as long as about five decodes. A mixture of experts needs the
# full default for that, since each token reads other weights.
CPU_BATCH_TOKENS = 64
CPU_RIDER_TOKENS = 16
LEADING_SECONDS = 0.15


def step_budget(
    settings: Settings, stage: Stage, kernels: Kernels, has_experts: bool, attention_tokens: float
) -> Budget:
    on_cpu = kernels.device.type == "cpu"
    max_tokens = settings.max_batch_tokens or (CPU_BATCH_TOKENS if on_cpu and not has_experts else DEFAULT_BATCH_TOKENS)
    return Budget(max_tokens, settings.rows(stage), CPU_RIDER_TOKENS if on_cpu else max_tokens, attention_tokens)


def count_leaders(jobs: Sequence[Job[Any]]) -> int:
    """Of jobs in order: those that are about as urgent as the first, or as a newcomer."""
    first = jobs[0].due_in_seconds if jobs else 0
    return sum(job.due_in_seconds <= max(first, START_SECONDS) + LEADING_SECONDS for job in jobs)
