"""The files of one replicate, and whether they are still as it left them.

outcome.json is written last, with a checksum of itself and of each other text file. Format 2 kept seal.json in their
place. Format 1 kept only the size of the scores, so `Measured.contradicts` checks them against its stored metrics.
"""

import codecs
import csv
import functools
import json
import math
import time
import zlib
from collections import namedtuple
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from endoshot.engine.settings import LOSSES
from endoshot.loaders.common.files import file_state, write_json
from endoshot.loaders.tables.csv_io import write_table

LOCK = ".lock"  # of the run folder for its own files, and of each replicate's folder
CLOCK_SECONDS = 2  # a file system's clock may be this coarse, so a younger file can change without its times
UNREADABLE = (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError)

Metrics = dict[str, dict[str, float | None]]
"""By group and then by metric; None where undefined."""

if TYPE_CHECKING:  # the columns of the losses are known only when the program runs

    class Epoch(NamedTuple):
        epoch: int
        val_macro_f1: float
        seconds: float

else:
    Epoch = namedtuple("Epoch", ("epoch", *LOSSES, "val_macro_f1", "seconds"))
    Epoch.__doc__ = (
        "One row of a replicate's history: mean losses and the validation figure. Epochs count from 1."
    )


def epoch_from(columns: Mapping[str, Any]) -> Epoch:
    """From values by name. A loss that they lack is NaN."""
    return Epoch._make([int(columns["epoch"]), *(_figure(columns.get(name)) for name in Epoch._fields[1:])])


def _figure(cell: float | str | None) -> float:
    return math.nan if cell is None or cell == "" else float(cell)


@dataclass(frozen=True)
class Outcome:
    """How a replicate ended."""

    failure: str | None = None
    best_epoch: int | None = None
    metrics: Metrics = field(default_factory=dict)
    """`Run.outcomes` works them out from the scores. Elsewhere they are only what format 1 or 2 stored."""
    checksums: dict[str, int] = field(default_factory=dict, compare=False, repr=False)
    """Of the replicate's other text files, by name. Format 1 has none."""
    exact: dict[str, int] = field(default_factory=dict, compare=False, repr=False)
    """Of their very bytes, which is far quicker to check. A harmless copy may differ in these."""

    def covers(self, path: Path) -> bool:
        """Whether the file is as the replicate left it."""
        is_exact = path.name in self.exact and _matches(path, self.exact[path.name], exact=True)
        return is_exact or _matches(path, self.checksums[path.name])

    def has_changed(self, path: Path) -> bool:
        """False for a file that has no checksum."""
        return path.name in self.checksums and not self.covers(path)


class ReplicateFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.scores, self.weights = folder / "scores.csv", folder / "weights.safetensors"
        self.checkpoint, self.lock = folder / "checkpoint.safetensors", folder / LOCK
        self.validation_scores, self.validation = folder / "validation-scores.csv", folder / "validation.json"
        self.decisions, self._seal = folder / "decisions.json", folder / "seal.json"
        self._history, self._outcome = folder / "history.csv", folder / "outcome.json"
        self.sources = folder / ".sources"  # what a pool's scores were made from

    @property
    def without_weights(self) -> tuple[Path, ...]:
        """All files of a pool's or an evaluation's replicate."""
        return self._outcome, self._seal, self.scores, self.decisions, self.sources

    def outcome(self) -> Outcome | None:
        """None unless the replicate has ended and its results are as it left them.

        Its weights and validation scores may be gone, and are checked where they are used.
        """
        try:
            outcome = self._read_outcome()
        except UNREADABLE:
            return None
        needed = outcome.checksums.keys() - {self.validation_scores.name}
        return outcome if all(outcome.covers(self.folder / name) for name in needed) else None

    def is_damaged(self) -> bool:
        """Whether the replicate once ended, but its results are lost or altered."""
        return self._outcome.exists() and self.outcome() is None

    def has_changed(self, path: Path) -> bool:
        """Of a replicate that has an outcome."""
        return self._read_outcome().has_changed(path)

    def has_valid(self, path: Path) -> bool:
        """Whether the replicate finished and left this file as it is, whatever has become of its others."""
        try:
            outcome = self._read_outcome()
            return outcome.failure is None and not outcome.has_changed(path)
        except UNREADABLE:
            return False

    def history(self) -> list[Epoch]:
        """The epochs so far; none if the replicate is damaged."""
        if self.is_damaged():
            return []
        try:
            header, *rows = csv.reader(self._history.read_text(encoding="utf-8-sig").splitlines())
            return sorted(epoch_from(dict(zip(header, row, strict=True))) for row in rows)
        except (*UNREADABLE, csv.Error):
            return []

    def write_history(self, history: list[Epoch]) -> None:
        write_table(self._history, Epoch._fields, history)

    def reopen(self) -> None:
        self._outcome.unlink(missing_ok=True)  # first, as without the seal it would pass for format 1's
        self._seal.unlink(missing_ok=True)

    def conclude(self, best_epoch: int | None = None, failure: str | None = None) -> None:
        """Mark the replicate as ended, once all its other files are written. Its checkpoint then goes."""
        covered = self.scores, self.validation_scores, self.validation, self.decisions, self._history
        checksums = {path.name: _digest(path).checksum for path in covered if path.exists()}
        exact = {name: _digest(self.folder / name, exact=True).checksum for name in checksums}
        content = {"failure": failure, "best_epoch": best_epoch, "checksums": checksums, "exact": exact}
        write_json(self._outcome, content | {"checksum": zlib.crc32(json.dumps(content).encode())})
        self.checkpoint.unlink(missing_ok=True)

    def _read_outcome(self) -> Outcome:
        """Raises one of UNREADABLE unless outcome.json is there and valid."""
        content = json.loads(self._outcome.read_bytes())
        if "checksum" in content:
            is_valid = content.pop("checksum") == zlib.crc32(json.dumps(content).encode())
            checksums = content.pop("checksums")
        elif self._seal.exists():
            seal = json.loads(self._seal.read_bytes())
            checksums = {name: table["rows"] for name, table in seal["tables"].items()}
            checksums |= {
                name: zlib.crc32(_plain(name, text.encode())) for name, text in seal["copies"].items()
            }
            is_valid = _matches(self._outcome, checksums.pop(self._outcome.name))
            del content["sizes"]
        else:
            checksums, sizes = {}, content.pop("sizes")
            is_valid = content["failure"] is not None or _digest(self.scores).size == sizes[self.scores.name]
        if not is_valid:
            raise ValueError(f"{self.folder} is damaged")
        return Outcome(**content, checksums=checksums)


def _plain(name: str, content: bytes) -> bytes:
    """Without what a copy may change harmlessly: the line ends, and the order of a table's rows."""
    lines = list(filter(None, content.removeprefix(codecs.BOM_UTF8).splitlines()))
    if name.endswith(".csv"):
        lines.sort()
    return b"\n".join([*lines, b""])


class _Digest(NamedTuple):
    checksum: int
    size: int
    """Zeroed bytes do not count."""


def _digest(path: Path, exact: bool = False) -> _Digest:
    """Cached, as a report asks about each replicate several times, and its scores may take many megabytes."""
    is_settled = time.time() - path.stat().st_ctime > CLOCK_SECONDS
    read = _read_digest if is_settled else _read_digest.__wrapped__
    return read(path.absolute(), file_state(path), exact)


@functools.lru_cache(1 << 14)
def _read_digest(path: Path, state: bytes, exact: bool) -> _Digest:
    content = path.read_bytes() if exact else _plain(path.name, path.read_bytes())
    return _Digest(zlib.crc32(content), len(content) - content.count(0))


def _matches(path: Path, checksum: int, exact: bool = False) -> bool:
    try:
        return _digest(path, exact).checksum == checksum
    except FileNotFoundError:
        return False
