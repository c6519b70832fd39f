"""Where a frame's pixels come from: an image file, or one frame of a video file."""

from pathlib import Path
from typing import NamedTuple

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"})
VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg"})


class Source(NamedTuple):
    """An image file, or frame `frame` of a video file, counted from 0 in presentation order."""

    path: Path
    frame: int | None = None
