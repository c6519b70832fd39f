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


def estimate_cell(result: Estimate, signed: bool = False) -> Cell:
    if result.mean is None:
        return Cell("undefined")
    below = interval(result, signed)
    return Cell(percent(result.mean, signed), spread(result), (below,) if below else ())


def estimate_record(result: Estimate) -> dict[str, object]:
    return {
        "replicates": result.n,
        "mean": result.mean,
        "deviation": result.deviation,
        "low": result.low,
        "high": result.high,
    }


def videos_line(wide: Estimate, signed: bool = False) -> str:
    return f"videos {interval(wide, signed)}" if wide.low is not None else "too few videos"


def videos_record(wide: Estimate) -> dict[str, object]:
    return {"videos_low": wide.low, "videos_high": wide.high}
