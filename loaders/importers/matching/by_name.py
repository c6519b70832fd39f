"""Finding the image files that label files name."""

import os
import re
from pathlib import Path, PurePosixPath

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.importers.matching.naming import as_path, split_in, video_in
from endoshot.loaders.importers.matching.paths import PathMatcher
from endoshot.loaders.importers.matching.recordings import operation_of_image
from endoshot.loaders.importers.reading import Dataset, Request, Row
from endoshot.loaders.source import IMAGE_SUFFIXES

MASKS = re.compile(r"segmentation(class|object)\w*|masks?", re.IGNORECASE)


def _named_in(written: PurePosixPath) -> str:
    """The upper folders of a path from another machine are no part of the dataset."""
    return operation_of_image(PurePosixPath(*written.parts[-3:])) or video_in(written)


class ImagesByName:
    """Joins labels to images by file name, wherever below the image folder they were unpacked."""

    def __init__(self, request: Request, dataset: Dataset) -> None:
        self.root, self.given, self.dataset = request.image_root, request.images is not None, dataset
        self._images = PathMatcher(request, IMAGE_SUFFIXES)
        self.joined: dict[Path, str] = {}
        self.absent: list[Row] = []
        self._elsewhere: list[str] = []

    def has(self, name: str) -> bool:
        return bool(self._images.alike(name))

    def add(
        self, name: str, labels: list[str], file: Path, where: str, video: str, split: str, folder: str = ""
    ) -> None:
        """Add a row for the image `name`, which the label file `file` names at `where`, perhaps with a `folder`."""
        written, paths = as_path(name), self._find(name, file, folder)
        if not paths:
            self.absent.append(Row(self.root / written, labels, video or _named_in(written), split))
        elif len(paths) > 1:
            self.dataset.problems.append(
                f"{where}: {name} could be {paths[0]} or {paths[1]}; give the right folder with --images"
            )
        elif paths[0] in self.joined:
            self.dataset.problems.append(f"{where}: {paths[0]} already has labels in {self.joined[paths[0]]}")
        else:
            self.joined[paths[0]] = where
            video = video or operation_of_image(paths[0].relative_to(self.root)) or _named_in(written)
            self.dataset.rows.append(Row(paths[0], labels, video, split))

    def finish(self) -> Dataset:
        """Say how many had no partner, and return the dataset."""
        dataset = self.dataset
        dataset.notes.append(
            f"joined by file name: {len(dataset.rows):,} frames; without a partner: "
            f"{len(self.absent):,} label rows, {len(self._images.files) - len(self.joined):,} images"
        )
        hint = ""
        if self._elsewhere:
            hint = (
                f"{len(self._elsewhere):,} label rows have no partner, as their name's image is in another folder: "
                f"{self._elsewhere[0]}. If that is the right one, give its folder as --images"
            )
            dataset.warnings.append(hint)
        if self.absent and not dataset.rows and not dataset.problems:
            cause = f"{self.root}: none of the labelled images is here, such as {self.absent[0].path.name}"
            if self.given:
                raise InputError(f"{cause}\n{hint}".strip())
            dataset.rows = self.absent
            dataset.warnings.append(f"{cause}; the table expects them here, or import again with --images")
        elif len(self.absent) > len(self._elsewhere):
            dataset.notes.append(f"the first label row without an image is for {self.absent[0].path.name}")
        if not any(row.split for row in dataset.rows):
            folders = [split_in(os.path.relpath(row.path.parent, self.root)) for row in dataset.rows]
            for row, split in zip(dataset.rows, folders if all(folders) else (), strict=False):
                row.split = split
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
