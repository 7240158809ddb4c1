"""Classifying a sound that starts over a reply as an interruption, an acknowledgement or noise."""

import asyncio

from voxmesh.errors import MeshError
from voxmesh.media.formats import make_encoder
from voxmesh_services.gateway.live.input_buffer import ONSET_MS, InputBuffer
from voxmesh_services.gateway.live.tasks import Spawn
from voxmesh_services.gateway.live.transcriber import LiveTranscriber
from voxmesh_services.gateway.live.turn_cues import Overlap, classify_overlap

FIRST_CHECK_MS = 256
CHECK_INTERVAL_MS = 160  # the interval grows to a quarter of the sound's length
MIN_VAD_MS = 2000  # in a shorter sound, the encoder's own detector would miss words
CHECK_TIMEOUT_SECONDS = 3.0


class OverlapClassifier:
    def __init__(self, transcriber: LiveTranscriber, buffer: InputBuffer, spawn: Spawn) -> None:
        self._transcriber = transcriber
        self._buffer = buffer
        self._spawn = spawn
        self._onset_ms = buffer.now_ms - ONSET_MS
        self._due_ms = self._onset_ms + FIRST_CHECK_MS
        self._checked_pause_ms = 0.0
        self.check: asyncio.Task[None] | None = None
        self.transcript = ""
        self._verdict: Overlap = "noise"

    @property
    def has_checked_whole_sound(self) -> bool:
        return self._buffer.pause_ms > 0 and self._buffer.pause_ms == self._checked_pause_ms

    def poll(self, is_quiet: bool) -> Overlap | None:
        """Return the verdict if there is one, or start a check if one is due. `is_quiet` says the sound may be over."""
        buffer = self._buffer
        if self._verdict == "interruption" or self.has_checked_whole_sound:
            return self._verdict
        if (is_quiet or buffer.now_ms >= self._due_ms) and (not self.check or self.check.done()):
            end_ms = buffer.pause_ms or buffer.now_ms
            self._due_ms = end_ms + max(CHECK_INTERVAL_MS, (end_ms - self._onset_ms) / 4)
            pcm = buffer.pcm(buffer.start_ms, end_ms)
            self.check = self._spawn(self._check(pcm, end_ms, has_ended=is_quiet))
        return None

    async def _check(self, pcm: bytes, end_ms: float, has_ended: bool) -> None:
        rate = self._buffer.rate
        speech_ms = end_ms - self._onset_ms
        # Whisper takes twice as long over a sound under 1.5 s, so a second of silence is added.
        file = make_encoder("wav", rate).encode(pcm + bytes(2 * rate), last=True)
        try:
            options = self._transcriber.overlap_options()
            options.hearing.skip_vad = speech_ms < MIN_VAD_MS
            async with asyncio.timeout(CHECK_TIMEOUT_SECONDS):
                transcript = await self._transcriber.transcribe(file, options)
        except (MeshError, TimeoutError):  # to talk over the caller would be worse than to stop for nothing
            self._verdict = "interruption"
            return
        logprobs = [token.logprob for token in transcript.tokens]
        was_acknowledgement = self._verdict == "acknowledgement"
        self._verdict = classify_overlap(transcript.text, logprobs, speech_ms, has_ended, was_acknowledgement)
        self.transcript = transcript.text
        self._checked_pause_ms = end_ms if has_ended else 0
