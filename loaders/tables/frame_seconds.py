"""When each row of a frames table was filmed, as far as its video, its `frame` cell or its file name tells."""

import re
from collections import defaultdict
from pathlib import PurePath

import numpy as np

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.media.video import frame_times
from endoshot.loaders.tables.csv_io import parse_whole_number
from endoshot.loaders.tables.frames import Frames, video_name
from endoshot.loaders.tables.video_names import PART_WORDS, SUBSET

NUMBER = re.compile(r"[0-9]+")
LAST_NUMBER = re.compile(r"(?<![0-9])([0-9]+)[^0-9/]*$")
CLIP = re.compile(rf"(?:{PART_WORDS})[ _.-]?[0-9]+|(?:{SUBSET})(?=[ _-]vid)", re.IGNORECASE)
VIDEO = re.compile(r"(?<![a-z])vid(?:eo)?[ _.-]?0*([0-9]+)", re.IGNORECASE)
# What Label Studio puts before a file's name, unless that is a date, and what Roboflow puts after it.
HASHES = re.compile(r"(?<![^/])(?!(?:19|20)[0-9]{6})[0-9a-f]{8}-(?=[^/]*$)|\.rf\.\w+$")
MOST_RATE = 60  # frames a second
APART = 3600  # seconds between a video's files or clips, of which the table does not say how they join


def recordings(frames: Frames, rows: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each video among `rows`: its places in `rows`, and their seconds. Nothing depends on another video.

    Images have only numbers, so their smallest step counts as a second.
    """
    videos = defaultdict[str, list[int]](list)
    for place, row in enumerate(rows.tolist()):
        if not (video := video_name(frames, row)):
            raise InputError(f"{frames.where(row)}: --context video needs the column 'video' filled in")
        videos[video].append(place)
    return [(np.array(places), _seconds(frames, rows[places])) for places in videos.values()]


def _seconds(frames: Frames, rows: np.ndarray) -> np.ndarray:
    clips, seconds, start = defaultdict[str, dict[int, int]](dict), np.empty(len(rows)), 0.0
    for place, (name, number) in enumerate(_in_clips(frames, rows.tolist())):
        clips[name][place] = number
    steps = np.concatenate([np.diff(np.unique(list(clip.values()))) for clip in clips.values()])
    for _, clip in sorted(clips.items()):
        places, numbers = list(clip), np.array(list(clip.values()))
        if frames.numbers[first := rows[places[0]]] is None:
            own = (numbers - numbers.min()) / steps.min(initial=MOST_RATE)
        else:
            own = frame_times(frames.source(first).path).take(numbers, mode="clip")
        seconds[places] = start + own
        start += own.max() + APART
    return seconds


def _in_clips(frames: Frames, rows: list[int]) -> list[tuple[str, int]]:
    """Each frame's file or run of images, and its number there.

    A path may hold the name or the number of the frame's class, and a run for each class would give the labels away.
    So only a number that is called a video's or a clip's tells runs apart.
    """
    stems = {row: _stem(frames.paths[row]) for row in rows if frames.numbers[row] is None}
    videos, places, taken, first = _videos_named(stems), [], dict[tuple[str, int], str](), None
    for row in rows:
        if not (place := _given(frames, row, video := videos.get(row, ""))):
            if not (last := LAST_NUMBER.search(stem := stems[row])):
                raise _without_time(frames, row, f"{frames.paths[row]} has no number in its name")
            before = stem[: last.start()]
            place = "/".join([video, *NUMBER.findall(" ".join(CLIP.findall(before)))]), int(last[1][-15:])
            rest = CLIP.sub("", before).rpartition("/")[2]
            others = [number.lstrip("0") for number in NUMBER.findall(VIDEO.sub("", rest) if video else rest)]
            first = first or (stem, others)
            if others != first[1]:
                raise _without_time(
                    frames, row, f"{stem} and {first[0]} differ in a number before their last"
                )
            if taken.setdefault(place, stem) != stem:
                raise _without_time(frames, row, f"{stem} has the same number as {taken[place]}")
        places.append(place)
    return places


def _stem(path: str) -> str:
    return HASHES.sub("", str(PurePath(path.replace("\\", "/")).with_suffix("")))


def _videos_named(stems: dict[int, str]) -> dict[int, str]:
    """Each image's video among a patient's, if all name one. A number that no two images share is the frame's."""
    starts = {row: LAST_NUMBER.sub("", stem) for row, stem in stems.items()}
    found = {row: numbers[-1] for row, start in starts.items() if (numbers := VIDEO.findall(start))}
    return found if 1 < len(set(found.values())) < len(found) == len(stems) else {}


def _given(frames: Frames, row: int, video: str) -> tuple[str, int] | None:
    if (number := frames.numbers[row]) is not None:
        return frames.paths[row], number
    if frames.origins and (number := parse_whole_number(frames.origins[row])) is not None:
        return video, number
    return None


def _without_time(frames: Frames, row: int, cause: str) -> InputError:
    return InputError(
        f"{frames.where(row)}: --context video needs each frame's time, and {cause}. Give the frames' numbers in a "
        "column 'frame', or name a video's clips as in clip2_0030.png or clip2/0030.png"
    )
