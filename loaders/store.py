"""The frame store: every frame decoded and resized once, cached on disk and memory-mapped.

A store is one file: pixels [N, size, size, 3], digests [N, 16], a JSON manifest, and a checksum of those.
Its name follows from what was asked for, and its manifest holds the state of the files and libraries that
it was made from. So a store that a changed file has outdated is replaced, not joined by another. Until it is
whole it is a `RowFile`, so a build that was killed goes on.
"""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

import numpy as np

from endoshot.loaders.cache.listing import DATA, STORE_LOCK, note_use
from endoshot.loaders.cache.row_file import DIGEST_BYTES, RowFile, content_hashes
from endoshot.loaders.common.checksum import CHECKSUM_BYTES, append_checksum, is_intact
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.files import cache_dir, file_state, naming_full_disk, remove_partials, write_text
from endoshot.loaders.common.locks import Lock, mark_in_use, wait_for_lock
from endoshot.loaders.common.log import diverted, log, progress
from endoshot.loaders.decode import decode, with_decoder
from endoshot.loaders.pretrained import library_versions
from endoshot.loaders.source import Source

FORMAT = 1  # raise it when the layout, or the pixels that a source gives, change
SYNC_BYTES = 1 << 28
SLOW_CHECK_BYTES = 1 << 30  # from here on a check is announced


@dataclass(frozen=True)
class Store:
    """Decoded frames. Row i belongs to source i; the rows of an unreadable source are zero.

    pixels: uint8 [N, size, size, 3], mapped copy-on-write, so that writing to it never reaches the cache; or
        read-only, if it is larger than the system would let us write to.
    digests: uint8 [N, 16], a hash of the source file's content and, for a video, the frame number.
    unreadable: the cause for each source that gave no frame.
    notices: what the decoder had to say when the store was built.
    contents: uint64 [N], a hash of the pixels.
    """

    pixels: np.memmap
    digests: np.ndarray
    unreadable: dict[int, str]
    notices: list[str]
    contents: np.ndarray


@dataclass(frozen=True)
class Origin:
    """What a store's pixels depend on besides its name: the files' state and the libraries' versions."""

    files: str
    versions: dict[str, str]


def open_store(
    sources: Sequence[Source],
    size: int,
    decoder: str,
    gpu: int | None,
    notify: Callable[[str], None] | None = None,
) -> Store:
    """The store for `sources`, from the cache or else decoded now, by one process while the others wait.

    `decoder` is `auto`, `dali` or `pillow`, and `gpu` the device for DALI, if any. `notify` gets progress
    and warnings in place of the log. Unreadable sources raise nothing: see `Store.unreadable`.
    """
    if notify:
        with diverted(notify):
            return open_store(sources, size, decoder, gpu)
    if not sources:
        raise InputError("there are no frames to decode")
    if all(source.frame is not None for source in sources):
        decoder = "pyav"  # no image decoder takes part, so one store serves whichever was chosen
    elif decoder == "auto":
        return with_decoder(decoder, lambda chosen: open_store(sources, size, chosen, gpu), log.warning)
    shape = (len(sources), size, size, 3)
    folder = cache_dir("frames") / store_name(sources, size, decoder, gpu)
    path = folder / DATA["frames"]
    origin = Origin(_state_of_files(sources), decoder_versions(sources, decoder))
    # Each whole check leaves a new mark. If that changes while we wait for the lock, another rank has checked for us.
    mark, lock = folder / "checked", folder / STORE_LOCK
    last_check = _text(mark)
    may_write = os.access(lock if lock.exists() else folder.parent, os.W_OK)
    with store_lock(folder) if may_write else nullcontext():
        check = _text(mark) == last_check
        if check and path.exists() and path.stat().st_size > SLOW_CHECK_BYTES:
            log.info(f"Checking the frame store {path}")
        store = _read(path, shape, origin, check)
        if isinstance(store, str):
            if path.exists():
                log.warning(f"The frame store {path} is {store}; rebuilding it")
            path.unlink(missing_ok=True)
            note_use(folder, sources[0].path)
            _build(path, sources, size, decoder, gpu, origin)
            store = _read(path, shape, origin, check=False)
        if isinstance(store, str):
            raise OSError(f"the frame store {path} is {store} just after it was written")
        with suppress(OSError):  # a cache that we may only read
            remove_partials(folder)
            write_text(mark, uuid.uuid4().hex)
    note_use(folder, sources[0].path)
    for notice in store.notices:
        log.warning(notice)
    return store


def _text(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""


def store_name(sources: Sequence[Source], size: int, decoder: str, gpu: int | None) -> str:
    device = "gpu" if decoder == "dali" and gpu is not None else "cpu"
    name = hashlib.sha256(str(FORMAT).encode())
    for source in sources:
        name.update(b"%s\0%a\0" % (os.fsencode(os.path.abspath(source.path)), source.frame))
        if source.crop:
            name.update(str(source.crop).encode())
    return f"{len(sources)}x{size}-{decoder}-{device}-{name.hexdigest()[:24]}"


def _state_of_files(sources: Sequence[Source]) -> str:
    state = hashlib.sha256()
    for path, _ in groupby(source.path for source in sources):
        state.update(file_state(path))
    return state.hexdigest()


def decoder_versions(sources: Sequence[Source], decoder: str) -> dict[str, str]:
    has_video = any(source.frame is not None for source in sources)
    versions = library_versions("pillow", "av") if has_video else library_versions("pillow")
    if decoder == "dali":
        versions |= library_versions("nvidia-dali-cuda120", "nvidia-dali-cuda130")
    if has_video or any(source.path.suffix.lower() in (".tif", ".tiff") for source in sources):
        versions["endoshot's readers"] = "2"  # of our own code for mirrored videos and deep TIFF files
    return versions


def store_lock(folder: Path, kind: str = "frame store") -> Lock:
    return wait_for_lock(folder / STORE_LOCK, f"building or checking the {kind}")


def check_space(folder: Path, needed: int, kind: str = "frame store") -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise InputError(
            f"{folder.parent}: the {kind} needs {needed / 1e6:,.0f} MB; {free / 1e6:,.0f} MB are free. "
            "Make room, as with `endoshot cache --prune`, or set ENDOSHOT_CACHE to a folder on a larger disk."
        )


def _read(path: Path, shape: tuple[int, int, int, int], origin: Origin, check: bool) -> Store | str:
    """The store, or what is wrong with it. All comes from one open file, which a rebuild cannot swap."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return "missing"
    with file:
        mark_in_use(file)
        if check and not is_intact(file):
            return "damaged"
        try:
            pixels = np.memmap(file, np.uint8, "c", shape=shape)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            pixels = np.memmap(file, np.uint8, "r", shape=shape)
        file.seek(pixels.nbytes)
        digests = np.frombuffer(bytearray(file.read(shape[0] * DIGEST_BYTES)), np.uint8)
        manifest = json.loads(file.read()[:-CHECKSUM_BYTES])
    # A library that is not installed here has no version to differ: its store stays usable.
    if manifest["files"] != origin.files or not origin.versions.items() <= manifest["versions"].items():
        return "out of date, as a file or a decoder has changed"
    if "contents" not in manifest:
        return "out of date, as an earlier release built it"
    contents = np.array(manifest["contents"], np.uint64)
    unreadable = dict(manifest["unreadable"])
    return Store(pixels, digests.reshape(-1, DIGEST_BYTES), unreadable, manifest["notices"], contents)


def _build(
    path: Path, sources: Sequence[Source], size: int, decoder: str, gpu: int | None, origin: Origin
) -> None:
    row_bytes, unreadable, building = 3 * size * size, dict[int, str](), path.with_name("building.bin")
    filled = 512 * building.stat().st_blocks if building.exists() else 0
    check_space(path.parent, len(sources) * (row_bytes + 4 * DIGEST_BYTES) - filled)
    rows = RowFile(building, sources, row_bytes, origin=json.dumps(origin.versions))
    if filled:
        log.info("Checking the frames that an earlier build left")
    missing = np.flatnonzero(rows.missing(np.ones(len(sources), bool))).tolist()
    kept = len(sources) - len(missing)
    earlier = f"; {kept:,} more are kept from an earlier build" if kept else ""
    log.info(f"Decoding {len(missing):,} frames to {size} x {size} with {decoder}{earlier}")

    def decoded(file: BinaryIO) -> Generator[tuple[int, bytes | None], None, None]:
        frames = decode([sources[row] for row in missing], size, decoder, gpu, rows.note)
        with closing(frames), progress("Decoded", len(missing), "frames") as bar:
            for done, (index, frame) in enumerate(frames, 1):
                if isinstance(frame, str):
                    unreadable[missing[index]] = frame
                yield missing[index], None if isinstance(frame, str) else frame.tobytes()
                if done % max(1, SYNC_BYTES // row_bytes) == 0:
                    # Or the last fsync, which no signal interrupts, could take minutes.
                    os.fsync(file.fileno())
                bar.update()

    with naming_full_disk(path), building.open("r+b") as file, closing(decoded(file)) as frames:
        rows.write(frames)
        contents = content_hashes(file.read(row_bytes) for _ in sources).tolist()
        found = {"unreadable": sorted(unreadable.items()), "notices": rows.notices(), "contents": contents}
        file.write(rows.digests().data)
        file.write(json.dumps(vars(origin) | found).encode())
        append_checksum(file)
        os.fsync(file.fileno())
        rows.finish(path)
