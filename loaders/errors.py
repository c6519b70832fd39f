"""The one error that stands for a mistake in what the user gave us."""

from collections.abc import Iterable, Sequence

LISTED_PROBLEMS = 200
LISTED = 12


class InputError(ValueError):
    """Bad input. The message names the file, the row and the cause; the command exits with status 2."""


def refuse(problems: Sequence[str]) -> None:
    """Raise one InputError that lists all the problems, if there are any."""
    if len(problems) == 1:
        raise InputError(problems[0])
    if problems:
        lines = [f"{len(problems)} problems:", *problems[:LISTED_PROBLEMS]]
        if len(problems) > LISTED_PROBLEMS:
            lines.append(f"and {len(problems) - LISTED_PROBLEMS} more")
        raise InputError("\n  ".join(lines))


def listed(items: Iterable[object], most: int = LISTED) -> str:
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")
