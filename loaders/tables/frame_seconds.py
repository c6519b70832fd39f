"""When each row of a frames table was filmed, as far as its video, its `frame` cell or its file name tells."""

import re
from collections import defaultdict
from pathlib import PurePath

import numpy as np

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.media.video import frame_times
from endoshot.loaders.tables.csv_io import parse_whole_number
from endoshot.loaders.tables.frames import Frames, video_name

NUMBER = re.compile(r"[0-9]+")
OF_NAME_OR_CLIP = re.compile(r"(?i)(?:(?:clip|part|segment)[ _-]?|(?=[^/]*$))([0-9]+)")
NEEDS_TIME = "--context video needs each frame's time"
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

    A path may name the frame's class, and a run for each class would give the labels away. So only numbers tell runs
    apart, and a folder's only if it is called a clip, or if the files' names repeat.
    """
    given = {row: found for row in rows if (found := _given(frames, row))}
    stems = {row: _stem(frames, row) for row in rows if row not in given}
    for counted in (OF_NAME_OR_CLIP, NUMBER):
        numbers = {stem: counted.findall(stem) for stem in stems.values()}
        named = {stem: ("/".join(run), int(last[-15:])) for stem, (*run, last) in numbers.items()}
        firsts = {found: stem for stem, found in named.items()}
        if len(firsts) == len(named):
            return [given.get(row) or named[stems[row]] for row in rows]
    row = next(row for row, stem in stems.items() if firsts[named[stem]] != stem)
    raise InputError(
        f"{frames.where(row)}: {NEEDS_TIME}, and {stems[row]} has the same number as {firsts[named[stems[row]]]}. "
        "Give their numbers in a column 'frame'"
    )


def _given(frames: Frames, row: int) -> tuple[str, int] | None:
    if (number := frames.numbers[row]) is not None:
        return frames.paths[row], number
    if frames.origins and (number := parse_whole_number(frames.origins[row])) is not None:
        return "", number
    return None


def _stem(frames: Frames, row: int) -> str:
    path = PurePath(frames.paths[row].replace("\\", "/"))
    if not NUMBER.search(path.stem):
        raise InputError(
            f"{frames.where(row)}: {NEEDS_TIME}, and {frames.paths[row]} has no number in its name. "
            "Give its number in a column 'frame'"
        )
    return str(path.with_suffix(""))
