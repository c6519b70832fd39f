"""Which operation a file belongs to, where no label says: by the names of the file and its folders."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePath

from endoshot.loaders.importers.matching.naming import (
    PLAIN,
    VIDEO,
    is_hash,
    is_video_name,
    split_named,
    video_in,
    without_hash,
)
from endoshot.loaders.tables.csv_io import name_key
from endoshot.loaders.tables.video_names import operation_key, without_part

CASE = re.compile(
    r"(?:(?<![a-z])(?:case|patient|pat|subject|operation|op|surgery|procedure)|^p(?=[ _-]?[0-9]{2}))[ _-]?"
    r"(?!(?:19|20)[0-9]{2}[_.-][0-9])([0-9]{1,12})(?![0-9a-z]*[0-9])",  # but no date, and no hash
    re.IGNORECASE,
)
VIEW = re.compile(r"(left|right|cam|camera|view|ch|channel|hd|sd|part|clips?|recordings?)[0-9]*")


def case_in(path: PurePath) -> str:
    """The patient or case that a path names first, as in P001/video02.mp4 or case_7_0001.png; "" if none."""
    names = (*path.parts[:-1], without_hash(path.stem))
    return next((match[0] for name in names if (match := CASE.search(name))), "")


def operation_of_image(path: PurePath) -> str:
    """`path` starts within the dataset. "" if it names no case and no video."""
    video = video_in(path)
    return case_in(path.with_stem("_") if video and is_hash(path.stem) else path) or video


def operations_of_videos(files: Iterable[Path], root: Path) -> dict[Path, str]:
    """A file's case; or else its folder, if folders repeat each other's file names; or else its name."""
    below = {file: file.relative_to(root if root.is_dir() else root.parent) for file in files}
    folders = {file: "/".join(filter(_tells_apart, path.parts[:-1])) for file, path in below.items()}
    homes = defaultdict(set)
    for file, folder in folders.items():
        if not case_in(below[file]):
            homes[operation_key(file.name)].add(folder)
    by_folder = any(len(own) > 1 for own in homes.values())
    return {
        file: case_in(path) or (folders[file] if by_folder else "") or _own_name(path)
        for file, path in below.items()
    }


def _tells_apart(folder: str) -> bool:
    return not (split_named(folder) or PLAIN.fullmatch(name_key(folder)) or VIEW.fullmatch(name_key(folder)))


def _own_name(path: PurePath) -> str:
    """video01 for video01_b.mp4 and video01/0002.mp4."""
    start = VIDEO.match(path.stem)
    names = (*path.parts[:-1], start[0] if start else "")
    return next(filter(is_video_name, names), without_part(path.name))
