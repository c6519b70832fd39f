"""A file of equal rows, each made from one frame, that is filled in any order and over any number of processes.

A second file has a checksum of each row together with the state of its source, and a row counts only while that holds.
So after a kill, damage or a changed source, just the rows concerned are made again. Plain reads and writes keep the
rows out of the process's memory.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from endoshot.loaders.common.files import file_state, naming_full_disk, remove_partials, write_json
from endoshot.loaders.source import Source, file_problem

DIGEST_BYTES = 16
# The bits of a checksum that cover the row and the digest. The others cover the state.
OF_CONTENT = (1 << 32) - 1
RECORD = np.dtype([("checksum", "<u8"), ("digest", np.uint8, DIGEST_BYTES)])


class SourceDigests:
    """A hash of a source file's content and its frame number. Each video is read once."""

    def __init__(self) -> None:
        self._of_video, self._of_image = cache(_file_hash), lru_cache(1)(_file_hash)

    def __call__(self, source: Source) -> bytes:
        frame = None if source.frame is None else int(source.frame)
        of_file = (self._of_image if frame is None else self._of_video)(source.path)
        return hashlib.sha256(b"%s%a" % (of_file, frame)).digest()[:DIGEST_BYTES]


def _file_hash(path: Path) -> bytes:
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").digest()


class RowFile:
    """For the process that holds its folder's lock. Row i belongs to source i modulo their number.

    Rows that were written under another `origin` do not count.
    """

    def __init__(
        self, path: Path, sources: Sequence[Source], row_bytes: int, views: int = 1, origin: str = ""
    ) -> None:
        self.path, self.row_bytes, self._sources, self._digest = path, row_bytes, sources, SourceDigests()
        self._records, self._notices = path.with_name("rows.bin"), path.with_name("notices.json")
        self._origin = origin
        # Taken before any frame is read, so that a file that changes meanwhile is out of date next time.
        self._states = list(map(self._state, sources))
        remove_partials(path.parent)
        for own, size in ((path, row_bytes), (self._records, RECORD.itemsize)):
            with naming_full_disk(own), own.open("ab") as file:
                file.truncate(views * len(sources) * size)

    def written(self) -> np.ndarray:
        """A mask of the rows that were ever written, valid or not."""
        return np.asarray(np.fromfile(self._records, RECORD)["checksum"] != 0)

    def missing(self, wanted: np.ndarray) -> np.ndarray:
        """Of the mask `wanted`, the rows that are still to be made.

        Copying or restoring a file changes its state. Without an `origin`, its row stays if its content is the same.
        """
        records, missing = np.fromfile(self._records, RECORD), wanted.flatten()
        with self.path.open("rb") as file:
            for row in np.flatnonzero(missing & (records["checksum"] != 0)).tolist():
                content = os.pread(file.fileno(), self.row_bytes, self.row_bytes * row)
                checksum, digest = int(records["checksum"][row]), records["digest"][row].tobytes()
                changed = checksum ^ self._checksum(row, content, digest)
                if changed and not changed & OF_CONTENT and not self._origin and self._has(row, digest):
                    self.write([(row, content)])
                    changed = 0
                missing[row] = changed != 0
        return missing.reshape(wanted.shape)

    def write(self, rows: Iterable[tuple[int, bytes | None]]) -> None:
        """None clears a row."""
        with (
            naming_full_disk(self.path),
            self.path.open("r+b") as values,
            self._records.open("r+b") as records,
        ):
            for row, content in rows:
                record = bytes(RECORD.itemsize)
                if content is not None:
                    digest = self._digest(self._sources[place := row % len(self._sources)])
                    # If the file has changed meanwhile, the digest may not be of what the row was made from.
                    has_changed = self._state(self._sources[place]) != self._states[place]
                    checksum = self._checksum(row, content, digest) ^ (OF_CONTENT if has_changed else 0)
                    record = checksum.to_bytes(8, "little") + digest
                for file, data in ((values, content or bytes(self.row_bytes)), (records, record)):
                    file.seek(row * len(data))
                    file.write(data)
                    file.flush()

    def digests(self) -> np.ndarray:
        """uint8 [sources, DIGEST_BYTES]"""
        return np.ascontiguousarray(np.fromfile(self._records, RECORD, len(self._sources))["digest"])

    def note(self, notice: str) -> None:
        write_json(self._notices, list(dict.fromkeys([*self.notices(), notice])))

    def clear(self, rows: list[int]) -> None:
        """Also what was noted of the files that then have no row left."""
        self.write((row, None) for row in rows)
        paths = np.resize(np.array([source.path for source in self._sources]), len(written := self.written()))
        gone = set(paths[rows]) - set(paths[written])
        starts = tuple(f"{path}: " for path in gone)
        write_json(self._notices, [notice for notice in self.notices() if not notice.startswith(starts)])

    def notices(self) -> list[str]:
        return json.loads(self._notices.read_bytes()) if self._notices.exists() else []

    def finish(self, path: Path) -> None:
        """Give the rows their final name, and drop the records."""
        with naming_full_disk(path):
            self.path.replace(path)
        self._records.unlink()
        self._notices.unlink(missing_ok=True)

    def _state(self, source: Source) -> int:
        return zlib.crc32(self._origin.encode() + file_state(source.path))

    def _has(self, row: int, digest: bytes) -> bool:
        source = self._sources[row % len(self._sources)]
        return not file_problem(source.path) and self._digest(source) == digest

    def _checksum(self, row: int, content: bytes, digest: bytes) -> int:
        """Never 0, which marks a row that was not written."""
        state = self._states[row % len(self._sources)]
        return state << 32 | zlib.crc32(digest, zlib.crc32(content, row)) or 1


def content_hashes(rows: Iterable[bytes]) -> np.ndarray:
    """uint64; equal for equal rows."""
    return np.fromiter((int.from_bytes(hashlib.sha256(row).digest()[:8]) for row in rows), np.uint64)


def digest_keys(digests: np.ndarray) -> np.ndarray:
    """uint64, from the first bytes of each row of `RowFile.digests`."""
    return np.ascontiguousarray(digests[:, :8]).view(np.uint64)[:, 0]
