"""One request, timed by a simulated player."""

import asyncio
import base64
import itertools
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
import numpy as np

from voxmesh.errors import Unavailable
from voxmesh.media.formats import make_encoder

Json = dict[str, Any]
FORMS = (
    "Why do people like {}?|What should I know about {}?|Can you tell me about {}?|How would you describe {}?|"
    "Explain the history of {}.|Give me some facts about {}.|Is it hard to learn about {}?|Say something about {}."
)
TOPICS = (
    "the ocean|classical music|ancient Rome|the planet Mars|green tea|mountain climbing|the human heart|electric cars|"
    "modern art|the rain forest|playing chess|baking bread|old maps|honey bees|long trains|winter sports|the moon|"
    "growing roses|jazz|sailing|volcanoes|the alphabet|solar power|street markets|wild horses"
)
QUESTIONS = [form.format(topic) for topic in TOPICS.split("|") for form in FORMS.split("|")]


@dataclass
class Heard:
    """Times are seconds from the start of the request. The player starts with the first sample."""

    first_token: float | None = None
    first_audio: float | None = None
    end: float = 0
    audio_seconds: float = 0
    played_at: float = 0
    underruns: int = 0
    silent_seconds: float = 0
    error: str = ""

    def play(self, now: float, seconds: float) -> None:
        if self.first_audio is None:
            self.first_audio = now
        elif now > self.played_at:
            self.underruns += 1
            self.silent_seconds += now - self.played_at
        self.played_at = max(self.played_at, now) + seconds
        self.audio_seconds += seconds


class Asker:
    """A prompt is a text, or 16-bit PCM at `rate`. `body` holds the fields that every request has."""

    def __init__(self, session: aiohttp.ClientSession, url: str, body: Json, speech: bool, rate: int) -> None:
        self._session = session
        self._url = url
        self._body = body
        self._speech = speech
        self._rate = rate
        self.prompts: Sequence[str | bytes] = QUESTIONS
        self._numbers = itertools.count()

    async def record(self, text: str) -> bytes:
        """The server's own speech for a text."""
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

    def _request(self) -> tuple[str, Json]:
        prompt: Any = self.prompts[next(self._numbers) % len(self.prompts)]
        if self._speech:
            shared = {name: value for name, value in self._body.items() if name not in ("audio", "max_tokens")}
            return "audio/speech", {
                "input": prompt,
                "voice": self._body["audio"]["voice"],
                "response_format": "pcm",
                **shared,
            }
        if isinstance(prompt, bytes):  # a faint new tail, so that no server has the clip in a cache
            tail = np.random.default_rng().integers(-1, 2, 64).astype("<i2").tobytes()
            wav = make_encoder("wav", self._rate).encode(prompt + tail, last=True)
            prompt = [{"type": "input_audio", "input_audio": {"data": base64.b64encode(wav).decode(), "format": "wav"}}]
        messages = [{"role": "user", "content": prompt}]
        return "chat/completions", {"messages": messages, "modalities": ["text", "audio"], "stream": True, **self._body}

    async def ask(self) -> Heard:
        (route, body) = self._request()
        heard = Heard()
        started_at = time.perf_counter()
        try:
            async with self._session.post(f"{self._url}/{route}", json=body) as response:
                if response.status != 200:
                    heard.error = f"status {response.status}: {await response.text(errors='replace'):.200}"
                elif self._speech:
                    async for piece in response.content.iter_any():
                        heard.play(time.perf_counter() - started_at, len(piece) / 2 / self._rate)
                else:
                    await self._read_events(response, heard, started_at)
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, AttributeError) as error:
            heard.error = f"{type(error).__name__}: {error!s:.200}"
        heard.end = time.perf_counter() - started_at
        heard.error = heard.error or ("" if heard.audio_seconds else "the reply had no audio")
        return heard

    async def _read_events(self, response: aiohttp.ClientResponse, heard: Heard, started_at: float) -> None:
        heard.error = "the stream ended before its reply"
        async for line in response.content:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            event = json.loads(line[5:])
            now = time.perf_counter() - started_at
            if event.get("error"):
                heard.error = f"in the stream: {event['error']!s:.200}"
                return
            for choice in event["choices"]:
                audio = choice["delta"].get("audio") or {}
                if heard.first_token is None and (choice["delta"].get("content") or audio.get("transcript")):
                    heard.first_token = now
                if pcm := base64.b64decode(audio.get("data") or ""):
                    heard.play(now, len(pcm) / 2 / self._rate)
                if choice.get("finish_reason"):
                    heard.error = ""


async def listen_out(heard: Heard) -> None:
    await asyncio.sleep(heard.played_at - heard.end)
