"""Loading a stage's model onto its device."""

import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from voxmesh.core.settings import Settings, Stage
from voxmesh.errors import StartupError
from voxmesh.registry import StageModel, choose_recognizer, plan_mesh
from voxmesh.registry.devices import devices_of
from voxmesh.runtime.executor import DeviceExecutor
from voxmesh.runtime.worker import Worker
from voxmesh.stages.declaration import LoadContext
from voxmesh.stages.encoder.recognizer_and_towers import RecognizerAndTowers
from voxmesh.stages.encoder.worker import EncoderWorker
from voxmesh.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from voxmesh.kernels import Kernels
    from voxmesh.kernels.quantized import Quantize
    from voxmesh.layers.ranks import Ranks

MAX_STATIC_TOKENS = 2048  # A larger step gains little from a graph.


def load_worker(
    stage: Stage,
    settings: Settings,
    together: Sequence[Stage] = (),
    ranks: "Ranks | None" = None,
    executor: DeviceExecutor | None = None,
) -> tuple[Worker[Any, Any], str]:
    """Return the stage's worker and its device. `together` lists the replicas that start with it on this machine.

    `ranks` is given in a tensor-parallel follower. `executor` holds the memory plan for the stages of this process.
    """
    choice = plan_mesh(settings, [stage])[stage]
    if settings.random_weights and not choice.model.supports_random_weights:
        raise StartupError(f"--random-weights needs a Qwen3-Omni or Qwen3-TTS model, and does not work for {choice}")
    if stage == "thinker" and settings.tensor_parallel > 1 and not choice.spec.supports_tensor_parallel:
        raise StartupError(f"--tensor-parallel does not work for {choice}")
    executor = executor or DeviceExecutor()
    worker, device = _load(choice, settings, together, executor, ranks)
    if choice.spec.needs_recognizer:
        recognizer, _ = _load(choose_recognizer(settings), settings, together, executor)
        if not (
            isinstance(recognizer, EncoderWorker)
            and isinstance(worker, EncoderWorker)
            and "transcript" in recognizer.model.outputs
        ):
            raise StartupError(f"--ears {settings.ears} cannot run beside the towers of {choice}")
        worker = EncoderWorker(RecognizerAndTowers(recognizer.model, worker.model), settings.rows(stage))
    return worker, device


def _load(
    choice: StageModel,
    settings: Settings,
    together: Sequence[Stage],
    executor: DeviceExecutor,
    ranks: "Ranks | None" = None,
) -> tuple[Worker[Any, Any], str]:
    context = LoadContext(choice.stage, choice.sources, settings, ranks=ranks)
    if choice.spec.uses_torch:
        return _load_on_device(choice, context, together, executor)
    return pkgutil.resolve_name(choice.spec.loader)(context), ""


def _load_on_device(
    choice: StageModel, context: LoadContext, together: Sequence[Stage], executor: DeviceExecutor
) -> tuple[Worker[Any, Any], str]:
    import torch

    from voxmesh.kernels import GPU_ADVICE
    from voxmesh.registry.memory_plan import plan_cache

    settings = context.settings
    devices = devices_of(context.stage, settings)
    device = devices[context.ranks.rank if context.ranks else 0]
    context.backend = _kernels(choice, settings, device)
    if len(devices) > 1 and context.ranks is None:
        context.ranks = _start_followers(devices, settings, together)
    if choice.model.enforces_memory_plan:
        colocated = [stage for stage in together for name in devices_of(stage, settings) if name == device]
        context.cache_budget = plan_cache(choice, context, colocated, executor)
    try:
        return pkgutil.resolve_name(choice.spec.loader)(context), str(context.kernels.device)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"{device} ran out of memory while the {context.stage} loaded. Lower --kv-cache-tokens. Or: {GPU_ADVICE}"
        ) from None


def _kernels(choice: StageModel, settings: Settings, device: str) -> "Kernels":
    from voxmesh.kernels import choose_kernels

    spec = choice.spec
    on_gpu = device.startswith("cuda")
    dtype = spec.gpu_dtype if on_gpu and settings.dtype == "auto" else settings.dtype
    quantize: Quantize | None = None
    if spec.supports_quantization:
        quantize = settings.quantize or ("stored" if Checkpoint(choice.sources[0]).quantization else None)
    kernels = choose_kernels(device, dtype, quantize, settings.cpu_isa, settings.triton_kernels == "on")
    if kernels.has_graphs and settings.cuda_graphs == "on":
        kernels.max_graph_tokens = min(settings.max_batch_tokens, MAX_STATIC_TOKENS)
    return kernels


def _start_followers(devices: Sequence[str], settings: Settings, together: Sequence[Stage]) -> "Ranks":
    import torch

    from voxmesh.engine.ranks import LeaderRank

    last = torch.device(devices[-1])
    if last.type == "cuda" and last.index >= torch.cuda.device_count():
        raise StartupError(
            f"--tensor-parallel {len(devices)} needs {', '.join(devices)}, "
            f"but there are {torch.cuda.device_count()} GPUs"
        )
    return LeaderRank(settings, together, follower_module="voxmesh.registry.follower")
