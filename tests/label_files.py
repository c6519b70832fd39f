"""Writing small datasets for the importers, and reading back the tables that they make."""

from pathlib import Path

import numpy as np

from endoshot.loaders.importers import import_dataset
from endoshot.loaders.tables.classes import read_classes
from endoshot.loaders.tables.frames import read_frames
from endoshot.loaders.tables.patients import by_patient

SECONDS = 12


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def touch(folder, names):
    put(folder, dict.fromkeys(names, "x"))


def written(out):
    """The tables as they read back: (file name, frame) -> (labels, video, split)."""
    classes = read_classes(out.with_name("classes.csv"))
    frames = read_frames(out, classes)
    names = np.array(classes.names)
    return {
        Path(path).name if number is None else number: (set(names[labels]), video, split)
        for path, number, labels, video, split in zip(
            frames.paths, frames.numbers, frames.labels, frames.videos, frames.splits, strict=True
        )
    }


def tools_at(second):
    return {name for bit, name in enumerate(["Grasper", "Hook", "Clipper", "Scissors"]) if second >> bit & 1}


def tool_file(seconds=SECONDS):
    rows = [f"{25 * s}\t" + "\t".join(str(s >> bit & 1) for bit in range(4)) for s in range(seconds)]
    return "\n".join(["Frame\tGrasper\tHook\tClipper\tScissors", *rows]) + "\n"


def imported(format, source, out, *, as_patients=False, **options):
    """(rows, all that was said, class names). A row is `path[#frame]` -> (labels, video, split).

    With `as_patients`, the videos of one patient have one name.
    """
    result = import_dataset(format, source, out, **options)
    classes = read_classes(out.with_name("classes.csv"))
    frames, names = read_frames(out, classes), np.array(classes.names)
    videos = by_patient(frames) if as_patients else frames.videos
    rows = {
        path + ("" if number is None else f"#{number}"): (set(names[labels]), video, split)
        for path, number, labels, video, split in zip(
            frames.paths, frames.numbers, frames.labels, videos, frames.splits, strict=True
        )
    }
    return rows, "\n".join(result.notes + result.warnings), list(classes.names)


def labels_of(rows):
    return {name: row[0] for name, row in rows.items()}


def splits_of(rows):
    return {name: row[2] for name, row in rows.items()}
