"""What the talker and the recogniser make of a voice sample. Each is computed once, and then cached."""

import asyncio
import io
from collections.abc import Awaitable, Callable
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from cachetools import LRUCache

from voxmesh.core.chunk import Chunk
from voxmesh.errors import InvalidInput, MeshError
from voxmesh.media.voice_sample import decode_voice_sample
from voxmesh.v1.types_pb2 import EncodedVoice, Options
from voxmesh_services.gateway.routing.context import Backend, RequestContext
from voxmesh_services.gateway.routing.events import gather_reply
from voxmesh_services.gateway.routing.resumable_call import ResumableCall
from voxmesh_services.gateway.routing.transcriber import MeshTranscriber

T = TypeVar("T")
MAX_CACHED_SAMPLES = 1024  # an encoding takes up to about 40 kB


class Sample(NamedTuple):
    """A recording. It is read only if the cache has nothing under its owner and digest."""

    owner: str
    sha256: str
    read: Callable[[], Awaitable[bytes]]


class _SharedCache(Generic[T]):
    """Of the requests that miss a key, one computes its value. If that one fails or hangs up, the next takes over."""

    def __init__(self) -> None:
        self._values: LRUCache[tuple[str, ...], T] = LRUCache(MAX_CACHED_SAMPLES)
        self._locks: WeakValueDictionary[tuple[str, ...], asyncio.Lock] = WeakValueDictionary()

    async def get(self, key: tuple[str, ...], compute: Callable[[], Awaitable[T]]) -> T:
        async with self._locks.setdefault(key, asyncio.Lock()):
            if key not in self._values:
                self._values[key] = await compute()
            return self._values[key]


class VoiceEncoder:
    """Each encoding and each transcription is a request of its own."""

    def __init__(self, backend: Backend, get_transcriber: Callable[[], MeshTranscriber]) -> None:
        self._backend = backend
        self._get_transcriber = get_transcriber
        self._encodings = _SharedCache[EncodedVoice]()
        self._transcripts = _SharedCache[str]()

    @property
    def max_sample_seconds(self) -> int:
        return self._backend.replicas.describe("talker").limits["max_voice_sample_seconds"]

    async def encode(self, sample: Sample, transcript: str) -> EncodedVoice:
        key = sample.owner, sample.sha256, self._backend.replicas.describe("talker").model
        cached = await self._encodings.get(key, lambda: self._encode(sample))
        voice = EncodedVoice(speaker_embedding=cached.speaker_embedding)
        if transcript:
            voice.codes.MergeFrom(cached.codes)
            voice.transcript = transcript
        return voice

    async def transcribe(self, sample: Sample, language: str = "") -> str:
        key = sample.owner, sample.sha256, language
        return await self._transcripts.get(key, lambda: self._transcribe(sample, language))

    async def _decode(self, sample: Sample) -> np.ndarray:
        return await asyncio.to_thread(decode_voice_sample, await sample.read(), self.max_sample_seconds)

    async def _encode(self, sample: Sample) -> EncodedVoice:
        context = RequestContext(self._backend, Options())
        with context.admit():
            chunk = Chunk("voice_sample", tensors={"samples": await self._decode(sample)})
            call = ResumableCall(context, Options(), lambda _: (["talker"], [chunk]))
            await gather_reply(call.events())
            if (encoded := call.progress.encoded_voice) is None:
                raise MeshError("the talker gave no encoding of the voice sample")
            context.finished = True
        embedding = encoded.tensors["speaker_embedding"]
        return EncodedVoice(speaker_embedding=embedding.tolist(), codes=encoded.tensors["codes"].ravel().tolist())

    async def _transcribe(self, sample: Sample, language: str) -> str:
        try:
            transcriber = self._get_transcriber()
        except InvalidInput:
            raise InvalidInput("transcribe: this mesh has no recogniser; give the sample's transcript") from None
        await self._decode(sample)  # this refuses a bad sample before the recogniser spends time on it
        # The seed is fixed, so that a gateway on which a reply resumes gets the same transcript.
        recording = transcriber.recording(Options(language=language, seed=0))
        if not (text := (await recording.whole(io.BytesIO(await sample.read()))).text.strip()):
            raise InvalidInput("transcribe: the recogniser heard no words in the voice sample; give its transcript")
        return text
