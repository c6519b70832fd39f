"""Describing a pretrained model once, and loading the very same one later."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import nn

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.pretrained import Pretrained
from endoshot.loaders.pretrained.libraries import ImageModel, encode_with_tower, load_timm, load_transformers
from endoshot.loaders.pretrained.locate import Location, locate, refuse_adapter
from endoshot.loaders.text.encoders import quietly


def describe(
    name: str, size: int | None, revision: str | None = None, began: Pretrained | None = None
) -> Pretrained:
    """Load the model and try it on frames of this size, by default its own. Raises InputError if that fails.

    `began` is what a variant that is being resumed has recorded. The same files then mean what they meant to it.
    """
    with _using(name):
        location = locate(name, revision)
        if began is None or began.revision != location.revision:
            began = None
            refuse_adapter(location.folder)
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
    mean, std = (began.mean, began.deviation) if began else (model.mean, model.std)
    (r, g, b), (red, green, blue) = map(float, mean), map(float, std)
    facts = location.name, location.library, location.revision, features.shape[1], int(size)
    return Pretrained(*facts, (r, g, b), (red, green, blue), model.has_text)


def load_network(model: Pretrained) -> nn.Module:
    """In fp32 and evaluation mode, on the CPU."""
    with _using(model.name):
        return _load(_located_again(model)).network


def encode_texts(model: Pretrained, texts: Sequence[str], as_released: bool) -> np.ndarray:
    with _using(model.name):
        return encode_with_tower(_located_again(model).folder, texts, as_released)


def _load(location: Location) -> ImageModel:
    return (load_timm if location.library == "timm" else load_transformers)(location.folder)


def _located_again(model: Pretrained) -> Location:
    location = locate(model.name, model.revision)
    if location.revision != model.revision:
        raise InputError("its files are no longer those that the run was trained with")
    return location


def _using(name: str) -> AbstractContextManager[None]:
    start = f"--backbone {name}: "

    def message(error: Exception) -> str:
        if isinstance(error, InputError):
            return str(error) if str(error).startswith("--backbone") else f"{start}{error}"
        return (
            f"{start}this model cannot be loaded. A hub name needs the network once, and code that comes with a "
            f"model is never run.\n{str(error)[:600]}"
        )

    return quietly(message)
