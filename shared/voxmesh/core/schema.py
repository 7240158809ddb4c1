"""Tensor schemas: what may cross an edge between two stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from voxmesh.errors import InvalidInput

Tensors = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Dim:
    """A named dimension. It has one size in all the fields of an item.

    Only a dynamic one may differ between the items of a list.
    """

    name: str
    size: int | None = None
    dynamic: bool = False
    min: int = 1
    max: int | None = None

    def __str__(self) -> str:
        return f"{self.name}={self.size}" if self.size is not None else self.name + "*" * self.dynamic


class Field:
    """One tensor. Floats must be finite; `values` bounds integers."""

    def __init__(self, dtype: str, *dims: Dim, values: range | None = None) -> None:
        self.dtype = np.dtype(dtype)
        self.dims = dims
        self.values = values

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.dims))}]"

    def validate(self, name: str, tensor: np.ndarray, bound: dict[str, int]) -> None:
        """Check `tensor` against the sizes in `bound`, and bind those that it is the first to name."""
        if tensor.dtype != self.dtype:
            raise InvalidInput(f"field '{name}': expected dtype {self.dtype}, got {tensor.dtype}")
        if tensor.ndim != len(self.dims):
            raise InvalidInput(
                f"field '{name}': expected rank {len(self.dims)}, {self}, "
                f"got rank {tensor.ndim}, shape {list(tensor.shape)}"
            )
        for dim, size in zip(self.dims, tensor.shape, strict=True):
            expected = dim.size if dim.size is not None else bound.setdefault(dim.name, size)
            if size != expected:
                raise InvalidInput(f"field '{name}', dimension '{dim.name}': expected {expected}, got {size}")
            if size < dim.min:
                raise InvalidInput(f"field '{name}', dimension '{dim.name}': expected at least {dim.min}, got {size}")
            if dim.max is not None and size > dim.max:
                raise InvalidInput(f"field '{name}', dimension '{dim.name}': expected at most {dim.max}, got {size}")
        if not isinstance(tensor, np.ndarray):  # Reading the values of a tensor on a GPU would wait for the GPU.
            return
        if self.dtype.kind == "f" and not np.isfinite(tensor).all():
            raise InvalidInput(f"field '{name}': holds NaN or infinity")
        if self.values is not None and tensor.size:
            for value in (int(tensor.min()), int(tensor.max())):
                if value not in self.values:
                    raise InvalidInput(
                        f"field '{name}': expected values from {self.values[0]} to {self.values[-1]}, got {value}"
                    )


class Schema:
    """The tensors of one item."""

    def __init__(self, **fields: Field) -> None:
        self.fields = fields
        self.dynamic = {dim.name for field in fields.values() for dim in field.dims if dim.dynamic}

    def __str__(self) -> str:
        return ", ".join(f"{name}: {field}" for name, field in self.fields.items())

    def validate(self, item: Tensors, bound: Mapping[str, int] | None = None) -> dict[str, int]:
        """Return the sizes of the item's free dimensions."""
        if item.keys() != self.fields.keys():
            raise InvalidInput(f"expected fields {sorted(self.fields)}, got {sorted(item)}")
        sizes = dict(bound or {})
        for name, field in self.fields.items():
            field.validate(name, item[name], sizes)
        return sizes

    def validate_list(self, items: Sequence[Tensors]) -> list[dict[str, int]]:
        """Validate items that may differ in the dynamic dimensions alone."""
        sizes: list[dict[str, int]] = []
        shared: dict[str, int] = {}
        for index, item in enumerate(items):
            try:
                sizes.append(self.validate(item, shared))
            except InvalidInput as error:
                raise InvalidInput(f"item {index}: {error}") from None
            shared = {name: size for name, size in sizes[0].items() if name not in self.dynamic}
        return sizes

    def collate(self, items: Sequence[Tensors]) -> tuple[dict[str, np.ndarray], dict[str, list[int]]]:
        """Stack items into fresh zero-padded arrays, with the true sizes of each dynamic dimension."""
        sizes = self.validate_list(items)
        batch = {}
        for name, field in self.fields.items():
            shape = np.max([item[name].shape for item in items], axis=0).astype(int)
            batch[name] = np.zeros((len(items), *shape), field.dtype)
            for row, item in enumerate(items):
                batch[name][row, ...][tuple(map(slice, item[name].shape))] = item[name]
        return batch, {name: [size[name] for size in sizes] for name in self.dynamic}


class Edge:
    """The kinds of chunk that cross an edge, each with its schema."""

    def __init__(self, **kinds: Schema) -> None:
        self.kinds = kinds

    def validate(self, kind: str, tensors: Tensors) -> None:
        if kind not in self.kinds:
            raise InvalidInput(f"expected input of kind {' or '.join(self.kinds)}, got {kind!r:.60}")
        self.kinds[kind].validate(tensors)

    def describe(self) -> dict[str, str]:
        return {kind: str(schema) for kind, schema in self.kinds.items()}


NO_TENSORS = Schema()
