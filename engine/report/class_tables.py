"""The tables with a row for each class: support, AUROC and F1."""

from endoshot.engine.report.evidence import Evidence, Results, by_grouping
from endoshot.engine.report.group_tables import MEANS_NOTE
from endoshot.engine.report.statistics import estimate
from endoshot.engine.report.table import Cell, Row, Table, estimate_cell, estimate_record
from endoshot.engine.report.wording import listed, percent

CLASS_METRICS = {
    "auroc": ("AUROC per class", "It is undefined for a class that is in no test frame, or in all."),
    "f1": ("F1 per class", "The picks are the top-k within the class's group."),
}


def class_table(metric: str, evidence: Evidence) -> Table | None:
    """`metric` is a key of CLASS_METRICS. Variants that group the classes alike share a block of rows."""
    if evidence.frames is None or not evidence.scored:
        return None
    title, remark = CLASS_METRICS[metric]
    names = [variant.name for variant in evidence.scored]
    note = f"{MEANS_NOTE} Support is the number of test frames that show the class. {remark}"
    table = Table(title, note, ["Class", "Group", "Support", "Chance", *names])
    support = evidence.frames.labels.sum(0).tolist()
    for alike in (blocks := by_grouping(evidence.scored)):
        if len(blocks) > 1:
            table.rows.append(Row(f"As grouped in {listed(v.name for v in alike)}", kind="heading"))
        classes = alike[0].record.classes
        for c, (name, group) in enumerate(zip(classes.names, classes.groups, strict=True)):
            results = {v: estimate((v.class_auroc if metric == "auroc" else v.class_f1)[:, c]) for v in alike}
            chance = None if results[alike[0]].mean is None else _chance(alike[0], metric, c)
            cells = [Cell(group), Cell(f"{support[c]:,}"), Cell("" if chance is None else percent(chance))]
            cells += [estimate_cell(results[v]) if v in results else Cell("") for v in evidence.scored]
            table.rows.append(Row(name, tuple(cells)))
            table.records += [
                {"variant": variant.name, "class": name, "group": group, "support": support[c]}
                | estimate_record(result)
                | {"chance": chance}
                for variant, result in results.items()
            ]
    return table


def _chance(variant: Results, metric: str, column: int) -> float:
    assert variant.chance is not None
    return 0.5 if metric == "auroc" else float(variant.chance.class_f1[column])
