"""Files that appear whole or not at all, and the folder that caches live in."""

import contextlib
import errno
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

PARTIAL = ".partial-"
FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cache_dir(kind: str) -> Path:
    """The folder for one kind of cache, under $ENDOSHOT_CACHE or else ~/.cache/endoshot."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "endoshot"
    folder = Path(os.environ.get("ENDOSHOT_CACHE") or default).expanduser() / kind
    with contextlib.suppress(OSError):  # whoever must write there will say so
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def file_state(path: Path) -> bytes:
    """Inode and device numbers stay out, as they differ between machines that mount one folder."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return b"absent;"
    is_readable = os.access(path, os.R_OK)
    return b"%d %d %d %d;" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns, is_readable)


@contextlib.contextmanager
def naming_full_disk(path: Path) -> Iterator[None]:
    """A failed write does not say which file it was."""
    try:
        yield
    except OSError as error:
        if error.errno not in FULL:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path, with the same suffix, that becomes `path` once it is safely on disk."""
    partial = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}-{path.name[-48:]}")
    with naming_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb") as written:
                os.fsync(written.fileno())
            with contextlib.suppress(OSError):  # a private file stays private
                shutil.copymode(path, partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


def remove_files(paths: Iterable[Path]) -> None:
    """With the folders that they leave empty. One that also holds a user's file stays."""
    for path in paths:
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            os.removedirs(path.parent)


def remove_partials(folder: Path) -> None:
    """Delete what a killed writer left in `folder`. The caller holds the lock that its writers take."""
    for partial in folder.glob(f"{PARTIAL}*"):
        partial.unlink(missing_ok=True)
