"""A chat whose text passes through the gateway on its way from the thinker to the talker.

Hooks need that. So does a thinker that cannot be replayed: the gateway keeps the text, so the speech can resume alone.
"""

from collections.abc import Iterator, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING

from voxmesh.chat.tools import ToolCallReader
from voxmesh.core.chunk import Chunk
from voxmesh.core.tasks import merge
from voxmesh.reading.sentences import SentenceCutter
from voxmesh.v1.gateway_pb2 import ChatRequest
from voxmesh.v1.types_pb2 import Event, Finish, Message
from voxmesh_services.gateway.routing.leg import SPEECH, Events, Leg, final_event
from voxmesh_services.gateway.routing.prompts import ChatPlan
from voxmesh_services.gateway.routing.request import Request
from voxmesh_services.gateway.routing.script import Script

if TYPE_CHECKING:
    from voxmesh_services.gateway.routing.mesh import Mesh


class RelayedChat(Request):
    def __init__(self, mesh: "Mesh", chat: ChatRequest, media: Sequence[Chunk]) -> None:
        self._chat = chat
        self._media = media
        self._script = Script()
        self._markup = ToolCallReader()  # a malformed call is shown, but never spoken
        self._thinker_finish = Finish()
        self._speech_finish = Finish()
        super().__init__(
            mesh, chat.options, lambda _: (SPEECH, self._script.read()), speaks=not chat.text_only, script=self._script
        )

    async def _run(self) -> Events:
        messages: Sequence[Message] = self._chat.messages
        media = self._media
        if self.mesh.hooks.changes_messages:
            if clips := [chunk for chunk in media if self.mesh.becomes_text(chunk.kind)]:
                transcripts = []
                async with aclosing(self._hear(clips)) as events:
                    async for event in events:
                        if event.HasField("heard"):
                            transcripts.append(event.heard)
                        if not event.HasField("finish"):
                            yield event
                messages = list(_with_transcripts(self.mesh, messages, transcripts))
            messages = await self.mesh.hooks.before_thinker(messages)
            media = self.mesh.media_chunks(messages)
        async with aclosing(merge(self._think(messages, media), self._speak())) as events:
            async for event in events:
                yield event
        yield final_event(self._thinker_finish, [self._speech_finish])

    def _hear(self, clips: Sequence[Chunk]) -> Events:
        leg = Leg(self, self._chat.options, lambda _: (["encoder"], clips))
        return leg.events()

    async def _think(self, messages: Sequence[Message], media: Sequence[Chunk]) -> Events:
        events = Leg(self, self._chat.options, ChatPlan(self.mesh, messages, media), self._chat.messages).events()
        if self.mesh.hooks.filters_text:
            events = self._filtered(events)
        async with aclosing(events):
            async for event in events:
                if event.HasField("finish"):
                    self._thinker_finish = event.finish
                    self._pass_to_talker("", final=True)
                else:
                    self._pass_to_talker(event.text, final=False)
                    yield event
        self._script.end()

    def _pass_to_talker(self, text: str, final: bool) -> None:
        if self._chat.options.tools:
            text, _ = self._markup.push(text, final)
        if text and not self._chat.text_only:
            self._script.append(text)

    async def _filtered(self, events: Events) -> Events:
        """The text comes without its tokens and reasoning, which would give away what the hook took out."""
        cutter = SentenceCutter()
        async with aclosing(events):
            async for event in events:
                ends_text = event.HasField("finish") or event.HasField("tool_call")
                for sentence in cutter.flush() if ends_text else cutter.push(event.text):
                    if text := await self.mesh.hooks.filter_text(sentence):
                        yield Event(text=text)
                if not (event.HasField("text") or event.reasoning):
                    yield event

    async def _speak(self) -> Events:
        if not await self._script.wait_for_words():
            return
        async with aclosing(self.last_leg.events()) as events:
            async for event in events:
                if event.HasField("finish"):
                    self._speech_finish = event.finish
                else:
                    yield event


def _with_transcripts(mesh: "Mesh", messages: Sequence[Message], transcripts: Sequence[str]) -> Iterator[Message]:
    heard = iter(transcripts)
    for message in messages:
        copy = Message()
        copy.CopyFrom(message)
        for part in copy.parts:
            if part.HasField("media") and mesh.becomes_text(part.media.kind):
                part.text = next(heard)
        yield copy
