"""`--head ridge`: each class is a linear function of the features, found in closed form. Its scores are log-odds.

A seen class gets ridge regression. An unseen one gets a weighted sum of its text, the evidence that no seen class
explains the frame, and its examples if it has some. The weights are fitted on validation frames.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from scipy.special import expit, logit
from torch import Tensor

from endoshot.engine.backbones.base import Tensors
from endoshot.engine.model.moments import Moments, centred_rows, unit

# Where the weights start, and are held by a prior that counts as one video against those of validation.
SEEN = np.array([1.5, 1.0, 0.0])  # the regression, the class's own log-odds, and 1
UNSEEN = np.array([0.5, 0.25, -2.0])  # the text, no seen class, and 1
FEW_SHOT = np.array([0.5, 0.25, 1.0, -2.0])  # with the examples before the 1
PRIOR = 0.05
LEAST_WEIGHT = 0.05  # or validation could turn a class's scores upside down, or make all classes alike
MEAN, TEXT_SCALE, UNEXPLAINED = "ridge.mean", "ridge.text_scale", "ridge.unexplained"


def linear_scores(features: Tensor, rows: Tensor) -> Tensor:
    return F.normalize(features, dim=1) @ rows[:, :-1].T + rows[:, -1]


def rows_of_text(tensors: Tensors, vectors: np.ndarray) -> np.ndarray:
    """The rows of classes that have only their normalised text, from a solved head's tensors."""
    mean, scale, unexplained = (tensors[name].numpy() for name in (MEAN, TEXT_SCALE, UNEXPLAINED))
    return (centred_rows(scale * unit(vectors), mean) + unexplained).astype(np.float32)


class Terms:
    """The rows that a class's row is a weighted sum of, given the training frames and the classes that they show."""

    def __init__(self, moments: Moments, seen: np.ndarray, text: np.ndarray) -> None:
        self.moments, self._text = moments, unit(text)
        self.one = np.eye(1, len(moments.mean) + 1, len(moments.mean))[0]
        regressions, rates = moments.whitened(moments.cross[seen]), moments.rates[seen]
        odds = logit(rates.clip(1e-4, 1 - 1e-4))[:, None] * self.one
        self.seen = np.stack(np.broadcast_arrays(moments.rows(regressions), odds, self.one), 1)
        """`[seen classes, terms, width + 1]`"""
        # A class that is in most frames, such as the grasper, explains none.
        self.unexplained = moments.rows(-(1 - rates) @ regressions)
        self.text_scale = 1 / moments.deviation(self._text[seen]).mean()

    def unseen(self, column: int, examples: np.ndarray | None = None) -> np.ndarray:
        """`[terms, width + 1]`. `examples` are features."""
        text = centred_rows(self.text_scale * self._text[column], self.moments.mean)
        shown = [] if examples is None else [self.moments.from_examples(examples)]
        return np.stack([text, self.unexplained, *shown, self.one])

    def tensors(self, unseen: np.ndarray) -> Tensors:
        """What `rows_of_text` needs, under these weights."""
        text, unexplained, bias = unseen
        values = {
            MEAN: self.moments.mean,
            TEXT_SCALE: [text * self.text_scale],
            UNEXPLAINED: unexplained * self.unexplained + bias * self.one,
        }
        return {name: torch.tensor(value, dtype=torch.float32) for name, value in values.items()}


class Trial(NamedTuple):
    """A class on the validation frames."""

    terms: np.ndarray
    """`[frames, terms]`"""
    truth: np.ndarray


def fit_weights(trials: list[Trial], start: np.ndarray) -> np.ndarray:
    """By logistic regression over all trials."""
    if not trials:
        return start
    x, y = map(np.concatenate, zip(*trials, strict=True))

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        odds, pull = x @ weights, PRIOR * np.append((weights - start)[:-1], 0)
        value = (np.logaddexp(0, odds) - y * odds).mean() + pull @ (weights - start) / 2
        return value, (expit(odds) - y) @ x / len(y) + pull

    bounds = [(LEAST_WEIGHT, None)] * (len(start) - 1) + [(-20, 20)]
    return minimize(loss, start, jac=True, bounds=bounds).x
