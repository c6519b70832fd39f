"""Cache files that end in a checksum of all before it, so that truncation or a flipped bit is noticed."""

import contextlib
import hashlib
import os
import zlib
from pathlib import Path
from typing import BinaryIO

from endoshot.loaders.common.files import whole_file
from endoshot.loaders.common.threads import map_ahead

CHECKSUM_BYTES = 32
BLOCK = 1 << 21


def read_cached(path: Path) -> bytes | None:
    """What `write_cached` was given. None if the file is missing or damaged."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if is_intact(file):
            return file.read()[:-CHECKSUM_BYTES]
    return None


def write_cached(path: Path, content: bytes) -> None:
    """A cache that is read-only or full goes without it."""
    with contextlib.suppress(OSError), whole_file(path) as partial, partial.open("w+b") as file:
        file.write(content)
        append_checksum(file)


def append_checksum(file: BinaryIO) -> None:
    """The file must be open for reading and writing."""
    length = file.seek(0, os.SEEK_END)
    file.flush()
    file.write(_checksum(file, length))
    file.flush()


def is_intact(file: BinaryIO) -> bool:
    length = os.fstat(file.fileno()).st_size - CHECKSUM_BYTES
    return length >= 0 and os.pread(file.fileno(), CHECKSUM_BYTES, length) == _checksum(file, length)


def _checksum(file: BinaryIO, length: int) -> bytes:
    """Over the CRCs of its blocks, which threads compute as fast as a disk reads."""

    def crc(start: int) -> bytes:
        return zlib.crc32(os.pread(file.fileno(), min(BLOCK, length - start), start)).to_bytes(4)

    return hashlib.sha256(str(length).encode() + b"".join(map_ahead(crc, range(0, length, BLOCK)))).digest()
