"""The training loop of one replicate, for every back end and device."""

import math
import time

import torch

from endoshot.engine.lanes.device_data import download, upload
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.lanes.streams import Turn, Work
from endoshot.engine.plan.jobs import Job
from endoshot.engine.plan.sampling import training_plan
from endoshot.engine.run.folder import Epoch
from endoshot.engine.train.progress import Progress
from endoshot.engine.train.writer import Archive

NOTE_SECONDS = 1.0  # an epoch on stored features can take less time than writing its history


def train_replicate(
    lane: Lane, job: Job, archive: Archive, progress: Progress, checkpoint_every: float
) -> Work:
    """Train from the last checkpoint, keep the best epoch, score the test frames and hand all to the archive."""
    variant, buffers = job.variant, lane.buffers
    settings, frames = variant.settings, variant.selection
    state, history = archive.restore(job, buffers.state)
    lane.reset(job, state)
    del state
    progress.begin(job, len(history))

    truth = lane.labels(frames.val)
    validated = truth.new_empty(truth.shape[1])
    upload(validated, torch.tensor([group != "s2" for group in variant.classes.groups]))
    saved = noted = time.monotonic()
    for epoch in range(len(history) + 1, settings.trained_epochs + 1):
        started = time.monotonic()
        for turn in lane.train(training_plan(frames.train, settings, job.replicate, epoch)):
            progress.step(job, lane.steps_in_turn)
            yield turn
        yield from lane.score(frames.val)
        scores = lane.scores(len(frames.val))
        f1 = lane.backend.macro_f1(scores, truth, validated)
        lane.keep_if_best(f1, epoch)
        # A ReLU can swallow a NaN, so the loss alone would not show every divergence.
        total = scores.sum() + buffers.parameters.sum() + buffers.statistics.sum()
        seen = download({"losses": lane.loss_sums / variant.shape.steps, "f1": f1, "total": total})
        yield Turn.DRAIN

        now, losses = time.monotonic(), seen["losses"].tolist()
        history = [*history, Epoch._make([epoch, *losses, float(seen["f1"]), now - started])]
        diverged = not math.isfinite(sum(losses) + float(seen["total"]))
        # Save now if waiting for another epoch would put more than the allowance at risk.
        saves = (now - saved) + (now - started) > checkpoint_every
        if (
            not settings.is_frozen
            or diverged
            or saves
            or epoch == settings.epochs
            or now - noted > NOTE_SECONDS
        ):
            archive.note(job, history)
            noted = now
        if diverged:
            archive.fail(job, f"its loss or weights stopped being finite in epoch {epoch}")
            return
        if saves:
            snapshot = download(buffers.state)
            yield Turn.DRAIN
            archive.checkpoint(job, snapshot, history)
            saved = now
            del snapshot

    if history:
        lane.return_to_best()
    yield from lane.score(frames.val)
    chosen_on = download({"scores": lane.scores(len(frames.val))})["scores"]
    yield from lane.score(frames.test)
    scores = lane.scores(len(frames.test))
    kept = download(
        {"scores": scores, "epoch": buffers.best_epoch, "p": buffers.parameters, "s": buffers.statistics}
    )
    yield Turn.DRAIN
    if not kept["scores"].isfinite().all():
        archive.fail(job, "its test scores are not finite")
        return
    tested = lane.labels(frames.test), variant.classes.groups, archive.test_videos(job)
    metrics, weights = (
        lane.backend.evaluate_all(scores[None], *tested)[0],
        buffers.named(kept["p"], kept["s"]),
    )
    archive.finish(job, int(kept["epoch"]), weights, kept["scores"], metrics, chosen_on)
