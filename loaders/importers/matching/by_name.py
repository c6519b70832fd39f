"""Finding the image files that label files name."""

import functools
import os
import re
from dataclasses import replace
from pathlib import Path, PurePosixPath

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.folders import files_below
from endoshot.loaders.importers.matching.by_number import FramesByNumber, LabelledVideo
from endoshot.loaders.importers.matching.naming import as_path, video_in, video_key
from endoshot.loaders.importers.matching.numbering import Counting
from endoshot.loaders.importers.matching.paths import PathMatcher, could_be
from endoshot.loaders.importers.matching.recordings import operation_of_image, operations_of_videos
from endoshot.loaders.importers.matching.which_video import below, key_by_name
from endoshot.loaders.importers.reading import Dataset, Request, Row
from endoshot.loaders.source import IMAGE_SUFFIXES, VIDEO_SUFFIXES

MASKS = re.compile(r"segmentation(class|object)\w*|masks?", re.IGNORECASE)
CVAT_FRAME = re.compile(r"frame_([0-9]{6,9})(?:\.\w+)?")


def _named_in(written: PurePosixPath) -> str:
    """The upper folders of a path from another machine are no part of the dataset."""
    return operation_of_image(PurePosixPath(*written.parts[-3:])) or video_in(written)


class ImagesByName:
    """Joins labels to images by file name, wherever below the image folder they were unpacked."""

    def __init__(self, request: Request, dataset: Dataset) -> None:
        self._request, self._dataset, self._root = request, dataset, request.image_root
        self._images = PathMatcher(request, IMAGE_SUFFIXES)
        self.joined: dict[Path, str] = {}  # where each image got its labels
        self.absent: list[tuple[Row, Path, str]] = []  # each with its label file, and its place there
        self._elsewhere: list[str] = []

    def has(self, name: str) -> bool:
        return bool(self._images.alike(name))

    def add(self, name: str, row: Row, file: Path, where: str, folder: str = "") -> None:
        """`row` is for the image `name`, which the label file `file` names at `where`, perhaps with a `folder`."""
        name = self._images.original(name)
        written, paths = as_path(name), self._find(name, file, folder)
        if not paths:
            row.path, row.video = self._root / written, row.video or _named_in(written)
            self.absent.append((row, file, where))
        elif len(paths) > 1:
            self._dataset.problems.append(f"{where}: {could_be(name, paths)}")
        else:
            row.path = paths[0]
            if not row.video and row.path in self._images.files:
                row.video = operation_of_image(row.path.relative_to(self._root))
            row.video = row.video or _named_in(written)
            self._join(row, where)

    def _join(self, row: Row, where: str) -> None:
        if row.path in self.joined:
            self._dataset.problems.append(
                f"{where}: {row.path} already has labels in {self.joined[row.path]}"
            )
        else:
            self.joined[row.path] = where
            self._dataset.rows.append(row)

    def finish(self, is_cvat: bool = False) -> Dataset:
        """Say how many had no partner, and return the dataset. Names like CVAT's may stand for frames of videos."""
        dataset, absent = self._dataset, [row for row, _, _ in self.absent]
        are_frames = (
            absent and not dataset.rows and all(CVAT_FRAME.fullmatch(row.path.name) for row in absent)
        )
        if are_frames and (videos := files_below(self._root, VIDEO_SUFFIXES)):
            return self._in_videos(videos, is_cvat)
        if (self._request.every or 1) > 1:
            dataset.notes.append("--every leaves all images that the labels name")
        dataset.notes.append(
            f"joined by file name: {len(dataset.rows):,} frames; without a partner: "
            f"{len(self.absent):,} label rows, {len(self._images.files.keys() - self.joined):,} images"
        )
        hint = ""
        if self._elsewhere:
            hint = (
                f"{len(self._elsewhere):,} label rows have no partner, as their name's image is in another folder: "
                f"{self._elsewhere[0]}. If that is the right one, give its folder as --images"
            )
            dataset.warnings.append(hint)
        if absent and not dataset.rows and not dataset.problems:
            cause = f"{self._root}: none of the labelled images is here, such as {absent[0].path.name}"
            if self._request.images:
                raise InputError(f"{cause}\n{hint}".strip())
            for row, _, where in self.absent:
                self._join(row, where)
            dataset.to_mend.append(f"{cause}; the table expects them here, or import again with --images")
        elif len(absent) > len(self._elsewhere):
            dataset.notes.append(f"the first label row without an image is for {absent[0].path.name}")
        dataset.split_by_folders(self._root, least=1)
        return dataset

    def _in_videos(self, files: list[Path], is_cvat: bool) -> Dataset:
        """frame_N is frame N of the video that the label, its file or its folder names, or of the only one given.

        Images extracted by hand may have such names too. So unless `is_cvat`, the labels must span the video.
        """
        request, dataset, root = self._request, self._dataset, self._root
        known = {video_key(file.name): file.stem for file in files}
        videos: dict[str, LabelledVideo] = {}
        holds_several = len(known) > 1 and root.is_relative_to(request.source)
        only = video_key(root.name) if root.is_file() or list(known) == [video_key(root.name)] else None

        @functools.cache
        def key_of(file: Path, folder: Path) -> str | None:
            own = ("" if folder == root else folder.name, file.stem)
            return key_by_name(own, below(file, request.source, holds_several), known) or only

        for row, file, _ in self.absent:
            is_told = row.video and video_key(row.video) in known
            key = video_key(row.video) if is_told else key_of(file, row.path.parent)
            if key is None:
                raise InputError(
                    f"{file}: names no video in {root}; call the file or its folder as its video"
                )
            name = known[key]
            video = videos.setdefault(name, LabelledVideo(file, name))
            frame = int(row.path.stem.removeprefix("frame_"))
            if video.rows.setdefault(frame, row) is not row:
                raise InputError(f"{file}: frame {frame} of {name} already has labels in {video.file}")
        for video in videos.values():
            if min(video.rows) and not is_cvat and request.numbering != "frame":
                dataset.problems.append(
                    f"{video.file}: has no frame_000000, so its images may be numbered otherwise than the frames of "
                    f"{video.name}. Give the images, or --numbering frame if they are not"
                )
        counting = Counting("frame", is_native=True, is_dense=not is_cvat)
        FramesByNumber(replace(request, every=request.every or 1), dataset, counting).join([*videos.values()])
        operations = operations_of_videos({row.path for row in dataset.rows}, root)
        for row in dataset.rows:
            row.video = operations[row.path]
        return dataset

    def _find(self, name: str, file: Path, folder: str) -> list[Path]:
        written = as_path(name)
        beside = Path(os.path.normpath(file.parent / written))
        if beside in self._images.files and (not folder or len(written.parts) > 1):
            return [beside]
        paths = self._images.choose(name, file, folder)
        if not paths and (alike := self._images.alike(name)):
            self._elsewhere.append(f"{alike[0]} for {written} in {file}")
        return _closest(paths, written, file) if len(paths) > 1 else paths


def _closest(paths: list[Path], written: PurePosixPath, file: Path) -> list[Path]:
    """Of images with one name, those that agree most with the name as written, then with its label file."""
    near = {*file.parts[:-1], file.stem, file.stem.rpartition("_")[2]}

    def agreement(path: Path) -> tuple[bool, int, bool, int]:
        folders = set(path.parts[:-1])
        is_picture = not MASKS.fullmatch(path.parent.name)
        return is_picture, len(folders & set(written.parts)), path.name == written.name, len(folders & near)

    best = max(map(agreement, paths))
    return [path for path in paths if agreement(path) == best]
