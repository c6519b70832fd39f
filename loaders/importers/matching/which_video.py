"""Which of the labelled videos a file belongs to, by its own name and its folders'."""

import re
from collections.abc import Callable, Container, Iterable, Sequence
from pathlib import Path, PurePath
from typing import TypeVar

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.importers.matching import naming

Key = TypeVar("Key")
LEADING = re.compile(r"(?:v[ _-]?)?[0-9]{1,9}(?![a-z0-9])", re.IGNORECASE)  # in 05_frames and v2, not in 1fps


def below(path: Path, given: Path, holds_several: bool) -> Path:
    """`path` from the folder `given` on; without it, if it is called 1 or v2 but holds several videos."""
    is_doubtful = holds_several and LEADING.match(given.name) and not naming.sure_video(given.name)
    return path.relative_to(given if is_doubtful else given.parent)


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
    for rival in _rivals(names, place):
        if key_of(rival) in known and key_of(rival) != key_of(names[place]):
            raise InputError(
                f"{path}: cannot tell whether {rival} or {names[place]} is its video; rename the one that is not"
            )


def _rivals(names: Sequence[str], place: int) -> list[str]:
    """What else may be the video: in 05/1/, 01/v2/ and video01-40/05_frames/, but not in 1/video05_frames/."""
    name = names[place]
    if naming.sure_video(name):
        names = [] if naming.is_video_name(name) else names[:place]
    elif not (LEADING.fullmatch(name) or naming.is_lookalike(name)):
        return []  # a name of the user's own, such as smith_2
    claims = (naming.sure_video(one) or LEADING.match(one) for one in names)
    return [claim[0] for claim in claims if claim]
