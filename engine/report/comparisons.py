"""Which variants are compared with which, and the differences between them."""

from dataclasses import asdict, dataclass, field

import numpy as np

from endoshot.engine.metrics import METRICS
from endoshot.engine.report.evidence import BASELINE, BEST, Evidence, Results
from endoshot.engine.report.statistics import Estimate, holm, paired_difference, unpaired_difference
from endoshot.engine.settings import VARIANT_AXES
from endoshot.loaders.classes import GROUPS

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
        """Replicates of one number share their random draws only under one seed."""
        return self.first.record.settings.seed == self.second.record.settings.seed

    @property
    def pairs(self) -> list[int]:
        return [i for i in self.first.finished if i in self.second.finished]

    @property
    def changed(self) -> list[str]:
        """The settings that differ. An encoder counts only if both variants use it."""
        a, b = self.first.record.settings, self.second.record.settings
        unused = {"label_encoder", "phrase_encoder"}
        if a.embedding == b.embedding:
            unused.remove("label_encoder" if a.embedding == "labels" else "phrase_encoder")
        other = asdict(b)
        return [name for name, value in asdict(a).items() if value != other[name] and name not in unused]

    @property
    def confounders(self) -> list[str]:
        """What differs beyond the three settings that the paper varies."""
        return [name for name in self.changed if name not in VARIANT_AXES]

    def same_classes(self, group: str) -> bool:
        groups = GROUPS if group == "harmonic" else [group]
        return all(self.first.members(one) == self.second.members(one) for one in groups)


def compare(evidence: Evidence) -> list[Comparison]:
    """The paper's comparisons; and if they leave a variant out, every variant against the first.

    All their tests form one family for Holm's correction.
    """
    wanted: list[tuple[int | None, str, str]] = [(None, BASELINE, BEST)]
    wanted += [(number, *pair) for number, (_, pairs) in PAPER_TABLES.items() for pair in pairs]
    comparisons = [
        Comparison(first, second, number)
        for number, a, b in wanted
        if (first := evidence.paper_variant(a)) and (second := evidence.paper_variant(b))
    ]
    made = [{one.first, one.second} for one in comparisons]
    if set(evidence.scored).difference(*made):
        first, *others = evidence.scored
        comparisons += [Comparison(first, other, None) for other in others if {first, other} not in made]

    for one in comparisons:
        groups = [group for group in evidence.groups if one.same_classes(group)]
        one.differences = {(g, m): _difference(one, g, m) for g in groups for m in METRICS}
    tests = [(one, key, d.p) for one in comparisons for key, d in one.differences.items() if d.p is not None]
    for (one, key, _), p in zip(tests, holm([p for _, _, p in tests]), strict=True):
        one.adjusted[key] = p
    return comparisons


def _difference(comparison: Comparison, group: str, metric: str) -> Estimate:
    both = comparison.first, comparison.second
    if not comparison.paired:
        return unpaired_difference(*(variant.sample(group, metric) for variant in both))
    shared = comparison.pairs
    return paired_difference(*(v.sample(group, metric)[np.isin(list(v.finished), shared)] for v in both))
