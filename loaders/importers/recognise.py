"""Which format a dataset has, from the names of its files and a look into the first few."""

import contextlib
import itertools
import re
from collections.abc import Iterable
from pathlib import Path

from endoshot.loaders.errors import InputError, listed
from endoshot.loaders.folders import files_below
from endoshot.loaders.importers import cataracts, cholec80, cholect45, coco, heichole, roboflow, yolo
from endoshot.loaders.importers.class_folders import class_folders
from endoshot.loaders.importers.naming import VIDEO
from endoshot.loaders.table import plain_name, text_lines

LOOKED_AT = 8  # files of each ending
BY_NAME = {  # format: the ending, and the rest of a label file's name
    "cholec80": (".txt", cholec80.TOOL_FILE),
    "cholect45": (".txt", cholect45.VIDEO_FILE),
    "heichole": (".csv", heichole.TOOL_FILE),
    "cataracts": (".csv", cataracts.VIDEO_FILE),
    "roboflow": (".csv", roboflow.TABLE),
}
BY_CONTENT = {  # format: the ending, and what a label file holds
    "cholect50": (".json", r'"triplet"\s*:'),
    "coco": (".json", r'"file_name"\s*:'),
    "labelme": (".json", r'"shapes"\s*:'),
    "voc": (".xml", r"<annotation[\s>]"),
    "nih": (".csv", r"(?i)Finding.?Labels"),
    "chexpert": (".csv", r"(?i)Frontal/Lateral|Enlarged.?Cardiomediastinum"),
    "surgtoolloc": (".csv", r"(?i)tools.?present"),
    "cxr-ml-gzsl": (".txt", r"(?m)^\S+\.png(?:\s+[01]){14}\s*$"),
}


def recognise(source: Path) -> str:
    """The one format that fits. Raises InputError with the candidates if that is not one."""
    files = files_below(source)
    by_ending: dict[str, list[Path]] = {}
    for file in files:
        by_ending.setdefault(plain_name(file).suffix.lower(), []).append(file)
    found = [
        name
        for name, (ending, stem) in BY_NAME.items()
        if any(stem.fullmatch(plain_name(file).stem) for file in by_ending.get(ending, ()))
    ]
    texts = {
        ending: list(map(_text, _varied(by_ending.get(ending, [])))) for ending in dict(BY_CONTENT.values())
    }
    found += [
        name for name, (ending, sign) in BY_CONTENT.items() if any(re.search(sign, t) for t in texts[ending])
    ]
    if any(map(yolo.names_classes, files)) and "cholect45" not in found:
        found.append("yolo")
    if "coco" in found and any(file.name == coco.ENDOSCAPES for file in files):
        found[found.index("coco")] = "endoscapes"
    tables = [file for ending in (".csv", ".tsv") for file in by_ending.get(ending, ())]
    if not found and not tables and _has_class_folders(source):
        found.append("folders")
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(f"{source}: could be {' or '.join(found)}; name the format")
    candidates = [f"table, for {listed((file.name for file in tables), 3)}"] if tables else []
    candidates += ["folders, if each is a class"] * any(
        file.parent != source and file != source for file in files
    )
    raise InputError(f"{source}: no format recognised. Candidates: {'; '.join(candidates) or 'none'}")


def _varied(files: Iterable[Path]) -> list[Path]:
    """One of each kind of name."""
    kinds = {re.sub(r"[0-9]+", "", file.name): file for file in files}
    return list(itertools.islice(kinds.values(), LOOKED_AT))


def _text(file: Path) -> str:
    with contextlib.suppress(InputError):
        return "".join(itertools.islice(text_lines(file), None if ".json" in file.name.lower() else 50))
    return ""


def _has_class_folders(source: Path) -> bool:
    """Two or more that hold all the images, none named like a video."""
    names = {folders[0] if folders else "" for _, folders in class_folders(source).values()}
    return len(names) > 1 and all(name and not VIDEO.search(name) for name in names)
