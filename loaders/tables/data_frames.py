"""Tables that a Python call gets as pandas DataFrames. They are saved, and then read as any other table is."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.files import cache_dir, write_text
from endoshot.loaders.tables.classes import PHRASE_COLUMNS
from endoshot.loaders.tables.csv_io import format_table, name_key

TableLike = Path | str | Any
"""A file or a DataFrame."""


def is_data_frame(value: object) -> bool:
    return hasattr(value, "itertuples")


def table_file(table: TableLike) -> Path:
    """A DataFrame's file stays in the cache, so that the command which a run records can be repeated."""
    if isinstance(table, str | os.PathLike):
        return Path(table)
    if not is_data_frame(table):
        raise InputError(f"a table must be a path or a pandas DataFrame, not {type(table).__name__}")
    table = table.reset_index([name for name in table.index.names if name not in (None, *table.columns)])
    columns = {name_key(str(name)): name for name in table.columns}
    for key in columns.keys() & PHRASE_COLUMNS if "path" not in columns else ():
        table = table.explode(columns[key])  # a row for each of a class's sentences
    rows = table.astype(object).where(table.notna(), None).itertuples(index=False)
    text = format_table(list(table.columns), (map(_cell, row) for row in rows))
    path = cache_dir("tables") / f"DataFrame-{hashlib.sha256(text.encode()).hexdigest()[:16]}.csv"
    write_text(path, text)
    return path


def table_root(path: Path) -> Path:
    """What a table's relative paths start from: its folder, or for a DataFrame the working directory."""
    return Path.cwd() if path.match("tables/DataFrame-*.csv") else path.parent


def _cell(value: Any) -> object:
    if (
        isinstance(value, str | bytes | Mapping)
        or not hasattr(value, "__iter__")
        or not getattr(value, "ndim", 1)
    ):
        return value
    import pandas

    return "|".join(str(one) for one in value if pandas.isna(one) is not True)
