"""The method: two mapping heads, cosine scores and three losses. All of it runs in fp32."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from endoshot.engine.model.losses import LOSSES

HEAD_WIDTHS = {0: 512, 2: 256, 4: 128}  # by place in an nn.Sequential with ReLU between

Heads = Mapping[str, Tensor]


def head(heads: Heads, name: str, x: Tensor) -> Tensor:
    """Map `x` through the `visual` or the `semantic` head."""
    for place in HEAD_WIDTHS:
        x = F.linear(x.relu() if place else x, heads[f"{name}.{place}.weight"], heads[f"{name}.{place}.bias"])
    return x


def cosines(a: Tensor, b: Tensor) -> Tensor:
    return F.normalize(a, dim=1) @ F.normalize(b, dim=1).T


def class_scores(heads: Heads, features: Tensor, vectors: Tensor) -> Tensor:
    """`[frames, classes]` cosines between mapped frames and mapped class vectors."""
    return cosines(head(heads, "visual", features), head(heads, "semantic", vectors))


def losses(
    heads: Heads,
    features: Tensor,
    vectors: Tensor,
    truth: Tensor,
    margin: Tensor,
    split: Tensor,
    ranking_loss: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """The LOSSES of a batch.

    `vectors` holds every class whose text may enter training, the seen ones first; `truth` has a column for each
    seen one. `split` stops the gradient into the semantic head in the first two losses. Adam works element by
    element, so that gives the same weights as one optimizer for each side.
    """
    frames, mapped = head(heads, "visual", features), head(heads, "semantic", vectors)
    seen = torch.where(split, mapped.detach(), mapped)[: truth.shape[1]]
    ranking = ranking_loss(cosines(frames, seen), truth, margin)

    present = truth.to(seen.dtype)
    centres = present @ seen / present.sum(1, keepdim=True).clamp(min=1)
    alignment = 1 - (F.normalize(frames, dim=1) * F.normalize(centres, dim=1)).sum(1).mean()

    consistency = (cosines(vectors, vectors) - cosines(mapped, mapped.detach())).abs().mean()
    terms = {"ranking": ranking, "alignment": alignment, "consistency": consistency}
    return torch.stack([terms[name] for name in LOSSES])
