"""The remote thinker's worker. It takes no steps: each request is a task that reads the server's stream."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field

from voxmesh.chat.messages import join_transcripts, split_prompt
from voxmesh.chat.reasoning import ReasoningReader
from voxmesh.chat.speech_filter import SpeechFilter
from voxmesh.chat.tools import CLOSE, OPEN
from voxmesh.chat.turns import Turn
from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import MAX_MEDIA_ITEMS, MAX_PROMPT_CHARACTERS, check_size
from voxmesh.core.schema import NO_TENSORS, Edge
from voxmesh.core.settings import Settings
from voxmesh.errors import InvalidInput, Overloaded, TimedOut, UpstreamFailed
from voxmesh.models.remote.protocol import ChunkChoice, Delta, ToolCallDelta, arrangements, request_options
from voxmesh.models.remote.server import UpstreamServer
from voxmesh.runtime.worker import Job, Worker
from voxmesh.stages.declaration import LoadContext
from voxmesh.v1.types_pb2 import Capabilities, Finish, Options, TokenLogprob, ToolCall, Usage

HEARTBEAT_SECONDS = 1.0  # the interval between heartbeats to the gateway while the model writes a tool call
CUT_SHORT_REASONS = ("length", "content_filter")  # a whole reply ends with stop or tool_calls


@dataclass
class RemoteReply:
    speech: SpeechFilter
    inputs: list[Chunk] = field(default_factory=list)
    reasoning: ReasoningReader = field(default_factory=ReasoningReader)
    calls: list[ToolCall] = field(default_factory=list)
    call_by_index: dict[int | None, ToolCall] = field(default_factory=dict)
    num_characters: int = 0
    reported_at: float = 0.0

    def extend_call(self, delta: ToolCallDelta) -> None:
        call = self.call_by_index.get(delta.index)
        if call is None or (delta.id and call.id and delta.id != call.id):  # some servers give every call index 0
            call = self.call_by_index[delta.index] = ToolCall()
            self.calls.append(call)
        call.id = call.id or delta.id or ""
        call.name = call.name or delta.name
        call.arguments += delta.arguments


class RemoteThinker(Worker[RemoteReply, None]):
    inputs = Edge(prompt=NO_TENSORS, transcript=NO_TENSORS)
    outputs = Edge(text=NO_TENSORS)
    capabilities = Capabilities(replayable=False, takes_tools=True, takes_json_format=True, gives_logprobs=True)

    def __init__(self, settings: Settings) -> None:
        self._server = UpstreamServer(settings)
        self._url = settings.redacted_thinker_url
        self._num_failures = 0
        self._num_consecutive_failures = 0
        self._update_name()

    def gauges(self) -> Mapping[str, int]:
        return {"upstream_failures": self._num_failures, "upstream_failures_in_a_row": self._num_consecutive_failures}

    def _update_name(self) -> None:
        self.model_name = f"{self._server.model} at {self._url}" if self._server.model else self._url

    def open(self, options: Options) -> RemoteReply:
        if options.forced_tokens:
            raise InvalidInput("forced_tokens does not work with --thinker-url, whose server takes no tokens")
        return RemoteReply(SpeechFilter(options.tools))

    def accept(self, job: Job[RemoteReply], chunk: Chunk) -> None:
        check_size("the prompt", len(job.state.inputs), MAX_MEDIA_ITEMS, "media items")
        job.state.inputs.append(chunk)

    def end_input(self, job: Job[RemoteReply]) -> None:
        messages, media = split_prompt(job.state.inputs)
        texts = join_transcripts(messages, [chunk.text for chunk in media])
        job.spawn(self._read_reply(job, arrangements(messages, texts)))

    async def _read_reply(self, job: Job[RemoteReply], histories: Iterable[list[Turn]]) -> None:
        """The stream is read without backpressure, so only the limit on a reply's size bounds the queued text."""
        reply = job.state
        usage = Usage()
        finish_reason = ""
        try:
            async with aclosing(self._server.stream(request_options(job.options), histories)) as chunks:
                async for chunk in chunks:
                    reply.num_characters += chunk.num_characters
                    check_size("the thinker's reply", reply.num_characters, MAX_PROMPT_CHARACTERS, "characters")
                    if chunk.usage:
                        usage = chunk.usage.to_proto()
                    for choice in chunk.choices or ():
                        self._read_choice(job, choice)
                        finish_reason = choice.finish_reason or finish_reason
        except (UpstreamFailed, TimedOut, Overloaded):
            self._num_failures += 1
            self._num_consecutive_failures += 1
            raise
        self._num_consecutive_failures = 0
        self._update_name()
        self._send_text(job, *reply.reasoning.push("", final=True))
        self._speak(job, "", final=True)
        called = self._send_calls(job, cut_short=finish_reason == "length")
        if finish_reason not in CUT_SHORT_REASONS:
            finish_reason = "tool_calls" if called else "stop"
        is_cut_off = finish_reason == "length" and not all(_is_json(call.arguments) for call in reply.calls)
        job.finish(Finish(reason=finish_reason, usage=usage, tool_call_cut_off=is_cut_off))

    def _read_choice(self, job: Job[RemoteReply], choice: ChunkChoice) -> None:
        reply = job.state
        delta = choice.delta or Delta()
        reasoning, text = reply.reasoning.push(delta.text)
        reasoning += delta.reasoning_text
        logprobs = choice.logprobs.content if choice.logprobs and text else None
        for call in delta.tool_calls or ():
            reply.extend_call(call)
        self._send_text(job, reasoning, text, [logprob.to_proto() for logprob in logprobs or ()])
        if time.monotonic() > reply.reported_at + HEARTBEAT_SECONDS:
            reply.reported_at = time.monotonic()
            job.report(Chunk("text"))

    def _send_text(
        self, job: Job[RemoteReply], reasoning: str, text: str, logprobs: Sequence[TokenLogprob] = ()
    ) -> None:
        if reasoning:
            job.report(Chunk("reasoning", reasoning))
        if text:
            job.state.reported_at = time.monotonic()
            self._speak(job, text)
            job.report(Chunk("text", text, logprobs=logprobs))

    def _speak(self, job: Job[RemoteReply], text: str, final: bool = False) -> None:
        if not job.is_last_stage and (speech := job.state.speech.push(text, final)):
            job.emit(Chunk("text", speech))

    def _send_calls(self, job: Job[RemoteReply], cut_short: bool) -> bool:
        """Report the tool calls, and return whether any was valid. A malformed call comes back as unspoken text."""
        called = False
        for call in job.state.calls[: 1 if job.options.single_tool_call else None]:
            if not cut_short:
                call.arguments = call.arguments or "{}"
            if call.name and _is_json(call.arguments):
                job.report(Chunk("tool_call", tool_call=call))
                called = True
            elif not cut_short:
                markup = f'{OPEN}{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}{CLOSE}'
                job.report(Chunk("text", markup))
        return called

    def choose(self, jobs: Sequence[Job[RemoteReply]]) -> list[tuple[Job[RemoteReply], None]]:
        return []

    def run(self, rows: Sequence[None]) -> Sequence[None]:
        raise AssertionError("no row is ever chosen")

    def record(self, job: Job[RemoteReply], row: None, result: None) -> None:
        raise AssertionError("no row is ever chosen")

    async def close(self) -> None:
        await self._server.close()


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def load(context: LoadContext) -> RemoteThinker:
    return RemoteThinker(context.settings)
