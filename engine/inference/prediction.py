"""A model's scores for some frames, and what follows from them: decisions, segments and a timeline."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from endoshot.engine.inference.in_use import InUse
from endoshot.engine.inference.sources import video_rows
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.source import Source
from endoshot.loaders.tables.csv_io import write_table
from endoshot.loaders.tables.scores import write_scores

if TYPE_CHECKING:
    import pandas

NO_THRESHOLDS = "Give --examples, or --threshold NAME=VALUE; the scores and --timeline show what to choose."


class Segment(NamedTuple):
    path: str
    name: str
    start: float
    end: float


@dataclass(frozen=True, repr=False)
class Prediction:
    """`mean` and `deviation` over the replicates are `[frames, classes]`; with one replicate the latter is NaN."""

    sources: list[Source]
    paths: list[str]
    """As they were given, or as a frames table has them."""
    spans: np.ndarray
    """`[frames, 2]`: the seconds of its video, from and to, that a frame stands for. NaN for an image."""
    names: tuple[str, ...]
    mean: np.ndarray
    deviation: np.ndarray
    thresholds: np.ndarray | None
    """One for each class, or NaN; None if `predict` was not to `decide`."""
    doubts: dict[str, str]
    """By class, why its decisions should not be trusted."""
    in_use: InUse

    def __repr__(self) -> str:
        return f"Prediction of {len(self.names):,} classes in {len(self.sources):,} frame(s); see to_frame()"

    @property
    def present(self) -> np.ndarray:
        """bool `[frames, classes]`. A class without a threshold never is."""
        if self.thresholds is None:
            raise InputError("there are no thresholds: call predict with decide=True")
        if np.isnan(self.thresholds).all():
            raise InputError(f"no class has a threshold. {NO_THRESHOLDS}")
        return np.asarray(self.mean >= self.thresholds)

    def to_frame(self) -> "pandas.DataFrame":
        """The table that `write` writes."""
        import pandas

        places = pandas.DataFrame({"path": self.paths})
        if any(source.frame is not None for source in self.sources):
            places["frame"] = pandas.array([source.frame for source in self.sources], "Int64")
        if np.isfinite(self.spans).any():
            places["seconds"] = self.spans[:, 0]
        return pandas.concat([places, pandas.DataFrame(self.mean, columns=list(self.names))], axis=1)

    def segments(self) -> list[Segment]:
        """Each unbroken time in which a class is present, for the videos among the inputs."""
        present, found = self.present, []
        for rows in video_rows(self.sources).values():
            starts, ends = self.spans[rows].T
            for name, shown in zip(self.names, present[rows].T, strict=True):
                joined = shown[:-1] & shown[1:] & (ends[:-1] >= starts[1:])
                first, last = starts[shown & np.append(True, ~joined)], ends[shown & np.append(~joined, True)]
                times = zip(first.round(6).tolist(), last.round(6).tolist(), strict=True)
                found += [Segment(self.paths[rows[0]], name, *span) for span in times]
        return found

    def minutes(self) -> dict[str, float]:
        """How long each class that has a threshold is present, over all videos."""
        total = np.nan_to_num(np.diff(self.spans)[:, 0]) @ self.present / 60
        return {self.names[c]: float(total[c]) for c in self._decided()}

    def write(self, path: Path | str, spread: bool = False) -> None:
        """The means, or with `spread` the deviations, in the form of scores.csv."""
        self._write(path, self.names, self.deviation if spread else self.mean)

    def write_decisions(self, path: Path | str) -> None:
        """As `write`, with 1 where a class is present and 0 where not, for the classes that have a threshold."""
        present, decided = self.present, self._decided()
        self._write(path, tuple(self.names[c] for c in decided), present[:, decided].astype(np.float32))

    def write_segments(self, path: Path | str) -> None:
        with self.in_use.output(path) as file:
            write_table(file, ("path", "class", "start", "end"), self.segments())

    def draw_timeline(self, path: Path | str) -> None:
        """For the videos among the inputs, as PNG, PDF or SVG."""
        from endoshot.engine.inference.pictures.timeline import draw_timeline  # matplotlib is slow to import

        with self.in_use.output(path) as file:
            draw_timeline(file, self)

    def _decided(self) -> list[int]:
        return np.flatnonzero(np.isfinite(np.array(self.thresholds, float))).tolist()

    def _write(self, path: Path | str, names: tuple[str, ...], values: np.ndarray) -> None:
        numbers = [source.frame for source in self.sources]
        seconds = self.spans[:, 0] if np.isfinite(self.spans).any() else None
        with self.in_use.output(path) as file:
            write_scores(file, self.paths, numbers, names, values, seconds)
