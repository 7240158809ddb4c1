"""Helpers for a reply's stream of events."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from contextlib import aclosing
from typing import TypeVar

from voxmesh.v1.gateway_pb2 import Reply
from voxmesh.v1.types_pb2 import Event, Finish

T = TypeVar("T")
Events = AsyncGenerator[Event, None]


async def each(items: Iterable[T]) -> AsyncIterator[T]:
    for item in items:
        yield item


def final_event(thinker: Finish, finishes: Iterable[Finish]) -> Event:
    """A reply ends with the thinker's finish reason, unless one of the stages cut it short."""
    cut_short = thinker.reason != "tool_calls" and any(finish.reason == "length" for finish in finishes)
    reason = "length" if cut_short else thinker.reason or "stop"
    return Event(finish=Finish(reason=reason, usage=thinker.usage, tool_call_cut_off=thinker.tool_call_cut_off))


async def gather_reply(events: Events) -> Reply:
    async with aclosing(events):
        return join_reply([event async for event in events])


def join_reply(events: Sequence[Event]) -> Reply:
    return Reply(
        reasoning="".join(event.reasoning for event in events),
        logprobs=[logprob for event in events for logprob in event.logprobs],
        heard=[event.heard for event in events if event.HasField("heard")],
        text="".join(event.text for event in events),
        tokens=[token for event in events for token in event.tokens],
        audio=b"".join(event.audio for event in events),
        tool_calls=[event.tool_call for event in events if event.HasField("tool_call")],
        skipped=[event.skipped for event in events if event.HasField("skipped")],
        finish=events[-1].finish,
    )
