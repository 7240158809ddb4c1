"""A conversation's requests for transcripts."""

import asyncio
import re
from itertools import islice

from voxmesh.core.settings import REQUESTS_PER_CONVERSATION
from voxmesh.errors import InvalidInput, TooLarge
from voxmesh.v1.live_pb2 import LiveSettings
from voxmesh.v1.types_pb2 import Options
from voxmesh_services.gateway.live.agreement import TimedWord, text_of
from voxmesh_services.gateway.live.history import Entry
from voxmesh_services.gateway.live.tasks import Spawn
from voxmesh_services.gateway.live.turn_cues import OVERLAP_PROMPT
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.gateway.routing.transcriber import ClipTranscript, OnWork

MAX_PROMPT_TAIL_CHARACTERS = 1000  # Whisper reads no more of its prompt than this
SAFE_CLIP_BYTES = 16_000  # a spoken turn of this size is not too short for any encoder


def timed_words(transcript: ClipTranscript, clip_start_ms: float = 0) -> list[TimedWord]:
    words = []
    for segment in transcript.segments:
        tokens = iter(segment.tokens)
        for word in segment.words:
            start_ms = clip_start_ms + 1000 * word.start_seconds
            end_ms = clip_start_ms + 1000 * word.end_seconds
            words.append(TimedWord(word.text, start_ms, end_ms, list(islice(tokens, word.num_tokens))))
    if not words and transcript.text:  # without word times, the last word carries all the tokens
        *texts, last = re.findall(r"\s*\S+", f" {transcript.text}")
        words = [*map(TimedWord, texts), TimedWord(last, tokens=transcript.tokens)]
    return words


class LiveTranscriber:
    def __init__(self, mesh: Mesh, on_work: OnWork, spawn: Spawn) -> None:
        self._mesh = mesh
        self._on_work = on_work
        self._spawn = spawn
        self.settings = LiveSettings()
        # All conversations share one pool of requests, and each keeps to its part. One request is left for the reply.
        self._request_slots = asyncio.Semaphore(REQUESTS_PER_CONVERSATION - 1)

    @property
    def replaces_audio(self) -> bool:
        """Whether a clip's transcript takes its place in the history, since the thinker takes only text."""
        return self._mesh.transcriber.becomes_text("audio")

    def options(self, word_times: bool = False, previous_text: str = "") -> Options:
        """Options that the recogniser does not support are left out, so that the turn is still transcribed."""
        requested = self.settings.options
        options = Options(language=requested.language, hearing=requested.hearing, timeline=requested.timeline)
        encoder = self._mesh.replicas.describe("encoder").capabilities
        options.hearing.logprobs = encoder.gives_tokens
        if word_times and encoder.gives_tokens:
            options.hearing.timestamps = "word"
        if previous_text and encoder.takes_prompt:
            options.hearing.prompt = f"{options.hearing.prompt}\n{previous_text}"[-MAX_PROMPT_TAIL_CHARACTERS:]
        if not self._mesh.transcriber.capabilities.takes_prompt:
            del options.hearing.keywords[:]
        return options

    def overlap_options(self) -> Options:
        """A word or two spoken over a reply is too little to detect a language, so these options take the voice's."""
        options = self.options()
        options.timeline = False
        encoder = self._mesh.replicas.describe("encoder")
        if not (options.language or self.settings.text_only):
            voice = self._mesh.validator.resolve_voice(self.settings.options.voice)
            language = self._mesh.replicas.describe("talker").voice_languages.get(voice, "").partition("-")[0]
            options.language = language if language in encoder.languages else ""
        if encoder.capabilities.takes_prompt and options.language in ("", "en"):
            options.hearing.prompt = OVERLAP_PROMPT
        return options

    async def transcribe(self, file: bytes, options: Options) -> ClipTranscript:
        async with self._request_slots:
            return await self._mesh.transcriber.transcribe_clip(file, options, self._on_work)

    def start_encoding(self, entry: Entry) -> None:
        entry.encoding = self._spawn(self._encode(entry)) if entry.num_media else None

    async def _encode(self, entry: Entry) -> None:
        """Prepare an item's media for the thinker. Media that is refused is removed, or it would fail every reply."""
        parts = [part for part in entry.message.parts if part.HasField("media")]
        try:
            if entry.final_pass and self.replaces_audio:
                entry.words = await entry.final_pass()
                parts[0].text = text_of(entry.words).strip()
                return
            if entry.final_pass and len(parts[0].media.file) >= SAFE_CLIP_BYTES:
                return  # the encoder will not refuse this turn, so the reply's request can encode it
            for part in parts:
                async with self._request_slots:
                    transcript = await self._mesh.transcriber.encode(part.media, self.options(), self._on_work)
                if transcript:
                    part.text = transcript.text
                    entry.words = [*(entry.words or ()), *timed_words(transcript)]
        except (InvalidInput, TooLarge):
            del entry.message.parts[:]
            raise

    async def add_transcript(self, entry: Entry) -> None:
        """Transcribe, for the client or a hook, any audio that an entry still holds after its encoding."""
        final_pass = entry.final_pass
        entry.final_pass = None
        clips = [part.media.file for part in entry.message.parts if part.media.kind == "audio"]
        if not (clips and (self.settings.transcribe or self._mesh.hooks.keeps_records)):
            return
        if final_pass:
            entry.words = await final_pass()
        else:
            transcripts = [await self.transcribe(clip, self.options()) for clip in clips]
            entry.words = [word for transcript in transcripts for word in timed_words(transcript)]
