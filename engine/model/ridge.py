"""`--head ridge`: a head that is found in closed form. Its scores are log-odds.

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
from endoshot.engine.model.moments import AXES, Moments, centred_rows, unit
from endoshot.kernels.layout import Shapes

# Where the weights of the terms start. A prior holds them there, as validation has few videos.
SEEN = np.array([1.5, 1.0, 0.0])  # the regression, the class's own log-odds, and 1
UNSEEN = np.array([0.5, 0.5, -2.0])  # the text, no seen class, and 1
FEW_SHOT = np.array([0.4, 0.4, 0.6, -2.0])  # with the examples before the 1
PRIOR = 0.5
LEAST_WEIGHT = 0.05  # or validation could turn a class's scores upside down, or make all classes alike
EXPLAINING = 32  # the most seen classes that can explain a frame
EVIDENCE = 4.0  # makes its spread about that of the other terms
TEXT_PENALTY = 10.0  # a text is whitened gently, so only the main axes of the features matter


def shapes(width: int) -> Shapes:
    """`ridge.variances` ends with the mean along all other axes, and `ridge.weights` are those of UNSEEN."""
    axes = min(AXES, width)
    return {
        "ridge.explaining": (EXPLAINING, width + 1),
        "ridge.mean": (width,),
        "ridge.axes": (axes, width),
        "ridge.variances": (axes + 1,),
        "ridge.weights": UNSEEN.shape,
    }


def scores(explaining: Tensor, features: Tensor, rows: Tensor) -> Tensor:
    """A row is a direction, a bias, and the weight of how far a seen class explains the frame."""
    x = F.pad(F.normalize(features, dim=1), (0, 1), value=1)
    explained = (x @ explaining.T).clamp(0, 1).amax(1, keepdim=True)
    return torch.cat([x, explained], 1) @ rows.T


def _widened(rows: np.ndarray) -> np.ndarray:
    return np.concatenate([rows, np.zeros_like(rows[..., :1])], -1)


def _text_terms(tensors: Tensors, vectors: np.ndarray) -> np.ndarray:
    """`[classes, terms, width + 2]`, in the order of UNSEEN."""
    mean, axes, variances = (
        tensors[f"ridge.{name}"].double().numpy() for name in ("mean", "axes", "variances")
    )
    text, main, rest = unit(vectors.astype(np.float64)), variances[:-1], variances[-1]
    penalty = TEXT_PENALTY * max((main.sum() + rest * (len(mean) - len(main))) / len(mean), 1e-9)
    along = text @ axes.T
    along, across = along / (main + penalty), (text - along @ axes) / (rest + penalty)
    deviation = np.sqrt(along**2 @ main + (across**2).sum(1) * rest).clip(1e-12)
    one, explained = np.eye(2, len(mean) + 2, len(mean))
    whitened = _widened(centred_rows((along @ axes + across) / deviation[:, None], mean))
    return np.stack(np.broadcast_arrays(whitened, -EVIDENCE * explained, one), 1)


def rows_of_text(tensors: Tensors, vectors: np.ndarray) -> np.ndarray:
    """The rows of classes that have only their normalised text, from a solved head's tensors."""
    return (tensors["ridge.weights"].numpy() @ _text_terms(tensors, vectors)).astype(np.float32)


class Terms:
    """The rows that a class's row is a weighted sum of, given the training frames and the classes that they show."""

    def __init__(
        self, moments: Moments, seen: np.ndarray, text: np.ndarray, weights: np.ndarray = UNSEEN
    ) -> None:
        self._moments, width = moments, len(moments.mean)
        regressions, rates = moments.whitened(moments.cross[seen]), moments.rates[seen]
        one = np.eye(1, width + 2, width)
        odds = logit(rates.clip(1e-4, 1 - 1e-4))[:, None] * one
        self.seen = np.stack(np.broadcast_arrays(_widened(moments.rows(regressions)), odds, one), 1)
        """`[seen classes, terms, width + 2]`"""
        # The commonest class, such as the grasper, is beside all others and so explains nothing.
        others = np.argsort(-rates, kind="stable")[1 : EXPLAINING + 1]
        explaining = np.zeros((EXPLAINING, width + 1))
        explaining[: len(others)] = (centred_rows(regressions, moments.mean) + rates[:, None] * one[:, :-1])[
            others
        ]
        axes, variances = moments.main_axes
        rest = max(moments.covariance.trace() - variances.sum(), 0) / max(width - len(axes), 1)
        values = explaining, moments.mean, axes, np.append(variances, rest), weights
        self.tensors = {
            name: torch.tensor(value, dtype=torch.float32)
            for name, value in zip(shapes(width), values, strict=True)
        }
        self._by_text = _text_terms(self.tensors, text)

    def unseen(self, column: int, examples: np.ndarray | None = None) -> np.ndarray:
        """`[terms, width + 2]`. `examples` are features."""
        if examples is None:
            return self._by_text[column]
        return np.insert(self._by_text[column], -1, _widened(self._moments.from_examples(examples)), 0)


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
