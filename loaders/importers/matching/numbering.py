"""Which frame of its video an extracted image shows. A wrong guess would shift every label."""

from collections.abc import Collection
from typing import NamedTuple

FPS = 25  # of the videos whose frames the label files count
SPARE = 3  # seconds by which a folder's end may miss the last label
Numbers = Collection[int]


class Numbering(NamedTuple):
    """Image `first` is the video's frame 0, and each next number is a second or a frame later."""

    first: int
    in_seconds: bool
    description: str

    def frame(self, image: int, fps: float) -> int:
        return round((image - self.first) * (fps if self.in_seconds else 1))


class Counting(NamedTuple):
    """How a dataset's label files count frames."""

    published: str | None = None
    """The numbering of the dataset's own images."""
    in_seconds: bool = False
    """Whether they count seconds instead, of a video at FPS."""
    rates: tuple[float, ...] = (FPS,)
    """Frames a second that its videos may have."""
    is_native: bool = False
    """Whether they count each video's own frames at any rate, and name it in any way."""
    is_dense: bool = False
    """Whether they label every frame, of which one a second is taken."""


NUMBERINGS = {
    "from-0": Numbering(0, True, "1 fps, numbered from 0"),
    "from-1": Numbering(1, True, "1 fps, numbered from 1"),
    "frame": Numbering(0, False, "the video's own frame numbers"),
    "frame-from-1": Numbering(1, False, "the video's own frame numbers, from 1"),
}


def find_numbering(images: Numbers, labelled: Numbers, fps: int, counting: Counting) -> str | None:
    """The numbering of a video's images, given its labelled frames; None if unclear."""
    first, last, published = min(images), max(images), counting.published
    if counting.is_native and published:
        # The table's own numbers, unless the images look extracted anew: at 1 fps, or counted from the other start.
        start = NUMBERINGS[published].first
        fits = max(labelled) / 2 <= last - start and (first == start or first > 1 or min(labelled) > 0)
        return published if fits and first >= start else None
    # The published numbering stands unless the folder looks extracted anew: from 1, or at a higher rate.
    is_as_published = first != 1 and last <= 2 * (max(labelled) // fps)
    return _only_numbering(images, labelled, fps) or (published if is_as_published else None)


def _only_numbering(images: Numbers, labelled: Numbers, fps: int) -> str | None:
    """The one that the numbers allow; None if that is not one."""
    first, last, last_second = min(images), max(images), max(labelled) // fps
    remainders = {image % fps for image in images}
    # Every 25th image of a 1 fps folder looks the same, but ends where the seconds do.
    not_seconds = last > last_second + SPARE or (len(images) >= 3 and last < last_second - fps)
    if not_seconds and remainders in ({0}, {1}) and last > 1:
        return "frame" if remainders == {0} else "frame-from-1"
    seconds = {frame // fps for frame in labelled}
    for name in ("from-0", "from-1"):
        if {image - NUMBERINGS[name].first for image in images} == seconds:
            return name
    # A folder that starts at 1 may have lost its image 0. Its end must show that it has not.
    if first > 1 or last - first < last_second - (SPARE if first == 0 else 0):
        return None
    if last - first <= last_second + SPARE:
        return "from-0" if first == 0 else "from-1"
    if 0 <= last - first - max(labelled) <= SPARE * fps and len(images) > last / 2:
        return "frame" if first == 0 else "frame-from-1"
    return None
