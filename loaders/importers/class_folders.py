"""One folder per class, perhaps within or around one per split."""

import filecmp
from collections import defaultdict

from endoshot.loaders.errors import InputError
from endoshot.loaders.folders import files_below
from endoshot.loaders.importers.known_classes import in_known_order
from endoshot.loaders.importers.naming import split_named, video_in
from endoshot.loaders.importers.rows import Dataset, Request, Row
from endoshot.loaders.source import IMAGE_SUFFIXES


def read(request: Request) -> Dataset:
    """An image that lies in several classes' folders, with one name and content, is one frame that shows them all."""
    dataset, by_name, loose, copies = Dataset(), defaultdict[tuple[str, ...], list[Row]](list), 0, 0
    images = files_below(request.source, IMAGE_SUFFIXES) if request.source.is_dir() else []
    for image in images:
        *folders, name = image.relative_to(request.source).parts
        split = next(filter(None, map(split_named, folders[:2])), "") or request.split_of(request.source)
        label, *below = [one for place, one in enumerate(folders) if place > 1 or not split_named(one)] or [
            ""
        ]
        if not label:
            loose += 1
            continue
        alike = by_name[split, *below, name]
        if same := next((row for row in alike if filecmp.cmp(row.path, image, shallow=False)), None):
            same.labels.append(label)
            dataset.read.add(image)
            copies += 1
        else:
            alike.append(Row(image, [label], video_in(image.relative_to(request.source)), split))
            dataset.rows.append(alike[-1])
        dataset.names.append(label)
    if not dataset.rows:
        raise InputError(f"{request.source}: holds no folders of images, one for each class")
    dataset.names = in_known_order(dataset.names)
    dataset.notes.append(
        f"labelled by their folders: {len(dataset.rows):,} frames; {copies:,} copies gave a frame a further class; "
        f"in no class's folder: {loose:,} images"
    )
    return dataset
