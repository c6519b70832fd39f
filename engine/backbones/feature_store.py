"""The feature store: what a frozen model makes of each frame, computed once, cached and memory-mapped.

It is a `RowFile` of fp32 [2 N, width]: the frames as they are, and then flipped. Only the rows that a run asks for are
ever written.
"""

import hashlib
import json
import shutil
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass

import numpy as np

from endoshot.engine.backbones.embedder import embedder_key
from endoshot.engine.backbones.extractor import Extractor, Features
from endoshot.loaders.cache.listing import DATA, note_use
from endoshot.loaders.cache.row_file import RowFile
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.files import cache_dir, whole_file
from endoshot.loaders.common.locks import mark_in_use
from endoshot.loaders.common.log import log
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


class StoreError(InputError):
    """The cache is read-only or full, or has no locks."""


def open_features(sources: Sequence[Source], wanted: np.ndarray, extractor: Extractor) -> FeatureStore:
    """The store with all rows of the mask `wanted` [2, N] filled: as they are, and flipped.

    One process computes what is missing while the others wait.
    """
    model, engine, turn = extractor.model, extractor.engine, threading.Lock()
    decoder = extractor.decoder if any(source.frame is None for source in sources) else "pyav"
    origin = [FORMAT, asdict(model) | {"name": ""}, *embedder_key(model, engine)]
    key = hashlib.sha256(json.dumps([*origin, decoder_versions(sources, decoder)]).encode()).hexdigest()[:16]
    name, unreadable = store_name(sources, model.size, decoder, engine.device.index), dict[int, str]()

    def write(features: Features) -> None:
        with turn, _writing():
            files.write((row, vector.astype("<f4").tobytes()) for row, vector in features.items())

    with ExitStack() as lock:
        with _writing():
            folder = cache_dir("features") / f"{name}-{key}"
            lock.enter_context(store_lock(folder, "feature store"))
            note_use(folder, sources[0].path)
            files = RowFile(folder / DATA["features"], sources, 4 * model.width, views=2)
            missing = files.missing(wanted)
        if missing.any():
            _prepare(files, missing)
            log.info(
                f"Computing {missing.sum():,} of {wanted.sum():,} feature vectors with {model.name}, "
                f"in {engine.precision}, decoding with {decoder}"
            )
            deque(extractor(sources, missing, unreadable, _writing()(files.note), write), maxlen=0)
        with files.path.open("rb") as file:
            mark_in_use(file)
            shape = (2 if wanted[1].any() else 1) * len(sources), model.width
            features = np.memmap(file, "<f4", "r", shape=shape)
        store = FeatureStore(features, files.digests(), unreadable, files.notices())
    for notice in store.notices:
        log.warning(notice)
    return store


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except (OSError, InputError) as error:
        raise StoreError(f"cannot store features: {error}") from error


@_writing()
def _prepare(files: RowFile, missing: np.ndarray) -> None:
    outdated = np.flatnonzero(files.written() & missing.ravel()).tolist()
    copied = files.path.stat().st_size if outdated else 0
    check_space(files.path.parent, copied + int(missing.sum()) * files.row_bytes, "feature store")
    if outdated:
        log.warning(f"{len(outdated):,} stored feature vectors are damaged, or their files have changed")
        with whole_file(files.path) as copy:  # a run that has the old ones mapped keeps them
            shutil.copyfile(files.path, copy)
        files.clear(outdated)  # or one whose file is now unreadable would stay
