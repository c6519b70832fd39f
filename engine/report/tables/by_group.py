"""The tables with a column for each group: all means, the differences, and the paper's Tables 1 to 3."""

from dataclasses import replace

from endoshot.engine.report.chance import Verdict
from endoshot.engine.report.comparisons import PAPER_TABLES, Comparison
from endoshot.engine.report.data import ReportData, Results, by_grouping
from endoshot.engine.report.statistics import CONFIDENCE, FEW_VIDEOS, Estimate
from endoshot.engine.report.tables.layout import (
    Cell,
    Row,
    Table,
    estimate_cell,
    estimate_record,
    percent_cell,
)
from endoshot.engine.report.wording import METRIC_TITLES, MINUS, p_value, percent
from endoshot.loaders.common.errors import listed

MARKS = {
    Verdict.UNCLEAR: "†",
    Verdict.PRIOR_BASELINE: "‡",
    Verdict.BELOW: "↓",
    Verdict.PARTIAL: "*",
    Verdict.FORCED: "§",
}
CHANCE_FIGURES = ("level", "null_range", "prior_baseline")
NUMBERED_TABLE_METRICS = ("auroc", "accuracy")
GAIN_METRICS = ("auroc", "map")
INTERVALS = (
    "Brackets hold the 95 % interval of the mean, over test videos and replicates together; it needs "
    f"{FEW_VIDEOS} videos that show the classes."
)
SPREAD_NOTE = "Mean ± deviation over replicates, in percent."
MEANS_NOTE = f"{SPREAD_NOTE} {INTERVALS}"
RANGE_NOTE = (
    "Shifted in time against the labels, a variant's scores land within its chance range "
    "at least 95 times in 100."
)


def means_table(data: ReportData) -> Table | None:
    if not data.scored:
        return None
    table = Table("All methods and metrics", "", ["Method", "n", *data.columns], shared=1)
    for metric in data.metrics:
        block = table if metric in data.taken_metrics else replace(table, rows=[])
        block.rows.append(Row(METRIC_TITLES[metric], kind="heading"))
        for alike in by_grouping(data.scored):
            for variant in alike:
                _add_means(block, variant, metric)
            _add_chance(block, alike[0], metric)
    table.note = f"{MEANS_NOTE} {RANGE_NOTE}{marks_key(table)}"
    return table


def paper_table(number: int, data: ReportData, comparisons: list[Comparison]) -> Table | None:
    own = [one for one in comparisons if one.table == number]
    if not own:
        return None
    table = Table(
        data.numbered(f"Table {number}", PAPER_TABLES[number][0]),
        "",
        ["Method", "n", *data.columns],
        shared=1,
    )
    variants = [variant for one in own for variant in (one.first, one.second)]
    alike = len(by_grouping(variants)) == 1
    for metric in NUMBERED_TABLE_METRICS:
        table.rows.append(Row(METRIC_TITLES[metric], kind="heading"))
        for one in own:
            for variant in (one.first, one.second):
                _add_means(table, variant, metric)
                if not alike:
                    _add_chance(table, variant, metric)
            _add_difference(table, "difference", one, metric, "difference")
        if alike:
            _add_chance(table, variants[0], metric)
    table.note = f"{MEANS_NOTE} A difference is the second row minus the first. {family_note(comparisons)}"
    table.note += "".join(f" {doubt}." for one in own for doubt in one.doubts())
    table.note += f" {RANGE_NOTE}{marks_key(table)}"
    return table


def differences_table(data: ReportData, comparisons: list[Comparison]) -> Table | None:
    if not comparisons:
        return None
    note = f"Mean ± deviation of the difference over replicates, in points. {INTERVALS} {family_note(comparisons)}"
    table = Table("Differences between methods", note, ["Metric", "n", *data.columns], shared=1)
    for one in comparisons:
        test = "paired by video and replicate" if one.paired else "paired by video only"
        changed = f"differ in {listed(one.changed)}; " if one.changed else ""
        table.rows.append(
            Row(f"{one.second.title} {MINUS} {one.first.title} ({changed}{test})", kind="heading")
        )
        for metric in data.metrics:
            block = table if metric in data.taken_metrics else replace(table, rows=[])
            _add_difference(block, METRIC_TITLES[metric], one, metric, "value")
    return _with_zero_row(table)


def gains_table(data: ReportData, gains: list[Comparison]) -> Table | None:
    if not gains:
        return None
    note = f"Each method minus its untrained backbone on the same text, in points. {INTERVALS} {family_note(gains)}"
    table = Table("Gain over the untrained model", note, ["Method", "n", *data.columns], shared=1)
    for metric in GAIN_METRICS:
        table.rows.append(Row(METRIC_TITLES[metric], kind="heading"))
        for one in gains:
            _add_difference(table, one.second.title, one, metric, "value")
    return _with_zero_row(table)


def _with_zero_row(table: Table) -> Table:
    table.rows.append(Row("chance level", (Cell(""), *(percent_cell(0) for _ in table.header[2:])), "chance"))
    return table


def difference_cell(comparison: Comparison, group: str, metric: str) -> Cell:
    difference = comparison.differences.get((group, metric))
    if difference is None:
        return Cell("not compared", below=("other classes",))
    if not comparison.first.has(group):
        return Cell("no classes")
    cell, p = estimate_cell(difference, signed=True), comparison.adjusted.get((group, metric))
    if difference.mean is None:
        return cell
    test = "no test" if p is None else p_value(p)
    return cell._replace(below=(*cell.below, test), strong=p is not None and p < 1 - CONFIDENCE)


def _add_difference(table: Table, label: str, comparison: Comparison, metric: str, kind: str) -> None:
    first, second = comparison.first, comparison.second
    test = "paired" if comparison.paired else "welch"
    sizes = ", ".join(str(len(one.finished)) for one in (first, second) if not one.is_untrained)
    cells = [Cell(str(len(comparison.pairs)) if comparison.paired else sizes)]
    for group in table.header[2:]:
        cells.append(difference_cell(comparison, group, metric))
        difference = comparison.differences.get((group, metric), Estimate())
        adjusted = comparison.adjusted.get((group, metric))
        table.records.append(
            {"variant": second.name, "minus": first.name, "group": group, "metric": metric}
            | estimate_record(difference, test=test, p=difference.p, p_holm=adjusted)
            | {"videos_p": difference.p, "videos_p_holm": adjusted}
        )
    table.rows.append(Row(label, tuple(cells), kind))


def _add_means(table: Table, variant: Results, metric: str) -> None:
    cells = [Cell(str(len(variant.finished)))]
    for group in table.header[2:]:
        result, verdict = variant.estimate(group, metric), variant.verdict(group, metric)
        cell = estimate_cell(result)._replace(mark=MARKS.get(verdict, ""))
        level, reach, prior = (variant.chance_of(group, metric, kind) for kind in CHANCE_FIGURES)
        if level is not None and reach is not None:
            span = f"chance [{percent(max(0, level - reach))}, {percent(min(1, level + reach))}]"
            cell = cell._replace(below=(*cell.below, span))
        cells.append(cell if variant.has(group) else Cell("no classes"))
        table.records.append(
            {"variant": variant.name, "group": group, "metric": metric}
            | estimate_record(result, chance=level, luck=reach, fixed_ranking=prior, verdict=verdict)
        )
    table.rows.append(Row(variant.title, tuple(cells)))


def _add_chance(table: Table, variant: Results, metric: str) -> None:
    for label, kind in (("chance level", "level"), ("fixed ranking", "prior_baseline")):
        cells = [percent_cell(variant.chance_of(group, metric, kind)) for group in table.header[2:]]
        if any(cell.text for cell in cells):
            table.rows.append(Row(label, (Cell(""), *cells), "chance"))


def family_note(comparisons: list[Comparison]) -> str:
    if not any(one.adjusted for one in comparisons):
        return f"No difference can be tested: that takes {FEW_VIDEOS} test videos, and some spread."
    tables = {one.table for one in comparisons}
    family = "one of the paper's tables, or of the other differences" if len(tables) > 1 else "one table"
    return (
        "The p-values cover videos and replicates, are two-sided, and are Holm-corrected within one metric of "
        f"{family}. Bold is p < 0.05. The intervals are not corrected."
    )


def marks_key(table: Table) -> str:
    used = {cell.mark for row in table.rows for cell in row.cells}
    return "".join(f" {mark} {verdict.capitalize()}." for verdict, mark in MARKS.items() if mark in used)
