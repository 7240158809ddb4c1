"""The one request path behind every public API: check, route, and turn chunks into events."""

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Sequence
from contextlib import aclosing
from typing import TypeVar

import numpy as np

from voxmesh.audio import PcmStream
from voxmesh.chunk import Chunk, tensor_from_proto
from voxmesh.errors import InvalidInput, Unavailable
from voxmesh.limits import (
    MAX_REQUEST_BYTES,
    MAX_SPEECH_CHARACTERS,
    check_messages,
    check_options,
    check_size,
    choose_voice,
)
from voxmesh.settings import Settings, Stage
from voxmesh.transport.call import Caller
from voxmesh.v1.gateway_pb2 import ChatRequest, Reply
from voxmesh.v1.types_pb2 import Event, Finish, Media, Message, Options, Part, Sampling
from voxmesh_services.gateway.replicas import Replica, Replicas

Events = AsyncGenerator[Event, None]
T = TypeVar("T")
TRANSCRIBE = "Transcribe the audio into text."
MAX_TRANSCRIPT_TOKENS = 4096
SPEECH: tuple[Stage, ...] = ("talker", "vocoder")


class Mesh:
    """Closing a stream of events cancels its request."""

    def __init__(self, settings: Settings) -> None:
        self.model = settings.model
        self.caller = Caller(settings.stream_window, settings.max_requests, settings.stall_seconds)
        self.replicas = Replicas(settings.stages, self.caller)

    def chat(self, request: ChatRequest) -> Events:
        route, chunks = self.plan_chat(request)
        return self._run(route, request.options, chunks)

    def plan_chat(self, request: ChatRequest) -> tuple[list[Replica], AsyncIterator[Chunk]]:
        has_media = check_messages(request.messages) > 0
        stages: list[Stage] = ["encoder", "thinker"] if has_media else ["thinker"]
        route = [self.replicas.pick(stage) for stage in (*stages, *(() if request.text_only else SPEECH))]
        media = [
            _media_chunk(p.media, route[0]) for m in request.messages for p in m.parts if p.HasField("media")
        ]
        prompt = Chunk("prompt", messages=[_without_content(message) for message in request.messages])
        return route, each([prompt, *media])

    async def speak(self, options: Options, texts: AsyncIterable[str]) -> Events:
        async def chunks() -> AsyncIterator[Chunk]:
            characters, blank = 0, True
            async for text in texts:
                characters, blank = characters + len(text), blank and not text.strip()
                check_size("the text", characters, MAX_SPEECH_CHARACTERS, "characters")
                if text:
                    yield Chunk("text", text)
            if blank:
                raise InvalidInput("the text is blank")

        silent = True
        async with aclosing(
            self._run([self.replicas.pick(stage) for stage in SPEECH], options, chunks())
        ) as events:
            async for event in events:
                silent = silent and not event.audio
                if silent and event.HasField("finish"):
                    raise InvalidInput("the text has nothing to pronounce")
                yield event

    async def transcribe(self, file: bytes) -> str:
        """By the encoder alone if it writes transcripts, and otherwise by asking the thinker."""
        clip, encoder = Media(kind="audio", file=file), self.replicas.pick("encoder")
        if "transcript" in encoder.description.outputs:
            return (
                await gather_reply(self._run([encoder], Options(), each([_media_chunk(clip, encoder)])))
            ).heard[0]
        turn = Message(role="user", parts=[Part(media=clip), Part(text=TRANSCRIBE)])
        options = Options(thinker=Sampling(temperature=0), max_tokens=MAX_TRANSCRIPT_TOKENS)
        return (
            await gather_reply(self.chat(ChatRequest(messages=[turn], options=options, text_only=True)))
        ).text.strip()

    async def _run(self, route: Sequence[Replica], options: Options, chunks: AsyncIterable[Chunk]) -> Events:
        check_options(options)
        for replica in route:
            if replica.stage == "talker":
                options.voice = choose_voice(options.voice, replica.description.voices)
        pcm = PcmStream()
        with self.caller.open([replica.hop for replica in route], options) as call:
            async for _, chunk in call.exchange(chunks):
                if chunk.kind == "transcript":
                    yield Event(heard=chunk.text)
                elif chunk.kind == "text":
                    yield Event(text=chunk.text, tokens=chunk.tokens)
                elif audio := pcm.push(chunk.tensors["samples"], chunk.sample_rate):
                    yield Event(audio=audio)
        if audio := pcm.flush():
            yield Event(audio=audio)
        cut_short = any(finish.reason == "length" for finish in call.finishes.values())
        usage = call.finishes.get("thinker", Finish()).usage
        yield Event(finish=Finish(reason="length" if cut_short else "stop", usage=usage))

    def close(self) -> None:
        self.replicas.close()
        self.caller.close(Unavailable("the gateway is shutting down"))


async def each(items: Iterable[T]) -> AsyncIterator[T]:
    for item in items:
        yield item


async def gather_reply(events: Events) -> Reply:
    async with aclosing(events):
        gathered = [event async for event in events]
    return Reply(
        heard=[event.heard for event in gathered if event.HasField("heard")],
        text="".join(event.text for event in gathered),
        tokens=[token for event in gathered for token in event.tokens],
        audio=b"".join(event.audio for event in gathered),
        finish=gathered[-1].finish,
    )


def _without_content(message: Message) -> Message:
    parts = [Part(media=Media(kind=p.media.kind)) if p.HasField("media") else p for p in message.parts]
    return Message(role=message.role, parts=parts)


def _media_chunk(media: Media, encoder: Replica) -> Chunk:
    kinds = sorted(set(encoder.description.inputs) - {"prompt"})
    if media.kind not in kinds:
        raise InvalidInput(f"this model does not take {media.kind!r:.60} input; it takes {', '.join(kinds)}")
    tensors = {name: tensor_from_proto(name, tensor, tensor.data) for name, tensor in media.tensors.items()}
    if file := media.file:
        check_size(f"the {media.kind} file", len(file), MAX_REQUEST_BYTES, "bytes")
        tensors["file"] = np.frombuffer(file, np.uint8)
    if not tensors:
        raise InvalidInput(f"the {media.kind} is empty")
    return Chunk(media.kind, tensors=tensors)
