"""Which video each row of a frames table belongs to, and their order in time."""

import re

import numpy as np

from endoshot.loaders.tables.csv_io import parse_whole_number
from endoshot.loaders.tables.frames import Frames, video_names
from endoshot.loaders.tables.patients import by_patient

ZEROS = str.maketrans("123456789", "0" * 9)


def in_number_order(name: str) -> str:
    """A key that sorts clip9 before clip10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)


def video_numbers(frames: Frames) -> np.ndarray | None:
    """Each row's video, counted from 0 by name; the rows that name none count as one. None if no row names one."""
    return _numbered(video_names(frames))


def patient_numbers(frames: Frames) -> np.ndarray | None:
    """As `video_numbers`, with the videos of one patient as one."""
    return _numbered(by_patient(frames))


def _numbered(names: list[str]) -> np.ndarray | None:
    numbers = {name: number for number, name in enumerate(sorted(set(names)))}
    return np.array([numbers[name] for name in names]) if any(numbers) else None


def time_order(frames: Frames, videos: np.ndarray | None) -> np.ndarray:
    """The rows video by video: by file name or by `frame`, whichever changes the labels less often.

    The table's own order may be by label, so it is tried only for images without a `frame` whose names tell no time.
    """

    def by_video(order: np.ndarray) -> np.ndarray:
        return order if videos is None else order[np.argsort(videos[order], kind="stable")]

    def changes(order: np.ndarray) -> int:
        return int(np.count_nonzero(np.diff(frames.labels[order], axis=0)))

    # Names that differ only in their digits, as most do, are in number order as they are.
    is_padded = len(set("\0".join(frames.paths).translate(ZEROS).split("\0"))) == 1
    names = frames.paths if is_padded else map(in_number_order, frames.paths)
    places = [(name, number or 0) for name, number in zip(names, frames.numbers, strict=True)]
    by_name = by_video(np.array(sorted(range(len(frames)), key=places.__getitem__)))
    if None not in frames.numbers:
        return by_name
    if any(frames.origins):
        by_frame = np.argsort([parse_whole_number(cell) or 0 for cell in frames.origins], kind="stable")
        return min(by_name, by_video(by_frame), key=changes)
    shuffled = by_video(np.random.default_rng(0).permutation(by_name))
    if 2 * changes(by_name) <= changes(shuffled):
        return by_name
    return min(by_video(np.arange(len(frames))), by_name, key=changes)
