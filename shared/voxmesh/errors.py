"""Errors that reach a caller. Each class carries its gRPC and HTTP status."""

from enum import IntEnum
from typing import Any, ClassVar

from voxmesh.v1 import types_pb2

REASON_TRAILER = "x-error-reason"  # in gRPC, the name of a `Reason`
RETRY_AFTER_TRAILER = "retry-after"  # in gRPC, a number of seconds


class Reason(IntEnum):
    """The causes that a caller may want to act on. A message is for people, and may change."""

    UNSPECIFIED = types_pb2.ERROR_REASON_UNSPECIFIED
    CONTEXT_FULL = types_pb2.ERROR_REASON_CONTEXT_FULL
    REPLICA_LOST = types_pb2.ERROR_REASON_REPLICA_LOST
    MEDIA_LOST = types_pb2.ERROR_REASON_MEDIA_LOST
    DRAINING = types_pb2.ERROR_REASON_DRAINING


class MeshError(Exception):
    """A failure with a message that is fit to show to the caller. `endpoint` is that of a lost replica."""

    stage = ""  # the stage that failed, if the failure is internal to one
    retry_after_seconds = 0  # how long the server at --thinker-url asked the mesh to wait, if it did

    code: ClassVar[str] = "INTERNAL"
    http_status: ClassVar[int] = 500

    def __init__(self, *args: object, reason: Reason = Reason.UNSPECIFIED, endpoint: str = "") -> None:
        super().__init__(*args)
        self.reason = reason
        self.endpoint = endpoint

    def to_proto(self) -> types_pb2.Error:
        reason: Any = self.reason
        return types_pb2.Error(
            code=self.code,
            message=str(self),
            reason=reason,
            endpoint=self.endpoint,
            stage=self.stage,
            retry_after_seconds=self.retry_after_seconds,
        )


class InvalidInput(MeshError):
    code = "INVALID_ARGUMENT"
    http_status = 400


class Unauthenticated(MeshError):
    code = "UNAUTHENTICATED"
    http_status = 401


class Forbidden(MeshError):
    code = "PERMISSION_DENIED"
    http_status = 403


class Conflict(MeshError):
    code = "FAILED_PRECONDITION"
    http_status = 409


class NotFound(MeshError):
    code = "NOT_FOUND"
    http_status = 404


class TooLarge(MeshError):
    code = "OUT_OF_RANGE"
    http_status = 413


class Overloaded(MeshError):
    code = "RESOURCE_EXHAUSTED"
    http_status = 429


class Cancelled(MeshError):
    code = "CANCELLED"
    http_status = 499


class UpstreamFailed(MeshError):
    """The server at --thinker-url refused the mesh, failed, or broke off."""

    code = "ABORTED"
    http_status = 502


class Unavailable(MeshError):
    """The mesh cannot serve the request now. When a stage raises this, the gateway retries the request."""

    code = "UNAVAILABLE"
    http_status = 503


class TimedOut(MeshError):
    code = "DEADLINE_EXCEEDED"
    http_status = 504


class ClientTimedOut(TimedOut):
    """The client stopped sending or reading, which is no failure of the mesh."""


class StartupError(Exception):
    """A setting or a checkpoint with which a stage cannot start."""


def from_code(code: str, message: str) -> MeshError:
    """Rebuild an error that crossed the wire."""
    return {kind.code: kind for kind in MeshError.__subclasses__()}.get(code, MeshError)(message)


def from_proto(proto: types_pb2.Error) -> MeshError:
    error = from_code(proto.code, proto.message)
    error.reason = next((reason for reason in Reason if reason == proto.reason), Reason.UNSPECIFIED)
    error.endpoint = proto.endpoint
    error.stage = proto.stage
    error.retry_after_seconds = proto.retry_after_seconds
    return error
