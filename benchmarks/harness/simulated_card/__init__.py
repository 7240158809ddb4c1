"""A plug-in that serves Qwen3-Omni on a simulated GPU. Its output is noise, and only its timing means anything.

Everything on the host is the product's own. Each graph's replay is replaced by a wait on one shared timeline, whose
length follows from the bytes and operations of that step at the published size.
"""

from dataclasses import replace

from voxmesh.models import qwen3_omni

MODEL = replace(
    qwen3_omni.MODEL,
    name="Qwen3-Omni on a simulated GPU",
    enforces_memory_plan=False,
    stages={name: replace(spec, loader=f"{__name__}.kernels:load") for name, spec in qwen3_omni.MODEL.stages.items()},
)
