"""A table as the page and LaTeX show it, with the unrounded numbers behind it for CSV."""

from dataclasses import dataclass, field
from typing import NamedTuple

from endoshot.engine.report.statistics import Estimate
from endoshot.engine.report.wording import interval, percent, spread


class Cell(NamedTuple):
    """`text` and `spread` share a line with the `mark`; each of `below` gets a smaller line."""

    text: str
    spread: str = ""
    below: tuple[str, ...] = ()
    mark: str = ""
    strong: bool = False


class Row(NamedTuple):
    """`kind` is `value`, `difference`, `chance`, or `heading` for a label that spans the table."""

    label: str
    cells: tuple[Cell, ...] = ()
    kind: str = "value"


@dataclass
class Table:
    title: str
    note: str
    header: list[str]
    rows: list[Row] = field(default_factory=list)
    records: list[dict[str, object]] = field(default_factory=list)
    """The rows of the CSV file, which has a column for every key. Figures are fractions."""
    shared: int = 0
    """How many of a row's first cells each piece repeats, if the table is too wide for a page."""


def percent_cell(fraction: float | None) -> Cell:
    return Cell("" if fraction is None else percent(fraction))


def spread_cell(result: Estimate, signed: bool = False) -> Cell:
    return Cell("undefined") if result.mean is None else Cell(percent(result.mean, signed), spread(result))


def estimate_cell(result: Estimate, signed: bool = False) -> Cell:
    """Also the interval over videos, or why there is none."""
    cell = spread_cell(result, signed)
    return cell if result.mean is None else cell._replace(below=(interval(result, signed),))


def spread_record(result: Estimate) -> dict[str, object]:
    return {"replicates": result.n, "mean": result.mean, "deviation": result.std}


def estimate_record(result: Estimate, **more: object) -> dict[str, object]:
    """The interval comes twice: the second time, after `more`, under names that say what it covers."""
    low, high = result.low, result.high
    return spread_record(result) | {"low": low, "high": high, **more, "videos_low": low, "videos_high": high}
