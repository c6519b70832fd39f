"""Which videos come from one patient, and which videos or patients lie in more than one split."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from endoshot.loaders.tables.frames import Frames, patient_cells, video_names, with_common_names
from endoshot.loaders.tables.video_names import patient_key


def video_or_patient(frames: Frames) -> str:
    """What a message calls a name that must not lie in two splits."""
    return "video or patient" if any(frames.patients) else "video"


def without_lone_patient(table: Frames) -> Frames:
    """One name in all rows of a training table tells nobody apart. Its test split may well have one patient."""
    return table if len(set(table.patients)) > 1 else replace(table, patients=[])


def patient_names(frames: Frames) -> list[str]:
    """Each row's patient, as any row of its video gives it. Or else its video, whose name may be a patient's."""
    videos = video_names(frames)
    known = {video: patient for video, patient in zip(videos, patient_cells(frames), strict=True) if patient}
    spelled = {patient_key(patient): patient for patient in known.values()}
    known |= {video: spelled.get(patient_key(video), video) for video in set(videos) - known.keys()}
    return [known[video] for video in videos]


def by_patient(frames: Frames) -> list[str]:
    """Each row's `video_name`, except that a patient's videos all take the first of their names."""
    patients = patient_names(frames)
    first = dict(sorted(set(zip(patients, video_names(frames), strict=True)), reverse=True))
    return [first[patient] for patient in patients]


def shared_videos(frames: Frames) -> dict[str, dict[str, int]]:
    """The videos that lie in more than one split, each with its first row in those splits.

    If there are none, those video files that do, under several names, or else those patients.
    """
    spellings = dict[str, str]()

    @functools.cache
    def first_spelling(path: str) -> str:
        return spellings.setdefault(os.path.realpath(frames.root / path.replace("\\", "/")), path)

    rows = zip(frames.paths, frames.numbers, strict=True)
    files = ("" if number is None else first_spelling(path) for path, number in rows)
    named = without_lone_patient(with_common_names(frames))
    by_name = _in_several_splits(video_names(named), frames)
    return by_name or _in_several_splits(files, frames) or _in_several_splits(patient_names(named), frames)


def _in_several_splits(videos: Iterable[str], frames: Frames) -> dict[str, dict[str, int]]:
    first_rows: dict[str, dict[str, int]] = defaultdict(dict)
    for row, (video, split) in enumerate(zip(videos, frames.splits.tolist(), strict=True)):
        if video and split:
            first_rows[video].setdefault(split, row)
    return {video: rows for video, rows in sorted(first_rows.items()) if len(rows) > 1}
