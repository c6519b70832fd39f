"""Replicates of one of our heads as a batch axis: one graph takes a step for all of them.

Each still has a lane, with its own job, epoch and checkpoints, whose buffers are a row of the stack's. A lane hands in
its epoch's plan, or its validation frames, and waits. When all that have work are waiting, the stack does it for all.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from endoshot.engine.backends.buffers import Buffers
from endoshot.engine.device.machine import Compute
from endoshot.engine.lanes.barrier import Barrier, Slot
from endoshot.engine.lanes.device_data import Data, on_device, upload
from endoshot.engine.lanes.features import FRAMES_A_TURN, FeatureLane
from endoshot.engine.lanes.streams import Step, Stream, Work, Yield, make_stream
from endoshot.engine.metrics.batched import Counts, Labels, mean_f1
from endoshot.engine.model.method import all_losses
from endoshot.engine.plan.jobs import LaneShape
from endoshot.kernels.adam import adam_step


@dataclass
class _Validation:
    frames: np.ndarray
    members: np.ndarray
    epochs: np.ndarray
    """For each row of the stack, the epoch that it has ended; 0 if it is not validated on these frames."""


class Stack:
    """A row without a job computes along with the others, on whatever it holds. No row reads another."""

    def __init__(self, shape: LaneShape, compute: Compute, data: Data, count: int, stream: Stream) -> None:
        self._shape, self._data, self._count = shape, data, count
        with stream.current():
            self.buffers = b = Buffers(shape, compute, count)
            self._parameters = {
                name: torch.nn.Parameter(view) for name, view in b.layout.views(b.parameters).items()
            }
            self._gradients = list(b.layout.views(b.gradients).values())
            self._tensors = self._parameters | b.statistics_layout.views(b.statistics)
            # For each frame, its row of the store and its row of the labels.
            self._host_plans = np.zeros((count, shape.steps, shape.batch, 2), np.int64)
            self._plans, self._cursor = b.step.new_zeros(self._host_plans.shape), b.step.new_zeros(1)
            self._steps: dict[int, int] = {}
            self._validations: dict[tuple[bytes, bytes], _Validation] = {}
            self._replays = True
            self.replay: Step | None = stream.capture(self._step, self._rewind)

    def hand_in_epoch(self, row: int, plan: np.ndarray, replays: bool) -> None:
        self._host_plans[row, : len(plan)] = plan
        self._steps[row] = len(plan)
        self._replays = replays

    def hand_in_validation(self, row: int, frames: np.ndarray, members: np.ndarray, epoch: int) -> None:
        """Replicates share their validation frames, unless they belong to different folds or groupings."""
        new = _Validation(frames, members, np.zeros(self._count, np.int64))
        self._validations.setdefault((frames.tobytes(), members.tobytes()), new).epochs[row] = epoch

    def run(self) -> None:
        """What has been handed in. Lanes end their epochs together, so that is all of one kind."""
        assert not (self._steps and self._validations), (
            "an epoch would move the rows that are being validated"
        )
        if self._steps:
            self._run_epoch()
        while self._validations:
            self._validate(self._validations.popitem()[1])

    def _rewind(self) -> None:
        self._cursor.zero_()
        self.buffers.step.zero_()

    def _run_epoch(self) -> None:
        b, handed_in, self._steps = self.buffers, self._steps, {}
        [steps] = set(handed_in.values())  # jobs of one shape have epochs of one length
        idle = np.array([[row not in handed_in] for row in range(self._count)])
        b.step.masked_fill_(on_device(idle, b.step), 0)  # or they would run off their schedules
        upload(self._plans, self._host_plans)
        self._cursor.zero_()
        b.loss_sums.zero_()
        for step in range(steps):
            if self._data.streamed:
                b.images.copy_(self._data.features(self._host_plans[:, step, :, 0].ravel()).view_as(b.images))
            (self.replay if self.replay and self._replays else self._step)()

    def _step(self) -> None:
        shape, b = self._shape, self.buffers
        rows = self._plans.index_select(1, self._cursor).view(-1, 2)
        if not self._data.streamed:
            b.images.copy_(self._data.pixels.index_select(0, rows[:, 0]).view_as(b.images))
        labels = self._data.labels.index_select(0, rows[:, 1]).unflatten(0, (self._count, -1))
        truth = labels.gather(2, b.seen[:, None].expand(-1, shape.batch, -1))
        scores, side = torch.vmap(shape.head.terms)(
            self._tensors, b.images, b.training_vectors, truth, b.split
        )
        parts = all_losses(shape.loss.stacked()(scores, truth, b.margin), side)
        gradients = torch.autograd.grad(
            parts, list(self._parameters.values()), b.loss_weights, materialize_grads=True
        )
        for own, gradient in zip(self._gradients, gradients, strict=True):
            own.copy_(gradient)
        adam_step(b.parameters, b.gradients, b.first_moment, b.second_moment, b.schedule, b.step)
        b.loss_sums.add_(parts.detach())
        b.step.add_(1)
        self._cursor.add_(1)

    @torch.no_grad()
    def _validate(self, validation: _Validation) -> None:
        shape, b, frames = self._shape, self.buffers, validation.frames
        chunks = (frames[start : start + FRAMES_A_TURN] for start in range(0, len(frames), FRAMES_A_TURN))
        for_all = torch.vmap(shape.head.scores, (0, None, 0))
        scores = torch.cat(
            [for_all(self._tensors, self._data.features(rows), b.vectors) for rows in chunks], 1
        )
        members = on_device(validation.members[None].astype(np.uint8), scores)
        f1 = mean_f1(Counts(scores, Labels(self._data.truth(frames), members)))[:, 0]
        b.end_epoch(scores, f1, on_device(validation.epochs, scores))


class StackedLane(FeatureLane):
    pauses = False

    def __init__(self, stack: Stack, slot: Slot, row: int, compute: Compute, data: Data) -> None:
        self._stack, self._slot, self._row = stack, slot, row
        buffers = stack.buffers.row(row)
        super().__init__(buffers.shape, compute, data, trains=False, stream=slot, buffers=buffers)

    def train(self, plan: np.ndarray, loss_sums: Sequence[float] = ()) -> Work:
        self._stack.hand_in_epoch(self._row, np.stack([self.store_rows(plan), plan[..., 0]], 2), self.replays)
        self.steps_in_turn = 0
        self._slot.wait()
        yield Yield.QUEUED
        self.steps_in_turn = len(plan)
        yield Yield.QUEUED

    def validate(self, frames: np.ndarray, members: np.ndarray, epoch: int) -> Work:
        self._stack.hand_in_validation(self._row, frames, members, epoch)
        self._slot.wait()
        yield Yield.QUEUED

    @property
    def trains_in_graph(self) -> bool:
        return self._stack.replay is not None


def stacked_lanes(shape: LaneShape, compute: Compute, data: Data, count: int) -> list[StackedLane]:
    stream = make_stream(compute)
    stack = Stack(shape, compute, data, count, stream)
    barrier = Barrier(stream, stack.run)
    return [StackedLane(stack, Slot(barrier, row), row, compute, data) for row in range(count)]
