"""One benchmark's results as a table, a CSV file and a plot."""

from pathlib import Path
from typing import Any

import numpy as np

from endoshot.bench.timing.ceiling import Ceiling
from endoshot.bench.timing.results import Measurement, Results, Target, fastest, speedup
from endoshot.engine.report.plots.drawing import GREY, new_figure, own_style, save_figure
from endoshot.engine.text_tables import aligned
from endoshot.loaders.tables.csv_io import write_table

OURS, THEIRS = "#cf3a32", "#98a2b3"
COLUMNS = {  # name in the CSV file: heading and format in the table
    "case": ("case", "{}"),
    "contender": ("candidate", "{}"),
    "median": ("median", ""),
    "unit": ("", "{}"),
    "low": ("low", ""),
    "high": ("high", ""),
    "ratio_to_fastest_peer": ("vs peer", "{:.2f}x"),
    "share_of_ceiling": ("ceiling", "{:.0%}"),
    "host_peak_gib": ("host GiB", "{:.2f}"),
    "gpu_peak_gib": ("GPU GiB", "{:.2f}"),
    "gpu_gib_per_lane": ("a lane", "{:.2f}"),
    "error_over_allowed": ("check", "{:.2f}"),
    "ratio_at_equal_precision": ("vs equal", "{:.2f}x"),
    "ratio_to_eager": ("vs eager", "{:.2f}x"),
    "least_cosine": ("cosine", "{:.5f}"),
}
LEGEND = (
    "low, high: the extreme rounds. vs peer: speed over the fastest peer's. GiB: the process's peak while timed. "
    "check: the error against the reference, as a share of what is allowed. ceiling: share of the nearer of the two "
    "limits. It may pass 100 %: Winograd does fewer products than the direct count, and small operands stay in cache."
)
Row = dict[str, Any]


def table_rows(measurements: list[Measurement], ceiling: Ceiling, conditions: Row) -> list[Row]:
    """Every row carries the conditions, so that files from several machines can be joined."""
    rows = []
    for m in measurements:
        row = dict.fromkeys(COLUMNS) | {"case": m.case, "contender": m.candidate, "rounds": len(m.seconds)}
        row |= {"failure": m.failure, **conditions, "precision": m.precision or conditions["precision"]}
        rows.append(row)
        if m.failure:
            continue
        values = m.work / np.array(m.seconds) if m.unit else 1000 * np.array(m.seconds) / m.work
        row |= {
            "median": m.rate if m.unit else 1000 / m.rate,
            "unit": f"{m.unit}/s" if m.unit else "ms",
            "low": float(values.min()),
            "high": float(values.max()),
            "ratio_to_fastest_peer": speedup(m, fastest(measurements, m.against or m.case)),
            "host_peak_gib": m.host_peak / 2**30 or None,
            "gpu_peak_gib": m.gpu_peak / 2**30 or None,
            "gpu_gib_per_lane": m.lane_peak / 2**30 or None,
            "error_over_allowed": m.checked,
            "ratio_to_eager": m.over_eager,
            "least_cosine": m.cosine,
        }
        if peak := ceiling.get(str(row["precision"]).replace("int8", "fp32")):
            row["share_of_ceiling"] = max(m.operations / peak, m.bytes / ceiling["copy"]) / m.median or None
        if any(other.precision for other in measurements):
            alike = [other for other in measurements if other.precision == m.precision]
            row["ratio_at_equal_precision"] = speedup(m, fastest(alike, m.against or m.case))
    return rows


def _cell(value: Any, form: str) -> str:
    return "" if value is None else (form or ("{:,.0f}" if value >= 99.95 else "{:#.3g}")).format(value)


def verdict(target: Target, judged: bool) -> str:
    text, value, relation, goal = target
    if value is None:
        return f"not measured  {text} {relation} {goal:g}"
    met = value >= goal if relation == ">=" else value <= goal
    word = "not judged" if not judged else "met" if met else "MISSED"
    return f"{word:14}{text}: {value:.3f}, target {relation} {goal:g}"


def format_results(rows: list[Row], results: Results, judged: bool) -> str:
    """The table, failures, targets and notes. Targets are `judged` only at the size they are stated for."""
    timed = [row for row in rows if not row["failure"]]
    shown = {name: column for name, column in COLUMNS.items() if any(row[name] is not None for row in timed)}
    cells = [[_cell(row[name], form) for name, (_, form) in shown.items()] for row in timed]
    parts = [
        aligned([[heading for heading, _ in shown.values()], *cells], left=(0, 1, 3)) if timed else [],
        [f"FAILED        {m.case}, {m.candidate}: {m.failure}" for m in results.measurements if m.failure],
        [verdict(target, judged) for target in results.targets],
        [f"- {note}" for note in (LEGEND, *results.notes)],
    ]
    return "\n\n".join("\n".join(part) for part in parts if part)


def write_csv(path: Path, rows: list[Row]) -> None:
    write_table(path, list(rows[0] if rows else COLUMNS), (row.values() for row in rows))


@own_style()
def write_plot(stem: Path, measurements: list[Measurement], title: str) -> None:
    """A bar for each measurement: its speed over the fastest peer's, or else over the first of its case."""
    if not (timed := [m for m in measurements if not m.failure]):
        return
    ratios = []
    for m in timed:
        base = fastest(timed, m.against or m.case) or next(one for one in timed if one.case == m.case)
        ratios.append(m.work / np.quantile(m.seconds, [1, 0.5, 0]) / base.rate)
    low, median, high = np.transpose(ratios)
    figure = new_figure(1.2 + 0.2 * len(timed))
    axes, colours = figure.subplots(), [THEIRS if m.peer else OURS for m in timed]
    names = [f"{m.case}: {m.candidate}" for m in timed]
    bars = axes.barh(names, median, xerr=[median - low, high - median], color=colours)
    axes.bar_label(bars, fmt="{:.2f}x", padding=3, fontsize=7)
    if high.max() > 20:  # or one large lead would flatten all other bars
        axes.set_xscale("symlog", linthresh=1)
        axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color=GREY, linewidth=0.6, zorder=0)
    axes.set(xmargin=0.1, ylim=(len(timed), -1))
    axes.tick_params(labelsize=7)
    axes.set_xlabel("speed over the fastest peer, or else the first; lines span the rounds", fontsize=8)
    figure.suptitle(title, fontsize=9)
    save_figure(figure, stem)
