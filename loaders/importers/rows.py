"""What every format's reader takes and gives."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from endoshot.loaders.errors import InputError
from endoshot.loaders.table import text_lines


@dataclass(frozen=True)
class Request:
    """Where a dataset lies, and what the user says of how its frames are numbered."""

    source: Path
    images: Path | None = None
    numbering: str = "auto"
    video_offset: int | None = None

    def label_files(self, pattern: str) -> list[Path]:
        """The source if it is a file, or else the files below it that match `pattern`."""
        if self.source.is_file():
            return [self.source]
        found = sorted(
            path
            for path in self.source.rglob(pattern)
            if not any(is_hidden(part) for part in path.relative_to(self.source).parts)
        )
        if not found:
            raise InputError(f"{self.source}: no {pattern} file in this folder or below it")
        return found

    def below_source(self, path: Path) -> str:
        """The part of a label file's path that belongs to the dataset, not to where it was put."""
        return path.name if path == self.source else path.relative_to(self.source).as_posix()


@dataclass(slots=True)
class Row:
    """One labelled frame. An empty `video` or `split` means that the source does not say."""

    path: Path
    labels: list[str]
    video: str = ""
    split: str = ""
    number: int | None = None


@dataclass
class Dataset:
    """A reader's result: class names in the source's order, rows, and what to tell the user."""

    names: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def is_hidden(name: str) -> bool:
    """Archives made on a Mac carry a shadow of each file, with the same suffix."""
    return name.startswith(".") or name == "__MACOSX"


def read_json(path: Path) -> Any:
    try:
        return json.loads("".join(text_lines(path)))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, row {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise InputError(f"{path}: the JSON is nested too deeply") from None
