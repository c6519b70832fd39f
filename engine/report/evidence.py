"""All that the report says about a run, read once so that a run still going gives one consistent picture."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from endoshot.engine.metrics import ALL_GROUPS, METRICS, membership
from endoshot.engine.metrics.plain import top_k
from endoshot.engine.report.chance import Chance, Verdict, find_chance
from endoshot.engine.report.statistics import Estimate, estimate
from endoshot.engine.run.folder import TEST_FRAMES, Epoch, Outcome, Run, VariantRecord, open_run
from endoshot.engine.run.results import outcome_values
from endoshot.kernels.auroc import auroc
from endoshot.kernels.topk import topk_counts
from endoshot.loaders.classes import GROUPS
from endoshot.loaders.errors import InputError
from endoshot.loaders.frames import Frames

BASELINE, BEST = "labels-raw", "phrases-zscore"


@dataclass(eq=False)
class Results:
    """One variant. Arrays have a row for each finished replicate, and NaN where a figure is undefined."""

    name: str
    record: VariantRecord
    finished: dict[int, Outcome]
    failures: dict[int, str]
    damaged: list[int]
    histories: dict[int, list[Epoch]]
    values: np.ndarray
    """`[finished, ALL_GROUPS, METRICS]`"""
    class_auroc: np.ndarray
    class_f1: np.ndarray
    chance: Chance | None
    picks: np.ndarray | None = None
    """For a featured variant: top-k over all classes, of the mean score over the replicates."""

    def members(self, group: str) -> list[str]:
        """The names of a group's classes."""
        classes = self.record.classes
        return [name for name, own in zip(classes.names, classes.groups, strict=True) if own == group]

    def has(self, group: str) -> bool:
        return group == "harmonic" or group in self.record.classes.groups

    def sample(self, group: str, metric: str) -> np.ndarray:
        return self.values[:, ALL_GROUPS.index(group), METRICS.index(metric)]

    def estimate(self, group: str, metric: str) -> Estimate:
        return estimate(self.sample(group, metric))

    def chance_of(self, group: str, metric: str, kind: str = "level") -> float | None:
        """The `level`, `luck` or `blind` figure of `Chance`."""
        if self.chance is None:
            return None
        value = getattr(self.chance, kind)[ALL_GROUPS.index(group), METRICS.index(metric)]
        return None if np.isnan(value) else float(value)

    def verdict(self, group: str, metric: str) -> Verdict:
        if self.chance is None:
            return Verdict.UNTESTED
        g, m = ALL_GROUPS.index(group), METRICS.index(metric)
        verdict = self.chance.verdict(self.estimate(group, metric), g, m)
        # The seen classes alone can lift the harmonic mean above chance, which would read as transfer.
        if group == "harmonic" and verdict == Verdict.ABOVE:
            parts = {self.verdict(part, metric) for part in GROUPS if self.has(part)}
            return Verdict.PARTIAL if parts & {Verdict.UNCLEAR, Verdict.BELOW} else verdict
        return verdict


@dataclass(eq=False)
class Evidence:
    run: Run
    frames: Frames | None
    """None until the run has written its test frames."""
    variants: list[Results]

    @property
    def scored(self) -> list[Results]:
        """The variants with a finished replicate."""
        return [variant for variant in self.variants if variant.finished]

    @property
    def groups(self) -> list[str]:
        """The groups that have classes in some variant, and `harmonic` if there is more than one."""
        used = [group for group in GROUPS if any(variant.has(group) for variant in self.variants)]
        return [*used, "harmonic"] if len(used) > 1 else used

    def paper_variant(self, name: str) -> Results | None:
        """The scored variant that plays the paper's `name`. Settings decide; the name breaks a tie."""
        fitting = [v for v in self.scored if v.record.settings.name == name]
        fitting = [v for v in fitting if not v.record.settings.shuffle_text]
        return min(fitting, key=lambda variant: variant.name != name, default=None)

    @property
    def paper_pair(self) -> list[Results]:
        """The two variants of the paper's Figures 5 and 6, or none if either is missing."""
        baseline, best = self.paper_variant(BASELINE), self.paper_variant(BEST)
        return [baseline, best] if baseline and best else []

    @property
    def featured(self) -> list[Results]:
        return self.paper_pair or self.scored[:2]


def by_grouping(variants: list[Results]) -> list[list[Results]]:
    """Variants that put every class in the same group, and so share their chance levels."""
    found: dict[tuple[str, ...], list[Results]] = {}
    for variant in variants:
        found.setdefault(variant.record.classes.groups, []).append(variant)
    return list(found.values())


def gather(folder: Path | str) -> Evidence:
    """Read a run folder, holding one replicate's scores at a time."""
    run = open_run(folder)
    evidence = Evidence(run, None, [_read_variant(run, name) for name in run.record.variants])
    if (run.folder / TEST_FRAMES).exists():
        evidence.frames = run.test_frames()
        truth = evidence.frames.labels
        for alike in by_grouping(evidence.scored):
            chance = find_chance(truth, alike[0].record.classes.groups)
            for variant in alike:
                variant.chance = chance
                _read_scores(run, variant, truth, variant in evidence.featured)
    return evidence


def _read_variant(run: Run, name: str) -> Results:
    record, outcomes = run.record.variants[name], run.outcomes(name)
    folders = {i: run.replicate(name, i) for i in range(record.replicates)}
    finished = {i: outcome for i, outcome in outcomes.items() if outcome.failure is None}
    values = [outcome_values(outcome) for outcome in finished.values()]
    class_auroc, class_f1 = np.full((2, len(finished), len(record.classes.names)), np.nan)
    return Results(
        name=name,
        record=record,
        finished=finished,
        failures={i: outcome.failure for i, outcome in outcomes.items() if outcome.failure is not None},
        damaged=[i for i, files in folders.items() if i not in outcomes and files.is_damaged()],
        histories={i: history for i, files in folders.items() if (history := files.history())},
        values=np.array(values, float).reshape(-1, len(ALL_GROUPS), len(METRICS)),
        class_auroc=class_auroc,
        class_f1=class_f1,
        chance=None,
    )


def _read_scores(run: Run, variant: Results, truth: np.ndarray, featured: bool) -> None:
    labels = torch.from_numpy(truth.astype(np.uint8))
    members = torch.from_numpy(membership(variant.record.classes.groups).astype(np.uint8))
    support, total = truth.sum(0), np.zeros(truth.shape if featured else 0)
    for row, replicate in enumerate(variant.finished):
        scores = run.scores(variant.name, replicate)
        if scores.shape != truth.shape:
            raise InputError(
                f"{run.replicate(variant.name, replicate).scores} has {len(scores):,} frames, "
                f"but {run.folder / TEST_FRAMES} has {len(truth):,}"
            )
        batch = torch.from_numpy(scores)[None]
        counts = topk_counts(batch, labels, members)
        # A class is in one group, so the sum over groups is its own group's count.
        correct, picked = counts.correct[0].sum(0).numpy(), counts.picked[0].sum(0).numpy()
        np.divide(2 * correct, picked + support, out=variant.class_f1[row], where=support > 0)
        variant.class_auroc[row] = auroc(batch, labels)[0].numpy()
        if featured:
            total += scores
    if featured:
        variant.picks = top_k(total, truth)
