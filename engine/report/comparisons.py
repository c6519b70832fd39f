"""Which variants are compared with which, and the differences between them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from endoshot.engine.report.data import BASELINE, BEST, ReportData, Results
from endoshot.engine.report.statistics import Estimate, estimate, holm, over_videos
from endoshot.engine.report.wording import counted
from endoshot.engine.settings import VARIANT_AXES, Settings
from endoshot.loaders.common.errors import listed
from endoshot.loaders.tables.classes import GROUPS
from endoshot.loaders.vectors import same_vectors

PAPER_TABLES = {
    1: ("Class names against sentences", [("labels-raw", "phrases-raw")]),
    2: ("Raw against z-scored vectors", [("labels-raw", "labels-zscore"), ("phrases-raw", "phrases-zscore")]),
    3: (
        "One optimizer against two",
        [("labels-zscore", "labels-zscore-split"), ("phrases-zscore", "phrases-zscore-split")],
    ),
}


@dataclass(eq=False)
class Comparison:
    """`second - first`, by (group, metric). A group whose classes differ between the two has no entry."""

    first: Results
    second: Results
    table: int | None
    """The paper's table that makes this comparison."""
    differences: dict[tuple[str, str], Estimate] = field(default_factory=dict)
    adjusted: dict[tuple[str, str], float] = field(default_factory=dict)
    """Holm's p-value, for each difference that has a test."""

    @property
    def paired(self) -> bool:
        """Replicates of one number share their random draws only under one seed.

        A fixed method is set against all the other's replicates, and so is one that shares too few for a deviation.
        """
        first, second = self.first, self.second
        takes_all = first.is_fixed or second.is_fixed or len(self.pairs) < 2
        if self.has_other or (takes_all and first.finished.keys() != second.finished.keys()):
            return False
        return all(a.seed == b.seed for a, b in zip(first.by_part, second.by_part, strict=False))

    @property
    def has_other(self) -> bool:
        return self.first.is_other or self.second.is_other

    @property
    def pairs(self) -> list[int]:
        return [i for i in self.first.finished if i in self.second.finished]

    @property
    def restriction(self) -> str:
        """Empty unless pairing leaves a replicate out, so that the difference is not that of the two means."""
        if self.paired and self.first.finished.keys() != self.second.finished.keys():
            return f"on the {counted(len(self.pairs), 'replicate')} that both finished"
        return ""

    @property
    def changed(self) -> list[str]:
        """The settings that differ in any fold or turn, or whose files do."""
        if self.has_other:
            return []
        changed = list(
            dict.fromkeys(itertools.chain(*map(_changed, self.first.by_part, self.second.by_part)))
        )
        one, two = self.first.vectors, self.second.vectors
        same_text = {"embedding", "label_encoder", "phrase_encoder", "phrases"}.isdisjoint(changed)
        if same_text and one is not None and two is not None and not same_vectors(one, two):
            changed.append("class vectors")
        if "init" not in changed and self.first.record.init_digest != self.second.record.init_digest:
            changed.append("the content of init")
        return changed

    @property
    def confounders(self) -> list[str]:
        """What differs beyond the three settings that the paper varies."""
        return [name for name in self.changed if name not in VARIANT_AXES]

    def same_classes(self, group: str) -> bool:
        groups = GROUPS if group == "harmonic" else [group]
        return all(self.first.members(one) == self.second.members(one) for one in groups)

    def doubts(self) -> Iterator[str]:
        both = f"“{self.first.title}” and “{self.second.title}”"
        if self.restriction:
            yield f"{both} are compared {self.restriction}"
        if not self.same_classes("harmonic"):
            yield f"{both} group the classes differently, so only groups with the same classes are compared"
        if self.table and self.confounders:
            yield f"{both} also differ in {listed(self.confounders)}"


def _changed(a: Settings, b: Settings) -> list[str]:
    """A setting counts only if both use it."""
    other = b.in_use
    return [name for name, value in a.in_use.items() if value != other.get(name, value) and name != "sweep"]


def compare(data: ReportData) -> list[Comparison]:
    """The paper's comparisons; and if they leave a variant out, every variant against the first.

    A family for Holm's correction is one metric of one table; the comparisons of no table are one more.
    """
    wanted: list[tuple[int | None, str, str]] = [(None, BASELINE, BEST)]
    wanted += [(number, *pair) for number, (_, pairs) in PAPER_TABLES.items() for pair in pairs]
    comparisons = [
        Comparison(first, second, number)
        for number, a, b in wanted
        if (first := data.paper_variant(a)) and (second := data.paper_variant(b))
    ]
    made = [{one.first, one.second} for one in comparisons]
    methods = [one for one in data.scored if not (one.is_other and one.is_untrained)]
    if set(methods).difference(*made):
        first, *others = methods
        comparisons += [Comparison(first, other, None) for other in others if {first, other} not in made]
    return _tested(data, comparisons)


def find_gains(data: ReportData) -> list[Comparison]:
    """Each variant against its untrained model. They are a family of their own, so they weaken no other test."""
    untrained = {one.record.baseline: one for one in reversed(data.scored) if one.is_untrained}
    trained = (one for one in data.scored if not (one.is_untrained or one.record.settings.shuffle_text))
    pairs = ((untrained[one.baseline], one) for one in trained if one.baseline in untrained)
    return _tested(data, [Comparison(*pair, None) for pair in pairs])


def _tested(data: ReportData, comparisons: list[Comparison]) -> list[Comparison]:
    for one in comparisons:
        for key in itertools.product(filter(one.same_classes, data.columns), data.metrics):
            one.differences[key] = _difference(one, *key)
    for table, metric in itertools.product({one.table for one in comparisons}, data.metrics):
        tests = [
            (one, key, difference.p)
            for one in comparisons
            for key, difference in one.differences.items()
            if one.table == table and key[1] == metric and difference.p is not None
        ]
        for (one, key, _), p in zip(tests, holm([p for _, _, p in tests]), strict=True):
            one.adjusted[key] = p
    return comparisons


def _rows(comparison: Comparison, variant: Results) -> np.ndarray:
    return np.isin(list(variant.finished), comparison.pairs) | (not comparison.paired)


def _difference(comparison: Comparison, group: str, metric: str) -> Estimate:
    """Both are tested on the same videos, so what a video does to both cancels."""
    both = comparison.first, comparison.second
    first, second = (variant.sample(group, metric)[_rows(comparison, variant)] for variant in both)
    a, b = estimate(first), estimate(second)
    if a.mean is None or b.mean is None:
        return Estimate()
    result = estimate(second - first) if comparison.paired else Estimate(min(a.n, b.n), b.mean - a.mean)
    first, second = (variant.left_out(group, metric)[_rows(comparison, variant)].mean(0) for variant in both)
    spreads = [result] if comparison.paired else [a, b]
    result = over_videos(result, second - first, comparison.first.support(group, metric), spreads)
    # One replicate tells nothing of the randomness of training, by which alone two seeds would often differ.
    is_tested = all(variant.is_fixed or own.n > 1 for variant, own in zip(both, (a, b), strict=True))
    return result if is_tested else replace(result, p=None)
