"""Memory plans from the models' configs: for a stage's device, and for cards that are only described."""

import pkgutil
from collections import defaultdict
from collections.abc import Sequence

import torch

from voxmesh.core.device_defaults import with_card_defaults
from voxmesh.core.processes import process_groups
from voxmesh.core.settings import Settings, Stage
from voxmesh.engine.memory import StageSize, check_fit, machine_memory
from voxmesh.registry import StageModel, plan_mesh, with_default_tasks
from voxmesh.registry.devices import devices_of
from voxmesh.runtime.executor import DeviceExecutor
from voxmesh.scheduling.memory import CacheBudget, MemoryPlan, StageMemory
from voxmesh.stages.declaration import LoadContext
from voxmesh.weights.checkpoint import Checkpoint


def _estimate(choice: StageModel, stage: Stage, settings: Settings, value_bytes: int, on_gpu: bool) -> StageMemory:
    if choice.model.size_estimator:
        checkpoint = Checkpoint(choice.sources[0])
        size: StageSize | None = pkgutil.resolve_name(choice.model.size_estimator)(stage, checkpoint, settings)
        if size:
            return size.in_bytes(stage, checkpoint, settings, value_bytes, on_gpu)
    return StageMemory(stage, uncounted_model=str(choice))


def plan_cache(
    choice: StageModel, context: LoadContext, colocated: Sequence[Stage], executor: DeviceExecutor
) -> CacheBudget:
    """Check that a stage fits its device, and return its cache's budget. A process's first stage makes the plan.

    `colocated` lists the replicas that start on the device, this one included.
    """
    device = context.kernels.device
    on_gpu = device.type == "cuda"
    free_bytes, total_bytes = torch.cuda.mem_get_info(device) if on_gpu else machine_memory()

    def estimate(stage: Stage) -> StageMemory:
        model = choice if stage in choice.model.stages else plan_mesh(context.settings, [stage])[stage]
        return _estimate(model, stage, context.settings, context.kernels.weight_bytes, on_gpu)

    if executor.memory_plan is None:
        executor.memory_plan = MemoryPlan(list(map(estimate, colocated)), total_bytes, context.settings, on_gpu)
    # The other stages are loading too, so their sum is compared with the total memory and not with what is free.
    check_fit(executor.memory_plan.stages, total_bytes, device)
    memory = estimate(context.stage)
    check_fit([memory], free_bytes, device)
    return executor.memory_plan.cache_budget(memory)


def plan_cards(settings: Settings, card_bytes: int = 0) -> dict[str, MemoryPlan]:
    """Plan each GPU that `serve` would use, with the defaults for cards of that size. --device auto counts as cuda."""
    settings = with_default_tasks(settings)  # This comes first, since the card's defaults count as given.
    if settings.device == "auto":
        settings = settings.model_copy(update={"device": "cuda"})
    if settings.device_of("encoder") == "cpu":  # Setting --ears explicitly keeps the card from changing its default.
        settings = settings.model_copy(update={"ears": settings.ears})
    settings = with_card_defaults(settings, card_bytes)
    value_bytes = 4 if settings.dtype == "float32" else 2
    choices = plan_mesh(settings)

    def is_on_gpu(stage: Stage) -> bool:
        return choices[stage].spec.uses_torch and devices_of(stage, settings)[0].startswith("cuda")

    process_groups(settings, list(choices), is_on_gpu)  # This refuses a --share-process that `serve` would refuse.
    replicas: dict[str, list[StageMemory]] = defaultdict(list)
    for stage in filter(is_on_gpu, choices):
        memory = _estimate(choices[stage], stage, settings, value_bytes, on_gpu=True)
        for device in devices_of(stage, settings):
            replicas[device] += [memory] * settings.replicas.get(stage, 1)
    return {device: MemoryPlan(replicas[device], card_bytes, settings, on_gpu=True) for device in sorted(replicas)}
