"""The frames that a model is given: files, folders, tables and pictures in memory. No model is needed to check them."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from endoshot.engine.settings import Options
from endoshot.loaders.common.errors import InputError, listed, refuse
from endoshot.loaders.common.folders import files_below
from endoshot.loaders.common.log import log
from endoshot.loaders.decode import count_frames, unreadable_reason
from endoshot.loaders.media.crop import Crop, parse_crop
from endoshot.loaders.media.pillow_decoder import NO_RANGE, upright_rgb
from endoshot.loaders.media.video import frame_times, probe_video
from endoshot.loaders.pretrained import Pretrained, is_feature_file
from endoshot.loaders.pretrained.feature_file import map_features, rows_not_finite
from endoshot.loaders.source import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Source
from endoshot.loaders.tables.classes import Classes
from endoshot.loaders.tables.csv_io import plain_name
from endoshot.loaders.tables.data_frames import is_data_frame, table_file
from endoshot.loaders.tables.frame_seconds import recordings
from endoshot.loaders.tables.frames import Frames, read_frames

Given = Any
"""A path, a DataFrame, a PIL image, a uint8 RGB array `[height, width, 3]` or `[N, height, width, 3]`, or a list."""
Picture = Image.Image | np.ndarray
SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
TABLES = (".csv", ".tsv", ".txt", ".xlsx")
NEAR = 5  # gaps between a video's rows, whose median is the usual one there


@dataclass
class Inputs:
    """Frames to score. They get the crop of the options, or else their table's, or else `crop`."""

    options: Options
    crop: Crop
    sources: list[Source] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    """As the scores name them. A byte of a file's name that is not UTF-8 is written as in `\\xe9`."""
    held: dict[int, Picture] = field(default_factory=dict)
    """The frames that need no decoding: pictures in memory, or the rows of a file of features."""
    unreadable: dict[int, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    """What the decoder had to say while they were scored."""
    steps: dict[str, int] = field(default_factory=dict)
    """By absolute path, for `step`."""
    tables: dict[int, Frames] = field(default_factory=dict)
    """By the place of their first row."""

    def add(self, inputs: Given, every: int = 1, features: Pretrained | None = None) -> "Inputs":
        """A model on a file of `features` takes only such files."""
        if type(every) is not int or every < 1:
            raise InputError(f"--every must be a whole number of at least 1, not {every!r}")
        for item in _items(inputs):
            if features:
                self._add_features(item, every, features)
            elif not isinstance(item, Path):
                self.held[len(self.sources)] = item
                self._append([Source(Path(f"<frame {len(self.sources)}>"))], self.crop)
            elif plain_name(item).suffix.lower() in TABLES and not item.is_dir():
                no_classes = Classes((), (), ())
                self.add_table(read_frames(item, no_classes, root_of(self.options), with_splits=False))
            else:
                for file in list_files(item):
                    self._add_file(file, every)
        if not self.sources:
            raise InputError("there is nothing to score")
        return self.checked()

    def add_table(self, frames: Frames) -> "Inputs":
        sources, start = list(map(frames.source, range(len(frames)))), len(self.sources)
        self.tables[start] = frames
        for row, source in enumerate(sources, start):
            if cause := unreadable_reason(source):
                self.unreadable[row] = cause
        self._append(sources, frames.crop if frames.names_crop else self.crop)
        self.paths[start:] = frames.paths
        return self

    def checked(self) -> "Inputs":
        if not self.options.skip_unreadable or len(self.unreadable) == len(self.sources):
            refuse(self.problems(self.unreadable))
        return self

    def problems(self, causes: Mapping[int, str]) -> list[str]:
        lines = dict[tuple[str, str], str]()
        for row in sorted(causes):
            path, frame, _ = self.sources[row]
            name, start = self._where(row) + self.paths[row], f", from frame {frame}"
            lines.setdefault(
                (name, causes[row]), f"{name}{start if frame and self.step(path) else ''}: {causes[row]}"
            )
        return list(lines.values())

    def step(self, file: Path) -> int | None:
        """If it was given whole, how many of its frames a scored one stands for."""
        return self.steps.get(os.path.abspath(file))

    def spans(self, rows: Sequence[int]) -> np.ndarray:
        """As `Prediction.spans`."""
        sources, spans = [self.sources[row] for row in rows], np.full((len(rows), 2), np.nan)
        for video, own in video_rows(sources).items():
            times, numbers = frame_times(video), np.array([sources[row].frame for row in own])
            last = np.median(np.diff(times)) if len(times) > 1 else 1 / (probe_video(video).fps or 1)
            times = np.append(times, times[-1] + last)
            step = self.step(video) or _table_steps(numbers)
            ends = np.minimum(numbers + step, np.append(numbers[1:], len(times) - 1))
            spans[own] = times[np.stack([numbers, ends], 1).clip(max=len(times) - 1)]
        return spans

    def recordings(self, rows: Sequence[int]) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each video among these rows, its rows and their seconds. Only a table gives images a video."""
        found, loose = [], np.array(rows)
        for start, table in self.tables.items():
            inside = (start <= loose) & (loose < start + len(table))
            own, loose = loose[inside], loose[~inside]
            found += [(own[places], seconds) for places, seconds in recordings(table, own - start)]
        for places in video_rows([self.sources[row] for row in loose]).values():
            found.append((loose[places], self.spans(loose[places].tolist())[:, 0]))
        return found

    def _where(self, row: int) -> str:
        for start, table in self.tables.items():
            if start <= row < start + len(table):
                return f"{table.where(row - start)}: "
        return ""

    def _append(self, sources: list[Source], crop: Crop) -> None:
        crop = crop if self.options.crop is None else parse_crop(self.options.crop)
        self.sources += [Source(path, frame, crop) for path, frame, _ in sources]
        self.paths += [os.fsencode(sources[0].path).decode(errors="backslashreplace")] * len(sources)

    def _add_file(self, file: Path, every: int) -> None:
        """Unless it was given before."""
        if not self.step(file):
            sources, self.steps[os.path.abspath(file)] = list_sources(file, every), every
            if cause := unreadable_reason(sources[-1]):
                self.unreadable[len(self.sources) + len(sources) - 1] = cause
            self._append(sources, self.crop)

    def _add_features(self, path: Path | Picture, every: int, model: Pretrained) -> None:
        """A row's number stands as its frame's."""
        if not isinstance(path, Path) or not is_feature_file(path):
            raise InputError(
                f"{path if isinstance(path, Path) else 'a picture'}: the run was trained on the features in "
                f"{model.name} and has no model to look at frames with; give a .npy file of their features"
            )
        if self.options.crop is not None and parse_crop(self.options.crop) != self.crop:
            raise InputError(f"--crop needs frames, and {path} holds only features")
        if self.step(path):
            return
        self.steps[os.path.abspath(path)] = every
        features, start = np.asarray(map_features(path))[::every], len(self.sources)
        if features.shape[1] != model.width:
            raise InputError(f"{path}: has {features.shape[1]} features a row, and the run has {model.width}")
        self.held |= dict(enumerate(features, start))
        for row in rows_not_finite(features):
            self.unreadable[start + row] = f"row {row * every + 1} is not finite"
        self._append([Source(path, row * every) for row in range(len(features))], self.crop)


def root_of(options: Options) -> Path | None:
    return Path(options.root) if options.root else None


def video_rows(sources: Sequence[Source]) -> dict[Path, np.ndarray]:
    """For each video file, under its first spelling, the places of its frames in the order of time."""
    found: dict[Path, list[tuple[int, int]]] = defaultdict(list)
    spellings, absolute = dict[str, Path](), cache(os.path.abspath)
    for row, (path, frame, _) in enumerate(sources):
        if frame is not None:
            found[spellings.setdefault(absolute(path), path)].append((frame, row))
    return {path: np.array(sorted(own))[:, 1] for path, own in found.items() if not is_feature_file(path)}


def _table_steps(numbers: np.ndarray) -> np.ndarray:
    """How many frames each of a video's rows stands for: those up to the next row, unless that leaves a hole.

    A table may be denser in parts, and its numbers rounded. So a hole is a gap that is over one and a half times the
    usual one both before it and after it.
    """
    own, places = np.unique(numbers, return_inverse=True)
    gaps = np.diff(own).astype(float)
    if len(gaps) < 2:
        return np.full(len(numbers), gaps.max(initial=1), int)
    near = np.sort(sliding_window_view(np.pad(gaps, (NEAR, NEAR + 1), constant_values=np.nan), NEAR))
    medians = near[np.arange(len(near)), (np.isfinite(near).sum(1) - 1) // 2]
    usual, gaps = np.fmax(medians[: len(own)], medians[NEAR + 1 :]), np.append(gaps, np.inf)
    return np.where(gaps <= np.ceil(1.5 * usual), gaps, usual).astype(int)[places]


def as_image(picture: Picture) -> Image.Image:
    return upright_rgb(Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture)


def _items(given: Given) -> list[Path | Picture]:
    if isinstance(given, str | os.PathLike) or is_data_frame(given):
        return [table_file(given)]
    if isinstance(given, Image.Image):
        if given.mode in ("F", "I") or 0 in given.size:
            raise InputError(
                f"a {given.width} x {given.height} image of mode {given.mode}: it is empty, or {NO_RANGE}"
            )
        return [given]
    if isinstance(given, np.ndarray) and given.dtype.kind not in "UO":
        if given.dtype != np.uint8 or given.ndim not in (3, 4) or given.shape[-1] != 3 or not given.size:
            raise InputError(
                "an array must be uint8 RGB, [height, width, 3] or [N, height, width, 3], "
                f"not {given.dtype} {list(given.shape)}"
            )
        return [given] if given.ndim == 3 else list(given)
    is_tensor = hasattr(given, "requires_grad")
    if not isinstance(given, Iterable) or isinstance(given, Mapping | bytes) or is_tensor:
        raise InputError(
            f"an input must be a path, a DataFrame, a PIL image or a NumPy array, not {type(given).__name__}"
        )
    items = (item for one in given for item in _items(one))
    if isinstance(given, Sequence):
        return list(items)
    # An iterator may give one picture again and again, filled anew.
    return [item if isinstance(item, Path) else np.asarray(as_image(item)) for item in items]


def list_files(path: Path) -> list[Path]:
    """The file itself, or a folder's images and videos, at any depth, by name. Hidden files are left out."""
    if not path.is_dir():
        return [path]
    found = sorted(files_below(path))
    others = [file.relative_to(path) for file in found if file.suffix.lower() not in SUFFIXES]
    if len(others) == len(found):
        raise InputError(f"{path}: this folder holds no images or videos ({' '.join(sorted(SUFFIXES))})")
    if others:
        log.warning(f"Passing over {len(others):,} file(s) in {path} by their endings: {listed(others, 5)}")
    return [file for file in found if file.suffix.lower() in SUFFIXES]


def list_sources(file: Path, every: int) -> list[Source]:
    """An image, or every `every`-th frame of a video. All that is unreadable has one source, the last.

    A file with an unknown ending is a video if it is no image and PyAV reads it.
    """
    suffix = file.suffix.lower()
    if suffix in IMAGE_SUFFIXES or (suffix not in VIDEO_SUFFIXES and not unreadable_reason(Source(file))):
        return [Source(file)]
    frames, damage = count_frames(file)
    if damage and not frames and suffix not in VIDEO_SUFFIXES:
        return [Source(file)]
    unreadable = [frames] if damage or not frames else []
    return [Source(file, number) for number in (*range(0, frames, every), *unreadable)]
