"""Layer normalisation with a checkpoint's weight and bias."""

from voxmesh.kernels import Kernels
from voxmesh.kernels.reference import LayerNorm
from voxmesh.weights.tensors import Take


def layer_norm(take: Take, kernels: Kernels, name: str, width: int, eps: float = 1e-5) -> LayerNorm:
    return LayerNorm(kernels.place(take(f"{name}.weight", width)), kernels.place(take(f"{name}.bias", width)), eps)
