"""Which operation a file belongs to, where no label says: by the names of the file and its folders."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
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
from endoshot.loaders.importers.reading import Dataset, Row
from endoshot.loaders.tables.csv_io import name_key
from endoshot.loaders.tables.video_names import operation_key, patient_key, video_or_patient_key, without_part

CASE = re.compile(
    r"(?:(?<![a-z])(?:case|patient|pat|subject|operation|op|surgery|procedure)|^p(?=[ _-]?[0-9]{2}))[ _-]?"
    r"(?!(?:19|20)[0-9]{2}[_.-][0-9])([0-9]{1,12})(?![0-9a-z]*[0-9])",  # but no date, and no hash
    re.IGNORECASE,
)
SHORT_CASE = re.compile(r"p[ _-]?[0-9]", re.IGNORECASE)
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


def keep_patients_together(dataset: Dataset, root: Path) -> list[str]:
    """Where a patient has several videos, by a column or by the paths, name all frames by their patient.

    The splits are then made of patients. Returns each row's own video, which the frames table gets.
    """
    placed = list(zip(dataset.rows, within_dataset([row.path for row in dataset.rows], root), strict=True))
    _fill_blank_videos(placed)
    classes = set(map(name_key, set(dataset.names)))
    guessed = {(parts[:-1], row.video) for row, parts in placed if not (row.has_own_video or row.patient)}
    stated = _short_cases(guessed, classes) | {
        row.video: row.patient for row in dataset.rows if row.video and row.patient
    }
    in_path = functools.cache(lambda folders, video: case_in(PurePath(*folders, f"{video}._")))
    _refuse_cases_within_videos({(folders, in_path(folders, video)) for folders, video in guessed})
    patients, pairs = [], set()
    unclaimed: Placed = []
    own_videos = [row.video for row in dataset.rows]
    for row, parts in placed:
        found = "" if row.has_own_video else in_path(parts[:-1], row.video)
        patients.append(patient := row.patient or stated.get(row.video) or found)
        if patient:
            pairs.add((patient, row.video))
        elif not row.has_own_video:
            unclaimed.append((row, parts))
    videos = defaultdict(set)
    for patient, video in pairs:
        videos[patient_key(patient)].add(video and video_or_patient_key(video, [patient]))
    have_one_name = len(videos) > 1 and len(set.union(*videos.values())) == 1
    # One case for all the frames is only the name of their folder.
    tells_apart = len(videos) > 1 or (not all(patients) and any(row.patient for row in dataset.rows))
    if tells_apart and (have_one_name or any(len(own) > 1 or "" in own for own in videos.values())):
        _refuse_unclear_patients(dataset.rows)
        examples = listed(dict.fromkeys(filter(None, patients)), 5)
        dataset.notes.append(f"the videos of one patient or case stay in one split: {examples}")
        own_videos = _unique_names(own_videos, patients)
        for row, patient in zip(dataset.rows, patients, strict=True):
            row.video, row.patient = patient or row.video, patient
    _refuse_repeated_videos(unclaimed, classes)
    return own_videos


def _refuse_unclear_patients(rows: Sequence[Row]) -> None:
    owners = defaultdict(set)
    for row in rows:
        owners[row.video].add(row.patient)
    for video, own in owners.items():
        if video and "" in own and len({patient_key(patient) for patient in own if patient}) > 1:
            raise InputError(
                f"video {video} has several patients, and some of its rows name none. Fill those in"
            )


def _unique_names(videos: Sequence[str], patients: Sequence[str]) -> list[str]:
    """Each row's video, or else its patient. Names that recur among patients become PATIENT/VIDEO; all, if most do."""
    pairs, owners = list(zip(videos, patients, strict=True)), defaultdict(set)
    keys = {(video, who): video_or_patient_key(video or who, [who]) for video, who in set(pairs)}
    for (_, who), key in keys.items():
        owners[key].add(patient_key(who))
    recurring = {pair for pair, key in keys.items() if len(owners[key]) > 1}
    renamed = set(keys) if 2 * len(recurring) > len(keys) else recurring
    return [
        f"{who}/{video}" if who and video and (video, who) in renamed else video or who
        for video, who in pairs
    ]


def _fill_blank_videos(rows: Placed) -> None:
    """A table may name a video only in its first row. The paths tell which rows go with that."""
    if blank := [row for row, _ in rows if row.video and not row.has_own_video]:
        named = ((row, parts) for row, parts in rows if row.has_own_video and row.number is None)
        given = {operation_of_image(PurePath(*parts)): row.video for row, parts in named}
        for row in blank:
            if row.video in given:
                row.video, row.has_own_video = given[row.video], True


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


def _refuse_repeated_videos(rows: Placed, classes: set[str]) -> None:
    """A recorder counts from video_01 in each operation's folder. One video's images may lie in many folders too."""
    homes = defaultdict(set)
    for row, parts in rows:
        if at := next((at for at, part in enumerate(parts) if row.video in part), 0):
            homes[parts[at], row.video].add(parts[:at])
    for (name, _), above in homes.items():
        telling = (
            (one for one in own if _tells_apart(one) and name_key(one) not in classes) for own in above
        )
        if len(folders := sorted(set(map("/".join, telling)) - {""})) >= LEAST_OPERATIONS:
            raise InputError(
                f"{name} lies in {listed(folders, 3)}, so each folder may be an operation of its own. If so, "
                r"give --video-pattern '^[^/]+' for the first folder; if not, a pattern such as 'video_?\d+'"
            )


def _tells_apart(folder: str) -> bool:
    return not (split_named(folder) or PLAIN.fullmatch(name_key(folder)) or VIEW.fullmatch(name_key(folder)))


def _own_name(path: PurePath) -> str:
    """video01 for video01_b.mp4 and video01/0002.mp4."""
    start = VIDEO.match(path.stem)
    names = (*path.parts[:-1], start[0] if start else "")
    return next(filter(is_video_name, names), without_part(path.name))
