"""One folder per class, perhaps within or around one per split."""

import hashlib
from collections import Counter
from pathlib import Path

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.folders import files_below
from endoshot.loaders.importers.known_classes import in_known_order
from endoshot.loaders.importers.matching.naming import PLAIN, split_in, split_named
from endoshot.loaders.importers.matching.recordings import operation_of_image
from endoshot.loaders.importers.reading import Dataset, Request, Row
from endoshot.loaders.source import IMAGE_SUFFIXES
from endoshot.loaders.tables.csv_io import name_key

NO_CLASS = {"nolabel", "unlabeled", "unlabelled"}


def read(request: Request) -> Dataset:
    """An image that lies in several classes' folders, with one name and content, is one frame that shows them all."""
    if request.images not in (None, request.source):
        raise InputError(
            "--images is not for folders, whose images are their labels; give their folder as the source"
        )
    found = class_folders(request.source)
    labelled = {image: (split, folders) for image, (split, folders) in found.items() if folders}
    if not labelled:
        raise InputError(f"{request.source}: holds no folders of images, one for each class")
    names = {image: (split, *folders[1:], image.name) for image, (split, folders) in labelled.items()}
    repeats, rows, dataset = Counter(names.values()), dict[object, Row](), Dataset(read=set(labelled))
    for image, (split, folders) in labelled.items():
        content = hashlib.sha256(image.read_bytes()).digest() if repeats[names[image]] > 1 else None
        video = operation_of_image(image.relative_to(request.source))
        row = Row([], video, split or request.split_of(request.source), path=image)
        rows.setdefault((names[image], content), row).labels.append(folders[0])
    dataset.rows = list(rows.values())
    dataset.names = in_known_order(folders[0] for _, folders in labelled.values())
    dataset.notes.append(
        f"labelled by their folders: {len(rows):,} frames; {len(labelled) - len(rows):,} copies gave a frame a further "
        f"class; in no class's folder: {len(found) - len(labelled):,} images"
    )
    return dataset


def class_folders(source: Path) -> dict[Path, tuple[str, list[str]]]:
    """Each image's split, and its other folders from the class's on. Those that only wrap the classes are left out."""
    images = files_below(source, IMAGE_SUFFIXES) if source.is_dir() else []
    paths = {folder: folder.relative_to(source).parts for folder in {image.parent for image in images}}
    tops = {parts[0] for parts in paths.values() if parts}
    by_top = len(tops) > 1 and all(map(split_in, tops))  # as seg_train and seg_test
    splits, kept = dict[Path, str](), dict[Path, list[str]]()
    for folder, parts in paths.items():
        splits[folder], kept[folder] = "", []
        for place, name in enumerate(parts):
            if split := split_in(name) if by_top and not place else split_named(name):
                splits[folder] = splits[folder] or split
            elif not PLAIN.fullmatch(name_key(name)):
                kept[folder].append(name)
        if not NO_CLASS.isdisjoint(map(name_key, kept[folder])):
            kept[folder] = []
    within = [own for own in kept.values() if own]
    while len({own[0] for own in within}) == 1 and all(len(own) > 1 for own in within):
        for own in within:
            del own[0]
    return {image: (splits[image.parent], kept[image.parent]) for image in images}
