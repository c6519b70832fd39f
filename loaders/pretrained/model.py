"""Describing a pretrained model once, and loading the very same one later."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import nn

from endoshot.loaders.cache.facts import cached_fact
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.log import log
from endoshot.loaders.pretrained import Pretrained, library_versions, once
from endoshot.loaders.pretrained.libraries import ImageModel, encode_with_tower, load_timm, load_transformers
from endoshot.loaders.pretrained.locate import Location, locate, refuse_adapter
from endoshot.loaders.text.encoders import quietly

FORMAT = 1  # raise it when what `_measure` finds or refuses changes


def describe(
    name: str, size: int | None, revision: str | None = None, began: Pretrained | None = None
) -> Pretrained:
    """Try the model on frames of this size, by default its own, unless the cache knows it.

    Raises InputError if that fails.
    `began` is what a variant that is being resumed has recorded. The same files then mean what they meant to it.
    """
    with _using(name, "hub"):
        location = locate(name, revision)
        if began is None or began.revision != location.revision:
            began = None
            refuse_adapter(location.folder)
    question = [FORMAT, location.revision, size, library_versions(location.library)]
    width, side, mean, std, has_text = cached_fact(question, lambda: _measure(location, size))
    mean, std = (began.mean, began.deviation) if began else (tuple(mean), tuple(std))
    return Pretrained(location.name, location.library, location.revision, width, side, mean, std, has_text)


def _measure(location: Location, size: int | None) -> tuple[int, int, list[float], list[float], bool]:
    """Its width, its frames' size, their mean and std, and whether it has a text tower."""
    log.info(f"Loading {location.name}")
    with _using(location.name, location.library):
        model = _load(location)
        size = size or model.size
        cause = None
        if size != model.size and size % model.patch:
            cause = f"it is no multiple of the {model.patch}-pixel patches"
        try:
            with torch.no_grad():
                features = model.network(torch.zeros(1, 3, size, size))
        except (RuntimeError, ValueError, AssertionError) as error:
            cause = cause or str(error)
        if cause:
            raise InputError(f"it cannot take --image-size {size} (its own is {model.size}): {cause}")
        if features.dim() != 2 or not features.isfinite().all():
            raise InputError("it does not give one finite vector for a frame")
    return features.shape[1], int(size), [*map(float, model.mean)], [*map(float, model.std)], model.has_text


def load_network(model: Pretrained) -> nn.Module:
    """In fp32 and evaluation mode, on the CPU."""
    with _using(model.name, model.library):
        return _load(_located_again(model)).network


def encode_texts(model: Pretrained, texts: Sequence[str], as_released: bool) -> np.ndarray:
    with _using(model.name, model.library):
        return encode_with_tower(_located_again(model).folder, texts, as_released)


def _load(location: Location) -> ImageModel:
    return (load_timm if location.library == "timm" else load_transformers)(location.folder)


@once
def _located_again(model: Pretrained) -> Location:
    location = locate(model.name, model.revision)
    if location.revision != model.revision:
        raise InputError("its files are no longer those that the run was trained with")
    return location


def _using(name: str, library: str) -> AbstractContextManager[None]:
    start = f"--backbone {name}: "

    def message(error: Exception) -> str:
        if isinstance(error, InputError):
            return str(error) if str(error).startswith("--backbone") else f"{start}{error}"
        return (
            f"{start}this model cannot be loaded. A hub name needs the network once, and code that comes with a "
            f"model is never run.\n{str(error)[:600]}"
        )

    return quietly(message, library)
