"""Rows of a label table that name a video file: one of its frames, or the whole clip."""

import functools
from collections import defaultdict
from pathlib import Path, PurePosixPath

from endoshot.loaders.errors import InputError, listed
from endoshot.loaders.folders import files_below
from endoshot.loaders.importers.images import ImagesByName, image_root
from endoshot.loaders.importers.places import Places
from endoshot.loaders.importers.rows import Dataset, Request, Row
from endoshot.loaders.source import IMAGE_SUFFIXES, VIDEO_SUFFIXES, UnreadableError
from endoshot.loaders.table import Table
from endoshot.loaders.threads import map_ahead
from endoshot.loaders.video import VideoInfo, probe_video


class Clips:
    def __init__(self, request: Request) -> None:
        self._root, self._every = image_root(request), request.every
        self._source = request.source
        self._found: dict[tuple[str, Path], list[Path]] = {}
        self._rows: dict[Path, dict[int | None, Row]] = defaultdict(dict)
        self._absent: list[str] = []

    def __contains__(self, name: str) -> bool:
        return PurePosixPath(name).suffix.lower() not in IMAGE_SUFFIXES and _stem(name) in self._files

    @functools.cached_property
    def _files(self) -> dict[str, list[Path]]:
        """Found on first use, as a table of images needs no second walk of its folders."""
        files = defaultdict(list)
        for path in files_below(self._root, VIDEO_SUFFIXES):
            files[path.stem.casefold()].append(path)
        return files

    @functools.cached_property
    def _places(self) -> Places:
        return Places(self._root, self._source, (path for alike in self._files.values() for path in alike))

    def add(
        self, name: str, frame: int | None, labels: list[str], table: Table, row: int, video: str, split: str
    ) -> None:
        """Without a `frame`, the labels hold for all of the clip."""
        if (paths := self._found.get((name, table.path))) is None:
            written, alike = PurePosixPath(name.replace("\\", "/")), self._files.get(_stem(name), [])
            paths = self._places.choose(alike, written, table.path)
            self._found[name, table.path] = paths = [
                path for path in paths if path.name == written.name
            ] or paths
        if not paths:
            self._absent.append(name)
        elif len(paths) > 1:
            table.complain(
                row, f"{name} could be {paths[0]} or {paths[1]}; give the right folder with --images"
            )
        elif (own := self._rows[paths[0]]) and (frame is None or frame in own or None in own):
            table.complain(row, f"{name} already has labels for these frames", "twice")
        else:
            own[frame] = Row(paths[0], labels, video or paths[0].stem, split, frame)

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
            elif whole := self._rows[path].get(None):
                frames = range(0, info.frames, self._every or max(1, round(info.fps)))
                dataset.rows += [Row(path, whole.labels, whole.video, whole.split, frame) for frame in frames]
            else:
                rows = [row for frame, row in self._rows[path].items() if (frame or 0) < info.frames]
                late += len(self._rows[path]) - len(rows)
                dataset.rows += thinned(rows, self._every or 1)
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


def thinned(rows: list[Row], step: int, frames: list[int] | None = None) -> list[Row]:
    """The first of each `step` frames of one video. `frames` has their numbers, if the rows are images."""
    first: dict[int, Row] = {}
    for frame, row in sorted(
        zip(frames or [row.number or 0 for row in rows], rows, strict=True), key=lambda p: p[0]
    ):
        first.setdefault(frame // step, row)
    return list(first.values())


def _stem(name: str) -> str:
    path = PurePosixPath(name.replace("\\", "/"))
    return (path.stem if path.suffix.lower() in VIDEO_SUFFIXES else path.name).casefold()


def _probe(path: Path, dataset: Dataset) -> VideoInfo | str:
    try:
        return probe_video(path, dataset.warnings.append)
    except UnreadableError as error:
        return error.cause
