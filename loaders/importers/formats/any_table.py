"""Any table of labels: a row for each image, clip or frame. Most datasets' readers only say what its columns are."""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.importers.columns import FLAG, LabelReader
from endoshot.loaders.importers.known_classes import in_known_order
from endoshot.loaders.importers.matching.by_name import ImagesByName
from endoshot.loaders.importers.matching.by_number import FramesByNumber, LabelledVideo
from endoshot.loaders.importers.matching.clips import Clips
from endoshot.loaders.importers.matching.intervals import ENDS, MOMENTS, STARTS, columns_like, read_interval
from endoshot.loaders.importers.matching.naming import is_image, is_video
from endoshot.loaders.importers.matching.numbering import FPS, Counting
from endoshot.loaders.importers.reading import CLASSES, Columns, Dataset, Request
from endoshot.loaders.tables.classes import Classes, class_key, read_classes
from endoshot.loaders.tables.csv_io import (
    Table,
    name_key,
    open_table,
    open_tables,
    parse_flag,
    parse_whole_number,
)
from endoshot.loaders.tables.frames import (
    LIKELY_PATIENT_COLUMNS,
    VIDEO_COLUMNS,
    common_crop,
    patient_column,
    read_warnings,
)
from endoshot.loaders.tables.video_names import without_placeholder

PATHS = ("filename", "file", "image", "image_path", "file_path", "image_name", "clip_name", "#filename")
USUAL = {  # for what the options leave open
    "path": ("path", *PATHS),
    "frame": ("frame",),
    "video": ("video",),
    "split": ("split",),
    "fold": ("fold",),
    "labels": ("labels", "region_attributes"),  # the second is VIA's
}
EXPECTED = [*(name for names in USUAL.values() for name in names), "start", "end"]
ROBOFLOW_FILE = re.compile("_classes", re.IGNORECASE)
LABEL_ENDING = re.compile(r"[ _.-]+(?:labels?|annotations?|tools?|instruments?)$", re.IGNORECASE)


def read(request: Request) -> Dataset:
    """Read one table, or a folder's. Without a path or video column, each file or sheet is one video's."""
    given, files = request.columns, request.label_files("*.[ct]sv")
    files = [file for file in files if file.name.lower() != CLASSES] or files
    keys = [given.path] if given.path else USUAL["path"]
    opened = [open_tables(file, [*given.named, *EXPECTED], keys) for file in files]
    tables = [table for own, _ in opened for table in own]
    columns = _with_interval(_with_usual_names(given, tables, any(map(tables[0].has, keys))), tables[0])
    if name_key(columns.path or "") == "path":
        dataset = _read_own(request, tables, columns)
    elif columns.path or columns.start:
        dataset = by_path(request, tables, columns)
    elif columns.frame:
        counting = Counting("frame-from-1" if columns.first_frame else "frame", is_native=True)
        dataset = by_frame(request, tables, columns, counting, lambda stem: LABEL_ENDING.sub("", stem))
    else:
        raise InputError(
            f"{tables[0].path}: say which column names the frames, with --path-column or --frame-column"
        )
    if not given.patient and columns.patient in LIKELY_PATIENT_COLUMNS:
        dataset.likely_patients = columns.patient
    is_unheeded = request.numbering == "frame-from-1" and not given.first_frame and not dataset.problems
    if is_unheeded and dataset.rows and all(row.number is not None for row in dataset.rows):
        raise InputError("--numbering is for images. If the labels count from 1, give --first-frame 1")
    if sheets := [sheet for _, others in opened for sheet in others]:
        dataset.warnings.append(f"sheets not read, as they lack columns of the others: {listed(sheets)}")
    if columns.start:
        dataset.notes.append(
            f"a row holds from {columns.start!r} to {columns.end!r}; other frames show no class"
        )
    if columns.labels:
        dataset.names = in_known_order(dataset.names)
    return dataset


def _with_usual_names(given: Columns, tables: list[Table], has_paths: bool) -> Columns:
    """A column that an option names has no second use, but that of the folds or videos may name videos or patients."""
    table, taken = tables[0], replace(given, fold=None, video=None).named
    if not (given.labels or given.classes or any(map(table.has, USUAL["labels"])) or _lists_patients(tables)):
        taken.append("patient")
    free = {role: table.free(names, given.named) for role, names in USUAL.items()}
    # Without a path, a video's name must say which file is meant, and a patient's does not.
    free["video"] = table.free(VIDEO_COLUMNS if has_paths else USUAL["video"], taken)
    found: dict[str, Any] = {
        role: names[0]
        for role, names in free.items()
        if names and not getattr(given, role) and not (role == "labels" and given.classes)
    }
    return replace(given, **found, patient=given.patient or patient_column(tables, taken))


def _lists_patients(tables: list[Table]) -> bool:
    """Whether the column `patient` names several. Among 0/1 columns it may be a class instead."""
    cells = {cell for table in tables if table.has("patient") for _, cell in table.cells_of("patient")}
    names = [cell for cell in filter(without_placeholder, cells) if not FLAG.fullmatch(cell)]
    return sum(parse_flag(name) is None for name in names) > 1


def needs_no_options(file: Path) -> bool:
    """Whether it is a frames table of our own, or VIA's export."""
    with contextlib.suppress(InputError):
        table = open_table(file, EXPECTED)
        is_own = table.has("path") and (table.has("labels") or table.has("split"))
        return is_own or table.has("region_attributes")
    return False


def _read_own(request: Request, tables: list[Table], columns: Columns) -> Dataset:
    """A table like our own keeps its crop and warnings, and the groups and sentences of the classes beside it."""
    known = Classes((), (), ())
    with contextlib.suppress(InputError):
        known = read_classes(tables[0].path.with_name(CLASSES))
    if any(re.search("[,;]", name) for name in known.names):
        columns = replace(columns, separator=columns.separator or "|")
    crops = {cell: row for table in tables if table.has("crop") for row, cell in table.cells_of("crop")}
    has_crop = any("=" in cell for cell in crops)
    dataset = by_path(request, tables, columns, ["crop"] if has_crop else [])
    dataset.warnings += [warning for table in tables for warning in read_warnings(table.path)]
    if has_crop:
        dataset.crop = common_crop(tables[0].path, crops)
    if set(map(class_key, set(dataset.names))) <= set(map(class_key, known.names)):
        dataset.draft = known
    return dataset


def read_roboflow(request: Request) -> Dataset:
    """Roboflow's multi-label export has a `_classes.csv` in each split. `Unlabeled` marks images with no class."""
    files = request.label_files("*.csv", ROBOFLOW_FILE, "_classes.csv")
    tables = (open_table(file, ["filename"]) for file in files)
    return by_path(request, tables, Columns(path="filename"), ["Unlabeled"])


def _with_interval(columns: Columns, table: Table) -> Columns:
    """With the columns of a start and an end, if the table has one of each and numbers no frames."""
    if not columns.frame:
        starts = [columns.start] if columns.start else columns_like(STARTS, table, columns.named)
        ends = [columns.end] if columns.end else columns_like(ENDS, table, columns.named)
        path, video = (columns.path, columns.video) if columns.path else (columns.video, None)
        names_images = path and any(is_image(cell) for _, cell in islice(table.cells_of(path), 1))
        if len(starts) == len(ends) == 1 and not names_images:
            return replace(columns, path=path, video=video, start=starts[0], end=ends[0])
    if columns.start or columns.end:
        raise InputError(
            f"{table.path}: intervals need --start-column, --end-column, video files and no column of frames"
        )
    return columns


def by_path(
    request: Request,
    tables: Iterable[Table],
    columns: Columns,
    no_class: Sequence[str] = (),
    video_of: Callable[[str], str] = lambda path: "",
) -> Dataset:
    """Rows that name an image, a frame or an interval of a video file, or a whole clip."""
    dataset = Dataset()
    reader = LabelReader(columns, request.columns, dataset, no_class)
    images, clips = ImagesByName(request, dataset), Clips(request, dataset)

    def names_image(name: str) -> bool:
        return not is_video(name) and (images.has(name) or not clips.has(name))

    for table in tables:
        own_split = request.split_of(table.path)
        times = [one for like in (STARTS, ENDS, MOMENTS) for one in columns_like(like, table, columns.named)]
        for row in reader.rows(table, names_image):
            if row.is_skipped and not columns.start:
                continue
            row.path = row.path if columns.path else LABEL_ENDING.sub("", table.title)
            name, folder = row.path, row.video
            row.split, row.video = row.split or own_split, row.video or video_of(name)
            if row.keep == "0":  # perhaps for its faults, so a copy of the table takes the complaints
                if name and (interval := read_interval(replace(row, table=replace(table)), columns)):
                    clips.leave_out(row, interval)
            elif not name:
                row.complain("the path is empty")
            elif columns.start:
                if interval := read_interval(row, columns):
                    clips.add(row, interval)
            elif names_image(name):
                image = replace(row.as_row(), origin=parse_whole_number(row.frame))
                images.add(name, image, table.path, row.where, folder)
            elif row.frame:
                if (frame := row.frame_number(columns.first_frame)) is not None:
                    clips.add(row, frame)
            elif times:
                row.complain(
                    f"its labels would go to all of {name}, though the table has times in {listed(map(repr, times))}. "
                    "Name an interval with --start-column and --end-column, or delete those columns",
                    "times",
                )
            else:
                clips.add(row, None)
    reader.finish()
    return clips.finish(images)


def by_frame(
    request: Request,
    tables: Iterable[Table],
    columns: Columns,
    counting: Counting,
    video_of: Callable[[str], str] = lambda stem: stem,
    no_class: Sequence[str] = (),
) -> Dataset:
    """Rows that number the frames of the video in their `video` cell, or else of that in the table's name."""
    dataset, videos = Dataset(), list[LabelledVideo]()
    reader = LabelReader(columns, request.columns, dataset, no_class)
    for table in tables:
        own_name = video_of(table.title)
        found = {} if columns.video else {own_name: LabelledVideo(table.path, own_name)}
        for row in reader.rows(table):
            name = row.video or own_name
            video = found.get(name) or found.setdefault(name, LabelledVideo(table.path, name))
            if (number := row.frame_number(columns.first_frame)) is None:
                continue
            frame = number * FPS if counting.in_seconds else number
            if row.is_skipped:
                video.last_skipped = max(video.last_skipped, frame)
                if row.keep == "0":
                    video.not_kept.append(frame)
            elif frame in video.rows:
                row.complain(f"frame {row.frame} is listed twice", "twice")
            else:
                video.rows[frame] = row.as_row()
        videos += found.values()
    reader.finish()
    return FramesByNumber(request, dataset, counting).join(videos)
