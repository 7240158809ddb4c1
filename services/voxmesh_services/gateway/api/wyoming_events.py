"""The events of a Wyoming client. The wyoming library checks no size and no field, so they are read here."""

import asyncio
import builtins
from typing import Annotated, Any, NamedTuple, Self, TypeVar

from pydantic import ConfigDict, Field, model_validator
from pydantic_core import to_json

from voxmesh.core.limits import MAX_REQUEST_BYTES, check_audio_format, check_size
from voxmesh.errors import InvalidInput, TooLarge
from voxmesh_services.gateway.api.bodies import Body

MAX_DATA_BYTES = 2 * 2**20  # enough for the longest text to speak, with every character escaped
Length = Annotated[int, Field(ge=0)]
Name = Annotated[str, Field(max_length=1000)]


class EventData(Body):
    """As the protocol asks, unknown fields are skipped."""

    model_config = ConfigDict(extra="ignore")


class Header(EventData):
    type: str
    data: dict[str, Any] = {}
    data_length: Length = 0
    payload_length: Length = 0


class AnyData(EventData):
    model_config = ConfigDict(extra="allow")


class Ping(EventData):
    text: str | None = None


class Transcribe(EventData):
    language: Name = ""
    transcript_names: list[str] = []
    transcript_terms: list[str] = []


class AudioFormat(EventData):
    rate: int
    width: Annotated[int, Field(ge=1, le=4)]
    channels: int

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        check_audio_format(self.rate, self.channels)
        return self


class Voice(EventData):
    name: Name = ""
    language: Name = ""
    speaker: Annotated[Name, Field(coerce_numbers_to_str=True)] = ""


class SynthesizeStart(EventData):
    voice: Voice = Voice()


class Synthesize(SynthesizeStart):
    text: str


Data = TypeVar("Data", bound=EventData)


class Event(NamedTuple):
    type: str
    data: dict[str, Any]
    payload: bytes

    async def parse(self, kind: builtins.type[Data]) -> Data:
        return await _parse(kind, to_json(self.data))


async def _parse(kind: type[Data], text: bytes) -> Data:
    try:
        return await kind.parse_async(text)
    except InvalidInput as error:
        raise InvalidInput(f"the event is malformed: {error}") from None


async def read_event(reader: asyncio.StreamReader) -> Event:
    """Raise `IncompleteReadError` if the client hangs up."""
    try:
        line = await reader.readuntil()
    except asyncio.LimitOverrunError:
        raise TooLarge("the event's header is over the limit of 65,536 bytes") from None
    header = await _parse(Header, line)
    check_size("the event's data", header.data_length, MAX_DATA_BYTES, "bytes")
    check_size("the event's payload", header.payload_length, MAX_REQUEST_BYTES, "bytes")
    data = header.data
    if header.data_length:
        data |= (await _parse(AnyData, await reader.readexactly(header.data_length))).model_extra or {}
    return Event(header.type, data, await reader.readexactly(header.payload_length))
