"""Limits on a protobuf message, checked before it is parsed.

Two bytes on the wire can be a nested message, which takes some hundred bytes once parsed.
"""

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from voxmesh.core.limits import check_size

MAX_FIELDS = 50_000  # at all depths together
MAX_PACKED_INTEGER_BYTES = 2**21
INTEGER_TYPES = (FieldDescriptor.TYPE_INT32, FieldDescriptor.TYPE_INT64)
# These are protobuf's wire types.
VARINT = 0
LENGTH_DELIMITED = 2
FIXED_BYTES = {1: 8, 5: 4}


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Return the number, and the position after it."""
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError


def check_message_size(data: bytes, message_class: type[Message]) -> None:
    if len(data) <= 2 * MAX_FIELDS:  # a field takes at least two bytes
        return
    num_fields = integer_bytes = 0
    pending = [(message_class.DESCRIPTOR, 0, len(data))]
    while pending:
        message_type, position, end = pending.pop()
        while position < end:
            num_fields += 1
            check_size("the message", num_fields, MAX_FIELDS, "fields")
            tag, position = _read_varint(data, position)
            number, wire_type = divmod(tag, 8)
            if wire_type == VARINT:
                _, position = _read_varint(data, position)
            elif wire_type == LENGTH_DELIMITED:
                length, start = _read_varint(data, position)
                position = start + length
                field = message_type.fields_by_number.get(number) if number < 2**29 else None
                if field and field.message_type:
                    pending.append((field.message_type, start, position))
                elif field and field.type in INTEGER_TYPES:
                    integer_bytes += length
            elif wire_type in FIXED_BYTES:
                position += FIXED_BYTES[wire_type]
            else:
                raise DecodeError
    check_size("the message", integer_bytes, MAX_PACKED_INTEGER_BYTES, "bytes of integers")
