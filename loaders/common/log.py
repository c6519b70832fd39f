"""Progress and warnings. They go to the logger `endoshot`, which prints them on standard error."""

import io
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

LINE_SECONDS = 15.0  # between lines of progress, where there is no terminal for a bar
FIRST_LINE_SECONDS = 2.0
LINE_ROWS = 400_000  # of a table, which take about that long
Row = TypeVar("Row")
Note = Callable[[str], None]
"""Takes a warning that is to be stored, with a run or a cache, as well as logged."""


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # `endoshot --help` imports this module

        tqdm.write(self.format(record), file=sys.stderr)


log = logging.getLogger("endoshot")
log.setLevel(log.level or logging.INFO)
log.addHandler(_AboveBars())
log.propagate = False  # or a program that sets up logging would get each line twice


@contextmanager
def quiet(on: bool) -> Iterator[None]:
    """Meanwhile, log only warnings."""
    before = log.level
    if on:
        log.setLevel(max(before, logging.WARNING))
    try:
        yield
    finally:
        log.setLevel(before)


def noting(notices: list[str]) -> Note:
    def note(notice: str) -> None:
        log.warning(notice)
        notices.append(notice)

    return note


@contextmanager
def diverted(notify: Callable[[str], None]) -> Iterator[None]:
    """Meanwhile, `notify` gets each message in place of the log."""

    def divert(record: logging.LogRecord) -> bool:
        notify(record.getMessage())
        return False

    log.addFilter(divert)
    try:
        yield
    finally:
        log.removeFilter(divert)


def numbered_rows(rows: Iterable[Row], doing: str) -> Iterator[tuple[int, Row]]:
    """`enumerate` from 1, with a line of progress now and then. A table's length is not known before it is read."""
    for number, row in enumerate(rows, 1):
        if not number % LINE_ROWS:
            log.info(f"{doing}, row {number:,}")
        yield number, row


def progress(done: str, total: int, unit: str) -> Any:
    """A tqdm bar such as "Decoded 5 of 9 frames". Without a terminal it logs a line now and then."""
    from tqdm import tqdm

    class Lines(tqdm):
        monitor_interval = 0  # no thread that outlives the bar

        def refresh(self, *unused: object, **options: object) -> None:
            log.info(str(self))  # outside tqdm's lock, which the log's handler takes after its own
            self.mininterval = LINE_SECONDS

    text = f"{done} {{n:,}} of {{total:,}} {unit}, {{rate_noinv_fmt}}, {{remaining}} left"
    how: dict[str, Any] = {"total": total, "unit": "", "miniters": 1, "leave": False}
    if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        return tqdm(bar_format=text + " |{bar}|", **how)
    first = min(FIRST_LINE_SECONDS, LINE_SECONDS)
    return Lines(bar_format=text, file=io.StringIO(), delay=first, mininterval=first, **how)
