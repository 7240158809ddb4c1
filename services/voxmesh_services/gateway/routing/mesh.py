"""The mesh as the public APIs see it. `Mesh` wires the request path together, and builds each request."""

import asyncio
from collections.abc import AsyncIterable
from contextlib import aclosing

from voxmesh.core.device_defaults import adopt_limits
from voxmesh.core.limits import MAX_SPEECH_CHARACTERS, OUTPUT_RATE, check_messages, check_size
from voxmesh.core.metrics import RESUMES, UNDERRUNS
from voxmesh.core.settings import Settings
from voxmesh.core.tasks import run_together
from voxmesh.core.voices import leading_voice
from voxmesh.errors import InvalidInput, Unavailable
from voxmesh.reading.scripts import unreadable_message
from voxmesh.transport.call import Caller
from voxmesh.transport.socket import WireOptions
from voxmesh.v1.gateway_pb2 import ChatRequest, MeshStatus
from voxmesh.v1.types_pb2 import Event, Options
from voxmesh_services.gateway.routing.api_keys import ApiKeys
from voxmesh_services.gateway.routing.chat_plan import ChatPlan
from voxmesh_services.gateway.routing.concurrency import IN_CONVERSATION, ConcurrencyLimits
from voxmesh_services.gateway.routing.context import Backend
from voxmesh_services.gateway.routing.custom_voices import CustomVoices
from voxmesh_services.gateway.routing.detectors import TurnModel, VadBatcher
from voxmesh_services.gateway.routing.drain import Drain
from voxmesh_services.gateway.routing.events import Events, each
from voxmesh_services.gateway.routing.hooks import Hooks
from voxmesh_services.gateway.routing.relay import RelayedChat
from voxmesh_services.gateway.routing.replicas import Replicas
from voxmesh_services.gateway.routing.request import ReplyRequest
from voxmesh_services.gateway.routing.resumable_call import SPEECH_STAGES
from voxmesh_services.gateway.routing.speech_voice import speech_language, voice_for_text, voice_of_language
from voxmesh_services.gateway.routing.spoken_transcript import SpokenTranscript
from voxmesh_services.gateway.routing.text_buffer import TextBuffer
from voxmesh_services.gateway.routing.transcriber import EncoderTranscriber, MeshTranscriber, ThinkerTranscriber
from voxmesh_services.gateway.routing.validation import RequestValidator
from voxmesh_services.gateway.routing.voice_encoder import VoiceEncoder

EMPTY_SPEECH_SECONDS = 0.2  # a text with nothing to pronounce gets this much silence
CALLS_PER_REQUEST = 3  # a request has at most two calls at once, and one more may be closing


class Mesh:
    """Closing a stream of events cancels its request."""

    def __init__(self, settings: Settings, table_fd: int = -1, slot: int = 0) -> None:
        """`table_fd` and `slot` locate the gateway's row of the `StageTable`."""
        self.settings = self._given_settings = settings
        self.model = settings.model
        self.keys = ApiKeys(settings)
        self.hooks = Hooks(settings)
        wire = WireOptions(settings.mesh_secret, settings.silence_seconds)
        max_calls = CALLS_PER_REQUEST * settings.max_requests_with_turns
        self.caller = Caller(settings.stream_window, max_calls, settings.stall_seconds, wire)
        self.replicas = Replicas(settings, self.caller)
        self.validator = RequestValidator(self.replicas, self.hooks.filters_text, bool(settings.voices_dir))
        self.drain = Drain()
        self.limits = ConcurrencyLimits(settings, self.drain, self.keys)
        self.vad = VadBatcher()
        self.turn_model = TurnModel(settings.turn_model, table_fd, slot)
        self._backend = Backend(self.replicas, self.caller, self.limits)
        voice_encoder = VoiceEncoder(self._backend, lambda: self.transcriber)
        self.voices = CustomVoices(settings, self.replicas, self.validator, voice_encoder)
        for counter in (RESUMES, UNDERRUNS):  # Prometheus needs a zero sample to see the first increase
            counter.labels("gateway")

    async def run(self) -> None:
        """Run the background work. Once this is cancelled or fails, the mesh is closed."""
        try:
            await run_together(self.replicas.run(), self.caller.run())
        finally:
            self._backend.is_closed = True
            self.turn_model.close()
            self.caller.close(Unavailable("the gateway is shutting down"))

    def adopt_stage_limits(self) -> None:
        """Take the limits that suit the stages' devices, except those that the user has set on this gateway."""
        published = [replica.description.limits for replica in self.replicas.all if replica.admits]
        self.settings = adopt_limits(self._given_settings, published)
        self.limits.configure(self.settings)
        self.caller.max_calls = CALLS_PER_REQUEST * self.settings.max_requests_with_turns

    def begin_drain(self, seconds: float = 0, last_turn_seconds: float = 0) -> None:
        self.drain.begin(seconds, last_turn_seconds)
        self.replicas.changed.set()  # this wakes the health reporter

    async def status(self) -> MeshStatus:
        """Its voices include those that the caller has stored."""
        status = await self.replicas.status()
        status.voices.extend(await self.voices.usable_names())
        status.turn_model.CopyFrom(self.turn_model.status())
        return status

    @property
    def transcriber(self) -> MeshTranscriber:
        """The encoder's description decides which stage transcribes, so this raises if the mesh has no encoder."""
        if "transcript" in self.replicas.describe("encoder").outputs:
            return EncoderTranscriber(self._backend, self.validator)
        return ThinkerTranscriber(self._backend, self.validator)

    def _becomes_text(self, media_kind: str) -> bool:
        """The transcriber is looked up only for media, since a chat without any needs no encoder."""
        return self.transcriber.becomes_text(media_kind)

    def chat(self, chat: ChatRequest) -> Events:
        return self.prepare_chat(chat).events()

    def prepare_chat(self, chat: ChatRequest) -> ReplyRequest:
        replayable = self.replicas.describe("thinker").capabilities.replayable
        check_messages(chat.messages)
        speaks = not chat.text_only
        self.validator.check_options(chat.options, speaks)
        media = self.validator.media_chunks(chat.messages)
        if (self.settings.hooks or not replayable) and chat.options.resume.ByteSize():
            raise InvalidInput("resume: a reply that passes through hooks or comes from --thinker-url cannot resume")
        request: ReplyRequest
        if self.settings.hooks or (speaks and not replayable):
            request = RelayedChat(self._backend, chat, media, self.hooks, self.validator, self._becomes_text)
        else:
            plan = ChatPlan(self._backend, chat.messages, media, self._becomes_text, SPEECH_STAGES if speaks else ())
            request = ReplyRequest(self._backend, chat.options, plan, chat.messages, speaks)
            if replayable and chat.options.HasField("resume") and not IN_CONVERSATION.get():
                request.resume(chat.options.resume)
        request.media = media
        if speaks:
            self._prepare_voice(request)
        return request

    def prepare_speech(self, options: Options, text: TextBuffer, is_whole_text: bool) -> ReplyRequest:
        self.validator.check_options(options, speaks=True)
        request = ReplyRequest(self._backend, options, lambda _: (SPEECH_STAGES, text.read()), speaks=True, text=text)
        request.call.add_options(Options(is_whole_text=is_whole_text))
        self._prepare_voice(request)
        return request

    def _prepare_voice(self, request: ReplyRequest) -> None:
        if self.validator.has_custom_voice(request.options):
            request.load_voice = self.voices.stage_options

    def events_as_spoken(self, request: ReplyRequest, known_text: str = "") -> Events:
        """Return a spoken reply's events, with only the text that is spoken. `known_text` is from `prepare_speech`."""
        language = None
        if (talker := self.replicas.describe("talker")).voice_rates:
            language = talker.voice_languages[leading_voice(request.options.voice, talker.voices)]
        elif talker.languages:  # each of its voices reads every script
            language = ""
        return SpokenTranscript(request.call.progress.trail, language).filter(request.events(), known_text)

    def _choose_voice(self, options: Options, whole_text: str) -> None:
        """Give a request for speech the voice for its `language`, and for its text if all of that is known."""
        talker = self.replicas.describe("talker")
        voice = self.validator.resolve_voice(options.voice)
        if options.language == "auto":
            options.detect_language = True
        elif options.language and not talker.languages:  # every voice of a talker that lists them speaks them all
            voice = voice_of_language(talker, options.voice, voice, options.language)
        options.voice = voice_for_text(talker, voice, whole_text)

    def speak(self, options: Options, texts: str | AsyncIterable[str]) -> Events:
        """This sets the voice of `options` at once.

        A whole text is refused at once if no voice reads most of it, and a stream only if none of it was spoken.
        """
        whole_text = texts if isinstance(texts, str) else ""
        check_size("the text", len(whole_text), MAX_SPEECH_CHARACTERS, "characters")
        talker = self.replicas.describe("talker")
        if options.word_times and not talker.voice_rates:
            raise InvalidInput("word_times: this model's talker does not tell when each word is spoken")
        language = speech_language(talker, options.language) if talker.languages else ""
        if not self.validator.has_custom_voice(options):
            self._choose_voice(options, whole_text)
        options.language = ""  # to the stages it would be the language of a prompt's audio
        return self._speak(options, texts, language)

    async def _speak(self, options: Options, texts: str | AsyncIterable[str], language: str) -> Events:
        text = TextBuffer()
        request = self.prepare_speech(options, text, is_whole_text=isinstance(texts, str))
        request.call.add_options(Options(speech_language=language))
        if options.HasField("resume") and self.replicas.describe("talker").capabilities.replayable:
            request.resume(options.resume)
        receiver = asyncio.create_task(text.receive(each([texts]) if isinstance(texts, str) else texts))
        has_audio = bool(options.resume.audio_bytes)
        skipped_scripts: set[str] = set()
        try:
            async with aclosing(request.events()) as events:
                async for event in events:
                    has_audio = has_audio or bool(event.audio)
                    if not has_audio:
                        skipped_scripts.update(event.skipped.scripts)
                    if not has_audio and event.HasField("finish"):
                        if skipped_scripts:
                            raise InvalidInput(unreadable_message(sorted(skipped_scripts), options.voice))
                        yield Event(audio=bytes(2 * int(EMPTY_SPEECH_SECONDS * (options.sample_rate or OUTPUT_RATE))))
                    yield event
        finally:
            receiver.cancel()
