"""The frames that `predict` is given as files and folders."""

from collections.abc import Sequence
from pathlib import Path

from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.common.folders import files_below
from endoshot.loaders.common.log import Note, log
from endoshot.loaders.decode import count_frames, unreadable_reason
from endoshot.loaders.source import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Source

Given = Sequence[Path | str] | Path | str
SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES


def paths_of(inputs: Given) -> list[Path]:
    if not (paths := list(map(Path, [inputs] if isinstance(inputs, str | Path) else inputs))):
        raise InputError("there is nothing to score")
    return paths


def list_files(inputs: Given, note: Note = lambda notice: None) -> list[Path]:
    """Files in the order given; a folder's images and videos, at any depth, by name. Hidden files are left out."""
    files: list[Path] = []
    for path in paths_of(inputs):
        if not path.is_dir():
            files.append(path)
            continue
        found = sorted(files_below(path))
        others = [file.relative_to(path) for file in found if file.suffix.lower() not in SUFFIXES]
        if len(others) == len(found):
            raise InputError(f"{path}: this folder holds no images or videos ({' '.join(sorted(SUFFIXES))})")
        if others:
            note(f"Passing over {len(others):,} file(s) in {path} by their endings: {listed(others, 5)}")
        files += [file for file in found if file.suffix.lower() in SUFFIXES]
    return list(dict.fromkeys(files))


def list_sources(inputs: Given, every: int) -> list[Source]:
    """Of `list_files`, each image and every `every`-th frame of each video. An unreadable file has one source."""
    return [source for file in list_files(inputs, log.warning) for source in _sources(file, every)]


def _sources(file: Path, every: int) -> list[Source]:
    """A file with an unknown ending is a video if it is no image and PyAV reads it."""
    suffix = file.suffix.lower()
    if suffix in IMAGE_SUFFIXES or (suffix not in VIDEO_SUFFIXES and not unreadable_reason(Source(file))):
        return [Source(file)]
    frames = count_frames(file)
    if isinstance(frames, str):
        return [Source(file, 0 if suffix in VIDEO_SUFFIXES else None)]
    return [Source(file, number) for number in range(0, max(1, frames), every)]
