"""The tables with a row for each class: support, AUROC and F1."""

import numpy as np

from endoshot.engine.report.data import ReportData, by_grouping
from endoshot.engine.report.tables.by_group import MEANS_NOTE
from endoshot.engine.report.tables.layout import (
    Cell,
    Row,
    Table,
    estimate_cell,
    estimate_record,
    percent_cell,
)
from endoshot.engine.report.wording import in_a_row
from endoshot.loaders.tables.frames import video_name

TITLES = {
    "auroc": (
        "AUROC per class",
        "It is undefined without test frames that show the class and others that do not.",
    ),
    "f1": (
        "F1 per class",
        "The picks are the top-k within the class's group. It is undefined where they are right for any scores.",
    ),
    "ap": ("Average precision per class", "It is undefined for a class that is in no test frame."),
}


def class_table(metric: str, data: ReportData) -> Table | None:
    """`metric` is a key of CLASS_METRICS. Variants that group the classes alike share a block of rows."""
    if not data.scored or (metric == "f1" and data.pooling.is_rotated):
        return None
    title, remark = TITLES[metric]
    names = [variant.title for variant in data.scored]
    note = f"{MEANS_NOTE} Support is the number of test frames that show the class. {remark}"
    if metric != "f1" and data.pooling.folds is not None:
        note += " It is taken within each fold, and averaged over the folds that define it."
    table = Table(title, note, ["Class", "Group", "Support", "Chance", *names], shared=3)
    support = data.frames.labels.sum(0).tolist()
    for alike in (blocks := by_grouping(data.scored)):
        if len(blocks) > 1:
            table.rows.append(Row(f"As grouped in {in_a_row([v.title for v in alike])}", kind="heading"))
        classes, estimates = alike[0].record.classes, {v: v.class_estimates(metric) for v in alike}
        for c, (name, group) in enumerate(zip(classes.names, classes.groups, strict=True)):
            results = {variant: own[c] for variant, own in estimates.items()}
            chance = (
                None if results[alike[0]].mean is None else float(alike[0].chance.class_levels[metric][c])
            )
            cells = [Cell(group), Cell(f"{support[c]:,}"), percent_cell(chance)]
            cells += [estimate_cell(results[v]) if v in results else Cell("") for v in data.scored]
            table.rows.append(Row(name, tuple(cells)))
            table.records += [
                {"variant": variant.name, "class": name, "group": group, "support": support[c]}
                | estimate_record(result, chance=chance)
                for variant, result in results.items()
            ]
    return table


def video_records(data: ReportData) -> list[dict[str, object]]:
    """The mean over replicates of each class's average precision, in each video that shows it."""
    if data.videos is None:
        return []
    records: list[dict[str, object]] = []
    videos = [video_name(data.frames, row) for row in np.unique(data.videos, return_index=True)[1].tolist()]
    for variant in data.scored:
        means = np.mean([one.video_ap for one in variant.measured.values()], 0)
        names = variant.record.classes.names
        records += [
            {"variant": variant.name, "video": videos[v], "class": names[c], "mean": float(means[v, c])}
            for v, c in np.argwhere(~np.isnan(means)).tolist()
        ]
    return records
