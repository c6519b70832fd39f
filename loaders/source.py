"""Where a frame's pixels come from: an image file, or one frame of a video file."""

import os
import stat
from pathlib import Path
from typing import Any, NamedTuple

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.media.crop import WHOLE, Crop

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"})
VIDEO_SUFFIXES = frozenset(
    {
        *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".avi", ".divx", ".mkv", ".webm", ".wmv", ".asf"),
        *(".mpg", ".mpeg", ".mpe", ".m2v", ".vob", ".mod", ".ts", ".mts", ".m2ts", ".m2t", ".tod", ".mxf"),
        *(".flv", ".f4v", ".ogv", ".dv", ".nut", ".y4m", ".rm", ".rmvb", ".mjpeg"),
        *(".h264", ".264", ".hevc", ".h265"),
    }
)
MAX_PIXELS = 8192 * 8192
Pixels = Any
"""uint8 [size, size, 3]: a NumPy array or, for a caller that asks for it, a tensor on DALI's GPU."""


class UnreadableError(InputError):
    """A source that gives no frame. `cause` leaves the file out, for callers that name it with its row."""

    def __init__(self, cause: str, path: Path) -> None:
        super().__init__(cause, path)  # from which it is made again in another process
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.args[1]}: {self.cause}"


class Source(NamedTuple):
    """An image file, or frame `frame` of a video file, counted from 0 in presentation order."""

    path: Path
    frame: int | None = None
    crop: Crop = WHOLE


def file_problem(path: Path) -> str | None:
    """Why `path` cannot be read at all, or None. Opens nothing, so a pipe cannot block it."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return "the file is missing"
    except (OSError, ValueError) as error:
        return f"the file cannot be reached ({error})"
    if not stat.S_ISREG(status.st_mode):
        return "it is not a file"
    if status.st_size == 0:
        return "the file is empty"
    if not os.access(path, os.R_OK):
        return "permission to read the file is denied"
    return None


def check_pixels(path: Path, width: int, height: int) -> None:
    """Refuse a picture past the limit, from the size that its header states."""
    if width * height > MAX_PIXELS:
        raise UnreadableError(f"{width} x {height} is over the limit of {MAX_PIXELS:,} pixels", path)
