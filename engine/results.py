"""A run's metrics as results.csv and as a table of means and deviations."""

import numpy as np

from endoshot.engine.metrics import ALL_GROUPS, METRICS
from endoshot.engine.runs import RESULTS, Run
from endoshot.loaders.table import write_table


def metric_values(run: Run, variant: str) -> dict[int, np.ndarray]:
    """`[ALL_GROUPS, METRICS]` by replicate, NaN where undefined and throughout for a failed replicate."""
    return {
        replicate: np.array(
            [[outcome.metrics.get(group, {}).get(metric) for metric in METRICS] for group in ALL_GROUPS],
            float,
        )
        for replicate, outcome in run.outcomes(variant).items()
    }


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
            lines.append(" " * 10 + "".join(f"{metric:>17}" for metric in METRICS))
            for group, row in zip(ALL_GROUPS, table, strict=True):
                lines.append(f"  {group:8}" + "".join(f"{_cell(cell):>17}" for cell in row))
        lines += [
            f"  replicate {i} failed: {o.failure}" for i, o in run.outcomes(variant).items() if o.failure
        ]
    return "\n".join(lines)


def _cell(values: np.ndarray) -> str:
    if np.isnan(values).any():
        return "undefined"
    return f"{values.mean():.1f}" + (f" +- {values.std(ddof=1):4.1f}" if len(values) > 1 else "")
