"""The program that runs llguidance for a thinker. It loads the tokenizer once, and forks a process for each reply.

A small schema can overflow llguidance's stack, or make it loop and allocate without end, at any token of a reply. The
kernel then ends that reply's process alone. This file is run by its path and imports no voxmesh, so it forks quickly.
"""

import ctypes
import io
import json
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_MEMORY_MIB = 96
BYTES_PER_TOKEN = 8192  # The parser keeps state for each byte of the reply, so the memory limit grows with it.
# These count CPU time, so a busy machine refuses no more than an idle one. The whole batch waits for a token's mask.
MAX_COMPILE_SECONDS = 2.0
MAX_TOKEN_SECONDS = 0.25
MEAN_TOKEN_SECONDS = 0.02


def send(stream: io.BufferedIOBase, header: Any, payload: bytes = b"") -> None:
    """A message is one line of JSON, and then any bytes that it announces."""
    stream.write(json.dumps(header).encode() + b"\n" + payload)
    stream.flush()


def _limit_memory(num_bytes: int) -> None:
    with suppress(ValueError):  # An inherited limit may be lower already.
        resource.setrlimit(resource.RLIMIT_AS, (num_bytes, resource.getrlimit(resource.RLIMIT_AS)[1]))


def _allow_time_for_token() -> None:
    """When the timer runs out, its signal ends the process."""
    seconds_left, _ = signal.getitimer(signal.ITIMER_PROF)
    signal.setitimer(signal.ITIMER_PROF, min(seconds_left + MEAN_TOKEN_SECONDS, MAX_TOKEN_SECONDS))


def _compile(tokenizer: LLTokenizer, rules: list[str], fallbacks: dict[str, str]) -> LLMatcher:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, "\n".join(rules), log_level=0, limits=limits)
    if matcher.is_error() and fallbacks:
        invalid = [rule for rule in fallbacks if LLMatcher.validate_grammar(f"start:{rule.partition(':')[2]}")]
        return _compile(tokenizer, [fallbacks[rule] if rule in invalid else rule for rule in rules], {})
    return matcher


def _masks(matcher: LLMatcher, drafts: list[int]) -> list[bytes]:
    """Return the bits of the allowed tokens: now, and after each draft up to the first forbidden one."""
    masks = [matcher.compute_bitmask()]
    for draft in drafts:
        if not masks[-1][draft // 8] >> draft % 8 & 1:
            break
        _allow_time_for_token()
        matcher.consume_token(draft)
        masks.append(matcher.compute_bitmask())
    if len(masks) > 1:
        matcher.rollback(len(masks) - 1)
    return masks


def _follow_reply(tokenizer: LLTokenizer, stream: io.BufferedIOBase, max_bytes: int) -> None:
    def answer(problem: str, masks: list[bytes]) -> None:
        cause = matcher.get_error().partition("\n")[0]
        cause = cause.rpartition("failed to compile JSON schema: ")[2]  # what precedes is a position in our grammar
        payload = b"".join(masks)
        send(stream, [f"{problem}: {cause:.300}" if matcher.is_error() else "", len(masks), len(payload)], payload)

    _limit_memory(max_bytes)
    signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_SECONDS)
    matcher = _compile(tokenizer, *json.loads(stream.readline()))
    matcher.compute_bitmask()  # A grammar that fails at its first token is then refused before it joins a batch.
    answer("the JSON schema or a tool's parameters cannot be enforced", [])
    for line in stream:
        tokens, drafts = json.loads(line)
        max_bytes += BYTES_PER_TOKEN * len(tokens)
        _limit_memory(max_bytes)
        for token in tokens:
            _allow_time_for_token()
            matcher.consume_token(token)
        answer("the reply does not fit its schema, or the schema is too complex to enforce", _masks(matcher, drafts))


def _load_tokenizer(stream: io.BufferedIOBase) -> LLTokenizer:
    description, size, eos_token = json.loads(stream.readline())
    try:
        tokenizer = LLTokenizer(description, n_vocab=size, eos_token=eos_token)
    except ValueError as error:
        send(stream, [str(error), []])
        sys.exit()
    send(stream, ["", [tokenizer.decode_bytes([token]).hex() for token in range(size)]])
    return tokenizer


def main() -> None:
    """Standard input is a socket to the thinker, which sends a socket for each reply. Closing one ends its process."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A draining thinker still needs its matchers.
    os.environ["RUST_BACKTRACE"] = "0"  # Printing one takes memory, which a failing matcher may not have.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    thinker = socket.socket(fileno=0)
    with thinker.makefile("rwb") as stream:
        tokenizer = _load_tokenizer(stream)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    max_bytes = psutil.Process().memory_info().vms + MAX_MEMORY_MIB * 2**20
    while descriptors := socket.recv_fds(thinker, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    thinker.close()
                    _follow_reply(tokenizer, connection.makefile("rwb"), max_bytes)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
