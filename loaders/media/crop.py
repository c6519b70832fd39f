"""What is cut from the sides of each frame before it is resized, such as a bar that names the instruments."""

import re
from typing import NamedTuple

from endoshot.loaders.common.errors import InputError

SIDE = re.compile(r"(left|top|right|bottom)\s*[=:]?\s*([0-9]{1,2})\s*%[\s,;]*")
FORM = "whole percentages of left, top, right or bottom that leave a picture, such as 'top=5% bottom=15%', or none"


class Crop(NamedTuple):
    """In percent of the upright frame's width or height, so that it holds at any resolution."""

    left: int = 0
    top: int = 0
    right: int = 0
    bottom: int = 0

    def __bool__(self) -> bool:
        return any(self)

    def __str__(self) -> str:
        return " ".join(f"{side}={share}%" for side, share in self._asdict().items() if share) or "none"

    @property
    def edges(self) -> tuple[int, int, int, int]:
        """Where the picture that is kept has its left, top, right and bottom, in percent."""
        return self.left, self.top, 100 - self.right, 100 - self.bottom

    def box(self, width: int, height: int) -> tuple[int, int, int, int]:
        """The `edges` at the nearest pixel, around one pixel at least."""
        left, right = ((edge * width + 50) // 100 for edge in self.edges[::2])
        top, bottom = ((edge * height + 50) // 100 for edge in self.edges[1::2])
        left, top = min(left, width - 1), min(top, height - 1)
        return left, top, max(right, left + 1), max(bottom, top + 1)


WHOLE = Crop()


def parse_crop(text: str, place: str = "--crop") -> Crop:
    """Read what `str` gives. `place` begins the message of an InputError."""
    written = text.strip().lower()
    if written in ("", "none"):
        return WHOLE
    sides = SIDE.findall(written)
    crop = Crop(**{side: int(share) for side, share in sides})
    is_left = crop.left + crop.right < 100 and crop.top + crop.bottom < 100
    if SIDE.sub("", written) or len(dict(sides)) < len(sides) or not is_left:
        raise InputError(f"{place} must be {FORM}, not {text[:60]!r}")
    return crop
