"""Loading a stage's model onto its device."""

import pkgutil
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from voxmesh.core.settings import Settings, Stage
from voxmesh.errors import StartupError
from voxmesh.registry import Choice, choose_ears, plan_mesh
from voxmesh.runtime.worker import Worker
from voxmesh.stages.declaration import LoadContext
from voxmesh.stages.encoder.recognizer_and_towers import RecognizerAndTowers
from voxmesh.stages.encoder.worker import EncoderWorker
from voxmesh.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from voxmesh.kernels import Kernels
    from voxmesh.kernels.quantized import Quantize
    from voxmesh.layers.ranks import Ranks

MAX_STATIC_TOKENS = 2048  # a larger step gains little from a graph


def devices_of(stage: Stage, settings: Settings) -> list[str]:
    """The device of each of a stage's ranks."""
    import torch

    name = settings.device_of(stage)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    num_ranks = settings.tensor_parallel if stage == "thinker" else 1
    if card := re.fullmatch(r"cuda(?::(\d+))?", name):
        return [f"cuda:{int(card[1] or 0) + rank}" for rank in range(num_ranks)]
    return [name] * num_ranks


def load_worker(
    stage: Stage, settings: Settings, together: Sequence[Stage] = (), ranks: "Ranks | None" = None
) -> tuple[Worker[Any, Any], str]:
    """The stage's worker, and its device. `together` lists the processes that start with it on this machine.

    `ranks` is given in the further processes of a tensor-parallel thinker.
    """
    choice = plan_mesh(settings, [stage])[stage]
    if settings.random_weights and not choice.model.supports_random_weights:
        raise StartupError(f"--random-weights needs a Qwen3-Omni model, and does not work for {choice}")
    if stage == "thinker" and settings.tensor_parallel > 1 and not choice.spec.supports_tensor_parallel:
        raise StartupError(f"--tensor-parallel does not work for {choice}")
    worker, device = _load(choice, settings, together, ranks)
    if choice.spec.needs_ears:
        ears, _ = _load(choose_ears(settings), settings, together)
        if not (
            isinstance(ears, EncoderWorker) and isinstance(worker, EncoderWorker) and "transcript" in ears.model.outputs
        ):
            raise StartupError(f"--ears {settings.ears} cannot run beside the towers of {choice}")
        worker = EncoderWorker(RecognizerAndTowers(ears.model, worker.model), settings.rows(stage))
    return worker, device


def _load(
    choice: Choice, settings: Settings, together: Sequence[Stage], ranks: "Ranks | None" = None
) -> tuple[Worker[Any, Any], str]:
    context = LoadContext(choice.stage, choice.sources, settings, ranks=ranks)
    if choice.spec.uses_torch:
        return _load_on_device(choice, context, together)
    return pkgutil.resolve_name(choice.spec.loader)(context), ""


def _load_on_device(choice: Choice, context: LoadContext, together: Sequence[Stage]) -> tuple[Worker[Any, Any], str]:
    import torch

    from voxmesh.kernels import GPU_ADVICE

    settings = context.settings
    devices = devices_of(context.stage, settings)
    device = devices[context.ranks.rank if context.ranks else 0]
    context.backend = _kernels(choice, settings, device)
    context.colocated = [stage for stage in together for place in devices_of(stage, settings) if place == device]
    if len(devices) > 1 and context.ranks is None:
        context.ranks = _start_followers(devices, settings, together)
    try:
        return pkgutil.resolve_name(choice.spec.loader)(context), str(context.kernels.device)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"{device} ran out of memory while the {context.stage} loaded. Lower --kv-cache-tokens. Or: {GPU_ADVICE}"
        ) from None


def _kernels(choice: Choice, settings: Settings, device: str) -> "Kernels":
    from voxmesh.kernels import choose_kernels

    spec = choice.spec
    on_gpu = device.startswith("cuda")
    dtype = spec.gpu_dtype if on_gpu and settings.dtype == "auto" else settings.dtype
    quantize: Quantize | None = None
    if spec.supports_quantization:
        quantize = settings.quantize or ("stored" if Checkpoint(choice.sources[0]).quantization else None)
    kernels = choose_kernels(device, dtype, quantize, settings.cpu_isa, settings.triton_kernels == "on")
    if kernels.has_graphs and settings.cuda_graphs == "on":
        kernels.static_tokens = min(settings.max_batch_tokens, MAX_STATIC_TOKENS)
    return kernels


def _start_followers(devices: Sequence[str], settings: Settings, together: Sequence[Stage]) -> "Ranks":
    import torch

    from voxmesh.engine.ranks import Leader

    last = torch.device(devices[-1])
    if last.type == "cuda" and last.index >= torch.cuda.device_count():
        raise StartupError(
            f"--tensor-parallel {len(devices)} needs {', '.join(devices)}, "
            f"but there are {torch.cuda.device_count()} GPUs"
        )
    return Leader(settings, together, follower_module="voxmesh.registry.follower")
