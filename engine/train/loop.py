"""The training loop of one replicate, for every back end and device."""

import math

import torch

from endoshot.engine.lanes.device_data import download, upload
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.lanes.streams import Turn, Work
from endoshot.engine.plan.jobs import Job
from endoshot.engine.plan.sampling import training_plan
from endoshot.engine.run.checkpoints import Begun
from endoshot.engine.run.folder import Epoch
from endoshot.engine.train.progress import Progress
from endoshot.engine.train.saving import Saver
from endoshot.engine.train.writer import Archive


def train_replicate(
    lane: Lane, job: Job, archive: Archive, progress: Progress, checkpoint_every: float
) -> Work:
    """Train from the last checkpoint, keep the best epoch, score the test frames and hand all to the archive."""
    variant, buffers = job.variant, lane.buffers
    settings, frames = variant.settings, variant.selection
    state, history = archive.restore(job, buffers.state)
    lane.reset(job, state)
    begun = Begun.of(state)
    del state
    saver = Saver(lane, job, archive, checkpoint_every, history, begun)
    progress.begin(job, len(history), begun.steps)

    def steps(epoch: int) -> Work:
        plan = training_plan(frames.train, settings, job.replicate, epoch)
        for turn in lane.train(plan[saver.steps :], begun.loss_sums if saver.steps else ()):
            saver.steps += lane.steps_in_turn
            progress.step(job, lane.steps_in_turn)
            yield turn

    truth = lane.labels(frames.val)
    validated = truth.new_empty(truth.shape[1])
    upload(validated, torch.tensor([group != "s2" for group in variant.classes.groups]))
    for epoch in range(len(history) + 1, settings.trained_epochs + 1):
        yield from saver.pausing(steps(epoch))
        yield from saver.pausing(lane.score(frames.val))
        scores = lane.scores(len(frames.val))
        f1 = lane.backend.macro_f1(scores, truth, validated)
        lane.keep_if_best(f1, epoch)
        # A ReLU can swallow a NaN, so the loss alone would not show every divergence.
        total = scores.sum() + buffers.parameters.sum() + buffers.statistics.sum()
        seen = download({"losses": lane.loss_sums / variant.shape.steps, "f1": f1, "total": total})
        yield Turn.DRAIN

        losses = seen["losses"].tolist()
        history = [*history, Epoch._make([epoch, *losses, float(seen["f1"]), saver.seconds])]
        archive.note(job, history)
        if not math.isfinite(sum(losses) + float(seen["total"])):
            archive.fail(job, f"its loss or weights stopped being finite in epoch {epoch}")
            return
        yield from saver.end_epoch(history)

    if history:
        lane.return_to_best()
    yield from saver.pausing(lane.score(frames.val))
    chosen_on = download({"scores": lane.scores(len(frames.val))})["scores"]
    yield from saver.pausing(lane.score(frames.test))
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
