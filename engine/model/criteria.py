"""The choices of --loss: what the scores of the seen classes are trained by."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from endoshot.kernels.heads import FOCUS, LOGIT_SCALE, SHIFT
from endoshot.kernels.ranking import ranking_loss, ranking_loss_reference, ranking_losses

MainLoss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From scores [B, S], uint8 truth [B, S] and the margin to one number."""


def bce_loss(scores: Tensor, truth: Tensor, margin: Tensor) -> Tensor:
    logits = LOGIT_SCALE * scores
    return F.softplus(torch.where(truth.bool(), -logits, logits)).mean()


def asymmetric_loss(scores: Tensor, truth: Tensor, margin: Tensor) -> Tensor:
    """Ridnik et al. (ICCV 2021): BCE in which absent classes that are already scored low count for little."""
    logits = LOGIT_SCALE * scores
    shifted = (logits.sigmoid() - SHIFT).clamp(min=0)
    return torch.where(truth.bool(), F.softplus(-logits), -(shifted**FOCUS) * torch.log1p(-shifted)).mean()


@dataclass(frozen=True)
class Criterion:
    name: str
    formula: Callable[..., Tensor]
    """A MainLoss in plain torch, which must not wait for the device."""
    native_step: str | None = None
    """Its name in kernels/heads.py, if the C++ step has this very formula. Without one it runs through autograd."""
    digest: str = ""
    """Of a user's source."""

    def function(self, reference: bool) -> MainLoss:
        return self.formula

    def stacked(self) -> MainLoss:
        """With a first axis of replicates on each operand, and on the result."""
        return torch.vmap(self.formula)

    def check(self, batch: int, seen: int) -> None:
        """Raise InputError if it does not work on these sizes."""

    def probe(self, batch: int, seen: int) -> list[float]:
        """Of a user's code, as loaders/user_code/probe.py describes."""
        return []


class Ranking(Criterion):
    """The paper's loss, which has kernels of its own."""

    def function(self, reference: bool) -> MainLoss:
        return self.formula if reference else ranking_loss

    def stacked(self) -> MainLoss:
        return ranking_losses


RANKING = Ranking("ranking", ranking_loss_reference, native_step="ranking")
CRITERIA = {
    criterion.name: criterion
    for criterion in (
        RANKING,
        Criterion("bce", bce_loss, native_step="bce"),
        Criterion("asl", asymmetric_loss, native_step="asl"),
    )
}
