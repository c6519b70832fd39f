"""Rows of a label table that name a video file: one of its frames, an interval, or the whole clip."""

import functools
from collections import defaultdict
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.common.threads import map_ahead
from endoshot.loaders.importers.columns import LabelRow
from endoshot.loaders.importers.matching.by_name import ImagesByName
from endoshot.loaders.importers.matching.by_number import shifted, thinned
from endoshot.loaders.importers.matching.intervals import Interval
from endoshot.loaders.importers.matching.naming import as_path, is_image
from endoshot.loaders.importers.matching.paths import PathMatcher, could_be
from endoshot.loaders.importers.matching.recordings import operations_of_videos
from endoshot.loaders.importers.reading import Dataset, Request, Row
from endoshot.loaders.media.video import VideoInfo, frame_times, probe_video
from endoshot.loaders.source import VIDEO_SUFFIXES, UnreadableError


class Clips:
    def __init__(self, request: Request, dataset: Dataset) -> None:
        self._request, self._dataset, self._root = request, dataset, request.image_root
        self._find = functools.cache(self._choose)
        self._rows: dict[Path, dict[int | None, Row]] = defaultdict(dict)  # None stands for all frames
        self._intervals: dict[Path, list[tuple[Interval, LabelRow]]] = defaultdict(list)
        self._left_out: dict[Path, list[Interval]] = defaultdict(list)
        self._absent: list[str] = []
        self._late = 0  # rows for frames after their video's last

    def has(self, name: str) -> bool:
        return not is_image(name) and bool(self._videos.alike(name))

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
            row.complain(could_be(row.path, paths))
        elif isinstance(frame, Interval):
            first = self._rows[paths[0]].setdefault(None, row.as_row())
            if (first.video, first.split, first.fold) != (row.video, row.split, row.fold):
                row.complain(f"{row.path} has another video, split or fold in an earlier row", "twice")
            self._intervals[paths[0]].append((frame, row))
        elif (own := self._rows[paths[0]]) and (frame is None or frame in own or None in own):
            advice = "if a column numbers them, name it with --frame-column"
            row.complain(f"{row.path} already has labels for these frames; {advice}", "twice")
        else:
            own[frame] = row.as_row()

    def leave_out(self, row: LabelRow, interval: Interval) -> None:
        for path in self._find(row.path, row.table.path):
            self._left_out[path].append(interval)

    def finish(self, images: ImagesByName) -> Dataset:
        """Add the frames to the images' dataset: one a second of a whole clip, unless the request says otherwise."""
        if not self._rows and not self._absent:
            return images.finish()
        dataset, unreadable = self._dataset, []
        if images.joined:
            images.finish()
        elif not self._rows:
            missing = f"no video such as {self._absent[0]} is here"
            raise InputError(f"{self._root}: {missing}; give their folder with --images")
        before, operations = len(dataset.rows), operations_of_videos(self._rows, self._root)
        for path, probed in zip(self._rows, map_ahead(self._probe, self._rows), strict=True):
            if isinstance(probed, str):
                unreadable.append(f"{path.name} ({probed})")
                continue
            info, times = probed
            is_whole = None in self._rows[path]
            rows = self._throughout(path, times, info.fps) if is_whole else self._numbered(path, info)
            for one in rows:
                one.path, one.video = path, one.video or operations[path]
            dataset.rows += rows
        absent = len(self._absent) + self._late + (0 if images.joined else len(images.absent))
        dataset.notes.append(
            f"read from {len(self._rows) - len(unreadable):,} video files: {len(dataset.rows) - before:,} frames; "
            f"without a partner: {absent:,} label rows"
        )
        if self._absent:
            dataset.warnings.append(f"no video file found for {listed(dict.fromkeys(self._absent), 5)}")
        intervals = (row for own in self._intervals.values() for _, row in own if not row.is_skipped)
        if blank := [row.where for row in intervals if not row.labels]:
            dataset.warnings.append(f"{len(blank):,} intervals name no class, first {blank[0]}")
        if unreadable:
            dataset.warnings.append(
                f"left out {len(unreadable):,} unreadable videos: {listed(unreadable, 3)}"
            )
        return dataset

    def _numbered(self, path: Path, info: VideoInfo) -> list[Row]:
        rows = {n: replace(row, number=n) for n, row in self._rows[path].items() if n is not None}
        if max(rows) > info.frames + info.fps and self._request.numbering != "frame":
            self._dataset.problems.append(shifted(path, info.frames, max(rows)))
        within = {frame: row for frame, row in rows.items() if frame < info.frames}
        self._late += len(rows) - len(within)
        return thinned(within, self._request.every, None)

    def _throughout(self, path: Path, times: np.ndarray, fps: float) -> list[Row]:
        """The first frame of each second, or one in `every`.

        Outside all of a video's intervals, a frame shows no class. Within a skipped one, its classes are unknown.
        """
        if every := self._request.every:
            frames = np.arange(0, len(times), every)
        else:
            frames = np.unique(times.astype(int), return_index=True)[1]
        whole, intervals = self._rows[path][None], self._intervals[path] if len(times) else []
        rows = [replace(whole, labels=[] if intervals else whole.labels, number=n) for n in frames.tolist()]
        is_known = np.ones(len(rows), bool)
        for interval in self._left_out[path]:
            is_known &= ~interval.holds(frames, times)
        for interval, row in intervals:
            if interval.outlasts(times, fps):
                self._dataset.problems.append(
                    f"{row.where}: the interval ends after {path.name}, which has {len(times):,} frames in "
                    f"{times[-1]:,.1f} s. Name the unit in the column's header, as in start_frame or start_ms; "
                    "see that no spreadsheet has made hours of minutes; if the file is already cut to the interval, "
                    "delete both columns"
                )
            for place in np.flatnonzero(interval.holds(frames, times)):
                rows[place].labels += row.labels
                is_known[place] &= not row.is_skipped
        return list(compress(rows, is_known))

    def _probe(self, path: Path) -> tuple[VideoInfo, np.ndarray] | str:
        """With each frame's second, unless the rows number its frames; or why the file cannot be read."""
        try:
            info = probe_video(path, self._dataset.warnings.append)
            return info, frame_times(path) if None in self._rows[path] else np.empty(0)
        except UnreadableError as error:
            return error.cause
