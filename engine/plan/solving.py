"""Solves every replicate of the variants with `--head ridge`, and calibrates them on validation frames.

Validation shows no `s2` class. So seen classes stand in: each is held out of training in turn, and treated as unseen.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import torch

from endoshot.engine.metrics.decisions import StandIns, stand_ins
from endoshot.engine.model import ridge
from endoshot.engine.model.moments import ROWS, Moments, unit, weighted_moments
from endoshot.engine.model.ridge import Contest, Terms, Trial, fit_lift, fit_weights
from endoshot.engine.plan.inputs import Inputs
from endoshot.engine.plan.jobs import Job, Solution, Variant
from endoshot.engine.plan.sampling import draw_examples, resample
from endoshot.loaders.common.log import progress

MOST_HELD_OUT = 12
DRAWS = 4  # of a stand-in's examples
CONTESTED = 4096  # about the most validation frames on which the lift is chosen
Tried = tuple[int, Terms, np.ndarray]
"""A class, the head in which it is tried, and its terms there."""


def solve_ridges(inputs: Inputs, replicates: int, device: torch.device) -> list[Variant]:
    """All the variants. Those with the same training frames share their moments, and all share the passes."""
    labels, solved = inputs.frames.labels, dict[Variant, Variant]()
    stores = defaultdict[object, dict[object, list[Variant]]](dict)
    for one in inputs.variants:
        if one.settings.head == "ridge":
            key = (
                one.selection.train.tobytes(),
                one.selection.val.tobytes(),
                one.classes.groups,
                one.settings.seed,
            )
            stores[one.design.backbone].setdefault(key, []).append(one)
    for groups in (list(groups.values()) for groups in stores.values()):
        features, held = inputs.store(groups[0][0]), [_held_out(group[0], labels) for group in groups]
        draws = (_draws(group[0], own, labels, replicates) for group, own in zip(groups, held, strict=True))
        moments = weighted_moments(features, labels, chain.from_iterable(draws), device)
        with progress("Solved", len(groups) * replicates, "ridge regressions") as bar:
            for group, own in zip(groups, held, strict=True):
                whole, *without = islice(moments, 1 + len(own))
                centres = _absent_means(features, labels, group[0].selection.val, whole.mean)
                held_out = dict(zip(own, without, strict=True))
                solvers = [Solver(one, features, labels, centres, whole, held_out) for one in group]
                for replicate in islice(moments, replicates):
                    for solver in solvers:
                        solver.add(replicate)
                    bar.update(1)
                for one, solver in zip(group, solvers, strict=True):
                    solved[one] = replace(one, solutions=solver.solutions, stand_ins=solver.stand_ins)
    return [solved.get(one, one) for one in inputs.variants]


def _held_out(variant: Variant, labels: np.ndarray) -> list[int]:
    """Of the seen classes that both splits show, and at most half of the training frames: the most validated."""
    train, val = labels[variant.selection.train].mean(0), labels[variant.selection.val].mean(0)
    usable = [c for c in variant.columns("seen").tolist() if 0 < train[c] <= 0.5 and val[c]]
    return sorted(usable, key=lambda c: -val[c])[:MOST_HELD_OUT]


def _draws(
    variant: Variant, held_out: list[int], labels: np.ndarray, replicates: int
) -> Iterator[np.ndarray]:
    yield (train := variant.selection.train)
    yield from (train[~labels[train, c]] for c in held_out)
    yield from (resample(train, variant.settings.seed, replicate) for replicate in range(replicates))


def _chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + ROWS] for start in range(0, len(rows), ROWS))


def _absent_means(
    features: np.ndarray, labels: np.ndarray, val: np.ndarray, otherwise: np.ndarray
) -> np.ndarray:
    """For each class and for a new one, the mean of the validation frames that do not show it, if there are any."""
    absent = np.pad(~labels, ((0, 0), (0, 1)), constant_values=True)
    sums = sum(absent[rows].T @ unit(features[rows].astype(np.float64)) for rows in _chunks(val))
    counts = absent[val].sum(0)[:, None]
    return np.where(counts, sums / counts.clip(1), otherwise)


class Solver:
    """One variant's. `without` has the moments of the training frames without each class that is held out."""

    def __init__(
        self,
        variant: Variant,
        features: np.ndarray,
        labels: np.ndarray,
        centres: np.ndarray,
        whole: Moments,
        without: dict[int, Moments],
    ) -> None:
        self._variant, self._features, self._labels = variant, features, labels
        self._val = variant.selection.val
        self._train = np.concatenate([variant.selection.train, variant.selection.spare])
        self._centres = centres
        self.solutions: list[Solution] = []
        self.stand_ins: dict[str, StandIns] = {}
        seen, text = variant.columns("seen"), Job(variant, 0).class_vectors()[0]
        terms = Terms(whole, seen, text, self._centres)
        self._seen = fit_weights(
            self._trials([(c, terms, rows) for c, rows in zip(seen, terms.seen, strict=True)]), ridge.SEEN
        )
        tried = {c: Terms(moments, seen[seen != c], text, self._centres) for c, moments in without.items()}
        tried |= {c: terms for c in variant.columns("s1") if labels[self._val, c].any()}
        self._weights = {"added": ridge.UNSEEN, "unseen": ridge.FEW_SHOT}
        self._calibrate("added", [(c, own, own.unseen(c)) for c, own in tried.items()])
        by_examples = [
            (c, own, own.unseen(c, examples))
            for c, own in tried.items()
            for draw in range(DRAWS)
            if (examples := self._examples(c, draw)) is not None
        ]
        self._calibrate("unseen", by_examples)

    def add(self, moments: Moments) -> None:
        """The next replicate, from the moments of its resample."""
        variant, number = self._variant, len(self.solutions)
        text = Job(variant, number).class_vectors()[0]
        terms = Terms(moments, variant.columns("seen"), text, self._centres, self._weights["added"])
        self.solutions.append(Solution(self._rows(terms, number), terms.tensors))

    def _rows(self, terms: Terms, draw: int | None) -> np.ndarray:
        """Of all classes, with that draw of examples."""
        rows = dict(zip(terms.seen_columns.tolist(), self._seen @ terms.seen, strict=True))
        for c in set(range(self._labels.shape[1])) - rows.keys():
            examples = None if draw is None else self._examples(c, draw)
            rows[c] = self._weights["added" if examples is None else "unseen"] @ terms.unseen(c, examples)
        return np.array([rows[c] for c in sorted(rows)], np.float32)

    def _examples(self, column: int, draw: int) -> np.ndarray | None:
        among = self._train[self._labels[self._train, column]]
        rows = draw_examples(among, self._variant.settings, draw, column)
        return self._features[rows].astype(np.float64) if len(rows) else None

    def _scores(self, heads: Sequence[tuple[Terms, np.ndarray]]) -> np.ndarray:
        """`[heads, validation frames, rows]`, in context if the variant has one."""
        known = [(own.tensors["ridge.explaining"], torch.tensor(rows).float()) for own, rows in heads]
        chunks = []
        for some in _chunks(self._val):
            x = torch.from_numpy(self._features[some]).float()
            chunks.append(torch.stack([ridge.scores(explaining, x, rows) for explaining, rows in known]))
        return self._variant.in_context("val", torch.cat(chunks, 1).double().numpy())

    def _trials(self, classes: Sequence[Tried]) -> list[Trial]:
        scores = self._scores([(own, rows) for _, own, rows in classes])
        return [Trial(own, self._labels[self._val, c]) for own, (c, *_) in zip(scores, classes, strict=True)]

    def _calibrate(self, kind: str, classes: Sequence[Tried]) -> None:
        """Fit the weights of `added` classes, which have only their text, or of `unseen` ones with examples."""
        if not classes:
            return
        self._weights[kind] = weights = fit_weights(trials := self._trials(classes), self._weights[kind])
        heads, draw = {c: own for c, own, _ in classes}, None if kind == "added" else 0
        weights[-1] += fit_lift([self._contest(c, own, draw) for c, own in heads.items()])
        scores, truth = [one.terms @ weights for one in trials], [one.truth for one in trials]
        self.stand_ins["unseen"] = self.stand_ins[kind] = stand_ins(np.stack(scores, 1), np.stack(truth, 1))

    def _contest(self, column: int, terms: Terms, draw: int | None) -> Contest:
        used, step = self._variant.columns("seen", "s1"), -(-len(self._val) // CONTESTED)
        [scores] = self._scores([(terms, self._rows(terms, draw)[used])])
        truth, is_unseen = self._labels[self._val[::step]][:, used], ~np.isin(used, terms.seen_columns)
        return Contest(scores[::step].copy(), truth, is_unseen, used.tolist().index(column))
