"""A run's metrics as results.csv and as a table of means and deviations."""

import csv
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from endoshot.engine.metrics import EVERY_GROUP, EVERY_METRIC, stacked_values
from endoshot.engine.run.folder import RESULTS, VALIDATION, Run
from endoshot.engine.run.measured import CONSTANT, Measurer
from endoshot.engine.run.pooling import trained_parts
from endoshot.engine.run.replicate import Metrics
from endoshot.engine.run.validation import choose_variant, losers, validation_metrics
from endoshot.engine.text_tables import aligned
from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.tables.csv_io import write_table

COLUMNS = ("variant", "replicate", "group", "metric", "value")
UNDEFINED = stacked_values({})


def stored_results(run: Run) -> bytes:
    return path.read_bytes() if (path := run.folder / RESULTS).exists() else b""


def require_scores(run: Run) -> None:
    """Of each variant that has results, which are the last copy once its replicates have been deleted."""
    parts = list(trained_parts(run).values())
    for holder in (*parts, run):  # a part's results also tell who won its sweeps
        rows = csv.reader(stored_results(holder).decode(errors="replace").splitlines())
        measured = {row[0] for row in rows if row and row[-1]} & holder.record.variants.keys()
        names = sorted(measured.difference(holder.record.replaced))
        for name, part in product(names, parts if holder.record.parts else [holder]):
            own = name if part is holder else choose_variant(part, name)
            if not part.finished(own) and len(part.ended(own)) < part.record.variants[own].replicates:
                raise InputError(
                    f"{part.folder} has lost all scores of {name}, or their replicates' files were altered, so a new "
                    f"report would erase its results. Put them back, repeat the command that trained {name}, or "
                    f"delete {holder.folder / RESULTS} and run `endoshot report`"
                )


def write_results(measurer: Measurer, done: Callable[[], object] = lambda: None) -> None:
    """results.csv, and validation.csv in the same form if any replicate has kept its validation metrics."""
    run, tested, validated = measurer.run, [], []
    for variant in (*run.record.variants, *run.other_methods()):
        ended = run.ended(variant)
        measured, _ = measurer.replicates(variant, ended, done)
        for number in ended:
            tested += _rows(variant, number, measured[number].values if number in measured else UNDEFINED)
        for number in measured:
            if metrics := validation_metrics(run.replicate(variant, number)):
                values = _validation_values(metrics, run.classes(variant).groups)
                validated += [row for row in _rows(variant, number, values) if row[2] != "s2"]
    write_table(run.folder / RESULTS, COLUMNS, tested)
    if validated:
        write_table(run.folder / VALIDATION, COLUMNS, validated)


def _rows(variant: str, number: int, values: np.ndarray) -> list[tuple[str, int, str, str, float]]:
    return [
        (variant, number, EVERY_GROUP[g], EVERY_METRIC[m], float(v)) for (g, m), v in np.ndenumerate(values)
    ]


def _validation_values(metrics: Metrics, groups: Sequence[str]) -> np.ndarray:
    """Without the 100 % that format 2 stored for a group of one class."""
    values = stacked_values(metrics)
    if single := [group for group in ("seen", "s1") if groups.count(group) == 1]:
        rows = np.isin(EVERY_GROUP, [*single, "harmonic"])
        values[np.ix_(rows, np.isin(EVERY_METRIC, ["accuracy", "macro_f1"]))] = np.nan
    return values


def summary(run: Run) -> str:
    """Mean and sample deviation over each variant's finished replicates, in percent."""
    lines, withheld, measurer = [], losers(run), Measurer(run)
    for variant, record in run.record.variants.items():
        ended = run.ended(variant)
        measured, _ = measurer.replicates(variant, ended)
        what = withheld.get(variant, "mean +- deviation over them, in %")
        lines.append(f"{variant}: {len(measured)} of {record.replicates} replicates; {what}")
        if measured and variant not in withheld:
            lines += _table(np.stack([one.values for one in measured.values()], -1) * 100)
        lines += [f"  replicate {i} failed: {one.failure}" for i, one in ended.items() if one.failure]
        if constant := [i for i, one in measured.items() if one.is_constant]:
            lines.append(f"  warning: replicate {listed(constant)} {CONSTANT}")
    return "\n".join(lines)


def _table(values: np.ndarray) -> list[str]:
    """Of `[EVERY_GROUP, EVERY_METRIC, replicates]`, without the groups and metrics that have no figure at all."""
    groups, metrics = (np.flatnonzero(~np.isnan(values).all((other, 2))) for other in (1, 0))
    rows = [[f"  {EVERY_GROUP[g]}", *(_cell(values[g, m]) for m in metrics)] for g in groups]
    return aligned([["", *(EVERY_METRIC[m] for m in metrics)], *rows], least=len("00.0 +- 00.0"))


def _cell(values: np.ndarray) -> str:
    if np.isnan(values).any():
        return "undefined"
    return f"{values.mean():.1f}" + (f" +- {values.std(ddof=1):4.1f}" if len(values) > 1 else "")
