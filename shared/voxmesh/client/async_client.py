"""The client for asyncio."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Iterable,
)
from contextlib import aclosing, closing
from typing import Any, Self

import grpc

from voxmesh.client.failover import Failover
from voxmesh.client.gateways import DEFAULT_ADDRESS, Addresses, Gateways, Tls
from voxmesh.client.grpc_errors import as_mesh_errors_async
from voxmesh.client.requests import (
    Conversation,
    File,
    LiveInput,
    Rpc,
    chat_rpc,
    converse_rpc,
    open_recording,
    speak_rpc,
    status_rpc,
    transcribe_rpc,
    upload_rpc,
)
from voxmesh.client.results import join_transcription
from voxmesh.errors import MeshError
from voxmesh.v1.gateway_pb2 import (
    MeshStatus,
    Reply,
    Transcription,
)
from voxmesh.v1.live_pb2 import LiveEvent
from voxmesh.v1.types_pb2 import Event


class AsyncClient:
    """`Client` for asyncio. Streamed input may be a plain or an async iterable."""

    def __init__(self, address: Addresses = DEFAULT_ADDRESS, api_key: str = "", tls: Tls = False) -> None:
        self._gateways = Gateways(grpc.aio, address, api_key, tls)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        for channel in self._gateways.channels:
            await channel.close(None)

    def chat(self, messages: Conversation = (), **arguments: Any) -> AsyncIterator[Event]:
        return self._run(chat_rpc(messages, arguments))

    async def upload(
        self, pieces: Iterable[bytes] | AsyncIterable[bytes], messages: Conversation = (), **arguments: Any
    ) -> Reply:
        [reply] = [response async for response in self._run(upload_rpc(pieces, messages, arguments))]
        return reply

    def speak(self, text: str | Iterable[str] | AsyncIterable[str], **options: Any) -> AsyncIterator[Event]:
        return self._run(speak_rpc(text, options))

    async def transcribe(self, file: File, **options: Any) -> Transcription:
        return join_transcription([part async for part in self.transcribe_stream(file, **options)])

    async def transcribe_stream(self, file: File, **options: Any) -> AsyncIterator[Transcription]:
        with open_recording(file) as opened:
            async with aclosing(self._run(transcribe_rpc(opened, options))) as parts:
                async for part in parts:
                    yield part

    def converse(
        self, inputs: Iterable[LiveInput] | AsyncIterable[LiveInput], **settings: Any
    ) -> AsyncIterator[LiveEvent]:
        return self._run(converse_rpc(inputs, settings))

    async def status(self, timeout: float = 10) -> MeshStatus:
        [status] = [response async for response in self._run(status_rpc(timeout))]
        return status

    def _run(self, rpc: Rpc) -> AsyncGenerator[Any, None]:
        if not self._gateways.can_fail_over:
            return self._attempt(rpc, [rpc.first], rpc.inputs)
        failover = Failover(self._gateways, rpc)
        attempt = self._attempt(rpc, failover.begin_attempt(), failover.inputs.read_async())
        return self._with_retries(rpc, failover, attempt)

    def _attempt(self, rpc: Rpc, opening: list[Any], inputs: Any) -> AsyncGenerator[Any, None]:
        request = _chain(opening, inputs) if rpc.streams_requests else opening[0]
        return _responses(rpc, self._gateways.call(rpc.method, request, timeout=rpc.timeout_seconds))

    async def _with_retries(
        self, rpc: Rpc, failover: Failover, attempt: AsyncGenerator[Any, None]
    ) -> AsyncGenerator[Any, None]:
        with closing(failover.inputs):
            while True:
                try:
                    async with aclosing(attempt):
                        async for message in attempt:
                            for event in failover.on_message(message):
                                yield event
                    return
                except MeshError as error:
                    if (retry := failover.on_error(error)) is None:
                        return
                for event in retry.events:
                    yield event
                await asyncio.sleep(retry.delay_seconds)
                attempt = self._attempt(rpc, failover.begin_attempt(), failover.inputs.read_async())


async def _responses(rpc: Rpc, call: Any) -> AsyncGenerator[Any, None]:
    try:
        async with as_mesh_errors_async(call):
            if rpc.streams_responses:
                async for response in call:
                    yield response
            else:
                yield await call
    finally:
        call.cancel()


async def _chain(opening: list[Any], inputs: Iterable[Any] | AsyncIterable[Any]) -> AsyncIterator[Any]:
    for request in opening:
        yield request
    if isinstance(inputs, AsyncIterable):
        async for request in inputs:
            yield request
    else:
        for request in inputs:
            yield request
