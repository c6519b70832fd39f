"""The sheets of an Excel workbook as rows of text, through openpyxl."""

import contextlib
import datetime
import re
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from endoshot.loaders.common.errors import InputError

WORKBOOKS = (".xlsx", ".xlsm")
MERGED = re.compile(rb'mergeCell ref="([A-Z]+[0-9]+:[A-Z]+[0-9]+)"')
NO_RESULT = "#a formula without a saved result"
UNSOLVED = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, SyntaxError, TypeError, ValueError)


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in WORKBOOKS and path.is_file()


def sheet_names(path: Path, most_bytes: int) -> list[str]:
    """Those that are not hidden. Refuses a workbook that unpacks to more than `most_bytes`."""
    with _naming_damage(path), zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > most_bytes:
        raise InputError(f"{path}: unpacks to more than the limit of {most_bytes:,} bytes")
    with _open(path) as book:
        return [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]


def sheet_rows(path: Path, name: str) -> Iterator[list[str]]:
    """From row 1, each up to its last cell. A formula gives its saved result. A merged cell holds in all its rows."""
    from openpyxl.utils import range_boundaries

    with _open(path) as book:
        with book[name]._get_source() as source:  # openpyxl tells of neither while it streams
            xml = source.read()
        unsolved = defaultdict(list)
        for column, first, _, _ in map(range_boundaries, map(bytes.decode, UNSOLVED.findall(xml))):
            unsolved[first].append(column - 1)
        starts = defaultdict(list)
        for column, first, _, last in map(range_boundaries, map(bytes.decode, MERGED.findall(xml))):
            starts[first].append((column - 1, last))
        del xml
        merged: dict[int, tuple[str, int]] = {}  # by column, the text and its last row
        book[name].reset_dimensions()  # some programs state too few rows
        for number, row in enumerate(book[name].iter_rows(), 1):
            cells = [_text(cell.value, cell.number_format or "") for cell in row]
            for column in unsolved.get(number, ()):
                cells[column] = NO_RESULT
            for column, (text, last) in merged.items() if any(cells) else ():
                if number <= last:
                    cells += [""] * (column + 1 - len(cells))
                    cells[column] = text
            merged |= {at: ("".join(cells[at : at + 1]), last) for at, last in starts.get(number, ())}
            yield cells


def _text(value: object, number_format: str) -> str:
    """Times and padded numbers as they were typed: Excel stores a typed 1:23 as hours and minutes."""
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        clock = f"{minutes // 60:.0f}:{minutes % 60:02.0f}"
        return f"{clock}:{seconds:06.3f}" if seconds or "s" in number_format.lower() else clock
    if isinstance(value, int | float) and value % 1 == 0:
        return f"{value:.0f}".zfill(len(number_format) if re.fullmatch("0+", number_format) else 0)
    return "" if value is None else str(value)


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    import openpyxl

    with _naming_damage(path), path.open("rb") as file:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it does not keep
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        yield book


@contextlib.contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        raise InputError(f"{path}: not a whole Excel workbook, or one with a password ({error})") from None
