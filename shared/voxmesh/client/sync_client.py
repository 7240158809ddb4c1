"""The blocking client."""

import time
from collections.abc import (
    Callable,
    Generator,
    Iterable,
    Iterator,
)
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any, Self

import grpc

from voxmesh.client.failover import Failover
from voxmesh.client.gateways import DEFAULT_ADDRESS, Addresses, Gateways, Tls
from voxmesh.client.grpc_errors import as_mesh_errors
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


class Client:
    """A client of a mesh. Closing one of its iterators early cancels that request in every stage.

    With several addresses, a call goes on at the next gateway when one is lost. `tls` is True to trust the usual
    authorities, or the PEM file of one of your own.
    """

    def __init__(self, address: Addresses = DEFAULT_ADDRESS, api_key: str = "", tls: Tls = False) -> None:
        self._gateways = Gateways(grpc, address, api_key, tls)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for channel in self._gateways.channels:
            channel.close()

    def chat(self, messages: Conversation = (), **arguments: Any) -> Iterator[Event]:
        """Stream a reply. The arguments are those of `make_request`."""
        return self._run(chat_rpc(messages, arguments))

    def upload(self, pieces: Iterable[bytes], messages: Conversation = (), **arguments: Any) -> Reply:
        """Send an audio file piece by piece, and wait for the whole reply."""
        [reply] = self._run(upload_rpc(pieces, messages, arguments))
        return reply

    def speak(self, text: str | Iterable[str], **options: Any) -> Iterator[Event]:
        """Stream speech for a text, which may itself still be arriving."""
        return self._run(speak_rpc(text, options))

    def transcribe(self, file: File, **options: Any) -> Transcription:
        """The transcript of an audio or video file, given as bytes or a path.

        `options` holds fields of `Hearing` and of `Options`, such as `language`. `timestamps` is "segment" by default.
        """
        return join_transcription(list(self.transcribe_stream(file, **options)))

    def transcribe_stream(self, file: File, **options: Any) -> Iterator[Transcription]:
        """Stream the transcript in parts, each as soon as it is ready."""
        with open_recording(file) as opened:
            yield from self._run(transcribe_rpc(opened, options))

    def converse(self, inputs: Iterable[LiveInput], **settings: Any) -> Iterator[LiveEvent]:
        """Talk live. An input is a piece of 16-bit PCM or a `LiveRequest`; the last reply follows the last input.

        `settings` holds fields of `LiveSettings` and of `Options`.
        """
        return self._run(converse_rpc(inputs, settings))

    def status(self, timeout: float = 10) -> MeshStatus:
        [status] = self._run(status_rpc(timeout))
        return status

    def _run(self, rpc: Rpc) -> Iterator[Any]:
        """A streaming call starts at once, and not at the first read."""
        if not self._gateways.can_fail_over:
            return self._attempt(rpc, [rpc.first], rpc.inputs)
        failover = Failover(self._gateways, rpc)
        return self._with_retries(rpc, failover, self._attempt(rpc, failover.begin_attempt(), failover.inputs.read()))

    def _attempt(self, rpc: Rpc, opening: list[Any], inputs: Iterable[Any]) -> Generator[Any, None, None]:
        request = chain(opening, inputs) if rpc.streams_requests else opening[0]
        start = partial(self._gateways.call, rpc.method, request, timeout=rpc.timeout_seconds)
        return _responses(start()) if rpc.streams_responses else _single_response(start)

    def _with_retries(self, rpc: Rpc, failover: Failover, attempt: Generator[Any, None, None]) -> Iterator[Any]:
        while True:
            try:
                with closing(attempt):
                    for message in attempt:
                        yield from failover.on_message(message)
                return
            except MeshError as error:
                if (retry := failover.on_error(error)) is None:
                    return
            yield from retry.events
            time.sleep(retry.delay_seconds)
            attempt = self._attempt(rpc, failover.begin_attempt(), failover.inputs.read())


def _single_response(start: Callable[[], Any]) -> Generator[Any, None, None]:
    with as_mesh_errors():
        yield start()


def _responses(call: Any) -> Generator[Any, None, None]:
    try:
        with as_mesh_errors():
            yield from call
    finally:
        call.cancel()
