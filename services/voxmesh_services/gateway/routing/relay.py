"""A chat whose text passes through the gateway on its way from the thinker to the talker.

Hooks need that. So does a thinker that cannot be replayed: the gateway keeps the text, so the speech can resume alone.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing

from voxmesh.chat.speech_filter import SpeechFilter
from voxmesh.core.chunk import Chunk
from voxmesh.core.tasks import merge
from voxmesh.reading.sentences import SentenceCutter
from voxmesh.v1.gateway_pb2 import ChatRequest
from voxmesh.v1.types_pb2 import Event, Finish, Message
from voxmesh_services.gateway.routing.chat_plan import ChatPlan
from voxmesh_services.gateway.routing.context import Backend
from voxmesh_services.gateway.routing.events import Events, final_event
from voxmesh_services.gateway.routing.hooks import Hooks
from voxmesh_services.gateway.routing.request import ReplyRequest
from voxmesh_services.gateway.routing.resumable_call import SPEECH_STAGES, ResumableCall
from voxmesh_services.gateway.routing.text_buffer import TextBuffer
from voxmesh_services.gateway.routing.validation import RequestValidator


class RelayedChat(ReplyRequest):
    def __init__(
        self,
        backend: Backend,
        chat: ChatRequest,
        media: Sequence[Chunk],
        hooks: Hooks,
        validator: RequestValidator,
        becomes_text: Callable[[str], bool],
    ) -> None:
        self._chat = chat
        self._media = media
        self._hooks = hooks
        self._validator = validator
        self._becomes_text = becomes_text
        self._text = text = TextBuffer()
        self._speech_filter = SpeechFilter(chat.options.tools)
        self._thinker_finish = Finish()
        self._speech_finish = Finish()
        speaks = not chat.text_only
        super().__init__(backend, chat.options, lambda _: (SPEECH_STAGES, text.read()), speaks=speaks, text=text)

    async def _run(self) -> Events:
        messages: Sequence[Message] = self._chat.messages
        media = self._media
        if self._hooks.changes_messages:
            if clips := [chunk for chunk in media if self._becomes_text(chunk.kind)]:
                transcripts = []
                encoder_call = ResumableCall(self.context, self._chat.options, lambda _: (["encoder"], clips))
                async with aclosing(encoder_call.events()) as events:
                    async for event in events:
                        if event.HasField("heard"):
                            transcripts.append(event.heard)
                        if not event.HasField("finish"):
                            yield event
                messages = list(self._with_transcripts(messages, iter(transcripts)))
            messages = await self._hooks.before_thinker(messages)
            media = self._validator.media_chunks(messages)
        async with aclosing(merge(self._run_thinker(messages, media), self._run_speech())) as events:
            async for event in events:
                yield event
        yield final_event(self._thinker_finish, [self._speech_finish])

    def _with_transcripts(self, messages: Sequence[Message], transcripts: Iterator[str]) -> Iterator[Message]:
        for message in messages:
            copy = Message()
            copy.CopyFrom(message)
            for part in copy.parts:
                if part.HasField("media") and self._becomes_text(part.media.kind):
                    part.text = next(transcripts)
            yield copy

    async def _run_thinker(self, messages: Sequence[Message], media: Sequence[Chunk]) -> Events:
        plan = ChatPlan(self.context.backend, messages, media, self._becomes_text)
        events = ResumableCall(self.context, self._chat.options, plan, self._chat.messages).events()
        if self._hooks.filters_text:
            events = self._filtered(events)
        async with aclosing(events):
            async for event in events:
                if event.HasField("finish"):
                    self._thinker_finish = event.finish
                    self._pass_to_talker("", final=True)
                else:
                    self._pass_to_talker(event.text, final=False)
                    yield event
        self._text.end()

    def _pass_to_talker(self, text: str, final: bool) -> None:
        if not self._chat.text_only and (speech := self._speech_filter.push(text, final)):
            self._text.append(speech)

    async def _filtered(self, events: Events) -> Events:
        """The text comes without its tokens and reasoning, which would reveal what the hook took out."""
        cutter = SentenceCutter()
        async with aclosing(events):
            async for event in events:
                ends_text = event.HasField("finish") or event.HasField("tool_call")
                for sentence in cutter.flush() if ends_text else cutter.push(event.text):
                    if text := await self._hooks.filter_text(sentence):
                        yield Event(text=text)
                if not (event.HasField("text") or event.reasoning):
                    yield event

    async def _run_speech(self) -> Events:
        if not await self._text.wait_for_words():
            return
        async with aclosing(self.call.events()) as events:
            async for event in events:
                if event.HasField("finish"):
                    self._speech_finish = event.finish
                else:
                    yield event
