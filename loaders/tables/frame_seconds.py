"""When each row of a frames table was filmed, as far as its video, its `frame` cell or its file name tells."""

import re
from collections import defaultdict
from pathlib import PurePath

import numpy as np

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.media.video import frame_times
from endoshot.loaders.tables.csv_io import parse_whole_number
from endoshot.loaders.tables.frames import Frames, video_name

LAST_NUMBER = re.compile(r"([0-9]{1,15})[^0-9]*$")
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
    for place, row in enumerate(rows.tolist()):
        name, number = _numbered(frames, row)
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


def _numbered(frames: Frames, row: int) -> tuple[str, int]:
    """The file or the run of file names that a frame belongs to, and its number there."""
    if (number := frames.numbers[row]) is not None:
        return frames.paths[row], number
    if frames.origins and (number := parse_whole_number(frames.origins[row])) is not None:
        return "", number
    stem = str(PurePath(frames.paths[row].replace("\\", "/")).with_suffix(""))
    if not (found := LAST_NUMBER.search(stem, stem.rfind("/") + 1)):
        raise InputError(
            f"{frames.where(row)}: --context video needs each frame's time, and {frames.paths[row]} has no number "
            "in its name. Give its number in a column 'frame'"
        )
    return stem[: found.start()], int(found[1])
