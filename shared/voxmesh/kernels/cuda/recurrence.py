"""The CUDA back end's recurrence of a Gated DeltaNet, with its start-up check."""

from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from voxmesh.kernels.cuda.fused.recurrence import recur
from voxmesh.kernels.delta_rule import DeltaRecurrence, Recurrence
from voxmesh.kernels.layout import Layout
from voxmesh.kernels.transfer import upload
from voxmesh.scheduling.states import EMPTY, MAX_DRAFTS

# As `Layout.state_runs`: a prompt, a token after a snapshot, and drafts after a replay within one slot.
TRIAL_RUNS = np.array([[EMPTY, 0, 0, 4, 0, 0], [1, 2, 4, 1, 0, 0], [3, 3, 5, 2, 1, 1]], np.int32)
TRIAL_TOKENS = 7
TRIAL_SLOTS = 4


def recurrence(cuda: Any, reference: DeltaRecurrence) -> Recurrence:
    def trial(run: Recurrence) -> list[Tensor]:
        history_floats = (len(reference.taps) - 1 + MAX_DRAFTS) * reference.input_width
        cache = cuda._noise(TRIAL_SLOTS, reference.state_floats + history_floats).float()
        projected = cuda._noise(TRIAL_TOKENS, reference.input_width + reference.heads * reference.value_dim)
        layout = Layout([], cuda.device)
        layout.state_runs = TRIAL_RUNS
        layout.state_waves = [upload(TRIAL_RUNS, cuda.device)]
        return [run(projected, cache, layout), cache]

    sizes = (reference.heads, reference.key_heads, reference.key_dim, reference.value_dim, len(reference.taps))
    fast: Recurrence = partial(recur, reference)
    return cuda._checked(("delta rule", *sizes), fast, reference, trial)
