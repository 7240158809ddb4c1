"""Reading a multipart form that has one file."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from aiohttp import BodyPartReader, web

from voxmesh.core.limits import check_size
from voxmesh.errors import InvalidInput

Receive = Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]]  # runs one read of the body
MAX_FIELDS = 2048
MAX_FIELD_BYTES = 2**20  # this bounds all the fields together, except the file
READ_BYTES = 2**20


class Form(NamedTuple):
    fields: list[tuple[str, str]]
    has_file: bool


async def read_multipart(
    request: web.Request, receive: Receive, file_field: str, write: Callable[[bytes], Awaitable[None]]
) -> Form:
    """The file goes to `write` as it arrives."""
    reader = await receive(request.multipart)
    fields = []
    has_file = False
    num_fields = 0
    num_field_bytes = 0
    while (part := await receive(reader.next)) is not None:
        num_fields += 1
        check_size("the form", num_fields, MAX_FIELDS, "fields")
        if not isinstance(part, BodyPartReader) or not part.name:
            raise InvalidInput("the form is malformed: each part must be a field with a name")
        if part.name == file_field and part.filename is not None:
            if has_file:
                raise InvalidInput("the form holds more than one file")
            has_file = True
            while not part.at_eof():
                await write(await receive(partial(_read_chunk, part)))
            continue
        value = b""
        while not part.at_eof():
            value += await receive(partial(_read_chunk, part))
            check_size("the form beside its file", num_field_bytes + len(value), MAX_FIELD_BYTES, "bytes")
        num_field_bytes += len(value)
        try:
            fields.append((part.name, value.decode()))
        except UnicodeDecodeError:
            raise InvalidInput(f"the form's field {part.name!r:.60} is not UTF-8") from None
    return Form(fields, has_file)


async def _read_chunk(part: BodyPartReader) -> bytes:
    return part.decode(await part.read_chunk(READ_BYTES))
