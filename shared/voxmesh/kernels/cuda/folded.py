"""Decoder layers as a GPU runs them for a few rows: norms, gates and residuals are folded into the products."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from voxmesh.kernels.cuda.fused import matvec
from voxmesh.kernels.layout import Layout
from voxmesh.kernels.reference import Angles, Linear, Stack

# From (qkv, angles, cache, layout) to the input of the output projection.
AttendProjected = Callable[[Tensor, Angles, Tensor, Layout], Tensor]


@dataclass
class FoldedLayer:
    add_attention: Callable[[Tensor, Angles, Tensor, Layout], Tensor]  # x + attention(norm(x))
    add_mlp: Linear  # x + mlp(norm(x))


def bits_of(weight: Any) -> int | str:
    return getattr(weight, "bits", 16)


def can_fold(layer: Any) -> bool:
    """Whether the matrix-vector kernels take all of a layer's weights. They take no 4-bit or very wide ones."""
    mlps = [layer.mlp]
    if hasattr(layer.mlp, "experts"):
        mlps = [mlp for mlp in (layer.mlp.experts[0], layer.mlp.shared) if mlp]
    products = [product for mlp in mlps for product in (mlp.gate_up, mlp.down)]
    if not layer.is_recurrent:
        products += [layer.attention.qkv, layer.attention.out]
    has_one_format = len({bits_of(mlp.gate_up.weight) for mlp in mlps}) == 1
    return has_one_format and all(matvec.supports(product.weight) for product in products)


def folded_stack(layers: Sequence[FoldedLayer], caches: Sequence[Tensor]) -> Stack:
    def run(x: Tensor, angles: Angles, layout: Layout, layer_range: range) -> Tensor:
        x = x.contiguous()
        for index in layer_range:
            x = layers[index].add_mlp(layers[index].add_attention(x, angles, caches[index], layout))
        return x

    return run


def with_attention(
    attend: AttendProjected, layer: Any, x: Tensor, delta: Tensor | None, angles: Angles, cache: Tensor, layout: Layout
) -> tuple[Tensor, Tensor]:
    """Run `layer` with its separate norms and products, but with `attend` as its attention kernel."""
    x, normed = layer.before_attention.after(x, delta)
    attended = attend(layer.attention.qkv(normed), angles, cache, layout)
    x, normed = layer.before_mlp.after(x, layer.attention.out(attended))
    return x, layer.mlp(normed)
