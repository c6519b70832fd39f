"""Which class is taken for which, and the frames on which each class's scores are most wrong.

A class is *called* in its best-scored frames of each fold, as many as truly show it. That needs no threshold, and
compares no two classes' or models' scores.
"""

from typing import NamedTuple

import numpy as np

from endoshot.engine.report.data import ReportData, Results
from endoshot.engine.report.tables.layout import Cell, Row, Table

WORST = 2  # misses of a class, and as many false alarms
CALLED = "A class is called in its best-scored frames, as many as truly show it, by the mean score over replicates."


class Calls(NamedTuple):
    called: np.ndarray
    """bool `[frames, classes]`"""
    places: np.ndarray
    """The share of its fold's frames that score higher."""


def find_calls(data: ReportData, method: Results) -> Calls:
    truth = data.frames.labels
    calls = Calls(np.zeros(truth.shape, bool), np.zeros(truth.shape, np.float32))
    for rows in data.fold_rows:
        for c in data.pictured_classes:
            scores, support = method.mean_scores[rows, c], truth[rows, c].sum()
            order = np.argsort(-scores)
            ranked = -scores[order]
            higher, no_lower = ranked.searchsorted(ranked), ranked.searchsorted(ranked, "right")
            # Equal scores are all called or none, whichever comes closer to the support.
            calls.called[rows[order], c] = higher + no_lower <= 2 * support
            calls.places[rows[order], c] = higher / len(rows)
    return calls


def worst_frames(data: ReportData, calls: Calls, c: int) -> dict[str, list[int]]:
    """Each from another video, as neighbouring frames are alike."""
    present, called = data.frames.labels[:, c], calls.called[:, c]
    found = {}
    for kind, wrong, sign in (("miss", present & ~called, -1), ("false alarm", called & ~present, 1)):
        rows = np.flatnonzero(wrong)
        rows = rows[np.argsort(sign * calls.places[rows, c], kind="stable")]
        if data.videos is not None:
            rows = rows[np.sort(np.unique(data.videos[rows], return_index=True)[1])]
        found[kind] = rows[:WORST].tolist()
    return found


def confusion_table(data: ReportData, method: Results, calls: Calls) -> Table | None:
    shown, names = data.pictured_classes, method.record.classes.names
    if len(shown) < 2:
        return None
    note = (
        f"{method.title}. Of the frames that show the row's class and not the column's, the percentage in which the "
        f"column's is called. {CALLED} The diagonal, in brackets, is the recall. Bold is over twice the chance level, "
        "which is the share of all frames. Classes that occur together also raise a figure."
    )
    if data.pooling.folds is not None:
        note += (
            " With folds, chance differs by cell: the last row has the recall's, and the CSV file all others."
        )
    table = Table("Which class is taken for which", note, ["Shown", *map(str, range(1, len(shown) + 1))])
    truth, called = data.frames.labels[:, shown], calls.called[:, shown]
    by_chance, recall_by_chance = np.zeros(called.shape), []
    for rows in data.fold_rows:
        by_chance[rows] = called[rows].mean(0)
    for a, own in enumerate(truth.T):
        counted = ~truth[own] | (np.arange(len(shown)) == a)
        chance, cells = (counted * by_chance[own]).sum(0) / np.maximum(counted.sum(0), 1), []
        recall_by_chance.append(chance[a])
        for b, (frames, taken) in enumerate(zip(counted.sum(0), (counted & called[own]).sum(0), strict=True)):
            share = float(taken / frames) if frames else None
            text = "" if share is None else f"{100 * share:.0f}"
            cells.append(Cell(f"({text})") if a == b else Cell(text, strong=taken > 2 * chance[b] * frames))
            table.records.append(
                {"variant": method.name, "shown": names[shown[a]], "called": names[shown[b]]}
                | {"frames": int(frames), "share": share, "chance": float(chance[b])}
            )
        table.rows.append(Row(f"{a + 1} {names[shown[a]]}", tuple(cells)))
    table.rows.append(
        Row("chance level", tuple(Cell(f"{100 * one:.0f}") for one in recall_by_chance), "chance")
    )
    return table
