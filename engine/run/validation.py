"""What a replicate keeps of its validation frames, and what is chosen on them: thresholds, and a sweep's winner."""

import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from endoshot.engine.metrics import GroundTruth, named_values
from endoshot.engine.metrics.decisions import UNTRIED, StandIns, choose_thresholds, stand_ins
from endoshot.engine.run.folder import Record, Run, joined
from endoshot.engine.run.replicate import Metrics, ReplicateFolder
from endoshot.engine.settings import Settings, suggestion
from endoshot.loaders.common.errors import InputError, expect
from endoshot.loaders.common.files import write_json
from endoshot.loaders.tables.classes import Classes
from endoshot.loaders.tables.frame_order import video_numbers
from endoshot.loaders.tables.frames import Frames
from endoshot.loaders.tables.scores import read_scores, write_scores

RANKED_BY = "all", "auroc"


class Candidate(NamedTuple):
    """A variant of a sweep, with each finished replicate's validation metrics."""

    name: str
    metrics: list[Metrics]

    def sample(self, group: str, metric: str) -> np.ndarray:
        return np.array([one[group][metric] for one in self.metrics], float)

    @property
    def figure(self) -> float:
        """What ranks it. The mean is exact, so that equal figures tie whatever their number."""
        return statistics.mean(np.nan_to_num(self.sample(*RANKED_BY)).tolist()) if self.metrics else -1.0


class Thresholds(NamedTuple):
    own: np.ndarray
    """For each of the run's classes."""
    added: float
    """For a class that is added later by its text."""
    unseen_doubt: str | None
    """Why decisions on the run's unseen classes should not be trusted."""
    added_doubt: str | None


def keep_validation(
    files: ReplicateFolder,
    classes: Classes,
    frames: Frames,
    scores: np.ndarray,
    test: Frames,
    test_scores: np.ndarray,
    held_out: Mapping[str, StandIns],
) -> None:
    """Write the validation scores and metrics, and how the thresholds that they give do on the test frames.

    For `held_out`, see `Variant.stand_ins`.
    """
    write_scores(files.validation_scores, frames.paths, frames.numbers, classes.names, scores)
    _write_metrics(files, classes, frames, scores)
    tried = {"stand_ins": {kind: one._asdict() for kind, one in held_out.items()}} if held_out else {}
    write_decisions(files, choose_thresholds(scores, frames.labels), test_scores, test.labels, **tried)


def measure_again(run: Run, variant: str) -> None:
    """The validation metrics of its finished replicates, once the frames' videos have been corrected."""
    classes, frames = run.classes(variant), run.validation_frames(variant)
    for number, outcome in run.ended(variant).items():
        path = (files := run.replicate(variant, number)).validation_scores
        if outcome.failure is None and path.exists() and not files.has_changed(path):
            scores = joined(read_scores(path, classes), frames).astype(np.float32)
            _write_metrics(files, classes, frames, scores)
            files.conclude(outcome.best_epoch)


def _write_metrics(files: ReplicateFolder, classes: Classes, frames: Frames, scores: np.ndarray) -> None:
    used = np.array(classes.groups) != "s2"
    groups = [group for group in classes.groups if group != "s2"]
    truth = GroundTruth(frames.labels[:, used], groups, video_numbers(frames))
    write_json(files.validation, named_values(truth.evaluate(scores[None, :, used])[0]))


def write_decisions(
    files: ReplicateFolder, thresholds: np.ndarray, scores: np.ndarray, truth: np.ndarray, **more: object
) -> None:
    """The thresholds, and how they do on these test frames."""
    picks = scores >= thresholds
    counts = {"correct": (picks & truth).sum(0).tolist(), "picked": picks.sum(0).tolist()}
    write_json(files.decisions, {"thresholds": thresholds.tolist(), **counts, **more})


def _thresholds(
    scores: np.ndarray, truth: np.ndarray, classes: Classes, held_out: Mapping[str, StandIns]
) -> Thresholds:
    own, groups = choose_thresholds(scores, truth), np.array(classes.groups)
    if not held_out and (s1 := (groups == "s1") & truth.any(0)).any():
        held_out = dict.fromkeys(("unseen", "added"), stand_ins(scores[:, s1], truth[:, s1]))
    if not held_out:
        like = (groups != "seen") | (groups == "seen").all()
        return Thresholds(own, float(own[like].mean()), UNTRIED, UNTRIED)
    unseen, added = held_out["unseen"], held_out["added"]
    return Thresholds(own, added.threshold, unseen.doubt, added.doubt)


def validation_metrics(files: ReplicateFolder) -> Metrics | None:
    try:
        return dict(json.loads(files.validation.read_bytes()))
    except (FileNotFoundError, ValueError):
        return None


def decided(files: ReplicateFolder) -> np.ndarray | None:
    """`[2, classes]`: the test frames rightly picked at the thresholds, and all that were picked."""
    try:
        content = json.loads(files.decisions.read_bytes())
        return np.array([content["correct"], content["picked"]])
    except (FileNotFoundError, ValueError, KeyError):
        return None


def thresholds_of(run: Run, variant: str, replicates: Sequence[int]) -> Thresholds:
    """For the mean score of these replicates."""
    classes, paths = run.classes(variant), [run.replicate(variant, i).validation_scores for i in replicates]
    if lost := [path for path in (run.validation_frames_path(variant), *paths) if not path.exists()]:
        raise InputError(
            f"{lost[0]} is missing, so no thresholds can be chosen. A run of format 1 kept no validation scores."
        )
    frames = run.validation_frames(variant)
    total = np.zeros(frames.labels.shape)
    for number, path in zip(replicates, paths, strict=True):
        if run.replicate(variant, number).has_changed(path):
            raise InputError(f"{path} is damaged: repeat the run's command to train that replicate again")
        total += joined(read_scores(path, classes), frames)
    tried = json.loads(run.replicate(variant, replicates[0]).decisions.read_bytes()).get("stand_ins", {})
    held_out = {kind: StandIns(**one) for kind, one in tried.items()}
    return _thresholds(total / len(paths), frames.labels, classes, held_out)


def replaced_variants(earlier: Record, asked: Mapping[str, Settings]) -> list[str]:
    """`Record.replaced` after a command. A folder keeps all that was trained, but a name means what was last asked."""
    defined = {settings.sweep or name for name, settings in asked.items()}
    return [
        name
        for name, one in earlier.variants.items()
        if name not in asked and (name in earlier.replaced or (one.settings.sweep or name) in defined)
    ]


def meanings(run: Run) -> dict[str, list[str]]:
    """The variants that each name stands for: a sweep's members, or the one of that name.

    Formats 1 and 2 do not say what was replaced. If a name is both there, it means the one that was added later.
    """
    found: dict[str, list[str]] = {}
    for name, record in run.record.variants.items():
        if name in run.record.replaced:
            continue
        if sweep := record.settings.sweep:
            found[sweep] = [*(other for other in found.get(sweep, ()) if other != sweep), name]
        else:
            found[name] = [name]
    return found


def ranked_sweeps(run: Run) -> dict[str, list[Candidate]]:
    """Each sweep's variants, the best on validation first. The earlier wins a tie.

    Damage to a replicate's other files changes no winner.
    """

    def candidate(name: str) -> Candidate:
        folders = (run.replicate(name, i) for i in range(run.record.variants[name].replicates))
        found = (validation_metrics(files) for files in folders if files.has_valid(files.validation))
        return Candidate(name, [one for one in found if one])

    return {
        sweep: sorted(map(candidate, members), key=lambda one: -one.figure)
        for sweep, members in meanings(run).items()
        if members != [sweep]
    }


def sweep_ties(run: Run) -> Iterator[list[str]]:
    """Of each sweep whose winner stands only because it entered the run first: the variants that tie."""
    for winner, *others in ranked_sweeps(run).values():
        if tied := [one.name for one in others if one.metrics and one.figure == winner.figure]:
            yield [winner.name, *tied]


def sweep_doubts(run: Run, variant: str) -> Iterator[str]:
    """Of the other members of its sweep, the replicates that have not failed and yet have no validation figures."""
    members = next((own for own in meanings(run).values() if variant in own), [])
    for name in (other for other in members if other != variant):
        folders = (run.replicate(name, i) for i in range(run.record.variants[name].replicates))
        if count := sum(not (files.has_valid(files.validation) or files.outcome()) for files in folders):
            yield f"{count} replicate(s) of {name} are unfinished or damaged, so the sweep is decided without them"


def chosen_variants(run: Run) -> dict[str, str]:
    """The one variant that each name stands for: for a sweep, its winner."""
    winners = {sweep: ranked[0].name for sweep, ranked in ranked_sweeps(run).items()}
    return {name: winners.get(name, name) for name in meanings(run)}


def losers(run: Run) -> dict[str, str]:
    """The variants whose test figures are not shown unasked, each with the reason."""
    reasons = dict.fromkeys(run.record.variants, "a later command replaced it")
    reasons |= dict.fromkeys(chain(*meanings(run).values()), "it lost its sweep on validation")
    reasons |= dict.fromkeys(chain(*sweep_ties(run)), "it tied on validation, and the earliest stands")
    chosen = chosen_variants(run).values()
    return {name: reason for name, reason in reasons.items() if name not in chosen}


def choose_variant(run: Run, name: str | None) -> str:
    """`name`; or without one the only variant, or else the paper's best. A sweep stands for its winner."""
    expect(name, str | None, "a variant's name must be text")
    chosen, names = chosen_variants(run), list(run.record.variants)
    if name is None and len(chosen) == 1:
        return next(iter(chosen.values()))
    wanted = name or Settings().name
    if wanted in chosen or wanted in names:
        return chosen.get(wanted, wanted)
    if name is None:
        raise InputError(f"{run.folder} holds {', '.join(names)}: choose one with --variant")
    raise InputError(f"{run.folder} has no variant {name!r}; {suggestion(name, names)}")
