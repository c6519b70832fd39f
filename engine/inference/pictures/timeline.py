"""Which classes a video shows when, as a picture."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import MaxNLocator

from endoshot.engine.inference.prediction import Prediction
from endoshot.engine.inference.sources import video_rows
from endoshot.engine.report.plots.drawing import (
    FAINT,
    GREY,
    INK,
    drawable,
    new_figure,
    own_style,
    save_picture,
)
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.source import Source

SUFFIXES = (".png", ".pdf", ".svg")
MOST_VIDEOS, MOST_CLASSES = 12, 40
COLUMNS = 1000  # more frames than this are averaged, as no eye tells them apart
PRESENT = LinearSegmentedColormap.from_list("present", ["white", "#9dbbe6"])
UNITS = {"Seconds": 1, "Minutes": 60}
HALF = 0.42  # of a row's height


def check_picture(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: a picture is one of {', '.join(SUFFIXES)}")


def check_timeline(path: Path, sources: Sequence[Source], classes: int) -> None:
    check_picture(path)
    if not 0 < (videos := len(video_rows(sources))) <= MOST_VIDEOS or classes > MOST_CLASSES:
        raise InputError(
            f"a timeline shows 1 to {MOST_VIDEOS} videos and up to {MOST_CLASSES} classes, not {videos} and {classes}"
        )


@own_style()
def draw_timeline(path: Path, prediction: Prediction) -> None:
    """A row for each class: its score as a line, its threshold, and a band where it is present."""
    check_timeline(path, prediction.sources, len(prediction.names))
    videos = video_rows(prediction.sources)
    names, shared = [video.name for video in videos], os.path.commonpath([*map(os.path.abspath, videos)])
    figure = new_figure((0.9 + 0.34 * len(prediction.names)) * len(videos))
    for number, (video, rows) in enumerate(videos.items(), 1):
        axes = figure.add_subplot(len(videos), 1, number)
        _draw_video(axes, prediction, rows)
        # Files of one name are told apart by their folders.
        title = os.path.relpath(video, shared) if names.count(video.name) > 1 else video.name
        axes.set_title(drawable(title, f"video {number}"), fontsize=10, loc="left", color=INK)
    save_picture(figure, path)


def _draw_video(axes: Axes, prediction: Prediction, rows: np.ndarray) -> None:
    names, scores, (starts, ends) = prediction.names, prediction.mean[rows], prediction.spans[rows].T
    thresholds = np.full(len(names), np.nan) if prediction.thresholds is None else prediction.thresholds
    unit = "Minutes" if ends[-1] - starts[0] > 180 else "Seconds"
    edges = np.linspace(starts[0], ends[-1], COLUMNS + 1)

    def means(values: np.ndarray) -> np.ndarray:
        """Over each column's time. NaN where no frame was scored."""
        times, weights = np.stack([starts, ends], 1).ravel(), ends - starts
        sums = (np.cumsum(np.stack([0 * one, one], 1).ravel()) for one in (weights * values, weights))
        total, covered = (np.diff(np.interp(edges, times, one)) for one in sums)
        return np.divide(total, covered, out=np.full(COLUMNS, np.nan), where=covered > 1e-9)

    span, scales = (edges[0] / UNITS[unit], edges[-1] / UNITS[unit]), []
    for c, threshold in enumerate(thresholds):
        line = means(scores[:, c].astype(float))
        low, high = np.nanmin([*line, threshold]), np.nanmax([*line, threshold])
        heights = c + HALF - 2 * HALF * (np.append(line, threshold) - low) / max(high - low, 1e-12)
        shown = {"extent": (*span, c + HALF, c - HALF), "aspect": "auto", "interpolation": "nearest"}
        axes.imshow(means(scores[:, c] >= threshold)[None], cmap=PRESENT, vmin=0, vmax=1, **shown)  # type: ignore[arg-type]
        axes.plot(span, [heights[-1]] * 2, color=GREY, linewidth=0.6, linestyle=(0, (3, 2)))
        axes.plot((edges[:-1] + edges[1:]) / 2 / UNITS[unit], heights[:-1], color=INK, linewidth=0.6)
        axes.axhline(c + 0.5, color=FAINT, linewidth=0.6)
        scales.append(f"{high:.3f}\n{low:.3f}")
    marks = [" (?)" if name in prediction.doubts else "" for name in names]
    axes.set_yticks(
        range(len(names)), [drawable(name, f"class {c + 1}") + marks[c] for c, name in enumerate(names)]
    )
    axes.set(xlim=span, ylim=(len(names) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(12, steps=[1, 2, 5, 10]))
    legend = "" if np.isnan(thresholds).all() else " Dashed: its threshold. Blue: present."
    if prediction.doubts:
        legend += " (?): doubtful."
    axes.set_xlabel(f"{unit}\nLine: the score, on the scale at the right.{legend}", fontsize=8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(labelsize=8, color=GREY, labelcolor=INK, length=2)
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(names)), scales, fontsize=6, color=GREY, linespacing=2)
    right.tick_params(length=0)
    right.spines["right"].set_visible(False)
