"""Pretrained models as backbones: frozen, as a store of features, or a timm model that trains."""

import copy
import functools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from endoshot.engine.backbones.base import PREFIX, Backbone, Tensors, autocast
from endoshot.engine.backbones.modules import fill_from, stored_shapes
from endoshot.kernels.gather import Colours
from endoshot.kernels.layout import Shapes
from endoshot.loaders.pretrained import Pretrained
from endoshot.loaders.pretrained.model import load_network

RATES = ("drop_rate", "drop_prob", "prob")  # timm's names


@dataclass(frozen=True)
class PretrainedBackbone(Backbone):
    model: Pretrained

    @property
    def pretrained(self) -> Pretrained:
        return self.model

    @property
    def width(self) -> int:
        return self.model.width

    @property
    def normalization(self) -> Colours:
        return Colours(self.model.mean, self.model.deviation)


class Frozen(PretrainedBackbone):
    """A lane reads its features from a store, so here it has no tensors and does nothing."""

    backends = ("fused", *Backbone.backends)
    frozen = True
    stride = least_size_alone = 0

    def shapes(self) -> tuple[Shapes, Shapes]:
        return {}, {}

    def initialize(self, tensors: Tensors, random: torch.Generator) -> None:
        """It has no tensors."""

    def kept_values(self, size: int, backend: str) -> float:
        return self.width

    def input_shape(self, size: int) -> tuple[int, ...]:
        return (self.width,)

    def gather(self, frames: Tensor, plan: Tensor, out: Tensor, reference: bool = False) -> None:
        out.copy_(frames.index_select(0, plan[:, 0]))

    def module(self) -> nn.Module:
        return nn.Identity()

    @staticmethod
    def features(module: nn.Module, images: Tensor) -> Tensor:
        return images


class Finetuned(PretrainedBackbone):
    @property
    def stride(self) -> int:
        return 32 if self.shapes()[1] else 0  # it matters only to batch norms

    @property
    def least_size_alone(self) -> int:
        return 2 * self.stride

    def shapes(self) -> tuple[Shapes, Shapes]:
        return stored_shapes(_network(self.model), PREFIX)

    def initialize(self, tensors: Tensors, random: torch.Generator) -> None:
        fill_from(_network(self.model), PREFIX, tensors)

    def kept_values(self, size: int, backend: str) -> float:
        return _kept_values(self.model) * (size / self.model.size) ** 2

    def module(self) -> nn.Module:
        return copy.deepcopy(_network(self.model))

    @staticmethod
    def features(module: nn.Module, images: Tensor) -> Tensor:
        with autocast(images):
            pooled: Tensor = module(images.permute(0, 3, 1, 2))
        return pooled.float()

    def own_name(self, published: str) -> str:
        return f"{PREFIX}.{published}"


@functools.lru_cache(maxsize=4)
def _network(model: Pretrained) -> nn.Module:
    """Without dropout and stochastic depth: lanes would draw from one generator, and so depend on each other."""
    network = load_network(model)
    for part in network.modules():
        for rate in ("p",) if isinstance(part, nn.modules.dropout._DropoutNd) else RATES:
            if hasattr(part, rate):
                setattr(part, rate, 0.0)
        if isinstance(part, nn.Conv2d) and part.weight.shape[1:] == (3, 1, 1) and part.stride == (2, 2):
            # As in FastViT. Channels last, its gradient crashes torch 2.14 on AVX2; this is the same sum.
            part.stride = (1, 1)
            part.register_forward_pre_hook(lambda _, images: images[0][..., ::2, ::2])
    return network


@functools.cache
def _kept_values(model: Pretrained) -> float:
    """Counted from what autograd saves for one frame, and half as much again for the gradients."""
    network, saved = _network(model), dict[int, int]()

    def count(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.numel()
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        network(torch.zeros(1, 3, model.size, model.size))
    weights = {parameter.untyped_storage().data_ptr() for parameter in network.parameters()}
    return 1.5 * sum(values for place, values in saved.items() if place not in weights)
