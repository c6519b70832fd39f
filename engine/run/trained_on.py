"""Which videos and files a variant trained or validated on, so that `evaluate` can refuse them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from endoshot.engine.run.folder import Run
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.files import whole_file
from endoshot.loaders.tables.frames import Frames, video_name

FILE = "trained-on.npz"


def _path(run: Run, variant: str) -> Path:
    return run.folder / variant / FILE


def videos_of(frames: Frames, rows: Iterable[int]) -> dict[str, int]:
    """The names of these rows' videos and the paths of their video files, each with one of its rows."""
    found = {video_name(frames, row): row for row in rows}
    files = {
        str(frames.source(row).path.resolve()): row
        for row in found.values()
        if frames.numbers[row] is not None
    }
    return {name: row for name, row in (found | files).items() if name}


def write_trained_on(run: Run, variant: str, frames: Frames, digests: np.ndarray | None) -> None:
    """`digests` has a row of `SourceDigests` for each frame, unless the files were never opened."""
    rows = np.flatnonzero(frames.splits != "test")
    videos = np.array(sorted(videos_of(frames, rows.tolist())), str)
    with whole_file(_path(run, variant)) as partial:
        np.savez(partial, videos=videos, digests=np.empty(0) if digests is None else digests[rows])


def read_trained_on(run: Run, variant: str) -> tuple[list[str], set[bytes]] | None:
    """The videos' names and the frames' digests; None for a run that has not kept them."""
    if not (path := _path(run, variant)).exists():
        return None
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as kept:
            return kept["videos"].tolist(), set(map(bytes, kept["digests"]))
    except Exception:  # a damaged archive raises many kinds
        raise InputError(f"{path} is damaged: repeat the run's command to restore it") from None
