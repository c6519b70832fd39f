"""The figures that show intervals over videos: the main result, and AUROC against the number of examples."""

import re
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from endoshot.engine.report.chance import Verdict
from endoshot.engine.report.data import ReportData, Results
from endoshot.engine.report.plots.drawing import (
    CHANCE_LINE,
    FAINT,
    INK,
    drawable,
    figure_with_legend,
    new_figure,
    tidy,
    variant_colours,
    variant_label,
)
from endoshot.engine.report.titles import method_titles
from endoshot.engine.report.wording import METRIC_TITLES
from endoshot.engine.settings import Settings


def main_figure(data: ReportData) -> Figure | None:
    columns = [*((group, "auroc") for group in data.groups), ("all", "map")]
    columns = [one for one in columns if any(v.estimate(*one).n for v in data.scored)]
    if not columns:
        return None
    figure, colours = new_figure(0.85 + 0.42 * len(data.scored)), variant_colours(data)
    panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    for axes, (group, metric) in zip(panels, columns, strict=True):
        for y, method in enumerate(data.scored):
            level, reach = (method.chance_of(group, metric, kind) for kind in ("level", "null_range"))
            if level is not None and reach is not None:
                axes.barh(y, 200 * reach, 0.8, 100 * (level - reach), color=FAINT)
                axes.plot([100 * level] * 2, [y - 0.5, y + 0.5], **CHANCE_LINE)
            _point(axes, method, (group, metric), y, colours[method], upright=False)
        alike = [
            one for one, (_, own) in zip(panels, columns, strict=True) if own == metric and one.has_data()
        ]
        ends = np.clip([one.dataLim.intervalx for one in alike], 0, 100)
        for one in alike:
            one.set(xlim=(ends.min() - 3, ends.max() + 3), ylim=(len(data.scored) - 0.5, -0.5))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        classes = "all classes" if group == "all" else data.group_title(group)
        axes.set_title(f"{METRIC_TITLES[metric]} (%)\n{classes}", fontsize=9, loc="left", color=INK)
        tidy(axes)
        axes.grid(False)
    panels[0].set_yticks(range(len(data.scored)), [variant_label(data, v, 36) for v in data.scored])
    return figure


def shots_figure(data: ReportData) -> Figure | None:
    """A line for the variants, or the sweeps of one TOML table, that differ in `shots` alone."""
    lines: dict[str, list[Results]] = {}
    for one in sorted(data.scored, key=lambda one: one.record.settings.shots):
        if not one.is_other:
            table, is_listed = re.subn(r"\+shots=\d+$", "", one.record.settings.sweep or "")
            key = table if is_listed else repr(_zero_shot(one, one.record.settings))
            lines.setdefault(key, []).append(one)
    curves = [
        line for line in lines.values() if line[0].record.settings.shots < line[-1].record.settings.shots
    ]
    groups = [group for group in ("s1", "s2") if group in data.groups]
    if not curves or not groups:
        return None
    counts = sorted({one.record.settings.shots for line in curves for one in line})
    titles = method_titles({line[0].name: _distinct_settings(line) for line in curves})
    colours = [variant_colours(data)[line[0]] for line in curves]
    labels = [drawable(title, f"line {n}", 70) for n, title in enumerate(titles.values(), 1)]
    figure = figure_with_legend(3.0, [Line2D([], [], color=colour) for colour in colours], labels)
    for axes, group in zip(
        figure.subplots(1, len(groups), sharey=True, squeeze=False)[0], groups, strict=True
    ):
        for n, (line, colour) in enumerate(zip(curves, colours, strict=True)):
            at = [counts.index(one.record.settings.shots) + 0.06 * n for one in line]
            axes.plot(
                at, [100 * one.sample(group, "auroc").mean() for one in line], color=colour, linewidth=1
            )
            for x, one in zip(at, line, strict=True):
                _point(axes, one, (group, "auroc"), x, colour, upright=True)
        axes.axhline(50, **CHANCE_LINE)
        axes.set_xticks(range(len(counts)), list(map(str, counts)))
        axes.set_xlabel("Example frames for each unseen class", fontsize=8)
        axes.set_title(f"AUROC {data.group_title(group)} (%)", fontsize=9, loc="left", color=INK)
        tidy(axes)
    return figure


def _zero_shot(method: Results, settings: Settings) -> Settings:
    """Without the groups that a turn of a rotation sets."""
    return replace(settings, shots=0, sweep=None, groups=method.record.settings.groups)


def _distinct_settings(line: list[Results]) -> list[Settings]:
    every = (_zero_shot(method, settings) for method in line for settings in method.by_part)
    return list({repr(one): one for one in every}.values())


def _point(axes: Axes, method: Results, key: tuple[str, str], at: float, colour: str, upright: bool) -> None:
    """The mean with its interval. Only a result above chance is filled."""
    result, order = method.estimate(*key), 1 if upright else -1
    if result.low is not None and result.high is not None:
        axes.plot(*([at, at], [100 * result.low, 100 * result.high])[::order], color=colour, linewidth=1.8)
    if result.mean is not None:
        fill = colour if method.verdict(*key) == Verdict.ABOVE else "white"
        axes.plot(*(at, 100 * result.mean)[::order], "o", color=colour, markerfacecolor=fill, markersize=6)
