"""Closed forms on a frozen backbone's features at unit length: ridge regression, and a class from its examples."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from scipy.linalg import cho_factor, cho_solve

PENALTY = 0.3  # of ridge regression, as a share of the features' mean variance
AXES = 64
ROWS, COLUMNS = 4096, 192  # of the products
ROUGH = 32  # frames that give a rough mean
PASS_BYTES = 1 << 28  # of the sums that one pass over the features keeps


@dataclass(frozen=True)
class Moments:
    """Of some frames. A *direction* is `[width]`, and a *row* is a direction and then a bias."""

    mean: np.ndarray
    covariance: np.ndarray
    rates: np.ndarray
    """The share of the frames that show each class."""
    cross: np.ndarray
    """`[classes, width]`: the covariance of each label with the features."""

    @cached_property
    def _factor(self) -> tuple[np.ndarray, bool]:
        penalty = PENALTY * max(self.covariance.diagonal().mean(), 1e-6)
        return cho_factor(self.covariance + penalty * np.eye(len(self.mean)), check_finite=False)

    def whitened(self, directions: np.ndarray) -> np.ndarray:
        """Less of what varies among these frames anyway. For `cross`, that is ridge regression."""
        return cho_solve(self._factor, directions.T, check_finite=False).T

    @cached_property
    def main_axes(self) -> tuple[np.ndarray, np.ndarray]:
        """Those along which the frames vary most, `[AXES, width]`, and the variances there."""
        from sklearn.utils.extmath import randomized_svd  # slow to import

        _, variances, axes = randomized_svd(
            self.covariance, min(AXES, len(self.mean)), n_iter=2, random_state=0
        )
        return axes.astype(np.float32), variances

    def rows(self, directions: np.ndarray) -> np.ndarray:
        """Whose scores have the mean 0 and the deviation 1 on these frames."""
        variances = ((directions @ self.covariance) * directions).sum(-1, keepdims=True)
        return centred_rows(directions / np.sqrt(variances.clip(1e-30)), self.mean)

    def from_examples(self, features: np.ndarray) -> np.ndarray:
        """The row that tells frames like these, `[..., examples, width]`, from the rest."""
        return self.rows(self.whitened(unit(features).mean(-2) - self.mean))


def unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)


def centred_rows(directions: np.ndarray, mean: np.ndarray) -> np.ndarray:
    return np.concatenate([directions, -directions @ mean[:, None]], -1)


def weighted_moments(
    features: np.ndarray, labels: np.ndarray, draws: Iterable[np.ndarray], device: torch.device
) -> Iterator[Moments]:
    """For each draw, a list of rows that may repeat. As many draws as fit share a pass over the features."""
    width, draws = features.shape[1], iter(draws)
    side = width + labels.shape[1] + 1
    dtype = torch.float32 if device.type == "cpu" else torch.float64  # where fp32 may mean TF32
    while group := list(islice(draws, max(1, PASS_BYTES // (8 * side**2)))):
        counts = np.stack([np.bincount(rows, minlength=len(labels)).astype(np.int32) for rows in group])
        sums = torch.zeros(len(group), side, side, dtype=torch.float64, device=device)
        # Around a rough mean, or in fp32 a large part that all frames share would leave nothing of the covariance.
        rough = np.stack([unit(features[np.sort(rows[:ROUGH])].astype(float)).mean(0) for rows in group])
        shifts = F.pad(torch.from_numpy(rough).to(device, dtype), (0, side - width))
        for start in range(0, len(labels), ROWS):
            if not len(rows := start + np.flatnonzero(counts[:, start : start + ROWS].any(0))):
                continue
            x, y = (torch.from_numpy(table[rows]).to(device, dtype) for table in (features, labels))
            joined = F.pad(torch.cat([F.normalize(x, dim=1), y], 1), (0, 1), value=1)
            for total, shift, own in zip(sums, shifts, counts[:, rows], strict=True):
                drawn = np.flatnonzero(own)
                root = torch.from_numpy(np.sqrt(own[drawn, None])).to(joined)
                z = joined.index_select(0, torch.from_numpy(drawn).to(device)).sub_(shift).mul_(root)
                for end in range(side, 0, -COLUMNS):  # the lower triangle
                    block = slice(max(0, end - COLUMNS), end)
                    total[block, :end] += z[:, block].T @ z[:, :end]
        for lower, offset in zip(sums.cpu().numpy(), shifts.cpu().numpy(), strict=True):
            products = (np.tril(lower) + np.tril(lower, -1).T) / lower[-1, -1]
            means = products[-1, :-1]
            joint = products[:-1, :-1] - np.outer(means, means)
            mean = means[:width] + offset[:width]
            yield Moments(mean, joint[:width, :width], means[width:], joint[width:, :width])
