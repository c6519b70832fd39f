"""Joining a video's labels to its images, or to the video file, by frame number."""

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from endoshot.loaders.common.errors import InputError, listed, refuse
from endoshot.loaders.common.folders import files_below
from endoshot.loaders.importers.matching import naming
from endoshot.loaders.importers.matching.numbering import (
    FPS,
    NUMBERINGS,
    SPARE,
    Counting,
    find_numbering,
    shifted,
)
from endoshot.loaders.importers.matching.thinning import thinned
from endoshot.loaders.importers.reading import Dataset, Request, Row
from endoshot.loaders.media.video import frame_times, probe_video
from endoshot.loaders.source import IMAGE_SUFFIXES, VIDEO_SUFFIXES

M2CAI_IMAGE = re.compile(r"v(0[1-9]|10)_[0-9]{6}")
M2CAI_OFFSET = 66  # m2cai16-tool-locations' v01 is Cholec80's video 67
FRAME_ENDING = re.compile(r"(?:^|[ _.-]+)(?:frame|img|image)?[ _-]?[0-9]+$", re.IGNORECASE)


@dataclass
class LabelledVideo:
    """One label file: the classes in each labelled frame, by the frame's number in the video."""

    file: Path
    name: str
    labels: dict[int, list[str]]
    splits: dict[int, str] = field(default_factory=dict)
    folds: dict[int, str] = field(default_factory=dict)
    """Both by frame, where the file has a column for them."""
    last_skipped: int = 0
    not_kept: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        """The last frame that the file has a row for."""
        return max(self.last_skipped, *self.labels)

    def fit(self, frames: int) -> None:
        """CATARACTS 2018 pads its tables with rows not to keep. A video with a frame for each other row lacks those."""
        if (padding := sorted(self.not_kept)) and frames == self.end + 1 - len(padding):
            self.labels = {n - bisect.bisect(padding, n): own for n, own in self.labels.items()}
            self.last_skipped = frames - 1


class Found(NamedTuple):
    """The frames that one video's files hold."""

    how: str  # they are numbered, for the notes
    frames: Mapping[int, tuple[Path, int | None]]  # each one's file, and its number in a video file
    second: Callable[[int], float] | None = None  # of a frame


NOTHING = Found("no numbered images", {})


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
        numberings: Counter[str] = Counter()
        labelled_by: dict[object, Path] = {}
        joined: list[Row] = []
        for video in videos:
            if earlier := labelled_by.get(key := self._key(video)):
                dataset.problems.append(f"{video.file}: cannot tell its video from that of {earlier}")
            elif key in by_video and video.labels:
                found = self._in_recording(video, by_video[key]) or self._in_images(video, by_video[key])
                split = request.split_of(video.file)
                rows = {
                    frame: Row(
                        path,
                        video.labels[frame],
                        video.name,
                        video.splits.get(frame, split),
                        number,
                        video.folds.get(frame, ""),
                    )
                    for frame, (path, number) in found.frames.items()
                    if frame in video.labels
                }
                dataset.rows += thinned(rows, request.every, found.second if self.counting.is_dense else None)
                numberings[found.how] += 1
                joined += rows.values()
            labelled_by[key] = video.file
        refuse(dataset.problems)
        if not joined:
            raise InputError(
                f"{request.image_root}: no image or video here belongs to a label in {request.source}; give their "
                "folder with --images (names like video01.mp4, video01/000123.png or video01_000123.png are understood)"
            )
        dataset.notes += [f"numbering in {n} of {len(videos)} videos: {how}" for how, n in numberings.items()]
        labelled = sum(len(video.labels) for video in videos)
        images = sum(path.suffix.lower() in IMAGE_SUFFIXES for path in files)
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

    def _by_video(self, files: list[Path], videos: list[LabelledVideo]) -> dict[Any, list[Path]]:
        """A video's recording has its name or number, and its images begin with that or lie in such a folder."""
        root, is_native = self.request.image_root, self.counting.is_native
        known, by_video = set(map(self._key, videos)), defaultdict[Any, list[Path]](list)
        for path in files:
            stem, is_video = naming.without_hash(path.stem), path.suffix.lower() in VIDEO_SUFFIXES
            folders = path.relative_to(root.parent).parts[:-1][::-1]
            if is_native:
                names = filter(None, (path.stem if is_video else FRAME_ENDING.sub("", stem), *folders))
                keys: Iterable[object] = (key for key in map(naming.video_key, names) if key in known)
            else:
                is_frame_number = stem.isdigit() and not is_video
                keys = map(naming.video_number, folders if is_frame_number else (stem, *folders))
            by_video[next((key for key in keys if key is not None), None)].append(path)
        are_unnamed = list(by_video) == [None] and not (is_native and any(map(naming.video_in, files)))
        if len(videos) == 1 and are_unnamed and self.request.images:
            self.dataset.notes.append(f"{root} names no video; taken to be {videos[0].name}")
            return {self._key(videos[0]): files}
        by_video.pop(None, None)
        if is_native:
            return by_video
        if (offset := self.request.video_offset) is None:
            offset = _m2cai_offset(root, files, videos, set(by_video))
        if offset:
            self.dataset.notes.append(f"the images of video N take the labels of video N{offset:+d}")
        return {number + offset: paths for number, paths in by_video.items()}

    def _in_recording(self, video: LabelledVideo, files: list[Path]) -> Found | None:
        """None if the files are all images."""
        if not (recordings := [path for path in files if path.suffix.lower() in VIDEO_SUFFIXES]):
            return None
        path, *others = sorted(recordings, key=lambda path: len(path.parts))
        counting, problems = self.counting, self.dataset.problems
        # HeiChole has each video again in a folder below.
        if rivals := [one for one in others if not counting.is_native or path.parent not in one.parents[1:]]:
            problems.append(f"{video.file}: both {path} and {rivals[0]} could be its video")
            return NOTHING
        try:
            count, fps = probe_video(path, self.dataset.warnings.append)
        except InputError as error:
            problems.append(str(error))
            return NOTHING
        if counting.is_dense:
            video.fit(count)
        if self.request.numbering != "frame":  # by which the user vouches for the video's frames
            if abs(fps - FPS) > 0.1 and not counting.is_native:
                problems.append(
                    f"{path}: runs at {fps:.4g} fps, but {video.file.name} counts frames at {FPS} fps. "
                    "Use the original video, or give --numbering frame if it still has the same frames"
                )
            elif count + FPS < video.end or (counting.is_dense and count > video.end + SPARE * fps):
                problems.append(shifted(path, count, video.end))
        frames = {frame: (path, frame) for frame in video.labels if frame < count}
        is_timed = counting.is_dense and not self.request.every
        return Found("frames read from the video file", frames, frame_times(path).item if is_timed else None)

    def _in_images(self, video: LabelledVideo, files: list[Path]) -> Found:
        images: dict[int, Path] = {}
        for path in files:
            number = naming.frame_in(path.stem)
            if number is not None and images.setdefault(number, path) != path:
                self.dataset.problems.append(
                    f"{video.file}: both {images[number]} and {path} could be its image {number}; "
                    "give the right folder with --images"
                )
                return NOTHING
        if not images:
            return NOTHING
        first, last = min(images), max(images)
        if self.counting.is_dense and first <= 1:
            video.fit(last - first + 1)
        end, rates = video.end, [self.request.fps] if self.request.fps else self.counting.rates
        rate = min(rates, key=lambda rate: abs(end / rate - last - (first == 0)) if last < end / 2 else 0)
        given = self.request.numbering
        name = find_numbering(images, video.labels, round(rate), self.counting) if given == "auto" else given
        if name is None:
            self.dataset.problems.append(
                f"{video.file}: cannot tell how the images in {images[first].parent} are numbered: "
                f"{len(images):,} run from {first} to {last}, and the labels end at frame {end}, second "
                f"{end // rate:.0f}. Give --numbering from-0 or from-1 for images at 1 fps, or frame or frame-from-1 "
                "for the video's own frame numbers"
            )
            return NOTHING
        numbering, how = NUMBERINGS[name], NUMBERINGS[name].description
        if numbering.in_seconds and self.counting.is_native:
            how += f", of a video at {rate:g} fps (--fps changes that)"
            # Sparse labels may end before their video does, but not after it.
            beyond = end / rate - (last - numbering.first)
            if not self.request.fps and (abs(beyond) if self.counting.is_dense else beyond) > SPARE:
                self.dataset.problems.append(
                    f"{video.file}: at {rate:g} fps its labels end at second {end / rate:.0f}, and its images at "
                    f"{last - numbering.first}, so the labels would drift. Import the video files, or give their --fps"
                )
        frames = {numbering.frame(number, rate): (path, None) for number, path in images.items()}
        return Found(how, frames, lambda frame: (frame + 0.5) / rate)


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
