"""A run's metrics as results.csv and as a table of means and deviations."""

import functools
from collections.abc import Callable

import numpy as np

from endoshot.engine.metrics import ALL_GROUPS, EVERY_GROUP, EVERY_METRIC, METRICS
from endoshot.engine.run.folder import RESULTS, TEST_FRAMES, VALIDATION, Outcome, Run
from endoshot.engine.run.measured import Measurer
from endoshot.engine.run.validation import losers, validation_metrics
from endoshot.engine.text_tables import aligned
from endoshot.loaders.table import write_table

COLUMNS = ("variant", "replicate", "group", "metric", "value")


def outcome_values(outcome: Outcome, measured: np.ndarray | None = None) -> np.ndarray:
    """`[EVERY_GROUP, EVERY_METRIC]`, NaN where undefined. What the outcome does not hold comes from `measured`."""
    values = np.full((len(EVERY_GROUP), len(EVERY_METRIC)), np.nan) if measured is None else measured.copy()
    for (g, m), value in np.ndenumerate(values):
        stored = outcome.metrics.get(EVERY_GROUP[g], {}).get(EVERY_METRIC[m], value)
        values[g, m] = np.nan if stored is None else stored
    return values


def every_value(
    run: Run, variant: str, measurer: Callable[[], Measurer] | None = None
) -> dict[int, np.ndarray]:
    """`outcome_values` by replicate. Those of the first release gain the later metrics from their scores."""
    outcomes, measured = run.outcomes(variant), {}
    finished = [number for number, outcome in outcomes.items() if outcome.failure is None]
    if (
        any("all" not in outcomes[number].metrics for number in finished)
        and (run.folder / TEST_FRAMES).exists()
    ):
        found, _ = (measurer() if measurer else Measurer(run)).replicates(variant, finished)
        measured = {number: one.values for number, one in zip(finished, found, strict=True)}
    return {number: outcome_values(outcome, measured.get(number)) for number, outcome in outcomes.items()}


def metric_values(run: Run, variant: str) -> dict[int, np.ndarray]:
    """`[ALL_GROUPS, METRICS]` by replicate."""
    return {
        i: outcome_values(one)[: len(ALL_GROUPS), : len(METRICS)] for i, one in run.outcomes(variant).items()
    }


def write_results(run: Run) -> None:
    """results.csv, and validation.csv in the same form if any replicate has kept its validation metrics."""
    measurer = functools.cache(lambda: Measurer(run))
    rows = [
        (variant, replicate, EVERY_GROUP[g], EVERY_METRIC[m], float(value))
        for variant in (*run.record.variants, *run.other_methods())
        for replicate, values in every_value(run, variant, measurer).items()
        for (g, m), value in np.ndenumerate(values)
    ]
    write_table(run.folder / RESULTS, COLUMNS, rows)
    validated = [
        (variant, replicate, group, metric, value)
        for variant in run.record.variants
        for replicate in run.finished(variant)
        for group, values in (validation_metrics(run.replicate(variant, replicate)) or {}).items()
        for metric, value in values.items()
        if group != "s2"
    ]
    if validated:
        write_table(run.folder / VALIDATION, COLUMNS, validated)


def summary(run: Run) -> str:
    """Mean and sample deviation over each variant's finished replicates, in percent."""
    lines, withheld = [], losers(run)
    for variant, record in run.record.variants.items():
        finished = run.finished(variant)
        what = "it lost its sweep on validation" if variant in withheld else "mean +- deviation, in %"
        lines.append(f"{variant}: {len(finished)} of {record.replicates} replicates; {what}")
        if finished and variant not in withheld:
            values = every_value(run, variant)
            table = np.stack([values[i] for i in finished], -1) * 100
            rows = [[f"  {group}", *map(_cell, row)] for group, row in zip(EVERY_GROUP, table, strict=True)]
            lines += aligned([["", *EVERY_METRIC], *rows], least=len("00.0 +- 00.0"))
        lines += [
            f"  replicate {i} failed: {o.failure}" for i, o in run.outcomes(variant).items() if o.failure
        ]
    return "\n".join(lines)


def _cell(values: np.ndarray) -> str:
    if np.isnan(values).any():
        return "undefined"
    return f"{values.mean():.1f}" + (f" +- {values.std(ddof=1):4.1f}" if len(values) > 1 else "")
