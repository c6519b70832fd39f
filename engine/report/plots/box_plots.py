"""The paper's Figure 5: the spread over replicates, per group."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from endoshot.engine.report.data import ReportData
from endoshot.engine.report.plots.drawing import (
    CHANCE_LINE,
    GREY,
    INK,
    figure_with_legend,
    tidy,
    variant_colours,
    variant_label,
)
from endoshot.engine.report.wording import METRIC_TITLES

SLOT = 0.8  # of the distance between groups
MARGIN = 6  # points above and below the data


def box_plots(data: ReportData) -> Figure | None:
    variants, colours = data.paper_pair or data.scored, variant_colours(data)
    if not variants:
        return None
    metrics = data.taken_metrics
    rows = math.ceil(len(metrics) / 2)
    handles = [Patch(facecolor=to_rgba(colours[v], 0.3), edgecolor=colours[v]) for v in variants]
    labels = [f"{variant_label(data, v)} (n = {len(v.finished)})" for v in variants]
    figure = figure_with_legend(2.7 * rows, handles, labels)
    groups, width = data.columns, SLOT / len(variants)
    panels = list(figure.subplots(rows, 2, gridspec_kw={"hspace": 0.06, "wspace": 0.04}).flat)
    if len(metrics) % 2:
        panels.pop().remove()
    for axes, metric in zip(panels, metrics, strict=True):
        for g, group in enumerate(groups):
            drawn = False
            for v, variant in enumerate(variants):
                left, values = g - SLOT / 2 + v * width, variant.sample(group, metric) * 100
                if len(values := values[~np.isnan(values)]):
                    _box(axes, values, left + width / 2, min(0.75 * width, 0.34), colours[variant])
                    drawn = True
                if (chance := variant.chance_of(group, metric)) is not None:
                    axes.plot([left, left + width], [chance * 100] * 2, **CHANCE_LINE)
            if not drawn:
                middle = axes.get_xaxis_transform()
                axes.text(g, 0.5, "undefined", transform=middle, ha="center", fontsize=8, color=GREY)
        axes.set_xticks(range(len(groups)), list(map(data.group_title, groups)))
        low, high = axes.dataLim.intervaly if axes.lines else (0, 100)
        rim = (high - low + MARGIN) / 40  # so that a dot at 0 or 100 is whole
        axes.set_ylim(max(-rim, low - MARGIN), min(100 + rim, high + MARGIN))
        axes.set_xlim(-0.55, len(groups) - 0.45)
        axes.set_title(f"{METRIC_TITLES[metric]} (%)", fontsize=10, loc="left", color=INK)
        tidy(axes)
    return figure


def _box(axes: Axes, values: np.ndarray, at: float, width: float, colour: str) -> None:
    line = {"color": colour, "linewidth": 1}
    if len(values) > 1:
        axes.boxplot(
            values,
            positions=[at],
            widths=width,
            patch_artist=True,
            showfliers=False,
            manage_ticks=False,
            boxprops={"facecolor": to_rgba(colour, 0.22), "edgecolor": colour},
            medianprops=line | {"linewidth": 1.8},
            whiskerprops=line,
            capprops=line,
        )
    offsets = np.linspace(-0.3, 0.3, len(values) + 2)[1:-1] * width
    size = max(2.6, 6 / len(values) ** 0.35)
    axes.plot(at + offsets, values, "o", color=colour, markersize=size, markeredgewidth=0, zorder=3)
