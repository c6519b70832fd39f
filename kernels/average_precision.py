"""Average precision as scikit-learn defines it: the mean, over the present frames, of the precision at their score."""

import torch
from torch import Tensor

from endoshot.kernels.auroc import require_flags

SCORES_PER_CHUNK = 1 << 22  # a score needs about 80 bytes meanwhile


def average_precision_reference(scores: Tensor, truth: Tensor, videos: Tensor | None = None) -> Tensor:
    """`average_precision` by scikit-learn, a video and a class at a time."""
    from sklearn.metrics import average_precision_score

    videos = torch.zeros(len(truth), dtype=torch.int64) if videos is None else videos.cpu()
    found = torch.full((len(scores), int(videos.max()) + 1, truth.shape[1]), torch.nan, dtype=torch.float64)
    for replicate, video, column in torch.ones_like(found).nonzero().tolist():
        labels = truth.bool().cpu()[videos == video, column]
        values = scores[replicate, :, column].cpu().double()  # scikit-learn 1.10 computes in their type
        if labels.any() and values.isfinite().all():
            found[replicate, video, column] = average_precision_score(
                labels.numpy(), values[videos == video].numpy()
            )
    return found.to(scores.device)


def _within_videos(scores: Tensor, present: Tensor, videos: Tensor, sizes: Tensor) -> Tensor:
    """`[rows, videos]` from `scores` and `present` [rows, N]."""
    ordered, order = (scores + 0.0).sort(dim=1, descending=True)  # -0.0 becomes 0.0
    if len(sizes) > 1:
        by_video = videos[order].argsort(dim=1, stable=True)
        ordered, order = ordered.gather(1, by_video), order.gather(1, by_video)
    hits, ends = present.gather(1, order), sizes.cumsum(0)
    starts = (ends - sizes).repeat_interleave(sizes, output_size=len(videos))
    # A run of ties has one precision, that at its end.
    closes = ordered != ordered.roll(-1, 1)
    closes[:, ends - 1] = True
    taken = torch.arange(1, len(videos) + 1, device=scores.device)
    taken = torch.where(closes, taken, len(videos)).flip(1).cummin(1).values.flip(1)
    found = torch.nn.functional.pad(hits.cumsum(1), (1, 0))
    precision = (found.gather(1, taken) - found[:, starts]).double() / (taken - starts)
    sums = torch.nn.functional.pad((precision * hits).cumsum(1), (1, 0))
    means = (sums[:, ends] - sums[:, ends - sizes]) / (found[:, ends] - found[:, ends - sizes])
    return torch.where(scores.isfinite().all(1, keepdim=True), means, torch.nan)


def average_precision(scores: Tensor, truth: Tensor, videos: Tensor | None = None) -> Tensor:
    """float64 [R, V, C] of float32 `scores` [R, N, C] against uint8 `truth` [N, C], on their device.

    int64 `videos` [N] numbers each frame's video, from 0 and without gaps; without it, V is 1. A class that a video
    does not show, or that has a score that is not finite, gets NaN.
    """
    if (
        scores.ndim != 3
        or truth.shape != scores.shape[1:]
        or (videos is not None and len(videos) != len(truth))
    ):
        raise ValueError("average precision takes scores [R, N, C], truth [N, C] and videos [N]")
    require_flags(truth)
    replicates, frames, classes = scores.shape
    videos = scores.new_zeros(frames, dtype=torch.int64) if videos is None else videos.to(scores.device)
    sizes, pairs = videos.bincount(), torch.arange(replicates * classes, device=scores.device)
    found = [
        _within_videos(
            scores.detach()[some // classes, :, some % classes], truth.T[some % classes].bool(), videos, sizes
        )
        for some in pairs.split(max(1, SCORES_PER_CHUNK // frames))
    ]
    return torch.cat(found).view(replicates, classes, -1).transpose(1, 2)
