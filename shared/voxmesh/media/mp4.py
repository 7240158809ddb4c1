"""A check of an MP4's sample tables. FFmpeg indexes every sample that they declare as soon as it opens the file."""

import io
import re
from collections.abc import Iterator
from typing import IO

from voxmesh.core.limits import MAX_REQUEST_BYTES, check_size
from voxmesh.errors import InvalidInput

FIRST_BOXES = (b"ftyp", b"styp", b"moov", b"mdat", b"free", b"skip", b"wide", b"pnot", b"uuid")
# FFmpeg finds a table at any depth, so these search for its name, and capture its number of entries.
SAMPLE_COUNTS = re.compile(rb"(?:st[sz][z2](?=.{8}(.{4}))|trun(?=.{4}(.{4})))", re.DOTALL)
EDIT_COUNTS = re.compile(rb"elst(?=.{4}(.{4}))", re.DOTALL)
COMPRESSED_TABLES = re.compile(rb"cmov.{4,12}dcom", re.DOTALL)
MAX_ALLOCATED_ENTRIES = 2**28  # FFmpeg refuses a longer table itself, and a chance match in a cover picture is longer
FREE_ENTRIES = 2**20
MIN_BOX_COST_BYTES = 64


def is_mp4(file: IO[bytes]) -> bool:
    file.seek(4)
    return file.read(4) in FIRST_BOXES


def check_sample_tables(file: IO[bytes]) -> None:
    """A true sample takes at least a byte of the file. Each entry of an edit list may index all the samples again."""
    size = file.seek(0, io.SEEK_END)
    num_samples = 0
    num_edits = 1
    for box in _metadata_boxes(file, size):
        if COMPRESSED_TABLES.search(box):
            raise InvalidInput("cannot decode a QuickTime file whose header is compressed")
        num_samples += sum(_counts(SAMPLE_COUNTS, box))
        num_edits = max([num_edits, *_counts(EDIT_COUNTS, box)])
    check_size("the file's index", num_samples * num_edits, FREE_ENTRIES + size, "entries for a file of its size")


def _counts(pattern: re.Pattern[bytes], box: bytes) -> Iterator[int]:
    counts = (int.from_bytes(match[match.lastindex or 0]) for match in pattern.finditer(box))
    return (count for count in counts if count < MAX_ALLOCATED_ENTRIES)


def _metadata_boxes(file: IO[bytes], size: int) -> Iterator[bytes]:
    """Yield each top-level box except the media data."""
    start = 0
    num_read_bytes = 0
    while start + 8 <= size:
        file.seek(start)
        header = file.read(16)
        length = int.from_bytes(header[:4])
        if length == 1:  # a 64-bit length follows the name
            length = int.from_bytes(header[8:])
        if not 8 <= length <= size - start:
            length = size - start
        is_media = header[4:8] == b"mdat"
        num_read_bytes += MIN_BOX_COST_BYTES + (0 if is_media else length)
        check_size("the file's metadata", num_read_bytes, MAX_REQUEST_BYTES, "bytes")
        if not is_media:
            file.seek(start)
            yield file.read(length)
        start += length
