"""What a variant trained or validated on: `evaluate` and `--init` refuse to test on it, and `--examples` compares."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np
from safetensors import safe_open

from endoshot.engine.run.folder import Run
from endoshot.engine.run.replicate import ReplicateFolder
from endoshot.loaders.cache.row_file import DIGEST_BYTES, SourceDigests, digest_keys
from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.common.files import whole_file
from endoshot.loaders.decode import count_frames
from endoshot.loaders.source import VIDEO_SUFFIXES, Source
from endoshot.loaders.tables.frames import Frames, named_by_files, video_name
from endoshot.loaders.tables.patients import patient_names, video_or_patient
from endoshot.loaders.tables.video_names import operation_key, patient_key, video_or_patient_key

FILE = "trained-on.npz"
SAMPLE = 256  # the most training frames whose features are kept
NOTE, EXPORTED = "trained_on", 2048  # an export's key for the digests, and the most that it holds
NUMBER = re.compile(r"[0-9.]+")  # patient 7 is kept as #7, apart from video 7


class TrainedOn(NamedTuple):
    videos: list[str]
    digests: set[bytes]
    features: np.ndarray
    """Of a sample of the training frames; none unless the backbone is frozen."""
    labels: np.ndarray


def _path(run: Run, variant: str) -> Path:
    return run.folder / variant / FILE


def videos_of(frames: Frames, rows: Sequence[int]) -> dict[str, int]:
    """The names of these rows' videos and patients, and the paths of their video files, each with one of its rows."""
    names = patient_names(frames)
    patients = {names[row]: row for row in rows}
    found = {f"#{name}" if NUMBER.fullmatch(name) else name: row for name, row in patients.items()}
    found |= {video_name(frames, row): row for row in rows}
    in_files = {frames.paths[row]: row for row in rows if frames.numbers[row] is not None}
    files = {str(frames.source(row).path.resolve()): row for row in in_files.values()}
    return {name: row for name, row in (found | files).items() if name}


def videos_among(frames: Frames, rows: Sequence[int], known: Sequence[str]) -> dict[str, int]:
    """Those of `videos_of` that are `known`, under any spelling."""
    keys, patients = {*map(operation_key, known), *map(patient_key, known)}, set(frames.patients)
    own = videos_of(frames, rows) | videos_of(named_by_files(frames, known), rows)
    # A relative path is known only if its rows named no video. Its file name may spell one of ours.
    relative = (path for path in map(PureWindowsPath, known) if not path.root)
    files = {operation_key(path.name) for path in relative if path.suffix.lower() in VIDEO_SUFFIXES}
    return {
        name.removeprefix("#"): row
        for name, row in own.items()
        if (key := video_or_patient_key(name, patients)) in keys
        or (key in files and name == frames.videos[row])
    }


def in_known_file(
    frames: Frames, rows: Iterable[int], known: set[bytes], digest: SourceDigests
) -> int | None:
    """A row in a video file of which any frame is `known`. A digest covers a file and a number, so all are tried."""
    files = {frames.paths[row]: row for row in rows if frames.numbers[row] is not None}
    for row in files.values():
        file = frames.source(row).path
        if any(digest(Source(file, number)) in known for number in range(count_frames(file)[0])):
            return row
    return None


def init_leak(
    init: str | None,
    frames: Frames,
    test: np.ndarray,
    digests: np.ndarray | None,
    digest: SourceDigests,
    *,
    may_share: bool,
) -> str | None:
    """What the weights have seen of the `test` rows. `digests` has a row for each frame. It `may_share` videos."""
    videos, known = known_to(init)
    start = f"--init {init} was trained or validated on"
    if known and digests is not None and (leaked := len(known.intersection(map(bytes, digests[test])))):
        return f"{start} {leaked:,} or more of the test frames"
    if may_share:
        return None
    if videos and (used := videos_among(frames, test.tolist(), videos)):
        return (
            f"{start} the test {video_or_patient(frames)} {listed(used)} (if that is another one, rename it)"
        )
    if known and (row := in_known_file(frames, test.tolist(), known, digest)) is not None:
        return f"{start} other frames of the test video {frames.paths[row]}"
    return None


def write_trained_on(
    run: Run,
    variant: str,
    frames: Frames,
    digests: np.ndarray | None,
    train: np.ndarray,
    store: np.ndarray | None,
) -> None:
    """`digests` has a row of `SourceDigests` for each frame, unless the files were never opened.

    `train` are the rows that it trains on, and `store` has their features if its backbone is frozen.
    """
    rows = np.flatnonzero(frames.splits != "test")
    sample = train[: 0 if store is None else None : -(-len(train) // SAMPLE)]
    videos, inherited = known_to(init := run.record.variants[variant].settings.init)
    with contextlib.suppress(InputError):
        if init and (kept := read_trained_on(run, variant)):  # the weights may since have left their run
            videos, inherited = videos + kept.videos, inherited | kept.digests
    used = np.frombuffer(b"".join(sorted(inherited)), np.uint8).reshape(-1, DIGEST_BYTES)
    if digests is not None:
        keys = digest_keys(digests)
        # The copy of a test frame was left out, unless an older run began with it.
        is_used = ~np.isin(keys, keys[frames.splits == "test"], kind="sort")
        is_used[train] = True
        used = np.concatenate([digests[is_used], used])
    with whole_file(_path(run, variant)) as partial:
        np.savez(
            partial,
            videos=np.array(sorted({*videos, *videos_of(frames, rows.tolist())}), str),
            digests=used,
            features=np.empty(0) if store is None else store[sample],
            labels=frames.labels[sample],
        )


def read_trained_on(run: Run, variant: str) -> TrainedOn | None:
    """None for a run that has not kept it."""
    return _read(_path(run, variant))


def export_notes(run: Run, variant: str) -> dict[str, str]:
    """A sample of the digests, which tell nothing of a frame to those who lack its file."""
    kept = read_trained_on(run, variant)
    return {NOTE: " ".join(sorted(map(bytes.hex, kept.digests))[:EXPORTED])} if kept and kept.digests else {}


def known_to(init: str | None) -> tuple[list[str], set[bytes]]:
    """The videos and digests that a readable `--init` has seen. An export names no videos."""
    if not init or not init.lower().endswith(".safetensors"):
        return [], set()
    path = Path(init).resolve()
    if path == ReplicateFolder(path.parent).weights and (kept := _read(path.parent.parent / FILE)):
        return kept.videos, kept.digests
    with safe_open(path, "np") as file:
        return [], set(map(bytes.fromhex, re.findall("[0-9a-f]{32}", (file.metadata() or {}).get(NOTE, ""))))


def _read(path: Path) -> TrainedOn | None:
    if not path.exists():
        return None
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as kept:
            digests = set(map(bytes, kept["digests"]))
            return TrainedOn(kept["videos"].tolist(), digests, kept["features"], kept["labels"])
    except Exception:  # a damaged archive raises many kinds
        raise InputError(f"{path} is damaged: repeat the run's command to restore it") from None
