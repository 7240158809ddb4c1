"""Transcribing a recording of any length. Each window of speech is a separate call, retried and routed alone."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing, nullcontext
from typing import IO, Any

from voxmesh.client import join_transcription
from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import check_recognizer_supports
from voxmesh.transcripts.segments import UNSPACED_SCRIPT, split_segment
from voxmesh.transcripts.speech_windows import SpeechWindow
from voxmesh.v1.gateway_pb2 import Transcription
from voxmesh.v1.types_pb2 import Capabilities, Event, Options, Segment
from voxmesh_services.gateway.routing.context import Backend, RequestContext
from voxmesh_services.gateway.routing.window_reader import WindowReader

Parts = AsyncGenerator[Transcription, None]
TranscribeWindow = Callable[[RequestContext, Chunk, Options], Coroutine[Any, Any, Event]]
# These apply to an encoder that states no limits of its own.
WINDOW_SECONDS = 30
BATCH_WINDOWS = 4


class Recording:
    """The first window has the priority of a live turn, and the others run as batch jobs."""

    def __init__(
        self, backend: Backend, options: Options, capabilities: Capabilities, transcribe_window: TranscribeWindow
    ) -> None:
        self._backend = backend
        self._context = RequestContext(backend, options)
        self._transcribe_window = transcribe_window
        self._encoder = backend.replicas.describe("encoder")
        check_recognizer_supports(options.hearing, self._encoder.model, capabilities)
        self.ignored = ["prompt"] if options.hearing.prompt and not capabilities.takes_prompt else []
        self._options = options
        self._language = options.language
        self._has_text = False

    async def whole(self, file: IO[bytes]) -> Transcription:
        async with aclosing(self.parts(file)) as parts:
            return join_transcription([part async for part in parts])

    async def parts(self, file: IO[bytes]) -> Parts:
        """Yield a part for each window, and a last one without text."""
        limits = self._encoder.limits
        window_seconds = limits.get("window_seconds", WINDOW_SECONDS)
        max_pending = limits.get("batch_windows", BATCH_WINDOWS) * self._backend.replicas.count("encoder")
        skip_vad = self._options.hearing.skip_vad
        pending: deque[tuple[SpeechWindow, asyncio.Task[Event]]] = deque()
        with self._context.admit():
            reader = WindowReader(file, limits["sample_rate"], window_seconds, skip_vad, self._context.expires_at)
            try:
                is_first = True
                async for window in reader:
                    pending.append((window, asyncio.create_task(self._transcribe(window, is_first))))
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
            self._context.finished = True
            yield self._part(heard_seconds=reader.total_seconds, total_seconds=reader.total_seconds)

    def _part(self, heard_seconds: float, total_seconds: float) -> Transcription:
        if not self._context.is_turn:  # a conversation counts its own audio
            self._context.log.totals["input_audio_seconds"] = min(heard_seconds, total_seconds)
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
        result = await task
        self._language = self._language or result.language
        part = self._part(window.end_seconds, reader.total_seconds)
        if not result.heard:
            return part
        needs_space = self._has_text and not UNSPACED_SCRIPT.match(result.heard)
        part.text = f" {result.heard}" if needs_space else result.heard
        self._has_text = True
        hearing = self._options.hearing
        if hearing.timestamps or hearing.logprobs:
            for segment in result.segments or [Segment(text=f" {result.heard}")]:
                window.place(segment)
                part.segments.extend(split_segment(segment))
        return part

    async def _transcribe(self, window: SpeechWindow, is_first: bool) -> Event:
        requested = self._options
        options = Options(language=self._language, hearing=requested.hearing, batch=requested.batch or not is_first)
        if requested.HasField("seed"):
            options.seed = requested.seed
        options.hearing.skip_vad = not window.is_doubtful  # the encoder checks only a doubtful window for speech
        options.timeline = options.batch  # timeline events keep a long wait in the queue from seeming a stall
        chunk = Chunk("audio_samples", tensors={"samples": window.samples}, boundary=True)
        async with nullcontext() if is_first else self._backend.window_slots:
            return await self._transcribe_window(self._context, chunk, options)
