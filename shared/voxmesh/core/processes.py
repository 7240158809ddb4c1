"""Which stages run in one process."""

import re
from collections.abc import Callable, Sequence

from voxmesh.core.settings import STAGES, Settings, Stage
from voxmesh.errors import StartupError

SHARED_BY_DEFAULT: tuple[Stage, ...] = ("talker", "vocoder")


def process_groups(
    settings: Settings, stages: Sequence[Stage], on_gpu: Callable[[Stage], bool]
) -> list[tuple[Stage, ...]]:
    """The stages of each kind of process, in pipeline order. A group is started once for each of its replicas.

    `stages` are those of the mesh, and --share-process may name others, which are ignored.
    """
    present = [stage for stage in STAGES if stage in stages]
    shared = _shared_stages(settings, present, on_gpu)
    groups = [shared if stage in shared else (stage,) for stage in present]
    return list(dict.fromkeys(groups))


def _shared_stages(settings: Settings, present: Sequence[Stage], on_gpu: Callable[[Stage], bool]) -> tuple[Stage, ...]:
    names = set(settings.share_process)
    option = f"--share-process {','.join(settings.share_process)}"
    if len(names) > 1 and names & {"auto", "off"}:
        raise StartupError(f"{option}: give auto, off or the names of stages, and not a mix of those")
    if names <= {"off"}:
        return ()
    if names == {"auto"}:
        can_share = all(stage in present and on_gpu(stage) for stage in SHARED_BY_DEFAULT)
        return SHARED_BY_DEFAULT if can_share and not _reason_not_to_share(settings, SHARED_BY_DEFAULT, on_gpu) else ()
    if len(names) == 1:
        raise StartupError(f"{option}: name at least two stages, as talker,vocoder")
    shared = tuple(stage for stage in present if stage in names)
    if len(shared) > 1 and (reason := _reason_not_to_share(settings, shared, on_gpu)):
        raise StartupError(f"{option}: {reason}")
    return shared


def _reason_not_to_share(settings: Settings, stages: Sequence[Stage], on_gpu: Callable[[Stage], bool]) -> str | None:
    """Why these stages cannot share a process, if they cannot."""
    if "thinker" in stages and settings.tensor_parallel > 1:
        return "a thinker that --tensor-parallel splits needs processes of its own"
    devices = {stage: _canonical_device(settings.device_of(stage)) if on_gpu(stage) else "cpu" for stage in stages}
    if len(set(devices.values())) > 1:
        places = ", ".join(f"the {stage} is on {device}" for stage, device in devices.items())
        return f"stages in one process need the same device, but {places}"
    replicas = {stage: settings.replicas.get(stage, 1) for stage in stages}
    if len(set(replicas.values())) > 1:
        counts = ", ".join(f"the {stage} has {count}" for stage, count in replicas.items())
        return f"stages in one process need equally many --replicas, but {counts}"
    return None


def _canonical_device(device: str) -> str:
    """The name of a GPU with its index, so that two names of one GPU compare equal."""
    return "cuda:0" if re.fullmatch("auto|cuda", device) else device
