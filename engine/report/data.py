"""All that the report says about a run, read once so that a run still going gives one consistent picture."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TypeVar

import numpy as np

from endoshot.engine.metrics import (
    CLASS_METRICS,
    EVERY_METRIC,
    METRIC_TABLE,
    Pooling,
    every_membership,
    place,
)
from endoshot.engine.metrics.shifted import reach
from endoshot.engine.report.chance import Chance, Verdict, every_chance
from endoshot.engine.report.statistics import (
    Estimate,
    Support,
    class_blocks,
    estimate,
    group_support,
    over_videos,
)
from endoshot.engine.report.titles import method_titles
from endoshot.engine.report.wording import counted, in_a_row
from endoshot.engine.run.baseline import read_baseline
from endoshot.engine.run.folder import MEAN, Baseline, Run, VariantRecord
from endoshot.engine.run.measured import Measured, Measurer, measure
from endoshot.engine.run.pooling import trained_parts
from endoshot.engine.run.replicate import Epoch, Outcome
from endoshot.engine.run.validation import chosen_variants, decided, losers, meanings
from endoshot.engine.settings import Settings
from endoshot.engine.variants import paper_variants
from endoshot.loaders.common.errors import InputError, with_holders
from endoshot.loaders.common.log import log, progress
from endoshot.loaders.tables.classes import GROUPS
from endoshot.loaders.tables.frames import Frames

BASELINE, BEST = "labels-raw", "phrases-zscore"
PICTURED_CLASSES = 16


@dataclass(eq=False)
class Method:
    """One variant, another method, or the untrained model behind a variant."""

    name: str
    title: str
    record: VariantRecord
    is_other: bool
    """Whether it is no variant. Its record's settings then mean nothing."""
    finished: dict[int, Outcome]
    failures: dict[int, str]
    damaged: list[int]
    histories: dict[int, list[Epoch]]
    vectors: np.ndarray | None
    """The class vectors, unless their file is lost or damaged."""
    won: list[tuple[Run, str]]
    """The variant that it stands for in each fold or turn, where a sweep has a winner of its own."""

    @property
    def records(self) -> list[VariantRecord]:
        """Those of `won`. Without parts, its own."""
        return [part.record.variants[name] for part, name in self.won] or [self.record]

    @property
    def by_part(self) -> list[Settings]:
        return [one.settings for one in self.records]

    @property
    def baseline(self) -> Baseline | None:
        """None if a sweep's parts were won with different models or texts, as no one untrained row then fits."""
        return self.record.baseline if len({one.baseline for one in self.records}) == 1 else None

    @property
    def is_untrained(self) -> bool:
        """Whether it is a pretrained model as it came: a variant, or the row that the report adds."""
        return self.record.pretrained is not None and (self.is_other or self.record.is_untrained)

    @property
    def is_fixed(self) -> bool:
        """Whether a single replicate tells all. A trained variant's only replicate is one draw of many."""
        return self.is_other or (
            self.record.settings.head == "none" and not self.record.settings.shuffle_text
        )

    def members(self, group: str) -> list[str]:
        """The names of a group's classes."""
        classes = self.record.classes
        return [name for name, own in zip(classes.names, classes.groups, strict=True) if own == group]

    def has(self, group: str) -> bool:
        return group in ("harmonic", "all") or group in self.record.classes.groups


@dataclass(eq=False)
class Results(Method):
    """A method whose test figures are shown. Samples have a row for each finished replicate, and NaN if undefined."""

    measured: dict[int, Measured]
    mean_scores: np.ndarray
    chance: Chance
    decided_f1: np.ndarray
    """`[replicates that have thresholds, classes]`"""
    class_blocks: np.ndarray
    """As the function of that name gives it."""

    def support(self, group: str, metric: str = "auroc") -> Support:
        members = dict(zip((*GROUPS, "all"), every_membership(self.record.classes.groups), strict=True))
        kind = METRIC_TABLE[metric]  # one that is taken within videos weighs them alike
        found = self.class_blocks > 0 if kind.within == "video" else self.class_blocks
        own = [group_support(found[:, members[one]], kind.is_class_mean) for one in self.parts(group)]
        return Support(min(one.showing for one in own), min(one.freedom for one in own))

    def parts(self, group: str) -> list[str]:
        return list(filter(self.has, GROUPS)) if group == "harmonic" else [group]

    def sample(self, group: str, metric: str) -> np.ndarray:
        return np.array([one.values[place(group, metric)] for one in self.measured.values()])

    def left_out(self, group: str, metric: str) -> np.ndarray:
        """`[finished, blocks]`: the figure without each block of videos."""
        return np.stack([one.left_out[:, *place(group, metric)] for one in self.measured.values()])

    def estimate(self, group: str, metric: str) -> Estimate:
        result = estimate(self.sample(group, metric))
        return over_videos(result, self.left_out(group, metric).mean(0), self.support(group, metric))

    def class_sample(self, metric: str) -> np.ndarray:
        """`[finished, classes]`, for one of CLASS_METRICS."""
        return np.stack(
            [one.class_values[list(CLASS_METRICS).index(metric)] for one in self.measured.values()]
        )

    def class_estimates(self, metric: str) -> list[Estimate]:
        m, results = list(CLASS_METRICS).index(metric), map(estimate, self.class_sample(metric).T)
        left_out = np.mean([one.class_left_out[:, m] for one in self.measured.values()], 0)
        supports = (group_support(self.class_blocks[:, [c]]) for c in range(left_out.shape[1]))
        return list(map(over_videos, results, left_out.T, supports))

    def chance_of(self, group: str, metric: str, kind: str = "level") -> float | None:
        """The `level`, `null_range` or `prior_baseline` of `Chance`."""
        value = getattr(self.chance, kind)[place(group, metric)]
        return None if np.isnan(value) else float(value)

    def verdict(self, group: str, metric: str) -> Verdict:
        result = self.estimate(group, metric)
        if self.is_fixed and result.n == 1:
            result = replace(result, n=2, std=0.0)
        verdict = self.chance.verdict(result, *place(group, metric))
        # The seen classes alone can lift the harmonic mean above chance, which would read as transfer.
        if group == "harmonic" and verdict == Verdict.ABOVE:
            parts = {self.verdict(part, metric) for part in self.parts(group)}
            return Verdict.PARTIAL if parts & {Verdict.UNCLEAR, Verdict.BELOW} else verdict
        return verdict


@dataclass(eq=False)
class ReportData:
    run: Run
    parts: list[Run]
    """Those that were trained, if the run is pooled."""
    frames: Frames
    videos: np.ndarray | None
    patients: int | None
    """How many the test videos come from, if some patient has several."""
    pooling: Pooling
    methods: list[Method]
    withheld: set[str]
    """The variants that lost a sweep or were replaced, whose test figures are not shown."""

    @property
    def variants(self) -> list[Method]:
        return [one for one in self.methods if not one.is_other]

    @property
    def scored(self) -> list[Results]:
        return [one for one in self.methods if isinstance(one, Results)]

    @property
    def columns(self) -> list[str]:
        """`groups`, and `all` if that differs from them."""
        return [*self.groups, "all"] if len(self.groups) > 1 else self.groups

    @property
    def metrics(self) -> list[str]:
        return [metric for metric in EVERY_METRIC if metric != "video_map" or self.videos is not None]

    @property
    def taken_metrics(self) -> list[str]:
        """Of `metrics`, those that the scores allow. The CSV files also have empty rows for the others."""
        return [m for m in self.metrics if METRIC_TABLE[m].within != "frame" or not self.pooling.is_rotated]

    def group_title(self, group: str) -> str:
        return "unseen" if self.pooling.is_rotated else group

    @property
    def groups(self) -> list[str]:
        """The groups that have classes in some variant, and `harmonic` if there is more than one."""
        used = [group for group in GROUPS if any(variant.has(group) for variant in self.variants)]
        return [*used, "harmonic"] if len(used) > 1 else used

    @functools.cached_property
    def fold_rows(self) -> list[np.ndarray]:
        folds = np.zeros(len(self.frames), int) if self.pooling.folds is None else self.pooling.folds
        return [np.flatnonzero(folds == fold) for fold in range(folds.max() + 1)]

    @functools.cached_property
    def pictured_classes(self) -> list[int]:
        """Those that a test frame shows. Of many, the unseen ones first."""
        groups, present = self.variants[0].record.classes.groups, np.flatnonzero(self.frames.labels.any(0))
        return sorted(sorted(present.tolist(), key=lambda c: groups[c] == "seen")[:PICTURED_CLASSES])

    @property
    def is_paper_study(self) -> bool:
        """Whether it has the paper's six variants, with the paper's kind of backbone, head and loss."""
        settings = [one.record.settings for one in self.variants]
        own = {s.name for s in settings if (s.is_pretrained, s.head, s.loss) == (False, "mlp", "ranking")}
        return own >= paper_variants().keys()

    def numbered(self, number: str, title: str) -> str:
        return f"{number}. {title}" if self.is_paper_study else title

    def paper_variant(self, name: str) -> Results | None:
        """The scored variant that plays the paper's `name`. Settings decide; the name breaks a tie."""
        fitting = [v for v in self.scored if all(s.name == name and not s.shuffle_text for s in v.by_part)]
        fitting = [v for v in fitting if not v.is_other]
        return min(fitting, key=lambda variant: variant.name != name, default=None)

    @property
    def paper_pair(self) -> list[Results]:
        """The two variants of the paper's Figures 5 and 6, or none if either is missing."""
        baseline, best = self.paper_variant(BASELINE), self.paper_variant(BEST)
        return [baseline, best] if baseline and best else []

    @property
    def featured(self) -> list[Results]:
        """The paper's pair; or the first variant, beside its untrained model or else the next method."""
        first, others = self.scored[:1], self.scored[1:]
        untrained = [v for v in others if v.is_untrained and v.record.baseline == first[0].baseline]
        return self.paper_pair or [*first, *(untrained or others)[:1]]

    @property
    def main(self) -> Results:
        """The method whose mistakes are shown."""
        return self.paper_pair[-1] if self.paper_pair else self.scored[0]


AnyMethod = TypeVar("AnyMethod", bound=Method)


def by_grouping(variants: list[Results]) -> list[list[Results]]:
    """Variants that put every class in the same group, and so share their chance levels."""
    found: dict[tuple[str, ...], list[Results]] = {}
    for variant in variants:
        found.setdefault(variant.record.classes.groups, []).append(variant)
    return list(found.values())


def merged(variants: Sequence[AnyMethod], finding: Callable[[AnyMethod], Iterable[str]]) -> list[str]:
    """Each finding once, with the variants that it holds for unless that is all of them."""
    found = with_holders([(variant.title, finding(variant)) for variant in variants])
    return [f"{in_a_row(titles)}: {text}" if titles else text for text, titles in found]


def measurer_for_report(run: Run, all_variants: bool = False) -> Measurer:
    if all_variants and run.record.parts:
        log.warning(
            f"--all-variants applies to a part, such as {run.folder / next(iter(trained_parts(run)))}"
        )
    withheld = {} if all_variants else losers(run)
    return Measurer(run, {*run.record.variants, *run.other_methods()} - withheld.keys())


def gather(measurer: Measurer) -> ReportData:
    """Read a run folder, holding one replicate's scores at a time."""
    run = measurer.run
    records = run.record.variants | {
        name: VariantRecord(Settings(), run.classes(name), replicates, {}, {}, [], None)
        for name, replicates in run.other_methods().items()
    }
    methods, withheld = [], {name for name in records if name not in measurer.shown}
    parts, chance_of = list(trained_parts(run).values()), functools.cache(every_chance)
    titles, winners = _titles(run, parts, withheld), [(part, chosen_variants(part)) for part in parts]
    with progress("Tested", len(records) - len(withheld), "methods against chance") as bar:
        for name, record in records.items():
            won = [(part, own[name]) for part, own in winners if name in own]
            method = _read_method(run, name, titles.get(name, name), record, won)
            if method.finished and name not in withheld:
                measured, scores = measurer.replicates(name, method.finished)
                chance, shifted = chance_of(measurer.truth(name)), measurer.shifted(name, scores)
                method = _with_results(method, measurer, measured, scores, chance, shifted)
                bar.update()
            methods.append(method)
    wanted = {one.baseline for one in methods if one.name not in withheld}
    untrained = {
        name: Settings(embedding=records[name].settings.embedding, normalize=baseline.normalize)
        for baseline, name in run.baselines().items()
        if baseline in wanted
    }
    titled = {
        name: [replace(one, backbone=records[name].settings.backbone, head="none")]
        for name, one in untrained.items()
    }
    for name, title in method_titles(titled).items():
        if (kept := _baseline_scores(run, name, measurer.frames)) is not None:
            settings = untrained[name]
            truth, record = measurer.truth(name), replace(records[name], replicates=1, settings=settings)
            unique = f"{title} ({name})" if title in titles.values() else title
            method = Method(f"{name}/untrained", unique, record, True, {0: Outcome()}, {}, [], {}, None, [])
            measured = {0: measure(kept, truth, measurer.blocks)}
            shifted = measurer.shifted(name, kept, "untrained")
            methods.append(_with_results(method, measurer, measured, kept, chance_of(truth), shifted))
    patients = _patient_count(measurer)
    return ReportData(
        run, parts, measurer.frames, measurer.videos, patients, measurer.pooling, methods, withheld
    )


def _patient_count(measurer: Measurer) -> int | None:
    patients, videos = measurer.patients, measurer.videos
    if patients is None or videos is None or patients.max() == videos.max():
        return None
    return int(patients.max()) + 1


def _titles(run: Run, parts: list[Run], withheld: set[str]) -> dict[str, str]:
    variants = {name: [one.settings] for name, one in run.record.variants.items() if name not in withheld}
    if parts:
        part = parts[0]
        own = {name: members for name, members in meanings(part).items() if name in variants}
        variants |= {name: [part.record.variants[one].settings for one in own[name]] for name in own}
    titles = method_titles(variants)
    for name, one in run.record.variants.items():
        if name in titles and run.record.is_evaluation:
            if examples := one.frames.get("examples"):
                titles[name] += f", few-shot ({counted(examples, 'example')} in all)"
            titles[MEAN] = f"{titles[name]}, ensemble"
    return titles


def _baseline_scores(run: Run, name: str, frames: Frames) -> np.ndarray | None:
    if not run.baseline_path(name).exists():
        log.warning(
            f"The report has no untrained row for {name} until the command of {run.folder} runs to its end"
        )
        return None
    try:
        return read_baseline(run, name, frames)
    except InputError as error:
        raise InputError(f"{error}: repeat the run's command") from None


def _read_method(
    run: Run, name: str, title: str, record: VariantRecord, won: list[tuple[Run, str]]
) -> Method:
    ended, folders = run.ended(name), {i: run.replicate(name, i) for i in range(record.replicates)}
    vectors = None
    with contextlib.suppress(FileNotFoundError, InputError):
        vectors = run.vectors(name)
    return Method(
        name=name,
        title=title,
        record=record,
        is_other=name not in run.record.variants,
        finished={i: outcome for i, outcome in ended.items() if outcome.failure is None},
        failures={i: outcome.failure for i, outcome in ended.items() if outcome.failure is not None},
        damaged=[i for i, files in folders.items() if i not in ended and files.is_damaged()],
        histories={i: history for i, files in folders.items() if (history := files.history())},
        vectors=vectors,
        won=won,
    )


def _with_results(
    method: Method,
    measurer: Measurer,
    measured: dict[int, Measured],
    mean_scores: np.ndarray,
    chance: Chance,
    shifted: np.ndarray,
) -> Results:
    run, truth = measurer.run, measurer.frames.labels
    counts = [found for i in measured if (found := decided(run.replicate(method.name, i))) is not None]
    return Results(
        **{field.name: getattr(method, field.name) for field in fields(method)},
        measured=measured,
        mean_scores=mean_scores,
        chance=replace(chance, null_range=np.fmax(chance.null_range, reach(shifted, chance.level))),
        decided_f1=np.array(
            [2 * correct / np.maximum(picked + truth.sum(0), 1) for correct, picked in counts]
        ),
        class_blocks=class_blocks(truth, measurer.blocks),
    )
