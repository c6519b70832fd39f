"""Each row's patient, so that an import's splits keep patients whole and its table keeps their videos apart."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath

from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.importers.matching.naming import within_dataset
from endoshot.loaders.importers.matching.recordings import Placed, operation_of_image, patients_or_cases
from endoshot.loaders.importers.reading import Dataset, Row
from endoshot.loaders.tables.csv_io import name_key
from endoshot.loaders.tables.video_names import (
    divided_video,
    patient_key,
    video_or_patient_key,
    without_placeholder,
)


def keep_patients_together(dataset: Dataset, root: Path) -> list[str]:
    """Where a patient has several videos, by a column or by the paths, name all frames by their patient.

    The splits are then made of patients. Returns each row's own video, which the frames table gets.
    """
    placed = list(zip(dataset.rows, within_dataset([row.path for row in dataset.rows], root), strict=True))
    classes = set(map(name_key, set(dataset.names)))
    _fill_blank_videos(placed)
    if dataset.likely_patients:
        _take_likely_patients(placed, classes, dataset.likely_patients)
    _fill_blank_patients(dataset.rows)
    _refuse_second_names(placed)
    patients = patients_or_cases(placed, classes)
    own_videos, videos, others = [row.video for row in dataset.rows], defaultdict(set), set()
    for patient, video in set(zip(patients, own_videos, strict=True)):
        if patient:
            videos[patient_key(patient)].add(video and video_or_patient_key(video, [patient]))
        else:
            others.add(patient_key(video))
    for key in others & videos.keys():  # a video that is named like a patient
        videos[key].add(key)
    names_recur = len(set().union(*videos.values())) < sum(map(len, videos.values()))
    # One case for all the frames is only the name of their folder.
    tells_apart = len(videos) > 1 or (not all(patients) and any(row.patient for row in dataset.rows))
    if tells_apart and (names_recur or any(len(own) > 1 or "" in own for own in videos.values())):
        examples = listed(dict.fromkeys(filter(None, patients)), 5)
        dataset.notes.append(f"the videos of one patient or case stay in one split: {examples}")
        own_videos = _unique_names(own_videos, patients)
        for row, patient in zip(dataset.rows, patients, strict=True):
            row.video, row.patient = patient or row.video, patient
    return own_videos


def _fill_blank_videos(rows: Placed) -> None:
    """A table may name a video only in its first row. The paths tell which rows go with that."""
    if blank := [row for row, _ in rows if row.video and not row.has_own_video]:
        named = ((row, parts) for row, parts in rows if row.has_own_video and row.number is None)
        given = {operation_of_image(PurePath(*parts)): row.video for row, parts in named}
        for row in blank:
            if row.video in given:
                row.video, row.has_own_video = given[row.video], True


def _take_likely_patients(rows: Placed, classes: set[str], column: str) -> None:
    """The column may join videos, and the patients that the paths name. If it divides one, its meaning is unclear."""
    name_in = functools.cache(without_placeholder)
    cells = [name_in(row.patient) for row, _ in rows]
    for row, _ in rows:
        row.patient = ""
    cases = patients_or_cases(rows, classes)
    wholes = [case or row.video for case, (row, _) in zip(cases, rows, strict=True)]
    pairs = [pair for pair in zip(wholes, cells, strict=True) if all(pair)]
    if len({patient_key(cell) for _, cell in set(pairs)}) < 2:
        return
    if divided := divided_video(wholes, cells):
        raise InputError(
            f"column {column!r} has several values for {divided!r}. If it names the patients, mend it, or give "
            "--patient-column where each numbers their own videos. If not, rename the column"
        )
    known = dict(pairs)
    for (row, _), whole, case in zip(rows, wholes, cases, strict=True):
        row.patient = known.get(whole, case)


def _fill_blank_patients(rows: Sequence[Row]) -> None:
    """A table may name a patient only in an operation's first row."""
    stated = set(filter(without_placeholder, {row.patient for row in rows}))
    key_of = functools.cache(lambda video: video_or_patient_key(video, stated))
    owners = defaultdict[str, dict[str, str]](dict)
    for video, patient in dict.fromkeys((row.video, row.patient) for row in rows):
        if video and patient in stated:
            owners[key_of(video)][patient_key(patient)] = patient
    for row in (row for row in rows if row.patient not in stated):
        row.patient, *others = owners[key_of(row.video)].values() or [""]
        if others:
            raise InputError(
                f"video {row.video} has several patients, and some of its rows name none. Fill those in"
            )


def _refuse_second_names(rows: Placed) -> None:
    """Where few videos have two patients, and in one folder, the two may be one patient who was written two ways."""
    owners = defaultdict[object, dict[str, Row]](dict)
    key_of = functools.cache(patient_key)
    for row, parts in rows:
        if row.video and row.patient:
            owners[row.video, parts[:-1] if row.number is None else parts][key_of(row.patient)] = row
    pairs = [own.values() for own in owners.values() if len(own) == 2]
    counts = list(map(len, owners.values()))
    if pairs and 2 * counts.count(1) >= sum(counts):
        one, other = pairs[0]
        raise InputError(
            f"video {one.video} has the patients {one.patient} and {other.patient}. If they are one, give them one "
            "name. If not, give their videos different names"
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
