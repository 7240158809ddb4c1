"""The unit of data in a stream, and its protobuf form."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from voxmesh.errors import InvalidInput
from voxmesh.v1 import stages_pb2
from voxmesh.v1.types_pb2 import Message, Segment, Tensor, TokenLogprob, ToolCall, Trail, Work

DTYPES = ("float32", "int64", "int32", "uint8")
MESSAGE_FIELDS = frozenset(("trail", "tool_call", "work"))
REPEATED_FIELDS = frozenset(("tokens", "messages", "segments", "logprobs"))
LOW_DETAIL = "low"
HIGH_DETAIL = "high"


@dataclass
class Chunk:
    """See `Chunk` in stages.proto."""

    kind: str
    text: str = ""
    tokens: Sequence[int] = ()
    messages: Sequence[Message] = ()
    tensors: Mapping[str, np.ndarray] = field(default_factory=dict)
    boundary: bool = False
    sample_rate: int = 0
    language: str = ""
    trail: Trail | None = None
    tool_call: ToolCall | None = None
    work: Work | None = None
    segments: Sequence[Segment] = ()
    pause_frames: int = 0
    voice: str = ""
    logprobs: Sequence[TokenLogprob] = ()
    detail: str = ""

    def to_proto(self, with_data: bool = True) -> stages_pb2.Chunk:
        proto = stages_pb2.Chunk()
        self.fill(proto, with_data)
        return proto

    def fill(self, proto: stages_pb2.Chunk, with_data: bool = True) -> None:
        """Write the chunk into an empty message. Most fields of most chunks are empty, and those cost nothing."""
        proto.SetInParent()
        for name, value in vars(self).items():
            if name in MESSAGE_FIELDS:
                if value is not None:
                    getattr(proto, name).CopyFrom(value)
            elif not value or name == "tensors":
                continue
            elif name in REPEATED_FIELDS:
                getattr(proto, name).extend(value)
            else:
                setattr(proto, name, value)
        for name, array in self.tensors.items():
            proto.tensors[name].CopyFrom(tensor_to_proto(array, with_data))

    @classmethod
    def from_proto(cls, proto: stages_pb2.Chunk, buffers: Sequence[bytes] | None = None) -> "Chunk":
        """`buffers` holds the tensors' bytes, in name order, when they travelled beside the header."""
        fields = {descriptor.name: value for descriptor, value in proto.ListFields()}
        described = fields.get("tensors", {})
        names = sorted(described)
        if buffers is None:
            buffers = [described[name].data for name in names]
        if len(buffers) != len(names):
            raise InvalidInput(f"{len(names)} tensors came with {len(buffers)} buffers")
        fields["tensors"] = {
            name: tensor_from_proto(name, described[name], data) for name, data in zip(names, buffers, strict=True)
        }
        return cls(**{"kind": "", **fields})


@cache
def _dtype_name(dtype: np.dtype) -> str:
    return dtype.name  # cached, since NumPy computes this slowly on each access


def tensor_to_proto(array: np.ndarray, with_data: bool = True) -> Tensor:
    return Tensor(dtype=_dtype_name(array.dtype), shape=array.shape, data=array.tobytes() if with_data else b"")


def tensor_from_proto(name: str, proto: Tensor, data: bytes) -> np.ndarray:
    if proto.dtype not in DTYPES:
        raise InvalidInput(f"field '{name}': dtype must be one of {', '.join(DTYPES)}, got {proto.dtype!r:.40}")
    shape = proto.shape[:]
    try:
        typed = proto.floats or proto.ints
        if typed and (data or (proto.floats and (proto.ints or proto.dtype != "float32"))):
            raise ValueError("give either `data`, `ints` or, for float32, `floats`")
        values = np.fromiter(typed, proto.dtype, len(typed)) if typed else np.frombuffer(data, proto.dtype)
        if min(shape, default=0) < 0 or values.size != math.prod(shape[:64]):
            raise ValueError(f"{values.size} values do not fill shape {shape[:8]}")
        return values.reshape(shape)
    except (ValueError, OverflowError) as error:
        raise InvalidInput(f"field '{name}': {error}") from None
