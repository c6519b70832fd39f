"""The one error that stands for a mistake in what the user gave us."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

LISTED_PROBLEMS = 200
FEW_PROBLEMS, OF_A_KIND = 60, 5
PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|\S*[\d/.]\S*""")
LISTED = 12


class InputError(ValueError):
    """Bad input. The message names the file, the row and the cause; the command exits with status 2."""


def expect(value: object, kind: Any, what: str) -> None:
    """For an argument of a Python call. `what` says what it must be."""
    if not isinstance(value, kind):
        raise InputError(f"{what}, not {type(value).__name__}")


def as_path(value: Any, name: str) -> Path:
    expect(value, str | os.PathLike, f"{name} must be a path")
    return Path(value)


def refuse(problems: Sequence[str], advice: str = "") -> None:
    """Raise one InputError for all the problems, if there are any. Of many, it shows the first few of each kind."""
    ending = advice and f"\n{advice}"
    if len(problems) == 1:
        raise InputError(problems[0] + ending)
    if problems:
        lines = list(problems) if len(problems) <= FEW_PROBLEMS else _by_kind(problems)
        if len(lines) > LISTED_PROBLEMS:
            lines[LISTED_PROBLEMS:] = ["and more"]
        raise InputError("\n  ".join([f"{len(problems):,} problems:", *lines]) + ending)


def _by_kind(problems: Sequence[str]) -> list[str]:
    """A kind is the cause at a message's end, without its names, values and numbers."""
    kinds: dict[str, list[str]] = {}
    for problem in problems:
        kinds.setdefault(PARTICULARS.sub("", problem.rpartition(": ")[2]), []).append(problem)
    lines = []
    for own in kinds.values():
        lines += own[:OF_A_KIND]
        if len(own) > OF_A_KIND:
            lines.append(f"and {len(own) - OF_A_KIND:,} more of this kind")
    return lines


def listed(items: Iterable[object], most: int = LISTED) -> str:
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def with_holders(findings: Sequence[tuple[str, Iterable[str]]]) -> Iterable[tuple[str, list[str]]]:
    """From the findings of several names: each one once, with the names that it holds for unless that is all."""
    holders: dict[str, list[str]] = {}
    for name, texts in findings:
        for text in dict.fromkeys(texts):
            holders.setdefault(text, []).append(name)
    return [(text, names if len(names) < len(findings) else []) for text, names in holders.items()]
