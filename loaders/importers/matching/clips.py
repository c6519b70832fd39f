"""Rows of a label table that name a video file: one of its frames, an interval, or the whole clip."""

import functools
from collections import defaultdict
from pathlib import Path

import numpy as np

from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.common.threads import map_ahead
from endoshot.loaders.importers.columns import LabelRow
from endoshot.loaders.importers.matching.by_name import ImagesByName
from endoshot.loaders.importers.matching.intervals import Interval
from endoshot.loaders.importers.matching.naming import as_path
from endoshot.loaders.importers.matching.paths import PathMatcher
from endoshot.loaders.importers.matching.recordings import operations_of_videos
from endoshot.loaders.importers.reading import Dataset, Request, Row
from endoshot.loaders.media.video import VideoInfo, frame_times, probe_video
from endoshot.loaders.source import IMAGE_SUFFIXES, VIDEO_SUFFIXES, UnreadableError


class Clips:
    def __init__(self, request: Request) -> None:
        self._request, self._root, self._every = request, request.image_root, request.every
        self._find = functools.cache(self._choose)
        self._rows: dict[Path, dict[int | None, Row]] = defaultdict(dict)
        self._intervals: dict[Path, list[tuple[Interval, LabelRow]]] = defaultdict(list)
        self._absent: list[str] = []

    def has(self, name: str) -> bool:
        return as_path(name).suffix.lower() not in IMAGE_SUFFIXES and bool(self._videos.alike(name))

    @functools.cached_property
    def _videos(self) -> PathMatcher:
        """Found on first use, as a table of images needs no second walk of its folders."""
        return PathMatcher(self._request, VIDEO_SUFFIXES)

    def _choose(self, name: str, label_file: Path) -> list[Path]:
        paths = self._videos.choose(name, label_file)
        return [path for path in paths if path.name == as_path(name).name] or paths

    def add(self, row: LabelRow, frame: int | Interval | None) -> None:
        """Without a `frame`, the labels hold for all of the clip."""
        paths = self._find(row.path, row.table.path)
        if not paths:
            self._absent.append(row.path)
        elif len(paths) > 1:
            row.complain(f"{row.path} could be {paths[0]} or {paths[1]}; give the right folder with --images")
        elif isinstance(frame, Interval):
            first = self._rows[paths[0]].setdefault(None, Row(paths[0], [], row.video, row.split))
            if (first.video, first.split) != (row.video, row.split):
                row.complain(f"{row.path} has another video or split in an earlier row", "twice")
            self._intervals[paths[0]].append((frame, row))
        elif (own := self._rows[paths[0]]) and (frame is None or frame in own or None in own):
            row.complain(f"{row.path} already has labels for these frames", "twice")
        else:
            own[frame] = Row(paths[0], row.labels, row.video, row.split, frame)

    def finish(self, images: ImagesByName) -> Dataset:
        """Add the frames to the images' dataset: one a second of a whole clip, unless the request says otherwise."""
        if not self._rows and not self._absent:
            return images.finish()
        dataset, unreadable, late = images.dataset, [], 0
        if images.joined:
            images.finish()
        if not self._rows and not dataset.rows:
            raise InputError(
                f"{self._root}: no video such as {self._absent[0]} is here; give their folder with --images"
            )
        before = len(dataset.rows)
        for path, info in map_ahead(lambda path: (path, _probe(path, dataset)), self._rows):
            if isinstance(info, str):
                unreadable.append(f"{path.name} ({info})")
            elif path in self._intervals:
                dataset.rows += self._within_intervals(path, info, dataset)
            elif whole := self._rows[path].get(None):
                frames = range(0, info.frames, self._every or max(1, round(info.fps)))
                dataset.rows += [Row(path, whole.labels, whole.video, whole.split, frame) for frame in frames]
            else:
                labelled = {frame or 0: row for frame, row in self._rows[path].items()}
                rows = {frame: row for frame, row in labelled.items() if frame < info.frames}
                if (last := max(labelled)) > info.frames + info.fps and self._request.numbering != "frame":
                    dataset.problems.append(shifted(path, info.frames, last))
                late += len(labelled) - len(rows)
                dataset.rows += thinned(rows, self._every or 1)
        operations = operations_of_videos(self._rows, self._root)
        for one in dataset.rows[before:]:
            one.video = one.video or operations[one.path]
        absent = len(self._absent) + late + (0 if images.joined else len(images.absent))
        dataset.notes.append(
            f"read from {len(self._rows) - len(unreadable):,} video files: {len(dataset.rows) - before:,} frames; "
            f"without a partner: {absent:,} label rows"
        )
        if unreadable:
            dataset.warnings.append(
                f"left out {len(unreadable):,} unreadable videos: {listed(unreadable, 3)}"
            )
        return dataset

    def _within_intervals(self, path: Path, info: VideoInfo, dataset: Dataset) -> list[Row]:
        """A frame outside all of the video's intervals shows no class."""
        if not len(times := frame_times(path)):
            return []
        first_of_second = np.unique(times.astype(int), return_index=True)[1]
        frames = np.arange(0, len(times), self._every) if self._every else first_of_second
        whole = self._rows[path][None]
        rows = [Row(path, [], whole.video, whole.split, frame) for frame in frames.tolist()]
        for interval, row in self._intervals[path]:
            if interval.outlasts(times, info.fps):
                dataset.problems.append(
                    f"{row.where}: the interval ends after {path.name}, which has {len(times):,} frames in "
                    f"{times[-1]:,.1f} s. Name the unit in the column's header, as in start_frame or start_ms; "
                    "if the file is already cut to the interval, delete both columns"
                )
            for place in np.flatnonzero(interval.holds(frames, times)):
                rows[place].labels += row.labels
        return rows


def shifted(path: Path, frames: int, last_labelled: int) -> str:
    """The problem with a video that does not end where its labels do."""
    return (
        f"{path}: has {frames:,} frames, but its labels end at frame {last_labelled:,}; if its start was cut or its "
        "rate changed, every label is shifted. Use the original, or give --numbering frame if only its end differs"
    )


def thinned(rows: dict[int, Row], step: int) -> list[Row]:
    """Of one video's rows by frame, the first of each `step` frames."""
    first: dict[int, Row] = {}
    for frame in sorted(rows):
        first.setdefault(frame // step, rows[frame])
    return list(first.values())


def _probe(path: Path, dataset: Dataset) -> VideoInfo | str:
    try:
        return probe_video(path, dataset.warnings.append)
    except UnreadableError as error:
        return error.cause
