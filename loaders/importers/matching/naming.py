"""What file and folder names say of a frame's video, number and split."""

import functools
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePath, PurePosixPath
from urllib.parse import unquote

from endoshot.loaders.source import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from endoshot.loaders.tables.csv_io import name_key

VIDEO = re.compile(r"(?<![a-z])(?:video|vid|v)[ _-]?([0-9]{1,9})(?![0-9]|fps)", re.IGNORECASE)
VERSION = re.compile(r"(?<![a-z])v[ _-]?[0-9](?![0-9])", re.IGNORECASE)  # v2 may be a video too
V_WORD = re.compile(r"(?<![a-z0-9])[a-z0-9]*v(?=[ _-]?[0-9])[a-z0-9]*", re.IGNORECASE)
SPLIT = re.compile(
    r"(?<![a-z])(train|val|test)(?:ing|id|idation|val)?(?:[ _-]?(?:set|data|dataset|images|list))?(?![a-z])",
    re.IGNORECASE,
)
PLAIN = re.compile(  # folders that hold a kind of file, and so tell no two images apart
    r"\.{1,2}|/|(jpeg|png|raw|all)?(images?|imgs?|frames?|pictures?|photos?|videos)(dir)?|data|dataset|uploads?"
    r"|default|(tool)?(annotations?|anns?|labels?)(dir)?|xmls?|jsons?|coco|voc|labelme"
)
LAST_NUMBER = re.compile(r"(?<![0-9])[0-9]{1,12}$")
NO_HASH = re.compile(  # endings that mix letters and digits, but hardly by chance
    r"(?:(?:frame|img|image|(?<![a-z0-9])v[0-9]+f)[0-9]+|(?:video|(?<![a-z0-9])vid)[0-9][a-z0-9]*)$",
    re.IGNORECASE,
)
HASH = re.compile(
    r"(?:_(?:png|jpe?g|bmp|tiff?|webp))?\.rf\.\w+$"  # Roboflow's
    r"|[_.-][0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
    r"|[_.-](?:[a-z0-9]*[0-9][a-z][a-z0-9]*|(?=[0-9a-f]{6})[a-f]{2,}[0-9]+|[0-9]{13,})$",
    re.IGNORECASE,
)
ADDRESS = re.compile(r"(?:.*/local-files/?\?d=|(?:https?|s3|gs|azure-blob)://[^/]*|(?=/data/upload/))([^?]*)")


def as_path(written: str) -> PurePosixPath:
    """Also one that was written on Windows."""
    return PurePosixPath(written.replace("\\", "/"))


def is_image(name: str | PurePath) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def is_video(name: str | PurePath) -> bool:
    return os.path.splitext(name)[1].lower() in VIDEO_SUFFIXES


def within_dataset(files: Collection[Path], root: Path) -> list[tuple[str, ...]]:
    """Each file's parts from the `root` on. Those that lie elsewhere start at the folder that holds them all."""
    top = (root if root.is_dir() else root.parent).parts
    outside = {file.parent for file in files if file.parts[: len(top)] != top}
    shared = Path(os.path.commonpath(outside or [root])).parts
    return [file.parts[len(top if file.parts[: len(top)] == top else shared) :] for file in files]


def without_address(name: str) -> str:
    """The path within a web address, as Label Studio names its files. Nothing is fetched."""
    match = ADDRESS.match(name)
    return "/" + unquote(match[1]).lstrip("/") if match else name


def without_hash(stem: str) -> str:
    """Exporters append one, whose last digits are no frame number."""
    match = HASH.search(stem)
    return stem[: match.start()] if match and not NO_HASH.search(stem) else stem


def is_hash(name: str) -> bool:
    return not without_hash(f"_{name}")


def without_versions(*names: str) -> Sequence[str]:
    """v2 is a version if these names have a video besides, such as video01."""
    rest = [VERSION.sub("", name) for name in names]
    return rest if any(map(VIDEO.search, rest)) else names


def without_lookalikes(*names: str) -> Sequence[str]:
    """As `without_versions`, and likewise for a hash such as a9v27k."""
    rest = list(map(_without_lookalikes, names))
    return rest if any(map(VIDEO.search, rest)) else without_versions(*names)


def is_video_name(name: str) -> bool:
    """True for video05 and VID5, but not for v05, which may be a version, or for video05_frames."""
    return name.lower().startswith("vid") and bool(VIDEO.fullmatch(name))


def is_lookalike(name: str) -> bool:
    """Whether the video that it seems to name may be a version, or a part of a hash."""
    return bool(VIDEO.search(name)) and not sure_video(name)


def sure_video(name: str) -> re.Match[str] | None:
    """The video in a name, unless it may be a version or a part of a hash."""
    return VIDEO.search(_without_lookalikes(name))


@functools.lru_cache(1 << 10)  # each file asks again about its folders
def _without_lookalikes(name: str) -> str:
    return VERSION.sub("", V_WORD.sub(lambda word: "" if is_hash(word[0]) else word[0], name))


def video_in(path: PurePath) -> str:
    """The video that a path names, as in v01_002075.jpg or VID13/000123.png; "" if none, as in export_v2/1.png."""
    stem = "" if is_hash(path.stem) else without_hash(path.stem)
    for part in without_lookalikes(stem, *path.parts[-2::-1]):
        if (match := VIDEO.search(part)) and not (match.start() and VERSION.fullmatch(match[0])):
            return match[0]
    return ""


@functools.lru_cache(1 << 10)
def video_number(name: str) -> int | None:
    """13 for VID13, video13-tool, tool_video_13 and 013."""
    if match := VIDEO.search(without_lookalikes(name)[0]):
        return int(match[1])
    return int(name) if LAST_NUMBER.fullmatch(name) else None


@functools.lru_cache(1 << 10)
def video_key(name: str) -> str:
    """Equal for Hei-Chole1 and heichole01, and for VID13, video_13.mp4 and 013."""
    key = name_key(VIDEO.sub(r"video\1", os.path.splitext(name)[0] if is_video(name) else name))
    return re.sub(r"(?<![0-9])0+(?=[0-9])", "", f"video{key}" if key.isdecimal() else key)


def frame_in(stem: str) -> int | None:
    """The number that ends an image's name, unless that is the video's number or part of a hash."""
    stem = without_hash(stem)
    video = VIDEO.search(stem)
    rest = stem[video.end() if video else 0 :]
    match = None if is_hash(rest) else LAST_NUMBER.search(rest)
    return int(match[0]) if match else None


def split_in(path: str) -> str:
    """The split that a path names, as in instances_val2017.json or test_dataset/; "" if none."""
    for part in reversed(path.split("/")):
        if match := SPLIT.search(part):
            return match[1].lower()
    return ""


def split_named(name: str) -> str:
    """The split, if a name says nothing else: Train, valid, test2017, test_dataset. "" if not."""
    match = SPLIT.fullmatch(re.sub(r"(?:[0-9]{4}|_seg)$", "", name.strip()))
    return match[1].lower() if match else ""
