"""The one request path behind every public API: check, admit, and run."""

import asyncio
import math
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import Literal

import numpy as np
from cachetools import LRUCache

from voxmesh.core.chunk import HIGH_DETAIL, LOW_DETAIL, Chunk, tensor_from_proto
from voxmesh.core.device_defaults import adopt_limits
from voxmesh.core.limits import MAX_REQUEST_BYTES, OUTPUT_RATE, check_messages, check_options, check_size
from voxmesh.core.metrics import ACTIVE, CONVERSATIONS, REFUSED, RESUMES, SLACK_USED, SPEED, UNDERRUNS
from voxmesh.core.settings import Settings
from voxmesh.core.tasks import run_together
from voxmesh.core.voices import resolve_voice
from voxmesh.errors import InvalidInput, Overloaded, Reason, Unavailable
from voxmesh.transport.call import Caller
from voxmesh.transport.socket import WireOptions
from voxmesh.v1.gateway_pb2 import ChatRequest, Reply
from voxmesh.v1.types_pb2 import Event, Media, Message, Options
from voxmesh_services.gateway.routing.admission import Admission
from voxmesh_services.gateway.routing.detectors import TurnModel, VadBatcher
from voxmesh_services.gateway.routing.hooks import Hooks
from voxmesh_services.gateway.routing.leg import SPEECH, Events
from voxmesh_services.gateway.routing.prompts import ChatPlan
from voxmesh_services.gateway.routing.relay import RelayedChat
from voxmesh_services.gateway.routing.replicas import Replicas
from voxmesh_services.gateway.routing.request import IN_CONVERSATION, Request
from voxmesh_services.gateway.routing.script import Script

EMPTY_SPEECH_SECONDS = 0.2  # of silence, for a text with nothing to pronounce
MAX_LATER_WINDOWS = 64  # that are being heard, of all recordings
MAX_SENT_MEDIA = 10_000
DRAIN_POLL_SECONDS = 0.1
CROWD_SIZE = 16  # of requests and conversations
DETAILS = {"low": LOW_DETAIL, "high": HIGH_DETAIL, "original": HIGH_DETAIL}


class Mesh:
    """Closing a stream of events cancels its request."""

    def __init__(self, settings: Settings, table_fd: int = -1, slot: int = 0) -> None:
        """`table_fd` and `slot` give its row of the `StageTable`."""
        self.settings = self._given_settings = settings
        self.model = settings.model
        self.hooks = Hooks(settings)
        wire = WireOptions(settings.mesh_secret, settings.silence_seconds)
        self.caller = Caller(settings.stream_window, 0, settings.stall_seconds, wire)
        self.replicas = Replicas(settings, self.caller)
        self.vad = VadBatcher()
        self.turn_model = TurnModel(settings.turn_model, table_fd, slot)
        self.probation = asyncio.Lock()
        self.later_windows = asyncio.Semaphore(MAX_LATER_WINDOWS)
        self.sent_media: LRUCache[bytes, bool] = LRUCache(MAX_SENT_MEDIA)  # the digests that a thinker has had
        self.starting: set[Request] = set()  # admitted, and yet to give their first audio or, if silent, first event
        self.closed = False
        self._drain_began = asyncio.Event()
        self._hang_up_at = math.inf  # on live conversations that are still busy
        self.admission = Admission(settings.admission == "slack", self._count_requests, settings.expected_listeners)
        self._apply_limits()
        self._expect_listeners()
        self.held = dict.fromkeys(self._limits, 0)
        for counter in (RESUMES, UNDERRUNS):  # a rate needs the zero before the first
            counter.labels("gateway")
        ACTIVE.labels("gateway").set_function(self._count_requests)
        SLACK_USED.labels("gateway").set_function(self.admission.used_share)
        SPEED.labels("gateway").set_function(lambda: self.admission.slack.speed)
        CONVERSATIONS.labels("gateway").set_function(lambda: self.held["conversations"])

    def adopt_stage_limits(self) -> None:
        """Take the limits that suit the stages' devices, except those that the user has set on this gateway."""
        published = [replica.description.limits for replica in self.replicas.all if replica.admits]
        before = self.settings
        self.settings = adopt_limits(self._given_settings, published)
        self._apply_limits()
        if self.settings.expected_listeners != before.expected_listeners:
            self._expect_listeners()

    def _apply_limits(self) -> None:
        settings = self.settings
        # A call is an API's handler, from before it reads its input. It makes requests, and a conversation turns.
        self._limits = {
            "calls": settings.max_requests,
            "requests": settings.max_requests,
            "conversations": settings.max_conversations,
            "turns": settings.max_requests_with_turns - settings.max_requests,
        }
        # `admit` holds the limit. A request has at most two legs at once, and one more may be closing.
        self.caller.max_calls = 3 * settings.max_requests_with_turns

    def _expect_listeners(self) -> None:
        """Only batching lets a mesh serve more listeners than the default, which is a CPU's."""
        expected = self.settings.expected_listeners
        self.admission.slack.expect(expected, expected > Settings.model_fields["expected_listeners"].default)

    async def run(self) -> None:
        """Its background work. Once this is cancelled or fails, the mesh is closed."""
        try:
            await run_together(self.replicas.run(), self.caller.run())
        finally:
            self.closed = True
            self.caller.close(Unavailable("the gateway is shutting down"))

    @property
    def draining(self) -> bool:
        return self._drain_began.is_set()

    def drain(self, seconds: float) -> None:
        """Admit no more, and end each conversation at its next quiet moment, or at the latest after so long."""
        self._hang_up_at = time.monotonic() + seconds
        self._drain_began.set()
        self.replicas.changed.set()

    @asynccontextmanager
    async def until_drained(self, is_busy: Callable[[], bool]) -> AsyncIterator[None]:
        """For a conversation's handler. It ends the block with `Unavailable`."""

        async def watch(limit: asyncio.Timeout) -> None:
            await self._drain_began.wait()
            while is_busy() and time.monotonic() < self._hang_up_at:
                await asyncio.sleep(DRAIN_POLL_SECONDS)
            limit.reschedule(0)

        try:
            async with asyncio.timeout(None) as limit:
                watcher = asyncio.create_task(watch(limit))
                try:
                    yield
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not limit.expired():
                raise
            raise Unavailable("the gateway is shutting down; connect again", reason=Reason.DRAINING) from None

    def can_wait_for_input(self) -> bool:
        """It has a crowd, and each request has had its first output. A few milliseconds then go unnoticed."""
        return not self.starting and self.held["conversations"] + self.held["requests"] >= CROWD_SIZE

    def _count_requests(self) -> int:
        return self.held["requests"] + self.held["turns"]

    @contextmanager
    def admit(self, what: Literal["calls", "conversations", "requests", "turns"]) -> Iterator[None]:
        """The requests that a conversation's task makes from here on are its turns."""
        if self.draining and what in ("calls", "conversations"):
            raise Unavailable("the gateway is shutting down", reason=Reason.DRAINING)
        if self.held[what] >= (limit := self._limits[what]):
            REFUSED.labels("gateway", "overload").inc()
            things = "conversations" if what == "conversations" else "requests"
            raise Overloaded(f"the limit of {limit} {things} at once is reached; try again shortly")
        if what == "conversations":
            self.admission.check_open_to_newcomers()
            token = IN_CONVERSATION.set(True)
        self.held[what] += 1
        try:
            yield
        finally:
            self.held[what] -= 1
            if what == "conversations":
                IN_CONVERSATION.reset(token)

    def check(self, options: Options, speaks: bool) -> None:
        """It also gives the options the talker's own name for their voice."""
        check_options(options)
        if options.tools:
            self.check_tools()
        if options.HasField("json_format") and not self.replicas.describe("thinker").capabilities.takes_json_format:
            raise InvalidInput("a JSON format is not supported by this thinker")
        if options.HasField("logprobs"):
            if not self.replicas.describe("thinker").capabilities.gives_logprobs:
                raise InvalidInput("logprobs are not supported by this thinker")
            if self.hooks.filters_text:
                raise InvalidInput("logprobs are not given, since they would show what the hook filter_text takes out")
        if speaks:
            talker = self.replicas.describe("talker")
            options.voice = self.resolve_voice(options.voice)
            if options.speed not in (0, 1) and not talker.capabilities.takes_speed:
                raise InvalidInput("speed must be 1: this model's talker has no control of its pace")

    def resolve_voice(self, wanted: str) -> str:
        talker = self.replicas.describe("talker")
        blends = talker.capabilities.blends_voices
        return resolve_voice(wanted, talker.voices, talker.voice_languages, talker.refused_voices, blends)

    def check_tools(self) -> None:
        if not self.replicas.describe("thinker").capabilities.takes_tools:
            raise InvalidInput("tools are not supported by this thinker")

    @property
    def hears_as_text(self) -> bool:
        return "transcript" in self.replicas.describe("encoder").outputs

    def becomes_text(self, kind: str) -> bool:
        """Whether the thinker gets a transcript for media of this kind."""
        return self.hears_as_text and not kind.startswith("image")

    def chat(self, request: ChatRequest) -> Events:
        return self.prepare_chat(request).events()

    def prepare_chat(self, request: ChatRequest, with_hooks: bool = True) -> Request:
        thinker = self.replicas.describe("thinker")
        check_messages(request.messages)
        speaks = not request.text_only
        self.check(request.options, speaks)
        media = self.media_chunks(request.messages)
        if (with_hooks and self.settings.hooks) or (speaks and not thinker.capabilities.replayable):
            _check_is_new(request.options)
            return RelayedChat(self, request, media)
        plan = ChatPlan(self, request.messages, media, SPEECH if speaks else ())
        prepared = Request(self, request.options, plan, request.messages, speaks)
        if not thinker.capabilities.replayable:
            _check_is_new(request.options)
        elif request.options.HasField("resume") and not IN_CONVERSATION.get():
            prepared.resume(request.options.resume)
        return prepared

    def prepare_speech(self, options: Options, script: Script) -> Request:
        self.check(options, speaks=True)
        return Request(self, options, lambda _: (SPEECH, script.read()), speaks=True, script=script)

    async def speak(self, options: Options, texts: AsyncIterable[str]) -> Events:
        script = Script()
        request = self.prepare_speech(options, script)
        if options.HasField("resume") and self.replicas.describe("talker").capabilities.replayable:
            request.resume(options.resume)
        receiver = asyncio.create_task(script.receive(texts))
        silent = not options.resume.audio_bytes
        try:
            async with aclosing(request.events()) as events:
                async for event in events:
                    silent = silent and not event.audio
                    if silent and event.HasField("finish"):
                        yield Event(audio=bytes(2 * int(EMPTY_SPEECH_SECONDS * (options.sample_rate or OUTPUT_RATE))))
                    yield event
        finally:
            receiver.cancel()

    def encode(self, clip: Media, options: Options) -> Events:
        """The encoder alone, which keeps the result for the next request."""
        check_options(options)
        chunk = self.chunk(clip)
        return Request(self, options, lambda _: (["encoder"], [chunk])).events()

    def media_chunks(self, messages: Sequence[Message]) -> list[Chunk]:
        return [self.chunk(part.media) for message in messages for part in message.parts if part.HasField("media")]

    def chunk(self, media: Media) -> Chunk:
        encoder = self.replicas.describe("encoder")
        if media.kind == "image" and not encoder.capabilities.takes_images:
            raise InvalidInput(f"this model does not take 'image' input: its encoder, {encoder.model}, cannot see")
        kinds = sorted(set(encoder.inputs) - {"prompt", "transcript"})
        if media.kind not in kinds:
            raise InvalidInput(f"this model does not take {media.kind!r:.60} input; it takes {', '.join(kinds)}")
        tensors = {name: tensor_from_proto(name, tensor, tensor.data) for name, tensor in media.tensors.items()}
        if file := media.file:
            check_size(f"the {media.kind} file", len(file), MAX_REQUEST_BYTES, "bytes")
            tensors["file"] = np.frombuffer(file, np.uint8)
        if not tensors:
            raise InvalidInput(f"the {media.kind} is empty")
        return Chunk(media.kind, tensors=tensors, detail=DETAILS.get(media.detail, ""))


def _check_is_new(options: Options) -> None:
    if options.resume.ByteSize():
        raise InvalidInput("resume: a reply that passes through hooks or comes from --thinker-url cannot resume")


async def gather_reply(events: Events) -> Reply:
    async with aclosing(events):
        gathered = [event async for event in events]
    return join_reply(gathered)


def join_reply(gathered: Sequence[Event]) -> Reply:
    return Reply(
        reasoning="".join(event.reasoning for event in gathered),
        logprobs=[logprob for event in gathered for logprob in event.logprobs],
        heard=[event.heard for event in gathered if event.HasField("heard")],
        text="".join(event.text for event in gathered),
        tokens=[token for event in gathered for token in event.tokens],
        audio=b"".join(event.audio for event in gathered),
        tool_calls=[event.tool_call for event in gathered if event.HasField("tool_call")],
        finish=gathered[-1].finish,
    )
