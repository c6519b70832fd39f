"""The frame store: every frame decoded and resized once, cached on disk and memory-mapped.

A store is one file: pixels [N, size, size, 3], digests [N, 16], a JSON manifest, and a checksum of those.
Its name follows from what was asked for, and its manifest holds the state of the files and libraries that
it was made from. So a store that a changed file has outdated is replaced, not joined by another.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib import metadata
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock, Timeout

from endoshot.loaders.decode import decode, with_decoder
from endoshot.loaders.errors import InputError
from endoshot.loaders.files import cache_dir, remove_partials, whole_file
from endoshot.loaders.seal import SEAL_BYTES, is_intact, seal
from endoshot.loaders.source import Source

FORMAT = 1  # raise it when the layout, or the pixels that a source gives, change
DIGEST_BYTES = 16
PROGRESS_SECONDS = 5.0
SYNC_BYTES = 1 << 28


@dataclass(frozen=True)
class Store:
    """Decoded frames. Row i belongs to source i; the rows of an unreadable source are zero.

    pixels: uint8 [N, size, size, 3], mapped copy-on-write, so that writing to it never reaches the cache.
    digests: uint8 [N, 16], a hash of the source file's content and, for a video, the frame number.
    unreadable: the cause for each source that gave no frame.
    notices: what the decoder had to say when the store was built.
    """

    pixels: np.memmap
    digests: np.ndarray
    unreadable: dict[int, str]
    notices: list[str]


@dataclass(frozen=True)
class Origin:
    """What a store's pixels depend on besides its name: the files' state and the libraries' versions."""

    files: str
    versions: dict[str, str]


def open_store(
    sources: Sequence[Source], size: int, decoder: str, gpu: int | None, notify: Callable[[str], None]
) -> Store:
    """The store for `sources`, from the cache or else decoded now, by one process while the others wait.

    `decoder` is `auto`, `dali` or `pillow`, and `gpu` the device for DALI, if any. `notify` gets progress
    and notices. Unreadable sources raise nothing: see `Store.unreadable`.
    """
    if not sources:
        raise InputError("there are no frames to decode")
    if all(source.frame is not None for source in sources):
        decoder = "pyav"  # no image decoder takes part, so one store serves whichever was chosen
    elif decoder == "auto":
        return with_decoder(decoder, lambda chosen: open_store(sources, size, chosen, gpu, notify), notify)
    shape = (len(sources), size, size, 3)
    folder = cache_dir("frames") / store_name(sources, size, decoder, gpu)
    path = folder / "store.bin"
    origin = Origin(_state_of_files(sources), decoder_versions(sources, decoder))
    # Without the lock first: readers then neither queue nor need to write to the cache.
    store = _read(path, shape, origin)
    if isinstance(store, str):
        folder.mkdir(exist_ok=True)
        with store_lock(folder, notify):
            store = _read(path, shape, origin)
            if isinstance(store, str):
                if path.exists():
                    notify(f"The frame store {path} is {store}; rebuilding it")
                path.unlink(missing_ok=True)
                remove_partials(folder)
                check_space(folder, len(sources) * (3 * size * size + DIGEST_BYTES))
                with whole_file(path) as partial, partial.open("w+b") as file:
                    _write(file, sources, size, decoder, gpu, origin, notify)
                store = _read(path, shape, origin)
    if isinstance(store, str):
        raise OSError(f"the frame store {path} is {store} just after it was written")
    for notice in store.notices:
        notify(notice)
    return store


def store_name(sources: Sequence[Source], size: int, decoder: str, gpu: int | None) -> str:
    device = "gpu" if decoder == "dali" and gpu is not None else "cpu"
    name = hashlib.sha256(str(FORMAT).encode())
    for source in sources:
        name.update(b"%s\0%a\0" % (os.fsencode(os.path.abspath(source.path)), source.frame))
    return f"{len(sources)}x{size}-{decoder}-{device}-{name.hexdigest()[:24]}"


def file_state(path: Path) -> bytes:
    """Inode and device numbers stay out, as they differ between machines that mount one folder."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return b"absent;"
    return b"%d %d %d %d;" % (
        status.st_size,
        status.st_mtime_ns,
        status.st_ctime_ns,
        os.access(path, os.R_OK),
    )


def _state_of_files(sources: Sequence[Source]) -> str:
    state = hashlib.sha256()
    for path, _ in groupby(source.path for source in sources):
        state.update(file_state(path))
    return state.hexdigest()


class SourceDigests:
    """A hash of a source file's content and its frame number. A video's frames come together, so it is read once."""

    def __init__(self) -> None:
        self._hashed: tuple[Path | None, bytes] = (None, b"")

    def __call__(self, source: Source) -> bytes:
        path, number = source
        if self._hashed[0] != path:
            with path.open("rb") as content:
                self._hashed = (path, hashlib.file_digest(content, "sha256").digest())
        frame = None if number is None else int(number)
        return hashlib.sha256(b"%s%a" % (self._hashed[1], frame)).digest()[:DIGEST_BYTES]


def decoder_versions(sources: Sequence[Source], decoder: str) -> dict[str, str]:
    packages = ["pillow"]
    if any(source.frame is not None for source in sources):
        packages.append("av")
    if decoder == "dali":
        packages += ["nvidia-dali-cuda120", "nvidia-dali-cuda130"]
    return {name: found.version for name in packages for found in list(metadata.distributions(name=name))[:1]}


def store_lock(folder: Path, notify: Callable[[str], None], kind: str = "frame store") -> FileLock:
    lock = FileLock(folder / "lock")
    try:
        with lock.acquire(blocking=False):
            pass
    except Timeout:
        notify(f"Waiting for another process that is building the {kind}")
    return lock


def check_space(folder: Path, needed: int, kind: str = "frame store") -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise InputError(
            f"{folder.parent}: the {kind} needs {needed / 1e6:,.0f} MB; {free / 1e6:,.0f} MB are free. "
            "Make room, or set ENDOSHOT_CACHE to a folder on a larger disk."
        )


def _read(path: Path, shape: tuple[int, int, int, int], origin: Origin) -> Store | str:
    """The store, or what is wrong with it. All comes from one open file, which a rebuild cannot swap."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return "missing"
    with file:
        if not is_intact(file):
            return "damaged"
        pixels = np.memmap(file, np.uint8, "c", shape=shape)
        file.seek(pixels.nbytes)
        digests = np.frombuffer(bytearray(file.read(shape[0] * DIGEST_BYTES)), np.uint8)
        manifest = json.loads(file.read()[:-SEAL_BYTES])
    # A library that is not installed here has no version to differ: its store stays usable.
    if manifest["files"] != origin.files or not origin.versions.items() <= manifest["versions"].items():
        return "out of date, as a file or a decoder has changed"
    return Store(pixels, digests.reshape(-1, DIGEST_BYTES), dict(manifest["unreadable"]), manifest["notices"])


def _write(
    file: BinaryIO,
    sources: Sequence[Source],
    size: int,
    decoder: str,
    gpu: int | None,
    origin: Origin,
    notify: Callable[[str], None],
) -> None:
    """Plain writes, as the pages of a writable map would count against this process until flushed."""
    row_bytes = 3 * size * size
    digests = np.zeros((len(sources), DIGEST_BYTES), np.uint8)
    unreadable: dict[int, str] = {}
    notices: list[str] = []
    digest = SourceDigests()
    started = reported = time.monotonic()
    notify(f"Decoding {len(sources):,} frames to {size} x {size} with {decoder}")
    with closing(decode(sources, size, decoder, gpu, notices.append)) as frames:
        for done, (row, frame) in enumerate(frames, 1):
            if isinstance(frame, str):
                unreadable[row] = frame
            else:
                file.seek(row * row_bytes)
                file.write(frame.tobytes())
                digests[row] = np.frombuffer(digest(sources[row]), np.uint8)
            if done % max(1, SYNC_BYTES // row_bytes) == 0:
                os.fsync(file.fileno())  # or the last fsync, which no signal interrupts, could take minutes
            if time.monotonic() - reported >= PROGRESS_SECONDS:
                reported = time.monotonic()
                rate = done / (reported - started)
                notify(f"Decoded {done:,} of {len(sources):,} frames, {rate:,.0f} frames/s")
    manifest = {**vars(origin), "unreadable": sorted(unreadable.items()), "notices": notices}
    file.seek(len(sources) * row_bytes)
    file.write(digests.data)
    file.write(json.dumps(manifest).encode())
    seal(file)
