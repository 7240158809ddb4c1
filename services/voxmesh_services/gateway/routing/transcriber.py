"""Speech to text. A cascade's encoder is a recogniser; otherwise the thinker is prompted for the transcript."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import aclosing
from typing import NamedTuple

import numpy as np

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import check_options
from voxmesh.transcripts.segments import with_space_before
from voxmesh.transcripts.speech_windows import quietest_moment
from voxmesh.v1.types_pb2 import Capabilities, Event, HeardToken, Media, Message, Options, Part, Sampling, Segment
from voxmesh_services.gateway.routing.chat_plan import ChatPlan
from voxmesh_services.gateway.routing.context import Backend, RequestContext
from voxmesh_services.gateway.routing.events import each
from voxmesh_services.gateway.routing.recording import Recording
from voxmesh_services.gateway.routing.request import ReplyRequest
from voxmesh_services.gateway.routing.resumable_call import ResumableCall
from voxmesh_services.gateway.routing.validation import RequestValidator

OnWork = Callable[[Event], None]  # it receives the events of a request's timeline
TRANSCRIBE_PROMPT = "Transcribe the audio into text."
TRANSLATE_PROMPT = "Translate the audio into English text."
MAX_WINDOW_TOKENS = 1024
MIN_HALVED_SECONDS = 8  # a shorter window meets that limit only if the thinker loops
PAUSE_FRACTION = 0.01  # of a window: the length of the quiet stretch in which it is cut


class ClipTranscript(NamedTuple):
    text: str
    segments: Sequence[Segment] = ()
    language: str = ""

    @property
    def tokens(self) -> list[HeardToken]:
        return [token for segment in self.segments for token in segment.tokens]


class MeshTranscriber(ABC):
    def __init__(self, backend: Backend, validator: RequestValidator) -> None:
        self._backend = backend
        self._validator = validator

    @property
    @abstractmethod
    def capabilities(self) -> Capabilities:
        """The transcription options that are supported."""

    @abstractmethod
    def becomes_text(self, media_kind: str) -> bool:
        """Whether the thinker's prompt holds a transcript in place of media of this kind."""

    @abstractmethod
    async def transcribe_clip(self, file: bytes, options: Options, on_work: OnWork) -> ClipTranscript:
        """Transcribe a short audio file, as a request of its own."""

    @abstractmethod
    async def _transcribe_window(self, context: RequestContext, window: Chunk, options: Options) -> Event:
        """Transcribe one window of a recording, as a part of that recording's request."""

    def recording(self, options: Options) -> Recording:
        """Check the options, and prepare to transcribe a file of any length."""
        check_options(options)
        return Recording(self._backend, options, self.capabilities, self._transcribe_window)

    async def encode(self, media: Media, options: Options, on_work: OnWork) -> ClipTranscript | None:
        """Run the encoder alone, which caches its result for the next request. None means that this is not text."""
        check_options(options)
        chunk = self._validator.media_chunk(media)
        request = ReplyRequest(self._backend, options, lambda _: (["encoder"], [chunk]))
        transcript = None
        async with aclosing(request.events()) as events:
            async for event in events:
                if event.HasField("work"):
                    on_work(event)
                elif event.HasField("heard"):
                    transcript = ClipTranscript(event.heard, event.segments, event.language)
        return transcript


class EncoderTranscriber(MeshTranscriber):
    @property
    def capabilities(self) -> Capabilities:
        return self._backend.replicas.describe("encoder").capabilities

    def becomes_text(self, media_kind: str) -> bool:
        return not media_kind.startswith("image")

    async def transcribe_clip(self, file: bytes, options: Options, on_work: OnWork) -> ClipTranscript:
        return await self.encode(Media(kind="audio", file=file), options, on_work) or ClipTranscript("")

    async def _transcribe_window(self, context: RequestContext, window: Chunk, options: Options) -> Event:
        call = ResumableCall(context, options, lambda _: (["encoder"], each([window])))
        async with aclosing(call.events()) as events:
            [transcript] = [event async for event in events if event.HasField("heard")]
        return transcript


class ThinkerTranscriber(MeshTranscriber):
    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(translates=True, takes_prompt=True, takes_temperature=True)

    def becomes_text(self, media_kind: str) -> bool:
        return False

    async def transcribe_clip(self, file: bytes, options: Options, on_work: OnWork) -> ClipTranscript:
        transcription = await self.recording(options).whole(io.BytesIO(file))
        return ClipTranscript(transcription.text)

    async def _transcribe_window(self, context: RequestContext, window: Chunk, options: Options) -> Event:
        hearing = options.hearing
        prompt = TRANSLATE_PROMPT if hearing.translate else TRANSCRIBE_PROMPT
        if options.language:
            prompt += f" Its language code is {options.language}."
        elif hearing.languages:
            prompt += f" Its language code is one of {', '.join(hearing.languages)}."
        if hearing.prompt or hearing.keywords:
            prompt += f" Context: {', '.join(filter(None, [hearing.prompt, *hearing.keywords]))}"
        options.MergeFrom(Options(thinker=Sampling(temperature=hearing.temperature), max_tokens=MAX_WINDOW_TOKENS))
        return await self._prompt_thinker(context, window.tensors["samples"], prompt, options)

    async def _prompt_thinker(
        self, context: RequestContext, samples: np.ndarray, prompt: str, options: Options
    ) -> Event:
        """If the text meets the token limit, transcribe the samples again in halves."""
        window = Chunk("audio_samples", tensors={"samples": samples}, boundary=True)
        messages = [Message(role="user", parts=[Part(media=Media(kind=window.kind)), Part(text=prompt)])]
        plan = ChatPlan(self._backend, messages, [window], self.becomes_text)
        async with aclosing(ResumableCall(context, options, plan, messages).events()) as stream:
            events = [event async for event in stream]
        text = "".join(event.text for event in events).strip()
        is_cut_short = any(event.finish.reason == "length" for event in events)
        seconds = len(samples) / self._backend.replicas.describe("encoder").limits["sample_rate"]
        if not is_cut_short or seconds < MIN_HALVED_SECONDS:
            return Event(heard=text, is_cut_short=is_cut_short)
        third = len(samples) // 3
        cut = third + quietest_moment(np.abs(samples[third : 2 * third]), round(PAUSE_FRACTION * len(samples)) + 1)
        halves = [await self._prompt_thinker(context, half, prompt, options) for half in np.split(samples, [cut])]
        text = "".join(with_space_before(half.heard) for half in halves).strip()
        return Event(heard=text, is_cut_short=any(half.is_cut_short for half in halves))
