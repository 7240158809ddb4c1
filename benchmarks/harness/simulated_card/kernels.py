"""The back end whose graphs only wait, and the loader that builds the real workers on it."""

import pkgutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.simulated_card.card import Card, step_seconds
from voxmesh.kernels import Kernels
from voxmesh.plugin import LoadContext, Worker
from voxmesh.registry import BY_MODEL_TYPE
from voxmesh.weights.checkpoint import Checkpoint


class SimulatedKernels(Kernels):
    """Until `is_serving`, a graph runs its step on the CPU. Then it gives that step's last output, later."""

    has_graphs = True
    is_serving = False

    def __init__(self, device: str, card: Card, model_type: str, max_tokens: int) -> None:
        super().__init__(torch.device(device), torch.float32)
        self.max_graph_tokens = max_tokens
        self._card = card
        self._model_type = model_type
        self._ends_at = 0.0

    def capture(self, step: Any) -> Callable[[], Tensor]:
        seconds = step_seconds(self._model_type, step.func.__self__.name, step.args[0].rows)
        output = step()
        output = torch.rand_like(output) / 2 if output.is_floating_point() else torch.ones_like(output)

        def replay() -> Tensor:
            if not self.is_serving:
                return step()
            self._ends_at = self._card.launch(seconds)
            return output

        return replay

    def download(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        ends_at = self._ends_at

        def wait() -> np.ndarray:
            time.sleep(max(0, ends_at - time.monotonic()))
            return tensor.numpy()

        return wait


def load(context: LoadContext) -> Worker[Any, Any]:
    settings = context.settings
    model_type = Checkpoint(settings.model).model_type
    kernels = SimulatedKernels(settings.device, Card(Path(settings.model)), model_type, settings.max_batch_tokens)
    context.backend = kernels
    worker = pkgutil.resolve_name(BY_MODEL_TYPE[model_type].stages[context.stage].loader)(context)
    kernels.is_serving = True
    return worker
