"""Which of the labelled videos a file belongs to, by its own name and its folders'."""

from collections.abc import Callable, Container, Iterable
from itertools import compress
from pathlib import PurePath
from typing import TypeVar

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.importers.matching import naming

Key = TypeVar("Key")


def key_by_name(own: Iterable[str], path: PurePath, known: Container[object]) -> str | None:
    """The `video_key` of the nearest name that is `known`. `path` starts at the folder that was given."""
    folders = _folders(path)
    names = (*own, *folders)
    names = tuple(compress(names, naming.without_versions(*names)))
    labelled = (name for name in names if naming.video_key(name) in known)
    return _nearest(labelled, naming.video_key, path, folders, known)


def key_by_number(own: str, path: PurePath, known: Container[object]) -> int | None:
    """The `video_number` of the nearest name that has one, `known` or not."""
    folders = _folders(path)
    return _nearest(naming.without_lookalikes(own, *folders), naming.video_number, path, folders, known)


def _folders(path: PurePath) -> list[str]:
    """The nearest first. In video05/001/, the bare number is no video's."""
    folders = path.parts[-2::-1]
    is_named = any(map(naming.is_video_name, folders))
    return [name for name in folders if not (is_named and name.isdecimal())]


def _nearest(
    names: Iterable[str],
    key_of: Callable[[str], Key | None],
    path: PurePath,
    folders: list[str],
    known: Container[object],
) -> Key | None:
    name = next((name for name in names if key_of(name) is not None), None)
    if name is None:
        return None
    key = key_of(name)
    for rival in _rivals(name, folders):
        if key_of(rival) != key and key_of(rival) in known:
            raise InputError(
                f"{path}: cannot tell whether {rival} or {name} is its video; rename the one that is not"
            )
    return key


def _rivals(name: str, folders: list[str]) -> list[str]:
    """What is as likely to be the video as `name`, in 01/v2/ and video05_frames/1/, but not in v2/05/ or 1/05/."""
    if name.isdecimal() and name in folders:
        sure = (naming.VIDEO.search(folder) for folder in folders if not naming.is_lookalike(folder))
        return [match[0] for match in sure if match]
    return list(filter(str.isdecimal, folders)) if naming.is_lookalike(name) else []
