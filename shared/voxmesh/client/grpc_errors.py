"""gRPC statuses, raised as subclasses of `MeshError`."""

import asyncio
from collections.abc import (
    AsyncIterator,
    Coroutine,
    Iterator,
)
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc

from voxmesh import errors

LATE_STATUS_SECONDS = 0.02


@contextmanager
def as_mesh_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        translated = errors.from_code(error.code().name, error.details() or "")
        trailers: Any = error.trailing_metadata() or ()
        for name, value in trailers:
            if name == errors.REASON_TRAILER:
                translated.reason = errors.Reason.__members__.get(str(value), errors.Reason.UNSPECIFIED)
            elif name == errors.RETRY_AFTER_TRAILER and str(value).isdecimal():
                translated.retry_after_seconds = int(value)
        raise translated from None


def _result_without_waiting(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return finished.value
    raise AssertionError("the call is done, so its status needs no wait")


@asynccontextmanager
async def as_mesh_errors_async(call: Any) -> AsyncIterator[None]:
    """If a refusal crosses one of our writes, grpc.aio sets INTERNAL too, just before or after the true status.

    So each status is recorded at the moment that it is set.
    """
    refusals = []

    def record_status(done: Any) -> None:
        code, trailers, details = map(_result_without_waiting, (done.code(), done.trailing_metadata(), done.details()))
        if code not in (grpc.StatusCode.OK, grpc.StatusCode.INTERNAL):
            refusals.append(grpc.aio.AioRpcError(code, grpc.aio.Metadata(), trailers, details))

    call.add_done_callback(record_status)
    with as_mesh_errors():
        try:
            yield
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INTERNAL:
                await asyncio.sleep(LATE_STATUS_SECONDS)
            raise refusals[0] if refusals else error from None
