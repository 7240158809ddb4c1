"""Several replies to one chat request. Each is a request of its own, with the next seed."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from voxmesh.core.tasks import merge
from voxmesh.v1.gateway_pb2 import ChatRequest
from voxmesh.v1.types_pb2 import Event
from voxmesh_services.gateway.routing.mesh import Mesh

Choices = AsyncGenerator[tuple[int, Event], None]


def chat_choices(mesh: Mesh, chat: ChatRequest, count: int) -> Choices:
    """The later choices start once the first has computed the prompt, so that they reuse it."""
    has_begun = asyncio.Event()

    async def choice(index: int) -> Choices:
        if index:
            await has_begun.wait()
        request = mesh.prepare_chat(_with_later_seed(chat, index) if index else chat)
        async with aclosing(request.events()) as events:
            async for event in events:
                if not event.HasField("heard"):
                    has_begun.set()
                yield index, event

    return choice(0) if count == 1 else merge(*map(choice, range(count)))


def _with_later_seed(chat: ChatRequest, steps: int) -> ChatRequest:
    copy = ChatRequest()
    copy.CopyFrom(chat)
    if chat.options.HasField("seed"):
        copy.options.seed = (chat.options.seed + steps) % 2**63
    return copy
