"""The feature store: what a frozen model makes of each frame, computed once, cached and memory-mapped.

`features.f32` is [2 N, width]: the frames as they are, and then flipped. Only the rows that a run asks for are ever
written. `rows.bin` has a checksum of each row together with the state of its file, and a row counts only while that
holds. So after a kill, damage or a changed file, just the rows concerned are computed again.
"""

import hashlib
import json
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from importlib import metadata
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from endoshot.loaders.decode import decode
from endoshot.loaders.errors import InputError
from endoshot.loaders.files import cache_dir, remove_partials, whole_file, write_json
from endoshot.loaders.pretrained import Pretrained
from endoshot.loaders.pretrained.model import BATCH, Embedder
from endoshot.loaders.source import Source
from endoshot.loaders.store import (
    DIGEST_BYTES,
    PROGRESS_SECONDS,
    SourceDigests,
    check_space,
    decoder_versions,
    file_state,
    store_lock,
    store_name,
)

FORMAT = 1  # raise it when the layout, or the features that a frame gives, change
ROW = np.dtype([("checksum", "<u8"), ("digest", np.uint8, DIGEST_BYTES)])
Notify = Callable[[str], None]


@dataclass(frozen=True)
class FeatureStore:
    """As `Store`. Row i of `features` belongs to source i, and row N + i to the same frame flipped."""

    features: np.ndarray
    digests: np.ndarray
    unreadable: dict[int, str]
    notices: list[str]


def open_features(
    sources: Sequence[Source],
    wanted: np.ndarray,
    model: Pretrained,
    decoder: str,
    device: torch.device,
    precision: str,
    notify: Notify,
) -> FeatureStore:
    """The store with all rows of the mask `wanted` [2, N] filled: as they are, and flipped.

    `decoder` is `dali` or `pillow`. One process computes what is missing while the others wait.
    """
    libraries = {name: found.version for name in ("torch", model.library) for found in _installed(name)}
    origin = [FORMAT, asdict(model) | {"name": ""}, device.type, precision, libraries]
    key = hashlib.sha256(json.dumps([*origin, decoder_versions(sources, decoder)]).encode()).hexdigest()[:16]
    folder = cache_dir("features") / f"{store_name(sources, model.size, decoder, device.index)}-{key}"
    folder.mkdir(exist_ok=True)
    with store_lock(folder, notify, "feature store"):
        files, unreadable = Files(folder, sources, model.width), dict[int, str]()
        missing = files.missing(wanted)
        if missing.any():
            files.prepare(missing, notify)
            notify(
                f"Computing {missing.sum():,} of {wanted.sum():,} feature vectors with {model.name}, in {precision}, "
                f"decoding with {decoder}"
            )
            rows = np.flatnonzero(missing.any(0)).tolist()
            decoded = decode([sources[row] for row in rows], model.size, decoder, device.index, files.note)
            with closing(decoded):
                frames = _readable(decoded, rows, unreadable)
                _fill(files, frames, missing, lambda: Embedder(model, device, precision), notify)
        store = files.store(2 if wanted[1].any() else 1, unreadable)
    for notice in store.notices:
        notify(notice)
    return store


class Files:
    """A store's files, for the process that holds its lock. Plain reads and writes keep them out of its memory."""

    def __init__(self, folder: Path, sources: Sequence[Source], width: int) -> None:
        self._sources, self._width, self._digest = sources, width, SourceDigests()
        self._features, self._rows = folder / "features.f32", folder / "rows.bin"
        self._notices = folder / "notices.json"
        # Taken before any frame is read, so that a file that changes meanwhile is out of date next time.
        self._states = [zlib.crc32(file_state(source.path)) for source in sources]
        remove_partials(folder)
        for path, row_bytes in ((self._features, 4 * width), (self._rows, ROW.itemsize)):
            with path.open("ab") as file:
                file.truncate(2 * len(sources) * row_bytes)

    def missing(self, wanted: np.ndarray) -> np.ndarray:
        records, missing = np.fromfile(self._rows, ROW), wanted.flatten()
        with self._features.open("rb") as file:
            for row in np.flatnonzero(missing & (records["checksum"] != 0)).tolist():
                content = os.pread(file.fileno(), 4 * self._width, 4 * self._width * row)
                checksum, digest = records[row]
                missing[row] = int(checksum) != self._checksum(row, content, digest.tobytes())
        return missing.reshape(wanted.shape)

    def prepare(self, missing: np.ndarray, notify: Notify) -> None:
        outdated = np.count_nonzero(np.fromfile(self._rows, ROW)["checksum"][missing.ravel()])
        copied = self._features.stat().st_size if outdated else 0
        check_space(self._features.parent, copied + int(missing.sum()) * 4 * self._width, "feature store")
        if outdated:
            notify(f"{outdated:,} stored feature vectors are damaged, or their files have changed")
            with whole_file(self._features) as copy:  # a run that has the old ones mapped keeps them
                shutil.copyfile(self._features, copy)

    def write(self, rows: list[int], features: np.ndarray) -> None:
        with self._features.open("r+b") as values, self._rows.open("r+b") as records:
            for row, vector in zip(rows, features, strict=True):
                source, content = self._sources[row % len(self._sources)], vector.astype("<f4").tobytes()
                if not np.isfinite(vector).all():
                    raise InputError(f"{source.path}: the backbone gives features that are not finite")
                digest = self._digest(source)
                record = self._checksum(row, content, digest).to_bytes(8, "little") + digest
                os.pwrite(values.fileno(), content, row * len(content))
                os.pwrite(records.fileno(), record, row * len(record))

    def note(self, notice: str) -> None:
        write_json(self._notices, list(dict.fromkeys([*self._read_notices(), notice])))

    def store(self, views: int, unreadable: dict[int, str]) -> FeatureStore:
        count = len(self._sources)
        features = np.memmap(self._features, "<f4", "r", shape=(views * count, self._width))
        return FeatureStore(
            features, np.fromfile(self._rows, ROW, count)["digest"], unreadable, self._read_notices()
        )

    def _checksum(self, row: int, content: bytes, digest: bytes) -> int:
        """Never 0, which marks a row that was not written."""
        return (
            self._states[row % len(self._sources)] << 32 | zlib.crc32(digest, zlib.crc32(content, row)) or 1
        )

    def _read_notices(self) -> list[str]:
        return json.loads(self._notices.read_bytes()) if self._notices.exists() else []


def _installed(name: str) -> list[metadata.Distribution]:
    return list(metadata.distributions(name=name))[:1]


def _readable(
    decoded: Iterator[tuple[int, np.ndarray | str]], rows: list[int], causes: dict[int, str]
) -> Iterator[tuple[int, np.ndarray]]:
    for index, frame in decoded:
        if isinstance(frame, str):
            causes[rows[index]] = frame
        else:
            yield rows[index], frame


def _fill(
    files: Files,
    frames: Iterator[tuple[int, np.ndarray]],
    missing: np.ndarray,
    load: Callable[[], Embedder],
    notify: Notify,
) -> None:
    views = (
        (row + flipped * missing.shape[1], frame[:, ::-1] if flipped else frame)
        for row, frame in frames
        for flipped in (0, 1)
        if missing[flipped, row]
    )
    embed, done = None, 0
    while batch := dict(islice(views, BATCH)):
        if embed is None:  # not before, as all that is missing may be unreadable
            embed = load()
            started = reported = time.monotonic()
        files.write(list(batch), embed(np.stack(list(batch.values()))))
        done += len(batch)
        if (now := time.monotonic()) - reported >= PROGRESS_SECONDS:
            reported = now
            notify(
                f"Computed {done:,} of {missing.sum():,} feature vectors, {done / (now - started):,.1f} a second"
            )
