"""Each class's ROC and precision-recall curves, of each method's mean score. With folds, the mean of their curves."""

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

COLUMNS, POINTS = 4, 400
RECALLS = (np.arange(POINTS) + 0.5) / POINTS


def curve(
    scores: np.ndarray, present: np.ndarray, folds: list[np.ndarray], is_roc: bool = False
) -> np.ndarray:
    """The precision, or the false-alarm rate, at which each of RECALLS is reached, averaged over `folds` of rows."""
    curves = []
    for rows in folds:
        shown, absent = (np.sort(-scores[rows][own]) for own in (present[rows], ~present[rows]))
        levels = shown[(RECALLS * len(shown)).astype(int)]
        (above, correct), (before, wrong) = (
            [np.searchsorted(own, levels, side) for side in ("left", "right")] for own in (shown, absent)
        )
        along = (RECALLS * len(shown) - above) / (correct - above)  # an ROC curve crosses ties diagonally
        curves.append(
            (before + along * (wrong - before)) / len(absent) if is_roc else correct / (correct + wrong)
        )
    return np.asarray(np.mean(curves, 0))


def class_curves(data: ReportData, is_roc: bool) -> Figure | None:
    truth, colours = data.frames.labels, variant_colours(data)
    defining = {
        c: [rows for rows in data.fold_rows if 0 < truth[rows, c].sum() <= len(rows) - is_roc]
        for c in data.pictured_classes
    }
    shown = {c: folds for c, folds in defining.items() if folds}
    if not data.scored or not shown:
        return None
    rows = math.ceil(len(shown) / COLUMNS)
    lines = [Line2D([], [], color=colours[variant]) for variant in data.scored]
    figure = figure_with_legend(0.4 + 1.9 * rows, lines, [variant_label(data, v) for v in data.scored])
    for place, (c, folds) in enumerate(shown.items()):
        axes = figure.add_subplot(rows, COLUMNS, place + 1)
        for variant in data.scored:
            found = 100 * curve(variant.mean_scores[:, c], truth[:, c], folds, is_roc)
            points = (
                (np.r_[0, found, 100], np.r_[0, 100 * RECALLS, 100]) if is_roc else (100 * RECALLS, found)
            )
            axes.plot(*points, color=colours[variant], linewidth=1.1)
        share = 100 * np.mean([truth[own, c].mean() for own in folds])
        axes.plot([0, 100], [0, 100] if is_roc else [share, share], **CHANCE_LINE)
        axes.set(xlim=(-1, 100), ylim=(0, 102), xticks=[0, 50, 100], yticks=[0, 50, 100])
        groups = "/".join(dict.fromkeys(variant.record.classes.groups[c] for variant in data.scored))
        axes.set_title(f"{class_label(data, c)} ({groups})", fontsize=8.5, loc="left", y=1, color=INK)
        if place + COLUMNS >= len(shown):
            axes.set_xlabel("False-alarm rate (%)" if is_roc else "Recall (%)", fontsize=8)
        if place % COLUMNS == 0:
            axes.set_ylabel("Recall (%)" if is_roc else "Precision (%)", fontsize=8)
        tidy(axes)
    return figure
