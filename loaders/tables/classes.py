"""The classes table: each class's name, group and sentence."""

from dataclasses import dataclass
from pathlib import Path

from endoshot.loaders.common.errors import InputError, refuse
from endoshot.loaders.tables.csv_io import name_key, open_table, write_table

GROUPS = ("seen", "s1", "s2")
GROUP_KEYS = {"seen": "seen", "s1": "s1", "s2": "s2", "s1uc": "s1", "s2uc": "s2"}
MAX_CLASSES, MAX_SENTENCES = 1024, 16_384
ANOTHER_ROW = "a further row for a class needs the same group and another sentence"
COLUMNS = ("name", "group", "phrase")
PHRASE_COLUMNS = ("phrase", "phrases", "sentence", "sentences")
BETWEEN_SENTENCES = "\N{PARAGRAPH SEPARATOR}"  # white space, so no cell holds it once it is read


@dataclass(frozen=True)
class Classes:
    """The classes in table order, which is the order of every class axis."""

    names: tuple[str, ...]
    groups: tuple[str, ...]
    phrases: tuple[str, ...]
    """Each holds all of a class's `sentences`."""


def sentences(phrase: str) -> list[str]:
    return [sentence.strip() for sentence in phrase.split(BETWEEN_SENTENCES)]


def class_key(name: str) -> str:
    """What is left of a class name without case, spaces, hyphens and underscores. Equal keys, same class."""
    return name_key(name)


def parse_group(text: str) -> str | None:
    """One of GROUPS, also from the paper's S1-UC and S2-UC; None for anything else."""
    return GROUP_KEYS.get(name_key(text))


def read_classes(path: Path, need_groups: bool = True) -> Classes:
    """Read a classes table, or list all its problems. Without `need_groups`, no group means `s2`.

    A row that repeats a class's name and group with another sentence adds that sentence to it.
    """
    table = open_table(path, COLUMNS)
    phrase_at = table.column(table.first_of(PHRASE_COLUMNS), False)
    columns = table.column("name"), table.column("group", need_groups), phrase_at
    refuse(table.problems)
    found: dict[str, tuple[str, str, str]] = {}
    first_rows: dict[str, int] = {}
    for count, (row, cells) in enumerate(table.rows(may_end_early=True)):
        if count == MAX_SENTENCES:
            raise InputError(f"{path}, row {row}: more sentences than the limit of {MAX_SENTENCES:,}")
        name, group_text, phrase = (" ".join(cells[at].split()) for at in columns)
        key = class_key(name)
        if key and key in found:
            first_name, first_group, earlier = found[key]
            same_group = not group_text or parse_group(group_text) == first_group
            if same_group and earlier and phrase and phrase not in sentences(earlier):
                found[key] = first_name, first_group, earlier + BETWEEN_SENTENCES + phrase
                continue
        elif len(found) == MAX_CLASSES:
            raise InputError(f"{path}, row {row}: more classes than the limit of {MAX_CLASSES:,}")
        if not key:
            table.complain(row, "the class has no name")
        elif min(name) < " ":
            table.complain(row, f"the name {name!r} contains a control character")
        elif "|" in name:
            table.complain(row, f"the name {name!r} contains '|', which separates labels")
        elif first_rows.setdefault(key, row) != row:
            table.complain(row, f"{name!r} is the same class as row {first_rows[key]}; {ANOTHER_ROW}")
        group = parse_group(group_text) if group_text or need_groups else "s2"
        if group is None:
            cause = f"unknown group {group_text!r}" if group_text else "no group"
            table.complain(row, f"{cause} for {name!r}; use seen, s1 or s2")
        found.setdefault(key, (name, group or "", phrase))
    refuse(table.problems)
    if not found:
        raise InputError(f"{path}: the table lists no classes")
    return Classes(*zip(*found.values(), strict=True))


def write_classes(path: Path, classes: Classes) -> None:
    """Write a table that `read_classes` reads back."""
    rows = zip(classes.names, classes.groups, classes.phrases, strict=True)
    cells = [(name, group, one) for name, group, phrase in rows for one in sentences(phrase)]
    write_table(path, COLUMNS, cells)
