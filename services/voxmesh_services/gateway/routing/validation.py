"""Checks of a request against what this mesh's stages can do."""

from collections.abc import Sequence

import numpy as np

from voxmesh.core.chunk import HIGH_DETAIL, LOW_DETAIL, Chunk, tensor_from_proto
from voxmesh.core.limits import (
    MAX_INSTRUCTION_CHARACTERS,
    MAX_REQUEST_BYTES,
    MAX_VOICE_TRANSCRIPT_CHARACTERS,
    check_options,
    check_size,
    check_voice_sample_bytes,
)
from voxmesh.core.voices import resolve_voice
from voxmesh.errors import InvalidInput
from voxmesh.v1.types_pb2 import Media, Message, Options
from voxmesh_services.gateway.routing.replicas import Replicas
from voxmesh_services.gateway.routing.voice_store import VOICE_ID

DETAILS = {"low": LOW_DETAIL, "high": HIGH_DETAIL, "original": HIGH_DETAIL}
CLONING_MODELS = "a Qwen3-TTS Base model can"


class RequestValidator:
    def __init__(self, replicas: Replicas, has_text_filter: bool, stores_voices: bool) -> None:
        self._replicas = replicas
        self._has_text_filter = has_text_filter
        self._stores_voices = stores_voices

    def check_options(self, options: Options, speaks: bool) -> None:
        """Check the options, and replace their voice with the talker's name for it, unless it is a custom one."""
        check_options(options)
        if options.tools:
            self.check_tools()
        if options.HasField("json_format") and not self._replicas.describe("thinker").capabilities.takes_json_format:
            raise InvalidInput("a JSON format is not supported by this thinker")
        if options.HasField("logprobs"):
            if not self._replicas.describe("thinker").capabilities.gives_logprobs:
                raise InvalidInput("logprobs are not supported by this thinker")
            if self._has_text_filter:
                raise InvalidInput("logprobs are not given, since they would show what the hook filter_text takes out")
        if speaks:
            self._check_speech(options)

    def _check_speech(self, options: Options) -> None:
        talker = self._replicas.describe("talker").capabilities
        if options.HasField("clone"):
            self.check_can_clone()
            check_voice_sample_bytes(len(options.clone.audio))
            check_size("clone.transcript", len(options.clone.transcript), MAX_VOICE_TRANSCRIPT_CHARACTERS, "characters")
        if not self.has_custom_voice(options):
            options.voice = self.resolve_voice(options.voice)
        if options.speed not in (0, 1) and not talker.takes_speed:
            raise InvalidInput("speed must be 1: this model's talker has no control of its pace")
        if not talker.takes_instructions:
            options.instructions = ""
        check_size("instructions", len(options.instructions), MAX_INSTRUCTION_CHARACTERS, "characters")

    def check_can_clone(self) -> None:
        talker = self._replicas.describe("talker")
        if not talker.capabilities.clones_voices:
            raise InvalidInput(f"{talker.model} cannot clone a voice from a recording; {CLONING_MODELS}")

    def check_can_design(self) -> None:
        talker = self._replicas.describe("talker")
        if not talker.capabilities.designs_voices:
            raise InvalidInput(f"{talker.model} cannot design a voice from a prompt; Qwen3-TTS VoiceDesign can")

    def check_tools(self) -> None:
        if not self._replicas.describe("thinker").capabilities.takes_tools:
            raise InvalidInput("tools are not supported by this thinker")

    def has_custom_voice(self, options: Options) -> bool:
        """Whether the voice is a recording, or a name that the talker lacks and that `CustomVoices` must look up."""
        return options.HasField("clone") or self._talker_voice(options.voice) is None

    def resolve_voice(self, name: str) -> str:
        """Return the talker's name for a voice. A stored voice counts as the talker's first."""
        return self._talker_voice(name) or self._replicas.describe("talker").voices[0]

    def _talker_voice(self, name: str) -> str | None:
        """Return None for a name that may be a stored voice's, and raise for any other that the talker lacks."""
        talker = self._replicas.describe("talker")
        capabilities = talker.capabilities
        try:
            return resolve_voice(
                name, talker.voices, talker.voice_languages, talker.refused_voices, capabilities.blends_voices
            )
        except InvalidInput as error:
            if capabilities.clones_voices or capabilities.designs_voices:
                if self._stores_voices:
                    return None
                raise InvalidInput(f"{error}. Stored voices need --voices-dir") from None
            if self._stores_voices or VOICE_ID.fullmatch(name):
                raise InvalidInput(f"{error}. {talker.model} cannot clone stored voices; {CLONING_MODELS}") from None
            raise

    def media_chunks(self, messages: Sequence[Message]) -> list[Chunk]:
        parts = (part for message in messages for part in message.parts)
        return [self.media_chunk(part.media) for part in parts if part.HasField("media")]

    def media_chunk(self, media: Media) -> Chunk:
        """Check that the encoder takes this media, and return it as the encoder's input."""
        encoder = self._replicas.describe("encoder")
        if media.kind == "image" and not encoder.capabilities.takes_images:
            raise InvalidInput(f"this model does not take 'image' input: its encoder, {encoder.model}, cannot see")
        kinds = sorted(set(encoder.inputs) - {"prompt", "transcript"})
        if media.kind not in kinds:
            raise InvalidInput(f"this model does not take {media.kind!r:.60} input; it takes {', '.join(kinds)}")
        tensors = {name: tensor_from_proto(name, tensor, tensor.data) for name, tensor in media.tensors.items()}
        if file := media.file:
            check_size(f"the {media.kind} file", len(file), MAX_REQUEST_BYTES, "bytes")
            tensors["file"] = np.frombuffer(file, np.uint8)
        if not tensors:
            raise InvalidInput(f"the {media.kind} is empty")
        return Chunk(media.kind, tensors=tensors, detail=DETAILS.get(media.detail, ""))
