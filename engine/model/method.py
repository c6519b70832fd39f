"""The method: mapping heads, cosine scores and three losses. All of it runs in fp32."""

import math
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from endoshot.engine.model.losses import LOSSES

HEAD_WIDTHS = {0: 512, 2: 256, 4: 128}  # by place in an nn.Sequential with ReLU between
ADAPTER_MEAN = "adapter.mean"  # of the training frames' features at unit length

Heads = Mapping[str, Tensor]
Mapper = Callable[[Heads, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From features and class vectors to mapped frames and mapped classes."""


def head(heads: Heads, name: str, x: Tensor) -> Tensor:
    """Map `x` through the `visual` or the `semantic` head."""
    for place in HEAD_WIDTHS:
        x = F.linear(x.relu() if place else x, heads[f"{name}.{place}.weight"], heads[f"{name}.{place}.bias"])
    return x


def paper_heads(heads: Heads, features: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    return head(heads, "visual", features), head(heads, "semantic", vectors)


def adapter_input(heads: Heads, features: Tensor) -> Tensor:
    centred = F.normalize(features, dim=1) - heads[ADAPTER_MEAN]
    return F.normalize(centred, dim=1) * math.sqrt(features.shape[1])


def adapter(heads: Heads, features: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    x = adapter_input(heads, features)
    return x + head(heads, "visual", x), vectors


def no_heads(heads: Heads, features: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    return features, vectors


def cosines(a: Tensor, b: Tensor) -> Tensor:
    return F.normalize(a, dim=1) @ F.normalize(b, dim=1).T


def class_scores(heads: Heads, features: Tensor, vectors: Tensor, mapper: Mapper = paper_heads) -> Tensor:
    """`[frames, classes]` cosines between mapped frames and mapped class vectors."""
    return cosines(*mapper(heads, features, vectors))


def losses(
    heads: Heads,
    features: Tensor,
    vectors: Tensor,
    truth: Tensor,
    margin: Tensor,
    split: Tensor,
    ranking_loss: Callable[[Tensor, Tensor, Tensor], Tensor],
    mapper: Mapper = paper_heads,
) -> Tensor:
    """The LOSSES of a batch. Another --loss takes the place of `ranking_loss`.

    `vectors` holds every class whose text may enter training, the seen ones first; `truth` has a column for each
    seen one. `split` stops the gradient into the semantic head in the first two losses. Adam works element by
    element, so that gives the same weights as one optimizer for each side.
    """
    frames, mapped = mapper(heads, features, vectors)
    scores, alignment, consistency = seen_scores_and_side_losses(frames, mapped, vectors, truth, split)
    terms = {
        "ranking": ranking_loss(scores, truth, margin),
        "alignment": alignment,
        "consistency": consistency,
    }
    return torch.stack([terms[name] for name in LOSSES])


def seen_scores_and_side_losses(
    frames: Tensor, mapped: Tensor, vectors: Tensor, truth: Tensor, split: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The scores of the seen classes, the alignment loss and the consistency loss."""
    seen = torch.where(split, mapped.detach(), mapped)[: truth.shape[1]]
    scores = cosines(frames, seen)

    present = truth.to(seen.dtype)
    centres = present @ seen / present.sum(1, keepdim=True).clamp(min=1)
    alignment = 1 - (F.normalize(frames, dim=1) * F.normalize(centres, dim=1)).sum(1).mean()

    consistency = (cosines(vectors, vectors) - cosines(mapped, mapped.detach())).abs().mean()
    return scores, alignment, consistency
