"""Whether a file with a label's name lies where that label points, or in another video's or split's folder."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple

from endoshot.loaders.common.folders import files_below
from endoshot.loaders.importers.matching.naming import (
    PLAIN,
    VERSION,
    VIDEO,
    as_path,
    split_in,
    split_named,
    video_key,
    without_address,
)
from endoshot.loaders.importers.reading import Request

MOST_ALIKE = 100  # files of one name that are looked at, if no folder tells them apart
# Label Studio puts eight hex digits before an uploaded name. Outside its own folder, a date is not taken for them.
UPLOADED = re.compile(r"(?:.*upload/[0-9]+/|(?:.*/)?(?!(?:19|20)[0-9]{6}))[0-9a-f]{8}-([^/]+)")


class Folder(NamedTuple):
    keys: frozenset[str]
    """Its name in any spelling, and that of a video that it names."""
    key: str
    kind: str
    """Equal for case01 and case02, and for train and val."""

    def is_same(self, other: "Folder") -> bool:
        return self.key in other.keys or other.key in self.keys


@functools.lru_cache(1 << 16)
def _folder(name: str) -> Folder:
    key, video = split_named(name) or video_key(name), VIDEO.search(name)
    kind = "split" if split_named(name) else re.sub(r"\d+", "#", key)
    if video and VERSION.fullmatch(video[0]):
        kind += " or a version"
    return Folder(frozenset([key, video_key(video[0]) if video else key]), key, kind)


def _telling(names: Iterable[str]) -> list[Folder]:
    return [folder for folder in map(_folder, names) if not PLAIN.fullmatch(folder.key)]


class PathMatcher:
    """Finds the image or video files that a label's name can stand for, below the request's image root.

    Folders that only wrap the others may differ, as datasets are moved and renamed.
    """

    def __init__(self, request: Request, suffixes: Collection[str]) -> None:
        root, source, self._suffixes = request.image_root, request.source, suffixes
        self._root, self._source = (path if path.is_dir() else path.parent for path in (root, source))
        self._has_images = request.images is not None
        self.files = dict.fromkeys(files_below(root, suffixes))
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in self.files:
            self._by_stem[self._stem(path)].append(path)
        folders = {file.parent for file in self.files}
        self._splits = {split_named(name) for folder in folders for name in self._below(folder)}
        self._occupied = {above for folder in folders for above in (folder, *folder.parents)}
        self._by_folder: dict[Path, dict[str, set[Path]]] = {}
        self._narrowed: dict[tuple[Path, frozenset[str]], list[Path]] = {}
        self._is_elsewhere = functools.lru_cache(1 << 16)(self._lies_elsewhere)
        self._holds = functools.cache(lambda folder, suffix: any(folder.rglob(f"*{suffix}")))

    def original(self, name: str) -> str:
        """What the file was called before a labelling tool took it in, unless it is here under the tool's name."""
        name = without_address(name)
        uploaded = UPLOADED.fullmatch(as_path(name).as_posix())
        if not uploaded or self._stem(as_path(name)) in self._by_stem:
            return name
        return self._by_uploaded_stem.get(self._stem(as_path(uploaded[1])), name)

    @functools.cached_property
    def _by_uploaded_stem(self) -> dict[str, str]:
        """An upload's spaces become underscores, and most signs go. A name that two files then share finds none."""
        names = defaultdict(list)
        for stem, paths in self._by_stem.items():
            names[re.sub(r"[^-\w.]", "", stem.replace(" ", "_"))].append(paths[0].name)
        return {stem: own[0] for stem, own in names.items() if len(own) == 1}

    def alike(self, name: str) -> list[Path]:
        """The files of this name, in any folder, letter case and file type."""
        return self._by_stem.get(self._stem(as_path(self.original(name))), [])

    def choose(self, name: str, label_file: Path, video: str = "") -> list[Path]:
        """Of the files `alike`, those that can be what `label_file` calls `name`, in a row of `video`."""
        alike, written = self.alike(name), as_path(self.original(name))
        is_own = label_file.stem.casefold() == written.stem.casefold()  # a label file for each image
        title = label_file.name.partition(".")[0]
        hints = tuple(filter(None, (video, "" if is_own or split_named(title) else title)))
        split = "" if is_own or split_in(written.name) else split_in(title)
        if split and split in self._splits:
            hints += (split,)
        if len(alike) > 1:
            alike = self._narrow(alike, (*written.parts[:-1], *hints, *self._beside(label_file.parent)))
        facts = written.parent, label_file.parent, label_file.suffix, hints, is_own
        found = [path for path in alike if not self._is_elsewhere(path.parent, *facts)]
        # A copy below the root comes first, as the labels may have been copied with it.
        if len(found) != 1 and written.is_absolute() and not self._has_images and os.path.isfile(written):
            return [Path(os.path.normpath(written))]
        return found

    def _stem(self, path: PurePath) -> str:
        stem = path.stem if path.suffix.lower() in self._suffixes else path.name
        return unicodedata.normalize("NFC", stem).casefold()

    def _below(self, folder: Path) -> tuple[str, ...]:
        return folder.relative_to(self._root).parts

    def _beside(self, folder: Path) -> tuple[str, ...]:
        """A label file's folders, from the source's own on."""
        return folder.relative_to(self._source.parent).parts

    def _narrow(self, alike: list[Path], names: Sequence[str]) -> list[Path]:
        """Those in as many of these folders as can be, the rarest first. Its time does not grow with their number."""
        if (index := self._by_folder.get(alike[0])) is None:
            index = self._by_folder[alike[0]] = defaultdict(set)
            for path in alike:
                for folder in _telling(self._below(path.parent)):
                    for key in folder.keys:
                        index[key].add(path)
        keys = frozenset(key for folder in _telling(names) for key in folder.keys if key in index)
        if (alike[0], keys) not in self._narrowed:
            first, *others = sorted((index[key] for key in sorted(keys)), key=len) or [set(alike)]
            for paths in others:
                first = first & paths or first
            self._narrowed[alike[0], keys] = sorted(first)[: MOST_ALIKE if len(first) <= MOST_ALIKE else 2]
        return self._narrowed[alike[0], keys]

    def _lies_elsewhere(
        self,
        folder: Path,
        written: PurePosixPath,
        labels: Path,
        suffix: str,
        hints: tuple[str, ...],
        is_own: bool,
    ) -> bool:
        below, beside = self._below(folder), self._beside(labels)[1:]
        said, every = _telling(written.parts), _telling((self._root.name, *below))
        shared = next(above for above in (folder, *folder.parents) if labels.is_relative_to(above))
        is_within = shared.is_relative_to(self._root)
        if is_within:
            below, beside = folder.relative_to(shared).parts, labels.relative_to(shared).parts
        is_foreign = written.is_absolute() or ":" in str(written)  # of the machine that it was labelled on
        if _are_siblings(said, every) or not (is_foreign or _nest(said, _telling(below))):
            return True
        if said and any(map(said[-1].is_same, every)):
            return False
        if _are_siblings(_telling((*beside, *hints)), every):
            return True
        is_apart = is_within and _telling(below[:1]) and _telling(beside[:1])
        if is_apart and (shared / beside[0] in self._occupied or self._holds(shared / below[0], suffix)):
            return True  # two exports, each with its own images or labels
        # Annotations/left goes with JPEGImages/left.
        mirrored = (
            [one for one in _telling(own[is_within:]) if one.kind != "split"] for own in (beside, below)
        )
        return is_own and not _nest(*mirrored)


def could_be(name: str, paths: Sequence[Path]) -> str:
    return f"{name} could be {paths[0]} or {paths[1]}; give the right folder with --images"


def _are_siblings(first: list[Folder], second: list[Folder]) -> bool:
    """Whether one has a folder like case01 or train where the other has case02 or val."""

    def kinds(folders: list[Folder], others: list[Folder]) -> set[str]:
        return {folder.kind for folder in folders if not any(map(folder.is_same, others))}

    return bool(kinds(first, second) & kinds(second, first))


def _nest(first: list[Folder], second: list[Folder]) -> bool:
    """Whether the shorter path's folders all come in the longer one, in their order."""
    shorter, longer = sorted((first, second), key=len)
    rest = iter(longer)
    return all(any(map(folder.is_same, rest)) for folder in shorter)
