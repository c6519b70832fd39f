"""What is worked out from a run's scores. It is kept in DIR/.measured, so each scores.csv is read once."""

import contextlib
import functools
import hashlib
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from endoshot.engine.metrics import evaluate_all, membership
from endoshot.engine.metrics.left_out import without_each_block
from endoshot.engine.metrics.shifted import shifted_values
from endoshot.engine.run.folder import TEST_FRAMES, Run
from endoshot.kernels.auroc import auroc
from endoshot.kernels.average_precision import average_precision
from endoshot.kernels.topk import topk_counts
from endoshot.loaders.errors import InputError
from endoshot.loaders.files import whole_file
from endoshot.loaders.frame_order import time_order, video_numbers
from endoshot.loaders.store import file_state

FOLDER = ".measured"
VERSION = 1  # raise it when a figure that is kept changes
MOST_BLOCKS = 20  # more videos are dealt into this many blocks, which keeps the work linear in the frames


class Measured(NamedTuple):
    """Of one replicate."""

    values: np.ndarray
    """`[EVERY_GROUP, EVERY_METRIC]`"""
    left_out: np.ndarray
    """The same for each block of videos left out."""
    class_auroc: np.ndarray
    class_f1: np.ndarray
    class_ap: np.ndarray
    video_ap: np.ndarray
    """`[videos, classes]`"""


class Measurer:
    def __init__(self, run: Run) -> None:
        self._run, self.frames = run, run.test_frames()
        self.videos = video_numbers(self.frames)
        self.blocks = (
            np.zeros(len(self.frames), np.int64) if self.videos is None else self.videos % MOST_BLOCKS
        )
        self._frames_key = hashlib.sha256((run.folder / TEST_FRAMES).read_bytes()).hexdigest()

    @functools.cached_property
    def _order(self) -> np.ndarray:
        return time_order(self.frames, self.videos)

    def replicates(self, name: str, numbers: Sequence[int]) -> tuple[list[Measured], np.ndarray]:
        """Those of a variant or another method, and their mean scores."""
        groups, keys = self._run.classes(name).groups, [self._key(name, number) for number in numbers]
        summed = self._load(name, "sum")
        if not summed or not set(summed["keys"].tolist()) <= set(keys):
            summed = {"keys": np.array([], str), "sum": np.zeros(self.frames.labels.shape)}
        included, found = set(summed["keys"].tolist()), []
        for number, key in zip(numbers, keys, strict=True):
            kept = self._load(name, str(number))
            is_known = kept.pop("key", None) == key
            if not is_known or key not in included:
                scores = self._scores(name, number)
                summed["sum"] += scores * (key not in included)
                if not is_known:
                    kept = self._measure(scores, groups)._asdict()
                    self._save(name, str(number), key=np.array(key), **kept)
            found.append(Measured(**kept))
        if included != set(keys):
            self._save(name, "sum", keys=np.array(keys), sum=summed["sum"])
        return found, (summed["sum"] / len(keys)).astype(np.float32)

    def shifted(self, name: str, mean: np.ndarray) -> np.ndarray:
        """`shifted_values` of a variant's mean scores. Those vary more under a shift than the mean of its metrics."""
        groups = self._run.classes(name).groups
        key, kept = (
            self._digest(groups, hashlib.sha256(mean.tobytes()).hexdigest()),
            self._load(name, "shifted"),
        )
        if kept.get("key") != key:
            kept = {
                "key": np.array(key),
                "values": shifted_values(mean, self.frames.labels, groups, self.videos, self._order),
            }
            self._save(name, "shifted", **kept)
        return kept["values"]

    def _scores(self, name: str, number: int) -> np.ndarray:
        scores = self._run.scores(name, number)
        if len(scores) != len(self.frames):
            raise InputError(
                f"{self._run.replicate(name, number).scores} has {len(scores):,} frames, "
                f"but {self._run.folder / TEST_FRAMES} has {len(self.frames):,}"
            )
        return scores

    def _measure(self, scores: np.ndarray, groups: Sequence[str]) -> Measured:
        truth, batch = self.frames.labels, torch.from_numpy(scores)[None]
        labels, support = torch.from_numpy(truth.astype(np.uint8)), truth.sum(0)
        counts = topk_counts(batch, labels, torch.from_numpy(membership(groups).astype(np.uint8)))
        # A class is in one group, so the sum over groups is its own group's count.
        correct, picked = counts.correct[0].sum(0).numpy(), counts.picked[0].sum(0).numpy()
        video_ap = np.empty((0, len(groups)))
        if self.videos is not None:
            video_ap = average_precision(batch, labels, torch.from_numpy(self.videos))[0].numpy()
        return Measured(
            values=evaluate_all(batch, labels, groups, self.videos)[0],
            left_out=without_each_block(scores, truth, groups, self.blocks, video_ap),
            class_auroc=auroc(batch, labels)[0].numpy(),
            class_f1=np.divide(
                2 * correct, picked + support, out=np.full(len(groups), np.nan), where=support > 0
            ),
            class_ap=average_precision(batch, labels)[0, 0].numpy(),
            video_ap=video_ap,
        )

    def _key(self, name: str, number: int) -> str:
        return self._digest(
            self._run.classes(name).groups, number, file_state(self._run.replicate(name, number).scores)
        )

    def _digest(self, *facts: object) -> str:
        return hashlib.sha256(repr((VERSION, self._frames_key, facts)).encode()).hexdigest()

    def _path(self, name: str, what: str) -> Path:
        return self._run.folder / FOLDER / name / f"{what}.npz"

    def _load(self, name: str, what: str) -> dict[str, np.ndarray]:
        """Nothing if it is missing or fails the archive's checksum."""
        with (
            contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile),
            self._path(name, what).open("rb") as file,
        ):
            return dict(np.load(file, allow_pickle=False))
        return {}

    def _save(self, name: str, what: str, **arrays: np.ndarray) -> None:
        with whole_file(self._path(name, what)) as partial:
            np.savez(partial, **arrays)  # type: ignore[arg-type]
