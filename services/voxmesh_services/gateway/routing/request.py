"""One request for a reply: its admission, its events, and the accounting for each event."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.errors import TimedOut
from voxmesh.v1.types_pb2 import Checkpoint, Message, Options
from voxmesh_services.gateway.routing.capacity import Playback
from voxmesh_services.gateway.routing.checkpoints import ReplyCheckpoints
from voxmesh_services.gateway.routing.context import Backend, RequestContext
from voxmesh_services.gateway.routing.events import Events
from voxmesh_services.gateway.routing.prompt_clips import count_clips_later, find_unreadable
from voxmesh_services.gateway.routing.resumable_call import Plan, ResumableCall
from voxmesh_services.gateway.routing.text_buffer import TextBuffer


class ReplyRequest:
    """A request runs as one `ResumableCall`, unless a subclass overrides `_run` to join several."""

    def __init__(
        self,
        backend: Backend,
        options: Options,
        plan: Plan,
        messages: Sequence[Message] = (),
        speaks: bool = False,
        text: TextBuffer | None = None,
    ) -> None:
        """`text` is the text to speak, if that does not come straight from the thinker."""
        self.context = RequestContext(backend, options)
        self.options = options
        self._streams_audio = speaks and not options.batch
        self._sample_rate = options.sample_rate or OUTPUT_RATE
        self._awaits_text = lambda: text is not None and not text.ended
        self.call = ResumableCall(self.context, options, plan, messages)  # it makes the reply's speech, if any
        self.media: Sequence[Chunk] = ()  # of the prompt
        self.load_voice: Callable[[Options], Awaitable[Options]] | None = None  # set if the voice is a custom one
        self._checkpoints: ReplyCheckpoints | None = None

    def resume(self, checkpoint: Checkpoint) -> None:
        """Continue from another gateway's checkpoint, and attach a checkpoint to each event."""
        self._checkpoints = self.call.restore(checkpoint)

    async def events(self) -> Events:
        """One loop does all the work for each event, since every generator that an event passes through costs time."""
        context = self.context
        limits = context.backend.limits
        estimator = limits.admission.estimator
        await self._add_custom_voice()
        with context.admit():
            listener = await self._wait_for_capacity()
            limits.awaiting_first_output.add(self)
            num_tokens = 0
            try:
                async with aclosing(self._run()) as events:
                    async for event in events:
                        if self._checkpoints and not self._checkpoints.attach(event):
                            continue
                        kind = event.WhichOneof("event")
                        if kind == "audio":
                            now = time.monotonic()
                            seconds = len(event.audio) / 2 / self._sample_rate
                            context.log.record_audio(now, seconds)
                            if listener:
                                estimator.deliver(now, listener, seconds)
                        elif kind == "text":
                            num_tokens += len(event.tokens)
                        elif kind == "finish":
                            event.finish.unreadable.extend(await find_unreadable(self.media))
                            context.finished = True
                            context.log.record_usage(event.finish.usage)
                        if kind == "audio" or not listener:
                            limits.awaiting_first_output.discard(self)
                        if listener:
                            estimator.begin_write(listener)
                        yield event
                        if listener:
                            estimator.end_write(time.monotonic(), listener)
            finally:
                if num_tokens and not context.finished:  # the thinker's own count comes only with its finish
                    context.log.totals["completion_tokens"] += num_tokens
                if (num_tokens or context.finished) and not context.is_turn:  # a conversation counts its own audio
                    count_clips_later(self.media)
                limits.awaiting_first_output.discard(self)
                if listener:
                    estimator.remove(time.monotonic(), listener, keeps_playing=context.finished)

    async def _add_custom_voice(self) -> None:
        """This comes before admission, since encoding the voice takes a slot of its own."""
        if self.load_voice is None:
            return
        expires_at = self.context.expires_at
        try:
            async with asyncio.timeout(expires_at and expires_at - time.monotonic()):
                self.call.add_options(await self.load_voice(self.options))
        except TimeoutError:
            raise TimedOut("the request's deadline passed while its voice was encoded") from None

    async def _wait_for_capacity(self) -> Playback | None:
        """Only a reply that streams audio has a listener, and has to wait."""
        context = self.context
        started_at = time.monotonic()
        listener = None
        if self._streams_audio:
            admission = context.backend.limits.admission
            listener = await admission.admit(context.is_turn, self._awaits_text, context.expires_at)
        context.log.totals["admission_seconds"] += time.monotonic() - started_at
        return listener

    def _run(self) -> Events:
        return self.call.events()
