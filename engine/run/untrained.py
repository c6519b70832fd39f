"""A run folder with nothing to keep, which may therefore take another command. The caller holds the run's lock."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from endoshot.engine.run.folder import (
    ALIVE,
    OTHER_METHOD,
    RECORD,
    REPORT,
    RESULTS,
    TEST_FRAMES,
    VALIDATION,
    open_run,
)
from endoshot.engine.run.replicate import LOCK
from endoshot.loaders.common.files import PARTIAL
from endoshot.loaders.common.locks import is_held, try_lock

BEFORE_TRAINING = (
    *(RECORD, TEST_FRAMES, "vectors.npy", "validation-frames.csv", "trained-on.npz"),
    "[0-9][0-9]*/history.csv",
    *(f"report/{figure}.{suffix}" for figure in ("curves", "cosines") for suffix in ("png", "pdf")),
)


def is_untrained(out: Path) -> bool:
    """Whether it has a run, but no process at work, no result, and no file or link but those we write at the start."""
    results = out / RESULTS
    if not (out / RECORD).exists() or any(out.glob(f"*/{OTHER_METHOD}")):
        return False
    if results.exists() and len(results.read_bytes().splitlines()) > 1:
        return False
    if not all(map(_is_dispensable, _contents(_folders(out)))) or (alive := try_lock(out / ALIVE)) is None:
        return False
    alive.close()
    return True


def clear_if_untrained(out: Path) -> None:
    if is_untrained(out):
        for folder in _folders(out):
            shutil.rmtree(folder, ignore_errors=True)
        if (stale := out / VALIDATION).exists() and stale.read_bytes().startswith(b"variant,replicate,"):
            stale.unlink()
        for name in (RESULTS, REPORT, TEST_FRAMES, RECORD):
            (out / name).unlink(missing_ok=True)


def _folders(out: Path) -> list[Path]:
    record = open_run(out).record
    return [out / name for name in ("report", *(record.parts.folders if record.parts else record.variants))]


def _contents(folders: list[Path]) -> Iterator[Path]:
    yield from filter(os.path.lexists, folders)
    for folder in folders:
        yield from folder.rglob("*")


def _is_dispensable(path: Path) -> bool:
    if path.is_symlink() or (path.name == LOCK and is_held(path)):
        return False
    return path.is_dir() or any(map(path.match, (LOCK, f"{PARTIAL}*", *BEFORE_TRAINING)))
