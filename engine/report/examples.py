"""The frames that the page shows: one for each way that the featured variants are right or wrong, and the worst."""

import contextlib
import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from endoshot.engine.metrics.plain import top_k
from endoshot.engine.report.data import ReportData
from endoshot.engine.report.mistakes import Calls, worst_frames
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.files import whole_file
from endoshot.loaders.common.log import progress
from endoshot.loaders.media.pillow_decoder import read_picture
from endoshot.loaders.source import Source

LONGEST = 480  # pixels
CASES: dict[int, dict[str, tuple[bool, ...]]] = {
    1: {"Right": (True,), "Wrong": (False,)},
    2: {
        "Both right": (True, True),
        "Only the first right": (True, False),
        "Only the second right": (False, True),
        "Both wrong": (False, False),
    },
}


@dataclass
class Example:
    case: str
    count: int
    """Test frames of this case. If there are none, the rest is empty."""
    frame: str = ""
    truth: list[int] = field(default_factory=list)
    picks: list[list[int]] = field(default_factory=list)
    """The classes that each featured variant picked."""
    picture: Image.Image | None = None
    problem: str = ""
    """Why there is no picture."""


def find_examples(data: ReportData, folder: Path) -> list[Example]:
    """A variant is right on a frame if all its picks are. Pictures are kept in `folder` and reused."""
    if not data.featured or data.pooling.is_rotated:
        return []
    truth = data.frames.labels
    picks = [top_k(variant.mean_scores, truth) for variant in data.featured]
    right = np.stack([(own == truth).all(1) for own in picks], 1)
    open_question = truth.any(1) & ~truth.all(1)
    unseen = truth @ (np.array(data.featured[-1].record.classes.groups) != "seen")

    examples = []
    for case, pattern in CASES[len(picks)].items():
        rows = np.flatnonzero(open_question & (right == pattern).all(1))
        example = Example(case, len(rows))
        if len(rows):
            # A fixed rule that never looks at a picture or a margin, so that no example is hand-picked.
            preferred = rows[unseen[rows]] if unseen[rows].any() else rows
            row = int(preferred[len(preferred) // 2])
            example = _example(data, folder, row, case, len(rows))
            example.picks = [np.flatnonzero(own[row]).tolist() for own in picks]
        examples.append(example)
    return examples


def find_worst(data: ReportData, calls: Calls, folder: Path) -> dict[int, list[Example]]:
    """Each class's worst misses and false alarms."""
    found = dict[int, list[Example]]()
    with progress("Read", len(data.pictured_classes), "classes' worst frames") as bar:
        for c in data.pictured_classes:
            for case, rows in worst_frames(data, calls, c).items():
                for row in rows:
                    found.setdefault(c, []).append(_example(data, folder, row, case))
            bar.update()
    return found


def _example(data: ReportData, folder: Path, row: int, case: str, count: int = 1) -> Example:
    """With the run's start in a picture's name, a later run in this folder takes over none."""
    frames, name = data.frames, data.frames.name(row)
    example = Example(case, count, name, np.flatnonzero(frames.labels[row]).tolist())
    key = hashlib.sha256(f"{data.run.record.created} {name}".encode()).hexdigest()[:16]
    try:
        example.picture = _kept_picture(frames.source(row), folder / f"{key}.jpg")
    except InputError as error:
        example.problem = getattr(error, "cause", str(error))
    return example


def _kept_picture(source: Source, path: Path) -> Image.Image:
    """Always read from the kept file, so that the report is the same once the images are gone."""
    with contextlib.suppress(InputError):
        return read_picture(Source(path), LONGEST)
    picture = read_picture(source, LONGEST)
    with whole_file(path) as partial:
        picture.save(partial, quality=92)
    return read_picture(Source(path), LONGEST)
