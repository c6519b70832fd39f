"""LabelMe: one JSON file per image, with its shapes and flags."""

from pathlib import Path, PureWindowsPath

from endoshot.loaders.importers.known_classes import CHOLEC_INSTANCE_SEG, in_known_order
from endoshot.loaders.importers.matching.by_name import ImagesByName
from endoshot.loaders.importers.reading import Dataset, Request, Row, read_json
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
        with dataset.parsing(file, "not LabelMe's `shapes`, each with a `label`"):
            labels = [shape["label"].strip() for shape in content["shapes"]]
            labels += [name for name, is_set in (content.get("flags") or {}).items() if is_set]
            passed_over.update(label for label in labels if label in NO_CLASS)
            labels = [label for label in labels if label not in NO_CLASS]
            name = _image_name(file, content.get("imagePath"), images)
            images.add(name, Row(labels, "", request.split_of(file.parent)), file, str(file))
            dataset.names += labels
    dataset.names = in_known_order(dataset.names, CHOLEC_INSTANCE_SEG)
    if passed_over:
        dataset.notes.append(f"no class: {', '.join(sorted(passed_over))}")
    return images.finish()


def _image_name(file: Path, image_path: str | None, images: ImagesByName) -> str:
    """imagePath goes stale when files are moved or renamed, so the JSON file's own name and place come first."""
    written = PureWindowsPath(image_path or f"{plain_name(file).stem}.png")
    own = plain_name(file).stem + (written.suffix or ".png")
    if written.name == own and (file.parent / written.as_posix()).is_file():
        return written.as_posix()
    return own if images.has(own) else written.name
