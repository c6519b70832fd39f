"""Join frames tables that name the same classes: python scripts/join_tables.py CLASSES OUT FRAMES...

Paths become absolute. Videos or patients of one name count as one, so their names must differ between the tables.
The column `fold` stays if all tables have it.
"""

import sys
from dataclasses import replace
from pathlib import Path

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.files import whole_file
from endoshot.loaders.tables.classes import read_classes
from endoshot.loaders.tables.csv_io import check_table_name
from endoshot.loaders.tables.frames import join_frames, read_frames, write_frames, write_warnings


def join(classes_path: Path, out: Path, *paths: Path) -> None:
    check_table_name(out)
    classes, tables = read_classes(classes_path), []
    for path in paths:
        table, folds = read_frames(path, classes), read_frames(path, classes, with_splits=False).folds
        placed = [str(table.source(row).path) for row in range(len(table))]
        tables.append(replace(table, paths=placed, folds=folds))
    if len({bool(table.folds) for table in tables}) > 1:
        print("Only some tables have the column 'fold', so it is left out.", file=sys.stderr)
    with whole_file(out) as partial:
        write_frames(partial, join_frames(tables), classes)
        if out.exists() and out.read_bytes() != partial.read_bytes():
            raise InputError(f"{out} holds another table. Name a new file as OUT, or delete it.")
    write_warnings(out, [warning for table in tables for warning in table.warnings])


if len(sys.argv) < 4:
    sys.exit(__doc__)
try:
    join(*map(Path, sys.argv[1:]))
except InputError as error:
    sys.exit(str(error))
