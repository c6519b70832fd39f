"""The sheets of an Excel workbook as rows of text, through openpyxl."""

import contextlib
import datetime
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from endoshot.loaders.common.errors import InputError

WORKBOOKS = (".xlsx", ".xlsm")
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
    """From row 1, each up to its last cell. A formula gives its saved result."""
    with _open(path) as book:
        book[name].reset_dimensions()  # some programs state too few rows
        for row in book[name].iter_rows():
            yield [_text(cell.value, cell.number_format or "") for cell in row]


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
