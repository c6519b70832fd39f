"""Files that the user names as outputs, which may be links, pipes or /dev/stdout."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.files import naming_full_disk, whole_file

DESCRIPTOR_FOLDERS = (Path("/dev/fd"), Path("/proc/self/fd"))
STANDARD_STREAMS = {Path("/dev/stdout"): 1, Path("/dev/stderr"): 2}


def is_stream(path: Path) -> bool:
    """Standard output counts even if the shell has sent it to a file."""
    named = Path(os.path.abspath(path))
    if named.parent in (Path("/dev"), *DESCRIPTOR_FOLDERS):
        return path.exists()
    return path.exists() and not (path.is_file() or path.is_dir())


@contextlib.contextmanager
def output_file(path: Path | str) -> Iterator[Path]:
    """Yield an ordinary file of that name to write. Its content reaches `path`, and a link or pipe stays one."""
    path = Path(path)
    if not (is_stream(path) or path.is_symlink()):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        yield (written := Path(folder, path.name))
        if is_stream(path):
            with written.open("rb") as content, naming_full_disk(path), _opened(path) as stream:
                shutil.copyfileobj(content, stream)
        else:
            with whole_file(Path(os.path.realpath(path))) as partial:
                shutil.copyfile(written, partial)


def _opened(stream: Path) -> BinaryIO:
    """One of our own descriptors is written through, or whoever uses it next would write over our content."""
    named = Path(os.path.abspath(stream))
    if named.parent in DESCRIPTOR_FOLDERS or named in STANDARD_STREAMS:
        sys.stdout.flush()
        return os.fdopen(os.dup(STANDARD_STREAMS.get(named) or int(named.name)), "wb")
    return stream.open("ab")


def check_writable(path: Path, in_use: Iterable[Path] = ()) -> None:
    """Refuse, before any work is done, an output that cannot be written or is one of the files `in_use`."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder; name a file to write")
        if is_stream(path):
            return
        target = Path(os.path.realpath(path))
        if target.is_symlink():
            raise InputError(f"{path} is a link that leads back to itself")
        exists = target.exists()
        if exists and not os.access(target, os.W_OK):
            raise InputError(f"{path} is read-only; choose another file to write")
        for other in in_use:
            both_exist = exists and other.exists()
            if other.samefile(target) if both_exist else Path(os.path.realpath(other)) == target:
                raise InputError(f"{path} is an input or another output; choose another file to write")
        folder = next(filter(os.path.lexists, target.parents))
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            (probe := Path(scratch, target.relative_to(folder))).parent.mkdir(parents=True, exist_ok=True)
            probe.touch()
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from None
