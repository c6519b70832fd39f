"""A model's tensors: their names and places, their first values, and files that hold them."""

import pickle
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from endoshot.engine.backbones import find_backbone
from endoshot.engine.backbones.base import Backbone, Tensors, in_backbone
from endoshot.engine.model.draws import Draw, generator
from endoshot.engine.model.heads import MLP, Head, Widths
from endoshot.kernels.layout import Layout
from endoshot.loaders.errors import InputError

DRAWS = {"features": Draw.BACKBONE, "visual": Draw.VISUAL, "semantic": Draw.SEMANTIC}


def flat_layouts(backbone: Backbone, width: int, head: Head = MLP) -> tuple[Layout, Layout]:
    """Of all parameters (the backbone's first) and of the running statistics, for class vectors of this width."""
    (parameters, statistics), own = backbone.shapes(), head.shapes(Widths(backbone.width, width))
    return Layout(parameters | own[0]), Layout(statistics | own[1])


def draw_weights(
    backbone: Backbone, tensors: Tensors, seed: int, replicate: int, head: Head = MLP, width: int = 1
) -> None:
    """Draw first values into CPU tensors, without the global generator. Only a user's head needs `width`."""
    generators = {
        part: torch.Generator().manual_seed(int(generator(seed, replicate, draw).integers(2**63)))
        for part, draw in DRAWS.items()
    }
    backbone.initialize({name: t for name, t in tensors.items() if in_backbone(name)}, generators["features"])
    own = {name: tensor for name, tensor in tensors.items() if not in_backbone(name)}
    head.initialize(own, Widths(backbone.width, width), generators)


def read_backbone(path: Path, backbone: str | Backbone) -> Tensors:
    """The backbone's tensors from a state dict, saved as safetensors or by torch.save."""
    state: object
    try:
        if path.suffix.lower() == ".safetensors":
            state = load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise InputError(f"--init {path}: no such file") from None
    except (
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        KeyError,
        IndexError,
        ValueError,
    ):
        raise InputError(
            f"--init {path}: not a file of plain tensors (.safetensors, or a state dict)"
        ) from None
    if isinstance(state, dict):
        state = state.get("state_dict", state)
    if not isinstance(state, dict):
        raise InputError(f"--init {path}: holds a {type(state).__name__}, not a state dict")
    network = find_backbone(backbone) if isinstance(backbone, str) else backbone
    found = {network.own_name(str(key).removeprefix("module.")): value for key, value in state.items()}
    parameters, statistics = network.shapes()
    shapes = parameters | statistics
    for name, shape in shapes.items():
        if not isinstance(found.get(name), Tensor):
            raise InputError(f"--init {path}: has no {name}, so it is not a {network.name} (see --backbone)")
        if found[name].shape != shape:
            raise InputError(
                f"--init {path}: {name} is {tuple(found[name].shape)}, but a {network.name} has {shape} "
                "(see --backbone)"
            )
        if not found[name].isfinite().all():
            raise InputError(f"--init {path}: {name} holds values that are not finite")
    return {name: found[name].detach().float() for name in shapes}
