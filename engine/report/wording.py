"""How names, numbers and lists are written, the same in the page, the tables and the figures."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from endoshot.engine.metrics import METRIC_TABLE
from endoshot.engine.report.statistics import Estimate, is_inside

METRIC_TITLES = {name: metric.title for name, metric in METRIC_TABLE.items()}
MINUS = "\N{MINUS SIGN}"


def percent(fraction: float, signed: bool = False) -> str:
    rounded = round(fraction * 100, 1)
    sign = MINUS if rounded < 0 else "+" if signed and rounded else ""
    return f"{sign}{abs(rounded):.1f}"


def spread(result: Estimate) -> str:
    return "" if result.std is None else f"± {percent(result.std)}"


def interval(result: Estimate, signed: bool = False) -> str:
    if result.low is None or result.high is None:
        return "too few videos" if signed or is_inside(result.mean or 0) else "no interval"
    return f"[{percent(result.low, signed)}, {percent(result.high, signed)}]"


def p_value(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def in_a_row(titles: Sequence[str], most: int = 6) -> str:
    """Methods' titles have commas of their own."""
    return "; ".join(titles[:most]) + (f" and {len(titles) - most:,} more" if titles[most:] else "")


def without_folders(text: object, known: Iterable[str]) -> str:
    """With each absolute path cut to its last name. A folder whose name has spaces must be among the `known` paths."""
    folders = {str(one) for path in map(Path, known) if path.is_absolute() for one in path.parents[:-1]}
    starts = "|".join([*map(re.escape, sorted(folders, key=len, reverse=True)), r"/[^/\s]+"])
    return re.sub(rf"(?<![^\s='\"(+])(?:{starts})(?:/[^/\s]*[^/\s+])*/(?=\S)", "…/", str(text))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")
