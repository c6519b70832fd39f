"""Pascal VOC: one XML file per image, and split lists in ImageSets/Main."""

from pathlib import Path
from xml.etree import ElementTree

from endoshot.loaders.importers.images import ImagesByName
from endoshot.loaders.importers.naming import split_in
from endoshot.loaders.importers.rows import Dataset, Request
from endoshot.loaders.table import text_lines


def read(request: Request) -> Dataset:
    """An image's labels are the names of its objects."""
    dataset = Dataset()
    images = ImagesByName(request, dataset)
    splits = _listed_splits(request.source)
    for file in request.label_files("*.xml"):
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
        split = splits.get(file.stem, "") or split_in(request.below_source(file).removesuffix(file.name))
        images.add(name if images.has(name) else written, labels, file, str(file), "", split)
        dataset.names += labels
    dataset.names = sorted(set(dataset.names))
    return images.finish()


def _listed_splits(source: Path) -> dict[str, str]:
    folder = source.parent if source.name.lower() == "annotations" else source
    splits = {}
    for name, split in [("trainval", "train"), ("train", "train"), ("val", "val"), ("test", "test")]:
        if (file := folder / "ImageSets" / "Main" / f"{name}.txt").is_file():
            splits.update({line.strip(): split for line in text_lines(file)})
    return splits
