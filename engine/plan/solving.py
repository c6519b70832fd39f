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
from endoshot.engine.model.moments import ROWS, Moments, weighted_moments
from endoshot.engine.model.ridge import Terms, Trial, fit_weights
from endoshot.engine.plan.inputs import Inputs
from endoshot.engine.plan.jobs import Job, Solution, Variant
from endoshot.engine.plan.sampling import draw_examples, resample
from endoshot.loaders.common.log import progress

MOST_HELD_OUT = 12
DRAWS = 4  # of a stand-in's examples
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
                solvers = [
                    Solver(one, features, labels, whole, dict(zip(own, without, strict=True)))
                    for one in group
                ]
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


class Solver:
    """One variant's. `without` has the moments of the training frames without each class that is held out."""

    def __init__(
        self,
        variant: Variant,
        features: np.ndarray,
        labels: np.ndarray,
        whole: Moments,
        without: dict[int, Moments],
    ) -> None:
        self._variant, self._features, self._labels = variant, features, labels
        self.solutions: list[Solution] = []
        seen, text, frames = variant.columns("seen"), Job(variant, 0).class_vectors()[0], variant.selection
        terms = Terms(whole, seen, text)
        self._seen = fit_weights(
            self._trials([(c, terms, rows) for c, rows in zip(seen, terms.seen, strict=True)]), ridge.SEEN
        )

        unseen = {c: (Terms(moments, seen[seen != c], text), frames.train) for c, moments in without.items()}
        unseen |= {c: (terms, frames.spare) for c in variant.columns("s1") if labels[frames.val, c].any()}
        self._unseen, added = self._calibrated(
            [(c, own, own.unseen(c)) for c, (own, _) in unseen.items()], ridge.UNSEEN
        )
        by_examples = [
            (c, own, own.unseen(c, examples))
            for c, (own, rows) in unseen.items()
            for draw in range(DRAWS)
            if (examples := self._examples(rows, c, draw)) is not None
        ]
        self._few_shot, shown = self._calibrated(by_examples, ridge.FEW_SHOT)
        self.stand_ins = {"unseen": shown or added, "added": added} if added else {}

    def add(self, moments: Moments) -> None:
        """The next replicate, from the moments of its resample."""
        variant, number = self._variant, len(self.solutions)
        text = Job(variant, number).class_vectors()[0]
        terms = Terms(moments, variant.columns("seen"), text, self._unseen)
        rows = ridge.rows_of_text(terms.tensors, text)
        rows[variant.columns("seen")] = self._seen @ terms.seen
        for c in variant.columns("s1", "s2").tolist():
            if (examples := self._examples(variant.selection.spare, c, number)) is not None:
                rows[c] = self._few_shot @ terms.unseen(c, examples)
        self.solutions.append(Solution(rows, terms.tensors))

    def _examples(self, among: np.ndarray, column: int, replicate: int) -> np.ndarray | None:
        rows = draw_examples(among[self._labels[among, column]], self._variant.settings, replicate, column)
        return self._features[rows].astype(np.float64) if len(rows) else None

    def _trials(self, classes: Sequence[Tried]) -> list[Trial]:
        """Each class's terms as the validation frames' scores, in context if the variant has one."""
        if not classes:
            return []
        val, chunks = self._variant.selection.val, []
        heads = [(own.tensors["ridge.explaining"], torch.tensor(rows).float()) for _, own, rows in classes]
        for start in range(0, len(val), ROWS):
            x = torch.from_numpy(self._features[val[start : start + ROWS]]).float()
            chunks.append(torch.stack([ridge.scores(explaining, x, rows) for explaining, rows in heads]))
        scores = self._variant.in_context("val", torch.cat(chunks, 1).double().numpy())
        return [Trial(own, self._labels[val, c]) for own, (c, *_) in zip(scores, classes, strict=True)]

    def _calibrated(self, classes: Sequence[Tried], start: np.ndarray) -> tuple[np.ndarray, StandIns | None]:
        weights = fit_weights(trials := self._trials(classes), start)
        if not trials:
            return weights, None
        scores, truth = (
            np.stack([one.terms @ weights for one in trials], 1),
            np.stack([one.truth for one in trials], 1),
        )
        return weights, stand_ins(scores, truth, np.array([c for c, *_ in classes]))
