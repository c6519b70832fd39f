"""Finding the image files that label files name."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from endoshot.loaders.errors import InputError
from endoshot.loaders.importers.naming import video_in
from endoshot.loaders.importers.rows import Dataset, Request, Row, is_hidden
from endoshot.loaders.source import IMAGE_SUFFIXES

LABEL_FOLDERS = {"annotations", "tool_annotations", "labels", "dataset_splits"}


def image_root(request: Request) -> Path:
    """`--images`, or else the dataset's own folder."""
    if request.images:
        return request.images
    folder = request.source if request.source.is_dir() else request.source.parent
    return folder.parent if folder.name.lower() in LABEL_FOLDERS else folder


def files_below(root: Path, suffixes: Collection[str]) -> list[Path]:
    """Files with these suffixes, sorted. Linked folders are followed, once each."""
    if root.is_file():
        return [root] if root.suffix.lower() in suffixes else []
    found, visited = [], set()
    for folder, below, names in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        below[:] = [] if real in visited else sorted(name for name in below if not is_hidden(name))
        if real not in visited:
            visited.add(real)
            found += [
                Path(folder, name)
                for name in sorted(names)
                if os.path.splitext(name)[1].lower() in suffixes and not is_hidden(name)
            ]
    return found


def _stem(path: PurePosixPath | Path) -> str:
    stem = path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name
    return unicodedata.normalize("NFC", stem).casefold()


class ImagesByName:
    """Joins labels to images by file name, wherever below the image folder they were unpacked."""

    def __init__(self, request: Request, dataset: Dataset) -> None:
        self.root, self.given, self.dataset = image_root(request), request.images is not None, dataset
        self.by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in files_below(self.root, IMAGE_SUFFIXES):
            self.by_stem[_stem(path)].append(path)
        self.joined: dict[Path, str] = {}
        self.absent: list[Row] = []

    def has(self, name: str) -> bool:
        return _stem(PurePosixPath(name)) in self.by_stem

    def add(self, name: str, labels: list[str], file: Path, where: str, video: str, split: str) -> None:
        """Add a row for the image `name`, which the label file `file` names at `where`."""
        written = PurePosixPath(name.replace("\\", "/"))
        paths = self.by_stem.get(_stem(written), [])
        if len(paths) > 1:
            paths = _closest(paths, written, file)
        if not paths:
            self.absent.append(Row(self.root / written, labels, video or video_in(written), split))
        elif len(paths) > 1:
            self.dataset.problems.append(
                f"{where}: {name} could be {paths[0]} or {paths[1]}; give the right folder with --images"
            )
        elif paths[0] in self.joined:
            self.dataset.problems.append(f"{where}: {paths[0]} already has labels in {self.joined[paths[0]]}")
        else:
            self.joined[paths[0]] = where
            video = video or video_in(paths[0].relative_to(self.root)) or video_in(written)
            self.dataset.rows.append(Row(paths[0], labels, video, split))

    def finish(self) -> Dataset:
        """Say how many had no partner, and return the dataset."""
        dataset = self.dataset
        if self.absent and not dataset.rows and not dataset.problems:
            cause = f"{self.root}: none of the labelled images is here, such as {self.absent[0].path.name}"
            if self.given:
                raise InputError(cause)
            dataset.rows = self.absent
            dataset.warnings.append(f"{cause}; the table expects them here, or import again with --images")
            return dataset
        unlabelled = sum(map(len, self.by_stem.values())) - len(self.joined)
        dataset.notes.append(
            f"joined by file name: {len(dataset.rows):,} frames; without a partner: "
            f"{len(self.absent):,} label rows, {unlabelled:,} images"
        )
        return dataset


def _closest(paths: list[Path], written: PurePosixPath, file: Path) -> list[Path]:
    """Of images with one name, those that agree most with the name as written, then with its label file."""
    near = {*file.parts[:-1], file.stem, file.stem.rpartition("_")[2]}

    def agreement(path: Path) -> tuple[int, bool, int]:
        folders = set(path.parts[:-1])
        return len(folders & set(written.parts)), path.name == written.name, len(folders & near)

    best = max(map(agreement, paths))
    return [path for path in paths if agreement(path) == best]
