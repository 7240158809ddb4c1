"""Hearing one turn: partial passes in spare time while it lasts, and a last pass over what they have left."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple

from voxmesh.errors import MeshError
from voxmesh_services.gateway.live.agreement import Agreement, TimedWord, text_of, words_after
from voxmesh_services.gateway.live.ears import Ears
from voxmesh_services.gateway.live.history import LastPass
from voxmesh_services.gateway.live.microphone import Microphone

Spawn = Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]]
PASS_MS = 640  # of new audio, for another partial pass
UNSHOWN_MS = 5000  # if nobody reads the words as they come, a shorter turn is only heard whole
MAX_WINDOW_MS = 30_000
PROMPT_WORDS = 20


class Window(NamedTuple):
    file: bytes
    start_ms: float
    context: list[TimedWord]  # the settled words in it
    before: str  # the end of those before it


class TurnTranscript:
    def __init__(self, ears: Ears, microphone: Microphone, spawn: Spawn) -> None:
        self._ears = ears
        self._microphone = microphone
        self._spawn = spawn
        self._start_ms = microphone.start_ms
        self._agreement = Agreement(microphone.start_ms)
        self._pass: asyncio.Task[None] | None = None
        self._passed_ms = microphone.start_ms + PASS_MS / 2  # for the silence before the speech
        self._language = ""

    @property
    def settled(self) -> list[TimedWord]:
        return self._agreement.settled

    def advance(self, now_ms: float) -> None:
        """Start a partial pass, if one is due."""
        if now_ms - self._passed_ms < PASS_MS or (self._pass and not self._pass.done()):
            return
        is_unwanted = not self._ears.settings.transcribe and now_ms - self._start_ms < UNSHOWN_MS
        if not is_unwanted and now_ms - self._agreement.window()[0] < MAX_WINDOW_MS:
            self._passed_ms = now_ms
            self._pass = self._spawn(self._partial_pass(now_ms))

    def hold(self) -> None:
        """Nothing more is settled until the next `advance`."""
        if self._pass:
            self._pass.cancel()

    async def _partial_pass(self, end_ms: float) -> None:
        with suppress(MeshError):  # the last pass meets the same fault, and reports it
            if self._ears.are_needed:
                self._agreement.push(await self._hear(self._window(end_ms), is_partial=True), end_ms)

    def last_pass(self, end_ms: float) -> LastPass:
        """It takes its audio at once, so the microphone may be cleared before it runs."""
        self.hold()
        settled = list(self.settled)
        window = self._window(end_ms)

        async def all_words() -> list[TimedWord]:
            return settled + await self._hear(window, is_partial=False)

        return all_words

    def _window(self, end_ms: float) -> Window:
        start_ms, context = self._agreement.window()
        before = self.settled[: len(self.settled) - len(context)][-PROMPT_WORDS:]
        return Window(self._microphone.clip(start_ms, end_ms), start_ms, context, text_of(before))

    async def _hear(self, window: Window, is_partial: bool) -> list[TimedWord]:
        file, start_ms, context, before = window
        options = self._ears.options(word_times=is_partial or bool(context), before=before)
        options.batch = is_partial
        options.timeline &= not is_partial
        if start_ms > self._start_ms:  # the language is detected while passes still hear the turn's start
            options.language = options.language or self._language
        heard = await self._ears.transcribe(file, options)
        self._language = heard.language or self._language
        return words_after(context, heard.words(start_ms))
