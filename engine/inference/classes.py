"""A model's classes, looked up by name, and tables that are put together from others."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from endoshot.engine.settings import suggestion
from endoshot.loaders.common.errors import InputError, expect
from endoshot.loaders.tables.classes import Classes, class_key


class Row(NamedTuple):
    name: str
    group: str = "s2"
    phrase: str = ""


def rows_by_key(classes: Classes) -> dict[str, Row]:
    rows = map(Row, classes.names, classes.groups, classes.phrases)
    return {class_key(row.name): row for row in rows}


def table_of(rows: Iterable[Row]) -> Classes:
    return Classes(*zip(*rows, strict=True))


def with_classes(classes: Classes, among: Classes, names: Sequence[str]) -> Classes:
    """And then those of these names that it lacks and `among` has."""
    rows, others = rows_by_key(classes), rows_by_key(among)
    more = [others[key] for key in map(class_key, names) if key in others and key not in rows]
    return table_of([*rows.values(), *more]) if more else classes


def column_of(name: str, names: Sequence[str]) -> int:
    expect(name, str, "a class's name must be text")
    keys = list(map(class_key, names))
    if class_key(name) not in keys:
        raise InputError(f"unknown class {name!r}; {suggestion(name, names)}")
    return keys.index(class_key(name))
