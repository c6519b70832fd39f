"""The scores table: one row per frame, one column per class."""

import contextlib
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from endoshot.loaders.common.errors import InputError, refuse
from endoshot.loaders.common.files import whole_file
from endoshot.loaders.common.log import numbered_rows
from endoshot.loaders.tables.classes import Classes
from endoshot.loaders.tables.csv_io import Table, format_cell, format_row, open_table
from endoshot.loaders.tables.frames import Frames, frame_key, frame_name, read_location

COLUMNS = ("path", "frame", "seconds")
ROWS = 1024  # become Python floats at a time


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
    numbered = any(number is not None for number in numbers)
    places = [numbers] if seconds is None else [numbers, seconds.round(6).tolist()]
    places = places if numbered else []
    values = ",%.9g" * len(names) + "\n"
    with whole_file(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        file.write(format_row([*COLUMNS[: 1 + len(places)], *names]))
        starts = map(",".join, zip(*(map(format_cell, column) for column in (paths, *places)), strict=True))
        rows = (row for first in range(0, len(scores), ROWS) for row in scores[first : first + ROWS].tolist())
        for _, (start, row) in numbered_rows(zip(starts, rows, strict=True), f"Writing {path}"):
            file.write(start + values % tuple(row))


def read_written_scores(path: Path, names: Sequence[str], frames: Frames) -> np.ndarray | None:
    """The values, if the table is still what `write_scores` made of `frames`. `read_scores` reads any other."""
    numbered = frames.numbers.count(None) < len(frames)
    own = list(COLUMNS[: 1 + numbered])
    row = np.dtype([*((name, object) for name in own), ("values", float, (len(names),))])
    with contextlib.suppress(OSError, ValueError), path.open(encoding="utf-8") as file:
        if file.readline() == format_row([*own, *names]) and (first := file.readline()).strip():
            table = np.loadtxt(
                chain([first], file), row, comments=None, delimiter=",", quotechar='"', ndmin=1
            )
            numbers = [int(cell) if cell else None for cell in table["frame"]] if numbered else frames.numbers
            is_same = (table["path"].tolist(), numbers) == (frames.paths, frames.numbers)
            return table["values"] if is_same and np.isfinite(table["values"]).all() else None
    return None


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
    # Where commas do not separate cells, a spreadsheet uses them as the decimal mark.
    plain = text if table.delimiter == "," else text.replace(",", ".")
    try:
        value = float(plain.replace("\u2212", "-"))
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
