"""The scores table: one row per frame, one column per class."""

import contextlib
import functools
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from endoshot import _native
from endoshot.loaders.common.errors import InputError, refuse
from endoshot.loaders.common.log import progress
from endoshot.loaders.tables.classes import Classes
from endoshot.loaders.tables.csv_io import Table, format_cell, format_row, open_table, table_output
from endoshot.loaders.tables.frames import Frames, frame_key, frame_name, read_location

COLUMNS = ("path", "frame", "seconds")
ROWS = 1 << 14  # are written at a time


@dataclass(eq=False)
class Scores:
    """A model's scores. `table` and `lines` serve messages only."""

    paths: list[str]
    numbers: list[int | None]
    values: np.ndarray  # float64 [frames, classes], in the classes table's order
    table: Path
    lines: list[int]

    def where(self, i: int) -> str:
        """Row i's place, to begin a message with."""
        return f"{self.table}, row {self.lines[i]}"


def write_scores(
    path: Path,
    paths: Sequence[str],
    numbers: Sequence[int | None],
    names: Sequence[str],
    scores: np.ndarray,
    seconds: np.ndarray | None = None,
) -> None:
    """Write `path`, `frame` if any row is in a video, any `seconds`, and the scores with every digit of a float32."""
    if scores.shape != (len(paths), len(names)):
        raise ValueError(f"scores of shape {scores.shape} for {len(paths)} frames and {len(names)} classes")
    times = None if seconds is None else tuple(seconds.round(6).tolist())
    header, starts = _before_scores(tuple(paths), tuple(numbers), times)
    with table_output(path) as file, progress("Wrote", len(paths), "rows of scores") as bar:
        file.write(format_row([*header, *names]).encode())
        for first, own in zip(range(0, len(scores), ROWS), starts, strict=True):
            rows = np.ascontiguousarray(scores[first : first + ROWS], np.float64)
            file.write(_native.format_score_rows(own, rows))
            bar.update(len(rows))


def read_written_scores(path: Path, names: Sequence[str], frames: Frames) -> np.ndarray | None:
    """The values, if the table is still what `write_scores` made of `frames`. `read_scores` reads any other."""
    header, starts = _before_scores(tuple(frames.paths), tuple(frames.numbers), None)
    values = np.empty((len(frames), len(names)))
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.readline() == format_row([*header, *names]).encode():
            is_same = _native.parse_score_rows(b"".join(starts), file.read(), values)
            return values if is_same and np.isfinite(values).all() else None
    return None


@functools.lru_cache(2)  # all replicates have the same test frames, and the same validation frames
def _before_scores(
    paths: tuple[str, ...], numbers: tuple[int | None, ...], seconds: tuple[float, ...] | None
) -> tuple[Sequence[str], list[bytes]]:
    """The columns before the scores, and their cells for ROWS rows at a time. A zero byte ends each row's."""
    columns: list[Sequence[object]] = [paths]
    if numbers.count(None) < len(numbers):
        columns += [numbers] if seconds is None else [numbers, seconds]
    rows = list(map(",".join, zip(*(map(format_cell, column) for column in columns), strict=True)))
    starts = ["\0".join([*rows[first : first + ROWS], ""]).encode() for first in range(0, len(rows), ROWS)]
    return COLUMNS[: len(columns)], starts


def read_scores(path: Path, classes: Classes) -> Scores:
    """Read any model's scores, or list all the table's problems. Other columns are ignored."""
    table = open_table(path, [*COLUMNS, *classes.names])
    columns = table.claim_class_columns(classes.names, COLUMNS)
    path_at, frame_at = table.column("path"), table.column("frame", False)
    refuse(table.problems)
    paths, numbers, lines, values = [], [], [], array("d")
    for row, cells in table.rows():
        paths.append(cells[path_at])
        numbers.append(read_location(table, row, cells[path_at], cells[frame_at]))
        lines.append(row)
        values.extend([_score(table, row, at, cells[at]) for at in columns])
    refuse(table.problems)
    if not paths:
        raise InputError(f"{path}: the table lists no frames")
    return Scores(paths, numbers, np.frombuffer(values).reshape(len(paths), -1), path, lines)


def _score(table: Table, row: int, at: int, text: str) -> float:
    try:
        value = float(text.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        cause = f"column {table.header[at]!r} holds {text!r}, not a finite number like -0.25"
        table.complain(row, cause, f"column {at}")
    return value


def match_frames(scores: Scores, frames: Frames) -> np.ndarray:
    """For each row of `scores`, its row in `frames`. Unknown and repeated frames are errors.

    A relative path counts from the frames' root, or else from the working directory, as `predict` writes it.
    """
    root, here = str(frames.root.absolute()), str(Path.cwd())
    rows = {
        frame_key(root, *frame): i for i, frame in enumerate(zip(frames.paths, frames.numbers, strict=True))
    }
    matched: dict[int, int] = {}
    problems = []
    for i, frame in enumerate(zip(scores.paths, scores.numbers, strict=True)):
        row = rows.get(frame_key(root, *frame))
        if row is None:
            row = rows.get(frame_key(here, *frame))
        if row is None:
            problems.append(f"{scores.where(i)}: {frame_name(*frame)} is not in {frames.table}")
        elif matched.setdefault(row, i) != i:
            problems.append(f"{scores.where(i)}: {frame_name(*frame)} repeats {scores.where(matched[row])}")
    refuse(problems)
    return np.fromiter(matched, np.int64, len(matched))
