"""Which format a dataset has, from the names of its files and a look into the first few."""

import contextlib
import functools
import itertools
import re
from collections import defaultdict
from pathlib import Path

from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.common.folders import files_below
from endoshot.loaders.importers.formats import any_table, coco, yolo
from endoshot.loaders.importers.formats.class_folders import class_folders
from endoshot.loaders.importers.matching.naming import VIDEO
from endoshot.loaders.importers.matching.recordings import CASE
from endoshot.loaders.importers.registry import FORMATS, Format
from endoshot.loaders.tables.csv_io import plain_name, text_lines
from endoshot.loaders.tables.workbook import is_workbook

LOOKED_AT = 8  # files of each ending


def recognise(source: Path) -> str:
    """The one format that fits. Raises InputError with the candidates if that is not one."""
    files = files_below(source)
    by_ending: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        by_ending[plain_name(file).suffix.lower()].append(file)

    @functools.cache
    def texts(ending: str) -> list[str]:
        one_of_each_name = {re.sub(r"[0-9]+", "", file.name): file for file in by_ending[ending]}
        return [_text(file) for file in itertools.islice(one_of_each_name.values(), LOOKED_AT)]

    def fits(format: Format) -> bool:
        if format.stem:
            return any(format.stem.fullmatch(plain_name(file).stem) for file in by_ending[format.ending])
        return bool(format.content) and any(re.search(format.content, text) for text in texts(format.ending))

    found = [name for name, format in FORMATS.items() if fits(format)]
    if any(map(yolo.names_classes, files)) and "cholect45" not in found:
        found.append("yolo")
    if "coco" in found and any(file.name == coco.ENDOSCAPES for file in files):
        found[found.index("coco")] = "endoscapes"
    tables = by_ending[".csv"] + by_ending[".tsv"] + list(filter(is_workbook, files))
    if not found and any(map(any_table.needs_no_options, tables[:LOOKED_AT])):
        found.append("table")
    if not found and not tables and _has_class_folders(source):
        found.append("folders")
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(f"{source}: could be {' or '.join(found)}; name the format")
    candidates = [f"table, for {listed((file.name for file in tables), 3)}"] if tables else []
    if any(source not in (file, file.parent) for file in files):
        candidates.append("folders, if each is a class")
    raise InputError(f"{source}: no format recognised. Candidates: {'; '.join(candidates) or 'none'}")


def _text(file: Path) -> str:
    with contextlib.suppress(InputError):
        return "".join(itertools.islice(text_lines(file), None if ".json" in file.name.lower() else 50))
    return ""


def _has_class_folders(source: Path) -> bool:
    """Two or more that hold all the images, none named like a video or a case."""
    names = {folders[0] if folders else "" for _, folders in class_folders(source).values()}
    return len(names) > 1 and all(name and not (VIDEO.search(name) or CASE.search(name)) for name in names)
