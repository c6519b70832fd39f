"""What the engine asks of a backbone."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from endoshot.engine.backbones.modules import place
from endoshot.kernels.gather import Colours, gather, gather_reference
from endoshot.kernels.layout import Shapes
from endoshot.loaders.pretrained import Pretrained

Tensors = dict[str, Tensor]
PREFIX = "features"  # of a backbone's tensors, among those of the heads


@dataclass(frozen=True)
class Backbone(ABC):
    """Holds no weights, so it is cheap to make, and two of one name are equal."""

    name: str

    backends: ClassVar[tuple[str, ...]] = ("compiled", "reference")
    """Those that can run it, the fastest first."""
    frozen: ClassVar[bool] = False
    """Whether lanes read its features from a store, and not frames."""

    @property
    def pretrained(self) -> Pretrained | None:
        return None

    @property
    @abstractmethod
    def normalization(self) -> Colours:
        """The normalisation of its input."""

    @property
    @abstractmethod
    def stride(self) -> int:
        """The side of a frame over that of its last map."""

    @property
    @abstractmethod
    def least_size_alone(self) -> int:
        """The smallest frames on which it can train with a batch of one."""

    @property
    @abstractmethod
    def width(self) -> int:
        """Features per frame."""

    @abstractmethod
    def shapes(self) -> tuple[Shapes, Shapes]:
        """Its parameters and its running statistics, by names that start with PREFIX."""

    @abstractmethod
    def initialize(self, tensors: Tensors, random: torch.Generator) -> None:
        """Fill its tensors with their first values."""

    @abstractmethod
    def kept_values(self, size: int, backend: str) -> float:
        """How many values per frame a training step holds at its peak."""

    @abstractmethod
    def module(self) -> nn.Module:
        """The network in stock PyTorch, whose state dict has the names of `shapes` without PREFIX."""

    @staticmethod
    @abstractmethod
    def features(module: nn.Module, images: Tensor) -> Tensor:
        """fp32 `[N, width]` from `[N, H, W, 3]` images, under `autocast`. Static, so lanes share its compilation."""

    def input_shape(self, size: int) -> tuple[int, ...]:
        """Of one frame in its store, and in a batch."""
        return size, size, 3

    def gather(self, frames: Tensor, plan: Tensor, out: Tensor, reference: bool = False) -> None:
        """Fill the batch `out` from its store, as kernels/gather.py describes."""
        (gather_reference if reference else gather)(frames, plan, out, self.normalization)

    def own_name(self, published: str) -> str:
        """What it calls a tensor of a file given to --init."""
        return published

    def checking_weights(self) -> Tensors:
        """Values that replace its first ones in the self-checks, to make it amplify rounding less."""
        return {}

    def module_over(self, tensors: Tensors) -> nn.Module:
        """`module`, with parameters and statistics that share memory with `tensors`."""
        with torch.random.fork_rng(devices=[]):
            return place(self.module(), PREFIX, tensors)


class Passes(Protocol):
    """A backbone at work in a lane: it reads images and parameters, and writes gradients and statistics."""

    feature_gradient: Tensor

    def forward(self, training: bool) -> Tensor: ...

    def backward(self) -> None: ...


class Operands(NamedTuple):
    """A batch of images, and three flat buffers that start with the backbone's tensors."""

    images: Tensor
    parameters: Tensor
    gradients: Tensor
    statistics: Tensor


class KernelError(NamedTuple):
    """How far a kernel is from its reference. A check of whole passes also names its worst `tensor`."""

    name: str
    error: float
    tensor: str | None = None


class FusedBackbone(Backbone):
    """A backbone that also has kernels of its own."""

    backends = ("fused", *Backbone.backends)

    @abstractmethod
    def fused(self, operands: Operands, threads: int, tiles: dict[str, int]) -> Passes:
        """Its kernels for the operands' device."""

    @abstractmethod
    def tune(self, operands: Operands) -> dict[str, Any]:
        """The fastest tiles on the operands' GPU."""

    @abstractmethod
    def kernel_errors(
        self, device: torch.device, dtype: torch.dtype, threads: int, tiles: dict[str, int]
    ) -> Iterator[KernelError]:
        """Each kernel alone, and then whole passes, against the reference on identical inputs."""

    @abstractmethod
    def try_bf16(self) -> tuple[dict[str, float], float]:
        """On this processor, within a second or so: each kernel's error in bf16, and its speed over fp32."""


def in_backbone(name: str) -> bool:
    return name.startswith(f"{PREFIX}.")


def autocast(images: Tensor) -> torch.autocast:
    """Mixed precision if the images are bf16. Its cache of rounded weights would go stale in a CUDA graph."""
    return torch.autocast(
        images.device.type, torch.bfloat16, enabled=images.dtype == torch.bfloat16, cache_enabled=False
    )
