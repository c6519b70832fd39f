"""A frozen model's features of new frames, through the feature store."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from endoshot.engine.backbones.extractor import Extractor
from endoshot.engine.backbones.feature_store import StoreError, open_features
from endoshot.loaders.common.log import log, noting
from endoshot.loaders.decode import count_frames
from endoshot.loaders.media.crop import Crop
from endoshot.loaders.source import Source

# Images of one folder. With fewer, a data set with a folder for each image would get as many stores.
OWN_STORE = 32


def stored_features(
    sources: Sequence[Source], extractor: Extractor, keep: bool, notices: list[str]
) -> Iterator[tuple[int, np.ndarray | str]]:
    """As `decode`, but each frame's features.

    Each video has a store with a row for every frame, and each folder of images one too. So other inputs beside
    them, or another choice of a video's frames, find what is there. Unless it is to `keep` them, no store is used.
    """
    images = Counter(source.path.parent for source in sources if source.frame is None)
    groups: dict[tuple[Path | None, Crop], list[int]] = defaultdict(list)
    for index, (path, frame, crop) in enumerate(sources):
        folder = path.parent if images[path.parent] >= OWN_STORE else None
        groups[folder if frame is None else path, crop].append(index)
    for indices in groups.values():
        held, places = [sources[index] for index in indices], defaultdict(list)
        for row, (index, source) in enumerate(zip(indices, held, strict=True)):
            places[row if source.frame is None else source.frame].append(index)
        if held[0].frame is not None:
            frames = max(count_frames(held[0].path)[0], max(places) + 1)
            held = [held[0]._replace(frame=number) for number in range(frames)]
        for row, found in _rows(held, list(places), extractor, keep, notices):
            yield from ((index, found) for index in places[row])


def _rows(
    held: list[Source], rows: list[int], extractor: Extractor, keep: bool, notices: list[str]
) -> Iterator[tuple[int, np.ndarray | str]]:
    wanted, unreadable = np.zeros((2, len(held)), bool), dict[int, str]()
    wanted[0, rows] = True
    store = None
    try:
        store = open_features(held, wanted, extractor) if keep else None
    except StoreError as error:
        log.warning(f"Going on without the cache: {error}")
    if store is None:
        for features in extractor(held, wanted, unreadable, noting(notices)):
            yield from features.items()
        yield from unreadable.items()
    else:  # copies, as a view would keep its store's file open
        notices += store.notices
        yield from ((row, store.unreadable.get(row) or np.array(store.features[row])) for row in rows)
