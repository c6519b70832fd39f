"""Brings a run's derived files up to date: the pooled scores, results.csv and the report."""

from collections.abc import Callable
from pathlib import Path

from endoshot.engine.report import page
from endoshot.engine.report.data import measurer_for_report
from endoshot.engine.run.folder import REPORT, Run, lock_run, open_run
from endoshot.engine.run.measured import FOLDER, Measurer
from endoshot.engine.run.pooling import open_parts, pool_scores
from endoshot.engine.run.results import require_scores, stored_results, write_results
from endoshot.loaders.common.files import remove_partials
from endoshot.loaders.common.log import progress


def write_report(folder: Path | str, all_variants: bool = False) -> Path:
    """Write the results and the report of what has ended so far, and return the page's path.

    `all_variants` gives test figures also for the variants that lost a sweep.
    """
    run = open_run(folder)
    with lock_run(run.folder):
        return publish(run, all_variants)


def publish(run: Run, all_variants: bool = False) -> Path:
    """The caller holds the run's lock. Returns the report's path."""
    require_scores(run)
    with progress("Measured", _tables_of_scores(run), "tables of scores") as bar:
        measurer = measurer_for_report(_pooled(run, bar.update), all_variants)
        write_results(measurer, bar.update)
    return page.write_page(measurer)


def _tables_of_scores(run: Run) -> int:
    own = sum(one.replicates for one in run.record.variants.values()) + sum(run.other_methods().values())
    return own * (2 if run.record.parts else 1) + sum(map(_tables_of_scores, open_parts(run).values()))


def _pooled(run: Run, done: Callable[[], object]) -> Run:
    """A part gets its results, but no report. One that was asked for earlier is drawn again if they change."""
    for part in open_parts(run).values():
        with lock_run(part.folder):
            before = stored_results(part)
            # Without a replicate that has ended it stays as it is, so that the run can still take another command.
            if before or any(part.folder.rglob("outcome.json")):
                write_results(Measurer(_pooled(part, done)), done)
            if (part.folder / REPORT).exists() and stored_results(part) != before:
                page.write_page(measurer_for_report(open_run(part.folder)))
    if run.record.parts:
        run = pool_scores(run, done)
    for written in ("", "report", "report/examples", *(f"{FOLDER}/{name}" for name in run.record.variants)):
        remove_partials(run.folder / written)
    return run
