"""The training loop of one replicate, for every back end and device.

On a GPU one thread runs this loop for all lanes, so whatever is slow on the host is put `aside`.
"""

import math
from concurrent.futures import Future
from functools import partial

import numpy as np

from endoshot.engine.lanes.device_data import download
from endoshot.engine.lanes.lane import Lane, Start
from endoshot.engine.lanes.streams import Task, Work, Yield, result_of
from endoshot.engine.plan.jobs import Job
from endoshot.engine.plan.sampling import training_plan
from endoshot.engine.run.checkpoints import Begun
from endoshot.engine.run.replicate import Epoch
from endoshot.engine.train.progress import Progress
from endoshot.engine.train.saving import Saver, reserve
from endoshot.engine.train.writer import ReplicateWriter


def train_replicate(
    lane: Lane, job: Job, writer: ReplicateWriter, progress: Progress, checkpoint_every: float
) -> Work:
    """Train from the last checkpoint, keep the best epoch, score the test frames and hand all to the writer."""
    variant, buffers = job.variant, lane.buffers
    settings, frames, steps_an_epoch = variant.settings, variant.selection, variant.shape.steps
    history, begun = yield from _begin(lane, job, writer)
    saver = Saver(lane, job, writer, checkpoint_every, history, begun)
    progress.begin(job, len(history), begun.steps)

    def draw_plan(epoch: int) -> Future[np.ndarray]:
        return lane.stream.aside(partial(training_plan, frames.train, settings, job.replicate, epoch))

    def steps(plan: np.ndarray) -> Work:
        for turn in lane.train(plan[saver.steps :], begun.loss_sums if saver.steps else ()):
            saver.steps += lane.steps_in_turn
            progress.step(job, lane.steps_in_turn)
            yield turn

    validated, coming = np.array(variant.classes.groups) != "s2", None
    for epoch in range(len(history) + 1, settings.trained_epochs + 1):
        plan = yield from result_of(coming or draw_plan(epoch))
        coming = draw_plan(epoch + 1) if epoch < settings.trained_epochs else None
        yield from saver.pausing(steps(plan))
        yield from saver.pausing(lane.validate(frames.val, validated, epoch))
        seen = download({"sums": buffers.loss_sums, "validation": buffers.validation})
        yield Yield.DRAIN

        losses, (f1, total) = (seen["sums"] / steps_an_epoch).tolist(), seen["validation"].tolist()
        history = [*history, Epoch._make([epoch, *losses, f1, saver.seconds])]
        writer.note(job, history)
        if not math.isfinite(sum(losses) + total):
            writer.fail(job, f"its loss or weights stopped being finite in epoch {epoch}")
            return
        yield from saver.end_epoch(history)

    if history:
        buffers.return_to_best()
    yield from _finish(lane, job, writer, saver)


def _begin(lane: Lane, job: Job, writer: ReplicateWriter) -> Task[tuple[list[Epoch], Begun]]:
    """Fill the lane from the job's checkpoint, or with its first weights."""

    def prepare() -> tuple[Start, list[Epoch], Begun]:
        state, history = writer.restore(job, lane.buffers.state)
        return lane.prepare(job, state), history, Begun.of(state)

    yield from reserve(lane, writer, lane.buffers.state_bytes)
    start, history, begun = yield from result_of(lane.stream.aside(prepare))
    lane.load(start)
    yield Yield.DRAIN
    writer.release(lane.buffers.state_bytes)
    return history, begun


def _finish(lane: Lane, job: Job, writer: ReplicateWriter, saver: Saver) -> Work:
    """Score the validation and test frames with the lane's weights, and hand both over with them."""
    buffers, frames = lane.buffers, job.variant.selection
    kept = {"epoch": buffers.best_epoch, "p": buffers.parameters, "s": buffers.statistics}
    for split, rows in ("validation", frames.val), ("test", frames.test):
        kept[split] = yield from saver.pausing(lane.final_scores(rows))
    size = sum(tensor.nbytes for tensor in kept.values())
    yield from reserve(lane, writer, size)
    kept = download(kept)
    yield Yield.DRAIN
    if kept["test"].isfinite().all():
        weights = buffers.named(kept["p"], kept["s"])
        writer.finish(job, int(kept["epoch"]), weights, kept["test"], kept["validation"])
    else:
        writer.fail(job, "its test scores are not finite")
    writer.release_when_written(size)
