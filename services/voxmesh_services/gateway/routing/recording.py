"""Transcribing a recording of any length. Each window of speech is a separate call, retried and routed alone."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import aclosing, nullcontext
from typing import IO, Any

from voxmesh.client import join_transcription
from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import check_recognizer_supports
from voxmesh.transcripts.segments import with_space_before
from voxmesh.transcripts.speakers import ChannelMerger, join_texts
from voxmesh.transcripts.speech_windows import SpeechWindow
from voxmesh.v1.gateway_pb2 import TimeRange, Transcription
from voxmesh.v1.types_pb2 import Capabilities, Event, Options, Segment
from voxmesh_services.gateway.routing.context import Backend, RequestContext
from voxmesh_services.gateway.routing.window_reader import WindowReader

Parts = AsyncGenerator[Transcription, None]
TranscribeWindow = Callable[[RequestContext, Chunk, Options], Coroutine[Any, Any, Event]]
# These apply to an encoder that states no limits of its own.
WINDOW_SECONDS = 30
BATCH_WINDOWS = 4
SHORT_WINDOW_SECONDS = 14  # a shorter window's language is in doubt, so it waits for that of the window before it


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
        self._gives_word_times = capabilities.gives_tokens
        self._characters_by_language: Counter[str] = Counter()
        self._merger = ChannelMerger()
        self._cut_short: list[TimeRange] = []
        self._has_text = False

    async def whole(self, file: IO[bytes]) -> Transcription:
        async with aclosing(self.parts(file)) as parts:
            return join_transcription([part async for part in parts])

    async def parts(self, file: IO[bytes]) -> Parts:
        """Yield a part for each window, and a last one. Text waits until no channel can give any before it."""
        limits = self._encoder.limits
        window_seconds = limits.get("window_seconds", WINDOW_SECONDS)
        max_pending = limits.get("batch_windows", BATCH_WINDOWS) * self._backend.replicas.count("encoder")
        hearing = self._options.hearing
        pending: deque[tuple[SpeechWindow, asyncio.Task[Event]]] = deque()
        with self._context.admit():
            reader = WindowReader(file, limits["sample_rate"], window_seconds, hearing, self._context.expires_at)
            try:
                latest: dict[int, asyncio.Task[Event]] = {}  # by channel
                async for window in self._windows(reader):
                    task = asyncio.create_task(self._transcribe(window, not latest, latest.get(window.channel)))
                    latest[window.channel] = task
                    pending.append((window, task))
                    while pending and (pending[0][1].done() or len(pending) >= max_pending):
                        yield await self._next_part(pending, reader)
                while pending:
                    yield await self._next_part(pending, reader)
            finally:
                for _, task in pending:
                    task.cancel()
                await asyncio.gather(reader.aclose(), *(task for _, task in pending), return_exceptions=True)
            self._context.finished = True
            last = self._part(heard_seconds=reader.total_seconds, total_seconds=reader.total_seconds)
            last.unreadable.extend(reader.unreadable)
            last.cut_short.extend(self._cut_short)
            self._fill(last, self._merger.take())
            yield last

    async def _windows(self, reader: WindowReader) -> AsyncIterator[SpeechWindow]:
        """Without word times, channels can be merged only if each turn is a window of its own."""
        async for window in reader:
            by_turns = window.channel and not self._gives_word_times
            for part in window.turns(self._encoder.limits["sample_rate"]) if by_turns else [window]:
                yield part

    def _part(self, heard_seconds: float, total_seconds: float) -> Transcription:
        if not self._context.is_turn:  # a conversation counts its own audio
            self._context.log.totals["input_audio_seconds"] = min(heard_seconds, total_seconds)
        characters = self._characters_by_language
        return Transcription(
            language=self._options.language or max(characters, key=characters.__getitem__, default=""),
            heard_seconds=round(min(heard_seconds, total_seconds), 3),
            total_seconds=round(total_seconds, 3),
            ignored=self.ignored,
        )

    async def _next_part(
        self, pending: deque[tuple[SpeechWindow, asyncio.Task[Event]]], reader: WindowReader
    ) -> Transcription:
        window, task = pending.popleft()
        result = await task
        if result.is_cut_short:
            self._cut_short.append(TimeRange(start_seconds=window.start_seconds, end_seconds=window.end_seconds))
        segments = (list(result.segments) or [Segment(text=f" {result.heard}")]) if result.heard else []
        for segment in segments:
            window.place(segment)
            segment.language = segment.language or result.language or self._options.language
            if segment.language:
                self._characters_by_language[segment.language] += len(segment.text)
        self._merger.add(segments)
        part = self._part(min(window.end_seconds, window.settled_seconds), reader.total_seconds)
        self._fill(part, self._merger.take(window.settled_seconds))
        return part

    def _fill(self, part: Transcription, sentences: list[Segment]) -> None:
        if text := join_texts(sentences):
            part.text = with_space_before(text) if self._has_text else text
            self._has_text = True
        if self._options.hearing.timestamps or self._options.hearing.logprobs:
            part.segments.extend(sentences)

    async def _transcribe(self, window: SpeechWindow, is_first: bool, previous: asyncio.Task[Event] | None) -> Event:
        requested = self._options
        options = Options(language=requested.language, hearing=requested.hearing, batch=requested.batch or not is_first)
        if requested.HasField("seed"):
            options.seed = requested.seed
        is_short = len(window.frame_positions) * window.frame_seconds < SHORT_WINDOW_SECONDS
        if previous and is_short and not requested.language:
            before = await previous
            options.hearing.previous_language = before.segments[-1].language if before.segments else before.language
        if window.channel and not options.hearing.timestamps:  # the channels are merged by their sentences' times
            options.hearing.timestamps = "segment"
        options.hearing.skip_vad = not window.is_doubtful  # the encoder checks only a doubtful window for speech
        options.timeline = options.batch  # timeline events keep a long wait in the queue from seeming a stall
        chunk = Chunk("audio_samples", tensors={"samples": window.samples}, boundary=True)
        async with nullcontext() if is_first else self._backend.window_slots:
            return await self._transcribe_window(self._context, chunk, options)
