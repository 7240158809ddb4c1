"""A conversation's requests for transcripts."""

import io
import re
from collections.abc import Callable, Sequence
from contextlib import aclosing
from itertools import islice
from typing import NamedTuple

from voxmesh.errors import InvalidInput, TooLarge
from voxmesh.v1.live_pb2 import LiveSettings
from voxmesh.v1.types_pb2 import Event, HeardToken, Media, Options, Segment
from voxmesh_services.gateway.live.agreement import TimedWord, text_of
from voxmesh_services.gateway.live.history import Entry
from voxmesh_services.gateway.live.turn_cues import OVERLAP_PROMPT
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.gateway.routing.recording import Recording

HINT_CHARACTERS = 1000  # of a pass that follows others; Whisper reads no more
SAFE_CLIP_BYTES = 16_000  # a spoken turn of this size is not too short for any encoder


class Heard(NamedTuple):
    text: str
    segments: Sequence[Segment] = ()
    language: str = ""

    @property
    def tokens(self) -> list[HeardToken]:
        return [token for segment in self.segments for token in segment.tokens]

    def words(self, start_ms: float = 0) -> list[TimedWord]:
        words = []
        for segment in self.segments:
            tokens = iter(segment.tokens)
            for word in segment.words:
                begin_ms = start_ms + 1000 * word.start_seconds
                end_ms = start_ms + 1000 * word.end_seconds
                words.append(TimedWord(word.text, begin_ms, end_ms, list(islice(tokens, word.num_tokens))))
        if not words and self.text:
            *texts, last = re.findall(r"\s*\S+", f" {self.text}")
            words = [*map(TimedWord, texts), TimedWord(last, tokens=self.tokens)]
        return words


class Ears:
    def __init__(self, mesh: Mesh, on_work: Callable[[Event], None]) -> None:
        self._mesh = mesh
        self._on_work = on_work
        self.settings = LiveSettings()

    @property
    def are_needed(self) -> bool:
        """A thinker that hears for itself needs no transcript."""
        return self._mesh.hears_as_text or self.settings.transcribe

    def options(self, word_times: bool = False, before: str = "") -> Options:
        """What the recogniser cannot do is left out, and the turn is still heard. `before` was said just before."""
        own = self.settings.options
        options = Options(language=own.language, hearing=own.hearing, timeline=own.timeline)
        capabilities = self._mesh.replicas.describe("encoder").capabilities
        options.hearing.logprobs = capabilities.gives_tokens
        if word_times and capabilities.gives_tokens:
            options.hearing.timestamps = "word"
        if before and capabilities.takes_prompt:
            options.hearing.prompt = (options.hearing.prompt + before)[-HINT_CHARACTERS:]
        if self._mesh.hears_as_text and not capabilities.takes_prompt:
            del options.hearing.keywords[:]
        return options

    def overlap_options(self) -> Options:
        """For a word or two over a reply. They are too few to tell a language by, so the voice's is taken."""
        options = self.options()
        options.timeline = False
        encoder = self._mesh.replicas.describe("encoder")
        if not (options.language or self.settings.text_only):
            voice = self._mesh.resolve_voice(self.settings.options.voice)
            language = self._mesh.replicas.describe("talker").voice_languages.get(voice, "").partition("-")[0]
            options.language = language if language in encoder.languages else ""
        if encoder.capabilities.takes_prompt and options.language in ("", "en"):
            options.hearing.prompt = OVERLAP_PROMPT
        return options

    async def hear(self, entry: Entry) -> None:
        """Ready an item's media for the thinker. Media that is refused is taken out, or it would fail every reply."""
        parts = [part for part in entry.message.parts if part.HasField("media")]
        try:
            if entry.last_pass and self._mesh.hears_as_text:
                entry.words = await entry.last_pass()
                parts[0].text = text_of(entry.words).strip()
            elif not (entry.last_pass and len(parts[0].media.file) >= SAFE_CLIP_BYTES):
                for part in parts:
                    if heard := await self._encode(part.media, self.options()):
                        part.text = heard.text
                        entry.words = [*(entry.words or ()), *heard.words()]
        except (InvalidInput, TooLarge):
            del entry.message.parts[:]
            raise

    async def add_transcript(self, entry: Entry) -> None:
        """After `hear`, for audio that goes to the thinker as it is."""
        last_pass = entry.last_pass
        entry.last_pass = None
        clips = [part.media.file for part in entry.message.parts if part.media.kind == "audio"]
        if not (clips and self.settings.transcribe):
            return
        if last_pass:
            entry.words = await last_pass()
        else:
            entry.words = [word for clip in clips for word in (await self.transcribe(clip, self.options())).words()]

    async def transcribe(self, file: bytes, options: Options) -> Heard:
        if self._mesh.hears_as_text:
            return await self._encode(Media(kind="audio", file=file), options) or Heard("")
        return Heard((await Recording(self._mesh, options).whole(io.BytesIO(file))).text)

    async def _encode(self, media: Media, options: Options) -> Heard | None:
        """None if the encoder makes something other than a transcript of it."""
        heard = None
        async with aclosing(self._mesh.encode(media, options)) as events:
            async for event in events:
                if event.HasField("work"):
                    self._on_work(event)
                elif event.HasField("heard"):
                    heard = Heard(event.heard, event.segments, event.language)
        return heard
