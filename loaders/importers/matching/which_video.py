"""Which of the labelled videos a file belongs to, by its own name and its folders'."""

import functools
import re
from collections.abc import Callable, Container, Iterable
from pathlib import Path, PurePath
from typing import TypeVar

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.importers.matching import naming
from endoshot.loaders.importers.matching.recordings import CASE

Key = TypeVar("Key")
LEADING = re.compile(r"(?:v[ _-]?)?[0-9]{1,9}(?![a-z0-9])", re.IGNORECASE)  # in 05_frames and v2, not in 1fps
NUMBER = re.compile(r"(?<![a-z0-9])[a-z]*([0-9]{1,12})[a-z]*(?![a-z0-9])", re.IGNORECASE)  # not in 224x224
COUNTS_NO_VIDEO = re.compile(
    r"(?<![a-z])(?:fold|split|part|cam|camera|view|ch|channel|img|fps)[ _-]?[0-9]+"
    r"|(?<![0-9])[0-9]+[ _-]?(?:fps|hz|px|bit)(?![a-z])"
    r"|cholec(?:80|t45|t50|seg8k)"
    r"|[0-9]{4}[._-][0-9]{2}[._-][0-9]{2}(?:[T _-][0-9]{2}[.:_-][0-9]{2}[.:_-][0-9]{2})?"  # a date, and its time
    r"|\([0-9]+\)",  # a copy
    re.IGNORECASE,
)


def below(path: Path, given: Path, holds_several: bool) -> Path:
    """`path` from the folder `given` on, whose name becomes ... if it is 1 or v2 but holds several videos."""
    if holds_several and LEADING.match(given.name) and not naming.sure_video(given.name):
        return "..." / path.relative_to(given)
    return path.relative_to(given.parent)


def key_by_name(own: Iterable[str], path: PurePath, known: Container[object]) -> str | None:
    """The `video_key` of the nearest name that is `known`."""
    names = _names(own, path)
    for place, rest in enumerate(naming.without_versions(*names)):
        if rest and (key := naming.video_key(names[place])) in known:
            _refuse_rivals(path, names, place, naming.video_key, known)
            return key
    return None


def key_by_number(own: str, path: PurePath, known: Container[object]) -> int | None:
    """The `video_number` of the nearest name that has one, `known` or not."""
    names = _names([own], path)
    for place, name in enumerate(naming.without_lookalikes(*names)):
        is_version = place and naming.is_lookalike(name) and not naming.VIDEO.match(name)  # export_v2/
        if not is_version and (number := naming.video_number(name)) is not None:
            _refuse_rivals(path, names, place, naming.video_number, known)
            return number
    return None


def _names(own: Iterable[str], path: PurePath) -> list[str]:
    """The nearest first. In video05/001/ and video05/1.mp4, the bare number is no video's."""
    names = [*own, *path.parts[-2::-1]]
    is_named = any(map(naming.is_video_name, names))
    return ["" if is_named and name.isdecimal() else name for name in names]


def _refuse_rivals(
    path: PurePath, names: list[str], place: int, key_of: Callable[[str], Key], known: Container[object]
) -> None:
    """Another name may be the video in 05/1/, case05/1/ and video01-40/05_frames/, but not in 1/video05_frames/."""
    name = names[place]
    if naming.sure_video(name):
        rivals = [] if naming.is_video_name(name) else [(one, _claim(one)) for one in names[:place]]
    elif LEADING.fullmatch(name) or naming.is_lookalike(name):
        rivals = [(one, _claim(one)) for one in names]
        rivals += [(one, reading) for one in names[:-1] for reading in _readings(one)]
    else:
        return  # a name of the user's own, such as smith_2
    for rival, reading in rivals:
        if reading and key_of(reading) in known and key_of(reading) != key_of(name):
            raise InputError(
                f"{path}: cannot tell whether {rival} or {name} is its video; rename the one that is not, or name the "
                "video's folder as in video05"
            )


@functools.lru_cache(1 << 10)
def _claim(name: str) -> str:
    """The video that a name plainly stands for, as video05_frames, 05_frames and case05 do; "" if none."""
    if match := naming.sure_video(name) or LEADING.match(name):
        return match[0]
    return match[1] if (match := CASE.search(name)) else ""


@functools.lru_cache(1 << 10)
def _readings(name: str) -> list[str]:
    """A name may also stand for a video as a whole, or by any number that is not known to count something else."""
    if naming.sure_video(name):
        return []
    numbers = NUMBER.findall(COUNTS_NO_VIDEO.sub(" ", name))
    return numbers if naming.is_lookalike(name) else [*numbers, name]
