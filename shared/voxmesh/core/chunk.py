"""The unit of data in a stream, and its protobuf form."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from voxmesh.errors import InvalidInput
from voxmesh.v1 import stages_pb2
from voxmesh.v1.types_pb2 import Message, Segment, Tensor, TokenLogprob, ToolCall, Trail, Work

DTYPES = ("float32", "int64", "int32", "uint8")
LOW_DETAIL = "low"  # as the text of an image's chunk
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

    def to_proto(self, with_data: bool = True) -> stages_pb2.Chunk:
        return stages_pb2.Chunk(
            kind=self.kind,
            text=self.text,
            tokens=self.tokens,
            messages=self.messages,
            tensors={name: tensor_to_proto(array, with_data) for name, array in self.tensors.items()},
            boundary=self.boundary,
            sample_rate=self.sample_rate,
            language=self.language,
            trail=self.trail,
            tool_call=self.tool_call,
            work=self.work,
            segments=self.segments,
            pause_frames=self.pause_frames,
            voice=self.voice,
            logprobs=self.logprobs,
        )

    @classmethod
    def from_proto(cls, proto: stages_pb2.Chunk, buffers: Sequence[bytes] | None = None) -> "Chunk":
        """`buffers` holds the tensors' bytes, in name order, when they travelled beside the header."""
        names = sorted(proto.tensors)
        if buffers is None:
            buffers = [proto.tensors[name].data for name in names]
        if len(buffers) != len(names):
            raise InvalidInput(f"{len(names)} tensors came with {len(buffers)} buffers")
        tensors = {
            name: tensor_from_proto(name, proto.tensors[name], data) for name, data in zip(names, buffers, strict=True)
        }
        return cls(
            proto.kind,
            proto.text,
            proto.tokens,
            proto.messages,
            tensors,
            proto.boundary,
            proto.sample_rate,
            proto.language,
            proto.trail if proto.HasField("trail") else None,
            proto.tool_call if proto.HasField("tool_call") else None,
            proto.work if proto.HasField("work") else None,
            proto.segments,
            proto.pause_frames,
            proto.voice,
            proto.logprobs,
        )


def tensor_to_proto(array: np.ndarray, with_data: bool = True) -> Tensor:
    return Tensor(dtype=array.dtype.name, shape=array.shape, data=array.tobytes() if with_data else b"")


def tensor_from_proto(name: str, proto: Tensor, data: bytes) -> np.ndarray:
    if proto.dtype not in DTYPES:
        raise InvalidInput(f"field '{name}': dtype must be one of {', '.join(DTYPES)}, got {proto.dtype!r:.40}")
    shape = list(proto.shape)
    try:
        typed = list(proto.floats) + list(proto.ints)
        if typed and (data or (proto.floats and proto.dtype != "float32")):
            raise ValueError("give either `data`, `ints` or, for float32, `floats`")
        values = np.array(typed, proto.dtype) if typed else np.frombuffer(data, proto.dtype)
        if min(shape, default=0) < 0 or values.size != math.prod(shape[:64]):
            raise ValueError(f"{values.size} values do not fill shape {shape[:8]}")
        return values.reshape(shape)
    except (ValueError, OverflowError) as error:
        raise InvalidInput(f"field '{name}': {error}") from None
