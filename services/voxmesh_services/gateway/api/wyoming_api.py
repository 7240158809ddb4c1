"""Recognition and streaming speech for Home Assistant, over the Wyoming protocol."""

import asyncio
import io
import wave
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import aclosing, suppress
from importlib.metadata import version
from typing import Any

from wyoming.asr import Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.error import Error
from wyoming.event import Event as WireEvent
from wyoming.event import Eventable, async_write_event
from wyoming.info import AsrModel, AsrProgram, Attribution, Info, TtsProgram, TtsVoice
from wyoming.ping import Pong
from wyoming.tts import SynthesizeStopped

from voxmesh.core.limits import MAX_HINT_CHARACTERS, MAX_REQUEST_BYTES, OUTPUT_RATE, check_size
from voxmesh.core.tasks import internal_error
from voxmesh.core.voices import base_language, language_tag
from voxmesh.errors import Cancelled, ClientTimedOut, InvalidInput, MeshError
from voxmesh.transcripts.languages import LANGUAGE_NAMES
from voxmesh.v1.types_pb2 import Options
from voxmesh_services.gateway.api.to_json import skipped_json
from voxmesh_services.gateway.api.wyoming_events import (
    AudioFormat,
    Event,
    Ping,
    Synthesize,
    SynthesizeStart,
    Transcribe,
    Voice,
    read_event,
)
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.gateway.routing.request_log import RequestLog, logging_request

VERSION = version("voxmesh")
SPEECH_FORMAT: dict[str, Any] = {"rate": OUTPUT_RATE, "width": 2, "channels": 1}
LINGER_SECONDS = 2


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
        with suppress(MeshError, OSError, RuntimeError):
            await connection.send(Error(text=str(failure), code=failure.code.lower()))
            writer.write_eof()
            # Closing with unread input would reset the connection, and the client might never see the error.
            # If a cancelled read is still waiting, nothing is unread, and this raises a RuntimeError.
            async with asyncio.timeout(LINGER_SECONDS):
                while await reader.read(2**16):
                    pass
    finally:
        writer.close()


class WyomingConnection:
    def __init__(self, mesh: Mesh, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._mesh = mesh
        self._reader = reader
        self._writer = writer
        self._stall_seconds = mesh.settings.stall_seconds

    async def _receive(self) -> Event:
        try:
            async with asyncio.timeout(self._stall_seconds):
                return await read_event(self._reader)
        except TimeoutError:
            raise ClientTimedOut(f"nothing came for {self._stall_seconds:g} s") from None
        except asyncio.IncompleteReadError:
            raise Cancelled("the client hung up") from None

    async def send(self, message: Eventable) -> None:
        await self._write(message.event())

    async def _write(self, event: WireEvent) -> None:
        try:
            async with asyncio.timeout(self._stall_seconds):
                await async_write_event(event, self._writer)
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
                    await self.send(await describe(self._mesh))
                case "ping":
                    await self.send(Pong(text=(await event.parse(Ping)).text))
                case "transcribe":
                    request = await event.parse(Transcribe)
                case "audio-start" | "audio-chunk":
                    await self._transcribe(request, event)
                    request = Transcribe()
                case "synthesize":
                    whole = await event.parse(Synthesize)
                    await self._speak(self._speech_options(whole.voice), whole.text)
                case "synthesize-start":
                    start = await event.parse(SynthesizeStart)
                    await self._speak(self._speech_options(start.voice), self._streamed_text())
                    await self.send(SynthesizeStopped())

    async def _transcribe(self, request: Transcribe, event: Event) -> None:
        recording = self._mesh.transcriber.recording(self._transcription_options(request))
        samples = bytearray()
        form = None
        while event.type != "audio-stop":
            if event.type == "audio-chunk":
                chunk_form = await event.parse(AudioFormat)
                form = form or chunk_form
                if chunk_form != form:
                    raise InvalidInput("the audio's rate, width and channels must not change before audio-stop")
                check_size("the audio", len(samples) + len(event.payload), MAX_REQUEST_BYTES, "bytes")
                samples += event.payload
            event = await self._receive()
        if not form or len(samples) < form.width * form.channels:
            return await self.send(Transcript(text=""))
        file = io.BytesIO()
        with wave.open(file, "wb") as wav:
            wav.setparams((form.channels, form.width, form.rate, 0, "NONE", ""))
            wav.writeframes(samples)
        del samples
        transcription = await recording.whole(file)
        await self.send(Transcript(text=transcription.text, language=transcription.language or None))

    def _transcription_options(self, request: Transcribe) -> Options:
        """Names and terms are hints, so a recogniser that takes none is not sent them."""
        options = Options(language=base_language(request.language))
        if self._mesh.replicas.describe("encoder").capabilities.takes_prompt:
            num_characters = 0
            for keyword in request.transcript_names + request.transcript_terms:
                num_characters += 1 + len(keyword)
                if num_characters <= MAX_HINT_CHARACTERS:
                    options.hearing.keywords.append(keyword)
        return options

    def _speech_options(self, voice: Voice) -> Options:
        if voice.name:
            return Options(voice=f"{voice.name.partition('#')[0]}#{voice.speaker}" if voice.speaker else voice.name)
        return Options(language=voice.language)

    async def _streamed_text(self) -> AsyncIterator[str]:
        """A client also sends the whole text as `synthesize`, for servers that do not stream."""
        while (event := await self._receive()).type != "synthesize-stop":
            if event.type == "synthesize-chunk":
                yield (await event.parse(Synthesize)).text

    async def _speak(self, options: Options, texts: str | AsyncIterable[str]) -> None:
        has_begun = False
        async with aclosing(self._mesh.speak(options, texts)) as events:
            async for event in events:
                if not has_begun:
                    await self.send(AudioStart(**SPEECH_FORMAT))
                    has_begun = True
                if event.audio:
                    await self.send(AudioChunk(audio=event.audio, **SPEECH_FORMAT))
                elif event.HasField("skipped"):  # the protocol has no such event, and lets a client ignore this one
                    await self._write(WireEvent("voxmesh-skipped", skipped_json(event.skipped)))
        await self.send(AudioStop())


async def describe(mesh: Mesh) -> Info:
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
        for name in [*talker.voices, *await mesh.voices.usable_names()]:
            language = talker.voice_languages.get(name)
            languages = [language_tag(language)] if language else list(talker.languages or LANGUAGE_NAMES)
            voices.append(TtsVoice(languages=languages, **artifact_fields(name)))
        info.tts.append(TtsProgram(voices=voices, supports_synthesize_streaming=True, **artifact_fields("voxmesh")))
    return info
