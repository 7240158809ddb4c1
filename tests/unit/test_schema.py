import random

import numpy as np
import pytest

from voxmesh.core.chunk import Chunk
from voxmesh.core.schema import Dim, Field, Schema
from voxmesh.errors import InvalidInput
from voxmesh.v1 import stages_pb2
from voxmesh.v1.types_pb2 import Tensor


def random_schema(rng):
    dims = [Dim(f"d{i}", dynamic=rng.random() < 0.5) for i in range(3)] + [Dim("fixed", 2)]
    fields = {f"f{i}": Field("float32", *rng.sample(dims, rng.randint(1, 3))) for i in range(rng.randint(1, 3))}
    return Schema(**fields), sorted({dim for field in fields.values() for dim in field.dims}, key=str)


def item_of(schema, sizes):
    shapes = {name: [sizes[dim.name] for dim in field.dims] for name, field in schema.fields.items()}
    return {name: 1 + np.random.default_rng(0).random(shape, np.float32) for name, shape in shapes.items()}


def test_a_list_may_differ_in_exactly_the_dynamic_dimensions():
    for seed in range(500):
        schema, dims = random_schema(rng := random.Random(seed))
        sizes = {dim.name: dim.size or rng.randint(1, 4) for dim in dims}
        for dim in dims:
            size = sizes[dim.name]
            items = [item_of(schema, sizes), item_of(schema, sizes | {dim.name: size + 1})]
            if dim.dynamic:
                assert schema.collate(items)[1][dim.name] == [size, size + 1]
            else:
                with pytest.raises(
                    InvalidInput, match=f"item 1: field .*'{dim.name}': expected {size}, got {size + 1}"
                ):
                    schema.collate(items)


def test_collation_keeps_every_value_and_pads_with_zeros():
    for seed in range(300):
        schema, dims = random_schema(rng := random.Random(seed))
        items = [item_of(schema, {d.name: rng.randint(1, 5) if d.dynamic else 2 for d in dims}) for _ in range(4)]
        batch, lengths = schema.collate(items)
        for row, item in enumerate(items):
            for name, field in schema.fields.items():
                own = tuple(slice(lengths[dim.name][row] if dim.dynamic else None) for dim in field.dims)
                assert np.array_equal(batch[name][row][own], item[name])
                assert np.count_nonzero(batch[name][row]) == item[name].size


FRAMES = Dim("frames", dynamic=True, max=9)
PAIR = Schema(x=Field("float32", FRAMES, Dim("width", 2)), codes=Field("int64", FRAMES, values=range(5)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codes": np.zeros(4, int)}, "field 'codes', dimension 'frames': expected 3, got 4"),
        ({"codes": np.array([0, 5, 1])}, "field 'codes': expected values from 0 to 4, got 5"),
        ({"x": np.zeros(3, "f4")}, r"field 'x': expected rank 2, float32\[frames\*, width=2\], got rank 1"),
        ({"x": np.zeros((3, 2))}, "expected dtype float32, got float64"),
        ({"x": np.zeros((0, 2), "f4")}, "expected at least 1, got 0"),
        ({"x": np.zeros((10, 2), "f4")}, "expected at most 9, got 10"),
        ({"x": np.full((3, 2), np.nan, "f4")}, "NaN"),
        ({"y": np.zeros(1)}, "expected fields"),
    ],
)
def test_a_bad_item_is_named(change, message):
    with pytest.raises(InvalidInput, match=message):
        PAIR.validate({"x": np.zeros((3, 2), "f4"), "codes": np.zeros(3, int)} | change)


@pytest.mark.parametrize(
    "tensor",
    [
        Tensor(dtype="object", shape=[1], data=b"12345678"),
        Tensor(dtype="float32", shape=[2], data=b"1234"),
        Tensor(dtype="float32", shape=[1], data=b"123"),
        Tensor(dtype="float32", shape=[-1], data=b"1234"),
        Tensor(dtype="float32", shape=[2**62, 2**62, 0]),
        Tensor(dtype="uint8", shape=[1], ints=[300]),
        Tensor(dtype="int64", shape=[1], floats=[0.5]),
    ],
)
def test_a_malformed_tensor_is_refused(tensor):
    with pytest.raises(InvalidInput, match="field 'x'"):
        Chunk.from_proto(stages_pb2.Chunk(tensors={"x": tensor}))
