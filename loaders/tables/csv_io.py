"""The one reader and the one writer of tables. Reads them as spreadsheets save them; writes no formula."""

import bz2
import contextlib
import csv
import functools
import gzip
import itertools
import lzma
import math
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.common.files import whole_file
from endoshot.loaders.common.log import numbered_rows
from endoshot.loaders.tables.workbook import NO_RESULT, WORKBOOKS, is_workbook, sheet_names, sheet_rows

MAX_BYTES = 2**30
MAX_ROWS = 10_000_000
HEADER_SEARCH_ROWS = 50
DELIMITERS = ",;\t"

# A leading apostrophe makes a spreadsheet show a cell as text. Text that already starts with apostrophes
# before a formula gets one more, so that taking one off is always right.
FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")
NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?")
PLAIN = re.compile(r'[\w/][^",;\t\r\n]*|')  # most cells, which need neither an apostrophe nor quotes
NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')
# Three zeros are left out: 1.000 is a thousand in much of the world.
WHOLE_NUMBER = re.compile(r"([0-9]{1,12})(?:[.,]00?)?|[1-9]e\+0[0-9]")
FLAG = re.compile(r"([01])(?:[.,]0+)?(?:[eE]\+?0+)?")
FLAG_WORDS = {"0": False, "1": True, "false": False, "true": True, "no": False, "yes": True}
OPENERS: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
PACKERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": lambda raw: gzip.GzipFile("", "wb", fileobj=raw, mtime=0),  # equal tables give equal files
    ".bz2": functools.partial(bz2.open, mode="wb"),
    ".xz": functools.partial(lzma.open, mode="wb"),
}
ARCHIVES, OTHER_WORKBOOKS = (".zip", ".7z", ".zst", ".rar", ".tgz", ".tar"), (".xls", ".xlsb", ".ods")
NAMED_ROWS = 8
SAVE_IT = "a formula has no saved result; open the workbook in Excel, and save it"


def name_key(name: str) -> str:
    """A name without what people vary freely: case, spaces, hyphens, underscores, how accents are stored."""
    return re.sub(r"[\s_\-\u2010-\u2015\u200b\ufeff]", "", unicodedata.normalize("NFKC", name).casefold())


def parse_flag(text: str) -> bool | None:
    """Read 0/1, also when written 1.0, TRUE or yes. None if it is neither."""
    flag = FLAG_WORDS.get(text.lower())
    if flag is None and (match := FLAG.fullmatch(text)):
        return match[1] == "1"
    return flag


def parse_whole_number(text: str) -> int | None:
    """Read 25, 025, 25.0 or R's 1e+05. None if it is negative, fractional or no number."""
    if match := WHOLE_NUMBER.fullmatch(text):
        return int(match[1] or float(text))
    return None


def plain_name(path: Path) -> Path:
    """Without the ending of a compression that `text_lines` reads."""
    return path.with_suffix("") if path.suffix.lower() in OPENERS else path


def text_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file within the size limits, with their endings. It may be .gz, .bz2 or .xz."""
    if not path.is_file():
        raise InputError(f"{path}: {'is not a file' if path.exists() else 'no such file'}")
    if plain_name(path).suffix.lower() in ARCHIVES:
        raise InputError(f"{path}: is compressed in a way that we do not read; unpack it")
    if path.suffix.lower() in OTHER_WORKBOOKS:
        raise InputError(f'{path}: is a workbook that we do not read; save it as .xlsx or "CSV UTF-8"')
    size, opener = path.stat().st_size, OPENERS.get(path.suffix.lower(), open)
    if size > MAX_BYTES:
        raise InputError(f"{path}: {size:,} bytes; the limit is {MAX_BYTES:,}")
    try:
        if size > MAX_ROWS or opener is not open:
            with opener(path, "rb") as raw:
                _check_size(path, raw)
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            yield from file
    except UnicodeDecodeError:
        with opener(path, "rt", encoding="utf-8", errors="replace") as file:
            row = next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)
        advice = "; if it is compressed, give it the ending .gz" if row == 1 else ""
        raise InputError(
            f'{path}, row {row}: not UTF-8 text; save it as UTF-8 (in a spreadsheet, as "CSV UTF-8"){advice}'
        ) from None
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise InputError(f"{path}: not a whole {path.suffix} file ({error})") from None


def _check_size(path: Path, raw: IO[bytes]) -> None:
    size = rows = 0
    for block in iter(lambda: raw.read(2**20), b""):
        size, rows = size + len(block), rows + block.count(b"\n")
        if rows > MAX_ROWS:
            raise InputError(f"{path}: more rows than the limit of {MAX_ROWS:,}")
        if size > MAX_BYTES:
            raise InputError(f"{path}: unpacks to more than the limit of {MAX_BYTES:,} bytes")


@dataclass
class Table:
    """A table's header. `rows` streams the rest; `problems` gathers what is wrong, for one message."""

    path: Path
    delimiter: str
    header: list[str]
    header_row: int
    sheet: str = ""  # of a workbook
    is_one_of_many: bool = False  # sheets

    def __post_init__(self) -> None:
        self.complaints = 0
        self._needed: set[int] = set()
        self._kinds: dict[str, tuple[str, list[int]]] = {}  # the first cause of each kind, and all its rows
        self._columns: dict[str, list[int]] = {}
        if NO_RESULT in self.header:
            self.complain(self.header_row, SAVE_IT)
        for index, name in enumerate(self.header):
            self._columns.setdefault(name_key(name), []).append(index)

    @property
    def where(self) -> str:
        return f"{self.path}, sheet {self.sheet}" if self.is_one_of_many else str(self.path)

    @property
    def title(self) -> str:
        """What it is called: by its file, unless that has several tables."""
        return self.sheet if self.is_one_of_many else plain_name(self.path).stem

    def complain(self, row: int, cause: str, kind: str = "") -> None:
        """Rows with the same cause, or the same `kind` of one, share a problem, which counts them."""
        self.complaints += 1
        self._kinds.setdefault(kind or cause, (cause, []))[1].append(row)

    @property
    def problems(self) -> list[str]:
        problems = []
        for cause, (first, *others) in self._kinds.values():
            named = [f"row {row}" for row in others[:NAMED_ROWS]] + (["..."] if others[NAMED_ROWS:] else [])
            more = f" (also in {len(others):,} more: {', '.join(named)})" if others else ""
            problems.append(f"{self.where}, row {first}: {cause}{more}")
        return problems

    def has(self, name: str) -> bool:
        return bool(self._columns.get(name_key(name)))

    def free(self, names: Iterable[str], taken: Iterable[str]) -> list[str]:
        """Those of `names` that it has, and that are not `taken` in any spelling."""
        keys = set(map(name_key, taken))
        return [name for name in names if self.has(name) and name_key(name) not in keys]

    def first_of(self, names: Sequence[str]) -> str:
        """The first that it has, or else the first."""
        return next(filter(self.has, names), names[0])

    def column(self, name: str, required: bool = True) -> int:
        """The index of the column called `name`. A repeated or, if required, missing one is a problem.

        A missing column reads as empty: its index is that of the empty cell with which `rows` ends each row.
        """
        found = self._columns.get(name_key(name), [])
        if len(found) > 1:
            self.complain(self.header_row, f"{len(found)} columns are called {name!r}")
        if not found and required:
            header = listed(own[:40] for own in self.header)
            self.complain(self.header_row, f"no column {name!r} (the header has {header})")
        self._needed.update(found)
        return found[0] if found else len(self.header)

    def claim_class_columns(self, names: Sequence[str], own: Sequence[str]) -> list[int]:
        """One column per class. A class named like one of the table's `own` columns takes the last such."""
        indices = []
        for name in names:
            found = self._columns.get(name_key(name), [])
            indices.append(found.pop() if found and name_key(name) in own else self.column(name))
        self._needed.update(indices)
        return indices

    def cells_of(self, name: str) -> Iterator[tuple[int, str]]:
        """A look at one column, which leaves no complaint."""
        own = replace(self)
        at = own.column(name)
        return ((number, cells[at]) for number, cells in own.rows())

    def rows(self, may_end_early: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Each row below the header that is not empty: its number in a spreadsheet and its trimmed cells.

        A row that ends before a column that was asked for may have been cut, so it is a problem unless `may_end_early`.
        """
        width, last = len(self.header), -1 if may_end_early or self.sheet else max(self._needed, default=-1)
        lines, number = _lines(self.path, self.sheet), 0
        try:
            for number, raw in numbered_rows(_records(lines, self.delimiter), f"Reading {self.path}"):
                cells = _clean(raw)
                if number <= self.header_row or not any(cells) or cells[:width] == self.header:
                    continue
                if self.sheet and NO_RESULT in (cells[at] for at in self._needed if at < len(cells)):
                    self.complain(number, SAVE_IT)
                elif len(cells) == width or self._may_differ(number, cells, last):
                    cells += [""] * (width + 1 - len(cells))
                    yield number, cells
        except csv.Error:
            limit = csv.field_size_limit()
            self.complain(number + 1, f"a quote is never closed, or a cell is over {limit:,} characters")

    def _may_differ(self, row: int, cells: list[str], last: int) -> bool:
        """Whether a row of another width than the header's, with `last` as its last needed column, can be read."""
        width, complaints = len(self.header), self.complaints
        is_long = any(cells[width:])
        if not self.header_row and (len(cells) < width or is_long):
            self.complain(
                row, f"has {len(cells)} cells; this format has {width} numbers a row, and no header"
            )
        elif is_long:
            advice = f"put quotes around text that contains {self.delimiter!r}"
            self.complain(row, f"more cells than the header's {width}; {advice}")
        elif len(cells) <= last:
            cause = f"has {len(cells)} of the header's {width} cells, and none for {self.header[last]!r}"
            self.complain(row, f"{cause}; an empty cell needs its {self.delimiter!r} too", "short row")
        return self.complaints == complaints


def open_table(path: Path, expected: Sequence[str]) -> Table:
    """Find the header near the top. It has the first of the `expected` columns, and as many others as may be."""
    found, _ = _headers(path, expected, expected[:1])
    ranks = [(table.has(expected[0]), count > 1) for count, table in found]
    table, *others = (table for (_, table), rank in zip(found, ranks, strict=True) if rank == max(ranks))
    if others:
        raise InputError(
            f"{path}: the sheets {table.sheet} and {others[0].sheet} both hold such a table; keep one"
        )
    return table


def open_tables(path: Path, expected: Sequence[str], keys: Sequence[str]) -> tuple[list[Table], list[str]]:
    """A text file's table, or those sheets of a workbook that show most columns; and the other filled sheets."""
    found, sheets = _headers(path, expected, keys)
    most = max(count for count, _ in found)
    best = {table.sheet: table for count, table in found if count == most}
    tables = [replace(table, is_one_of_many=len(best) > 1) for table in best.values()]
    return tables, [sheet for sheet in sheets if sheet not in best]


def _headers(
    path: Path, expected: Sequence[str], keys: Sequence[str]
) -> tuple[list[tuple[int, Table]], list[str]]:
    """For each sheet, the row and delimiter that show most `expected` columns, with that count; and all filled sheets.

    A row with one of the `keys` and another column is no title, unless the fuller header is the very next row.
    """
    tops, wanted = _tops(path), {name_key(name) for name in expected}
    best: dict[str, tuple[int, Table]] = {}
    for (sheet, top), delimiter in itertools.product(tops.items(), DELIMITERS):
        # `rows` reports such an error, if it is still there with the right delimiter.
        with contextlib.suppress(csv.Error):
            for number, header in enumerate(map(_clean, _records(top, delimiter)), 1):
                most, table = best.get(sheet, (0, None))
                if table and most > 1 and any(map(table.has, keys)) and number > table.header_row + 1:
                    break
                if (count := len(wanted.intersection(map(name_key, header)))) > most:
                    while not header[-1]:
                        header.pop()
                    best[sheet] = count, Table(path, delimiter, header, number, sheet)
    if not best:
        first = next(iter(tops.values()))[0].strip()[:80]
        raise InputError(
            f"{path}: no header with the columns {listed(expected)}, separated by commas, semicolons or "
            f"tabs, in the first {HEADER_SEARCH_ROWS} rows of UTF-8 text; row 1 is {first!r}"
        )
    return list(best.values()), list(tops)


def open_bare_table(path: Path, header: Sequence[str]) -> Table:
    """A table of numbers without a header row, whose columns are `header`."""
    sheet, top = next(iter(_tops(path).items()))
    return Table(path, next((mark for mark in "\t;" if mark in "".join(top)), ","), list(header), 0, sheet)


def _tops(path: Path) -> dict[str, list[str]]:
    """The first lines of each sheet that has any. A text file is one sheet without a name."""
    sheets = sheet_names(path, MAX_BYTES) if is_workbook(path) else [""]
    tops = {sheet: list(itertools.islice(_lines(path, sheet), HEADER_SEARCH_ROWS)) for sheet in sheets}
    if not (filled := {sheet: top for sheet, top in tops.items() if "".join(top).strip(", \t\r\n")}):
        raise InputError(f"{path}: the table is empty")
    return filled


def _lines(path: Path, sheet: str) -> Iterator[str]:
    return map(format_row, itertools.islice(sheet_rows(path, sheet), MAX_ROWS)) if sheet else text_lines(path)


def _records(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """A record of several lines is read strictly too, as a quote that was left open swallows rows without a word."""
    reader = functools.partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    own: list[str] = []

    def noted() -> Iterator[str]:
        for line in itertools.chain(lines, ["\n"]):  # so that this holds for the last row too
            own.append(line)
            yield line

    for record in reader(noted()):
        yield next(reader(own, strict=True)) if len(own) > 1 else record
        own.clear()


def _clean(raw: list[str]) -> list[str]:
    cells = list(map(str.strip, raw))
    if "'" in "".join(cells):
        return [cell[1:].strip() if cell[:1] == "'" and FORMULA.match(cell) else cell for cell in cells]
    return cells


def format_cell(value: object) -> str:
    """One CSV cell. None and NaN are empty, and text that a spreadsheet would run is marked as text."""
    if type(value) is str and PLAIN.fullmatch(value):
        return value
    if type(value) is int:
        return str(value)
    if value is None or (isinstance(value, float | np.floating) and math.isnan(value)):
        return ""
    text = str(value)
    if FORMULA.match(text) and not isinstance(value, float | np.floating) and not NUMBER.fullmatch(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if NEEDS_QUOTES.search(text) else text


def format_row(cells: Iterable[object]) -> str:
    return ",".join(map(format_cell, cells)) + "\n"


def format_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """A table as CSV text."""
    return format_row(header) + "".join(map(format_row, rows))


def check_table_name(path: Path) -> None:
    """Refuse to write CSV under an ending that every reader takes for something else."""
    if plain_name(path).suffix.lower() in (*ARCHIVES, *WORKBOOKS, *OTHER_WORKBOOKS):
        raise InputError(f"{path}: a table is written as CSV; end its name in .csv or .csv.gz")


@contextlib.contextmanager
def table_output(path: Path) -> Iterator[IO[bytes]]:
    """A file that appears whole or not at all, compressed if its ending says so."""
    check_table_name(path)
    packer = PACKERS.get(path.suffix.lower(), contextlib.nullcontext)
    with whole_file(path) as partial, partial.open("wb") as raw, packer(raw) as file:
        yield file


def write_table(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    with table_output(path) as file:
        file.writelines(format_row(row).encode() for row in itertools.chain([header], rows))
