"""Judging a sound that starts over a reply, while it goes on."""

import asyncio

from voxmesh.errors import MeshError
from voxmesh.media.formats import make_encoder
from voxmesh_services.gateway.live.ears import Ears
from voxmesh_services.gateway.live.microphone import ONSET_MS, Microphone
from voxmesh_services.gateway.live.transcript import Spawn
from voxmesh_services.gateway.live.turn_cues import Overlap, judge_overlap

FIRST_CHECK_MS = 256
CHECK_MS = 160  # between checks, or a quarter of the sound's length if that is more
SHORT_MS = 2000  # in a shorter sound, the encoder's own detector would miss words
CHECK_SECONDS = 3.0


class OverlapJudge:
    def __init__(self, ears: Ears, microphone: Microphone, spawn: Spawn) -> None:
        self._ears = ears
        self._microphone = microphone
        self._spawn = spawn
        self._onset_ms = microphone.now_ms - ONSET_MS
        self._due_ms = self._onset_ms + FIRST_CHECK_MS
        self._judged_pause_ms = 0.0
        self.check: asyncio.Task[None] | None = None
        self.transcript = ""
        self._overlap: Overlap = "noise"

    def poll(self, is_quiet: bool) -> Overlap | None:
        """None while that is open. It starts a check if one is due. `is_quiet` says that the sound may be over."""
        microphone = self._microphone
        if self._overlap == "interruption" or 0 < microphone.pause_ms == self._judged_pause_ms:
            return self._overlap
        if (is_quiet or microphone.now_ms >= self._due_ms) and (not self.check or self.check.done()):
            end_ms = microphone.pause_ms or microphone.now_ms
            self._due_ms = end_ms + max(CHECK_MS, (end_ms - self._onset_ms) / 4)
            pcm = microphone.pcm(microphone.start_ms, end_ms)
            self.check = self._spawn(self._check(pcm, end_ms, is_whole=is_quiet))
        return None

    async def _check(self, pcm: bytes, end_ms: float, is_whole: bool) -> None:
        rate = self._microphone.rate
        speech_ms = end_ms - self._onset_ms
        # Whisper takes twice as long over a sound under 1.5 s, so a second of silence is added.
        file = make_encoder("wav", rate).encode(pcm + bytes(2 * rate), last=True)
        try:
            options = self._ears.overlap_options()
            options.hearing.skip_vad = speech_ms < SHORT_MS
            async with asyncio.timeout(CHECK_SECONDS):
                heard = await self._ears.transcribe(file, options)
        except (MeshError, TimeoutError):  # to talk over the caller would be worse than to stop for nothing
            self._overlap = "interruption"
            return
        logprobs = [token.logprob for token in heard.tokens]
        was_ack = self._overlap == "acknowledgement"
        self._overlap = judge_overlap(heard.text, logprobs, speech_ms, is_whole, was_ack)
        self.transcript = heard.text
        self._judged_pause_ms = end_ms if is_whole else 0
