"""COCO: JSON files that list images, categories and annotations."""

from pathlib import Path
from typing import Any

from endoshot.loaders.importers.images import ImagesByName
from endoshot.loaders.importers.naming import split_in
from endoshot.loaders.importers.rows import Dataset, Request, read_json


def read(request: Request) -> Dataset:
    """Read one file, or a folder's files (only `instances*` if there are such). Names give the split."""
    dataset = Dataset()
    images = ImagesByName(request, dataset)
    files = request.label_files("*.json")
    for file in [file for file in files if file.name.startswith("instances")] or files:
        content = read_json(file)
        try:
            _add(file, content, split_in(request.below_source(file)), images)
        except (AttributeError, KeyError, TypeError) as error:
            cause = f"no entry {error}" if isinstance(error, KeyError) else str(error)
            dataset.problems.append(f"{file}: not COCO's images, categories and annotations ({cause})")
    return images.finish()


def _add(file: Path, content: Any, split: str, images: ImagesByName) -> None:
    dataset = images.dataset
    # Exporters write an id as a number in one place and as a string in another.
    names = {str(category["id"]): category["name"].strip() for category in content["categories"]}
    labels: dict[str, list[str]] = {str(image["id"]): [] for image in content["images"]}
    if len(labels) < len(content["images"]) or len(names) < len(content["categories"]):
        dataset.problems.append(f"{file}: two images, or two categories, have the same id")
    for place, annotation in enumerate(content["annotations"], 1):
        image, category = str(annotation["image_id"]), str(annotation["category_id"])
        if image not in labels:
            dataset.problems.append(f"{file}, annotation {place}: no image has the id {image}")
        elif category not in names:
            dataset.problems.append(f"{file}, annotation {place}: no category has the id {category}")
        else:
            labels[image].append(names[category])
    dataset.names += names.values()
    for image in content["images"]:
        video = "" if image.get("video_id") is None else str(image["video_id"])
        images.add(
            image["file_name"], labels[str(image["id"])], file, f"{file}, image {image['id']}", video, split
        )
