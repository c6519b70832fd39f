"""From tables to variants that are ready to train. All bad input is found here, before anything is written."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from endoshot.engine.backbones.base import Tensors
from endoshot.engine.model.design import Design, design_of
from endoshot.engine.model.heads import Adapter, Widths
from endoshot.engine.model.method import ADAPTER_MEAN
from endoshot.engine.model.weights import read_backbone
from endoshot.engine.plan.jobs import Variant
from endoshot.engine.plan.protocol import Selection, select_frames, selection_problems, strided
from endoshot.engine.plan.stores import Need, mean_direction, open_stores
from endoshot.engine.run.folder import Run
from endoshot.engine.settings import Options, Settings, suggestion
from endoshot.loaders.classes import GROUPS, Classes, class_key, parse_group
from endoshot.loaders.errors import InputError, refuse
from endoshot.loaders.frames import SPLITS, Frames, frame_name
from endoshot.loaders.pretrained import Pretrained, is_feature_file
from endoshot.loaders.store import Store
from endoshot.loaders.vectors import class_vectors

BY_STRIDE, UNREADABLE = "frames skipped by the stride", "unreadable frames"


@dataclass(frozen=True)
class Inputs:
    frames: Frames
    """The rows of the table that are in the frame store, in the store's order."""
    pixels: dict[int, np.ndarray]
    """The store for each image size."""
    variants: list[Variant]
    fingerprints: dict[str, str]
    skipped: dict[str, str]
    notices: list[str]
    features: dict[Pretrained, np.ndarray] = field(default_factory=dict)
    """The store for each frozen backbone."""

    def store(self, variant: Variant) -> np.ndarray:
        """The pixels or the features that a variant's lanes read."""
        backbone = variant.design.backbone
        if backbone.frozen and backbone.pretrained:
            return self.features[backbone.pretrained]
        return self.pixels[variant.settings.image_size]


def variant_classes(classes: Classes, name: str, settings: Settings) -> Classes:
    """The classes table with a variant's own groups and sentences."""
    places = {class_key(known): place for place, known in enumerate(classes.names)}
    groups, phrases = list(classes.groups), list(classes.phrases)
    for written in (*settings.groups, *settings.phrases):
        if class_key(written) not in places:
            raise InputError(
                f"variant {name!r}: unknown class {written!r}; {suggestion(written, classes.names)}"
            )
    for written, text in settings.groups.items():
        if (group := parse_group(text)) is None:
            raise InputError(
                f"variant {name!r}: unknown group {text!r} for {written}; {suggestion(text, GROUPS)}"
            )
        groups[places[class_key(written)]] = group
    for written, phrase in settings.phrases.items():
        phrases[places[class_key(written)]] = phrase.strip()
    return replace(classes, groups=tuple(groups), phrases=tuple(phrases))


def load_inputs(
    table: Frames,
    classes: Mapping[str, Classes],
    variants: Mapping[str, Settings],
    options: Options,
    gpu: int | None,
    earlier: Run | None,
    notify: Callable[[str], None],
    designs: Mapping[str, Design] | None = None,
    opened: dict[int, Store] | None = None,
) -> Inputs:
    """`classes`, `variants` and `designs` are by variant name. See `open_stores` for the others."""
    designs = designs or {name: design_of(settings) for name, settings in variants.items()}
    kept = {stride: strided(table, stride) for stride in {settings.stride for settings in variants.values()}}
    # Folds keep other rows under a stride, and still share their stores.
    every_row = options.folds > 0 or any(is_feature_file(settings.backbone) for settings in variants.values())
    rows = np.flatnonzero(np.any(list(kept.values()), axis=0) | every_row)
    frames = table.take(rows)

    @functools.cache
    def vectors(name: str) -> np.ndarray:
        settings, design = variants[name], designs[name]
        found = _vectors(name, classes[name], settings, design.backbone.pretrained, earlier, notify)
        design.head.check(Widths(design.backbone.width, found.shape[1]), settings.batch_size, len(found))
        return found

    needs = []
    for name, settings in variants.items():  # before decoding, which can take long
        selection = select_frames(table, classes[name].groups, kept[settings.stride])
        _insist(table, classes[name], settings, selection)
        designs[name].loss.check(settings.batch_size, classes[name].groups.count("seen"))
        if settings.head != Settings.head:
            vectors(name)
        flipped = selection.train[: 0 if settings.augment == "none" or not settings.trained_epochs else None]
        needs.append(Need(designs[name].backbone, settings.image_size, np.searchsorted(rows, flipped)))
    wanted = {(settings.init, designs[name].backbone) for name, settings in variants.items()}
    inits = {(path, backbone): read_backbone(Path(path), backbone) for path, backbone in wanted if path}

    stores = open_stores(frames, needs, options, gpu, notify, opened)
    unreadable = stores.unreadable
    problems = [
        f"{frames.where(row)}: {_frame_name(frames, row)}: {cause}"
        for row, cause in sorted(unreadable.items())
    ]
    if problems and not options.skip_unreadable:
        try:
            refuse(problems)
        except InputError as error:
            raise InputError(f"{error}\n--skip-unreadable goes on without unreadable frames") from None
    readable = np.ones(len(frames), bool)
    readable[list(unreadable)] = False

    ready = []
    fingerprints: dict[str, str] = {}
    for name, settings in variants.items():
        mask = kept[settings.stride][rows]
        selection = select_frames(frames, classes[name].groups, mask & readable)
        counts = {BY_STRIDE: int((~kept[settings.stride]).sum()), UNREADABLE: int((mask & ~readable).sum())}
        selection.left_out = {reason: n for reason, n in (selection.left_out | counts).items() if n}
        _insist(frames, classes[name], settings, selection)
        design, fitted = designs[name], None
        if isinstance(design.head, Adapter) and design.backbone.pretrained:
            fitted = {
                ADAPTER_MEAN: mean_direction(stores.features[design.backbone.pretrained], selection.train)
            }
        init = inits[settings.init, design.backbone] if settings.init else None
        ready.append(Variant(name, settings, classes[name], vectors(name), selection, init, design, fitted))
        fingerprints |= _fingerprints(frames, stores.digests, mask & readable, settings.stride)
    return Inputs(
        frames=frames,
        pixels=stores.pixels,
        features=stores.features,
        variants=ready,
        fingerprints=fingerprints,
        skipped={_frame_name(frames, row): cause for row, cause in sorted(unreadable.items())},
        notices=stores.notices,
    )


def encoder_of(settings: Settings, model: Pretrained | None) -> str | Pretrained:
    """The backbone itself if it is named as the encoder: its text tower then encodes."""
    return model if model and model.has_text and settings.encoder == settings.backbone else settings.encoder


def digest(parts: Iterable[np.ndarray | bytes]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(part if isinstance(part, bytes) else part.tobytes())
    return total.hexdigest()[:16]


def init_digest(init: Tensors | None) -> str | None:
    return None if init is None else digest(tensor.numpy() for tensor in init.values())


def _insist(frames: Frames, classes: Classes, settings: Settings, selection: Selection) -> None:
    refuse(selection_problems(frames, classes, selection))
    if len(selection.train) < settings.batch_size:
        raise InputError(
            f"{frames.table}: {len(selection.train)} usable training frames do not fill one batch; "
            f"lower --batch-size from {settings.batch_size}"
        )


def _frame_name(frames: Frames, row: int) -> str:
    return frame_name(frames.paths[row], frames.numbers[row])


def _vectors(
    name: str,
    classes: Classes,
    settings: Settings,
    model: Pretrained | None,
    earlier: Run | None,
    notify: Callable[[str], None],
) -> np.ndarray:
    """A resumed variant keeps the vectors that it began with, and needs no hub for them."""

    def encode() -> np.ndarray:
        return class_vectors(
            classes.names, classes.phrases, settings.embedding, encoder_of(settings, model), notify
        )

    if earlier is None or name not in earlier.record.variants or not earlier.vectors_path(name).exists():
        return encode()
    stored, encoder = earlier.vectors(name), earlier.record.variants[name].settings.encoder
    if settings.encoder != encoder or Path(settings.encoder).exists():
        fresh = encode()
        if fresh.shape != stored.shape or not np.allclose(fresh, stored, 1e-4, 1e-4 * np.abs(stored).mean()):
            raise InputError(
                f"{earlier.folder} holds a different run: the class vectors of {name} came from {encoder}, and "
                f"{settings.encoder} now gives others. Choose another --out."
            )
    return stored


def _fingerprints(
    frames: Frames, contents: np.ndarray | None, used: np.ndarray, stride: int
) -> dict[str, str]:
    """Of the files' content, not their place, so that a data set may move."""
    found = {}
    for split in SPLITS:
        rows = np.flatnonzero(used & (frames.splits == split))
        note = f" at stride {stride}" if split == "train" and stride > 1 else ""
        if contents is not None:
            found[f"{split} images{note}"] = f"{len(rows)} frames, {digest([contents[rows]])}"
        found[f"{split} labels{note}"] = (
            f"{frames.labels[rows].sum()} labels, {digest([frames.labels[rows]])}"
        )
    found["test paths"] = digest(f"{_frame_name(frames, row)}\n".encode() for row in rows.tolist())
    return found
