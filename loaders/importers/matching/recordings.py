"""Which operation a file belongs to, where no label says: by the names of the file and its folders."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path, PurePath

from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.importers.matching.naming import (
    PLAIN,
    VIDEO,
    is_hash,
    is_video_name,
    split_named,
    video_in,
    within_dataset,
    without_hash,
)
from endoshot.loaders.importers.reading import Row
from endoshot.loaders.tables.csv_io import name_key
from endoshot.loaders.tables.video_names import operation_key, without_part

CASE = re.compile(
    r"(?:(?<![a-z])(?:case|patient|pat|subject|operation|op|surgery|procedure)|^p(?=[ _-]?[0-9]{2}))[ _-]?"
    r"(?!(?:19|20)[0-9]{2}[_.-][0-9])([0-9]{1,12})(?![0-9a-z]*[0-9])",  # but no date, and no hash
    re.IGNORECASE,
)
SHORT_CASE = re.compile(r"p[ _-]?[0-9]", re.IGNORECASE)
SITE = re.compile(r"[^\W\d]+[0-9]{0,2}[ _-]")  # in a file's name, before the case and the frame's number
Placed = list[tuple[Row, tuple[str, ...]]]  # rows, each with its path within the dataset
Places = set[tuple[tuple[str, ...], str]]  # folders within the dataset, each with a video or case there
LEAST_OPERATIONS = 3  # that can fill the splits
VIEW = re.compile(r"(left|right|cam|camera|view|ch|channel|hd|sd|part|clips?|recordings?)[0-9]*")


def case_in(path: PurePath) -> str:
    """The patient or case that a path names first, as in P001/video02.mp4 or case_7_0001.png; "" if none."""
    names = (*path.parts[:-1], without_hash(path.stem))
    return next((match[0] for name in names if (match := CASE.search(name))), "")


def operation_of_image(path: PurePath) -> str:
    """`path` starts within the dataset. "" if it names no case and no video."""
    video = video_in(path)
    return case_in(path.with_stem("_") if video and is_hash(path.stem) else path) or video


def operations_of_videos(files: Collection[Path], root: Path) -> dict[Path, str]:
    """A file's case; or else its folder, if folders repeat each other's file names; or else its name."""
    below = {file: PurePath(*parts) for file, parts in zip(files, within_dataset(files, root), strict=True)}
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


def patients_or_cases(rows: Placed, classes: set[str]) -> list[str]:
    """Each row's own patient, or else the case that its path names."""
    guessed = [(row.video, parts) for row, parts in rows if not (row.has_own_video or row.patient)]
    places = {(parts[:-1], video) for video, parts in guessed}
    cases = {(folders, video): case_in(PurePath(*folders, f"{video}._")) for folders, video in places}
    _refuse_cases_within_videos({(folders, case) for (folders, _), case in cases.items()})
    short = _short_cases(places, classes)
    cases |= {place: short[place[1]] for place in places if place[1] in short}
    _refuse_repeated_names({(cases[parts[:-1], video] or video, parts) for video, parts in guessed}, classes)
    return [row.patient or ("" if row.has_own_video else cases[parts[:-1], row.video]) for row, parts in rows]


def _short_cases(places: Places, classes: set[str]) -> dict[str, str]:
    """Each video's folder such as P7. A phase has such a name too, but then videos recur in those folders."""
    homes = {(video, one) for folders, video in places for one in folders if SHORT_CASE.fullmatch(one)}
    pairs = {(video, one) for video, one in homes if video and name_key(one) not in classes}
    cases = dict(pairs)
    return cases if len(cases) == len(pairs) and len(set(cases.values())) >= LEAST_OPERATIONS else {}


def _refuse_cases_within_videos(places: Places) -> None:
    """video01/P02 may be a patient's first video, or a video's second phase."""
    pairs = {
        (one, case)
        for folders, case in places
        for at, one in enumerate(folders)
        if case and is_video_name(one) and not case_in(PurePath(*folders[:at], "_"))
    }
    if pairs and all(len(set(names)) < len(pairs) for names in zip(*pairs, strict=True)):
        video, case = min(pairs)
        raise InputError(
            f"{case} lies within {video}, and both names recur, so either may be the operation. "
            r"Say which, with a --video-pattern such as 'video_?\d+'"
        )


def _refuse_repeated_names(paths: set[tuple[str, tuple[str, ...]]], classes: set[str]) -> None:
    """Each site counts its cases from 1, and a recorder its videos. But one operation may lie in many folders too.

    Each of `paths` comes with its case or video. A file in two places is doubtful, and so is a video in three.
    """

    @functools.cache
    def place(*names: str) -> str:
        telling = (one for one in names if one and _tells_apart(one) and not is_video_name(one))
        return "/".join(one for one in telling if name_key(one) not in classes)

    @functools.cache
    def site(start: str, name: str) -> str:
        """H1_ in H1_case01, but not t50_ in t50_VID01."""
        return start if operation_key(start + name) != operation_key(name) else ""

    files, videos = (defaultdict[tuple[str, ...], set[str]](set) for _ in range(2))
    for name, parts in paths:
        at = next((at for at, part in enumerate(parts) if name in part), None)
        if name and at is not None:
            start, _, end = parts[at].partition(name)
            is_site = at < len(parts) - 1 or (SITE.fullmatch(start) and re.search("[0-9]", end))
            start = site(start, name) if is_site else ""
            files[name, parts[at].removeprefix(start), *parts[at + 1 :]].add(place(*parts[:at], start))
            if not CASE.fullmatch(name):
                videos[name, parts[at]].add(place(*parts[:at]))
    for homes, least in ((videos, LEAST_OPERATIONS), (files, 2)):
        if found := min((key for key, own in homes.items() if len(own - {""}) >= least), default=None):
            places, pattern = sorted(homes[found] - {""}), re.sub("[0-9]+", r"\\d+", found[0])
            raise InputError(
                f"{'/'.join(found[1:])} lies in {listed(places, 3)}. Give --video-pattern "
                f"'{pattern}' if that is one operation, or '^([^/]+)/' if each first folder is an operation. If each "
                f"of those numbers its own, give '(?:{'|'.join(map(re.escape, places[:3]))}).?{pattern}' with all "
                "their names, or name the videos in a column `video`"
            )


def _tells_apart(folder: str) -> bool:
    return not (split_named(folder) or PLAIN.fullmatch(name_key(folder)) or VIEW.fullmatch(name_key(folder)))


def _own_name(path: PurePath) -> str:
    """video01 for video01_b.mp4 and video01/0002.mp4."""
    start = VIDEO.match(path.stem)
    names = (*path.parts[:-1], start[0] if start else "")
    return next(filter(is_video_name, names), without_part(path.name))
