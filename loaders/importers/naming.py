"""What file and folder names say of a frame's video, number and split."""

import re
from pathlib import PurePath

VIDEO = re.compile(r"(?<![a-z])(?:video|vid|v)[ _-]?([0-9]{1,9})(?![0-9])", re.IGNORECASE)
SPLIT = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])", re.IGNORECASE)
LAST_NUMBER = re.compile(r"(?<![0-9])[0-9]{1,12}$")


def video_in(path: PurePath) -> str:
    """The video that a path names, as in v01_002075.jpg or VID13/000123.png; "" if none."""
    for part in (path.stem, *reversed(path.parts[:-1])):
        if match := VIDEO.search(part):
            return match[0]
    return ""


def video_number(name: str) -> int | None:
    """13 for VID13, video13-tool, tool_video_13 and 013."""
    if match := VIDEO.search(name):
        return int(match[1])
    return int(name) if LAST_NUMBER.fullmatch(name) else None


def frame_in(stem: str) -> int | None:
    """The number that ends an image's name, unless that is the video's number."""
    video = VIDEO.search(stem)
    match = LAST_NUMBER.search(stem[video.end() if video else 0 :])
    return int(match[0]) if match else None


def split_in(path: str) -> str:
    """The split that a path names, as in instances_val2017.json or test_dataset/; "" if none."""
    for part in reversed(path.split("/")):
        if match := SPLIT.search(part):
            return match[1].lower()
    return ""
