"""/v1/audio/voices: creating a voice from a recording or from a description, and voices as JSON."""

import json
import time
from contextlib import aclosing
from typing import Annotated, Literal, Self

from aiohttp import web
from pydantic import Field, StringConstraints, model_validator

from voxmesh.core.limits import (
    MAX_INSTRUCTION_CHARACTERS,
    MAX_VOICE_TRANSCRIPT_CHARACTERS,
    OUTPUT_RATE,
    check_voice_sample_bytes,
)
from voxmesh.core.voices import OPENAI_VOICES
from voxmesh.errors import InvalidInput
from voxmesh.media.formats import encode_file
from voxmesh.v1.stages_pb2 import Description
from voxmesh.v1.types_pb2 import Options
from voxmesh_services.gateway.api.bodies import Body, Json, Language, Seed
from voxmesh_services.gateway.api.forms import MAX_FIELD_BYTES, Receive, read_multipart
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.gateway.routing.voice_store import FORMAT_VERSION, VOICE_ID, StoredVoice, new_voice_id

Stripped = Annotated[str, StringConstraints(strip_whitespace=True)]
MAX_NAME_CHARACTERS = 64
MAX_CONSENT_CHARACTERS = 2000
MAX_SCRIPT_BYTES = 300  # in UTF-8, this takes about 20 s to say, in English and in Chinese alike
DEFAULT_SCRIPT = "Hello, and thank you for listening. This is how my voice sounds when I read a few words aloud."


class VoiceBody(Body):
    """The fields beside `audio_sample`."""

    name: Annotated[Stripped, Field(min_length=1, max_length=MAX_NAME_CHARACTERS)]
    type: Literal["audio_sample", "prompt"] | None = None
    consent: Annotated[Stripped, Field(max_length=MAX_CONSENT_CHARACTERS)] = ""
    prompt: Annotated[Stripped, Field(max_length=MAX_INSTRUCTION_CHARACTERS)] = ""
    script_hint: Stripped = ""
    model: str = ""  # the mesh serves its one model under any name
    # These are extensions of voxmesh.
    transcript: Annotated[Stripped, Field(max_length=MAX_VOICE_TRANSCRIPT_CHARACTERS)] = ""
    transcribe: bool = False
    language: Annotated[Language, Field(max_length=35)] = ""
    seed: Seed | None = None

    @model_validator(mode="after")
    def _check_fields_of_type(self) -> Self:
        self.type = self.type or ("prompt" if self.prompt else "audio_sample")
        needed, refused = (
            ("prompt", ["transcribe"]) if self.type == "prompt" else ("consent", ["prompt", "script_hint"])
        )
        if not getattr(self, needed):
            raise InvalidInput(f"{needed}: a voice of the type {self.type} needs it")
        for field in refused:
            if getattr(self, field):
                raise InvalidInput(f"{field}: a voice of the type {self.type} does not take it")
        return self

    def script(self) -> str:
        """What a designed voice says in its sample."""
        script = self.transcript or self.script_hint
        if len(script.encode()) > MAX_SCRIPT_BYTES:
            raise InvalidInput(f"script_hint: it is too long for a sample; the limit is {MAX_SCRIPT_BYTES} bytes")
        if not script and self.language not in ("", "auto", "en"):
            raise InvalidInput("script_hint: give a sentence or two in the voice's language")
        return script or DEFAULT_SCRIPT


async def read_voice_form(request: web.Request, receive: Receive) -> tuple[VoiceBody, bytes | None]:
    check_voice_sample_bytes((request.content_length or 0) - MAX_FIELD_BYTES)
    file = bytearray()

    async def write(data: bytes) -> None:
        file.extend(data)
        check_voice_sample_bytes(len(file))

    form = await read_multipart(request, receive, "audio_sample", write)
    return VoiceBody.parse(json.dumps(dict(form.fields))), bytes(file) if form.has_file else None


async def create_voice(mesh: Mesh, body: VoiceBody, file: bytes | None) -> Json:
    """The sample is encoded before it is stored, so a voice that exists also works, and starts at once."""
    voices = mesh.voices
    _check_name(body.name, mesh.replicas.describe("talker"))
    await voices.check_can_add(body.name)
    is_cut_short = False
    if body.prompt:
        if file is not None:
            raise InvalidInput("audio_sample: a voice of the type prompt does not take it")
        mesh.validator.check_can_design()
        transcript = body.script()
        file, is_cut_short = await _speak_sample(mesh, body, transcript)
    else:
        if file is None:
            raise InvalidInput("audio_sample: send the recording as a file, in a multipart form")
        mesh.validator.check_can_clone()
        transcript = body.transcript
    sample = await voices.sample_of(file)
    if body.transcribe and not transcript:
        transcript = await voices.encoder.transcribe(sample, "" if body.language == "auto" else body.language)
    await voices.encoder.encode(sample, transcript)
    voice = StoredVoice(
        format_version=FORMAT_VERSION,
        id=new_voice_id(body.name),
        name=body.name,
        owner=voices.owner,
        created_at=int(time.time()),
        type="prompt" if body.prompt else "audio_sample",
        sample_sha256=sample.sha256,
        transcript=transcript,
        consent=body.consent,
        prompt=body.prompt,
    )
    await voices.add(voice, file)
    return stored_voice_json(voice) | ({"is_cut_short": True} if is_cut_short else {})


def _check_name(name: str, talker: Description) -> None:
    if not name.isprintable():
        raise InvalidInput("name: it must hold only printable characters")
    if name.casefold() in map(str.casefold, [*talker.voices, *OPENAI_VOICES]) or VOICE_ID.fullmatch(name.casefold()):
        raise InvalidInput(f"name: {name!r} already means a voice; choose another")


async def _speak_sample(mesh: Mesh, body: VoiceBody, script: str) -> tuple[bytes, bool]:
    """Return a WAV of the described voice, and whether the talker had to be stopped."""
    options = Options(instructions=body.prompt, language=body.language, seed=body.seed, text_format="plain", batch=True)
    max_bytes = 2 * OUTPUT_RATE * mesh.voices.encoder.max_sample_seconds
    pcm = bytearray()
    async with aclosing(mesh.speak(options, script)) as events:
        async for event in events:
            pcm += event.audio
            if len(pcm) > max_bytes:
                break
    return encode_file("wav", bytes(pcm[:max_bytes])), event.finish.reason != "stop"


def built_in_voice_json(name: str, talker: Description) -> Json:
    return {"id": name, "name": name, "object": "audio.voice", "language": talker.voice_languages.get(name)}


def stored_voice_json(voice: StoredVoice) -> Json:
    fields = voice.model_dump(include={"id", "name", "created_at", "type"})
    given = voice.model_dump(include={"transcript", "consent", "prompt"}, exclude_defaults=True)
    return fields | given | {"object": "audio.voice", "language": None}
