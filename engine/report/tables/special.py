"""The compact table for a paper, and the tables of decisions, sweeps and parts."""

import functools
from collections.abc import Sequence

import numpy as np

from endoshot.engine.metrics import GroundTruth, every_membership, place
from endoshot.engine.metrics.decisions import FALSE_ALARMS, always_f1
from endoshot.engine.report.chance import chance_levels
from endoshot.engine.report.data import ReportData, Results, by_grouping
from endoshot.engine.report.statistics import estimate
from endoshot.engine.report.tables.by_group import MARKS, SPREAD_NOTE, marks_key
from endoshot.engine.report.tables.layout import Cell, Row, Table, percent_cell, spread_cell, spread_record
from endoshot.engine.report.wording import METRIC_TITLES, percent, spread
from endoshot.engine.run.measured import Measurer
from endoshot.engine.run.pooling import open_parts
from endoshot.engine.run.validation import RANKED_BY, choose_variant, ranked_sweeps, sweep_ties
from endoshot.loaders.common.errors import listed
from endoshot.loaders.tables.classes import GROUPS

SWEEP_COLUMNS = (RANKED_BY, ("seen", "auroc"), ("s1", "auroc"), ("all", "map"), ("all", "macro_f1"))


def _title(group: str, metric: str) -> str:
    return METRIC_TITLES[metric] if group == "all" else f"{METRIC_TITLES[metric]} {group}"


def _columns(groups: list[str]) -> list[tuple[str, str]]:
    return [*((group, "auroc") for group in groups), ("all", "map"), ("all", "video_map")]


def _chance_row(levels: np.ndarray, columns: Sequence[tuple[str, str]], *before: Cell) -> Row:
    """`levels` is `[EVERY_GROUP, EVERY_METRIC]`, or a stack of those to average."""
    cells = (percent_cell(estimate(levels[..., *place(*column)].ravel()).mean) for column in columns)
    return Row("chance level", (*before, *cells), "chance")


def compact_table(data: ReportData) -> Table | None:
    columns = [one for one in _columns(data.groups) if any(v.estimate(*one).n for v in data.scored)]
    if not columns:
        return None
    titles = [_title(g if g == "all" else data.group_title(g), m) for g, m in columns]
    table = Table("Methods against metrics", "", ["Method", *titles])
    for alike in (blocks := by_grouping(data.scored)):
        if len(blocks) > 1:
            unseen = [f"{g}: {listed(own)}" for g in ("s1", "s2") if (own := alike[0].members(g))]
            table.rows.append(Row("; ".join(unseen) or "Every class seen", kind="heading"))
        for variant in alike:
            table.rows.append(
                Row(variant.title, tuple(_compact_cell(variant, *column) for column in columns))
            )
            results = {f"{m}_{g}": variant.estimate(g, m) for g, m in columns}
            means = {name: one.mean for name, one in results.items()}
            ends = {
                f"{name}_{end}": getattr(one, end) for name, one in results.items() for end in ("low", "high")
            }
            table.records.append({"method": variant.name} | means | {"title": variant.title} | ends)
        table.rows.append(_chance_row(alike[0].chance.level, columns))
    cells = (cell for row in table.rows if row.kind == "value" for cell in row.cells)
    shown = {cell.spread[:1] for cell in cells if cell.text != "undefined"}
    table.note = "Means over replicates, in percent; mAP is over all classes."
    if "[" in shown:
        table.note += " Brackets hold the 95 % interval over videos and replicates."
    if shown - {"["}:
        table.note += " Where there is no interval, ± is the deviation over replicates."
    table.note += marks_key(table)
    return table


def _compact_cell(variant: Results, group: str, metric: str) -> Cell:
    result = variant.estimate(group, metric)
    if result.mean is None:
        return Cell("undefined")
    low, high = result.low, result.high
    reach = spread(result) if low is None or high is None else f"[{low * 100:.0f}, {high * 100:.0f}]"
    return Cell(percent(result.mean), reach, mark=MARKS.get(variant.verdict(group, metric), ""))


def decisions_table(data: ReportData) -> Table | None:
    variants = [variant for variant in data.scored if len(variant.decided_f1)]
    if not variants:
        return None
    groups = [group for group in data.columns if group != "harmonic"]
    note = (
        f"{SPREAD_NOTE} Macro-F1 of deciding on each class alone, without knowing how many a frame shows. A class's "
        "threshold has the best F1 on the validation frames; for a class that those lack, "
        f"{100 * FALSE_ALARMS:.0f} % of them reach it. There is no "
        "interval, as the decisions are not counted by video."
    )
    title = "F1 at thresholds chosen on validation"
    if data.run.record.is_evaluation:
        title = "F1 at the model's thresholds"
        note += (
            " Added and reworded classes share one threshold, taken from other classes. Thresholds that were given, "
            "or come from examples, are listed among the notices."
        )
    table = Table(title, note, ["Method", "n", *groups])
    levels = always_f1(data.frames.labels)
    for variant in variants:
        members = every_membership(variant.record.classes.groups) & (levels > 0)
        cells, always = [Cell(str(len(variant.decided_f1)))], [Cell("")]
        for group in groups:
            own = members[(*GROUPS, "all").index(group)]
            result = estimate(variant.decided_f1[:, own].mean(1) if own.any() else np.empty(0))
            level = float(levels[own].mean()) if own.any() else None
            cells.append(spread_cell(result))
            always.append(percent_cell(level))
            table.records.append(
                {"variant": variant.name, "group": group} | spread_record(result) | {"always_present": level}
            )
        table.rows.append(Row(variant.title, tuple(cells)))
        following = variants[variants.index(variant) + 1 :][:1]
        if not following or following[0].record.classes.groups != variant.record.classes.groups:
            table.rows.append(Row("always saying present", tuple(always), "chance"))
    return table


def sweeps_table(data: ReportData) -> Table | None:
    sweeps = ranked_sweeps(data.run)
    if not sweeps:
        return None
    note = (
        f"{SPREAD_NOTE} These are validation figures, over the seen and s1 classes; the first column ranks. They "
        "made the choice, so they get no interval."
    )
    note += "".join(f" {listed(tie)} tie, and the earliest stands." for tie in sweep_ties(data.run))
    if data.withheld:
        note += " Test figures are given for each winner alone; report --all-variants gives the others'."
    table = Table(
        "Sweeps, ranked on validation", note, ["Variant", "n", *(_title(*one) for one in SWEEP_COLUMNS)]
    )
    for sweep, ranked in sweeps.items():
        table.rows.append(Row(sweep, kind="heading"))
        for rank, candidate in enumerate(ranked, 1):
            results = {column: estimate(candidate.sample(*column)) for column in SWEEP_COLUMNS}
            cells = [spread_cell(result)._replace(strong=rank == 1) for result in results.values()]
            table.rows.append(Row(candidate.name, (Cell(str(len(candidate.metrics))), *cells)))
            table.records += [
                {"sweep": sweep, "rank": rank, "variant": candidate.name, "group": group, "metric": metric}
                | spread_record(result)
                for (group, metric), result in results.items()
            ]
        if ranked[0].metrics:
            frames, groups = (
                data.run.validation_frames(ranked[0].name),
                np.array(data.run.classes(ranked[0].name).groups),
            )
            truth = GroundTruth(frames.labels[:, groups != "s2"], groups[groups != "s2"].tolist())
            table.rows.append(_chance_row(chance_levels(truth), SWEEP_COLUMNS, Cell("")))
    return table


def parts_table(data: ReportData) -> Table | None:
    parts, pool = open_parts(data.run), data.run.record.parts
    variants = [variant for variant in data.variants if variant.finished]
    if pool is None or not variants:
        return None
    columns = _columns([*GROUPS, "harmonic"] if pool.kind == "rotations" else data.groups)
    names = variants[0].record.classes.names
    note = f"{SPREAD_NOTE} The chance level is the mean over the {pool.kind}."
    if pool.kind == "rotations":
        note += " In the row of the mean, the deviation is over the turns."
    table = Table(f"The {pool.kind} one by one", note, ["Part", *(_title(*column) for column in columns)])
    measurers = {folder: Measurer(part) for folder, part in parts.items()}
    levels_of = functools.cache(chance_levels)
    for variant in variants:
        table.rows.append(Row(variant.title, kind="heading"))
        rows, levels = {}, []
        for turn, (folder, part) in enumerate(parts.items()):
            own = choose_variant(part, variant.name)
            pooled = {i: outcome for i, outcome in part.ended(own).items() if i in variant.finished}
            measured = measurers[folder].replicates(own, pooled)[0].values()
            levels.append(levels_of(measurers[folder].truth(own)))
            label = f"{folder} ({names[turn]})" if pool.kind == "rotations" else folder
            rows[label] = [estimate(np.array([one.values[place(*c)] for one in measured])) for c in columns]
        if pool.kind == "rotations":  # the mean over folds is the main result, which takes it class by class
            rows["mean"] = [
                estimate(np.array([one.mean for one in column], float))
                for column in zip(*rows.values(), strict=True)
            ]
        for label, results in rows.items():
            table.rows.append(Row(label, tuple(map(spread_cell, results))))
            table.records += [
                {"variant": variant.name, "part": label, "group": g, "metric": m}
                | {"mean": one.mean, "deviation": one.std}
                for (g, m), one in zip(columns, results, strict=True)
            ]
        table.rows.append(_chance_row(np.stack(levels), columns))
    return table
