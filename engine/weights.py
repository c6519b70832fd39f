"""A model's tensors: their names and places, their first values, and files that hold them."""

import math
import pickle
import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from endoshot.engine.method import HEAD_WIDTHS
from endoshot.engine.sampling import Draw, generator
from endoshot.engine.settings import BACKBONES
from endoshot.kernels.dense.layout import Layout, backbone_shapes, dense_blocks
from endoshot.loaders.errors import InputError

Tensors = dict[str, Tensor]
DRAWS = {"features": Draw.BACKBONE, "visual": Draw.VISUAL, "semantic": Draw.SEMANTIC}


def model_layouts(layers: tuple[int, ...], width: int) -> tuple[Layout, Layout]:
    """The flat layouts of all parameters (the backbone's first) and of the running statistics."""
    parameters, statistics = backbone_shapes(layers)
    for name, inputs in (("visual", dense_blocks(layers)[-1].channels), ("semantic", width)):
        for place, outputs in HEAD_WIDTHS.items():
            parameters[f"{name}.{place}.weight"] = (outputs, inputs)
            parameters[f"{name}.{place}.bias"] = (outputs,)
            inputs = outputs
    return Layout(parameters), Layout(statistics)


def initialize(tensors: Tensors, seed: int, replicate: int) -> None:
    """Draw torchvision's and nn.Linear's initial values into CPU tensors, without the global generator."""
    generators = {
        part: torch.Generator().manual_seed(int(generator(seed, replicate, draw).integers(2**63)))
        for part, draw in DRAWS.items()
    }
    for name, tensor in tensors.items():
        part, *_, kind = name.split(".")
        if part != "features":
            bound = 1 / math.sqrt(tensors[name.replace("bias", "weight")].shape[1])
            tensor.uniform_(-bound, bound, generator=generators[part])
        elif tensor.dim() == 4:
            tensor.copy_(
                torch.randn(tensor.shape, generator=generators[part]) * math.sqrt(2 / tensor[0].numel())
            )
        else:
            tensor.fill_(kind in ("weight", "running_var"))


def read_backbone(path: Path, backbone: str) -> Tensors:
    """The backbone's tensors from a torchvision DenseNet state dict, saved as safetensors or by torch.save."""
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
    # torchvision's published files name a dense layer's parts `norm.1` and `conv.2`.
    found = {
        re.sub(r"\.(norm|conv)\.([12])\.", r".\1\2.", str(key)).removeprefix("module."): value
        for key, value in state.items()
    }
    parameters, statistics = backbone_shapes(BACKBONES[backbone])
    shapes = parameters | statistics
    for name, shape in shapes.items():
        if not isinstance(found.get(name), Tensor):
            raise InputError(f"--init {path}: has no {name}, so it is not a {backbone} (see --backbone)")
        if found[name].shape != shape:
            raise InputError(
                f"--init {path}: {name} is {tuple(found[name].shape)}, but a {backbone} has {shape} (see --backbone)"
            )
        if not found[name].isfinite().all():
            raise InputError(f"--init {path}: {name} holds values that are not finite")
    return {name: found[name].detach().float() for name in shapes}
