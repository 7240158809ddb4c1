"""Layer normalisation with a checkpoint's weight and bias."""

import torch.nn.functional as F

from voxmesh.kernels import Kernels
from voxmesh.kernels.reference import Linear
from voxmesh.weights.tensors import Take


def layer_norm(take: Take, kernels: Kernels, name: str, width: int, eps: float = 1e-5) -> Linear:
    weight = kernels.place(take(f"{name}.weight", width))
    bias = kernels.place(take(f"{name}.bias", width))
    return lambda x: F.layer_norm(x, (width,), weight, bias, eps)
