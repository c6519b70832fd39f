"""A run in a few lines, as Python and a notebook show it."""

from html import escape

import numpy as np

from endoshot.engine.run.folder import Run
from endoshot.engine.run.validation import losers
from endoshot.engine.text_tables import aligned
from endoshot.loaders.common.errors import InputError

SHOWN = {
    "seen AUROC": ("seen", "auroc"),
    "s1 AUROC": ("s1", "auroc"),
    "s2 AUROC": ("s2", "auroc"),
    "harmonic AUROC": ("harmonic", "auroc"),
    "mAP": ("all", "map"),
}


def as_text(run: Run) -> str:
    title, rows = _table(run)
    return "\n".join([title, *aligned(rows)])


def as_html(run: Run) -> str:
    title, rows = _table(run)
    lines = (
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        for tag, row in zip(["th", *["td"] * len(rows)], rows, strict=False)
    )
    return f"<table><caption>{escape(title)}</caption>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _table(run: Run) -> tuple[str, list[list[str]]]:
    """Without the variants that lost a sweep, as in the report."""
    rows, withheld = [["variant", "replicates", *SHOWN]], losers(run)
    try:
        for name in [name for name in (*run.record.variants, *run.other_methods()) if name not in withheld]:
            done = [one.metrics for one in run.outcomes(name).values() if one.failure is None]
            values = np.array([[one.get(g, {}).get(m) for g, m in SHOWN.values()] for one in done], float)
            means = values.mean(0) if done else np.full(len(SHOWN), np.nan)
            rows.append([name, str(len(done)), *("-" if np.isnan(x) else f"{100 * x:.1f}" for x in means)])
    except (InputError, OSError) as error:  # looking at a value must not raise
        return f"Run {run.folder}: {error}", []
    return f"Run {run.folder}: test figures in %, the mean over replicates", rows
