"""What is amiss in a run, or makes a figure mean little. What holds for every such run is in `method_notes`."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from endoshot.engine.report.chance import Verdict
from endoshot.engine.report.comparisons import Comparison
from endoshot.engine.report.data import Method, ReportData, Results, merged
from endoshot.engine.report.statistics import FEW_VIDEOS
from endoshot.engine.report.wording import METRIC_TITLES, counted
from endoshot.engine.run.measured import CONSTANT, MOST_BLOCKS, score_doubts
from endoshot.engine.run.validation import meanings, sweep_ties
from endoshot.loaders.common.errors import listed
from endoshot.loaders.tables.classes import GROUPS
from endoshot.loaders.vectors import vector_warnings

FEW_REPLICATES = 10
FEW_FRAMES = 20
# run.json stores a warning as text alone. These have a better one here, which knows the test labels of all folds.
REPLACED = ("has only one class", "so its AUROC is undefined")
UNVALIDATED = re.compile(r"(?:(?:fold|unseen)-\d+[,:] )*class (.+) \(\w+\) is in no usable val frame, .*")
VERDICTS = {
    Verdict.UNCLEAR: (
        "Cannot be told from chance",
        "The AUROC's interval holds the chance level, or the same scores land as far from it when shifted in "
        "time. That is a lack of evidence, and does not show that nothing was learned.",
    ),
    Verdict.BELOW: ("Below chance", "These AUROCs are worse than those of random scores."),
}


class Caveat(NamedTuple):
    title: str
    text: str
    items: list[str]


def find_warnings(data: ReportData, comparisons: list[Comparison]) -> list[Caveat]:
    """The warnings that apply, those about the run's state first."""

    def each(finding: Callable[[Method], Iterator[str]]) -> list[str]:
        return merged(data.variants, finding)

    skipped = [f"{name}: {cause}" for name, cause in data.run.record.skipped.items()]
    asked = [one for one in data.variants if one.name not in data.run.record.replaced]
    caveats = [
        Caveat(
            "The run is not finished",
            "Figures cover the finished replicates only.",
            [*merged(asked, _unfinished), *_undecided(data)],
        ),
        Caveat(
            "Sweeps that validation did not decide",
            "Of variants that tie, the one that entered the run first stands. Without an s1 class, validation shows no "
            "unseen class, so it cannot judge what affects only those, such as the ridge head's text.",
            _ties(data),
        ),
        Caveat(
            "Failed replicates",
            "They are left out of the results, so the means describe only trainings that went well.",
            each(_failed),
        ),
        Caveat(
            "Damaged replicates",
            "They are left out. Repeat the command that made them.",
            merged(data.methods, _damaged),
        ),
        Caveat(
            "Scores and stored metrics disagree",
            "One of the run's files was altered. The figures are those of the scores and labels as they are now. "
            "Repeat the command to repair the run.",
            each(_disagreeing),
        ),
        Caveat("Constant scores", "", merged(data.methods, _constant)),
        Caveat("Other methods' scores", "", list(_of_other_methods(data))),
        Caveat(
            "Too few replicates",
            f"Fewer than {FEW_REPLICATES}; the paper uses 25.",
            merged([one for one in data.variants if not one.is_fixed], _few_replicates),
        ),
        *(Caveat(*VERDICTS[verdict], _with_verdict(data, verdict)) for verdict in VERDICTS),
        Caveat(
            "Too few videos",
            f"An interval or a test of a difference needs {FEW_VIDEOS} test videos that show the group.",
            _few_videos(data),
        ),
        Caveat(
            "Figures that would be 100 % for any scores",
            "They are undefined, and so is their harmonic mean.",
            merged(data.scored, _forced),
        ),
        *_support_warnings(data),
        Caveat("Comparisons to read with care", "", [text for one in comparisons for text in one.doubts()]),
        Caveat("From the check of the data", "", each(_of_the_data)),
        Caveat("Skipped frames", f"{counted(len(skipped), 'unreadable frame')} took no part.", skipped),
    ]
    return [caveat for caveat in caveats if caveat.items]


def _unfinished(variant: Method) -> Iterator[str]:
    if len(variant.finished) + len(variant.failures) + len(variant.damaged) < variant.record.replicates:
        yield f"{len(variant.finished)} of {counted(variant.record.replicates, 'replicate')} finished"


def _undecided(data: ReportData) -> Iterator[str]:
    """A pool holds only the winners so far."""
    waiting = dict.fromkeys(
        sweep
        for part in data.parts
        for sweep, members in meanings(part).items()
        if members[1:] and any(len(part.ended(one)) < part.record.variants[one].replicates for one in members)
    )
    yield from (f"the sweep {sweep} has unfinished members, so its winners may change" for sweep in waiting)


def _ties(data: ReportData) -> list[str]:
    ties = Counter(listed(names) for run in data.parts or [data.run] for names in sweep_ties(run))
    return [f"{tie}, in {n} of {len(data.parts)} parts" if data.parts else tie for tie, n in ties.items()]


def _failed(variant: Method) -> Iterator[str]:
    for replicate, cause in variant.failures.items():
        yield f"replicate {replicate} failed: {cause}"


def _damaged(variant: Method) -> Iterator[str]:
    for replicate in variant.damaged:
        yield f"replicate {replicate} has lost or altered files"


def _disagreeing(variant: Method) -> Iterator[str]:
    measured = variant.measured if isinstance(variant, Results) else {}
    if numbers := [i for i, one in measured.items() if one.contradicts(variant.finished[i])]:
        yield f"replicate {listed(numbers)}"


def _constant(variant: Method) -> Iterator[str]:
    measured = variant.measured if isinstance(variant, Results) else {}
    if numbers := [i for i, one in measured.items() if one.is_constant]:
        yield f"replicate {listed(numbers)} {CONSTANT}"


def _of_other_methods(data: ReportData) -> Iterator[str]:
    for method in data.scored:
        if method.is_other and not method.is_untrained:
            scores = data.run.scores(method.name, min(method.finished), data.frames)
            yield from (f"{method.title}: {doubt}" for doubt in score_doubts(scores, data.frames.labels))


def _of_the_data(variant: Method) -> Iterator[str]:
    own = {text: UNVALIDATED.fullmatch(text) for text in variant.record.warnings}
    yield from (text for text, found in own.items() if not found and not any(old in text for old in REPLACED))
    if names := dict.fromkeys(found[1] for found in own.values() if found):
        where = "" if "val" in variant.record.frames else "in some folds or turns, "
        yield f"{where}these are in no usable validation frame, and have no say in tuning: {listed(names, 40)}"
    if variant.vectors is not None:  # the first release did not look at them
        yield from vector_warnings(variant.record.classes.names, variant.vectors)


def _few_replicates(variant: Method) -> Iterator[str]:
    n = len(variant.finished)
    if n == 1:
        yield (
            "one replicate gives no deviation or test, cannot be judged above chance, and its intervals leave out "
            "training's randomness"
        )
    elif 1 < n < FEW_REPLICATES:
        yield f"with {n} replicates the deviations are rough"


def _with_verdict(data: ReportData, verdict: Verdict) -> list[str]:
    """Of the main result alone. Among all metrics some would always be found, and the tables mark those."""

    def finding(variant: Method) -> Iterator[str]:
        if not isinstance(variant, Results) or variant.record.settings.shuffle_text:
            return  # a control is meant to
        if own := [data.group_title(g) for g in data.groups if variant.verdict(g, "auroc") == verdict]:
            yield listed(own)

    return merged([one for one in data.methods if not (one.is_other and one.is_untrained)], finding)


def _few_videos(data: ReportData) -> list[str]:
    if not data.scored:
        return []
    if data.videos is None:
        return ["the frames table names no videos, so the test frames count as one recording"]
    showing = {
        (g, n) for v in data.scored for g in GROUPS if v.has(g) and (n := v.support(g).showing) < FEW_VIDEOS
    }
    unit = "test patient" if data.patients else "test video"
    if (data.patients or data.videos.max() + 1) > MOST_BLOCKS:
        return [f"{group} is in {n} of the {MOST_BLOCKS} blocks of {unit}s" for group, n in sorted(showing)]
    return [f"{group} is in {counted(n, unit)}" for group, n in sorted(showing)]


def _forced(variant: Results) -> Iterator[str]:
    for group in GROUPS:
        forced = [title for m, title in METRIC_TITLES.items() if variant.verdict(group, m) == Verdict.FORCED]
        if forced and len(members := variant.members(group)) == 1:
            yield f"{group} has one class, {members[0]}: {listed(forced)}"
        elif forced:
            yield f"{group} has test labels that leave no choice: {listed(forced)}"


def _support_warnings(data: ReportData) -> Iterator[Caveat]:
    support, total = data.frames.labels.sum(0), len(data.frames)
    names = np.array(data.variants[0].record.classes.names, object)
    undefined = {"in no test frame": support == 0, "in every test frame": support == total}
    if (folds := data.pooling.folds) is not None:
        shares = np.stack([data.frames.labels[folds == fold].mean(0) for fold in np.unique(folds)])
        is_mixed = (support > 0) & (support < total)
        undefined["in all frames of a fold, or in none"] = is_mixed & np.isin(shares, (0, 1)).all(0)
    yield Caveat(
        "Classes whose AUROC is undefined",
        "They are left out of their group's AUROC. A group of only such classes has none, and then the "
        "harmonic mean has none.",
        [f"{cause}: {listed(names[own], 40)}" for cause, own in undefined.items() if own.any()],
    )
    few = np.flatnonzero((support > 0) & (support < FEW_FRAMES))
    yield Caveat(
        "Classes with few test frames",
        f"With fewer than {FEW_FRAMES}, a class's figures depend on which frames these are.",
        [listed(f"{names[c]} ({counted(support[c], 'frame')})" for c in few)] if len(few) else [],
    )
