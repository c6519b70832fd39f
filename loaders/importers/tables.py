"""From any reader's rows to the two tables."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from endoshot.loaders.classes import MAX_CLASSES, Classes, class_key, read_classes, write_classes
from endoshot.loaders.errors import InputError, refuse
from endoshot.loaders.files import whole_file
from endoshot.loaders.frames import SPLITS, Frames, write_frames
from endoshot.loaders.importers import cholec80, cholect50, coco, cxr_ml_gzsl, nih, voc, yolo
from endoshot.loaders.importers.known_classes import draft_classes
from endoshot.loaders.importers.numbering import NUMBERINGS
from endoshot.loaders.importers.rows import Dataset, Request
from endoshot.loaders.importers.splits import draw_splits, listed_splits

FORMATS: dict[str, Callable[[Request], Dataset]] = {
    "cholec80": cholec80.read,
    "m2cai16-tool": cholec80.read,
    "cholect50": cholect50.read,
    "voc": voc.read,
    "yolo": yolo.read,
    "coco": coco.read,
    "nih": nih.read,
    "cxr-ml-gzsl": cxr_ml_gzsl.read,
}


@dataclass
class Imported:
    """The tables as written, how they came about, and what deserves a look."""

    frames: Frames
    classes: Classes
    notes: list[str]
    warnings: list[str]


def import_dataset(
    format: str,
    source: Path | str,
    out: Path | str,
    images: Path | str | None = None,
    *,
    numbering: str = "auto",
    video_offset: int | None = None,
    video_pattern: str | None = None,
    lists: Mapping[str, Sequence[str | int]] | None = None,
    resplit: bool = False,
    seed: int = 0,
) -> Imported:
    """Write the frames table `out` and, unless one is there, `classes.csv` beside it.

    `numbering` and `video_offset` say how images meet numbered labels, where their names leave it open.
    `video_pattern` is a regular expression that finds the video in an image's path. The split comes from
    `lists` (split -> videos), or else from the source unless `resplit`; what is still open is drawn with
    `seed`. An earlier, different `out` is kept with the ending `.bak`.
    """
    source, out = Path(os.path.abspath(source)), Path(os.path.abspath(out))
    request = Request(source, Path(os.path.abspath(images)) if images else None, numbering, video_offset)
    listed = {split: list(map(str, videos)) for split, videos in (lists or {}).items() if len(videos)}
    _check_options(format, request, out, seed)
    dataset = FORMATS[format](request)
    refuse(dataset.problems)
    if not dataset.rows:
        raise InputError(f"{source}: holds no labelled frames")
    if video_pattern is not None:
        _name_videos(dataset, video_pattern)
    classes_path = out.with_name("classes.csv")
    classes = _classes(dataset, source, classes_path)
    frames = _split(_frames(dataset, classes, out), classes, dataset, listed, resplit, int(seed))

    earlier = out.read_bytes() if out.exists() else None
    with whole_file(out) as partial:
        write_frames(partial, frames, classes)
        if earlier is not None and earlier != partial.read_bytes():
            with whole_file(out.with_name(f"{out.name}.bak")) as backup:
                backup.write_bytes(earlier)
            dataset.notes.append(f"kept the earlier table as {out.name}.bak")
    dataset.notes.append(f"wrote {out}")
    if classes_path.exists():
        dataset.notes.append(f"kept {classes_path}")
    else:
        write_classes(classes_path, classes)
        dataset.notes.append(f"wrote {classes_path}: a draft, so go over its groups and sentences")
    return Imported(frames, classes, dataset.notes, dataset.warnings)


def _check_options(format: str, request: Request, out: Path, seed: int) -> None:
    problems = [
        f"{path}: no such file or folder"
        for path in (request.source, request.images)
        if path and not path.exists()
    ]
    if format not in FORMATS:
        problems.append(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
    if request.numbering not in ("auto", *NUMBERINGS):
        problems.append(f"--numbering {request.numbering}: choose from auto, {', '.join(NUMBERINGS)}")
    if seed < 0:
        problems.append(f"--seed {seed}: must not be negative")
    if out.is_dir() or out.name.lower() == "classes.csv" or out.resolve() == request.source.resolve():
        problems.append(f"--out {out}: name a new file for the frames table, such as frames.csv")
    refuse(problems)


def _name_videos(dataset: Dataset, pattern: str) -> None:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InputError(f"--video-pattern {pattern}: not a regular expression: {error}") from None
    for row in dataset.rows:
        match = expression.search(row.path.as_posix())
        row.video = (match[min(expression.groups, 1)] if match else "") or ""
        if not row.video:
            raise InputError(f"--video-pattern {pattern}: finds nothing in {row.path}")


def _classes(dataset: Dataset, source: Path, path: Path) -> Classes:
    """The user's table if it has every class in use, since its groups decide what each split needs."""
    names: dict[str, str] = {}
    for name in dict.fromkeys(dataset.names):
        names.setdefault(class_key(name), " ".join(name.split()))
    if not 0 < len(names) <= MAX_CLASSES:
        raise InputError(f"{source}: has {len(names):,} classes; from 1 to {MAX_CLASSES:,} are possible")
    unfit = [name for key, name in names.items() if not key or "|" in name]
    refuse([f"{source}: the class name {name!r} is empty or contains '|'" for name in unfit])
    if path.exists():
        try:
            theirs = read_classes(path)
        except InputError as error:
            dataset.warnings.append(f"the classes table that is already there cannot be used: {error}")
        else:
            used = set(map(class_key, {name for row in dataset.rows for name in row.labels}))
            lacking = sorted(names[key] for key in used - set(map(class_key, theirs.names)))
            if not lacking:
                return theirs
            dataset.warnings.append(f"{path} is already there and lacks {', '.join(lacking)}; add them")
    return draft_classes(list(names.values()))


def _frames(dataset: Dataset, classes: Classes, out: Path) -> Frames:
    """Files below the table's folder get relative paths, so that the folder can move."""
    rows, folder = dataset.rows, os.path.join(out.parent, "")
    index = {class_key(name): c for c, name in enumerate(classes.names)}
    columns = {name: index[class_key(name)] for name in {name for row in rows for name in row.labels}}
    labels = np.zeros((len(rows), len(index)), bool)
    for flags, row in zip(labels, rows, strict=True):
        flags[[columns[name] for name in row.labels]] = True
    return Frames(
        out,
        out.parent,
        [str(row.path).removeprefix(folder) for row in rows],
        [row.number for row in rows],
        labels,
        np.array([row.split for row in rows], "U5"),
        [row.video for row in rows],
        list(range(2, len(rows) + 2)),
    )


def _split(
    frames: Frames,
    classes: Classes,
    dataset: Dataset,
    lists: Mapping[str, Sequence[str]],
    resplit: bool,
    seed: int,
) -> Frames:
    """Keep the splits that are given, and draw the missing ones from the training videos."""
    if lists:
        frames.splits[:] = listed_splits(frames.videos, lists)
        dataset.notes.append("split: by the lists of videos")
    elif resplit or (frames.splits == "").all():
        frames.splits[:] = "train"
    else:
        dataset.notes.append("split: the source's own (--resplit draws one by video instead)")
    if unlisted := int((frames.splits == "").sum()):
        dataset.warnings.append(f"left out {unlisted:,} frames that are in no split")
        frames = frames.take(frames.splits != "")
        frames.lines = list(range(2, len(frames) + 2))
    missing = [split for split in SPLITS[1:] if split not in frames.splits]
    free = frames.splits == "train"
    if missing and free.any():
        pool = frames.take(free)
        frames.splits[free] = draw_splits(pool.videos, pool.labels, classes.groups, ["train", *missing], seed)
        if drawn := [split for split in missing if split in frames.splits]:
            dataset.notes.append(f"split: {' and '.join(drawn)} drawn by video, with seed {seed}")
    if nameless := frames.videos.count(""):
        dataset.warnings.append(
            f"{nameless:,} frames name no video, so a recording may lie in two splits; see --video-pattern"
        )
    return frames
