"""A backbone of the user's own, as docs/pretrained.md describes it: building it, its dry run and its digests."""

import contextlib
import copy
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.log import log
from endoshot.loaders.pretrained import once
from endoshot.loaders.pretrained.libraries import ImageModel, unit_vectors
from endoshot.loaders.user_code import current_directory_on_path, find_code
from endoshot.loaders.user_code.probe import Probe, noise, probe_of
from endoshot.loaders.user_code.seeding import seeded
from endoshot.loaders.user_code.source_digest import source_digest

TEXT = "A Hook, with a bent tip."


class OwnModel(NamedTuple):
    image: ImageModel
    revision: str
    """Of its source files, weights and input."""
    behaviour: str
    """Of what it gives in a dry run, which also shows a change to its data files and installed packages."""
    probe: Probe
    """Of the same. It bears rounding, so a run records this one."""


@once
def load_own(name: str) -> OwnModel:
    log.info(f"Running the code of {name}")
    make = find_code(name, "--backbone")
    with _running(), seeded(0):  # for layers that its checkpoint leaves as they were made
        network: Any = make()
        if not isinstance(network, nn.Module) or not network.state_dict():
            raise InputError("called without arguments, it must give an nn.Module that holds its weights")
        size, mean, std = _input_of(network)
        network.float().cpu().eval()
        network.register_forward_pre_hook(lambda _, images: images[0].contiguous())  # as `view` needs
        outputs = _dry_run(network, size)
    weights = [one for one in network.state_dict().values() if isinstance(one, Tensor)]
    revision = repr([source_digest(make, name), _digest(weights), size, mean, std])
    image = ImageModel(network, size, mean, std, has_text=hasattr(network, "encode_text"))
    return OwnModel(
        image, hashlib.sha256(revision.encode()).hexdigest()[:40], _digest(outputs), probe_of(outputs)
    )


def encode_with_own(name: str, texts: Sequence[str]) -> np.ndarray:
    """float32 [N, D] at unit length."""
    network: Any = load_own(name).image.network
    if not hasattr(network, "encode_text"):
        raise InputError("it has no encode_text, so it cannot encode the classes")
    with _running():
        return unit_vectors(lambda text: torch.as_tensor(network.encode_text([text])), texts)


def _input_of(network: Any) -> tuple[int, list[float], list[float]]:
    size, mean, std = (np.ravel(getattr(network, key, ())).tolist() for key in ("image_size", "mean", "std"))
    if len(set(size)) != 1 or len(mean) != 3 or len(std) != 3 or not (max(mean) <= 1 and 0 < min(std) <= 1):
        raise InputError(
            "it needs the attributes `image_size`, one number, and `mean` and `std`, three each for pixels from 0 to 1"
        )
    return int(size[0]), [*map(float, mean)], [*map(float, std)]


@torch.no_grad()
def _dry_run(network: Any, size: int) -> list[Tensor]:
    """The features of two frames, and the vector of a text."""
    [images] = noise((2, 3, size, size))
    features = network(images.clone())
    if not isinstance(features, Tensor) or features.dim() != 2 or len(features) != 2:
        found = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise InputError(f"for 2 frames, forward(images) must return a tensor [2, width], not {found}")
    twin = copy.deepcopy(network, {id(weight): weight for weight in network.parameters()})  # as on a GPU
    alone = twin(images[1:])
    if alone.shape != features[1:].shape or (alone - features[1:]).norm() > 1e-3 * alone.norm():
        raise InputError(
            "a frame's features must depend on that frame alone: use no dropout, no pooling over the batch, and no "
            "hook that keeps an output"
        )
    if not hasattr(network, "encode_text"):
        return [features]
    vector = torch.as_tensor(network.encode_text([TEXT]))
    if vector.shape != alone.shape:
        raise InputError(
            f"for a list of 1 text, encode_text(texts) must return {list(alone.shape)}, not {list(vector.shape)}"
        )
    return [features, vector]


def _digest(tensors: Iterable[Tensor]) -> str:
    """Without names or order, which change with a library's version."""
    each = (one.detach().contiguous().flatten().view(torch.uint8).numpy().data for one in tensors)
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(one).digest() for one in each))).hexdigest()


@contextlib.contextmanager
def _running() -> Iterator[None]:
    try:
        with current_directory_on_path():  # for imports within its functions
            yield
    except InputError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"its code fails ({type(error).__name__}: {error})") from error
