"""YOLO: `data.yaml` names the classes, and each image has a text file with one object per line."""

import os
from pathlib import Path
from typing import Any

import yaml

from endoshot.loaders.errors import InputError
from endoshot.loaders.frames import SPLITS
from endoshot.loaders.importers.images import files_below
from endoshot.loaders.importers.naming import split_in, video_in
from endoshot.loaders.importers.rows import Dataset, Request, Row
from endoshot.loaders.source import IMAGE_SUFFIXES
from endoshot.loaders.table import parse_whole_number, text_lines


def read(request: Request) -> Dataset:
    """As in YOLO's own training, an image with an empty label file, or with none, shows no class."""
    file, *others = request.label_files("*.y*ml")
    if others:
        raise InputError(f"{request.source}: holds both {file.name} and {others[0].name}; name one as SOURCE")
    settings, names = _read_settings(file)
    # `path` often belongs to the machine that the set was made on.
    root = Path(os.path.normpath(file.parent / str(settings.get("path", ""))))
    root = root if root != root.parent and root.is_dir() else file.parent
    listed = {} if request.images else _listed_images(root, settings)
    folder = request.images or root
    images = listed or {
        image: split_in(image.parent.relative_to(folder).as_posix())
        for image in files_below(folder, IMAGE_SUFFIXES)
    }
    dataset, used = Dataset([names[key] for key in sorted(names)]), set()
    for image, split in images.items():
        below = Path(os.path.relpath(image, folder))
        label_file = _label_file(image, root / below, root / "labels" / below)
        used.add(label_file)
        labels = _labels(label_file, names, dataset) if label_file else []
        dataset.rows.append(Row(image, labels, video_in(below), split))
        if label_file is None:
            dataset.warnings[:] = ["images without a label file are taken to show no class, as YOLO does"]
    used.discard(None)
    if not used:
        raise InputError(f"{folder}: no image with a label file here; give the images' folder with --images")
    spare = {path for labels in {p.parent for p in used if p} for path in labels.glob("*.txt")} - used
    dataset.notes.append(
        f"joined by file name: {len(used):,} frames; without a partner: "
        f"{len(spare):,} label files, {len(images) - len(used):,} images"
    )
    return dataset


def _read_settings(file: Path) -> tuple[dict[str, Any], dict[int, str]]:
    try:
        # The base loader builds only strings, lists and maps, so a class called `no` or `null` stays one.
        settings = yaml.load("".join(text_lines(file)), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file}: not valid YAML: {error}") from None
    names = settings.get("names") if isinstance(settings, dict) else None
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(k.isdecimal() and isinstance(v, str) for k, v in names.items()):
        raise InputError(f"{file}: needs `names`, a list of class names or a map from numbers to names")
    return settings, {int(key): name for key, name in names.items()}


def _listed_images(root: Path, settings: dict[str, Any]) -> dict[Path, str]:
    """The split of each image that the settings list. One listed twice keeps its first split."""
    splits: dict[Path, str] = {}
    for split in SPLITS:
        entries = settings.get(split) or []
        for entry in entries if isinstance(entries, list) else [entries]:
            place = _find(root, str(entry))
            if place and place.suffix == ".txt":
                lines = filter(None, map(str.strip, text_lines(place)))
                images = [_find(place.parent, line) or root / line for line in lines]
            else:
                images = files_below(place, IMAGE_SUFFIXES) if place else []
            for image in images:
                splits.setdefault(image, split)
    return splits


def _find(root: Path, written: str) -> Path | None:
    """The longest end of a path, perhaps from another machine, that exists below `root`."""
    parts = Path(written.replace("\\", "/")).parts
    places = (Path(os.path.normpath(root.joinpath(*parts[start:]))) for start in range(len(parts)))
    return next((place for place in places if place.exists()), None)


def _label_file(*places: Path) -> Path | None:
    """The text file beside an image, or in the `labels` folder that mirrors its `images` folder."""
    for place in places:
        for text in ("/labels/".join(str(place).rsplit("/images/", 1)), str(place)):
            if (file := Path(text).with_suffix(".txt")).is_file():
                return file
    return None


def _labels(file: Path, names: dict[int, str], dataset: Dataset) -> list[str]:
    labels = []
    for row, line in enumerate(text_lines(file), 1):
        if fields := line.split():
            index = parse_whole_number(fields[0].partition(".000")[0])
            if index is not None and index in names:
                labels.append(names[index])
            else:
                dataset.problems.append(
                    f"{file}, row {row}: {fields[0][:40]!r} is no class number in `names`"
                )
    return labels
