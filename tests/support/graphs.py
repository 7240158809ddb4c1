"""Stand-ins for a CUDA graph, on machines that have none."""

from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from voxmesh.kernels.cuda import fused


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Tape(TorchDispatchMode):
    """Like a graph, it repeats operations on the same memory, and none of the Python that chose them."""

    def __init__(self, step):
        super().__init__()
        self._operations = []
        with self, patch.object(fused, "launch", self._launch):
            self._out = step()

    def _launch(self, kernel, grid, *arguments, **options):
        self._operations.append((partial(kernel[grid], *arguments, **options), []))

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        run = partial(operation, *arguments, **options or {})
        out = run()
        if "empty" in operation.__name__:
            return out.zero_()  # no kernel runs while recording, and what it would write may be an index
        self._operations.append((run, tensors_in(out)))
        return out

    def __call__(self):
        for run, outputs in self._operations:
            for output, value in zip(outputs, tensors_in(run()), strict=False):
                if output.data_ptr() != value.data_ptr():
                    output.copy_(value)
        return self._out


def taped(step):
    Tape(step)  # the run before a capture
    return Tape(step)


class NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        out = operation(*arguments, **options or {})
        assert all(tensor.is_meta for tensor in tensors_in(arguments, options, out)), f"{operation} uses the host"
        return out


class NoHostData(TorchFunctionMode):
    """The copies to a device that happen before any operation is dispatched."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        name = function.__name__
        assert name not in ("tensor", "as_tensor", "new_tensor"), f"{name} uses the host"
        if name in ("__getitem__", "__setitem__"):
            indices = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
            assert not any(isinstance(index, list | np.ndarray) for index in indices), "an index uses the host"
            assert all(map(torch.is_tensor, arguments[2:])), "an assigned number uses the host"
        return function(*arguments, **options or {})


def run_on_fake_tensors(step):
    """The step's tensors are on the meta device. It raises if it reads a value, or uses data of the host's."""
    with FakeTensorMode(allow_non_fake_inputs=True), NoHostTensors(), NoHostData():
        return step()
