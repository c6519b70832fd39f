"""CheXpert: a table for each split, whose findings are 1, 0, -1 for uncertain, or blank for not mentioned."""

import re
from dataclasses import replace

from endoshot.loaders.importers.formats.any_table import by_path
from endoshot.loaders.importers.matching.naming import split_named
from endoshot.loaders.importers.reading import Columns, Dataset, Request
from endoshot.loaders.tables.csv_io import open_table, plain_name

COLUMNS = Columns(path="Path", blank="absent", minus_one="absent")
HEADER = r"(?i)Frontal/Lateral|Enlarged.?Cardiomediastinum"
NO_CLASS = ("Sex", "Age", "Frontal/Lateral", "AP/PA", "No Finding")


def read(request: Request) -> Dataset:
    """Read `train.csv` and `valid.csv`, or one table. The patient stands in for the video."""
    files = request.label_files("*.csv")
    files = [f for f in files if split_named(plain_name(f).stem.removesuffix("_labels"))] or files
    tables = [open_table(file, ["Path", *NO_CLASS]) for file in files]
    columns = replace(COLUMNS, split="split" if tables[0].has("split") else None)
    return by_path(request, tables, columns, NO_CLASS, _patient)


def _patient(path: str) -> str:
    return match[0] if (match := re.search(r"patient[0-9]+", path)) else ""
