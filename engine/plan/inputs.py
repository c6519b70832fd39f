"""From tables to variants that are ready to train. All bad input is found here, before anything is written."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from endoshot.engine.backbones.base import Tensors
from endoshot.engine.model.context import Context
from endoshot.engine.model.design import Design
from endoshot.engine.model.heads import Widths
from endoshot.engine.model.init_files import read_backbone
from endoshot.engine.plan.jobs import LaneShape, Variant
from endoshot.engine.plan.protocol import (
    Selection,
    repeated_later,
    select_frames,
    selection_problems,
    shot_warnings,
    strided,
    untrained_class_problems,
)
from endoshot.engine.plan.stores import Need, Stores
from endoshot.engine.plan.vectors import compare_vectors, continued_vectors, unused_sentences
from endoshot.engine.run.folder import (
    REPEATS,
    TEST_PATHS,
    VAL_PATHS,
    Run,
    digest,
    labels_fingerprint,
    paths_fingerprint,
)
from endoshot.engine.run.trained_on import init_leak
from endoshot.engine.settings import LOSS_CHOICES, Options, Settings, suggestion
from endoshot.loaders.common.errors import InputError, refuse
from endoshot.loaders.pretrained import Pretrained, is_feature_file
from endoshot.loaders.tables.classes import GROUPS, Classes, class_key, parse_group
from endoshot.loaders.tables.frame_seconds import recordings
from endoshot.loaders.tables.frames import SPLITS, Frames
from endoshot.loaders.text.vector_files import is_vector_file
from endoshot.loaders.vectors import class_texts, class_vectors, vector_warnings

TIMES, FEATURE_ROWS = "videos and times", "rows of the features"  # among the fingerprints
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
    digests: np.ndarray | None = None
    """Of each frame's file, if any variant opens them."""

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


def sweep_problems(classes: Classes, variants: Mapping[str, Settings]) -> list[str]:
    """A sweep is reported as one variant, so its members must agree on what they know of unseen classes."""
    first: dict[str, tuple[str, Classes]] = {}
    problems = {}
    for name, settings in variants.items():
        if settings.sweep:
            own = variant_classes(classes, name, settings)
            other, theirs = first.setdefault(settings.sweep, (name, own))
            if variants[other].shots != settings.shots:
                problems[settings.sweep] = (
                    f"sweep {settings.sweep!r}: {other!r} and {name!r} differ in shots. Make each number of examples "
                    "a variant or a sweep of its own"
                )
            for what, a, b in zip(own.names, theirs.groups, own.groups, strict=True):
                if a != b:
                    problems[settings.sweep] = (
                        f"sweep {settings.sweep!r}: {what} is {a} in {other!r} and {b} in {name!r}. A sweep's members "
                        "need the same groups; make each grouping a variant or a sweep of its own"
                    )
    return list(problems.values())


def load_inputs(
    table: Frames,
    classes: Mapping[str, Classes],
    variants: Mapping[str, Settings],
    options: Options,
    *,
    earlier: Run | None,
    designs: Mapping[str, Design],
    stores: Stores,
    check_shape: Callable[[LaneShape], None],
    first_rules: bool,
) -> Inputs:
    """`classes`, `variants` and `designs` are by variant name.

    `check_shape` may refuse a variant before any frame is decoded. For `first_rules`, see `Record.has_first_rules`.
    """
    kept = {stride: strided(table, stride) for stride in {settings.stride for settings in variants.values()}}
    # Folds keep other rows under a stride, and still share their stores.
    every_row = options.folds > 0 or any(is_feature_file(settings.backbone) for settings in variants.values())
    rows = np.flatnonzero(np.any(list(kept.values()), axis=0) | every_row)
    frames = table.take(rows)

    drafts: dict[str, Variant] = {}

    @functools.cache
    def vectors(name: str) -> np.ndarray:
        settings, design, table = variants[name], designs[name], classes[name]
        encoder = encoder_of(settings, design.backbone.pretrained)
        encode = functools.partial(class_vectors, table.names, table.phrases, settings.embedding, encoder)
        found = continued_vectors(drafts[name], encode, earlier)
        widths = Widths(design.backbone.width, found.shape[1])
        design.head.check(widths, settings.batch_size, len(found), settings.no_s2_text)
        return found

    needs = {}
    for name, settings in variants.items():  # before decoding, which can take long
        selection = select_frames(table, classes[name].groups, kept[settings.stride])
        _require_frames(table, classes[name], settings, selection)
        if not earlier or name not in earlier.record.variants:
            _require_an_effect(name, classes[name], settings)
            # A rotation pools only its unseen classes.
            if settings.head != "none" and not options.rotate_unseen:
                refuse(untrained_class_problems(table, classes[name], selection))
        # An unreadable video has no times, so where those are skipped, this check comes later.
        if settings.context == "video" and not options.skip_unreadable:
            recordings(table, np.concatenate([selection.val, selection.test]))
        designs[name].loss.check(settings.batch_size, classes[name].groups.count("seen"))
        unknown = np.zeros((len(classes[name].names), 1))
        drafts[name] = Variant(name, settings, classes[name], unknown, selection, designs[name])
        if settings.head != Settings.head or is_vector_file(settings.encoder):
            drafts[name] = replace(drafts[name], vectors=vectors(name))
        else:  # an encoder may need a download, which can wait until the frames are known to be valid
            class_texts(classes[name].names, classes[name].phrases, settings.embedding)
        check_shape(drafts[name].shape)
        flipped = selection.train[: 0 if settings.augment == "none" or not settings.trained_epochs else None]
        needs[name] = Need(designs[name].backbone, settings.image_size, np.searchsorted(rows, flipped))
    wanted = {(settings.init, designs[name].backbone) for name, settings in variants.items()}
    inits = {(path, backbone): read_backbone(Path(path), backbone) for path, backbone in wanted if path}

    contents = stores.open(frames, list(needs.values()))
    unreadable = dict(stores.unreadable)
    if earlier and first_rules and options.skip_unreadable:  # its decoder read less than today's
        skipped = (row for row in range(len(frames)) if frames.name(row) in earlier.record.skipped)
        unreadable = dict.fromkeys(skipped, "it was unreadable when the run began") | unreadable
    problems = [
        f"{frames.where(row)}: {frames.name(row)}: {cause}" for row, cause in sorted(unreadable.items())
    ]
    if not options.skip_unreadable:
        refuse(problems, "--skip-unreadable goes on without unreadable frames")
    readable = np.ones(len(frames), bool)
    readable[list(unreadable)] = False

    ready = []
    fingerprints: dict[str, str] = {}
    for name, settings in variants.items():
        mask = kept[settings.stride][rows]
        # By its own store alone, so that the variants beside it have no say in its frames.
        repeated = repeated_later(frames, contents[needs[name].store], mask & readable)
        selection = select_frames(
            frames, classes[name].groups, mask & readable, None if first_rules else repeated
        )
        counts = {BY_STRIDE: int((~kept[settings.stride]).sum()), UNREADABLE: int((mask & ~readable).sum())}
        selection.left_out = {reason: n for reason, n in (selection.left_out | counts).items() if n}
        _require_frames(frames, classes[name], settings, selection)
        design = designs[name]
        model = design.backbone.pretrained if design.backbone.frozen else None
        features = stores.features[model] if model else None
        fitted = None if features is None else design.head.fitted(features, selection.train)
        splits = {"val": selection.val, "test": selection.test} if settings.context == "video" else {}
        contexts = {split: stores.contexts(frames, own, model) for split, own in splits.items()}
        init = inits[settings.init, design.backbone] if settings.init else None
        warnings = [*vector_warnings(classes[name].names, vectors(name)), *unused_sentences(settings)]
        warnings += shot_warnings(frames, classes[name], selection, settings.shots)
        if leak := init_leak(
            settings.init,
            frames,
            selection.test,
            stores.digests,
            stores.digest,
            may_share=options.allow_shared_videos,
        ):
            if not (earlier and name in earlier.record.variants):
                raise InputError(f"{leak}. Test on other videos, or start from other weights")
            warnings.append(leak)
        if not first_rules:
            fingerprints[f"{REPEATS} in {name}"] = str(repeated.sum())
        elif repeated.any():
            warnings.append(
                f"{repeated.sum():,} {REPEATS} stay in, as the run began with them, and flatter the results; "
                "a new run leaves them out"
            )
        ready.append(
            replace(
                drafts[name],
                vectors=vectors(name),
                selection=selection,
                init=init,
                fitted=fitted,
                contexts=contexts,
                warnings=warnings,
                probes=design.probes(settings, classes[name], vectors(name).shape[1]),
            )
        )
        fingerprints |= _fingerprints(frames, stores.digests, mask & readable, settings)
        if contexts:
            fingerprints[f"val {TIMES} in {name}"] = _times_fingerprint(contexts["val"])
        # All variants share the test frames, so one without context must not change them either.
        if contexts or (earlier and f"test {TIMES}" in earlier.record.fingerprints):
            tested = contexts.get("test") or stores.contexts(frames, selection.test, None)
            fingerprints[f"test {TIMES}"] = _times_fingerprint(tested)
    compare_vectors(ready, earlier)
    return Inputs(
        frames=frames,
        pixels=stores.pixels,
        features=stores.features,
        digests=stores.digests,
        variants=ready,
        fingerprints=fingerprints,
        skipped={frames.name(row): cause for row, cause in sorted(unreadable.items())},
        notices=stores.notices,
    )


def encoder_of(settings: Settings, model: Pretrained | None) -> str | Pretrained:
    """The backbone itself if it is named as the encoder: its text tower then encodes."""
    return model if model and model.has_text and settings.encoder == settings.backbone else settings.encoder


def init_digest(init: Tensors | None) -> str | None:
    return None if init is None else digest(tensor.numpy() for tensor in init.values())


def _require_frames(frames: Frames, classes: Classes, settings: Settings, selection: Selection) -> None:
    refuse(selection_problems(frames, classes, selection))
    if settings.trained_epochs and len(selection.train) < settings.batch_size:
        raise InputError(
            f"{frames.table}: {len(selection.train)} usable training frames do not fill one batch; "
            f"lower --batch-size from {settings.batch_size}"
        )


def _require_an_effect(name: str, classes: Classes, settings: Settings) -> None:
    """Of a new variant's settings. `Settings` itself must also take those of every stored run."""
    if settings.finetune and not (settings.is_pretrained or settings.init):
        raise InputError(
            f"variant {name!r}: --finetune needs pretrained weights, and {settings.backbone} starts from random ones. "
            "Give --init, or leave --finetune out"
        )
    if settings.shuffle_text and settings.no_s2_text and classes.groups.count("s2") == 1:
        raise InputError(
            f"variant {name!r}: under --no-s2-text, --shuffle-text swaps s2's texts only among themselves, so "
            f"{classes.names[classes.groups.index('s2')]} would keep its own. Leave --no-s2-text out of this control"
        )
    contrasts = settings.loss in LOSS_CHOICES and settings.ranking_weight and settings.trained_epochs
    if (contrasts or settings.head == "ridge") and classes.groups.count("seen") == 1:
        raise InputError(
            f"variant {name!r}: {classes.names[classes.groups.index('seen')]} is the only seen class, so every "
            "training frame shows it and nothing would be learned. Move another class into the group 'seen'"
        )


def _times_fingerprint(videos: list[tuple[np.ndarray, Context]]) -> str:
    """Of all that `--context video` takes from the table. A video's name is no part of that."""
    parts = (np.stack([places, context.seconds]) for places, context in videos)
    return f"{len(videos)} videos, {digest(parts)}"


def _fingerprints(
    frames: Frames, contents: np.ndarray | None, used: np.ndarray, settings: Settings
) -> dict[str, str]:
    """Of the files' content, not their place, so that a data set may move."""
    found, stride = {}, settings.stride
    for split in SPLITS:
        rows = np.flatnonzero(used & (frames.splits == split))
        note = f" at stride {stride}" if split == "train" and stride > 1 else ""
        if contents is not None:
            found[f"{split} images{note}"] = f"{len(rows)} frames, {digest([contents[rows]])}"
        if is_feature_file(settings.backbone):  # which is tied to the table only by the order of its rows
            found[f"{split} {FEATURE_ROWS}{note}"] = digest([rows])
        found[f"{split} labels{note}"] = labels_fingerprint(frames.labels[rows])
        if split != "train":  # stored scores name their frames
            found[VAL_PATHS if split == "val" else TEST_PATHS] = paths_fingerprint(frames.take(rows))
    return found
