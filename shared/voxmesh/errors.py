"""Errors that reach a caller. Each class carries its gRPC and HTTP status."""

from typing import ClassVar


class MeshError(Exception):
    """A failure with a message that is fit to show to the caller."""

    code: ClassVar[str] = "INTERNAL"
    http_status: ClassVar[int] = 500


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


class Unavailable(MeshError):
    """From a stage, it makes the gateway try the request again."""

    code = "UNAVAILABLE"
    http_status = 503


class TimedOut(MeshError):
    code = "DEADLINE_EXCEEDED"
    http_status = 504


class StartupError(Exception):
    """A setting or a checkpoint with which a stage cannot start."""


def from_code(code: str, message: str) -> MeshError:
    """Rebuild an error that crossed the wire."""
    return {kind.code: kind for kind in MeshError.__subclasses__()}.get(code, MeshError)(message)
