"""Cache files that end in a checksum of all before it, so that truncation or a flipped bit is noticed."""

import hashlib
import os
import zlib
from typing import BinaryIO

from endoshot.loaders.threads import map_ahead

SEAL_BYTES = 32
BLOCK = 1 << 21


def seal(file: BinaryIO) -> None:
    """Append the checksum to a file that is open for reading and writing."""
    length = file.seek(0, os.SEEK_END)
    file.flush()
    file.write(_checksum(file, length))


def is_intact(file: BinaryIO) -> bool:
    """Whether a sealed file still is what was written."""
    length = os.fstat(file.fileno()).st_size - SEAL_BYTES
    return length >= 0 and os.pread(file.fileno(), SEAL_BYTES, length) == _checksum(file, length)


def _checksum(file: BinaryIO, length: int) -> bytes:
    # A store of many gigabytes is checked at every start: CRCs of blocks, in threads, keep up with the disk.
    def block_crc(start: int) -> int:
        return zlib.crc32(os.pread(file.fileno(), min(BLOCK, length - start), start))

    checksum = hashlib.sha256(str(length).encode())
    for crc in map_ahead(block_crc, range(0, length, BLOCK)):
        checksum.update(crc.to_bytes(4))
    return checksum.digest()
