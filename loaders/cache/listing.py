"""The frame and feature stores in the cache: what is there, and removing it."""

import contextlib
import re
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from endoshot.loaders.common.checksum import is_intact
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.files import cache_dir
from endoshot.loaders.common.locks import try_lock
from endoshot.loaders.common.log import log

STORE_LOCK = "lock"
DATA = {"frames": "store.bin", "features": "features.f32"}
NAME = re.compile(r"\d+x\d+-\w+-[cg]pu-[0-9a-f-]+")


@dataclass(frozen=True)
class CachedStore:
    folder: Path
    kind: str
    """`frames` or `features`."""
    bytes: int
    idle_days: float
    state: str
    """`ready`, `unfinished`, `in use` or, if it was verified, `damaged`."""
    source: str
    """Its first frame's file, if that was noted."""


def note_use(folder: Path, source: Path) -> None:
    """The lock's file holds the first source, and its time is that of the last use."""
    with contextlib.suppress(OSError):  # a cache that we may only read
        (folder / STORE_LOCK).write_bytes(bytes(source))


def list_stores(verify: bool = False) -> list[CachedStore]:
    """The longest unused first. `verify` reads all of each frame store; feature stores are checked at every use."""
    folders = [one for kind in DATA for one in cache_dir("").glob(f"{kind}/*") if NAME.fullmatch(one.name)]
    return sorted((_describe(folder, verify) for folder in folders), key=lambda store: -store.idle_days)


def prune_stores(names: Sequence[str] = (), older_than: float = 0) -> list[CachedStore]:
    """Remove and return the stores with these names, or all, that are not in use nor were in the last days."""
    stores, removed = list_stores(), []
    if unknown := set(names) - {store.folder.name for store in stores}:
        raise InputError(f"the cache has no store {min(unknown)!r}; `endoshot cache` lists them")
    if not older_than >= 0:
        raise InputError(f"--older-than must be a number of days, not {older_than}")
    for store in stores:
        if store.idle_days >= older_than and (not names or store.folder.name in names):
            with contextlib.ExitStack() as locks:
                if _take(store.folder, locks):
                    # NFS keeps the open locks a moment longer.
                    shutil.rmtree(store.folder, ignore_errors=True)
                    if (store.folder / STORE_LOCK).exists() or (store.folder / DATA[store.kind]).exists():
                        log.warning(f"{store.folder} is a link or is not writable, and stays")
                    else:
                        removed.append(store)
    return removed


def _take(folder: Path, locks: contextlib.ExitStack) -> bool:
    """False if a process builds the store or has it mapped."""
    for path in filter(Path.exists, (folder / STORE_LOCK, folder / DATA[folder.parent.name])):
        if (lock := try_lock(path)) is None:
            return False
        locks.enter_context(lock)
    return True


def _describe(folder: Path, verify: bool) -> CachedStore:
    kind, statuses = folder.parent.name, []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # a build has just ended
            statuses.append(path.stat())
    data, lock = folder / DATA[kind], folder / STORE_LOCK
    state = "ready" if data.exists() else "unfinished"
    with contextlib.ExitStack() as locks, contextlib.suppress(OSError):  # a cache that we may only read
        state = state if _take(folder, locks) else "in use"
    if verify and kind == "frames" and data.exists():
        with data.open("rb") as file:
            if not is_intact(file):
                state = "damaged"
    used = max((status.st_mtime for status in statuses), default=folder.stat().st_mtime)
    source = lock.read_text(errors="replace") if lock.exists() else ""
    size = sum(min(status.st_size, 512 * status.st_blocks) for status in statuses)
    return CachedStore(folder, kind, size, max(0, time.time() - used) / 86_400, state, source)
