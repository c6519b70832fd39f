"""Bringing a run folder's results and report up to date."""

from pathlib import Path

from endoshot.engine import report
from endoshot.engine.run.folder import Run, lock_run
from endoshot.engine.run.measured import FOLDER
from endoshot.engine.run.pooling import open_parts, pool_scores
from endoshot.engine.run.results import write_results
from endoshot.loaders.common.files import remove_partials


def publish(run: Run, all_variants: bool = False) -> Path:
    """The caller holds the run's lock. Returns the report's path."""
    run = _pooled(run)
    for written in ("", "report", "report/examples", *(f"{FOLDER}/{name}" for name in run.record.variants)):
        remove_partials(run.folder / written)
    write_results(run)
    return report.write_report(run.folder, all_variants)


def _pooled(run: Run) -> Run:
    for part in open_parts(run).values():
        if part.record.parts:
            with lock_run(part.folder):
                _pooled(part)
    return pool_scores(run) if run.record.parts else run
