"""Bringing a run folder's results and report up to date."""

from pathlib import Path

from endoshot.engine import report
from endoshot.engine.run.folder import REPORT, RESULTS, Run, lock_run
from endoshot.engine.run.measured import FOLDER
from endoshot.engine.run.pooling import open_parts, pool_scores
from endoshot.engine.run.results import write_results
from endoshot.loaders.common.files import remove_partials


def publish(run: Run, all_variants: bool = False) -> Path:
    """The caller holds the run's lock. Returns the report's path."""
    return report.write_report(_with_results(run).folder, all_variants)


def _with_results(run: Run) -> Run:
    """A part gets its results, but no report. One that was asked for earlier is drawn again if they change."""
    for part in open_parts(run).values():
        with lock_run(part.folder):
            before = _results(part)
            # Without a replicate that has ended it stays as it is, so that the run can still take another command.
            if before or any(part.folder.rglob("outcome.json")):
                _with_results(part)
            if (part.folder / REPORT).exists() and _results(part) != before:
                report.write_report(part.folder)
    if run.record.parts:
        run = pool_scores(run)
    for written in ("", "report", "report/examples", *(f"{FOLDER}/{name}" for name in run.record.variants)):
        remove_partials(run.folder / written)
    write_results(run)
    return run


def _results(run: Run) -> bytes:
    return path.read_bytes() if (path := run.folder / RESULTS).exists() else b""
