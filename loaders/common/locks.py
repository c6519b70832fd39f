"""Locks that the system releases when their process dies. Where a file system has none, we refuse to go on."""

import contextlib
import errno
import fcntl
import os
import tempfile
from pathlib import Path
from typing import IO

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.log import log

Lock = IO[bytes]
"""Held until it is closed, as by `with`."""
UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)


def try_lock(path: Path) -> Lock | None:
    """None if another holds it."""
    try:
        return _lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return None


def wait_for_lock(path: Path, doing: str) -> Lock:
    """`doing` completes "another process that is"."""
    if lock := try_lock(path):
        return lock
    log.info(f"Waiting for another process that is {doing}")
    return _lock(path, fcntl.LOCK_EX)


def share_lock(path: Path) -> Lock:
    """Any number may hold this at once, and `try_lock` fails meanwhile."""
    return _lock(path, fcntl.LOCK_SH)


def mark_in_use(file: Lock) -> None:
    """As `share_lock`, until the file and all its memory maps are closed. Reading goes on where that fails."""
    with contextlib.suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)


def is_held(path: Path) -> bool:
    """By `try_lock` or `wait_for_lock`. Asking needs no right to write."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def require_locks(folder: Path) -> None:
    """Raise InputError unless locks will work in `folder`, which need not exist yet."""
    existing = next(filter(Path.is_dir, (folder, *folder.absolute().parents)))
    with tempfile.TemporaryFile(dir=existing) as file:
        _flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB, folder)


def _lock(path: Path, how: int) -> Lock:
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as undo:
            file = undo.enter_context(path.open("a+b"))
            _flock(file, how, path.parent)
            with contextlib.suppress(FileNotFoundError):  # its last holder may have deleted it
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    undo.pop_all()
                    return file


def _flock(file: Lock, how: int, folder: Path) -> None:
    try:
        fcntl.flock(file, how)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        raise InputError(
            f"{folder}: file locks (flock) do not work on this file system ({error.strerror}), so processes could "
            "not tell a running job from a dead one. Put --out and ENDOSHOT_CACHE where they work; Lustre needs "
            "its flock mount option, and NFS its lock service."
        ) from None
