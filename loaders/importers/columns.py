"""Reading a label table's rows and their classes, given what its columns mean."""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from endoshot.loaders.common.errors import InputError, refuse
from endoshot.loaders.importers.label_lists import Attributes, names_in
from endoshot.loaders.importers.matching.naming import is_image, split_named
from endoshot.loaders.importers.reading import MEANINGS, ROLES, UNCLEAR, Columns, Dataset, Row
from endoshot.loaders.tables.csv_io import Table, name_key, parse_flag, parse_whole_number
from endoshot.loaders.tables.video_names import without_placeholder

EXPONENT = re.compile(r"[0-9]\.?([0-9]*)e\+?([0-9]{1,2})", re.IGNORECASE)  # as NumPy saves whole numbers
FLAG = re.compile(r"-?[01](?:\.[0-9]*)?|true|false", re.IGNORECASE)
VECTOR = re.compile(rf"(?:{FLAG.pattern})(?:\s+(?:{FLAG.pattern}))+|[01]{{3,}}", re.IGNORECASE)
ANNOTATOR = re.compile(r"(annotator|rater|reader|observer|labell?er|expert|user|worker)(id|name|email)?")


@dataclass(slots=True)
class LabelRow:
    """A row of a label table: its classes, and its cell for each of ROLES that the table has."""

    table: Table
    number: int
    cells: list[str]
    labels: list[str]
    is_skipped: bool
    """Such a row labels nothing, but still shows how far a video's labels reach."""
    path: str = ""
    frame: str = ""
    video: str = ""
    patient: str = ""
    split: str = ""
    fold: str = ""
    keep: str = "1"
    start: str = ""
    end: str = ""

    @property
    def where(self) -> str:
        return f"{self.table.where}, row {self.number}"

    def complain(self, cause: str, kind: str = "") -> None:
        self.table.complain(self.number, cause, kind)

    def as_row(self) -> Row:
        return Row(
            self.labels,
            self.video,
            self.split,
            self.fold,
            patient=self.patient,
            has_own_video=bool(self.video),
        )

    def frame_number(self, first_frame: int) -> int | None:
        """Counted from 0. None after a complaint."""
        has_all_digits = (match := EXPONENT.fullmatch(self.frame)) and len(match[1]) >= int(match[2])
        number = parse_whole_number(str(float(self.frame)) if has_all_digits else self.frame)
        if number is None:
            self.complain(f"frame {self.frame!r} is not a whole number in plain digits", "frame")
        elif number < first_frame:
            self.complain(f"frame {number}, though frames are said to count from 1")
        else:
            return number - first_frame
        return None


class LabelReader:
    """For all the tables of one dataset, which must have the same class columns."""

    def __init__(self, columns: Columns, given: Columns, dataset: Dataset, no_class: Sequence[str]) -> None:
        """What the user has `given` for unclear cells overrides the dataset's own `columns`.

        `no_class` names columns that stand for the absence of all others, or are reserved.
        """
        self._columns, self._dataset, self._no_class = columns, dataset, set(map(name_key, no_class))
        self._meanings = {kind: getattr(given, kind) or getattr(columns, kind) for kind in UNCLEAR}
        self._unclear: Counter[str] = Counter()
        self._unused: dict[str, None] = {}
        self._attributes = Attributes(given.attributes)
        self._skipped = self._not_kept = self._unlabelled = self._united = 0
        # Rows repeat a few combinations of labels, so each is parsed once.
        self._from_flags = functools.lru_cache(4096)(self._parse_flags)
        self._from_list = functools.lru_cache(4096)(self._parse_list)
        self._first_vector = ""

    def rows(self, table: Table, names_image: Callable[[str], bool] = is_image) -> Iterator[LabelRow]:
        """Those that can be read. Afterwards the dataset has the table's problems, the caller's among them."""
        self._dataset.read.add(table.path)
        yield from self._united_rows(table, names_image) if self._columns.labels else self._rows(table)
        self._dataset.problems += table.problems

    def _united_rows(self, table: Table, names_image: Callable[[str], bool]) -> Iterator[LabelRow]:
        """A frame may have a row for each label, if they are by one annotator.

        A clip's rows must agree in all other cells, as a column that we do not know could hold their times.
        """
        first_rows: dict[object, LabelRow] = {}
        people = [at for at, name in enumerate(table.header) if ANNOTATOR.fullmatch(name_key(name))]
        list_at = table.column(self._columns.labels or "", required=False)
        for row in self._rows(table):
            if row.frame or is_image(row.path) or (not self._columns.start and names_image(row.path)):
                by = [row.cells[at] for at in people]
                key = (row.path, row.frame, row.video, row.split, row.fold, row.keep, *by)
            else:
                key = (*row.cells[:list_at], *row.cells[list_at + 1 :])
            if (first := first_rows.setdefault(key, row)) is not row:
                first.labels = [*first.labels, *row.labels]
                first.is_skipped &= row.is_skipped
                self._united += 1
        return iter(first_rows.values())

    def _rows(self, table: Table) -> Iterator[LabelRow]:
        roles = {role: table.column(name) for role in ROLES if (name := getattr(self._columns, role))}
        classes = self._class_columns(table, set(roles.values()))
        refuse(table.problems)
        list_at, own_split = roles.pop("labels", None), split_named(table.sheet)
        # Label Studio exports the tasks that nobody has labelled too.
        is_studio = table.has("annotation_id") and table.has("lead_time")
        annotation_at = table.column("annotation_id") if is_studio else None
        for number, cells in table.rows():
            if annotation_at is not None and not cells[annotation_at]:
                self._unlabelled += 1
                continue
            row = LabelRow(table, number, cells, [], False, **{role: cells[at] for role, at in roles.items()})
            row.video = without_placeholder(row.video)
            complaints = table.complaints
            if (is_kept := parse_flag(row.keep)) is None:
                row.complain(f"column {self._columns.keep!r} holds {row.keep[:40]!r}, not 0 or 1", "keep")
            elif not is_kept:
                row.is_skipped, row.keep = True, "0"
                self._not_kept += 1
            elif list_at is None:
                self._label_by_flags(row, classes)
            else:
                self._label_by_list(row, cells[list_at])
            if row.split and not split_named(row.split):
                row.complain(f"unknown split {row.split!r}; use train, val or test")
            if table.complaints == complaints:
                row.split = split_named(row.split) if row.split else own_split
                yield row

    def _label_by_flags(self, row: LabelRow, classes: dict[str, int]) -> None:
        cells = tuple([row.cells[at] for at in classes.values()])
        row.labels, unclear, causes = self._from_flags(tuple(classes), cells)
        for kind, cause in causes.items():
            row.complain(cause, kind)
        if unclear:
            self._count_unclear(row, unclear)

    def _count_unclear(self, row: LabelRow, kinds: list[str]) -> None:
        self._unclear.update(kinds)
        row.is_skipped = any(self._meanings[kind] == "skip" for kind in kinds)
        self._skipped += row.is_skipped

    def _label_by_list(self, row: LabelRow, cell: str) -> None:
        if (labels := self._from_list(cell)) is None:
            return row.complain(f"{cell[:60]!r} is not a list of class names", "list")
        row.labels = labels
        if not cell and self._meanings["blank"] == "skip":
            self._count_unclear(row, ["blank"])
        if not self._first_vector and VECTOR.fullmatch(" ".join(labels)):
            self._first_vector = f"{row.where}: {cell[:60]!r}"

    def finish(self) -> None:
        """Say what was made of the unclear cells, and which columns were not used."""
        names, notes = set(self._dataset.names), self._dataset.notes
        if self._first_vector and all(VECTOR.fullmatch(name) or FLAG.fullmatch(name) for name in names):
            raise InputError(
                f"{self._first_vector} is a vector of 0 and 1, not a list of class names, and so are the other "
                f"cells of the column {self._columns.labels!r}. Give each class a 0/1 column under its name"
            )
        self._attributes.finish(f"column {self._columns.labels!r}")
        for kind, count in self._unclear.items():
            meaning, option = self._meanings[kind], kind.replace("_", "-")
            done = "leave their rows out" if meaning == "skip" else f"count as {meaning}"
            notes.append(f"{count:,} cells that are {UNCLEAR[kind]} {done} (--{option} changes that)")
        if self._skipped:
            notes.append(f"left out {self._skipped:,} rows for such cells")
        if self._not_kept:
            notes.append(f"left out {self._not_kept:,} rows whose {self._columns.keep} is 0")
        if self._unlabelled:
            notes.append(f"left out {self._unlabelled:,} tasks without an annotation")
        if self._united:
            notes.append(
                f"{self._united:,} rows add their classes to an earlier row of the same frame or clip"
            )
        if self._unused:
            notes.append(f"columns not used: {', '.join(list(self._unused)[:20])}")

    def _class_columns(self, table: Table, taken: set[int]) -> dict[str, int]:
        others = [name for at, name in enumerate(table.header) if name and at not in taken]
        names = [] if self._columns.labels else list(self._columns.classes or others)
        names = [name for name in names if name_key(name) not in self._no_class]
        keys, dataset = set(map(name_key, names)), self._dataset
        self._unused |= dict.fromkeys(name for name in others if name_key(name) not in keys | self._no_class)
        if not names and not self._columns.labels:
            table.complain(table.header_row, "no column is left for a class")
        elif names and dataset.names and keys != set(map(name_key, dataset.names)):
            first = ", ".join(dataset.names)
            table.complain(table.header_row, f"other columns than the first file's: {first}")
        dataset.names = dataset.names or names
        return {name: table.column(name) for name in names}

    def _parse_flags(
        self, names: tuple[str, ...], cells: tuple[str, ...]
    ) -> tuple[list[str], list[str], dict[str, str]]:
        """The classes, the kind of each unclear cell, and by column what is wrong."""
        labels, unclear, causes = [], [], {}
        for name, cell in zip(names, cells, strict=True):
            if (flag := parse_flag(cell)) is None:
                kind = _unclear_kind(cell)
                if meaning := self._meanings.get(kind):
                    unclear.append(kind)
                else:
                    remedy = (
                        f"say what that means with --{kind.replace('_', '-')} {'|'.join(MEANINGS)}"
                        if kind
                        else "if it is no class, name the classes with --class-columns or --list-column"
                    )
                    causes[f"{name} {kind}"] = f"column {name!r} holds {cell[:40]!r}, not 0 or 1; {remedy}"
                flag = meaning == "present"
            if flag:
                labels.append(name)
        return labels, unclear, causes

    def _parse_list(self, cell: str) -> list[str] | None:
        labels = names_in(cell, self._columns.separator, self._attributes)
        self._dataset.names += labels or ()
        return labels


def _unclear_kind(cell: str) -> str:
    try:
        value = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-") or "nan")
    except ValueError:
        return "blank" if cell == "NA" else ""
    return "blank" if math.isnan(value) else {-1: "minus_one", 0.5: "half"}.get(value, "")
