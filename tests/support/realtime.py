"""The openai package's realtime client, with each event checked against its own types."""

import asyncio
import base64
from contextlib import asynccontextmanager

import numpy as np
import openai
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from helpers import QUESTION, api_of
from voxmesh.media.audio import decode_audio

EVENTS = TypeAdapter(RealtimeServerEvent)


def question(rate=24000, before=0.3, after=1.0):
    samples = np.pad(decode_audio(QUESTION.read_bytes(), rate), (int(before * rate), int(after * rate)))
    return (samples.clip(-1, 1) * 32767).astype("<i2").tobytes()


def _with_openais_rate(event):
    """Other rates are our extension."""
    for side in (event.get("session") or event.get("response") or {}).get("audio", {}).values():
        if "rate" in side["format"]:
            side["format"]["rate"] = 24000
    return event


class Line:
    def __init__(self, connection):
        self.connection, self.send, self.seen = connection, connection.send, []

    async def until(self, kind):
        """The next event of this type. An error that is not awaited fails the test."""
        async with asyncio.timeout(120):
            while True:
                self.seen.append(event := await self.connection.recv())
                if not event.type.startswith("voxmesh."):
                    EVENTS.validate_python(_with_openais_rate(event.to_dict()))
                if event.type == kind:
                    return event
                assert event.type != "error", event

    async def update(self, **session):
        await self.connection.session.update(session={"type": "realtime", **session})
        return (await self.until("session.updated")).session

    async def speak(self, audio, piece_bytes=4801):
        for start in range(0, len(audio), piece_bytes):
            piece = base64.b64encode(audio[start : start + piece_bytes]).decode()
            await self.connection.input_audio_buffer.append(audio=piece)

    async def add(self, text, **fields):
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
        await self.connection.conversation.item.create(item=item, **fields)
        return (await self.until("conversation.item.done")).item.id

    async def respond(self, **response):
        await self.connection.response.create(response=response)
        return (await self.until("response.done")).response

    async def remembered(self, item_id):
        await self.connection.conversation.item.retrieve(item_id=item_id)
        return (await self.until("conversation.item.retrieved")).item.content[0].transcript

    def all(self, kind):
        return [event for event in self.seen if event.type == kind]

    def audio(self):
        return b"".join(base64.b64decode(event.delta) for event in self.all("response.output_audio.delta"))


@asynccontextmanager
async def call(mesh, **session):
    async with api_of(mesh, openai.AsyncOpenAI) as api, api.realtime.connect(model="gpt-realtime") as connection:
        line = Line(connection)
        await line.until("session.created")
        if session:
            await line.update(**session)
        yield line
