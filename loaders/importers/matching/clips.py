"""Rows of a label table that name a video file: one of its frames, an interval, or the whole clip."""

import functools
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.common.threads import map_ahead
from endoshot.loaders.importers.columns import LabelRow
from endoshot.loaders.importers.matching.by_name import ImagesByName
from endoshot.loaders.importers.matching.intervals import Interval
from endoshot.loaders.importers.matching.naming import as_path
from endoshot.loaders.importers.matching.numbering import shifted
from endoshot.loaders.importers.matching.paths import PathMatcher
from endoshot.loaders.importers.matching.recordings import operations_of_videos
from endoshot.loaders.importers.matching.thinning import kept_frames, thinned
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
            first = self._rows[paths[0]].setdefault(
                None, Row(paths[0], [], row.video, row.split, fold=row.fold)
            )
            if (first.video, first.split, first.fold) != (row.video, row.split, row.fold):
                row.complain(f"{row.path} has another video, split or fold in an earlier row", "twice")
            self._intervals[paths[0]].append((frame, row))
        elif (own := self._rows[paths[0]]) and (frame is None or frame in own or None in own):
            advice = "if a column numbers them, name it with --frame-column"
            row.complain(f"{row.path} already has labels for these frames; {advice}", "twice")
        else:
            own[frame] = Row(paths[0], row.labels, row.video, row.split, frame, row.fold)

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
        for path, probed in map_ahead(lambda path: (path, self._probe(path, dataset)), self._rows):
            if isinstance(probed, str):
                unreadable.append(f"{path.name} ({probed})")
                continue
            info, times = probed
            if path in self._intervals:
                dataset.rows += self._within_intervals(path, times, info.fps, dataset) if len(times) else []
            elif whole := self._rows[path].get(None):
                dataset.rows += [replace(whole, number=n) for n in kept_frames(times, self._every).tolist()]
            else:
                labelled = {frame or 0: row for frame, row in self._rows[path].items()}
                rows = {frame: row for frame, row in labelled.items() if frame < info.frames}
                if (last := max(labelled)) > info.frames + info.fps and self._request.numbering != "frame":
                    dataset.problems.append(shifted(path, info.frames, last))
                late += len(labelled) - len(rows)
                dataset.rows += thinned(rows, self._every)
        operations = operations_of_videos(self._rows, self._root)
        for one in dataset.rows[before:]:
            one.video = one.video or operations[one.path]
        absent = len(self._absent) + late + (0 if images.joined else len(images.absent))
        dataset.notes.append(
            f"read from {len(self._rows) - len(unreadable):,} video files: {len(dataset.rows) - before:,} frames; "
            f"without a partner: {absent:,} label rows"
        )
        if self._absent:
            dataset.warnings.append(f"no video file found for {listed(dict.fromkeys(self._absent), 5)}")
        if blank := [row.where for own in self._intervals.values() for _, row in own if not row.labels]:
            dataset.warnings.append(
                f"{len(blank):,} intervals name no class, first {blank[0]}; a merged cell counts only in its first row"
            )
        if unreadable:
            dataset.warnings.append(
                f"left out {len(unreadable):,} unreadable videos: {listed(unreadable, 3)}"
            )
        return dataset

    def _within_intervals(self, path: Path, times: np.ndarray, fps: float, dataset: Dataset) -> list[Row]:
        """A frame outside all of the video's intervals shows no class."""
        frames = kept_frames(times, self._every)
        rows = [replace(self._rows[path][None], labels=[], number=frame) for frame in frames.tolist()]
        for interval, row in self._intervals[path]:
            if interval.outlasts(times, fps):
                dataset.problems.append(
                    f"{row.where}: the interval ends after {path.name}, which has {len(times):,} frames in "
                    f"{times[-1]:,.1f} s. Name the unit in the column's header, as in start_frame or start_ms; "
                    "see that no spreadsheet has made hours of minutes; if the file is already cut to the interval, "
                    "delete both columns"
                )
            for place in np.flatnonzero(interval.holds(frames, times)):
                rows[place].labels += row.labels
        return rows

    def _probe(self, path: Path, dataset: Dataset) -> tuple[VideoInfo, np.ndarray] | str:
        """With each frame's second, unless the rows number its frames; or why the file cannot be read."""
        try:
            info = probe_video(path, dataset.warnings.append)
            return info, frame_times(path) if None in self._rows[path] else np.empty(0)
        except UnreadableError as error:
            return error.cause
