"""A backbone's tensors from the file given to --init, however its training program wrapped them."""

import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from endoshot.engine.backbones.base import PREFIX, Backbone, Tensors
from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.pretrained.failures import NOT_ZIPPED, OLD_FORMAT, OLD_START, starts_with

SAVE_IT = (
    "Where its code runs, and if you trust it, save the network alone: torch.save(model.state_dict(), FILE)."
)
BESIDE_WEIGHTS = (  # what training programs keep with them. None of these is built: each gets a `_Nothing`
    *("argparse.Namespace", "pathlib.PosixPath", "pathlib.WindowsPath", "pathlib._local.PosixPath"),
    *("numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)
DICTIONARIES = (  # of settings, as Lightning saves them. Each is built as a plain one
    *(f"{package}.utilities.parsing.AttributeDict" for package in ("pytorch_lightning", "lightning.pytorch")),
    *(f"{package}.utilities.data.AttributeDict" for package in ("lightning_fabric", "lightning.fabric")),
)
# Taken first, if a file has several networks.
USUAL_PLACES = ("state_dict.", "state_dict.module.", "", "module.")
DEEPEST = 6
PLACE = re.compile(r"(?<=\.)[0-9]+(?=\.)")  # of a block among its like
TRAINED = re.compile(r"\.(weight|bias|gamma\w*|lora_\w+)$")  # and so no saved mask, index or count


class _Nothing:
    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_backbone(path: Path, network: Backbone) -> Tensors:
    """From safetensors or torch.save, under any prefix and in any nested dictionary."""
    parameters, statistics = network.shapes()
    shapes = {name.removeprefix(f"{PREFIX}."): shape for name, shape in (parameters | statistics).items()}
    given = dict(_tensors(_load(path), "", DEEPEST))
    found = {network.own_name(key): tensor for key, tensor in given.items()}
    first = next(iter(shapes))
    prefixes = [key.removesuffix(first) for key in found if f".{key}".endswith(f".{first}")]
    if not prefixes:
        cause = (
            f"none of its {len(given):,} tensors ({listed(given, 3)}) is called {first}"
            if given
            else "it has no tensors"
        )
        raise InputError(f"--init {path}: {cause}, so it is not a {network.name} (see --backbone)")
    obstacles = {prefix: _obstacle(found, prefix, shapes, network.name) for prefix in prefixes}
    usable = [prefix for prefix, obstacle in obstacles.items() if obstacle is None]
    if not usable:
        raise InputError(f"--init {path}: {obstacles[prefixes[0]]}")
    usual = [own for place in USUAL_PLACES if (own := network.own_name(place) + _root(network)) in usable]
    chosen, *others = usual[:1] or usable
    if any(not torch.equal(found[chosen + name], found[other + name]) for other in others for name in shapes):
        raise InputError(
            f"--init {path}: holds several networks that fit, under {listed(usable)}. Save the one that you want alone."
        )
    return {f"{PREFIX}.{name}": found[chosen + name].detach().float() for name in shapes}


def _root(network: Backbone) -> str:
    """What follows a wrapper's prefix: torchvision's names begin as ours do, and timm's get that from `own_name`."""
    return "" if network.own_name("") else f"{PREFIX}."


def _obstacle(found: Tensors, prefix: str, shapes: dict[str, tuple[int, ...]], network: str) -> str | None:
    for name, shape in shapes.items():
        tensor = found.get(prefix + name)
        if tensor is None and name.endswith(("running_mean", "running_var")):
            return f"has no {prefix}{name}: the batch norms' statistics were not saved. {SAVE_IT}"
        if tensor is None:
            return f"has no {prefix}{name}, so it is not a {network} (see --backbone)"
        if tensor.shape != shape and shape[1:2] == (3,) and tensor.shape == (shape[0], 1, *shape[2:]):
            return f"{prefix}{name} takes grey images, and frames are RGB. Repeat it along axis 1, and divide by 3."
        if tensor.shape != shape:
            return f"{prefix}{name} is {tuple(tensor.shape)}, but a {network} has {shape} (see --backbone)"
        if not tensor.isfinite().all():
            return f"{prefix}{name} holds values that are not finite"
    kinds = {PLACE.sub("", prefix + name) for name in shapes if "classifier." not in name}
    blocks = tuple({prefix + name[: place.end() + 1] for name in shapes if (place := PLACE.search(name))})
    for key in found:
        if key.startswith(prefix) and key.removeprefix(prefix) not in shapes:
            if PLACE.sub("", key) in kinds:
                return f"also has {key}, so it is deeper than a {network} (see --backbone)"
            if key.startswith(blocks) and TRAINED.search(key):
                return f"also has {key}, which a {network} would drop (see --backbone). Merge a LoRA first"
    return None


def _tensors(content: object, prefix: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield prefix.removesuffix("."), content
    elif depth and isinstance(content, dict | list | tuple):
        for key, value in content.items() if isinstance(content, dict) else enumerate(content):
            if isinstance(value, Tensor | dict | list | tuple):
                yield from _tensors(value, f"{prefix}{key}.", depth - 1)


def _load(path: Path) -> Any:
    if not path.is_file():
        raise InputError(
            f"--init {path}: {'is a folder; name its file of weights' if path.exists() else 'no such file'}"
        )
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        stand_ins: list[Any] = [(_Nothing, name) for name in BESIDE_WEIGHTS]
        stand_ins += [(OrderedDict, name) for name in DICTIONARIES]
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a file of another kind can make the readers fail in any way
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            cause = f"it holds a pickled {named[1]}, and unpickling could run any code. {SAVE_IT}"
        elif "TorchScript" in str(error):
            cause = f"it is a TorchScript program. {SAVE_IT}"
        elif NOT_ZIPPED in str(error) and starts_with(path, OLD_START):
            cause = f"it {OLD_FORMAT}"
        elif "zip archive" in str(error) or (isinstance(error, OSError) and not zipfile.is_zipfile(path)):
            cause = "it is cut short or damaged; copy or download it again"
        elif zipfile.is_zipfile(path):
            cause = f"it uses more of pickle than can be read safely, such as a protocol above 2. {SAVE_IT}"
        else:
            cause = "it is of another format, or a download that went wrong. A safetensors file needs that ending."
        raise InputError(
            f"--init {path}: not a file of plain tensors (.safetensors, or a state dict): {cause}"
        ) from None
