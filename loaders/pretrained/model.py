"""Describing a pretrained model once, and loading the very same one later."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from endoshot.loaders.cache.facts import cached_fact
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.log import log
from endoshot.loaders.pretrained import (
    JOINER,
    OPEN_CLIP,
    OWN,
    SEVERAL,
    Pretrained,
    is_feature_file,
    library_versions,
    model_names,
    once,
)
from endoshot.loaders.pretrained.failures import explain
from endoshot.loaders.pretrained.libraries import ImageModel, encode_with_tower, load_timm, load_transformers
from endoshot.loaders.pretrained.locate import (
    Location,
    is_code,
    locate,
    refuse_adapter,
    refuse_checkpoints,
    refuse_steps,
)
from endoshot.loaders.pretrained.open_clip_models import encode_with_open_clip, load_open_clip
from endoshot.loaders.pretrained.own import OwnModel, encode_with_own, load_own
from endoshot.loaders.pretrained.side_by_side import SideBySide, joined, joined_vectors
from endoshot.loaders.text.encoders import quietly
from endoshot.loaders.user_code.probe import Probe

FORMAT = 2  # raise it when what `_measure` finds or refuses changes
LOADERS = {"transformers": load_transformers, "timm": load_timm, OPEN_CLIP: load_open_clip}
WRONG_SIZE = (RuntimeError, ValueError, AssertionError, TypeError)  # what the libraries raise for one
CHANGED = "are no longer those that the run was trained with"
OTHER_FILES = f"its files {CHANGED}. A .json, .txt or weights file that was added to its folder counts too"


def describe(
    name: str, size: int | None, revision: str | None = None, began: Pretrained | None = None
) -> Pretrained:
    """Try the model on frames of this size, by default its own, unless the cache knows it.

    Raises InputError if that fails.
    `began` is what a variant that is being resumed has recorded. The same files then mean what they meant to it.
    """
    stored = began.revision if began else ""
    if len(names := model_names(name)) > 1:
        return joined(_describe_each(names, size, revision, stored))
    model = _describe(name, size, revision, stored)
    if began and began.revision == model.revision:
        return replace(model, mean=began.mean, deviation=began.deviation)
    return model


def _describe(name: str, size: int | None, revision: str | None, stored: str) -> Pretrained:
    """A model that would load in part, or by a guess, is refused unless a run has `stored` its revision."""
    with _using(name, "hub"):
        location = _locate(name, revision)
        if location.revision not in stored.split("+") and location.library != OWN:
            refuse_adapter(location.folder)
            refuse_steps(location.folder)
            refuse_checkpoints(location)
            if "_quickgelu_" in name and "_quickgelu_" not in location.name:
                raise InputError(
                    f"timm keeps its weights in {location.name}, which would run them with another activation. "
                    "Name the model's transformers or open_clip release, such as openai/clip-vit-base-patch16"
                )
    versions = library_versions(location.library)
    question: list[object] = [FORMAT, location.revision, size, versions, *behaviour(location)]
    width, side, mean, std, has_text = cached_fact(question, lambda: _measure(location, size))
    mean, std = tuple(mean), tuple(std)
    return Pretrained(location.name, location.library, location.revision, width, side, mean, std, has_text)


def _describe_each(
    names: Sequence[str], size: int | None, revision: str | None, stored: str
) -> list[Pretrained]:
    if any(not name or is_code(name) or is_feature_file(name) for name in names):
        raise InputError(f"--backbone {JOINER.join(names)}: a plus joins hub names and model folders")
    parts, revisions = list[Pretrained](), iter(revision.split("+") if revision else ())
    for name in names:
        parts.append(_describe(name, parts[0].size if parts else size, next(revisions, None), stored))
    return parts


@once
def _parts(model: Pretrained) -> list[Pretrained]:
    parts = _describe_each(model_names(model.name), model.size, model.revision, stored=model.revision)
    if joined(parts).revision != model.revision:
        raise InputError(f"--backbone {model.name}: {OTHER_FILES}")
    return parts


def _measure(location: Location, size: int | None) -> tuple[int, int, list[float], list[float], bool]:
    """Its width, its frames' size, their mean and std, and whether it has a text tower."""
    log.info(f"Loading {location.name}")
    with _using(location.name, location.library):
        model = _load(location)
        size = size or model.size
        try:
            if size != model.size and size % (step := _patch_step(model)):
                raise ValueError(f"it is no multiple of the {step} pixels between its patches")
            features = _try(_network(model, size), size)
            if location.library == "transformers" and _cuts_positions(model, size, features):
                raise ValueError("it would cut its position embeddings short")
        except WRONG_SIZE as error:
            if size == model.size:
                raise
            cause = f"it cannot take --image-size {size} (its own is {model.size}): {error}"
            raise InputError(cause) from error
        if features.dim() != 2 or not features.isfinite().all():
            raise InputError("it does not give one finite vector for a frame")
    return features.shape[1], int(size), [*map(float, model.mean)], [*map(float, model.std)], model.has_text


def _patch_step(model: ImageModel) -> int:
    """A size that is no multiple of this would lose a frame's edges. Patches may overlap, as in PiT and Hiera."""
    first = next((part for part in model.network.modules() if isinstance(part, nn.Conv2d)), None)
    if first is None or first.kernel_size[0] != model.patch:
        return model.patch
    return math.gcd(model.patch, first.stride[0])


def _cuts_positions(model: ImageModel, size: int, features: Tensor) -> bool:
    """As BLIP does below its own size, where other models fail and then have their positions resampled."""
    if size < model.size and model.resized:
        with suppress(*WRONG_SIZE):
            return not torch.allclose(features, _try(model.resized(size), size), atol=1e-5)
    return False


def load_network(model: Pretrained) -> nn.Module:
    """In fp32 and evaluation mode, on the CPU."""
    if model.library == SEVERAL:
        return SideBySide(parts := _parts(model), [load_network(one) for one in parts]).eval()
    with _using(model.name, model.library):
        return _network(_load(_located_again(model)), model.size)


def encode_texts(model: Pretrained, texts: Sequence[str], as_released: bool) -> np.ndarray:
    if model.library == SEVERAL:
        vectors = [torch.tensor(encode_texts(one, texts, as_released=False)) for one in _parts(model)]
        return joined_vectors(vectors).numpy()
    with _using(model.name, model.library):
        location = _located_again(model)
        if location.library == OWN:
            return encode_with_own(location.name, texts)
        if location.library == OPEN_CLIP:
            return encode_with_open_clip(location.folder, texts)
        return encode_with_tower(location.folder, texts, as_released)


def behaviour(model: Pretrained | Location) -> list[str]:
    """What a cache's key needs besides the revision. A user's code may read files that no revision covers."""
    return [own.behaviour] if (own := _own(model)) else []


def backbone_probe(model: Pretrained | None) -> Probe:
    """Empty unless it is the user's own code."""
    return own.probe if (own := _own(model)) else []


def _own(model: Pretrained | Location | None) -> OwnModel | None:
    if model is None or model.library != OWN:
        return None
    with _using(model.name, OWN):
        return load_own(_located_again(model).name)


def _locate(name: str, revision: str | None) -> Location:
    return Location(name, Path(), load_own(name).revision, OWN) if is_code(name) else locate(name, revision)


def _load(location: Location) -> ImageModel:
    if location.library == OWN:
        return load_own(location.name).image
    return LOADERS[location.library](location.folder)


def _network(model: ImageModel, size: int) -> nn.Module:
    """No library says which of its models take any size as they are, so that is tried."""
    if size != model.size and model.resized:
        try:
            _try(model.network, size)
        except WRONG_SIZE:
            return model.resized(size)
    return model.network


@torch.no_grad()
def _try(network: nn.Module, size: int) -> Tensor:
    return network(torch.zeros(1, 3, size, size))


@once
def _located_again(model: Pretrained | Location) -> Location:
    location = _locate(model.name, model.revision)
    if location.revision != model.revision:
        raise InputError(f"its code or weights {CHANGED}" if model.library == OWN else OTHER_FILES)
    return location


def _using(name: str, library: str) -> AbstractContextManager[None]:
    start = f"--backbone {name}: "

    def message(error: Exception) -> str:
        if isinstance(error, InputError):
            return str(error) if str(error).startswith("--backbone") else f"{start}{error}"
        return f"{start}{explain(error, name)}"

    return quietly(message, library)
