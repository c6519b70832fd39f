"""Every metric of one replicate with each block of videos left out in turn, from one pass over its scores.

All arrays are `[blocks, ...]`. Each starts as what the block itself holds; `_others` turns that into the rest's sum.
"""

import numpy as np
import torch

from endoshot.engine.metrics import EVERY_METRIC, GroundTruth, every_membership, with_harmonic_and_all
from endoshot.kernels.rank_areas import Ranking
from endoshot.kernels.topk import topk_counts


def without_each_block(
    scores: np.ndarray, ranking: Ranking, known: GroundTruth, blocks: np.ndarray, video_ap: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`[blocks, EVERY_GROUP, EVERY_METRIC]`, and `[blocks, CLASS_METRICS, classes]`.

    `blocks` has each frame's, and keeps videos whole. `video_ap` is `[videos, classes]`.
    """
    truth, groups = known.labels, known.groups
    count, members = int(blocks.max()) + 1, every_membership(groups)
    video_blocks = np.zeros(len(video_ap), int)
    if known.videos is not None:
        video_blocks[known.videos] = blocks
    with np.errstate(divide="ignore", invalid="ignore"):
        in_folds = ranking.left_out_areas(truth, known.folds, blocks)
        auroc, ap = np.nansum(in_folds, 2) / (~np.isnan(in_folds)).sum(2)
        occurs = ~np.isnan(video_ap)
        sums, videos = (
            _others(np.stack([table[video_blocks == block].sum(0) for block in range(count)]))
            for table in (np.where(occurs, video_ap, 0), occurs)
        )
        per_class = {"auroc": auroc, "map": ap, "video_map": sums / videos}
        values = {name: _class_mean(table[:, None], members) for name, table in per_class.items()}
        values["accuracy"], values["strict_accuracy"], f1 = _top_k(scores, truth, members, blocks, count)
        values["macro_f1"] = _class_mean(f1, members)
    own_f1 = f1[:, members.argmax(0), range(len(groups))]  # in each class's own group
    by_group = with_harmonic_and_all(np.stack([values[name] for name in EVERY_METRIC], 2), groups)
    return by_group, np.stack([auroc, own_f1, ap], 1)


def _others(own: np.ndarray) -> np.ndarray:
    return own.sum(0) - own


def _class_mean(values: np.ndarray, members: np.ndarray) -> np.ndarray:
    counted = members & ~np.isnan(values)
    return np.where(counted, values, 0).sum(2) / counted.sum(2)


def _top_k(
    scores: np.ndarray, truth: np.ndarray, members: np.ndarray, blocks: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each group's accuracy and strict accuracy, and each class's F1 in each group."""
    own = []
    for block in range(count):
        rows = np.flatnonzero(blocks == block)
        shown = truth.take(rows, 0)
        operands = scores.take(rows, 0)[None], shown.astype(np.uint8), members.astype(np.uint8)
        hits, strict, picked, correct = (
            one[0].numpy() for one in topk_counts(*map(torch.from_numpy, operands))
        )
        k = members.astype(float) @ shown.T.astype(float)
        shares = [(found / np.maximum(k, 1)).sum(1) for found in (hits, strict)]
        own.append((*shares, (k > 0).sum(1), picked, correct, shown.sum(0, keepdims=True)))
    hits, strict, frames, picked, correct, support = (
        _others(np.stack(kind)) for kind in zip(*own, strict=True)
    )
    f1 = np.where(support > 0, 2 * correct / (picked + support), np.nan)
    frames = np.where(frames > 0, frames, np.nan)
    return hits / frames, strict / frames, f1
