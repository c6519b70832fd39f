"""Area under the ROC curve: the share of (present, absent) pairs of frames that are scored in order."""

import torch
from torch import Tensor

SCORES_PER_CHUNK = 1 << 23  # a score needs about 40 bytes while it is sorted and ranked


def auroc_reference(scores: Tensor, truth: Tensor) -> Tensor:
    """`auroc` by scikit-learn, a class at a time."""
    from sklearn.metrics import roc_auc_score

    replicates, _, classes = scores.shape
    areas = torch.full((replicates, classes), torch.nan, dtype=torch.float64)
    present = truth.bool().cpu()
    for replicate, table in enumerate(scores.detach().cpu()):
        for column in range(classes):
            labels, values = present[:, column], table[:, column]
            if labels.any() and not labels.all() and values.isfinite().all():
                areas[replicate, column] = roc_auc_score(labels.numpy(), values.numpy())
    return areas.to(scores.device)


def _by_rank_sum(scores: Tensor, present: Tensor) -> Tensor:
    """The Mann-Whitney statistic of `scores` [R, C, N] and `present` [C, N], counted in integers."""
    ordered, order = scores.contiguous().sort(dim=2)
    # A run of ties at [left, right) shares the rank (left + right + 1) / 2, counted from 1.
    twice_ranks = torch.searchsorted(ordered, ordered, out_int32=True)
    twice_ranks += torch.searchsorted(ordered, ordered, out_int32=True, right=True)
    twice_ranks *= present.expand_as(order).gather(2, order)
    positives = present.sum(1)
    twice_wins = twice_ranks.sum(2) - positives * positives
    twice_pairs = 2 * positives * (present.shape[1] - positives)
    areas = twice_wins.double() / twice_pairs.double()
    return torch.where((twice_pairs > 0) & ordered.isfinite().all(2), areas, torch.nan)


def require_flags(truth: Tensor) -> None:
    """Another type than uint8 may hold -1 or smoothed labels, which would all count as present."""
    if truth.dtype not in (torch.uint8, torch.bool) and ((truth != 0) & (truth != 1)).any():
        raise ValueError("truth must be 0 or 1")


def auroc(scores: Tensor, truth: Tensor) -> Tensor:
    """Exact float64 areas [R, C] of float32 `scores` [R, N, C] against uint8 `truth` [N, C], on their device.

    Ties count half. A class with only one label value, or with a score that is not finite, gets NaN.
    """
    if scores.ndim != 3 or truth.shape != scores.shape[1:]:
        raise ValueError("AUROC takes scores [R, N, C] and truth [N, C]")
    require_flags(truth)
    replicates, frames, classes = scores.shape
    columns_at_once = max(1, SCORES_PER_CHUNK // max(1, frames))
    replicates_at_once = max(1, columns_at_once // classes)
    areas = scores.new_empty((replicates, classes), dtype=torch.float64)
    for left in range(0, classes, columns_at_once):
        columns = slice(left, left + columns_at_once)
        present = truth[:, columns].T.bool().contiguous()
        for top in range(0, replicates, replicates_at_once):
            rows = slice(top, top + replicates_at_once)
            areas[rows, columns] = _by_rank_sum(scores.detach()[rows, :, columns].transpose(1, 2), present)
    return areas
