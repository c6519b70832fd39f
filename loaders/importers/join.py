"""Joining a video's labels to its images, or to the video file, by frame number."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from endoshot.loaders.errors import InputError, refuse
from endoshot.loaders.importers.images import files_below, image_root
from endoshot.loaders.importers.naming import frame_in, split_in, video_number
from endoshot.loaders.importers.numbering import FPS, NUMBERINGS, find_numbering
from endoshot.loaders.importers.rows import Dataset, Request, Row
from endoshot.loaders.source import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from endoshot.loaders.video import probe_video

M2CAI_IMAGE = re.compile(r"v(0[1-9]|10)_[0-9]{6}")
M2CAI_OFFSET = 66  # m2cai16-tool-locations' v01 is Cholec80's video 67
IN_VIDEO = "frames read from the video file"


@dataclass
class LabelledVideo:
    """One label file: the classes in each labelled frame, by the frame's number in the video."""

    file: Path
    name: str
    labels: dict[int, list[str]]


def join_by_number(
    request: Request, videos: list[LabelledVideo], dataset: Dataset, published: str | None = None
) -> Dataset:
    """Add a row for each label with a frame. `published` is the numbering of the dataset's own images."""
    refuse(dataset.problems)
    root = image_root(request)
    files = files_below(root, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    by_video = _files_by_video(request, root, files, videos, dataset)
    found: Counter[str] = Counter()
    labelled_by: dict[int | None, Path] = {}
    for video in videos:
        number = video_number(video.name)
        if labelled_by.setdefault(number, video.file) != video.file:
            dataset.problems.append(f"{video.file}: cannot tell its video from that of {labelled_by[number]}")
        elif number in by_video and video.labels:
            found[_join_video(request, video, by_video[number], dataset, published)] += 1
    refuse(dataset.problems)
    if not dataset.rows:
        raise InputError(
            f"{root}: no image or video here belongs to a label in {request.source}; give their folder with "
            "--images (names like video01.mp4, video01/000123.png or video01_000123.png are understood)"
        )
    dataset.notes += [f"numbering in {count} of {len(videos)} videos: {how}" for how, count in found.items()]
    rows = sum(len(video.labels) for video in videos)
    images = sum(path.suffix.lower() in IMAGE_SUFFIXES for path in files)
    dataset.notes.append(
        f"joined by frame number: {len(dataset.rows):,} frames; without a partner: "
        f"{rows - len(dataset.rows):,} label rows, "
        f"{images - sum(row.number is None for row in dataset.rows):,} images"
    )
    joined = {row.video for row in dataset.rows}
    if alone := [video.name for video in videos if video.name not in joined]:
        dataset.warnings.append(f"no frames found for {', '.join(alone)}")
    return dataset


def _files_by_video(
    request: Request, root: Path, files: list[Path], videos: list[LabelledVideo], dataset: Dataset
) -> dict[int | None, list[Path]]:
    by_video = defaultdict(list)
    for path in files:
        names = [*reversed(path.relative_to(root.parent).parts[:-1])]
        if path.suffix.lower() in VIDEO_SUFFIXES or not path.stem.isdigit():
            names.insert(0, path.stem)
        by_video[next((n for n in map(video_number, names) if n is not None), None)].append(path)
    if len(videos) == 1 and list(by_video) == [None] and request.images:
        dataset.notes.append(f"{root} names no video; taken to be {videos[0].name}")
        return {video_number(videos[0].name): files}
    by_video.pop(None, None)
    offset = request.video_offset
    if offset is None:
        offset = _m2cai_offset(root, files, videos, set(by_video))
    if offset:
        dataset.notes.append(f"the images of video N take the labels of video N{offset:+d}")
    return {number + offset: paths for number, paths in by_video.items() if number is not None}


def _m2cai_offset(root: Path, files: list[Path], videos: list[LabelledVideo], imaged: set[int | None]) -> int:
    """m2cai16 renumbers Cholec80's videos, so its v01 must not meet Cholec80's video01 unasked."""
    labelled = {video_number(video.name) or 0 for video in videos}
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


def _join_video(
    request: Request, video: LabelledVideo, files: list[Path], dataset: Dataset, published: str | None
) -> str:
    """Add one video's rows, and say how its frames are numbered."""
    split = split_in(request.below_source(video.file))
    recordings = [path for path in files if path.suffix.lower() in VIDEO_SUFFIXES]
    if len(recordings) > 1:
        dataset.problems.append(f"{video.file}: both {recordings[0]} and {recordings[1]} could be its video")
    elif recordings:
        count = _frames_in_recording(request, video, recordings[0], dataset)
        dataset.rows += [
            Row(recordings[0], labels, video.name, split, frame)
            for frame, labels in sorted(video.labels.items())
            if frame < count
        ]
    if recordings:
        return IN_VIDEO

    images: dict[int, Path] = {}
    for path in files:
        number = frame_in(path.stem)
        if number is not None and images.setdefault(number, path) != path:
            dataset.problems.append(
                f"{video.file}: both {images[number]} and {path} could be its image {number}; "
                "give the right folder with --images"
            )
            return ""
    if not images:
        return "no numbered images"
    name = find_numbering(images, video.labels) if request.numbering == "auto" else request.numbering
    last_second = max(video.labels) // FPS
    # The published numbering stands unless the folder looks extracted anew: from 1, or at a higher rate.
    if name is None and min(images) != 1 and max(images) <= 2 * last_second:
        name = published
    if name is None:
        dataset.problems.append(
            f"{video.file}: cannot tell how the images in {files[0].parent} are numbered: "
            f"{len(images):,} run from {min(images)} to {max(images)}, and the labels end at frame "
            f"{max(video.labels)}, second {last_second}. Give --numbering from-0 or from-1 for images at "
            "1 fps, or frame or frame-from-1 for the video's own frame numbers"
        )
        return ""
    for number, path in sorted(images.items()):
        if (labels := video.labels.get(NUMBERINGS[name].frame(number))) is not None:
            dataset.rows.append(Row(path, labels, video.name, split))
    return NUMBERINGS[name].description


def _frames_in_recording(request: Request, video: LabelledVideo, path: Path, dataset: Dataset) -> int:
    try:
        count, fps = probe_video(path)
    except InputError as error:
        dataset.problems.append(str(error))
        return 0
    if abs(fps - FPS) > 0.1 and request.numbering != "frame":
        dataset.problems.append(
            f"{path}: runs at {fps:.4g} fps, but {video.file.name} counts frames at {FPS} fps. "
            "Use the original video, or give --numbering frame if it still has the same frames"
        )
    elif count + FPS < max(video.labels):
        dataset.warnings.append(
            f"{path} has {count:,} frames, but its labels go on to frame {max(video.labels):,}; "
            "if its start was cut, every label is shifted"
        )
    return count
