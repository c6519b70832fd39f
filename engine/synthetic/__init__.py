"""Synthetic data sets: endoscopy-like frames of instruments whose visible parts match their sentences.

Each is written as `frames.csv`, `classes.csv` and JPEGs under `frames/`, byte for byte the same every time
with the same NumPy and Pillow. Training videos show only `seen` classes, and validation videos no `s2`.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from endoshot.engine.synthetic.drawing import draw_frame
from endoshot.engine.synthetic.parts import SHAFTS, TIPS, Instrument
from endoshot.loaders.common.files import whole_file
from endoshot.loaders.tables.csv_io import write_table

FRAMES_PER_VIDEO = 32
GROUPS_SHOWN = {"train": ("seen",), "val": ("seen", "s1"), "test": ("seen", "s1", "s2")}

DEMO_CLASSES = (
    Instrument("black", "scissors", "seen"),
    Instrument("white", "paddle", "seen"),
    Instrument("blue", "hook", "seen"),
    Instrument("green", "loop", "seen"),
    Instrument("black", "paddle", "s1"),
    Instrument("blue", "loop", "s1"),
    Instrument("white", "hook", "s2"),
    Instrument("green", "scissors", "s2"),
)


def _control_group(shaft: int, tip: int) -> str:
    """Two diagonals of the grid of parts are unseen, which leaves every part in four seen classes."""
    diagonal = (tip - shaft) % len(TIPS)
    if diagonal not in (1, 3):
        return "seen"
    return "s1" if diagonal == 1 and shaft < 4 else "s2"


CONTROL_CLASSES = tuple(
    Instrument(shaft, tip, _control_group(row, column))
    for row, shaft in enumerate(SHAFTS)
    for column, tip in enumerate(TIPS)
)


def draw_demo(folder: Path, scale: float = 1.0) -> None:
    """Write the demo: 8 classes in 320 training, 64 validation and 192 test frames of 1920 x 1080.

    A frame shows up to three instruments. `scale` multiplies the numbers of frames. Six test videos give the report its
    intervals.
    """
    frames = {"train": 320 * scale, "val": 64 * scale, "test": 192 * scale}
    _draw_set(folder, DEMO_CLASSES, frames, height=1080, crowding=(0.04, 0.46, 0.42, 0.08), seed=0)


def draw_control(folder: Path, scale: float = 1.0) -> None:
    """Write the zero-shot control: 36 classes in 2,000 training, 300 validation and 600 test frames.

    The classes are all combinations of six shafts and six tips, so the 12 unseen ones consist of parts that
    training shows. A frame is 320 x 180 and shows one or two. `scale` multiplies the numbers of frames.
    """
    frames = {"train": 2000 * scale, "val": 300 * scale, "test": 600 * scale}
    _draw_set(folder, CONTROL_CLASSES, frames, height=180, crowding=(0, 0.6, 0.4), seed=1)


def _draw_set(
    folder: Path,
    classes: Sequence[Instrument],
    frames: dict[str, float],
    height: int,
    crowding: Sequence[float],
    seed: int,
) -> None:
    """`crowding[n]` is the share of frames that show n instruments."""
    rng = np.random.default_rng(seed)
    rows = []
    videos = 0
    for split, count in frames.items():
        allowed = [instrument for instrument in classes if instrument.group in GROUPS_SHOWN[split]]
        appearances = np.zeros(len(allowed))
        for index in range(max(1, round(count))):
            if index % FRAMES_PER_VIDEO == 0:
                videos += 1
                tint = rng.uniform(0.92, 1.08, 3).astype(np.float32)
            # Mostly the classes shown least so far, so that even a small split has them all.
            queue = np.argsort(appearances + 2 * rng.random(len(allowed)))
            chosen = np.sort(queue[: rng.choice(len(crowding), p=crowding)])
            appearances[chosen] += 1
            shown = [allowed[i] for i in chosen]
            video = f"v{videos:02}"
            path = f"frames/{video}_{index % FRAMES_PER_VIDEO:03}.jpg"
            with whole_file(folder / path) as partial:
                draw_frame(shown, height, tint, rng).save(partial, quality=88, comment="synthetic")
            rows.append((path, "|".join(instrument.name for instrument in shown), video, split))
    described = [(instrument.name, instrument.group, instrument.phrase) for instrument in classes]
    write_table(folder / "classes.csv", ("name", "group", "phrase"), described)
    # Last, so that a folder that has this table is complete.
    write_table(folder / "frames.csv", ("path", "labels", "video", "split"), rows)
