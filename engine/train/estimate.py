"""What a run will take in time and disk, said before it starts."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from endoshot.engine.lanes.dry_run import frames_per_second
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.plan.jobs import Job
from endoshot.engine.train.progress import Progress, duration, frames_per_epoch

TIMED_SECONDS = 1.0
FEW_STEPS, FEW_HEAD_STEPS = 100, 20_000  # are over too soon to be worth a dry run
SCORING_COST = 1 / 3  # a forward pass, against a training step
CHECKPOINT_COPIES = 2 * 4  # weights, best weights and two moments; the old file stays until the new is whole
SCORE_BYTES = 12
# As `endoshot bench report` finds them on two cores.
FIGURE_SECONDS, JOB_SECONDS, SCORE_SECONDS, SHIFT_SECONDS = 5.0, 0.04, 1e-6, 2e-6


def disk_estimate(folder: Path, jobs: Sequence[Job], lanes: int, store_bytes: int) -> str:
    sizes = {variant: 4 * variant.shape.layouts[0].size for variant in {job.variant for job in jobs}}
    weights = [sizes[job.variant] for job in jobs]
    scores = sum(SCORE_BYTES * len(job.variant.selection.test) * len(job.variant.vectors) for job in jobs)
    kept, passing = sum(weights) + scores, CHECKPOINT_COPIES * lanes * max(weights)
    free = shutil.disk_usage(folder).free
    return (
        f"Estimated disk: {kept / 1e9:.2f} GB in the run folder and up to {passing / 1e9:.2f} GB of checkpoints "
        f"meanwhile, of {free / 1e9:.0f} GB free{' (NOT ENOUGH)' if kept + passing > free else ''}; "
        f"the stores take {store_bytes / 1e9:.2f} GB in the cache"
    )


def time_estimate(
    lanes: Sequence[Lane], timed: Job, jobs: Sequence[Job], progress: Progress, ranks: int
) -> str:
    """From a second of steps on these lanes; other image sizes are scaled by their pixels.

    Variants with another backbone or head are left out, as their rate may be a thousand times this one.
    """
    results = progress.afterwards
    steps = {job: progress.frames_left(job) // job.variant.settings.batch_size for job in jobs}
    head_steps = sum(count for job, count in steps.items() if job.variant.settings.is_frozen)
    total = sum(steps.values())
    if head_steps / FEW_HEAD_STEPS + (total - head_steps) / FEW_STEPS < 1:
        after = f", after only {total:,} steps of training" if total else ""
        return f"Estimated time: {duration(results)} for the results and the report{after}"
    alike = [job for job in jobs if job.variant.design[:2] == timed.variant.design[:2]]
    share = "" if len(alike) == len(jobs) else f" for the {len(alike)} replicates with this backbone and head"
    rate = frames_per_second(lanes, timed, TIMED_SECONDS)
    frames = 0.0
    for job in alike:
        selection, settings = job.variant.selection, job.variant.settings
        scored = (len(selection.val) + len(selection.test) / settings.epochs) / frames_per_epoch(job)
        pixels = (settings.image_size / timed.variant.settings.image_size) ** 2
        frames += progress.frames_left(job) * (1 + SCORING_COST * scored) * pixels
    return (
        f"Estimated time: {duration(frames / rate / ranks + results)}{share}, from a dry run at {rate:,.1f} frames/s a "
        f"rank, with {duration(results)} for the results and the report"
    )


def results_seconds(jobs: Sequence[Job]) -> float:
    """A part's scores are written and measured again for the pool. A sweep is tested against chance once."""
    scores = {job: len(job.variant.selection.test) * len(job.variant.vectors) for job in jobs}
    written = sum(
        (JOB_SECONDS + SCORE_SECONDS * n) * (2 if job.variant.part else 1) for job, n in scores.items()
    )
    shifted = {
        (job.variant.part.partition("unseen")[0], job.variant.settings.sweep or job.variant.name): n
        for job, n in scores.items()
    }
    return FIGURE_SECONDS + written + SHIFT_SECONDS * sum(shifted.values())
