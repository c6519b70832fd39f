"""The features that `predict` scores: a frozen model's, through the feature store, or those in given files."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from endoshot.engine.backbones.extractor import Extractor
from endoshot.engine.backbones.feature_store import StoreError, open_features
from endoshot.engine.inference.sources import Given, paths_of
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.log import log
from endoshot.loaders.decode import count_frames
from endoshot.loaders.pretrained import Pretrained, is_feature_file
from endoshot.loaders.pretrained.feature_file import map_features, rows_not_finite
from endoshot.loaders.source import Source

OWN_STORE = (
    32  # images of one folder; with fewer, a data set with a folder for each image would get as many stores
)


def stored_features(
    sources: Sequence[Source], extractor: Extractor
) -> Iterator[tuple[int, np.ndarray | str]]:
    """As `decode`, but each frame's features.

    Each video has a store with a row for every frame, and each folder of images one too. So other inputs beside
    them, or another choice of a video's frames, find what is there.
    """
    images = Counter(source.path.parent for source in sources if source.frame is None)
    groups: dict[Path | None, list[int]] = defaultdict(list)
    for index, (path, frame, _) in enumerate(sources):
        folder = path.parent if images[path.parent] >= OWN_STORE else None
        groups[folder if frame is None else path].append(index)
    for indices in groups.values():
        held, index_of = [sources[index] for index in indices], dict(enumerate(indices))
        if held[0].frame is not None:
            index_of = {sources[index].frame or 0: index for index in indices}
            count = count_frames(held[0].path)
            frames = max(0 if isinstance(count, str) else count, max(index_of) + 1)
            held = [held[0]._replace(frame=number) for number in range(frames)]
        yield from ((index_of[row], found) for row, found in _rows(held, list(index_of), extractor))


def _rows(
    held: list[Source], rows: list[int], extractor: Extractor
) -> Iterator[tuple[int, np.ndarray | str]]:
    wanted, unreadable = np.zeros((2, len(held)), bool), dict[int, str]()
    wanted[0, rows] = True
    try:
        store = open_features(held, wanted, extractor)
    except StoreError as error:
        log.warning(f"Going on without the cache: {error}")
        for features in extractor(held, wanted, unreadable, log.warning):
            yield from features.items()
        yield from unreadable.items()
    else:  # copies, as a view would keep its store's file open
        yield from ((row, store.unreadable.get(row) or np.array(store.features[row])) for row in rows)


def given_features(inputs: Given, every: int, model: Pretrained) -> dict[Source, np.ndarray | str]:
    """Each row of each file, still mapped, or why it is unusable. Its number stands as the frame's."""
    rows: dict[Source, np.ndarray | str] = {}
    for path in paths_of(inputs):
        if not is_feature_file(path):
            raise InputError(
                f"{path}: the run was trained on the features in {model.name} and has no model to look at frames "
                "with; give a .npy file of their features"
            )
        features = np.asarray(map_features(path))[::every]
        if features.shape[1] != model.width:
            raise InputError(f"{path}: has {features.shape[1]} features a row, and the run has {model.width}")
        rows |= {Source(path, row * every): values for row, values in enumerate(features)}
        for row in rows_not_finite(features):
            rows[Source(path, row * every)] = f"row {row * every + 1} is not finite"
    return rows
