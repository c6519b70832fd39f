"""The frames table: where each frame is, what it shows and which split it belongs to."""

import functools
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path, PureWindowsPath

import numpy as np

from endoshot.loaders.common.errors import InputError, refuse
from endoshot.loaders.common.files import write_text
from endoshot.loaders.media.crop import WHOLE, Crop, parse_crop
from endoshot.loaders.source import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Source
from endoshot.loaders.tables.classes import Classes, class_key
from endoshot.loaders.tables.csv_io import (
    Table,
    open_table,
    parse_flag,
    parse_whole_number,
    text_lines,
    write_table,
)
from endoshot.loaders.tables.data_frames import table_root
from endoshot.loaders.tables.video_names import (
    common_names,
    divided_video,
    operation_key,
    without_placeholder,
)

SPLITS = ("train", "val", "test")
OTHER_FLAGS = "`endoshot import table` can be told what blank, -1 and 0.5 mean"
COLUMNS = ("path", "frame", "labels", "video", "split", "crop")
PATIENT_COLUMNS = ("patient_id", "patient")
LIKELY_PATIENT_COLUMNS = ("patient_no", "patient_number", "subject_id")  # taken if they group the videos
VIDEO_COLUMNS = ("video", "video_id", "video_name", "patient", "patient_id")
ONE_CROP = "all frames of a run have one crop"


@dataclass(eq=False)
class Frames:
    """The rows of a frames table, column by column."""

    table: Path
    root: Path  # what relative paths start from
    paths: list[str]  # as the table has them
    numbers: list[int | None]  # the frame of a video file, from 0; None for an image
    labels: np.ndarray  # bool [frames, classes]
    splits: np.ndarray  # "train", "val" or "test"
    videos: list[str]  # "" where the table names none
    lines: list[int]  # rows as a spreadsheet numbers them
    folds: list[str] = field(default_factory=list)  # read in place of the splits, if the table has them
    crop: Crop = WHOLE  # of every frame
    names_crop: bool = False  # whether the table says so, if only with `none`
    warnings: tuple[str, ...] = ()  # of the import that wrote the table
    origins: list[str] = field(default_factory=list)  # the `frame` cells, if the table has that column
    patients: list[str] = field(default_factory=list)  # likewise

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, indices: Sequence[int] | np.ndarray) -> "Frames":
        """These rows, in this order."""
        index = np.asarray(indices)
        rows = (np.flatnonzero(index) if index.dtype == bool else index).tolist()
        return replace(
            self,
            paths=[self.paths[i] for i in rows],
            numbers=[self.numbers[i] for i in rows],
            labels=self.labels[rows],
            splits=self.splits[rows],
            videos=[self.videos[i] for i in rows],
            lines=[self.lines[i] for i in rows],
            folds=[self.folds[i] for i in rows] if self.folds else [],
            origins=[self.origins[i] for i in rows] if self.origins else [],
            patients=[self.patients[i] for i in rows] if self.patients else [],
        )

    def source(self, i: int) -> Source:
        """Row i's file, as an absolute path, and its frame in that file."""
        return Source(self.root.absolute() / self.paths[i].replace("\\", "/"), self.numbers[i], self.crop)

    def name(self, i: int) -> str:
        return frame_name(self.paths[i], self.numbers[i])

    def by_name(self) -> list[int]:
        """The rows in an order that the table's own has no say in. Stored untrained scores are in it."""
        return sorted(range(len(self)), key=self.name)

    def where(self, i: int) -> str:
        """Row i's place, to begin a message with."""
        return f"{self.table}, row {self.lines[i]}"


def no_frames(table: Path, root: Path) -> Frames:
    return Frames(table, root, [], [], np.empty(0), np.empty(0), [], [])


def video_name(frames: Frames, row: int) -> str:
    """The `video` cell, or else the video file; empty for an image that names none."""
    return frames.videos[row] or ("" if frames.numbers[row] is None else frames.paths[row])


def video_names(frames: Frames) -> list[str]:
    """Each row's `video_name`."""
    return frames.videos if all(frames.videos) else [video_name(frames, row) for row in range(len(frames))]


def with_common_names(frames: Frames) -> Frames:
    """With one name for each operation and each patient, however their rows spell it."""
    frames = named_by_files(frames, frames.videos)
    names, stated = video_names(frames), set(frames.patients)
    videos = map(common_names(names, stated).get, names, frames.videos)
    patients = map(common_names(stated, stated).get, frames.patients, frames.patients)
    return replace(frames, videos=list(videos), patients=list(patients))


def named_by_files(frames: Frames, known: Iterable[str]) -> Frames:
    """A video file that names no video takes that of `known` which its file name spells, as clips/video01.mp4 does."""
    if all(frames.videos):
        return frames
    by_key = {operation_key(name): name for name in sorted(set(known)) if name}
    name_of = functools.cache(lambda path: by_key.get(operation_key(PureWindowsPath(path).name), ""))
    rows = zip(frames.videos, frames.paths, frames.numbers, strict=True)
    return replace(
        frames, videos=[video if video or at is None else name_of(path) for video, path, at in rows]
    )


def join_frames(tables: Sequence[Frames]) -> Frames:
    """One after another, with the first one's root."""
    if other := next((table for table in tables if table.crop != tables[0].crop), None):
        raise InputError(
            f"{other.table} has the crop {other.crop}, and {tables[0].table} {tables[0].crop}; {ONE_CROP}"
        )
    return Frames(
        tables[0].table,
        tables[0].root,
        [path for table in tables for path in table.paths],
        [number for table in tables for number in table.numbers],
        np.concatenate([table.labels for table in tables]),
        np.concatenate([table.splits for table in tables]),
        [video for table in tables for video in table.videos],
        [line for table in tables for line in table.lines],
        folds=[fold for table in tables for fold in table.folds] if all(t.folds for t in tables) else [],
        crop=tables[0].crop,
        origins=[cell for table in tables for cell in frame_cells(table)],
        patients=[patient for table in tables for patient in patient_cells(table)],
    )


def frame_cells(frames: Frames) -> list[str]:
    """The column `frame`. Beside an image it gives the time for `--context video`."""
    return frames.origins or ["" if number is None else str(number) for number in frames.numbers]


def patient_cells(frames: Frames) -> list[str]:
    """The column `patient`, empty if the table has none."""
    return frames.patients or [""] * len(frames)


def frame_key(root: str, path: str, number: int | None) -> str:
    """Equal for two spellings of one frame. It works on the text alone, so it costs no disk access."""
    path = path.replace("\\", "/")
    path = os.path.normpath(path if path[:1] == "/" else f"{root}/{path}")
    return path if number is None else f"{path}\0{number}"


def frame_name(path: str, number: int | None) -> str:
    """A frame as messages name it."""
    return path if number is None else f"frame {number} of {path}"


def read_location(table: Table, row: int, path: str, frame: str) -> int | None:
    """Check a row's `path` and `frame` cells, and return the frame's number in a video file."""
    suffix = path[path.rfind(".") :].lower()
    if not path or "\0" in path or "\n" in path:
        table.complain(row, f"{path[:80]!r} is not a path" if path else "the path is empty")
    elif suffix in IMAGE_SUFFIXES or suffix in (".ppm", ".pgm"):
        return None  # beside an image, `frame` only says where it once came from
    elif frame:
        number = parse_whole_number(frame)
        if number is None:
            table.complain(row, f"frame {frame!r} is not a whole number from 0, in plain digits", "frame")
        return number
    elif suffix in VIDEO_SUFFIXES:
        table.complain(row, f"{path} is a video, so the row needs a number in a 'frame' column", "video")
    return None


def warnings_file(table: Path) -> Path:
    """Where an import keeps its warnings, one a line."""
    return table.with_name(f"{table.name}.warnings")


def read_warnings(table: Path) -> tuple[str, ...]:
    path = warnings_file(table)
    return tuple(filter(None, map(str.strip, text_lines(path)))) if path.is_file() else ()


def write_warnings(table: Path, warnings: Sequence[str]) -> None:
    if text := "".join(" ".join(warning.split()) + "\n" for warning in dict.fromkeys(warnings)):
        write_text(warnings_file(table), text.encode(errors="replace").decode())  # paths need not be UTF-8
    else:
        warnings_file(table).unlink(missing_ok=True)


def has_splits(path: Path, classes: Classes) -> bool:
    """Whether a frames table has a column `split` with anything in it."""
    table = open_table(path, [*COLUMNS, *classes.names])
    return table.has("split") and any(cell for _, cell in table.cells_of("split"))


def read_frames(
    path: Path, classes: Classes, root: Path | None = None, with_splits: bool = True, as_written: bool = False
) -> Frames:
    """Read a frames table, or list all its problems. The files that it names need not exist.

    Unless `with_splits`, every row counts as a training frame, and a column `fold` is read. `as_written` is for the
    tables of a stored run: each spelling of a video stays, a row may end early, `crop` is not read, and only the
    column `video` names videos.
    """
    frames, problems = read_valid_frames(path, classes, root, with_splits, as_written)
    refuse(problems)
    return frames


def read_valid_frames(
    path: Path, classes: Classes, root: Path | None, with_splits: bool = True, as_written: bool = False
) -> tuple[Frames, list[str]]:
    """The rows that can be read, and all problems. It raises only if the table as a whole is unusable."""
    table = open_table(path, [*COLUMNS, *classes.names])
    read_labels = _label_reader(table, classes)
    path_at, split_at = table.column("path"), table.column("split") if with_splits else None
    fold_at = table.column("fold") if table.has("fold") and not with_splits else None
    frame_at, video_at = table.column("frame", False), table.column("video", False)
    others, patients = table.free(VIDEO_COLUMNS[1:], classes.names), patient_column([table], classes.names)
    patient_at = table.column(patients) if patients else None
    others_at, name_in = list(map(table.column, others)), functools.cache(without_placeholder)
    has_frame = table.has("frame")
    crop_at = table.column("crop") if table.has("crop") and not as_written else None
    refuse(table.problems)

    root = (table_root(path) if root is None else root).absolute()
    frames = no_frames(path, root)
    labels, splits = bytearray(), bytearray()
    split_codes = {split: code for code, split in enumerate(SPLITS)}
    videos: dict[str, str] = {}  # one string per video rather than one per row
    crops: dict[str, int] = {}  # the first row with each cell
    for row, cells in table.rows(may_end_early=as_written):
        complaints = table.complaints
        if crop_at is not None:
            crops.setdefault(cells[crop_at], row)
        number = read_location(table, row, cells[path_at], cells[frame_at])
        flags, causes = read_labels(cells)
        for kind in causes:
            table.complain(row, causes[kind], kind)
        written = "train" if split_at is None else cells[split_at]
        split = split_codes.get(written.lower())
        if split is None:
            cause = f"unknown split {written!r}" if written else "no split"
            table.complain(row, f"{cause}; use train, val or test")
        if split is None or table.complaints > complaints:
            continue
        frames.paths.append(cells[path_at])
        frames.numbers.append(number)
        video = cells[video_at] if as_written else name_in(cells[video_at])
        if not video and not as_written:
            video = next(filter(None, (name_in(cells[at]) for at in others_at)), "")
        frames.videos.append(videos.setdefault(video, video))
        frames.lines.append(row)
        if has_frame:
            frames.origins.append(cells[frame_at])
        if patient_at is not None:
            frames.patients.append(name_in(cells[patient_at]))
        if fold_at is not None:
            numbered = parse_whole_number(cells[fold_at])
            frames.folds.append(cells[fold_at].casefold() if numbered is None else str(numbered))
        labels += flags
        splits.append(split)
    frames.labels = np.frombuffer(labels, bool).reshape(len(frames), len(classes.names))
    frames.splits = np.array(SPLITS)[np.frombuffer(splits, np.uint8)]
    frames.crop, frames.names_crop = common_crop(path, crops), any(crops)
    frames.warnings = read_warnings(path)
    if not frames.paths and not table.problems:
        raise InputError(f"{path}: the table lists no frames")
    if patients in LIKELY_PATIENT_COLUMNS and not _patients_group_videos(frames):
        frames.patients = []
    if as_written:
        return frames, table.problems + repeated_frames(frames)
    named = with_common_names(frames)
    return named, table.problems + repeated_frames(named) + _video_of_two_patients(named, frames.videos)


def patient_column(tables: Sequence[Table], taken: Sequence[str]) -> str | None:
    """Of those that have no other use, the first that names anybody: anonymising may have emptied one."""

    def names_anybody(name: str) -> bool:
        return any(without_placeholder(cell) for table in tables for _, cell in table.cells_of(name))

    likely = [name for name in LIKELY_PATIENT_COLUMNS if all(table.has(name) for table in tables)]
    names = tables[0].free([*PATIENT_COLUMNS, *likely], taken)
    return max(names, key=names_anybody) if len(names) > 1 else next(iter(names), None)


def _patients_group_videos(frames: Frames) -> bool:
    videos = video_names(frames)
    named = set(compress(frames.patients, videos)) - {""}
    return len(named) > 1 and not divided_video(videos, frames.patients)


def _video_of_two_patients(frames: Frames, written: list[str]) -> list[str]:
    """One problem, if there is such a name. Two recordings under it would be measured and smoothed as one."""
    first: dict[str, str] = {}
    for row, (video, patient) in enumerate(zip(frames.videos, patient_cells(frames), strict=True)):
        if video and patient and first.setdefault(video, patient) != patient:
            return [
                f"{frames.where(row)}: video {video} has the patients {first[video]} and {patient}. If they are one, "
                f"give them one name. If not, call this video {patient}/{written[row]}; `endoshot import table` does "
                "so where each patient numbers their own videos"
            ]
    return []


def common_crop(path: Path, first_rows: dict[str, int]) -> Crop:
    """The one crop of a table, from each different cell of its column and a row that has it."""
    crops = {row: parse_crop(cell, f"{path}, row {row}: the crop") for cell, row in first_rows.items()}
    first = next(iter(crops.values()), WHOLE)
    for row, crop in crops.items():
        if crop != first:
            raise InputError(f"{path}, row {row}: the crop is {crop} here and {first} above; {ONE_CROP}")
    return first


def _label_reader(table: Table, classes: Classes) -> Callable[[list[str]], tuple[bytes, dict[str, str]]]:
    """A function from a row's cells to one byte per class, and what is wrong with those cells, by kind."""
    if not classes.names:  # the caller wants only the frames
        return lambda cells: (b"", {})
    index = {class_key(name): c for c, name in enumerate(classes.names)}
    flag_columns = sum(map(table.has, classes.names))
    labels_is_a_class = "labels" in index and flag_columns == len(index) > 1

    # Rows repeat a few combinations of labels, so each combination is parsed once.
    @functools.lru_cache(4096)
    def from_names(cell: str) -> tuple[bytes, dict[str, str]]:
        flags, causes = bytearray(len(index)), {}
        for name in filter(None, map(str.strip, cell.split("|"))):
            if (c := index.get(class_key(name))) is not None:
                flags[c] = 1
            else:
                cause = f"unknown class {name!r}; labels are names in the classes table, joined by '|'"
                causes[cause] = cause
        return bytes(flags), causes

    @functools.lru_cache(4096)
    def from_flags(cells: tuple[str, ...]) -> tuple[bytes, dict[str, str]]:
        flags = list(map(parse_flag, cells[1:]))
        causes = {
            name: f"column {name!r} holds {cell!r}, not 0 or 1; {OTHER_FLAGS}"
            for name, cell, flag in zip(classes.names, cells[1:], flags, strict=True)
            if flag is None
        }
        return bytes(map(bool, flags)), causes

    if flag_columns and (labels_is_a_class or not table.has("labels")):
        columns = table.claim_class_columns(classes.names, COLUMNS)
        pick = operator.itemgetter(columns[0], *columns)  # with two items or more it always gives a tuple
        return lambda cells: from_flags(pick(cells))
    labels_at = table.column("labels")
    return lambda cells: from_names(cells[labels_at])


def repeated_frames(frames: Frames) -> list[str]:
    """A frame may be listed again only to weigh it more in training."""
    root, first_rows, problems = str(frames.root), dict[str, int](), []
    for i, (path, number) in enumerate(zip(frames.paths, frames.numbers, strict=True)):
        if (first := first_rows.setdefault(frame_key(root, path, number), i)) == i:
            continue
        if frames.splits[first] != frames.splits[i]:
            cause = f"is in two splits: {frames.splits[i]} here and {frames.splits[first]} in"
        elif (frames.labels[first] != frames.labels[i]).any():
            cause = "is listed twice, with other labels in"
        elif frames.splits[i] != "train":
            cause = "would be scored twice: it is also in"
        else:
            continue
        problems.append(f"{frames.where(i)}: {frames.name(i)} {cause} row {frames.lines[first]}")
    return problems


def write_frames(path: Path, frames: Frames, classes: Classes) -> None:
    """Write a table that `read_frames` reads back. Paths stay as they are, relative to `frames.root`."""
    joined = functools.lru_cache(4096)(lambda flags: "|".join(compress(classes.names, flags)))
    columns = {
        "path": frames.paths,
        "frame": frame_cells(frames),
        "labels": [joined(row.tobytes()) for row in frames.labels.astype(bool)],
        "video": frames.videos,
        "split": frames.splits.tolist(),
    }
    if not any(columns["frame"]):
        del columns["frame"]
    if any(frames.patients):
        is_a_class = "patient" in map(class_key, classes.names)
        columns["patient_id" if is_a_class else "patient"] = frames.patients
    if any(frames.folds):
        columns["fold"] = frames.folds
    if frames.crop:
        columns["crop"] = [str(frames.crop)] * len(frames)
    write_table(path, list(columns), zip(*columns.values(), strict=True))
