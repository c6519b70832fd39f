"""`--head ridge`: a head that is found in closed form. Its scores are log-odds, lifted for unseen classes.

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
UNSEEN = np.array([0.5, 0.5, -0.5])  # the text, no seen class, and 1
FEW_SHOT = np.array([0.4, 0.4, 0.6, -0.5])  # with the examples before the 1
PRIOR = 0.5
LEAST_WEIGHT = 0.05  # or validation could turn a class's scores upside down, or make all classes alike
EXPLAINING = 32  # the most seen classes that can explain a frame
EVIDENCE = 4.0  # makes its spread about that of the other terms
LIFTS = np.arange(-1, 6, 0.25)
TEXT_PENALTY = 10.0  # a text is whitened gently, so only the main axes of the features matter


def shapes(width: int) -> Shapes:
    """`ridge.variances` ends with the mean along all other axes, and `ridge.weights` are those of UNSEEN."""
    axes = min(AXES, width)
    return {
        "ridge.explaining": (EXPLAINING, width + 1),
        "ridge.centre": (width,),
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
        tensors[f"ridge.{name}"].double().numpy() for name in ("centre", "axes", "variances")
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
    """The rows that a class's row is a weighted sum of, given the training frames and the classes that they show.

    An unseen class's terms are 0 at its row of `centres`. The last row is for classes that are added later.
    """

    def __init__(
        self,
        moments: Moments,
        seen: np.ndarray,
        text: np.ndarray,
        centres: np.ndarray,
        weights: np.ndarray = UNSEEN,
    ) -> None:
        self.seen_columns, self._moments, self._centres, width = seen, moments, centres, len(moments.mean)
        regressions, rates = moments.whitened(moments.cross[seen]), moments.rates[seen]
        one = np.eye(1, width + 2, width)
        odds = logit(rates.clip(1e-4, 1 - 1e-4))[:, None] * one
        self.seen = np.stack(np.broadcast_arrays(_widened(moments.rows(regressions)), odds, one), 1)
        """`[seen classes, terms, width + 2]`"""
        # The commonest class, such as the grasper, is beside all others and so explains nothing.
        others = np.argsort(-rates, kind="stable")[1 : EXPLAINING + 1]
        explaining = np.zeros((EXPLAINING, width + 1))
        predicting = centred_rows(regressions, moments.mean) + rates[:, None] * one[:, :-1]
        explaining[: len(others)] = predicting[others]
        axes, variances = moments.main_axes
        rest = max(moments.covariance.trace() - variances.sum(), 0) / max(width - len(axes), 1)
        values = explaining, centres[-1], axes, np.append(variances, rest), weights
        self.tensors = {
            name: torch.as_tensor(value, dtype=torch.float32)  # so that variants share the axes
            for name, value in zip(shapes(width), values, strict=True)
        }
        self._by_text = _text_terms(self.tensors, text)

    def unseen(self, column: int, examples: np.ndarray | None = None) -> np.ndarray:
        """`[terms, width + 2]`. `examples` are features."""
        terms = self._by_text[column].copy()
        if examples is not None:
            terms = np.insert(terms, -1, _widened(self._moments.from_examples(examples)), 0)
        terms[:-1, :-1] = centred_rows(terms[:-1, :-2], self._centres[column])
        return terms


class Trial(NamedTuple):
    """A class on the validation frames."""

    terms: np.ndarray
    """`[frames, terms]`"""
    truth: np.ndarray


def fit_weights(trials: list[Trial], start: np.ndarray) -> np.ndarray:
    """By logistic regression over all trials."""
    x, y = map(np.concatenate, zip(*trials, strict=True))

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        odds, pull = x @ weights, PRIOR * np.append((weights - start)[:-1], 0)
        value = (np.logaddexp(0, odds) - y * odds).mean() + pull @ (weights - start) / 2
        return value, (expit(odds) - y) @ x / len(y) + pull

    bounds = [(LEAST_WEIGHT, None)] * (len(start) - 1) + [(-20, 20)]
    return minimize(loss, start, jac=True, bounds=bounds).x


class Contest(NamedTuple):
    """All classes on some validation frames, with one of the unseen ones on trial."""

    scores: np.ndarray
    truth: np.ndarray
    is_unseen: np.ndarray
    tried: int

    def recalls(self, lift: float) -> tuple[float, float]:
        """Of the class on trial and of the seen ones, when each frame picks as many classes as it shows."""
        ranks = np.argsort(-(self.scores + lift * self.is_unseen)).argsort()
        hits = (self.truth & (ranks < self.truth.sum(1, keepdims=True))).sum(0)
        shown, seen = self.truth.sum(0), ~self.is_unseen
        return hits[self.tried] / max(shown[self.tried], 1), hits[seen].sum() / max(shown[seen].sum(), 1)


def fit_lift(contests: list[Contest]) -> float:
    """What to add to unseen classes' scores, for the best harmonic mean of both recalls.

    Their evidence is weaker, so by log-odds alone they would seldom be picked.
    """
    unseen, seen = np.mean([[one.recalls(lift) for lift in LIFTS] for one in contests], 0).T
    harmonic = unseen * seen / np.maximum(unseen + seen, 1e-9)
    return float(np.median(LIFTS[harmonic == harmonic.max()]))
