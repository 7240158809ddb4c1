"""The HTTP client of a load test, which sends requests and times their replies."""

import base64
import itertools
import json
import time
from collections.abc import Sequence
from typing import Any

import aiohttp
import numpy as np

from voxmesh.errors import Unavailable
from voxmesh.media.formats import make_encoder
from voxmesh_services.bench.prompts import QUESTIONS
from voxmesh_services.bench.timing import ReplyTiming

Json = dict[str, Any]


class LoadClient:
    """A prompt is a text, or 16-bit PCM at `sample_rate`. `body` holds the fields that every request has.

    With `speech_only` the prompts go to /audio/speech, and otherwise to /chat/completions.
    """

    def __init__(
        self, session: aiohttp.ClientSession, url: str, body: Json, speech_only: bool, sample_rate: int
    ) -> None:
        self._session = session
        self._url = url
        self._body = body
        self._speech_only = speech_only
        self._sample_rate = sample_rate
        self.prompts: Sequence[str | bytes] = QUESTIONS
        self._request_numbers = itertools.count()

    async def synthesize(self, text: str) -> bytes:
        """Have the server speak a text, and return the PCM."""
        body = {
            "model": self._body["model"],
            "voice": self._body["audio"]["voice"],
            "input": text,
            "response_format": "pcm",
        }
        async with self._session.post(f"{self._url}/audio/speech", json=body) as response:
            if response.status != 200:
                raise Unavailable(f"the server cannot speak the prompts: {await response.text():.300}")
            return await response.read()

    def _next_request(self) -> tuple[str, Json]:
        """Return the route and the body for the next prompt."""
        prompt: Any = self.prompts[next(self._request_numbers) % len(self.prompts)]
        if self._speech_only:
            shared = {name: value for name, value in self._body.items() if name not in ("audio", "max_tokens")}
            return "audio/speech", {
                "input": prompt,
                "voice": self._body["audio"]["voice"],
                "response_format": "pcm",
                **shared,
            }
        if isinstance(prompt, bytes):  # A faint random tail keeps the clip out of the server's caches.
            tail = np.random.default_rng().integers(-1, 2, 64).astype("<i2").tobytes()
            wav = make_encoder("wav", self._sample_rate).encode(prompt + tail, last=True)
            prompt = [{"type": "input_audio", "input_audio": {"data": base64.b64encode(wav).decode(), "format": "wav"}}]
        messages = [{"role": "user", "content": prompt}]
        return "chat/completions", {"messages": messages, "modalities": ["text", "audio"], "stream": True, **self._body}

    async def ask(self) -> ReplyTiming:
        route, body = self._next_request()
        timing = ReplyTiming()
        started_at = time.perf_counter()
        try:
            async with self._session.post(f"{self._url}/{route}", json=body) as response:
                timing.http_status = response.status
                if response.status != 200:
                    timing.error = f"status {response.status}: {await response.text(errors='replace'):.200}"
                elif self._speech_only:
                    async for pcm in response.content.iter_any():
                        timing.add_audio(time.perf_counter() - started_at, len(pcm) / 2 / self._sample_rate)
                else:
                    await self._read_events(response, timing, started_at)
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, AttributeError) as error:
            timing.error = f"{type(error).__name__}: {error!s:.200}"
        timing.end = time.perf_counter() - started_at
        if not timing.error and not timing.audio_seconds:
            timing.error = "the reply had no audio"
        return timing

    async def _read_events(self, response: aiohttp.ClientResponse, timing: ReplyTiming, started_at: float) -> None:
        timing.error = "the stream ended before its reply"  # A finish reason clears this.
        async for line in response.content:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            event = json.loads(line[5:])
            now = time.perf_counter() - started_at
            if event.get("error"):
                timing.error = f"in the stream: {event['error']!s:.200}"
                return
            for choice in event["choices"]:
                audio = choice["delta"].get("audio") or {}
                if timing.first_token is None and (choice["delta"].get("content") or audio.get("transcript")):
                    timing.first_token = now
                if pcm := base64.b64decode(audio.get("data") or ""):
                    timing.add_audio(now, len(pcm) / 2 / self._sample_rate)
                if choice.get("finish_reason"):
                    timing.error = ""
