"""What is worked out from a run's scores. It is kept in DIR/.measured, so each scores.csv is read once."""

import contextlib
import functools
import hashlib
import zipfile
from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from endoshot.engine.metrics import (
    CLASS_METRICS,
    EVERY_METRIC,
    GroundTruth,
    Pooling,
    membership,
    metric_values,
    named_values,
    stacked_values,
)
from endoshot.engine.metrics.left_out import without_each_block
from endoshot.engine.metrics.shifted import shifted_values
from endoshot.engine.metrics.threads import side_by_side
from endoshot.engine.run.folder import TEST_FRAMES, Run, digest, paths_fingerprint
from endoshot.engine.run.pooling import find_pooling, open_parts
from endoshot.engine.run.replicate import Metrics, Outcome
from endoshot.loaders.common.files import file_state, whole_file
from endoshot.loaders.tables.frame_order import patient_numbers, time_order, video_numbers
from endoshot.loaders.tables.frames import Frames

FOLDER = ".measured"
VERSION = 5  # raise it when a figure that is kept changes
SAME, ROUNDING = 1e-12, 1e-6
FLAT = 1e-6  # of the largest score: less than this is rounding
CONSTANT = "gives all frames, or all classes, the same scores, so its figures say nothing"
MOST_TIED = 0.01  # of the frames
MOST_BLOCKS = 20  # more videos are dealt into this many blocks, which keeps the work linear in the frames


class Measured(NamedTuple):
    """Of one replicate."""

    values: np.ndarray
    """`[EVERY_GROUP, EVERY_METRIC]`"""
    left_out: np.ndarray
    """The same for each block of videos left out."""
    class_values: np.ndarray
    """`[CLASS_METRICS, classes]`"""
    class_left_out: np.ndarray
    video_ap: np.ndarray
    """`[videos, classes]`"""
    is_constant: np.ndarray

    @property
    def metrics(self) -> Metrics:
        return named_values(self.values)

    def contradicts(self, outcome: Outcome) -> bool:
        """Whether the outcome stored other metrics. That is how format 1, without checksums, shows altered files."""
        differences = abs(stacked_values(outcome.metrics) - self.values)
        return not outcome.checksums and bool((differences > ROUNDING).any())

    def with_digits_of(self, outcome: Outcome) -> "Measured":
        """Where format 1 or 2 stored the same metric, its last digits stay, so that its results.csv does."""
        stored = stacked_values(outcome.metrics)
        return self._replace(values=np.where(abs(stored - self.values) < SAME, stored, self.values))


def score_doubts(scores: np.ndarray, truth: np.ndarray) -> Iterator[str]:
    """What makes the figures of another method's scores misleading."""
    shown = truth.sum(1)
    rows = np.flatnonzero((shown > 0) & (shown < truth.shape[1]))
    ranked = np.sort(scores, 1)
    tied = (ranked[rows, -shown[rows]] == ranked[rows, -shown[rows] - 1]).sum()
    if np.array_equal(scores, truth):
        yield "the scores equal the labels; the columns that are named after the classes must hold the scores"
    elif tied > MOST_TIED * len(rows):
        yield (
            f"in {tied / len(rows):.0%} of the frames a tie decides the top k, so the accuracies and macro-F1 "
            "depend on the order of the classes. Give scores in place of decisions"
        )


def is_constant(scores: np.ndarray) -> bool:
    columns = np.ascontiguousarray(scores.T)  # NumPy is slow along a short last axis
    spans = [np.ptp(columns, axis).max() for axis in (0, 1) if columns.shape[axis] > 1]
    return any(span <= FLAT * np.abs(scores).max() for span in spans)


def measure(scores: np.ndarray, truth: GroundTruth, blocks: np.ndarray | None) -> Measured:
    """Without `blocks`, nothing is left out, which is most of the work."""
    counts, support, classes = truth.count(scores[None]), truth.support, scores.shape[1]
    [values] = truth.reported(metric_values(counts))
    # A class is in one group, so the sum over those before `all` is its own group's count.
    correct, picked = (one[0, :-1].sum(0).numpy() for one in (counts.top_k.correct, counts.top_k.picked))
    f1 = np.divide(2 * correct, picked + support, out=np.full(classes, np.nan), where=support > 0)
    class_values = np.stack([counts.auroc[0].numpy(), f1, counts.average_precision[0].numpy()])
    means = [EVERY_METRIC.index(metric) for metric in CLASS_METRICS.values()]
    class_values[np.isnan(values[np.ix_(membership(truth.groups).argmax(0), means)]).T] = np.nan
    video_ap = np.empty((0, classes)) if truth.videos is None else counts.video_precision[0].numpy()
    [ranking] = counts.rankings
    left_out = (
        np.empty((2, 0)) if blocks is None else without_each_block(scores, ranking, truth, blocks, video_ap)
    )
    constant = any(is_constant(scores[truth.folds == fold]) for fold in range(truth.folds.max() + 1))
    return Measured(values, left_out[0], class_values, left_out[1], video_ap, np.array(constant))


class Measurer:
    """The methods that are `shown` in the report also get their left-out figures and mean scores."""

    def __init__(self, run: Run, shown: Container[str] = ()) -> None:
        self.run, self.shown, self._truths = run, shown, dict[tuple[str, ...], GroundTruth]()
        tables = [one.folder / TEST_FRAMES for one in (run, *open_parts(run).values())]
        content = digest(path.read_bytes() if path.exists() else b"" for path in tables)
        self._frames_key = content, run.record.parts

    @functools.cached_property
    def frames(self) -> Frames:
        return self.run.test_frames()

    @functools.cached_property
    def videos(self) -> np.ndarray | None:
        return video_numbers(self.frames)

    @functools.cached_property
    def patients(self) -> np.ndarray | None:
        return patient_numbers(self.frames) if self.frames.patients else self.videos

    @functools.cached_property
    def blocks(self) -> np.ndarray:
        """What an interval leaves out in turn. A patient's videos are alike, so they go together."""
        return np.zeros(len(self.frames), int) if self.patients is None else self.patients % MOST_BLOCKS

    @functools.cached_property
    def pooling(self) -> Pooling:
        return find_pooling(self.run, self.frames)

    @functools.cached_property
    def _paths(self) -> str:
        """The frames' order depends on the scores' files too."""
        return paths_fingerprint(self.frames)

    @functools.cached_property
    def _order(self) -> np.ndarray:
        return time_order(self.frames, self.videos)

    def truth(self, name: str) -> GroundTruth:
        """Of a variant or another method."""
        groups = self.run.classes(name).groups
        return self._truths.setdefault(
            groups, GroundTruth(self.frames.labels, groups, self.videos, self.pooling)
        )

    def replicate(self, name: str, number: int) -> Measured:
        return self._known(name, number) or self._measure(name, number, self._scores(name, number))

    def replicates(
        self, name: str, ended: Mapping[int, Outcome], done: Callable[[], object] = lambda: None
    ) -> tuple[dict[int, Measured], np.ndarray]:
        """Those that have not failed, and if they are shown their mean scores. `done` is called after each."""
        keys = {i: self._key(name, i) for i, outcome in ended.items() if outcome.failure is None}
        summed, found, is_shown = self._load(name, "sum"), {}, name in self.shown
        order = self._paths if is_shown else ""
        if summed.get("order") != order or not set(summed["keys"]) <= set(keys.values()):
            summed = {"keys": np.array([], str), "sum": np.zeros(self.frames.labels.shape if is_shown else 0)}
        known = {number: self._known(name, number) for number in keys}
        unsummed = {number for number, key in keys.items() if is_shown and key not in summed["keys"]}

        def work(number: int) -> tuple[Measured, np.ndarray | None]:
            if (measured := known[number]) and number not in unsummed:
                return measured, None
            scores = self._scores(name, number)
            return measured or self._measure(name, number, scores), scores

        if unsummed or not all(known.values()):
            self.truth(name)  # so that the threads find the frames read
        for number, (measured, scores) in zip(keys, side_by_side(work, keys), strict=True):
            if number in unsummed:
                summed["sum"] += scores
            found[number] = measured.with_digits_of(ended[number])
            done()
        if is_shown and len(summed["keys"]) < len(keys):
            self._save(
                name, "sum", order=np.array(order), keys=np.array(list(keys.values())), sum=summed["sum"]
            )
        return found, (summed["sum"] / max(1, len(keys))).astype(np.float32)

    def shifted(self, name: str, mean: np.ndarray, kind: str = "shifted") -> np.ndarray:
        """`shifted_values` of a variant's mean scores. Those vary more under a shift than the mean of its metrics."""
        key = self._digest(self.run.classes(name).groups, hashlib.sha256(mean.tobytes()).hexdigest())
        kept = self._load(name, kind)
        if kept.get("key") != key:
            kept = {"key": np.array(key), "values": shifted_values(mean, self.truth(name), self._order)}
            self._save(name, kind, **kept)
        return kept["values"]

    def _scores(self, name: str, number: int) -> np.ndarray:
        return self.run.scores(name, number, self.frames)

    def _known(self, name: str, number: int) -> Measured | None:
        kept = self._load(name, str(number))
        is_current = kept.pop("key", None) == self._key(name, number)
        return Measured(**kept) if is_current and (len(kept["left_out"]) or name not in self.shown) else None

    def _measure(self, name: str, number: int, scores: np.ndarray) -> Measured:
        measured = measure(scores, self.truth(name), self.blocks if name in self.shown else None)
        self._save(name, str(number), key=np.array(self._key(name, number)), **measured._asdict())
        return measured

    def _key(self, name: str, number: int) -> str:
        state = file_state(self.run.replicate(name, number).scores)
        return self._digest(self.run.classes(name).groups, number, state)

    def _digest(self, *facts: object) -> str:
        return hashlib.sha256(repr((VERSION, self._frames_key, facts)).encode()).hexdigest()

    def _path(self, name: str, what: str) -> Path:
        return self.run.folder / FOLDER / name / f"{what}.npz"

    def _load(self, name: str, what: str) -> dict[str, np.ndarray]:
        """Nothing if it is missing or fails the archive's checksum."""
        with (
            contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile),
            self._path(name, what).open("rb") as file,
        ):
            return dict(np.load(file, allow_pickle=False))
        return {}

    def _save(self, name: str, what: str, **arrays: np.ndarray) -> None:
        """The folder may be one that we can only read."""
        with contextlib.suppress(OSError), whole_file(self._path(name, what)) as partial:
            np.savez(partial, **arrays)  # type: ignore[arg-type]
