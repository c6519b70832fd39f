"""Labels that hold from one moment of a video to another."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from endoshot.loaders.importers.columns import LabelRow
from endoshot.loaders.importers.reading import Columns
from endoshot.loaders.tables.csv_io import Table, parse_whole_number

SECONDS_IN = dict.fromkeys(("ms", "msec", "msecs", "millis", "millisecond", "milliseconds"), 1e-3)
SECONDS_IN |= dict.fromkeys(("min", "mins", "minute", "minutes"), 60.0)
UNIT = rf"(?:in)?(?:time(?:stamp|code)?)?(?:frames?|s|secs?|seconds|{'|'.join(SECONDS_IN)}|h*mmss\w*)?"
STARTS = re.compile(rf"{UNIT}t?(?:start|begin|onset|from){UNIT}")
ENDS = re.compile(rf"{UNIT}t?(?:end|stop|finish|offset|to){UNIT}")
MOMENTS = re.compile(rf"(?:time(?:stamp|code)?|seconds?){UNIT}")
CLOCK = re.compile(r"(?:(?:([0-9]{1,3}):)?([0-9]{1,4}):)?([0-9]{1,12}(?:[.,][0-9]+)?)")


class Interval(NamedTuple):
    """In seconds, without its end; or in frames from 0, with it."""

    start: float
    end: float
    in_frames: bool

    def holds(self, frames: np.ndarray, times: np.ndarray) -> np.ndarray:
        """A mask of these `frames`. `times` has the second of each frame of the video."""
        if self.in_frames:
            return (self.start <= frames) & (frames <= self.end)
        return np.asarray((self.start <= times[frames]) & (times[frames] < self.end))

    def outlasts(self, times: np.ndarray, fps: float) -> bool:
        """Whether it ends more than a second after the video."""
        return bool(self.end > (len(times) + fps if self.in_frames else times[-1] + 1 / (fps or 1) + 1))


def columns_like(pattern: re.Pattern[str], table: Table, taken: Sequence[str]) -> list[str]:
    """The columns with such a name, but for those that are `taken`."""
    free = (name for name in table.header if _words(name) not in map(_words, taken))
    return [name for name in free if pattern.fullmatch("".join(_words(name)))]


def read_interval(row: LabelRow, columns: Columns) -> Interval | None:
    """The name of the start's column gives the unit. None after a complaint."""
    words = _words(columns.start or "")
    in_frames = any(word.startswith("frame") for word in words)
    # In ELAN's ss.msec and hh:mm:ss.ms, the milliseconds are only decimals.
    scale = 1.0 if "ss" in words else next((SECONDS_IN[word] for word in words if word in SECONDS_IN), 1.0)
    is_whole, values = in_frames or scale < 1, []
    for column, cell in ((columns.start, row.start), (columns.end, row.end)):
        match = CLOCK.fullmatch(cell)
        if not match or (is_whole and parse_whole_number(cell) is None):
            form = "a whole number in plain digits" if is_whole else "a time such as 83.5 or 0:01:23.5"
            row.complain(f"column {column!r} holds {cell[:40]!r}, not {form}", f"time {column}")
            return None
        hours, minutes, rest = (float(part.replace(",", ".")) for part in match.groups("0"))
        value = 3600 * hours + 60 * minutes + rest if match[2] else scale * rest
        values.append(value - columns.first_frame if in_frames else round(value, 6))
    if values[1] < values[0]:
        row.complain(f"it ends at {row.end}, before its start at {row.start}", "reversed")
        return None
    return Interval(values[0], values[1], in_frames)


def _words(name: str) -> list[str]:
    """Also those of startFrame and startframe."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    return re.findall(r"[^\W_]+", re.sub(r"(start|begin|onset|from)", r" \1 ", name))
