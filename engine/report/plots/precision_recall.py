"""Precision against recall for each class, of each method's mean score. With folds, the mean of their curves."""

import math

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from endoshot.engine.report.data import ReportData
from endoshot.engine.report.plots.drawing import (
    CHANCE_LINE,
    INK,
    class_label,
    figure_with_legend,
    tidy,
    variant_colours,
    variant_label,
)

COLUMNS, MOST_CLASSES, POINTS = 4, 16, 400
RECALLS = (np.arange(POINTS) + 0.5) / POINTS


def curve(scores: np.ndarray, present: np.ndarray, folds: list[np.ndarray]) -> np.ndarray:
    """The precision at which each of RECALLS is reached, averaged over `folds`: masks of frames that show the class."""
    curves = []
    for rows in folds:
        places = np.unique(-scores[rows], return_inverse=True)[1]
        correct, picked = np.bincount(places, present[rows]).cumsum(), np.bincount(places).cumsum()
        curves.append((correct / picked)[np.searchsorted(correct, RECALLS * correct[-1])])
    return np.asarray(np.mean(curves, 0))


def precision_recall(data: ReportData) -> Figure | None:
    truth, colours = data.frames.labels, variant_colours(data)
    if not data.scored or not truth.any():
        return None
    groups, present = data.scored[0].record.classes.groups, np.flatnonzero(truth.any(0)).tolist()
    # Of many classes, the unseen ones first.
    shown = sorted(sorted(present, key=lambda c: groups[c] == "seen")[:MOST_CLASSES])
    rows = math.ceil(len(shown) / COLUMNS)
    lines = [Line2D([], [], color=colours[variant]) for variant in data.scored]
    figure = figure_with_legend(0.2 + 2.0 * rows, lines, [variant_label(data, v) for v in data.scored])
    numbers = np.zeros(len(truth), int) if data.pooling.folds is None else data.pooling.folds
    for place, c in enumerate(shown):
        folds = [numbers == fold for fold in np.unique(numbers[truth[:, c]])]
        axes = figure.add_subplot(rows, COLUMNS, place + 1)
        for variant in data.scored:
            precision = curve(variant.mean_scores[:, c], truth[:, c], folds)
            axes.plot(100 * RECALLS, 100 * precision, color=colours[variant], linewidth=1.1)
        share = np.mean([truth[own, c].mean() for own in folds])
        axes.axhline(100 * share, **CHANCE_LINE)
        axes.set(xlim=(0, 100), ylim=(0, 102))
        axes.set_title(f"{class_label(data, c)} ({groups[c]})", fontsize=9, loc="left", color=INK)
        axes.set_xlabel("Recall (%)", fontsize=8)
        axes.set_ylabel("" if place % COLUMNS else "Precision (%)", fontsize=8)
        tidy(axes)
    return figure
