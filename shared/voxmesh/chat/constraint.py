"""Holding a reply to its grammar: the tokens that may come next. llguidance runs in the `matcher_server`."""

import asyncio
import json
import re
import secrets
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np

from voxmesh.chat import matcher_server
from voxmesh.chat.grammar import Grammar
from voxmesh.chat.schema_bounds import TokenCapacity
from voxmesh.chat.template import Template
from voxmesh.errors import InvalidInput, MeshError, TimedOut

BRACKETED_STRING = re.compile(r'(?<=[\[{,:]")[<\[][^"\\]+(?=")')  # in compact JSON
TIMEOUT_SECONDS = 30
TOO_COSTLY = (
    "the JSON schema or a tool's parameters cannot be enforced within the limits: "
    f"{matcher_server.MAX_MEMORY_MIB} MiB of memory, {matcher_server.MAX_COMPILE_SECONDS:g} s to compile, "
    f"{matcher_server.MAX_TOKEN_SECONDS:g} s for one token, "
    f"{matcher_server.MEAN_TOKEN_SECONDS:g} s for a token on average, "
    "and references that nest no deeper than the stack"
)


class GrammarVocabulary:
    """A model's tokens as llguidance sees them, and the server that holds them. Making one takes about a second."""

    def __init__(self, template: Template, size: int, eos_tokens: Collection[int | None]) -> None:
        self.size = size
        self.eos_tokens = sorted(token for token in eos_tokens if token is not None and token < size)
        self._template = template
        self._lock = threading.Lock()
        self._start_server()

    def _start_server(self) -> None:
        mark = secrets.token_hex(16)
        controls = set(self._template.controls)

        def rename(found: re.Match[str]) -> str:
            """llguidance tokenizes the text that a grammar forces, and a schema's text must not spell a control."""
            name = found[0]
            return name[0] + mark + name[1:] if name in controls else name

        self._server, server_end = socket.socketpair()
        with server_end:
            command = [sys.executable, matcher_server.__file__]
            process = subprocess.Popen(command, stdin=server_end.fileno(), process_group=0)
        weakref.finalize(self, _stop_server, self._server, process)
        description = BRACKETED_STRING.sub(rename, self._template.tokenizer_json())
        with self._server.makefile("rwb") as stream:
            matcher_server.send(stream, [description, self.size, min(self.eos_tokens, default=None)])
            error, tokens = json.loads(stream.readline())
        if error:
            raise InvalidInput(f"this model's tokenizer allows no JSON, tools or logprobs: {error}")
        self._token_bytes = [bytes.fromhex(token).replace(mark.encode(), b"") for token in tokens]
        self.capacity = TokenCapacity.of(self._token_bytes)

    def bytes_of(self, token: int) -> bytes:
        return self._token_bytes[token]

    def connect(self) -> socket.socket:
        """Return a socket to a new matcher process. A server that has died is replaced."""
        connection, matcher_end = socket.socketpair()
        with matcher_end, self._lock:
            try:
                socket.send_fds(self._server, [b"\0"], [matcher_end.fileno()])
            except ConnectionError:
                self._start_server()
                socket.send_fds(self._server, [b"\0"], [matcher_end.fileno()])
        return connection


def _stop_server(connection: socket.socket, process: "subprocess.Popen[bytes]") -> None:
    connection.close()
    process.kill()
    process.wait()


class Constraint:
    """A constraint follows one reply, on one thread at a time. Nothing after an end token is constrained."""

    def __init__(self, vocabulary: GrammarVocabulary, grammar: Grammar) -> None:
        self._vocabulary = vocabulary
        self._socket = vocabulary.connect()
        self._socket.settimeout(TIMEOUT_SECONDS)
        self._stream = self._socket.makefile("rb")
        weakref.finalize(self, self._socket.close)
        self._ended = False
        self._awaits_answer = False
        self._num_drafts = 0
        self.num_tokens = 0  # the reply's tokens that have been consumed
        self._send([grammar.rules, grammar.fallbacks])

    async def compiled(self) -> None:
        """Wait for the grammar without holding a thread, so that a slow one delays no other request."""
        loop = asyncio.get_running_loop()
        answered = asyncio.Event()
        loop.add_reader(self._socket.fileno(), answered.set)
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await answered.wait()
        except TimeoutError:
            raise TimedOut(f"the grammar was not compiled within {TIMEOUT_SECONDS} s") from None
        finally:
            loop.remove_reader(self._socket.fileno())
        self._receive()

    def advance(self, tokens: Sequence[int], drafts: Sequence[int]) -> None:
        """Consume the reply's new tokens, and start on the masks that `forbidden` returns."""
        if self._awaits_answer:  # The last step failed before it read its masks.
            with suppress(MeshError):  # The next answer repeats the error.
                self._receive()
        eos_tokens = self._vocabulary.eos_tokens
        self.num_tokens += len(tokens)
        self._num_drafts = len(drafts)
        if not self._ended:
            self._send([list(takewhile(lambda token: token not in eos_tokens, run)) for run in (tokens, drafts)])
        self._ended |= any(token in eos_tokens for token in tokens)

    def forbidden(self) -> np.ndarray:
        """Masks [1 + drafts, vocabulary] for the next token, and after each draft up to the first forbidden one."""
        vocabulary = self._vocabulary
        masks = np.zeros((1 + self._num_drafts, vocabulary.size), bool)
        for index, allowed in enumerate(self._receive() if self._awaits_answer else ()):
            if not self._ended:
                masks[index] = np.unpackbits(~allowed, count=vocabulary.size, bitorder="little").view(bool)
        for token in vocabulary.eos_tokens[1:]:  # llguidance knows only the first
            masks[:, token] = masks[:, vocabulary.eos_tokens[0]]
        return masks

    def close(self) -> None:
        """End the matcher's process. This is safe while another thread waits for it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _send(self, message: Any) -> None:
        self._awaits_answer = True
        with suppress(OSError):  # `_receive` reports a process that has ended.
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def _receive(self) -> list[np.ndarray]:
        self._awaits_answer = False
        try:
            error, num_masks, num_bytes = json.loads(self._stream.readline())
            bits = np.frombuffer(self._stream.read(num_bytes), np.uint8, num_bytes)
        except TimeoutError:
            raise TimedOut(f"the grammar gave no answer within {TIMEOUT_SECONDS} s") from None
        except (OSError, ValueError):
            raise InvalidInput(TOO_COSTLY) from None
        if error:
            raise InvalidInput(error)
        return list(bits.reshape(num_masks, -1)) if num_masks else []
