"""Image files that Pillow refuses although all their pixels are there."""

import io
import re
import struct

from PIL import Image

PNG, JPEG, JPEG_END = b"\x89PNG\r\n\x1a\n", b"\xff\xd8", b"\xff\xd9"
PROGRESSIVE, SCAN = b"\xff\xc2", b"\xff\xda"
SCAN_HEADER = re.compile(SCAN + rb"\x00.([\x01-\x04])(.{5,11})", re.DOTALL)
PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND", b"eXIf")


def repaired(content: bytes) -> bytes | None:
    """The same picture in a file that Pillow may take; None if there is nothing to repair."""
    if content.startswith(PNG):
        return _without_metadata(content)
    if content.startswith(JPEG) and not has_jpeg_end(content) and _has_every_pixel(content.rstrip(b"\xff")):
        return content.rstrip(b"\xff") + JPEG_END
    return None


def has_jpeg_end(content: bytes) -> bool:
    return content.rfind(JPEG_END) > content.rfind(SCAN)


def _without_metadata(content: bytes) -> bytes | None:
    """Pillow limits the size of profiles and texts, which we do not use."""
    kept, start = [PNG], len(PNG)
    while start + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, start)
        end = start + length + 12
        if kind in PICTURE_CHUNKS:
            kept.append(content[start:end])
        start = end
    return b"".join(kept) if sum(map(len, kept)) < len(content) else None


def _has_every_pixel(content: bytes) -> bool:
    """A decoder fills in what a cut file lacks. So we add other bytes twice: in a whole one, they are never read."""
    pictures = []
    for filler in (bytes(64), b"\xaa" * 64):
        restarts = b"".join(bytes([0xFF, 0xD0 + number]) + filler for number in range(8))
        try:
            with Image.open(io.BytesIO(content + filler + restarts + JPEG_END), formats=["JPEG"]) as image:
                pictures.append(image.tobytes())
                is_refined = not image.info.get("progressive") or _is_refined(content, len(image.getbands()))
        except (OSError, ValueError, SyntaxError):
            return False
    return is_refined and pictures[0] == pictures[1]


def _is_refined(content: bytes, components: int) -> bool:
    """Whether a progressive file has the scans for the last bit of all 64 coefficients of each component."""
    done = set()
    for scan in SCAN_HEADER.finditer(content, content.rfind(PROGRESSIVE)):
        count, header = ord(scan[1]), scan[2].ljust(11, b"\xff")
        first, last, bits = header[2 * count : 2 * count + 3]
        if bits % 16 == 0:
            done |= {(one, k) for one in header[: 2 * count : 2] for k in range(first, last + 1)}
    return len(done) == 64 * components
