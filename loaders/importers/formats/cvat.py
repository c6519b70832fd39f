"""CVAT's own XML: images with their shapes and tags, or tracks through a video."""

from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from endoshot.loaders.importers.matching.by_name import ImagesByName
from endoshot.loaders.importers.matching.naming import split_named
from endoshot.loaders.importers.reading import Dataset, Request, Row
from endoshot.loaders.tables.csv_io import MAX_ROWS


def read(request: Request) -> Dataset:
    """Read one `annotations.xml`, or each below a folder."""
    dataset = Dataset()
    images = ImagesByName(request, dataset)
    for file in request.label_files("*.xml"):
        with dataset.parsing(file, "cannot be used as CVAT's XML"):
            root = ElementTree.parse(file).getroot()
            if root.tag == "annotations" or file == request.source:
                dataset.read.add(file)
                dataset.names += _add(file, root, images, request.split_of(file))
    return images.finish(is_cvat=True)


def _add(file: Path, root: Element, images: ImagesByName, split: str) -> list[str]:
    """Returns the names of the classes."""
    tasks = root.findall("meta//task") or root.findall("meta/job")
    source = root.findtext("meta/source")
    videos = {
        task.findtext("id"): task.findtext("source") or source or task.findtext("name", "")
        for task in tasks
        if task.findtext("mode") == "interpolation"
    }
    listed = [
        (image.attrib["name"], [shape.attrib["label"] for shape in image], image.attrib)
        for image in root.findall("image")
    ]
    if len(tasks) > 1 and videos and not any(images.has(name) for name, _, _ in listed):
        raise ValueError("a project numbers its videos' frames in one row; export each task alone")
    if not listed:
        if len(tasks) != 1:
            raise ValueError("it has no <image>, and no <meta> of one task that says which frames there are")
        listed = [(f"frame_{n:06}.png", labels, {}) for n, labels in _tracked(root, tasks[0]).items()]
        if tasks[0].findtext("mode") == "annotation" and not all(images.has(name) for name, _, _ in listed):
            raise ValueError('its tracks count images without naming them; export it as "CVAT for images"')
        if any(images.has(name) for name, _, _ in listed) and not images.has(listed[0][0]):
            raise ValueError(
                f"the images lack {listed[0][0]}, so they may count otherwise; give the video as --images"
            )
    split = split_named(root.findtext("meta/*/subset", "")) or split
    for name, labels, image in listed:
        video = videos.get(image.get("task_id") or (tasks[0].findtext("id") if tasks else ""), "")
        subset = image.get("subset", "")
        images.add(name, Row(labels, video, split_named(subset) or split), file, f"{file}, {name}", subset)
    # The points of a skeleton are labels with a parent.
    declared = [
        one.findtext("name", "") for one in root.iterfind("meta//label") if not one.findtext("parent")
    ]
    return declared + [name for _, labels, _ in listed for name in labels]


def _tracked(root: Element, task: Element) -> dict[int, list[str]]:
    """Each frame of the task. A track holds from a shape that is not outside until its next one."""
    step = int(task.findtext("frame_filter", "").removeprefix("step=") or 1)
    numbers = range(int(task.findtext("start_frame") or 0), int(task.findtext("stop_frame", "")) + 1, step)
    if numbers.stop > MAX_ROWS:
        raise ValueError(f"more frames than the limit of {MAX_ROWS:,}")
    frames: dict[int, list[str]] = {number: [] for number in numbers}
    for track in (*root.findall("track"), *root.findall("tag")):
        own = track.iterfind("*[@frame]") if track.tag == "track" else [track]
        shapes = sorted((int(shape.attrib["frame"]), _is_in_view(shape)) for shape in own)
        ends = [number for number, _ in shapes[1:]] + [number + 1 for number, _ in shapes[-1:]]
        for (start, is_in_view), end in zip(shapes, ends, strict=True):
            for number in range(start, end, step) if is_in_view else ():
                if number not in frames:
                    raise ValueError(f"{track.attrib['label']} is in frame {number}, which the task lacks")
                frames[number].append(track.attrib["label"])
    return frames


def _is_in_view(shape: Element) -> bool:
    """A skeleton says so only of its points."""
    points = shape.findall("points")
    return shape.get("outside") != "1" and (not points or any(map(_is_in_view, points)))
