"""Voices that are not the talker's own: those that callers have stored, and recordings sent with a request."""

import asyncio
import hashlib
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from voxmesh.core.settings import Settings
from voxmesh.errors import InvalidInput, NotFound, Unavailable
from voxmesh.v1.types_pb2 import Options
from voxmesh_services.gateway.routing.callers import CALLER
from voxmesh_services.gateway.routing.replicas import Replicas
from voxmesh_services.gateway.routing.validation import RequestValidator
from voxmesh_services.gateway.routing.voice_encoder import Sample, VoiceEncoder
from voxmesh_services.gateway.routing.voice_store import VOICE_ID, StoredVoice, VoiceStore

log = logging.getLogger(__name__)
T = TypeVar("T")
KEYLESS_OWNER = "wyoming"  # where keys are required, the port that has none gets the voices of the key of this name
NUM_STORE_THREADS = 4


class CustomVoices:
    """Every method acts for the current caller. A voice's metadata is read at each use, so a deletion shows at once."""

    def __init__(
        self, settings: Settings, replicas: Replicas, validator: RequestValidator, encoder: VoiceEncoder
    ) -> None:
        root = Path(settings.voices_dir).expanduser()
        self._store = VoiceStore(root, settings.max_voices) if settings.voices_dir else None
        self._requires_key = settings.has_api_key
        self._replicas = replicas
        self._validator = validator
        self.encoder = encoder
        # A network file system that hangs must not take the threads that other requests need.
        self._threads = ThreadPoolExecutor(NUM_STORE_THREADS, "voice-store")

    @property
    def owner(self) -> str:
        """A voice belongs to its key's name, which stays when the key is rotated."""
        caller = CALLER.get()
        return KEYLESS_OWNER if self._requires_key and not caller.key_digest else caller.name

    async def _in_store(self, method: Callable[..., T], *arguments: Any) -> T:
        if self._store is None:
            raise InvalidInput("this mesh stores no voices; start it with --voices-dir FOLDER")
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, method, self._store, *arguments)
        except OSError as error:
            log.error("--voices-dir cannot be used: %s", error)
            raise Unavailable(f"the gateway cannot use its --voices-dir: {error.strerror}") from None

    async def stored(self) -> list[StoredVoice]:
        return await self._in_store(VoiceStore.voices, self.owner) if self._store else []

    async def usable_names(self) -> list[str]:
        """The stored voices in which this talker can speak. It never fails, since it only adds to other lists."""
        try:
            talker = self._replicas.describe("talker").capabilities
            voices = await self.stored() if talker.clones_voices or talker.designs_voices else []
        except (InvalidInput, Unavailable):
            return []
        return [voice.name for voice in voices if talker.clones_voices or voice.prompt]

    async def get(self, id_or_name: str) -> StoredVoice:
        if self._store is None:
            raise NotFound(f"there is no voice {id_or_name!r:.70}, and this mesh has no --voices-dir")
        return await self._in_store(VoiceStore.get, self.owner, id_or_name)

    async def check_can_add(self, name: str) -> None:
        await self._in_store(VoiceStore.check_can_add, self.owner, name)

    async def add(self, voice: StoredVoice, file: bytes) -> None:
        await self._in_store(VoiceStore.add, voice, file)

    async def delete(self, id_or_name: str) -> str:
        return await self._in_store(VoiceStore.delete, self.owner, id_or_name)

    async def sample_of(self, file: bytes) -> Sample:
        async def read() -> bytes:
            return file

        return Sample(self.owner, (await asyncio.to_thread(hashlib.sha256, file)).hexdigest(), read)

    async def check_exists(self, options: Options) -> None:
        """Refuse a stored voice that cannot be used, for a session that will speak in it later."""
        if self._validator.has_custom_voice(options) and not options.HasField("clone"):
            await self._find_usable(options.voice)

    async def _find_usable(self, id_or_name: str) -> StoredVoice:
        caller = CALLER.get()
        # One key may hold the voices of many users, and a web page could guess their names.
        if caller.secret_id and id_or_name != caller.secret_voice and not VOICE_ID.fullmatch(id_or_name):
            raise InvalidInput(f"unknown voice {id_or_name!r:.70}; with a client secret, give a stored voice's id")
        try:
            voice = await self.get(id_or_name)
        except NotFound:
            raise InvalidInput(f"unknown voice {id_or_name!r:.70}; GET /v1/audio/voices lists this key's") from None
        if not voice.prompt:
            self._validator.check_can_clone()
        return voice

    async def stage_options(self, options: Options) -> Options:
        """Return what the stages need, beside `options`, to speak in its custom voice."""
        talker = self._replicas.describe("talker")
        added = Options(voice=talker.voices[0])
        if options.HasField("clone"):
            sample = await self.sample_of(options.clone.audio)
            transcript = options.clone.transcript.strip()
            if options.clone.transcribe and not transcript:
                transcript = await self.encoder.transcribe(sample)
        else:
            voice = await self._find_usable(options.voice)
            owner = self.owner
            sample = Sample(owner, voice.sample_sha256, lambda: self._in_store(VoiceStore.read_sample, owner, voice))
            transcript = voice.transcript
            if talker.capabilities.designs_voices:
                added.instructions = f"{voice.prompt}\n{options.instructions}".strip()
        added.encoded_voice.CopyFrom(await self.encoder.encode(sample, transcript))
        return added
