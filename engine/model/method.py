"""The paper's method: two mapping heads, cosine scores and three losses. All of it runs in fp32.

The ranking loss is `ranking_loss_reference` in kernels/ranking.py.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from endoshot.engine.settings import LOSSES

HEAD_WIDTHS = {0: 512, 2: 256, 4: 128}  # by place in an nn.Sequential with ReLU between

Heads = Mapping[str, Tensor]
Terms = tuple[Tensor, dict[str, Tensor]]
"""A batch's scores of the seen classes, and its side losses by their names in LOSSES."""


def head(heads: Heads, name: str, x: Tensor) -> Tensor:
    """Map `x` through the `visual` or the `semantic` head."""
    for place in HEAD_WIDTHS:
        x = F.linear(x.relu() if place else x, heads[f"{name}.{place}.weight"], heads[f"{name}.{place}.bias"])
    return x


def cosines(a: Tensor, b: Tensor) -> Tensor:
    """Of mapped frames and mapped classes, these are the scores."""
    return F.normalize(a, dim=1) @ F.normalize(b, dim=1).T


def cosine_terms(frames: Tensor, mapped: Tensor, vectors: Tensor, truth: Tensor, split: Tensor) -> Terms:
    """`vectors` holds every class whose text may enter training, the seen ones first, and `mapped` their mapping.

    `truth` has a column for each seen class. `split` stops the gradient into the semantic head in the scores and the
    alignment loss. Adam works element by element, so that gives the same weights as one optimizer for each side.
    """
    seen = torch.where(split, mapped.detach(), mapped)[: truth.shape[1]]
    scores = cosines(frames, seen)

    present = truth.to(seen.dtype)
    centres = present @ seen / present.sum(1, keepdim=True).clamp(min=1)
    alignment = 1 - (F.normalize(frames, dim=1) * F.normalize(centres, dim=1)).sum(1).mean()

    consistency = (cosines(vectors, vectors) - cosines(mapped, mapped.detach())).abs().mean()
    return scores, {"alignment": alignment, "consistency": consistency}


def all_losses(main: Tensor, side: dict[str, Tensor]) -> Tensor:
    """The LOSSES along a last axis. Any --loss takes the ranking loss's place, and one that a head lacks is 0."""
    assert all(name in LOSSES for name in side)
    terms = {"ranking": main, **side}
    return torch.stack([terms[name] if name in terms else torch.zeros_like(main) for name in LOSSES], -1)
