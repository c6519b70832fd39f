"""What a study's variants read: a store of pixels for each size, and one of features for each frozen model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from endoshot.engine.backbones.base import Backbone
from endoshot.engine.notices import Notify
from endoshot.engine.settings import Options
from endoshot.loaders.errors import InputError
from endoshot.loaders.frames import Frames
from endoshot.loaders.pretrained import NPY, Pretrained
from endoshot.loaders.pretrained.feature_file import map_features, rows_not_finite
from endoshot.loaders.pretrained.feature_store import FeatureStore, open_features
from endoshot.loaders.row_file import content_hashes
from endoshot.loaders.store import Store, open_store

MEAN_ROWS = 4096


class Need(NamedTuple):
    backbone: Backbone
    size: int
    flipped: np.ndarray
    """The rows that may be drawn flipped."""


@dataclass
class Stores:
    pixels: dict[int, np.ndarray] = field(default_factory=dict)
    features: dict[Pretrained, np.ndarray] = field(default_factory=dict)
    digests: np.ndarray | None = None
    """Of each frame's file; None if no variant opens them."""
    contents: list[np.ndarray] = field(default_factory=list)
    """Hashes by which frames are the same: of their files, their pixels and their features."""
    unreadable: dict[int, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def note(self, store: Store | FeatureStore) -> None:
        if self.digests is None:
            self.digests = store.digests
            self.contents.append(np.ascontiguousarray(store.digests[:, :8]).view(np.uint64)[:, 0])
        if isinstance(store, Store) and store.contents is not None:
            self.contents.append(store.contents)
        self.unreadable |= store.unreadable
        self.notices = list(dict.fromkeys(self.notices + store.notices))


def open_stores(
    frames: Frames,
    needs: Sequence[Need],
    options: Options,
    gpu: int | None,
    notify: Notify,
    opened: dict[int, Store] | None = None,
) -> Stores:
    """`options.decoder` is no longer `auto`, nor is `options.precision` if a backbone is frozen.

    `opened` keeps the frame stores from one call to the next on the same frames.
    """
    opened = {} if opened is None else opened
    stores, wanted = Stores(), dict[Pretrained, np.ndarray]()
    for need in needs:
        if need.backbone.frozen and (model := need.backbone.pretrained):
            views = wanted.setdefault(model, np.repeat([[True], [False]], len(frames), 1))
            views[1, need.flipped] = True
    for model in [model for model in wanted if model.library == NPY]:
        stores.features[model] = features = map_features(model.name)
        if len(features) != len(frames):
            raise InputError(
                f"--backbone {model.name}: has {len(features):,} rows, but {frames.table} has {len(frames):,}; "
                "it needs one for each, in the table's order"
            )
        causes = {row: f"row {row + 1} of {model.name} is not finite" for row in rows_not_finite(features)}
        stores.unreadable |= causes
        del wanted[model]

    sizes = sorted({need.size for need in needs if not need.backbone.frozen})
    sources = [frames.source(i) for i in range(len(frames))] if sizes or wanted else []
    for size in sizes:
        if size not in opened:
            opened[size] = open_store(sources, size, options.decoder, gpu, notify)
        stores.note(opened[size])
        stores.pixels[size] = opened[size].pixels
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    for model, views in wanted.items():
        stores.note(
            stored := open_features(sources, views, model, options.decoder, device, options.precision, notify)
        )
        stores.features[model] = stored.features
    for features in stores.features.values():
        stores.contents.append(content_hashes(row.tobytes() for row in np.asarray(features[: len(frames)])))
    return stores


def mean_direction(features: np.ndarray, rows: np.ndarray) -> torch.Tensor:
    """The mean of these rows at unit length."""
    total = np.zeros(features.shape[1])
    for start in range(0, len(rows), MEAN_ROWS):
        some = torch.from_numpy(features[rows[start : start + MEAN_ROWS]]).float()
        total += F.normalize(some, dim=1).numpy().sum(0, np.float64)  # NumPy's sum does not depend on threads
    return torch.from_numpy(total / len(rows)).float()
