"""Which names of videos stand for one operation."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Container, Iterable

from endoshot.loaders.source import VIDEO_SUFFIXES
from endoshot.loaders.tables.csv_io import name_key

PART_WORDS = "part|pt|clip|segment|chunk"
# Only behind a number do `pt`, `clip` and `segment` count parts: video_clip_7 is a video, and site_pt_7 a patient.
PART = re.compile(
    rf"(?:(?<=[^\W_])[ _.-]+\(?part|(?<=[0-9])[ _.-]*(?:{PART_WORDS}))[ _.-]?[0-9]+\)?$",
    re.IGNORECASE,
)
SUBSET = r"(?:cholec)?(?:seg8k|t45|t50|t80)|cholec80|full|sparse"  # the sets that were cut from Cholec80
PLACEHOLDER = re.compile(r"|#?n/?a|<na>|nan|none|null|unknown|\?|anonym(ous|i[sz]ed)")
NUMBERED = re.compile(rf"(?:(?:{SUBSET})[ _-])*vid(?:eo)?[ _-]?([0-9]+)(?:[ _-](?:{SUBSET}))*")


def without_part(name: str) -> str:
    """`case1` for case1_part2.mp4."""
    stem, suffix = os.path.splitext(name)
    return PART.sub("", stem if suffix.lower() in VIDEO_SUFFIXES else name)


def operation_key(name: str) -> str:
    """Equal for video01, VID1, t50_VID01 and video01_part2.mp4.

    v01 is another operation, as m2cai16 numbers Cholec80's videos anew under such names.
    """
    return patient_key(without_part(_plain(name)))


def patient_key(name: str) -> str:
    """As `operation_key`, but a patient has no parts: H1_PT1 and H1_PT2 are two."""
    name = _plain(name).removesuffix(".0")
    if numbered := NUMBERED.fullmatch(name):
        name = f"video{numbered[1]}"
    return name_key(re.sub(r"[0-9]+", lambda digits: f"<{digits[0].lstrip('0')}>", name))


def _plain(name: str) -> str:
    return os.path.normpath(unicodedata.normalize("NFKC", name).casefold().replace("\\", "/"))


def video_or_patient_key(name: str, patients: Container[str]) -> str:
    """A patient's name may stand in for a video's."""
    return patient_key(name) if name in patients else operation_key(name)


def without_placeholder(cell: str) -> str:
    """Empty for what tables write in place of an unknown video or patient."""
    return "" if PLACEHOLDER.fullmatch(name_key(cell)) else cell


def divided_video(videos: Iterable[str], cells: Iterable[str]) -> str | None:
    """The first whose operation has two different patients among the rows' `cells`."""
    first: dict[str, str] = {}
    for video, cell in dict.fromkeys(zip(videos, cells, strict=True)):
        if video and cell and first.setdefault(operation_key(video), patient_key(cell)) != patient_key(cell):
            return video
    return None


def common_names(names: Iterable[str], patients: Container[str]) -> dict[str, str]:
    """For each name of an operation that has several, the one that they all take. Their order has no say."""
    spellings = defaultdict(list)
    for name in set(names) - {""}:
        spellings[video_or_patient_key(name, patients)].append(name)
    common: dict[str, str] = {}
    for alike in spellings.values():
        if len(alike) > 1:
            first = min(one if one in patients else without_part(one) for one in alike)
            common |= dict.fromkeys(alike, first)
    return common
