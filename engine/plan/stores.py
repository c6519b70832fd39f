"""What a study's variants read: a store of pixels for each size, and one of features for each frozen model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from endoshot.engine.backbones.base import Backbone
from endoshot.engine.backbones.embedder import Engine
from endoshot.engine.backbones.extractor import Extractor
from endoshot.engine.backbones.feature_store import FeatureStore, open_features
from endoshot.engine.model.context import Context
from endoshot.engine.settings import Options
from endoshot.loaders.cache.row_file import SourceDigests, content_hashes, digest_keys
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.pretrained import NPY, Pretrained
from endoshot.loaders.pretrained.feature_file import copy_features, rows_not_finite
from endoshot.loaders.source import Source, file_problem
from endoshot.loaders.store import Store, open_store
from endoshot.loaders.tables.frame_seconds import recordings
from endoshot.loaders.tables.frames import Frames
from endoshot.loaders.tables.patients import shared_videos


class Need(NamedTuple):
    backbone: Backbone
    size: int
    flipped: np.ndarray
    """The rows that may be drawn flipped."""

    @property
    def store(self) -> int | Pretrained:
        """The key of the store that it reads."""
        return self.backbone.pretrained if self.backbone.frozen and self.backbone.pretrained else self.size


@dataclass
class Opened:
    """What one call of `open_stores` keeps for the next on the same frames."""

    frames: dict[int, Store] = field(default_factory=dict)
    feature_files: dict[Pretrained, np.ndarray] = field(default_factory=dict)
    video_copies: list[np.ndarray] | None = None
    _hashes: dict[Pretrained, np.ndarray] = field(default_factory=dict)
    _contexts: dict[object, list[tuple[np.ndarray, Context]]] = field(default_factory=dict)

    def contexts(
        self, frames: Frames, rows: np.ndarray, model: Pretrained | None, features: np.ndarray | None
    ) -> list[tuple[np.ndarray, Context]]:
        """Of the videos among these rows. Only a frozen model's features say which frames look alike."""
        if (key := (model, rows.tobytes())) not in self._contexts:
            self._contexts[key] = [
                (places, Context(seconds, None if features is None else features[rows[places]]))
                for places, seconds in recordings(frames, rows)
            ]
        return self._contexts[key]

    def hashes(self, model: Pretrained, features: np.ndarray) -> np.ndarray:
        """Of each frame's features, which are the same for every fold and rotation."""
        if model not in self._hashes:
            self._hashes[model] = content_hashes(row.tobytes() for row in np.asarray(features))
        return self._hashes[model]


@dataclass
class Stores:
    pixels: dict[int, np.ndarray] = field(default_factory=dict)
    features: dict[Pretrained, np.ndarray] = field(default_factory=dict)
    digests: np.ndarray | None = None
    """Of each frame's file; None if no variant opens them."""
    contents: dict[int | Pretrained, list[np.ndarray]] = field(default_factory=dict)
    """By store, hashes by which frames are the same: of their files, and of their pixels or features."""
    unreadable: dict[int, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def note(self, key: int | Pretrained, store: Store | FeatureStore, *hashes: np.ndarray) -> None:
        if self.digests is None:
            self.digests = store.digests
        self.contents[key] = [digest_keys(store.digests), *hashes]
        self.unreadable |= store.unreadable
        self.notices = list(dict.fromkeys(self.notices + store.notices))


def open_stores(
    frames: Frames,
    needs: Sequence[Need],
    options: Options,
    gpu: int | None,
    opened: Opened,
) -> Stores:
    """`options.decoder` is no longer `auto`, nor is `options.precision` if a backbone is frozen."""
    stores, wanted = Stores(), dict[Pretrained, np.ndarray]()
    for need in needs:
        if need.backbone.frozen and (model := need.backbone.pretrained):
            views = wanted.setdefault(model, np.repeat([[True], [False]], len(frames), 1))
            views[1, need.flipped] = True
    for model in [model for model in wanted if model.library == NPY]:
        if model not in opened.feature_files:
            opened.feature_files[model] = copy_features(model)
        stores.features[model] = features = opened.feature_files[model]
        if len(features) != len(frames):
            raise InputError(
                f"--backbone {model.name}: has {len(features):,} rows, but {frames.table} has {len(frames):,}; "
                "it needs one for each, in the table's order"
            )
        causes = {row: f"row {row + 1} of {model.name} is not finite" for row in rows_not_finite(features)}
        stores.unreadable |= causes
        stores.contents[model] = [opened.hashes(model, features)]
        del wanted[model]

    sizes = sorted({need.size for need in needs if not need.backbone.frozen})
    sources = [frames.source(i) for i in range(len(frames))] if sizes or wanted else []
    if opened.video_copies is None:
        opened.video_copies = _video_copies(sources)
    # A run that was allowed to share videos keeps their copies too.
    copies = [] if opened.video_copies and shared_videos(frames) else opened.video_copies
    for size in sizes:
        if size not in opened.frames:
            opened.frames[size] = open_store(sources, size, options.decoder, gpu)
        store = opened.frames[size]
        stores.note(size, store, store.contents, *copies)
        stores.pixels[size] = store.pixels
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    engine = Engine(device, options.precision, options.backend)
    for model, views in wanted.items():
        stored = open_features(sources, views, Extractor(model, engine, options.decoder))
        stores.note(model, stored, opened.hashes(model, stored.features[: len(frames)]), *copies)
        stores.features[model] = stored.features
    return stores


def _video_copies(sources: Sequence[Source]) -> list[np.ndarray]:
    """Hashes that are equal for all frames of a video file and of its copies; none if all files differ in size."""
    files = {source.path for source in sources if source.frame is not None}
    sizes = {file: file.stat().st_size for file in files if not file_problem(file)}
    counts, digest = Counter(sizes.values()), SourceDigests()
    if not (alike := {file: digest(Source(file)) for file, size in sizes.items() if counts[size] > 1}):
        return []
    return [content_hashes(alike.get(source.path, b"%d" % row) for row, source in enumerate(sources))]
