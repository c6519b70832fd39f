"""From any reader's rows to the two tables."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from endoshot.loaders.common.errors import InputError, listed, refuse
from endoshot.loaders.common.files import whole_file
from endoshot.loaders.common.folders import files_below
from endoshot.loaders.common.outputs import check_writable, is_stream, output_file
from endoshot.loaders.importers import registry
from endoshot.loaders.importers.detect import recognise
from endoshot.loaders.importers.known_classes import draft_classes, without_lone_classes
from endoshot.loaders.importers.matching.naming import is_image
from endoshot.loaders.importers.matching.numbering import NUMBERINGS
from endoshot.loaders.importers.matching.patients import keep_patients_together
from endoshot.loaders.importers.reading import CLASSES, Columns, Dataset, Request
from endoshot.loaders.importers.splits import (
    assign_splits,
    check_copies,
    judge_source_split,
    lists_of_patients,
    video_lists,
    without_unlisted,
)
from endoshot.loaders.media.crop import parse_crop
from endoshot.loaders.tables.classes import MAX_CLASSES, Classes, class_key, read_classes, write_classes
from endoshot.loaders.tables.csv_io import check_table_name
from endoshot.loaders.tables.frames import (
    Frames,
    warnings_file,
    with_common_names,
    write_frames,
    write_warnings,
)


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
    keep_split: bool = False,
    independent_frames: bool = False,
    seed: int = 0,
    columns: Columns | None = None,
    every: int | None = None,
    fps: float | None = None,
    triplets: bool = False,
    crop: str | None = None,
) -> Imported:
    """Write the frames table `out` and, unless one is there, `classes.csv` beside it. Warnings are kept there too.

    `numbering` and `video_offset` say how images meet numbered labels, where their names leave it open.
    `fps` is the rate of the videos from which images were taken once a second.
    `video_pattern` is a regular expression that finds the video in an image's path. The split comes from
    `lists` (split -> videos), or else from the source, unless `resplit` or it tears a video apart, which
    `keep_split` allows. What is still open is drawn with `seed`; frames that name no video only if they are
    `independent_frames`. An earlier, different `out` is kept with the ending `.bak`, then `.bak2` and so on.

    The format `auto` is recognised from the source. `columns` describes a `table`, and for other tables says what
    their unclear cells mean. `every` keeps one of so many frames of a video. `triplets` takes CholecT45's or
    CholecT50's triplets as the classes. `crop`, such as `bottom=15%`, takes the place of the format's own.
    """
    source, out = Path(os.path.abspath(source)), Path(os.path.abspath(out))
    classes_path, backups = out.with_name(CLASSES), _backups(out)
    written = out, classes_path, *backups, warnings_file(out)
    images = Path(os.path.abspath(images)) if images else None
    columns = columns or Columns()
    request = Request(source, images, numbering, video_offset, columns, every, fps, triplets, written)
    named = video_lists(lists or {})
    chosen = recognise(source) if format == "auto" and source.exists() else format
    problems = _option_problems(chosen, request, out)
    if seed < 0:
        problems.append(f"--seed {seed}: must not be negative")
    if keep_split and (resplit or named):
        problems.append("--keep-split cannot go with --resplit, --train, --val or --test")
    refuse(problems)
    check_table_name(out)
    check_writable(out)
    given_crop = None if crop is None else parse_crop(crop)

    dataset = registry.FORMATS[chosen].read(request)
    if chosen != format:
        dataset.notes.insert(0, f"format: {chosen}")
    refuse(dataset.problems)
    if not dataset.rows:
        raise InputError(f"{source}: holds no labelled frames")
    dataset.split_by_folders(request.image_root, least=2)
    if video_pattern is not None:
        _name_videos(dataset, video_pattern, request.image_root)
    given = [row.video for row in dataset.rows]
    videos = keep_patients_together(dataset, request.image_root)
    named = lists_of_patients(named, given=given, videos=videos, patients=[row.video for row in dataset.rows])
    dataset.crop = dataset.crop if given_crop is None else given_crop
    if dataset.crop:
        dataset.notes.append(f"crop: {dataset.crop} is cut off each frame (--crop changes that)")
    _note_unused(request, dataset)
    classes = _classes(dataset, source, classes_path)
    frames = _with_one_name_each(_frames(dataset, classes, out), dataset)
    if not named:
        judge_source_split(frames, dataset, resplit, keep_split)
    assign_splits(frames, classes, dataset, named, independent_frames, int(seed))
    frames = without_unlisted(with_common_names(replace(frames, videos=videos)), dataset)
    check_copies(frames, dataset)

    earlier = out.read_bytes() if out.is_file() else None
    with output_file(out) as target, whole_file(target) as partial:
        write_frames(partial, frames, classes)
        if earlier is not None and earlier != partial.read_bytes():
            with whole_file(backups[-1]) as kept:
                kept.write_bytes(earlier)
            dataset.notes.append(f"kept the earlier table as {backups[-1].name}")
    dataset.notes.append(f"wrote {out}")
    write_warnings(out, dataset.warnings)
    if dataset.warnings:
        dataset.notes.append(f"wrote {warnings_file(out)}: runs repeat these warnings in their reports")
    if classes_path.exists():
        dataset.notes.append(f"kept {classes_path}")
    else:
        write_classes(classes_path, classes)
        dataset.notes.append(f"wrote {classes_path}: a draft, so go over its groups and sentences")
    return Imported(frames, classes, dataset.notes, dataset.warnings + dataset.to_mend)


def _backups(out: Path) -> list[Path]:
    """Those that earlier imports kept, and last a free name. Any of them may hold a user's edits."""
    backups = [out.with_name(f"{out.name}.bak")]
    while os.path.lexists(backups[-1]):
        backups.append(out.with_name(f"{out.name}.bak{len(backups) + 1}"))
    return backups


def _option_problems(format: str, request: Request, out: Path) -> list[str]:
    inputs, columns = filter(None, (request.source, request.images)), request.columns
    problems = [f"{path}: no such file or folder" for path in inputs if not path.exists()]
    if format not in (*registry.FORMATS, "auto"):
        problems.append(f"unknown format {format!r}; choose from {', '.join(registry.FORMATS)}")
    if request.numbering not in ("auto", *NUMBERINGS):
        problems.append(f"--numbering {request.numbering}: choose from auto, {', '.join(NUMBERINGS)}")
    is_taken = out.name.lower() == CLASSES or out.resolve() == request.source.resolve()
    if is_taken or out.is_dir() or is_stream(out):
        problems.append(f"--out {out}: name a new file for the frames table, such as frames.csv")
    for option, is_given in (
        (registry.TRIPLETS, request.triplets),
        (registry.EVERY, request.every is not None),
        (registry.RATE, request.fps is not None),
        (registry.OFFSET, request.video_offset),
        (registry.ATTRIBUTES, columns.attributes),
        (registry.FLAGS, columns.blank or columns.minus_one or columns.half),
        (registry.COLUMNS, columns.named or columns.separator or columns.first_frame),
    ):
        takers = [name for name, one in registry.FORMATS.items() if option in one.options]
        if is_given and format not in takers:
            problems.append(f"{option} is for {', '.join(takers)}, not for {format}")
    if request.every is not None and request.every < 1:
        problems.append(f"--every must be at least 1, not {request.every}")
    if request.fps is not None and not 1 <= request.fps < math.inf:
        problems.append(f"--fps must be at least 1, not {request.fps}")
    return problems


def _note_unused(request: Request, dataset: Dataset) -> None:
    """Of the source's files. The join has counted the images."""
    used = dataset.read | {row.path for row in dataset.rows} | set(request.written)
    by_kind = defaultdict(list)
    for path in files_below(request.source):
        if path not in used and not is_image(path):
            by_kind[path.parent, path.suffix.lower()].append(request.below_source(path))
    kinds = []
    for own in by_kind.values():
        kinds += [f"{len(own):,} like {own[0]}"] if len(own) > 3 else own
    if kinds:
        dataset.notes.append(f"files not used: {listed(kinds, 20)}")


def _name_videos(dataset: Dataset, pattern: str, root: Path) -> None:
    """The folders above `root` count last, as a match in them would be the same for every frame."""
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InputError(f"--video-pattern {pattern}: not a regular expression: {error}") from None
    for row in dataset.rows:
        path = str(row.path)
        match = expression.search(path.removeprefix(f"{root}/")) or expression.search(path)
        row.video = (match[min(expression.groups, 1)] if match else "") or ""
        row.has_own_video = True
        if not row.video:
            raise InputError(f"--video-pattern {pattern}: finds nothing in {row.path}")


def _with_one_name_each(frames: Frames, dataset: Dataset) -> Frames:
    named = with_common_names(frames)
    if renamed := {(old, new) for old, new in zip(frames.videos, named.videos, strict=True) if old != new}:
        examples = listed((f"{old} is {new}" for old, new in sorted(renamed)), 5)
        dataset.notes.append(f"one operation counts as one video: {examples}")
    return named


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
            dataset.to_mend.append(f"the classes table that is already there cannot be used: {error}")
        else:
            used = set(map(class_key, {name for row in dataset.rows for name in row.labels}))
            lacking = sorted(names[key] for key in used - set(map(class_key, theirs.names)))
            if not lacking:
                return theirs
            dataset.to_mend.append(f"{path} is already there and lacks {listed(lacking)}; add them")
    return without_lone_classes(dataset.draft or draft_classes(list(names.values()), dataset.rows))


def _frames(dataset: Dataset, classes: Classes, out: Path) -> Frames:
    """Files below the table's folder get relative paths, so that the folder can move."""
    rows, folder = dataset.rows, os.path.join(out.parent, "")
    for path in {row.path for row in rows}:
        if re.search(r"[\n\ud800-\udfff]", str(path)):
            raise InputError(f"{str(path)!a}: its name has a line break or is not UTF-8; rename it")
    index = {class_key(name): c for c, name in enumerate(classes.names)}
    columns = {name: index[class_key(name)] for name in {name for row in rows for name in row.labels}}
    labels = np.zeros((len(rows), len(index)), bool)
    for flags, row in zip(labels, rows, strict=True):
        flags[[columns[name] for name in row.labels]] = True
    in_video = (row.origin if row.number is None else row.number for row in rows)
    return Frames(
        table=out,
        root=out.parent,
        paths=[str(row.path).removeprefix(folder) for row in rows],
        numbers=[row.number for row in rows],
        labels=labels,
        splits=np.array([row.split for row in rows], "U5"),
        videos=[row.video for row in rows],
        lines=list(range(2, len(rows) + 2)),
        folds=[row.fold for row in rows],
        origins=["" if number is None else str(number) for number in in_video],
        patients=[row.patient for row in rows],
        crop=dataset.crop,
    )
