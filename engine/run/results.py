"""A run's metrics as results.csv and as a table of means and deviations."""

import numpy as np

from endoshot.engine.metrics import ALL_GROUPS, METRICS
from endoshot.engine.run.folder import RESULTS, Outcome, Run
from endoshot.engine.text_tables import aligned
from endoshot.loaders.table import write_table


def outcome_values(outcome: Outcome) -> np.ndarray:
    """`[ALL_GROUPS, METRICS]`, NaN where undefined and throughout for a failed replicate."""
    return np.array([[outcome.metrics.get(g, {}).get(m) for m in METRICS] for g in ALL_GROUPS], float)


def named_values(values: np.ndarray) -> dict[str, dict[str, float | None]]:
    """`[ALL_GROUPS, METRICS]` as an outcome holds them."""
    return {
        group: {m: None if np.isnan(value) else value for m, value in zip(METRICS, row, strict=True)}
        for group, row in zip(ALL_GROUPS, values.tolist(), strict=True)
    }


def metric_values(run: Run, variant: str) -> dict[int, np.ndarray]:
    """`outcome_values` by replicate."""
    return {replicate: outcome_values(outcome) for replicate, outcome in run.outcomes(variant).items()}


def write_results(run: Run) -> None:
    rows = [
        (variant, replicate, group, metric, float(values[g, m]))
        for variant in run.record.variants
        for replicate, values in metric_values(run, variant).items()
        for g, group in enumerate(ALL_GROUPS)
        for m, metric in enumerate(METRICS)
    ]
    write_table(run.folder / RESULTS, ("variant", "replicate", "group", "metric", "value"), rows)


def summary(run: Run) -> str:
    """Mean and sample deviation over each variant's finished replicates, in percent."""
    lines = []
    for variant, record in run.record.variants.items():
        values, finished = metric_values(run, variant), run.finished(variant)
        lines.append(f"{variant}: {len(finished)} of {record.replicates} replicates; mean +- deviation, in %")
        if finished:
            table = np.stack([values[i] for i in finished], -1) * 100
            rows = [[f"  {group}", *map(_cell, row)] for group, row in zip(ALL_GROUPS, table, strict=True)]
            lines += aligned([["", *METRICS], *rows], least=max(map(len, METRICS)))
        lines += [
            f"  replicate {i} failed: {o.failure}" for i, o in run.outcomes(variant).items() if o.failure
        ]
    return "\n".join(lines)


def _cell(values: np.ndarray) -> str:
    if np.isnan(values).any():
        return "undefined"
    return f"{values.mean():.1f}" + (f" +- {values.std(ddof=1):4.1f}" if len(values) > 1 else "")
