"""A plug-in that serves Qwen3-Omni or Qwen3-TTS on a simulated GPU. Only the timing of its output means anything.

Everything on the host is the product's own. Each graph's replay is replaced by a wait on one shared timeline, whose
length follows from the bytes and operations of that step at the published size.
"""

from dataclasses import replace

from voxmesh.models import qwen3_omni, qwen3_tts
from voxmesh.plugin import Model


def _simulated(model: Model) -> Model:
    stages = {name: replace(spec, loader=f"{__name__}.kernels:load") for name, spec in model.stages.items()}
    return replace(model, name=f"{model.name} on a simulated GPU", enforces_memory_plan=False, stages=stages)


OMNI = _simulated(qwen3_omni.MODEL)
TTS = _simulated(qwen3_tts.MODEL)
