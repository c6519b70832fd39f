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
class Stores:
    """All folds and rotations have the same frames, and so share these.

    `options.decoder` is no longer `auto`, nor is `options.precision` if a backbone is frozen.
    """

    options: Options
    device: torch.device
    pixels: dict[int, np.ndarray] = field(default_factory=dict)
    features: dict[Pretrained, np.ndarray] = field(default_factory=dict)
    digests: np.ndarray | None = None
    """Of each frame's file; None if no variant opens them."""
    digest: SourceDigests = field(default_factory=SourceDigests)
    """Of any other frame. It reads a video once for all variants."""
    unreadable: dict[int, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    _hashes: dict[int | Pretrained, list[np.ndarray]] = field(default_factory=dict)
    _copies: list[np.ndarray] | None = None
    _contexts: dict[object, list[tuple[np.ndarray, Context]]] = field(default_factory=dict)

    def open(self, frames: Frames, needs: Sequence[Need]) -> dict[int | Pretrained, list[np.ndarray]]:
        """By store, hashes by which frames are the same: of their files, and of their pixels or features."""
        wanted, options = dict[Pretrained, np.ndarray](), self.options
        for need in needs:
            if isinstance(model := need.store, int):
                continue
            if model.library != NPY:
                views = wanted.setdefault(model, np.repeat([[True], [False]], len(frames), 1))
                views[1, need.flipped] = True
            elif model not in self.features:
                self._open_file(frames, model)
        sizes = sorted({need.size for need in needs if not need.backbone.frozen})
        sources = [frames.source(i) for i in range(len(frames))] if sizes or wanted else []
        if self._copies is None:
            self._copies = _video_copies(sources)
        for size in sorted(set(sizes) - self.pixels.keys()):
            store = open_store(sources, size, options.decoder, self.device.index)
            self.pixels[size], self._hashes[size] = store.pixels, [digest_keys(store.digests), store.contents]
            self._note(store)
        engine = Engine(self.device, options.precision, options.backend)
        for model, views in wanted.items():  # anew, as another fold trains on other flipped frames
            stored = open_features(sources, views, Extractor(model, engine, options.decoder))
            self.features[model] = stored.features
            if model not in self._hashes:
                self._hashes[model] = [
                    digest_keys(stored.digests),
                    _row_hashes(stored.features[: len(frames)]),
                ]
            self._note(stored)
        # A run that was allowed to share videos keeps their copies too.
        copies = [] if self._copies and shared_videos(frames) else self._copies
        decoded = {*sizes, *wanted}
        return {key: [*own, *copies] if key in decoded else own for key, own in self._hashes.items()}

    def contexts(
        self, frames: Frames, rows: np.ndarray, model: Pretrained | None
    ) -> list[tuple[np.ndarray, Context]]:
        """Of the videos among these rows. Only a frozen model's features say which frames look alike."""
        if (key := (model, rows.tobytes())) not in self._contexts:
            self._contexts[key] = [
                (places, Context(seconds, self.features[model][rows[places]] if model else None))
                for places, seconds in recordings(frames, rows)
            ]
        return self._contexts[key]

    def _open_file(self, frames: Frames, model: Pretrained) -> None:
        self.features[model] = features = copy_features(model)
        if len(features) != len(frames):
            raise InputError(
                f"--backbone {model.name}: has {len(features):,} rows, but {frames.table} has {len(frames):,}; "
                "it needs one for each, in the table's order"
            )
        self.unreadable |= {
            row: f"row {row + 1} of {model.name} is not finite" for row in rows_not_finite(features)
        }
        self._hashes[model] = [_row_hashes(features)]

    def _note(self, store: Store | FeatureStore) -> None:
        self.digests = store.digests if self.digests is None else self.digests
        self.unreadable |= store.unreadable
        self.notices = list(dict.fromkeys(self.notices + store.notices))


def _row_hashes(features: np.ndarray) -> np.ndarray:
    return content_hashes(row.tobytes() for row in np.asarray(features))


def _video_copies(sources: Sequence[Source]) -> list[np.ndarray]:
    """Hashes that are equal for all frames of a video file and of its copies; none if all files differ in size."""
    files = {source.path for source in sources if source.frame is not None}
    sizes = {file: file.stat().st_size for file in files if not file_problem(file)}
    counts, digest = Counter(sizes.values()), SourceDigests()
    if not (alike := {file: digest(Source(file)) for file, size in sizes.items() if counts[size] > 1}):
        return []
    return [content_hashes(alike.get(source.path, b"%d" % row) for row, source in enumerate(sources))]
