"""The feature store: what a frozen model makes of each frame, computed once, cached and memory-mapped.

It is a `RowFile` of fp32 [2 N, width]: the frames as they are, and then flipped. Only the rows that a run asks for are
ever written.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import chain, islice

import numpy as np
import torch

from endoshot.engine.backbones.embedder import BATCH, Embedder, embedder_key
from endoshot.loaders.cache.listing import DATA, note_use
from endoshot.loaders.cache.row_file import RowFile
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.files import cache_dir, whole_file
from endoshot.loaders.common.locks import mark_in_use
from endoshot.loaders.common.log import log, progress
from endoshot.loaders.common.threads import map_ahead
from endoshot.loaders.decode import decode
from endoshot.loaders.pretrained import Pretrained
from endoshot.loaders.source import Source
from endoshot.loaders.store import check_space, decoder_versions, store_lock, store_name

FORMAT = 1  # raise it when the layout, or the features that a frame gives, change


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
) -> FeatureStore:
    """The store with all rows of the mask `wanted` [2, N] filled: as they are, and flipped.

    `decoder` is `dali` or `pillow`. One process computes what is missing while the others wait.
    """
    origin = [FORMAT, asdict(model) | {"name": ""}, *embedder_key(model, device, precision)]
    key = hashlib.sha256(json.dumps([*origin, decoder_versions(sources, decoder)]).encode()).hexdigest()[:16]
    folder = cache_dir("features") / f"{store_name(sources, model.size, decoder, device.index)}-{key}"
    with store_lock(folder, "feature store"):
        note_use(folder, sources[0].path)
        files, unreadable = (
            RowFile(folder / DATA["features"], sources, 4 * model.width, views=2),
            dict[int, str](),
        )
        missing = files.missing(wanted)
        if missing.any():
            _prepare(files, missing)
            log.info(
                f"Computing {missing.sum():,} of {wanted.sum():,} feature vectors with {model.name}, in {precision}, "
                f"decoding with {decoder}"
            )
            rows = np.flatnonzero(missing.any(0)).tolist()
            decoded = decode([sources[row] for row in rows], model.size, decoder, device.index, files.note)
            with closing(decoded):
                frames = _readable(decoded, rows, unreadable)
                _fill(files, sources, frames, missing, lambda: Embedder(model, device, precision))
        with files.path.open("rb") as file:
            mark_in_use(file)
            shape = (2 if wanted[1].any() else 1) * len(sources), model.width
            features = np.memmap(file, "<f4", "r", shape=shape)
        store = FeatureStore(features, files.digests(), unreadable, files.notices())
    for notice in store.notices:
        log.warning(notice)
    return store


def _prepare(files: RowFile, missing: np.ndarray) -> None:
    outdated = np.count_nonzero(files.written()[missing.ravel()])
    copied = files.path.stat().st_size if outdated else 0
    check_space(files.path.parent, copied + int(missing.sum()) * files.row_bytes, "feature store")
    if outdated:
        log.warning(f"{outdated:,} stored feature vectors are damaged, or their files have changed")
        with whole_file(files.path) as copy:  # a run that has the old ones mapped keeps them
            shutil.copyfile(files.path, copy)


def _readable(
    decoded: Iterator[tuple[int, np.ndarray | str]], rows: list[int], causes: dict[int, str]
) -> Iterator[tuple[int, np.ndarray]]:
    for index, frame in decoded:
        if isinstance(frame, str):
            causes[rows[index]] = frame
        else:
            yield rows[index], frame


def _fill(
    files: RowFile,
    sources: Sequence[Source],
    frames: Iterator[tuple[int, np.ndarray]],
    missing: np.ndarray,
    load: Callable[[], Embedder],
) -> None:
    views = (
        (row + flipped * missing.shape[1], frame[:, ::-1] if flipped else frame)
        for row, frame in frames
        for flipped in (0, 1)
        if missing[flipped, row]
    )
    batches = iter(lambda: dict(islice(views, BATCH)), {})
    if (first := next(batches, None)) is None:  # all that is missing is unreadable, and needs no model
        return
    embed = load()

    def features_of(batch: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        return dict(zip(batch, embed(np.stack(list(batch.values()))).astype("<f4"), strict=True))

    # The model has a thread of its own, while this one decodes the next batch and writes the last.
    with progress("Computed", int(missing.sum()), "feature vectors") as bar:
        for features in map_ahead(features_of, chain([first], batches), threads=1):
            for row, vector in features.items():
                if not np.isfinite(vector).all():
                    raise InputError(
                        f"{sources[row % len(sources)].path}: the backbone gives features that are not finite"
                    )
            files.write((row, vector.tobytes()) for row, vector in features.items())
            bar.update(len(features))
