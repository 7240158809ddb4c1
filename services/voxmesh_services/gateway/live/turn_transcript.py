"""The transcript of one turn: low-priority partial passes while it lasts, and a final pass over the rest."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from voxmesh.errors import MeshError
from voxmesh_services.gateway.live.agreement import LocalAgreement, TimedWord, text_of, words_after
from voxmesh_services.gateway.live.history import FinalPass
from voxmesh_services.gateway.live.input_buffer import InputBuffer
from voxmesh_services.gateway.live.tasks import Spawn
from voxmesh_services.gateway.live.transcriber import LiveTranscriber, timed_words

PASS_INTERVAL_MS = 640  # another partial pass starts after this much new audio
MIN_UNWATCHED_TURN_MS = 5000  # if nobody reads the words as they come, a shorter turn is only transcribed whole
MAX_WINDOW_MS = 30_000
PROMPT_WORDS = 20


class PassInput(NamedTuple):
    file: bytes
    start_ms: float
    context: list[TimedWord]  # the confirmed words that the file starts with
    previous_text: str  # the last confirmed words before the file


class TurnTranscript:
    def __init__(self, transcriber: LiveTranscriber, buffer: InputBuffer, spawn: Spawn) -> None:
        self._transcriber = transcriber
        self._buffer = buffer
        self._spawn = spawn
        self._start_ms = buffer.start_ms
        self._agreement = LocalAgreement(buffer.start_ms)
        self._task: asyncio.Task[None] | None = None
        self._last_pass_ms = buffer.start_ms + PASS_INTERVAL_MS / 2  # the turn starts with some silence
        self._language = ""

    @property
    def confirmed(self) -> list[TimedWord]:
        return self._agreement.confirmed

    def advance(self, now_ms: float) -> None:
        """Start a partial pass, if one is due."""
        if now_ms - self._last_pass_ms < PASS_INTERVAL_MS or (self._task and not self._task.done()):
            return
        is_too_early = not self._transcriber.settings.transcribe and now_ms - self._start_ms < MIN_UNWATCHED_TURN_MS
        if not is_too_early and now_ms - self._agreement.window()[0] < MAX_WINDOW_MS:
            self._last_pass_ms = now_ms
            self._task = self._spawn(self._partial_pass(now_ms))

    def cancel_partial_pass(self) -> None:
        """Nothing more is confirmed until the next `advance`."""
        if self._task:
            self._task.cancel()

    async def _partial_pass(self, end_ms: float) -> None:
        with suppress(MeshError):  # the final pass meets the same fault, and reports it
            if self._transcriber.replaces_audio or self._transcriber.settings.transcribe:
                self._agreement.push(await self._transcribe(self._pass_input(end_ms), is_partial=True), end_ms)

    def final_pass(self, end_ms: float) -> FinalPass:
        """The pass copies its audio at once, so the buffer may be cleared before it runs."""
        self.cancel_partial_pass()
        confirmed = list(self.confirmed)
        window = self._pass_input(end_ms)

        async def all_words() -> list[TimedWord]:
            return confirmed + await self._transcribe(window, is_partial=False)

        return all_words

    def _pass_input(self, end_ms: float) -> PassInput:
        start_ms, context = self._agreement.window()
        before = self.confirmed[: len(self.confirmed) - len(context)][-PROMPT_WORDS:]
        return PassInput(self._buffer.clip(start_ms, end_ms), start_ms, context, text_of(before))

    async def _transcribe(self, window: PassInput, is_partial: bool) -> list[TimedWord]:
        file, start_ms, context, previous_text = window
        options = self._transcriber.options(word_times=is_partial or bool(context), previous_text=previous_text)
        options.batch = is_partial
        options.timeline &= not is_partial
        if start_ms > self._start_ms:  # the language is detected while passes still cover the turn's start
            options.language = options.language or self._language
        transcript = await self._transcriber.transcribe(file, options)
        self._language = transcript.language or self._language
        return words_after(context, timed_words(transcript, start_ms))
