"""Pascal VOC: one XML file per image, and split lists in ImageSets/Main."""

import functools
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from endoshot.loaders.common.folders import files_below
from endoshot.loaders.importers.formats.split_lists import SplitLists
from endoshot.loaders.importers.known_classes import in_known_order
from endoshot.loaders.importers.matching.by_name import ImagesByName
from endoshot.loaders.importers.matching.naming import split_named
from endoshot.loaders.importers.reading import Dataset, Request, Row
from endoshot.loaders.tables.csv_io import text_lines


def read(request: Request) -> Dataset:
    """An image's labels are the names of its objects, and its tags."""
    dataset = Dataset()
    images = ImagesByName(request, dataset)
    lists: dict[Path, SplitLists] = {}
    tags: dict[Path, dict[str, list[str]]] = {}
    find_lists = functools.cache(functools.partial(_image_sets, request.source))
    for file in request.label_files("*.xml"):
        dataset.read.add(file)
        try:
            annotation = ElementTree.parse(file).getroot()
        except (ElementTree.ParseError, LookupError, ValueError) as error:
            dataset.problems.append(f"{file}: not valid XML: {error}")
            continue
        labels = [item.findtext("name", "").strip() for item in annotation.findall("object")]
        if annotation.tag != "annotation" or not all(labels):
            dataset.problems.append(f"{file}: not a VOC <annotation> in which each <object> has a <name>")
            continue
        # <filename> goes stale when files are renamed, so the XML file's own name comes first.
        written = annotation.findtext("filename", "").strip() or f"{file.stem}.jpg"
        name = file.stem + (Path(written).suffix or ".jpg")
        split = request.split_of(file.parent)
        if sets := find_lists(file.parent):
            if sets not in lists:
                lists[sets], tags[sets] = SplitLists(_lists_in(sets), dataset), _tags_in(sets, dataset)
            below = Path(*file.relative_to(sets.parent).parts[1:] or [file.name]).with_suffix(".jpg")
            split = lists[sets].split_of([str(below), f"{file.stem}.jpg"]) or split
            labels += tags[sets].get(below.with_suffix("").as_posix(), [])
        images.add(name if images.has(name) else written, Row(labels, "", split), file, str(file))
        dataset.names += labels
    dataset.names = in_known_order(dataset.names)
    for own in lists.values():
        own.finish()
    return images.finish()


def _image_sets(source: Path, folder: Path) -> Path | None:
    """The nearest ImageSets above a folder of annotations: within the source, or beside it."""
    for above in (folder, *folder.parents):
        if found := [one for one in above.iterdir() if one.name.lower() == "imagesets" and one.is_dir()]:
            return found[0]
        if above == source.parent or (above == source and source.name.lower() != "annotations"):
            break
    return None


def _lists_in(sets: Path) -> dict[Path, str]:
    """Those in Main; other folders split other tasks, and count only without it."""
    files = [file for file in files_below(sets, (".txt",)) if split_named(file.stem)]
    main = [file for file in files if file.parent.name.lower() == "main"]
    return {file: split_named(file.stem) for file in main or files}


def _tags_in(sets: Path, dataset: Dataset) -> dict[str, list[str]]:
    """By image. CVAT, known by its labelmap.txt, writes tags only into lists such as Main/smoke_train.txt."""
    tags = defaultdict(list)
    files = sorted(sets.glob("Main/*.txt")) if sets.with_name("labelmap.txt").is_file() else []
    for file in files:
        if endings := [f"_{subset.stem}" for subset in files if file.stem.endswith(f"_{subset.stem}")]:
            dataset.read.add(file)
            for image, _, flag in (line.strip().rpartition(" ") for line in text_lines(file)):
                if flag == "1":
                    tags[image.strip()].append(file.stem.removesuffix(min(endings, key=len)))
    return tags
