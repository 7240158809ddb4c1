"""Checks of a request against what this mesh's stages can do."""

from collections.abc import Sequence

import numpy as np

from voxmesh.core.chunk import HIGH_DETAIL, LOW_DETAIL, Chunk, tensor_from_proto
from voxmesh.core.limits import MAX_REQUEST_BYTES, check_options, check_size
from voxmesh.core.voices import resolve_voice
from voxmesh.errors import InvalidInput
from voxmesh.v1.types_pb2 import Media, Message, Options
from voxmesh_services.gateway.routing.replicas import Replicas

DETAILS = {"low": LOW_DETAIL, "high": HIGH_DETAIL, "original": HIGH_DETAIL}


class RequestValidator:
    def __init__(self, replicas: Replicas, has_text_filter: bool) -> None:
        self._replicas = replicas
        self._has_text_filter = has_text_filter

    def check_options(self, options: Options, speaks: bool) -> None:
        """Check the options, and replace their voice with the talker's name for it."""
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
            options.voice = self.resolve_voice(options.voice)
            if options.speed not in (0, 1) and not self._replicas.describe("talker").capabilities.takes_speed:
                raise InvalidInput("speed must be 1: this model's talker has no control of its pace")

    def check_tools(self) -> None:
        if not self._replicas.describe("thinker").capabilities.takes_tools:
            raise InvalidInput("tools are not supported by this thinker")

    def resolve_voice(self, name: str) -> str:
        talker = self._replicas.describe("talker")
        blends = talker.capabilities.blends_voices
        return resolve_voice(name, talker.voices, talker.voice_languages, talker.refused_voices, blends)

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
