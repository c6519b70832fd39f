"""What a format's reader is given, a `Request`, and what it gives back, a `Dataset`."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.folders import files_below
from endoshot.loaders.importers.matching.naming import split_in, split_named, within_dataset
from endoshot.loaders.media.crop import WHOLE, Crop
from endoshot.loaders.tables.classes import Classes
from endoshot.loaders.tables.csv_io import plain_name, text_lines
from endoshot.loaders.tables.workbook import is_workbook

MEANINGS = ("absent", "present", "skip")
ROLES = ("path", "frame", "video", "patient", "split", "fold", "keep", "start", "end", "labels")
UNCLEAR = {"blank": "blank", "minus_one": "-1", "half": "0.5"}
CLASSES = "classes.csv"
LABEL_FOLDERS = {"annotations", "tool_annotations", "labels", "dataset_splits", "ann_dir", "ground_truth"}


@dataclass(frozen=True, kw_only=True)
class Columns:
    """Names of a table's columns, and what cells other than 0 and 1 mean: one of MEANINGS, or None to refuse them.

    Without `classes` or `labels`, each column that is not named here is a class.
    """

    path: str | None = None
    frame: str | None = None
    video: str | None = None
    patient: str | None = None
    split: str | None = None
    classes: Sequence[str] = ()
    labels: str | None = None
    """A column of lists of class names."""
    separator: str | None = None
    """Within `labels`; by default any of | , and ;"""
    first_frame: int = 0
    blank: str | None = None
    minus_one: str | None = None
    half: str | None = None
    fold: str | None = None
    keep: str | None = None
    """A column that has 0 in the rows to leave out."""
    start: str | None = None
    end: str | None = None
    """With `start`, the interval of a video file for which a row holds."""
    attributes: Sequence[str] = ()
    """Those that hold classes, where a labelling tool has kept several."""

    def __post_init__(self) -> None:
        for name in UNCLEAR:
            if getattr(self, name) not in (None, *MEANINGS):
                raise InputError(f"--{name.replace('_', '-')} must be one of {', '.join(MEANINGS)}")
        if self.classes and self.labels:
            raise InputError("give --class-columns or --list-column, not both")
        if self.first_frame not in (0, 1) or self.separator == "":
            raise InputError("--first-frame must be 0 or 1, and --separator not empty")

    @property
    def named(self) -> list[str]:
        return [*filter(None, (getattr(self, role) for role in ROLES)), *self.classes]


@dataclass(frozen=True)
class Request:
    """Where a dataset lies, and what the user says of it. `import_dataset` explains the fields."""

    source: Path
    images: Path | None
    numbering: str
    video_offset: int | None
    columns: Columns
    every: int | None
    fps: float | None
    triplets: bool
    written: tuple[Path, ...]
    """The tables that the import writes, which are no part of the source."""

    @property
    def folder(self) -> Path:
        """The dataset's own, also if the source is a label file or the folder of those."""
        folder = self.source if self.source.is_dir() else self.source.parent
        return folder.parent if folder.name.lower() in LABEL_FOLDERS else folder

    @property
    def image_root(self) -> Path:
        return self.images or self.folder

    def label_files(self, pattern: str, stem: re.Pattern[str] | None = None, example: str = "") -> list[Path]:
        """The source if it is a file, or else the files below it that match, in any case and perhaps compressed.

        Workbooks stand in for CSV files where there are none.
        """
        if self.source.is_file():
            return [self.source]
        files = sorted(set(files_below(self.source)) - set(self.written), key=lambda path: path.parts)
        files = [path for path in files if stem is None or stem.fullmatch(plain_name(path).stem)]
        found = [path for path in files if fnmatchcase(plain_name(path).name.lower(), pattern)]
        if pattern.endswith("sv") and all(path.name.lower() == CLASSES for path in found):
            found += [path for path in files if is_workbook(path) and not path.name.startswith("~$")]
        if not found:
            what = f"file named like {example}" if example else f"{pattern} file"
            raise InputError(f"{self.source}: no {what} in this folder or below it")
        return found

    def split_of(self, path: Path) -> str:
        """What a label file's path says within the source; or else what the dataset's folder is called."""
        is_within = path.is_relative_to(self.source) and not (path == self.source and path.is_dir())
        return split_in(self.below_source(path) if is_within else "") or split_named(self.folder.name)

    def below_source(self, path: Path) -> str:
        """The part of a label file's path that belongs to the dataset, not to where it was put."""
        return path.name if path == self.source else path.relative_to(self.source).as_posix()


@dataclass(slots=True)
class Row:
    """One labelled frame. An empty `video` or `split` means that the source does not say."""

    labels: list[str]
    video: str = ""
    split: str = ""
    fold: str = ""
    path: Path = Path()
    number: int | None = None
    """With `path`, where the frame was found. None for an image."""
    origin: int | None = None
    """An image's number in its video, if the source gives one beside its name."""
    patient: str = ""
    has_own_video: bool = False
    """Whether a table's column gave `video`, which the path then cannot overrule."""


@dataclass
class Dataset:
    """A reader's result: class names in the source's order, rows, and what to tell the user."""

    names: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    to_mend: list[str] = field(default_factory=list)
    """Warnings of what any run would refuse. Unlike the others, they are not kept for its report."""
    problems: list[str] = field(default_factory=list)
    read: set[Path] = field(default_factory=set)
    """The source's files that were used, besides those of the rows."""
    draft: Classes | None = None
    """A first classes table, if the reader knows better than `draft_classes`."""
    crop: Crop = WHOLE
    likely_patients: str | None = None
    """The column that gave the rows' `patient`, if it may hold something else, such as an id of each frame."""

    def split_by_folders(self, root: Path, least: int) -> None:
        """Where the labels give no split, the folder of every file does, and these name `least` different ones."""
        if not any(row.split for row in self.rows):
            folders = [parts[:-1] for parts in within_dataset([row.path for row in self.rows], root)]
            splits = {one: split_in("/".join(one)) for one in set(folders)}
            if all(splits.values()) and len(set(splits.values())) >= least:
                for row, folder in zip(self.rows, folders, strict=True):
                    row.split = splits[folder]

    @contextmanager
    def parsing(self, where: object, complaint: str) -> Iterator[None]:
        """Content of another shape than the block expects ends the block, and becomes a problem."""
        try:
            yield
        except (AttributeError, LookupError, ParseError, TypeError, ValueError) as error:
            cause = f"no entry {error}" if isinstance(error, KeyError) else error
            self.problems.append(f"{where}: {complaint} ({cause})")


def read_json(path: Path) -> Any:
    try:
        return json.loads("".join(text_lines(path)))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, row {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise InputError(f"{path}: the JSON is nested too deeply") from None
