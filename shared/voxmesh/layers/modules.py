"""transformers' own modules, such as encoder towers, on our weights and kernels."""

from collections.abc import Callable

from torch import Tensor, nn

from voxmesh.kernels.reference import Kernels, Linear
from voxmesh.weights.tensors import Take


class _Linear(nn.Module):
    def __init__(self, multiply: Linear, in_features: int) -> None:
        super().__init__()
        self.in_features = in_features
        self._multiply = multiply

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def load_module(build: Callable[[], nn.Module], take: Take, kernels: Kernels) -> nn.Module:
    """Build one of transformers' modules with the checkpoint's tensors, and its matrix products on our kernels."""
    from transformers.initialization import no_init_weights

    with no_init_weights():
        module = build()
    for path, submodule in list(module.named_modules()):
        tensors = {
            name: take(f"{path}.{name}".lstrip("."), *parameter.shape)
            for name, parameter in submodule.named_parameters(recurse=False)
        }
        if isinstance(submodule, nn.Linear):
            module.set_submodule(path, _Linear(kernels.linear(**tensors), submodule.in_features))
        else:
            for name, tensor in tensors.items():
                setattr(submodule, name, nn.Parameter(kernels.place(tensor), requires_grad=False))
    return module.to(kernels.device).eval()
