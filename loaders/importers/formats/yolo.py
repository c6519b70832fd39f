"""YOLO: each image has a text file with one object per line, whose classes a YAML file or a Darknet list names."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.common.folders import files_below
from endoshot.loaders.importers.matching.naming import VIDEO, as_path, split_in, split_named
from endoshot.loaders.importers.matching.recordings import operation_of_image
from endoshot.loaders.importers.reading import Dataset, Request, Row
from endoshot.loaders.source import IMAGE_SUFFIXES
from endoshot.loaders.tables.csv_io import text_lines
from endoshot.loaders.tables.frames import SPLITS

NAME_LISTS = ("classes.txt", "_darknet.labels", "predefined_classes.txt")
IMAGES = re.compile("^(.*)/(?:jpeg)?images/", re.IGNORECASE)
NOTHING = ("", "null", "Null", "NULL", "~")  # YAML's, which the base loader leaves as text


def read(request: Request) -> Dataset:
    """As in YOLO's own training, an image with an empty label file, or with none, shows no class."""
    dataset = Dataset()
    warn = dataset.warnings.append
    root, settings, names = _settings(request, dataset)
    dataset.names = [names[key] for key in sorted(names) if names[key]]
    folder = request.images or root
    present = files_below(folder, IMAGE_SUFFIXES)
    listing = {} if request.images else _listed_images(root, settings, dataset)
    images = listing or {
        image: split_in(image.parent.relative_to(folder).as_posix()) or request.split_of(request.source)
        for image in present
    }
    used, labelled_splits, labelled_folders = set(), set(), set()
    for image, split in images.items():
        below = Path(os.path.relpath(image, folder))
        if label_file := _label_file(image, root / below, root / "labels" / below):
            used.add(label_file)
            labelled_splits.add(split)
            labelled_folders.add(image.parent)
        labels = _labels(label_file, names, dataset) if label_file else []
        dataset.rows.append(Row(labels, operation_of_image(below), split, path=image))
    if not used:
        raise InputError(
            f"{folder}: no image with a label file here; give --images a folder with the labels' subfolders and names"
        )
    label_folders = {path.parent for path in used}
    searched = [root, *(own for own in label_folders if not own.is_relative_to(root))]
    texts = {path for own in searched for path in files_below(own, {".txt"})} - used - dataset.read
    spare = {path for path in texts if path.parent in label_folders}
    dataset.read |= used | spare
    strays = {path.stem: path for path in sorted(texts - spare)}
    for image, split in images.items():
        is_bare = image.parent not in labelled_folders and split in labelled_splits
        if is_bare and (own := strays.get(image.stem)):
            raise InputError(
                f"{image.parent} has no label files, though {own.parent} has {own.name}. Give the two folders one "
                "name, or if these images show no class, give them empty label files"
            )
    dataset.notes.append(
        f"joined by file name: {len(used):,} frames; without a partner: "
        f"{len(spare):,} label files, {len(images) - len(used):,} images"
    )
    for split, count in Counter(one for one in images.values() if one not in labelled_splits).items():
        warn(f"left out the {count:,} images of {split or 'no split'}, as none has a label file")
    dataset.rows = [row for row in dataset.rows if row.split in labelled_splits]
    if len(used) < len(dataset.rows):
        warn("images without a label file are taken to show no class, as YOLO does")
    if unlisted := [image.relative_to(folder) for image in present if image not in images]:
        warn(f"left out {len(unlisted):,} images that no split lists: {listed(unlisted, 3)}")
    if request.images and any(map(split_named, settings)):
        dataset.notes.append(
            "with --images, its folders' names give the split, and the source's lists are not used"
        )
    return dataset


def names_classes(file: Path) -> bool:
    """Whether it is a YAML file with `names`, or a Darknet list of them."""
    if file.suffix.lower() in (".yaml", ".yml"):
        return b"names" in file.read_bytes()
    return file.suffix.lower() == ".names" or file.name.lower() in NAME_LISTS


def _settings(request: Request, dataset: Dataset) -> tuple[Path, dict[str, Any], dict[int, str]]:
    """The dataset's folder, its settings, and the names by number."""
    source = request.source
    is_data = source.suffix.lower() == ".data"  # Darknet's settings, which lie beside the names
    files = files_below(source.parent if is_data else source)
    named = [file for file in files if names_classes(file) or (file == source and not is_data)]
    configurations = [file for file in named or files if file.suffix.lower() in (".yaml", ".yml")]
    if len(configurations) > 1:
        raise InputError(f"{source}: holds {listed(configurations)}; name one as SOURCE")
    if configurations:
        dataset.read.add(configurations[0])
        return _from_yaml(configurations[0], dataset)
    if not named:
        raise InputError(f"{source}: holds no data.yaml, *.names or classes.txt that names the classes")
    # Darknet numbers the lines, empty ones too.
    first, *others = ("".join(text_lines(file)).rstrip().splitlines() for file in named)
    if differing := [file for file, own in zip(named[1:], others, strict=True) if own != first]:
        raise InputError(f"{named[0]} and {differing[0]} list different classes; name one as SOURCE")
    dataset.read.update(named)
    names = {number: name.strip() for number, name in enumerate(first)}
    if len(roots := {file.parent for file in named if _has_lists(file.parent)}) > 1:
        dataset.notes.append(
            f"{len(roots):,} exports: their folders' names give the split, and no list is used"
        )
        return source, {}, names
    root = _darknet_root(source, named[0].parent)
    settings: dict[str, str] = {}
    for file in (file for file in files if file.suffix.lower() == ".data"):
        pairs = (map(str.strip, line.split("=", 1)) for line in text_lines(file) if "=" in line)
        settings |= {key: value for key, value in pairs if split_named(key)}
        dataset.read.add(file)
    return root, settings or {file.stem: file.name for file in root.iterdir() if _is_list(file)}, names


def _darknet_root(source: Path, folder: Path) -> Path:
    """That of the lists, if they lie in the names' `folder`; or else all of the source."""
    if _has_lists(folder):
        return folder
    while not source.is_dir() and (folder.name.lower() == "labels" or split_named(folder.name)):
        folder = folder.parent
    folder = source if source.is_dir() else folder
    return folder.parent if folder.name.lower() == "labels" else folder


def _has_lists(folder: Path) -> bool:
    return any(file.suffix.lower() == ".data" or _is_list(file) for file in folder.iterdir())


def _is_list(file: Path) -> bool:
    return file.suffix.lower() == ".txt" and bool(split_named(file.stem))


def _from_yaml(file: Path, dataset: Dataset) -> tuple[Path, dict[str, Any], dict[int, str]]:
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
    if settings.get("nc", str(len(names))) != str(len(names)):
        raise InputError(
            f"{file}: `nc` is {settings['nc']}, but `names` has {len(names)}, so numbers may meet the wrong names"
        )
    if unused := [key for key in settings if key not in ("names", "nc", "path") and not split_named(key)]:
        dataset.notes.append(f"keys of {file.name} that are not used: {listed(unused)}")
    # `path` often belongs to the machine that the set was made on.
    root = Path(os.path.normpath(file.parent / str(settings.get("path", ""))))
    root = root if root != root.parent and root.is_dir() else file.parent
    return root, settings, {int(key): name for key, name in names.items()}


def _listed_images(root: Path, settings: dict[str, Any], dataset: Dataset) -> dict[Path, str]:
    """The split of each image that the settings list. One listed twice keeps its first split."""
    splits, warn = dict[Path, str](), dataset.warnings.append
    for key in sorted(filter(split_named, settings), key=lambda key: SPLITS.index(split_named(key))):
        split = split_named(key)
        entries = settings[key] if isinstance(settings[key], list) else [settings[key]]
        for entry in (str(entry) for entry in entries if entry not in NOTHING):
            place, images = _find(root, entry), []
            if place and place.suffix.lower() == ".txt":
                dataset.read.add(place)
                lines = filter(None, map(str.strip, text_lines(place)))
                found = {line: _find(place.parent, line) or _find(root, line) for line in lines}
                images = list(filter(None, found.values()))
                if absent := [line for line, image in found.items() if image is None]:
                    warn(f"{place} lists {len(absent):,} images that are not here: {listed(absent, 3)}")
            elif not (images := files_below(place, IMAGE_SUFFIXES) if place else []):
                warn(f"`{key}: {entry}` is not used: there are no such images below {root}")
            if twice := sum(splits.setdefault(image, split) != split for image in images):
                warn(f"{twice:,} images of `{key}` are in an earlier split too, and stay there")
    return splits


def _find(root: Path, written: str) -> Path | None:
    """The longest end of a path, perhaps from another machine, that is below `root` and keeps its split or video."""
    parts = as_path(written).parts
    for start in range(len(parts)):
        if (place := Path(os.path.normpath(root.joinpath(*parts[start:])))).exists():
            return place
        is_telling = split_named(parts[start]) or VIDEO.fullmatch(parts[start]) or parts[start].isdecimal()
        is_near_the_end = len(parts) - start <= 3 and not split_in("/".join(parts[start + 1 :]))
        if is_telling and is_near_the_end and parts[start] != root.name:
            break
    return None


def _label_file(*places: Path) -> Path | None:
    """The text file beside an image, or in the `labels` folder that mirrors its `images` folder."""
    for place in places:
        mirrors = (IMAGES.sub(rf"\1/{name}/", str(place)) for name in ("labels", "Labels", "LABELS"))
        for text in (*mirrors, str(place)):
            if (file := Path(text).with_suffix(".txt")).is_file():
                return file
    return None


def _labels(file: Path, names: dict[int, str], dataset: Dataset) -> list[str]:
    labels = []
    for row, line in enumerate(text_lines(file), 1):
        if fields := line.split():
            try:
                number = float(fields[0])  # as Ultralytics reads it, so 1.0 and 1e+01 are classes
            except ValueError:
                number = -1.0
            if number.is_integer() and names.get(int(number)):
                labels.append(names[int(number)])
            else:
                dataset.problems.append(
                    f"{file}, row {row}: {fields[0][:40]!r} is no class number in `names`"
                )
    return labels
