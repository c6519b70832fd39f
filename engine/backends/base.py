"""What a lane asks of a back end, and the head and loss, which all back ends share."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn

from endoshot.engine.backbones.base import in_backbone
from endoshot.engine.backends.buffers import Buffers
from endoshot.engine.model.criteria import MainLoss
from endoshot.engine.settings import Settings


class Backend(ABC):
    capturable: bool
    """Whether `learn` and `score` may go into a CUDA graph."""
    macro_f1: Callable[..., Tensor]

    def __init__(self, buffers: Buffers, losses: Callable[..., Tensor], main: MainLoss) -> None:
        """`losses` is `Head.losses`, perhaps compiled."""
        self._buffers, self._formula, self._main = buffers, losses, main
        views = buffers.named(buffers.parameters, buffers.statistics)
        # As views, they would share one version count, and autograd would take a write to one for a write to all.
        own = {name: view.data for name, view in views.items() if not in_backbone(name)}
        self._head_parameters = {
            name: nn.Parameter(own[name]) for name in own if name in buffers.layout.shapes
        }
        self.head_tensors = own | self._head_parameters
        self._head = buffers.shape.head.for_lane(self.head_tensors, buffers.shape.widths)

    @abstractmethod
    def restart(self, settings: Settings, step: int) -> None:
        """The buffers now hold another replicate, which has taken `step` steps."""

    @abstractmethod
    def learn(self, frames: Tensor, plan: Tensor, truth: Tensor) -> Tensor:
        """Take one optimizer step on the planned frames, and return the losses."""

    @abstractmethod
    def _features(self, frames: Tensor, plan: Tensor, training: bool) -> Tensor: ...

    @torch.no_grad()
    def score(self, frames: Tensor, plan: Tensor) -> Tensor:
        """`[batch, classes]` scores in evaluation mode."""
        return self.score_features(self._features(frames, plan, training=False))

    @torch.no_grad()
    def score_features(self, features: Tensor) -> Tensor:
        return self._head.scores(self.head_tensors, features, self._buffers.vectors)

    def _losses(self, features: Tensor, truth: Tensor, split: Tensor) -> Tensor:
        b = self._buffers
        operands = self.head_tensors, features, b.training_vectors, truth
        return self._formula(self._head, *operands, margin=b.margin, split=split, main=self._main)
