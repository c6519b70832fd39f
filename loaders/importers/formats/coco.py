"""COCO: JSON files that list images, categories and annotations."""

from pathlib import Path
from typing import Any

from endoshot.loaders.importers.matching.by_name import ImagesByName
from endoshot.loaders.importers.matching.naming import split_named
from endoshot.loaders.importers.reading import Dataset, Request, Row, read_json

ENDOSCAPES = "annotation_coco.json"  # its other files list the same images again, most of them never boxed


def read(request: Request) -> Dataset:
    """Read one file, or a folder's: Endoscapes' boxed frames, or else `instances*`, or else all."""
    dataset = Dataset()
    images = ImagesByName(request, dataset)
    files = request.label_files("*.json")
    boxed = [file for file in files if file.name.lower() == ENDOSCAPES]
    boxed = [f for f in boxed if split_named(f.parent.name) and "_seg" not in f.parent.name.lower()] or boxed
    chosen = boxed or [file for file in files if file.name.lower().startswith("instances")] or files
    unboxed, parents, used = 0, set[str](), set[str]()
    for file in chosen:
        content = read_json(file)
        if len(chosen) > 1 and not (isinstance(content, dict) and "images" in content):
            continue
        dataset.read.add(file)
        with dataset.parsing(file, "not COCO's images, categories and annotations"):
            names, labels = _labels(file, content, dataset)
            if labels and not content["annotations"]:
                dataset.warnings.append(
                    f"left out the {len(labels):,} images of {file}, which has no annotation at all"
                )
                continue
            dataset.names += names
            used.update(*labels.values())
            for one in content["categories"]:
                parents |= {str(one.get("supercategory")).strip()} - {one["name"]}
            split = request.split_of(file)
            # Each file may number the videos in its own way.
            named = (one for one in content.get("videos") or () if isinstance(one, dict) and "id" in one)
            videos = {_id(one["id"]): one.get("name") or one.get("file_name") for one in named}
            for image in content["images"]:
                video = "" if image.get("video_id") is None else _id(image["video_id"])
                row = Row(labels[_id(image["id"])], str(videos.get(video) or video), split)
                if row.labels or image.get("is_det_keyframe", True):
                    images.add(image["file_name"], row, file, f"{file}, image {image['id']}")
                else:
                    unboxed += 1
    images.finish()
    if roots := parents.intersection(dataset.names) - used:  # as Roboflow's first category
        dataset.names = [name for name in dataset.names if name not in roots]
        dataset.notes.append(f"no class, as it only stands above others: {', '.join(sorted(roots))}")
    if empty := sum(not row.labels for row in dataset.rows):
        dataset.notes.append(f"{empty:,} images have no annotation, and so show no class")
    if unboxed:
        dataset.warnings.append(
            f"left out {unboxed:,} images with is_det_keyframe false: never boxed, so their classes are unknown"
        )
    return dataset


def read_endoscapes(request: Request) -> Dataset:
    dataset = read(request)
    dataset.warnings.append(
        "Endoscapes has one class, tool, for all instruments; its other classes are anatomy"
    )
    return dataset


def _id(value: object) -> str:
    """Exporters write one as a number in one place and as a string in another."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _labels(file: Path, content: Any, dataset: Dataset) -> tuple[list[str], dict[str, list[str]]]:
    """The categories' names, and those of each image by its id."""
    names = {_id(category["id"]): str(category["name"]).strip() for category in content["categories"]}
    labels: dict[str, list[str]] = {_id(image["id"]): [] for image in content["images"]}
    if len(labels) < len(content["images"]) or len(names) < len(content["categories"]):
        dataset.problems.append(f"{file}: two images, or two categories, have the same id")
    for place, annotation in enumerate(content["annotations"], 1):
        image, category = _id(annotation["image_id"]), _id(annotation["category_id"])
        if image not in labels:
            dataset.problems.append(f"{file}, annotation {place}: no image has the id {image}")
        elif category not in names:
            dataset.problems.append(f"{file}, annotation {place}: no category has the id {category}")
        else:
            labels[image].append(names[category])
    return list(names.values()), labels
