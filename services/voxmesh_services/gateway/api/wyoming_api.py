"""Recognition and streaming speech for Home Assistant, over the Wyoming protocol."""

import asyncio
import io
import wave
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager, suppress
from importlib.metadata import version
from typing import Any, cast

from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.error import Error
from wyoming.event import Event, Eventable, async_read_event, async_write_event
from wyoming.info import AsrModel, AsrProgram, Attribution, Info, TtsProgram, TtsVoice
from wyoming.ping import Pong
from wyoming.tts import Synthesize, SynthesizeChunk, SynthesizeStart, SynthesizeStopped, SynthesizeVoice

from voxmesh.core.limits import MAX_HINT_CHARACTERS, MAX_REQUEST_BYTES, OUTPUT_RATE, check_size
from voxmesh.core.tasks import internal_error
from voxmesh.errors import Cancelled, InvalidInput, MeshError, TimedOut
from voxmesh.transcripts.languages import LANGUAGE_NAMES
from voxmesh.v1.types_pb2 import Options
from voxmesh_services.gateway.routing.events import each
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.gateway.routing.request_log import RequestLog, logging_request

VERSION = version("voxmesh")
SPEECH_FORMAT: dict[str, Any] = {"rate": OUTPUT_RATE, "width": 2, "channels": 1}


class BoundedReader:
    """The wyoming library reads as many bytes as an event's header claims, so this reader checks that count."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        self._reader = reader
        self.readline = reader.readline

    async def readexactly(self, count: int) -> bytes:
        check_size("the event", count, MAX_REQUEST_BYTES, "bytes")
        return await self._reader.readexactly(count)


@contextmanager
def _malformed_is_invalid() -> Iterator[None]:
    """The wyoming library checks no field, so a malformed event raises any of these."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError, wave.Error) as error:
        raise InvalidInput(f"the event is malformed: {type(error).__name__}: {error!s:.200}") from None


async def serve_connection(mesh: Mesh, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """An error is sent as an event, and ends the connection."""
    connection = WyomingConnection(mesh, reader, writer)
    try:
        with (
            logging_request(RequestLog("Wyoming")),
            mesh.limits.admit("calls"),
            suppress(Cancelled),
        ):  # a hang-up is the normal end
            await connection.run()
    except ConnectionError:
        pass
    except Exception as error:
        failure = error if isinstance(error, MeshError) else internal_error("the Wyoming request", error)
        with suppress(MeshError, ConnectionError):
            await connection.send(Error(text=str(failure), code=failure.code.lower()))
    finally:
        writer.close()


class WyomingConnection:
    def __init__(self, mesh: Mesh, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._mesh = mesh
        self._reader = cast(asyncio.StreamReader, BoundedReader(reader))
        self._writer = writer
        self._stall_seconds = mesh.settings.stall_seconds

    async def _receive(self) -> Event:
        try:
            async with asyncio.timeout(self._stall_seconds):
                with _malformed_is_invalid():
                    event = await async_read_event(self._reader)
        except TimeoutError:
            raise TimedOut(f"nothing came for {self._stall_seconds:g} s") from None
        except asyncio.IncompleteReadError:
            event = None
        if event is None:
            raise Cancelled("the client hung up")
        return event

    async def send(self, message: Eventable) -> None:
        try:
            async with asyncio.timeout(self._stall_seconds):
                await async_write_event(message.event(), self._writer)
        except TimeoutError:
            self._writer.transport.abort()
            raise Cancelled("the client stopped reading") from None

    async def run(self) -> None:
        """As the protocol asks, unknown events are skipped."""
        request = Transcribe()
        while True:
            event = await self._receive()
            match event.type:
                case "describe":
                    await self.send(describe(self._mesh))
                case "ping":
                    await self.send(Pong(text=event.data.get("text")))
                case "transcribe":
                    with _malformed_is_invalid():
                        request = Transcribe.from_event(event)
                case "audio-start" | "audio-chunk":
                    await self._transcribe(request, event)
                    request = Transcribe()
                case "synthesize":
                    with _malformed_is_invalid():
                        whole = Synthesize.from_event(event)
                        options = self._speech_options(whole.voice)
                        text = str(whole.text)
                    await self._speak(options, each([text]))
                case "synthesize-start":
                    with _malformed_is_invalid():
                        options = self._speech_options(SynthesizeStart.from_event(event).voice)
                    await self._speak(options, self._streamed_text())
                    await self.send(SynthesizeStopped())

    async def _transcribe(self, request: Transcribe, event: Event) -> None:
        with _malformed_is_invalid():
            options = self._transcription_options(request)
        recording = self._mesh.transcriber.recording(options)
        samples = bytearray()
        chunk = None
        while event.type != "audio-stop":
            if event.type == "audio-chunk":
                with _malformed_is_invalid():
                    chunk = AudioChunk.from_event(event)
                samples += chunk.audio
                check_size("the audio", len(samples), MAX_REQUEST_BYTES, "bytes")
            event = await self._receive()
        if not (chunk and samples):
            return await self.send(Transcript(text=""))
        file = io.BytesIO()
        with _malformed_is_invalid(), wave.open(file, "wb") as wav:
            wav.setparams((chunk.channels, chunk.width, chunk.rate, 0, "NONE", ""))
            wav.writeframes(samples)
        file.seek(0)
        transcription = await recording.whole(file)
        await self.send(Transcript(text=transcription.text, language=transcription.language or None))

    def _transcription_options(self, request: Transcribe) -> Options:
        """Names and terms are hints, so a recogniser that takes none is not sent them."""
        options = Options(language=_base_language(request.language or ""))
        if self._mesh.replicas.describe("encoder").capabilities.takes_prompt:
            num_characters = 0
            for keyword in [*(request.transcript_names or ()), *(request.transcript_terms or ())]:
                num_characters += 1 + len(keyword)
                if num_characters <= MAX_HINT_CHARACTERS:
                    options.hearing.keywords.append(keyword)
        return options

    def _speech_options(self, voice: SynthesizeVoice | None) -> Options:
        if voice and voice.name:
            return Options(voice=f"{voice.name.partition('#')[0]}#{voice.speaker}" if voice.speaker else voice.name)
        if voice and voice.language:
            return Options(voice=self._voice_for(voice.language))
        return Options()

    def _voice_for(self, language: str) -> str:
        talker = self._mesh.replicas.describe("talker")
        for simplify in (_language_tag, _base_language):
            for name in talker.voices:
                voice_language = talker.voice_languages.get(name)
                if not voice_language or simplify(voice_language) == simplify(language):
                    return name
        raise InvalidInput(f"no voice of this mesh speaks {language!r:.40}")

    async def _streamed_text(self) -> AsyncIterator[str]:
        """A client also sends the whole text as `synthesize`, for servers that do not stream."""
        while (event := await self._receive()).type != "synthesize-stop":
            if event.type == "synthesize-chunk":
                with _malformed_is_invalid():
                    text = str(SynthesizeChunk.from_event(event).text)
                yield text

    async def _speak(self, options: Options, texts: AsyncIterable[str]) -> None:
        has_begun = False
        async with aclosing(self._mesh.speak(options, texts)) as events:
            async for event in events:
                if not has_begun:
                    await self.send(AudioStart(**SPEECH_FORMAT))
                    has_begun = True
                if event.audio:
                    await self.send(AudioChunk(audio=event.audio, **SPEECH_FORMAT))
        await self.send(AudioStop())


def _language_tag(language: str) -> str:
    """Normalize a tag: en_us becomes en-US, and en-gb-x-rp becomes en-GB."""
    base, *others = language.replace("_", "-").split("-")
    regions = [subtag.upper() for subtag in others[:1] if len(subtag) == 2]
    return "-".join([base.lower(), *regions])


def _base_language(language: str) -> str:
    return _language_tag(language).partition("-")[0]


def describe(mesh: Mesh) -> Info:
    """Home Assistant offers a model only for the languages that it lists, so one that lists none is given all."""

    def artifact_fields(name: str) -> dict[str, Any]:
        return {
            "name": name,
            "description": name,
            "attribution": Attribution(name="voxmesh", url=""),
            "installed": True,
            "version": VERSION,
        }

    info = Info()
    if "encoder" in mesh.settings.stages:
        encoder = mesh.replicas.describe("encoder")
        model = AsrModel(languages=list(encoder.languages or LANGUAGE_NAMES), **artifact_fields(encoder.model))
        info.asr.append(AsrProgram(models=[model], **artifact_fields("voxmesh")))
    if "talker" in mesh.settings.stages:
        talker = mesh.replicas.describe("talker")
        voices = []
        for name in talker.voices:
            language = talker.voice_languages.get(name)
            voices.append(
                TtsVoice(
                    languages=[_language_tag(language)] if language else [*LANGUAGE_NAMES], **artifact_fields(name)
                )
            )
        info.tts.append(TtsProgram(voices=voices, supports_synthesize_streaming=True, **artifact_fields("voxmesh")))
    return info
