"""LabelMe: one JSON file per image, with its shapes and flags."""

from pathlib import PureWindowsPath

from endoshot.loaders.importers.known_classes import CHOLEC_INSTANCE_SEG, in_known_order
from endoshot.loaders.importers.matching.by_name import ImagesByName
from endoshot.loaders.importers.reading import Dataset, Request, read_json
from endoshot.loaders.tables.csv_io import plain_name

NO_CLASS = ("_background_", "__ignore__")


def read(request: Request) -> Dataset:
    """An image's classes are the labels of its shapes, and its flags that are set."""
    dataset, passed_over = Dataset(), set[str]()
    images = ImagesByName(request, dataset)
    for file in request.label_files("*.json"):
        content = read_json(file)
        if file != request.source and not (isinstance(content, dict) and "shapes" in content):
            continue
        dataset.read.add(file)
        try:
            labels = [shape["label"].strip() for shape in content["shapes"]]
            labels += [name for name, is_set in (content.get("flags") or {}).items() if is_set]
            written = PureWindowsPath(content.get("imagePath") or f"{plain_name(file).stem}.png")
        except (AttributeError, KeyError, TypeError):
            dataset.problems.append(f"{file}: not LabelMe's `shapes`, each with a `label`")
            continue
        passed_over.update(label for label in labels if label in NO_CLASS)
        labels = [label for label in labels if label not in NO_CLASS]
        # imagePath goes stale when files are moved or renamed, so the JSON file's own name and place come first.
        name = plain_name(file).stem + (written.suffix or ".png")
        is_there = written.name == name and (file.parent / written.as_posix()).is_file()
        name = written.as_posix() if is_there else name if images.has(name) else written.name
        images.add(name, labels, file, str(file), "", request.split_of(file.parent))
        dataset.names += labels
    dataset.names = in_known_order(dataset.names, CHOLEC_INSTANCE_SEG)
    if passed_over:
        dataset.notes.append(f"no class: {', '.join(sorted(passed_over))}")
    return images.finish()
