"""From the names in each variant's settings to its backbone, head and loss."""

import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from endoshot.engine.model.design import Design, design_of
from endoshot.engine.run.folder import Run, VariantRecord
from endoshot.engine.settings import DefaultEncoder, DefaultSize, Settings
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.log import log
from endoshot.loaders.pretrained import NPY, Pretrained, is_feature_file, model_names
from endoshot.loaders.pretrained.feature_file import describe_features
from endoshot.loaders.pretrained.model import describe
from endoshot.loaders.tables.classes import BETWEEN_SENTENCES, sentences
from endoshot.loaders.text.vector_files import is_vector_file
from endoshot.loaders.user_code.source_digest import is_comparable

ENCODERS = ("label_encoder", "phrase_encoder")


def resolve_designs(
    variants: Mapping[str, Settings], earlier: Run | None
) -> tuple[dict[str, Settings], dict[str, Design]]:
    """Also the settings, with the size and the encoders that a pretrained backbone brings where none were given."""
    recorded = earlier.record.variants if earlier else {}

    @functools.cache
    def find(name: str, size: int | None, began: Pretrained | None) -> Pretrained:
        if is_feature_file(name):
            return describe_features(name)
        pinned = _pinned(recorded, name)
        if began and pinned and (began.revision, began.size) == (pinned.revision, size):
            return began
        known = pinned or _from_folder(recorded, name, began)
        return describe(name, size, known.revision if known else None, began)

    resolved, designs = {}, {}
    for name, settings in variants.items():
        model = None
        if settings.is_pretrained:
            size = None if isinstance(settings.image_size, DefaultSize) else settings.image_size
            model = find(settings.backbone, size, recorded[name].pretrained if name in recorded else None)
            if name not in recorded:
                model = _like_neighbours(name, model, recorded)
            settings = _completed(settings, model)
            if name not in recorded:
                _require_own_tower(name, settings, model)
        if name not in recorded or recorded[name].settings.phrases != settings.phrases:  # else as it began
            settings = replace(
                settings, phrases={k: _on_one_line(text) for k, text in settings.phrases.items()}
            )
        designs[name] = design = design_of(settings, model)
        if name in recorded and not all(map(is_comparable, recorded[name].sources.values())):
            log.warning(
                f"Taking the code of {name} as unchanged: this run is too old to have a digest of its files"
            )
        if settings.batch_size == 1 and settings.image_size < (least := design.backbone.least_size_alone):
            raise InputError(
                f"--batch-size 1 needs --image-size {least} or more: batch norm cannot train on one value per channel"
            )
        resolved[name] = replace(settings, head=str(settings.head), loss=str(settings.loss))
    return resolved, designs


def _on_one_line(phrase: str) -> str:
    """As the classes table reads it. A line break or an indent can change a text's vector."""
    return BETWEEN_SENTENCES.join(" ".join(one.split()) for one in sentences(phrase))


def _require_own_tower(name: str, settings: Settings, model: Pretrained) -> None:
    is_foreign = settings.encoder != settings.backbone and not is_vector_file(settings.encoder)
    if settings.compares_directly and model.has_text and is_foreign:
        raise InputError(
            f"variant {name!r}: --head {settings.head} compares the features of {settings.backbone} with class vectors "
            f"from its own text tower, not from {settings.encoder}. Set that encoder only for other heads, or give "
            "a .npy file of vectors that lie in the same space"
        )


def _pinned(recorded: Mapping[str, VariantRecord], name: str) -> Pretrained | None:
    """A run keeps to the revision that it first took from the hub."""
    same = (
        one.pretrained for one in recorded.values() if model_names(one.settings.backbone) == model_names(name)
    )
    return next((model for model in same if model and not _is_local(model)), None)


def _from_folder(
    recorded: Mapping[str, VariantRecord], name: str, began: Pretrained | None
) -> Pretrained | None:
    """What the run has of this folder, whose digest then keeps the recorded form."""
    folder = Path(os.path.expanduser(name)).absolute()
    same = (one.pretrained for one in recorded.values() if one.settings.backbone == str(folder))
    return began if began and folder.is_dir() else next(same, None)


def _is_local(model: Pretrained) -> bool:
    return any(Path(name).is_absolute() for name in model_names(model.name))


def _like_neighbours(name: str, model: Pretrained, recorded: Mapping[str, VariantRecord]) -> Pretrained:
    """A new variant's model, with the last digits of the normalisation that the run has for it."""
    for other, record in recorded.items():
        if (was := record.pretrained) and was.revision == model.revision:
            if not np.allclose([was.mean, was.deviation], [model.mean, model.deviation], atol=1e-6):
                raise InputError(
                    f"{other} began with {was}, which is not how that model's processor normalises, so {name} would "
                    "differ from it in more than its settings. Choose another --out."
                )
            return replace(model, mean=was.mean, deviation=was.deviation)
    return model


def _completed(settings: Settings, model: Pretrained) -> Settings:
    if settings.finetune and model.library != "timm":
        raise InputError(f"--finetune takes a timm model, not {settings.backbone} ({model.library})")
    name = model.name if _is_local(model) else settings.backbone
    changes: dict[str, Any] = {"backbone": name} | (
        {} if model.library == NPY else {"image_size": model.size}
    )
    for key in ENCODERS:
        encoder = getattr(settings, key)
        is_model = encoder == settings.backbone or Path(os.path.expanduser(encoder)).absolute() == Path(name)
        if model.has_text and (
            is_model or (isinstance(encoder, DefaultEncoder) and settings.compares_directly)
        ):
            changes[key] = name
    settings = replace(settings, **changes)
    if settings.compares_directly and isinstance(settings.encoder, DefaultEncoder):
        raise InputError(
            f"--head {settings.head} takes class vectors from the backbone's text tower, and {name} has none. Use "
            f"--head mlp, or give --{settings.embedding[:-1]}-encoder vectors in the space of its features."
        )
    return settings
