"""Transcribing a recording of any length. Each window of speech is a leg, so it resumes and is balanced by itself."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext
from typing import IO, TYPE_CHECKING

from voxmesh.client import join_transcription
from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import check_hearing_fits, check_options
from voxmesh.media.speech_windows import SpeechWindow
from voxmesh.transcripts.segments import UNSPACED_SCRIPT, split_segment
from voxmesh.v1.gateway_pb2 import Transcription
from voxmesh.v1.types_pb2 import Capabilities, Event, Media, Message, Options, Part, Sampling, Segment
from voxmesh_services.gateway.routing.leg import Leg, each
from voxmesh_services.gateway.routing.prompts import ChatPlan
from voxmesh_services.gateway.routing.request import Admitted
from voxmesh_services.gateway.routing.window_reader import WindowReader

if TYPE_CHECKING:
    from voxmesh_services.gateway.routing.mesh import Mesh

Parts = AsyncGenerator[Transcription, None]
# For an encoder that states no limits of its own.
WINDOW_SECONDS = 30
BATCH_WINDOWS = 4
# A thinker that hears for itself is asked for the transcript.
THINKER_CAPABILITIES = Capabilities(translates=True, takes_prompt=True, takes_temperature=True)
TRANSCRIBE = "Transcribe the audio into text."
TRANSLATE = "Translate the audio into English text."
MAX_WINDOW_TOKENS = 1024


class Recording(Admitted):
    """Making one checks its options. Its first window goes as a live turn does, and the others as batch jobs."""

    def __init__(self, mesh: "Mesh", options: Options) -> None:
        super().__init__(mesh, options)
        check_options(options)
        self._encoder = mesh.replicas.describe("encoder")
        capabilities = self._encoder.capabilities if mesh.hears_as_text else THINKER_CAPABILITIES
        check_hearing_fits(options.hearing, self._encoder.model, capabilities)
        self.ignored = ["prompt"] if options.hearing.prompt and not capabilities.takes_prompt else []
        self._options = options
        self._language = options.language
        self._has_text = False

    async def whole(self, file: IO[bytes]) -> Transcription:
        async with aclosing(self.parts(file)) as parts:
            return join_transcription([part async for part in parts])

    async def parts(self, file: IO[bytes]) -> Parts:
        """One for each window, and a last one without text."""
        limits = self._encoder.limits
        window_seconds = limits.get("window_seconds", WINDOW_SECONDS)
        max_pending = limits.get("batch_windows", BATCH_WINDOWS) * self.mesh.replicas.count("encoder")
        skip_vad = self._options.hearing.skip_vad
        pending: deque[tuple[SpeechWindow, asyncio.Task[Event]]] = deque()
        with self.admitted():
            reader = WindowReader(file, limits["sample_rate"], window_seconds, skip_vad, self.expires_at)
            try:
                is_first = True
                async for window in reader:
                    pending.append((window, asyncio.create_task(self._hear(window, is_first))))
                    is_first = False
                    # The first window that holds words decides the language of all the others.
                    while pending and (
                        pending[0][1].done() or len(pending) >= max_pending or not (self._language or self._has_text)
                    ):
                        yield await self._next_part(pending, reader)
                while pending:
                    yield await self._next_part(pending, reader)
            finally:
                for _, task in pending:
                    task.cancel()
                await asyncio.gather(reader.aclose(), *(task for _, task in pending), return_exceptions=True)
            self.finished = True
            yield self._part(heard_seconds=reader.total_seconds, total_seconds=reader.total_seconds)

    def _part(self, heard_seconds: float, total_seconds: float) -> Transcription:
        return Transcription(
            language=self._language,
            heard_seconds=round(min(heard_seconds, total_seconds), 3),
            total_seconds=round(total_seconds, 3),
            ignored=self.ignored,
        )

    async def _next_part(
        self, pending: deque[tuple[SpeechWindow, asyncio.Task[Event]]], reader: WindowReader
    ) -> Transcription:
        window, task = pending.popleft()
        heard = await task
        self._language = self._language or heard.language
        part = self._part(window.end_seconds, reader.total_seconds)
        if not heard.heard:
            return part
        needs_space = self._has_text and not UNSPACED_SCRIPT.match(heard.heard)
        part.text = f" {heard.heard}" if needs_space else heard.heard
        self._has_text = True
        hearing = self._options.hearing
        if hearing.timestamps or hearing.logprobs:
            for segment in heard.segments or [Segment(text=f" {heard.heard}")]:
                window.place(segment)
                part.segments.extend(split_segment(segment))
        return part

    async def _hear(self, window: SpeechWindow, is_first: bool) -> Event:
        asked = self._options
        options = Options(language=self._language, hearing=asked.hearing, batch=asked.batch or not is_first)
        if asked.HasField("seed"):
            options.seed = asked.seed
        options.hearing.skip_vad = not window.is_doubtful  # or the encoder weighs the detector against its recogniser
        options.timeline = options.batch  # a long wait for its turn is then not taken for a stall
        chunk = Chunk("audio_samples", tensors={"samples": window.samples})
        async with nullcontext() if is_first else self.mesh.later_windows:
            if not self.mesh.hears_as_text:
                return await self._ask_thinker(chunk, options)
            async with aclosing(Leg(self, options, lambda _: (["encoder"], each([chunk]))).events()) as events:
                [heard] = [event async for event in events if event.HasField("heard")]
            return heard

    async def _ask_thinker(self, chunk: Chunk, options: Options) -> Event:
        hearing = options.hearing
        request = TRANSLATE if hearing.translate else TRANSCRIBE
        if options.language:
            request += f" Its language code is {options.language}."
        if hearing.prompt or hearing.keywords:
            request += f" Context: {', '.join(filter(None, [hearing.prompt, *hearing.keywords]))}"
        messages = [Message(role="user", parts=[Part(media=Media(kind=chunk.kind)), Part(text=request)])]
        options.MergeFrom(Options(thinker=Sampling(temperature=hearing.temperature), max_tokens=MAX_WINDOW_TOKENS))
        async with aclosing(Leg(self, options, ChatPlan(self.mesh, messages, [chunk]), messages).events()) as events:
            return Event(heard="".join([event.text async for event in events]).strip())
