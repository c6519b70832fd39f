"""A source's own split, from text files that list its images."""

from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath

from endoshot.loaders.common.errors import listed
from endoshot.loaders.importers.reading import Dataset
from endoshot.loaders.source import IMAGE_SUFFIXES
from endoshot.loaders.tables.csv_io import text_lines
from endoshot.loaders.tables.frames import SPLITS


class SplitLists:
    """An image in two lists gets the later split of train, val and test, as `trainval` needs."""

    def __init__(self, lists: Mapping[Path, str], dataset: Dataset) -> None:
        self._files, self._dataset, self._used = list(lists), dataset, set[str]()
        self._splits: dict[str, str] = {}
        twice = []
        for file in sorted(lists, key=lambda file: SPLITS.index(lists[file])):
            dataset.read.add(file)
            for key in filter(None, map(_key, text_lines(file))):
                if self._splits.setdefault(key, lists[file]) != lists[file] and lists[file] == "test":
                    twice.append(key)
                self._splits[key] = lists[file]
        self._by_name = {key.rpartition("/")[2]: key for key in self._splits}
        if len(self._by_name) < len(self._splits):  # names repeat in several folders
            self._by_name = {}
        if twice:
            dataset.warnings.append(
                f"{len(twice):,} images are listed for test and another split, and count as test: {listed(twice, 3)}"
            )

    def split_of(self, names: Iterable[str]) -> str:
        """Of the first of an image's names that is listed; "" if none is."""
        keys = list(map(_key, names))
        for key in (*keys, *(self._by_name.get(key.rpartition("/")[2], "") for key in keys)):
            if key in self._splits:
                self._used.add(key)
                return self._splits[key]
        return ""

    def finish(self) -> None:
        unused = [key for key in self._splits if key not in self._used]
        if self._files and not self._used:
            self._dataset.warnings.append(f"not used, as they list no labelled image: {listed(self._files)}")
        elif unused:
            self._dataset.notes.append(
                f"{len(unused):,} entries of the split lists have no labels: {listed(unused, 3)}"
            )


def _key(line: str) -> str:
    path = PureWindowsPath(line.strip() or ".")
    if path.suffix.lower() in IMAGE_SUFFIXES:
        path = path.with_suffix("")
    return path.as_posix().casefold().strip(".")
