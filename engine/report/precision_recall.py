"""Precision against recall for each class, of each method's mean score."""

import math

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from endoshot.engine.report.box_plots import CHANCE_DASHES, LEGEND_COLUMNS
from endoshot.engine.report.drawing import (
    INK,
    add_legend,
    class_label,
    new_figure,
    tidy,
    variant_colours,
    variant_label,
)
from endoshot.engine.report.evidence import Evidence

COLUMNS, MOST_CLASSES, POINTS = 4, 16, 200


def curve(scores: np.ndarray, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Recall and precision at the scores of present frames, thinned to POINTS."""
    levels, places = np.unique(-scores, return_inverse=True)
    hits = np.bincount(places, present, len(levels))
    kept = np.flatnonzero(hits)
    kept = kept[np.unique(np.linspace(0, len(kept) - 1, POINTS).round().astype(int))]
    correct = hits.cumsum()[kept]
    return correct / present.sum(), correct / np.bincount(places).cumsum()[kept]


def precision_recall(evidence: Evidence) -> Figure | None:
    if evidence.frames is None or not evidence.scored or not evidence.frames.labels.any():
        return None
    truth, colours, groups = (
        evidence.frames.labels,
        variant_colours(evidence),
        evidence.scored[0].record.classes.groups,
    )
    # Of many classes, the unseen ones first.
    shown = sorted(
        sorted(np.flatnonzero(truth.any(0)).tolist(), key=lambda c: groups[c] == "seen")[:MOST_CLASSES]
    )
    rows = math.ceil(len(shown) / COLUMNS)
    figure = new_figure(0.2 + 2.0 * rows + 0.22 * math.ceil((len(evidence.scored) + 1) / LEGEND_COLUMNS))
    for place, c in enumerate(shown):
        axes = figure.add_subplot(rows, COLUMNS, place + 1)
        for variant in evidence.scored:
            assert variant.mean_scores is not None
            recall, precision = curve(variant.mean_scores[:, c], truth[:, c])
            points = 100 * np.append(0, recall), 100 * np.append(precision[0], precision)
            axes.plot(*points, drawstyle="steps-pre", color=colours[variant], linewidth=1.1)
        axes.axhline(100 * truth[:, c].mean(), color=INK, linewidth=1, linestyle=CHANCE_DASHES)
        axes.set(xlim=(0, 100), ylim=(0, 102))
        axes.set_title(f"{class_label(evidence, c)} ({groups[c]})", fontsize=9, loc="left", color=INK)
        axes.set_xlabel("Recall (%)", fontsize=8)
        axes.set_ylabel("" if place % COLUMNS else "Precision (%)", fontsize=8)
        tidy(axes)
    lines = [Line2D([], [], color=colours[variant]) for variant in evidence.scored]
    lines.append(Line2D([], [], color=INK, linewidth=1, linestyle=CHANCE_DASHES))
    add_legend(
        figure, lines, [*(variant_label(evidence, v) for v in evidence.scored), "chance"], LEGEND_COLUMNS
    )
    return figure
