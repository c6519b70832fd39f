"""Joining a video's labels to its images, or to the video file, by frame number."""

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from endoshot.loaders.common.errors import InputError, listed, refuse
from endoshot.loaders.common.folders import files_below
from endoshot.loaders.importers.matching import naming
from endoshot.loaders.importers.matching.numbering import FPS, NUMBERINGS, SPARE, Counting, find_numbering
from endoshot.loaders.importers.matching.which_video import below, key_by_name, key_by_number
from endoshot.loaders.importers.reading import Dataset, Request, Row
from endoshot.loaders.media.video import frame_times, probe_video
from endoshot.loaders.source import IMAGE_SUFFIXES, VIDEO_SUFFIXES

M2CAI_IMAGE = re.compile(r"v(0[1-9]|10)_[0-9]{6}")
M2CAI_OFFSET = 66  # m2cai16-tool-locations' v01 is Cholec80's video 67
FRAME_ENDING = re.compile(r"(?:^|[ _.-]+)(?:frame|img|image)?[ _-]?[0-9]+$", re.IGNORECASE)


@dataclass
class LabelledVideo:
    """What one label file says of one video: a row for each labelled frame, by its number in the video."""

    file: Path
    name: str
    rows: dict[int, Row] = field(default_factory=dict)
    last_skipped: int = 0
    not_kept: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        """The last frame that the file has a row for."""
        return max(self.last_skipped, *self.rows)

    def fit(self, frames: int) -> None:
        """CATARACTS 2018 pads its tables with rows not to keep. A video with a frame for each other row lacks those."""
        if (padding := sorted(self.not_kept)) and frames == self.end + 1 - len(padding):
            self.rows = {n - bisect.bisect(padding, n): own for n, own in self.rows.items()}
            self.last_skipped = frames - 1


class Found(NamedTuple):
    """The frames that one video's files hold."""

    how: str  # they are numbered, for the notes
    frames: dict[int, Path]
    second: Callable[[int], float] | None  # of a frame


@dataclass
class FramesByNumber:
    """Joins labels to frames by their numbers, as the label files' `counting` has them."""

    request: Request
    dataset: Dataset
    counting: Counting

    def join(self, videos: list[LabelledVideo]) -> Dataset:
        """Add a row to the dataset for each label that has a frame."""
        request, dataset = self.request, self.dataset
        refuse(dataset.problems)
        files = files_below(request.image_root, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
        by_video = self._by_video(files, videos)
        numberings, first_with, joined = Counter[str](), dict[object, LabelledVideo](), list[Row]()
        for video in videos:
            if (first := first_with.setdefault(key := self._key(video), video)) is not video:
                dataset.problems.append(f"{video.file}: cannot tell its video from that of {first.file}")
            elif key in by_video and video.rows:
                try:
                    found = self._in_recording(video, by_video[key]) or self._in_images(video, by_video[key])
                except InputError as error:
                    dataset.problems.append(str(error))
                    continue
                rows = _placed(video, found, request.split_of(video.file))
                dataset.rows += thinned(rows, request.every, found.second if self.counting.is_dense else None)
                numberings[found.how] += 1
                joined += rows.values()
        refuse(dataset.problems)
        if not joined:
            raise InputError(
                f"{request.image_root}: no image or video here belongs to a label in {request.source}; give their "
                "folder with --images (names like video01.mp4, video01/000123.png or video01_000123.png are understood)"
            )
        dataset.notes += [f"numbering in {n} of {len(videos)} videos: {how}" for how, n in numberings.items()]
        labelled = sum(len(video.rows) for video in videos)
        images = sum(map(naming.is_image, files))
        dataset.notes.append(
            f"joined by frame number: {len(joined):,} frames; without a partner: {labelled - len(joined):,} label "
            f"rows, {images - sum(row.number is None for row in joined):,} images"
        )
        if len(dataset.rows) < len(joined):
            which = f"one in {request.every}" if request.every else "one a second; --every N takes one in N"
            dataset.notes.append(f"kept {len(dataset.rows):,} of these frames, {which}")
        named = {row.video for row in joined}
        if alone := [video.name for video in videos if video.name not in named]:
            dataset.warnings.append(f"no frames found for {listed(alone)}")
        return dataset

    def _key(self, video: LabelledVideo) -> str | int | None:
        return naming.video_key(video.name) if self.counting.is_native else naming.video_number(video.name)

    def _key_of_file(self, path: Path, known: set[object]) -> str | int | None:
        """A video's recording has its name or number, and its images begin with that or lie in such a folder."""
        stem, is_video = naming.without_hash(path.stem), naming.is_video(path)
        if self.counting.is_native:
            return key_by_name([path.stem if is_video else FRAME_ENDING.sub("", stem)], path, known)
        own = stem if is_video else FRAME_ENDING.sub("_", stem)  # the _ keeps 2_0001.png from naming video 2
        return key_by_number(own, path, known)

    def _by_video(self, files: list[Path], videos: list[LabelledVideo]) -> dict[Any, list[Path]]:
        root, is_native = self.request.image_root, self.counting.is_native
        known, by_video = set[object](map(self._key, videos)), defaultdict[Any, list[Path]](list)
        if offset := self.request.video_offset:
            known = {key - offset for key in known if isinstance(key, int)}
        holds_several = len(videos) > 1 and self.request.source.is_relative_to(root)
        for path in files:
            by_video[self._key_of_file(below(path, root, holds_several), known)].append(path)
        if not holds_several and not known <= by_video.keys():
            # The folder given may be one video itself, as frames_05/ with 1/ in it. Judge its name like an inner one's.
            for first, *_ in by_video.values():
                self._key_of_file("..." / first.relative_to(root.parent), known)
        are_unnamed = list(by_video) == [None] and not (is_native and any(map(naming.video_in, files)))
        if len(videos) == 1 and are_unnamed and self.request.images:
            self.dataset.notes.append(f"{root} names no video; taken to be {videos[0].name}")
            return {self._key(videos[0]): files}
        by_video.pop(None, None)
        if is_native:
            return by_video
        if offset is None:
            offset = _m2cai_offset(root, files, videos, set(by_video))
        if offset:
            self.dataset.notes.append(f"the images of video N take the labels of video N{offset:+d}")
        return {number + offset: paths for number, paths in by_video.items()}

    def _in_recording(self, video: LabelledVideo, files: list[Path]) -> Found | None:
        """None if the files are all images."""
        if not (recordings := list(filter(naming.is_video, files))):
            return None
        path, *others = sorted(recordings, key=lambda path: len(path.parts))
        counting = self.counting
        # HeiChole has each video again in a folder below.
        if rivals := [one for one in others if not counting.is_native or path.parent not in one.parents[1:]]:
            raise InputError(f"{video.file}: both {path} and {rivals[0]} could be its video")
        count, fps = probe_video(path, self.dataset.warnings.append)
        if counting.is_dense:
            video.fit(count)
        if self.request.numbering != "frame":  # by which the user vouches for the video's frames
            if abs(fps - (counted := self.request.fps or (fps if counting.is_native else FPS))) > 0.1:
                raise InputError(
                    f"{path}: runs at {fps:.4g} fps, but {video.file.name} counts frames at {counted:g} fps. "
                    "Use the original video, or give --numbering frame if it still has the same frames"
                )
            if count + FPS < video.end or (counting.is_dense and count > video.end + SPARE * fps):
                raise InputError(shifted(path, count, video.end))
        frames = {frame: path for frame in video.rows if frame < count}
        is_timed = counting.is_dense and not self.request.every
        return Found("frames read from the video file", frames, frame_times(path).item if is_timed else None)

    def _in_images(self, video: LabelledVideo, files: list[Path]) -> Found:
        images: dict[int, Path] = {}
        for path in files:
            number = naming.frame_in(path.stem)
            if number is not None and images.setdefault(number, path) != path:
                raise InputError(
                    f"{video.file}: both {images[number]} and {path} could be its image {number}; "
                    "give the right folder with --images"
                )
        if not images:
            return Found("no numbered images", {}, None)
        first, last = min(images), max(images)
        if self.counting.is_dense and first <= 1:
            video.fit(last - first + 1)
        end, rate = video.end, self.counting.rates[0]
        if self.request.fps:
            rate = self.request.fps
        elif last < end / 2:  # the images count seconds, so their number tells the rate
            rate = min(self.counting.rates, key=lambda rate: abs(end / rate - last - (first == 0)))
        given = self.request.numbering
        name = find_numbering(images, video.rows, round(rate), self.counting) if given == "auto" else given
        if name is None:
            raise InputError(
                f"{video.file}: cannot tell how the images in {images[first].parent} are numbered: "
                f"{len(images):,} run from {first} to {last}, and the labels end at frame {end}, second "
                f"{end // rate:.0f}. Give --numbering from-0 or from-1 for images at 1 fps, or frame or frame-from-1 "
                "for the video's own frame numbers"
            )
        numbering, how = NUMBERINGS[name], NUMBERINGS[name].description
        if numbering.in_seconds and self.counting.is_native:
            how += f", of a video at {rate:g} fps (--fps changes that)"
            # Sparse labels may end before their video does, but not after it.
            beyond = end / rate - (last - numbering.first)
            if not self.request.fps and (abs(beyond) if self.counting.is_dense else beyond) > SPARE:
                raise InputError(
                    f"{video.file}: at {rate:g} fps its labels end at second {end / rate:.0f}, and its images at "
                    f"{last - numbering.first}, so the labels would drift. Import the video files, or give their --fps"
                )
        frames = {numbering.frame(number, rate): path for number, path in images.items()}
        return Found(how, frames, lambda frame: (frame + 0.5) / rate)


def _placed(video: LabelledVideo, found: Found, split: str) -> dict[int, Row]:
    """The rows whose frames were found, each now with its file."""
    rows = {frame: row for frame, row in video.rows.items() if frame in found.frames}
    for frame, row in rows.items():
        row.path, row.video, row.split = found.frames[frame], video.name, row.split or split
        row.has_own_video = False  # it is only the name of a file
        row.number = frame if naming.is_video(row.path) else None
    return rows


def thinned(rows: dict[int, Row], every: int | None, second: Callable[[int], float] | None) -> list[Row]:
    """Of one video's rows by frame, the first in `every` frames; or else in each `second`; or else all."""
    first: dict[int, Row] = {}
    for frame in sorted(rows):
        first.setdefault(int(second(frame)) if second and not every else frame // (every or 1), rows[frame])
    return list(first.values())


def shifted(path: Path, frames: int, last_labelled: int) -> str:
    """The problem with a video that does not end where its labels do."""
    return (
        f"{path}: has {frames:,} frames, but its labels end at frame {last_labelled:,}; if its start was cut or its "
        "rate changed, every label is shifted. Use the original, or give --numbering frame if only its end differs"
    )


def _m2cai_offset(root: Path, files: list[Path], videos: list[LabelledVideo], imaged: set[int]) -> int:
    """m2cai16 renumbers Cholec80's videos, so its v01 must not meet Cholec80's video01 unasked."""
    labelled = {naming.video_number(video.name) or 0 for video in videos}
    if not any(M2CAI_IMAGE.fullmatch(path.stem) for path in files):
        return 0
    if not any(number - M2CAI_OFFSET in imaged for number in labelled):
        return 0
    if labelled & imaged:
        raise InputError(
            f"{root}: these images are named like m2cai16's, whose v01 is Cholec80's video 67. "
            f"Give --video-offset {M2CAI_OFFSET} if they are, or --video-offset 0 if v01 is video 1"
        )
    return M2CAI_OFFSET
