"""The heads: what makes scores of a frame's features and the class vectors. method.py has the paper's formulas."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, final

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from endoshot.engine.backbones.base import Tensors
from endoshot.engine.model import method, ridge
from endoshot.engine.model.criteria import MainLoss
from endoshot.engine.model.method import HEAD_WIDTHS, Heads, Terms
from endoshot.engine.settings import head_choice
from endoshot.kernels.layout import Shapes
from endoshot.loaders.common.errors import InputError

Generators = Mapping[str, torch.Generator]
ADAPTER_MEAN = "adapter.mean"  # of the training frames' features at unit length
MEAN_ROWS = 4096


class Widths(NamedTuple):
    features: int
    vectors: int


@dataclass(frozen=True)
class Head(ABC):
    """Holds no weights: its formulas take them as `tensors`, by the names of `shapes`.

    The formulas run under torch.compile, under vmap and in CUDA graphs, so they must not wait for the device.
    """

    name: str
    native_step: str | None = None
    """Its name in kernels/heads.py, if the C++ step has this very formula. Without one it runs through autograd."""
    digest: str = ""
    """Of a user's source."""

    centres_classes = False
    extra_width = 0
    """By how much the rows that it scores with are longer than the class vectors."""

    @property
    def trains(self) -> bool:
        return head_choice(self.name).trains

    @abstractmethod
    def shapes(self, widths: Widths) -> tuple[Shapes, Shapes]:
        """Its parameters, and its tensors that no gradient changes."""

    @abstractmethod
    def scores(self, tensors: Heads, features: Tensor, vectors: Tensor) -> Tensor:
        """`[frames, classes]`"""

    def terms(self, tensors: Heads, features: Tensor, vectors: Tensor, truth: Tensor, split: Tensor) -> Terms:
        """What a step trains. The operands are those of `method.cosine_terms`."""
        return self.scores(tensors, features, vectors[: truth.shape[1]]), {}

    @final
    def losses(
        self,
        tensors: Heads,
        features: Tensor,
        vectors: Tensor,
        truth: Tensor,
        *,
        margin: Tensor,
        split: Tensor,
        main: MainLoss,
    ) -> Tensor:
        """The LOSSES of a batch."""
        scores, side = self.terms(tensors, features, vectors, truth, split)
        return method.all_losses(main(scores, truth, margin), side)

    def initialize(self, tensors: Tensors, widths: Widths, random: Generators) -> None:
        """As nn.Linear does, for the layers `visual.*` and `semantic.*`. Other tensors start at zero."""
        for name, tensor in tensors.items():
            if side := random.get(name.partition(".")[0]):
                bound = 1 / math.sqrt(tensors[name.replace("bias", "weight")].shape[1])
                tensor.uniform_(-bound, bound, generator=side)

    def fitted(self, features: np.ndarray, train: np.ndarray) -> Tensors:
        """What it takes from the rows `train` of a frozen backbone's store, before the first step."""
        return {}

    def class_rows(self, tensors: Tensors, vectors: np.ndarray) -> np.ndarray:
        """What `scores` takes as `vectors`, for classes that have only their normalised vectors."""
        return vectors

    def checking_weights(self, widths: Widths) -> Tensors:
        """Values that replace its first ones in the self-checks."""
        return {}

    def probe(self, widths: Widths, classes: int) -> list[float]:
        """Of a user's code, as loaders/user_code/probe.py describes."""
        return []

    def for_lane(self, tensors: Heads, widths: Widths) -> "Head":
        """The head that computes on one lane's tensors."""
        return self

    def check(self, widths: Widths, batch: int, classes: int, hides_text: bool = False) -> None:
        """Raise InputError if it cannot work on these sizes. `hides_text` is --no-s2-text."""
        if head_choice(self.name).compares_directly and widths.features != widths.vectors:
            raise InputError(
                f"--head {self.name} compares features with class vectors directly, but the backbone gives "
                f"{widths.features} numbers a frame and the encoder {widths.vectors} a class. Use --head mlp, or "
                "class vectors from the backbone's own text tower."
            )


class CosineHead(Head):
    """Maps frames and classes into one space. Their cosines are its scores, and the paper's side losses apply."""

    @abstractmethod
    def embed(self, tensors: Heads, features: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The mapped frames and the mapped classes."""

    def scores(self, tensors: Heads, features: Tensor, vectors: Tensor) -> Tensor:
        return method.cosines(*self.embed(tensors, features, vectors))

    def terms(self, tensors: Heads, features: Tensor, vectors: Tensor, truth: Tensor, split: Tensor) -> Terms:
        frames, mapped = self.embed(tensors, features, vectors)
        return method.cosine_terms(frames, mapped, vectors, truth, split)


def _layers(name: str, inputs: int, last: int) -> Shapes:
    shapes: Shapes = {}
    for at, outputs in (HEAD_WIDTHS | {max(HEAD_WIDTHS): last}).items():
        shapes |= {f"{name}.{at}.weight": (outputs, inputs), f"{name}.{at}.bias": (outputs,)}
        inputs = outputs
    return shapes


class PaperHeads(CosineHead):
    def shapes(self, widths: Widths) -> tuple[Shapes, Shapes]:
        last = HEAD_WIDTHS[max(HEAD_WIDTHS)]
        return _layers("visual", widths.features, last) | _layers("semantic", widths.vectors, last), {}

    def embed(self, tensors: Heads, features: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        return method.head(tensors, "visual", features), method.head(tensors, "semantic", vectors)


def adapter_input(tensors: Heads, features: Tensor) -> Tensor:
    centred = F.normalize(features, dim=1) - tensors[ADAPTER_MEAN]
    return F.normalize(centred, dim=1) * math.sqrt(features.shape[1])


class Adapter(CosineHead):
    """Starts as the identity, so it keeps the alignment of image and text that the backbone came with."""

    centres_classes = True
    LAST = f"visual.{max(HEAD_WIDTHS)}"

    def shapes(self, widths: Widths) -> tuple[Shapes, Shapes]:
        return _layers("visual", widths.features, widths.features), {ADAPTER_MEAN: (widths.features,)}

    def embed(self, tensors: Heads, features: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        x = adapter_input(tensors, features)
        return x + method.head(tensors, "visual", x), vectors

    def initialize(self, tensors: Tensors, widths: Widths, random: Generators) -> None:
        super().initialize(tensors, widths, random)
        for name in (f"{self.LAST}.weight", f"{self.LAST}.bias", ADAPTER_MEAN):
            tensors[name].zero_()

    def fitted(self, features: np.ndarray, train: np.ndarray) -> Tensors:
        total = np.zeros(features.shape[1])
        for start in range(0, len(train), MEAN_ROWS):
            some = torch.from_numpy(features[train[start : start + MEAN_ROWS]]).float()
            # NumPy's sum does not depend on threads.
            total += F.normalize(some, dim=1).numpy().sum(0, np.float64)
        return {ADAPTER_MEAN: torch.from_numpy(total / len(train)).float()}

    def checking_weights(self, widths: Widths) -> Tensors:
        """Behind a last layer of zeros, the others would have no gradient to check."""
        name = f"{self.LAST}.weight"
        return {
            name: torch.randn(self.shapes(widths)[0][name], generator=torch.Generator().manual_seed(0)) / 16
        }


class NoHead(CosineHead):
    """Features and class vectors are compared as they are."""

    def shapes(self, widths: Widths) -> tuple[Shapes, Shapes]:
        return {}, {}

    def embed(self, tensors: Heads, features: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        return features, vectors


class Ridge(Head):
    """Each class brings its own row of weights. ridge.py has the formulas, and plan/solving.py fits them."""

    centres_classes, extra_width = True, 2

    def shapes(self, widths: Widths) -> tuple[Shapes, Shapes]:
        return {}, ridge.shapes(widths.features)

    def scores(self, tensors: Heads, features: Tensor, vectors: Tensor) -> Tensor:
        return ridge.scores(tensors["ridge.explaining"], features, vectors)

    def class_rows(self, tensors: Tensors, vectors: np.ndarray) -> np.ndarray:
        return ridge.rows_of_text(tensors, vectors)


MLP = PaperHeads("mlp", native_step="mlp")
HEADS: dict[str, Head] = {
    head.name: head
    for head in (MLP, Adapter("adapter", native_step="adapter"), Ridge("ridge"), NoHead("none"))
}
