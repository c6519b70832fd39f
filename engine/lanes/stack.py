"""Replicates of one of our heads as a batch axis: one graph takes a step for all of them.

Each still has a lane, with its own job, epoch and checkpoints, whose buffers are a row of the stack's. A lane that is
to train hands in its epoch's plan and waits. When all that have work are waiting, the stack runs the epoch.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from endoshot.engine.backends.buffers import Buffers
from endoshot.engine.device.machine import Compute
from endoshot.engine.lanes.device_data import Data, upload
from endoshot.engine.lanes.features import FeatureLane
from endoshot.engine.lanes.streams import Meeting, Step, Turn, Work, make_stream
from endoshot.engine.model.criteria import RANKING
from endoshot.engine.model.losses import LOSSES
from endoshot.engine.model.method import seen_scores_and_side_losses
from endoshot.engine.plan.jobs import LaneShape
from endoshot.kernels.adam import adam_step
from endoshot.kernels.layout import Layout
from endoshot.kernels.ranking import ranking_losses

STACKED = (
    "parameters",
    "gradients",
    "statistics",
    "step",
    "texts",
    "seen",
    "margin",
    "split",
    "loss_weights",
)


def _views(layout: Layout, stacked: Tensor) -> dict[str, Tensor]:
    return {
        name: stacked[:, layout.offsets[name] :][:, : np.prod(shape)].unflatten(1, shape)
        for name, shape in layout.shapes.items()
    }


class Stack:
    """A row without a job computes along with the others, on whatever it holds. No row reads another."""

    def __init__(self, shape: LaneShape, compute: Compute, data: Data, count: int) -> None:
        self._shape, self._data = shape, data
        self._stream = make_stream(compute)
        self.meeting = Meeting(self._stream, self._run_epoch)
        with self._stream.current():
            self.buffers = [Buffers(shape, compute) for _ in range(count)]
            self._all = {name: torch.stack([getattr(b, name) for b in self.buffers]) for name in STACKED}
            for name, stacked in self._all.items():
                for b, row in zip(self.buffers, stacked, strict=True):
                    setattr(b, name, row)
            first = self.buffers[0]
            self._parameters = {
                name: torch.nn.Parameter(view)
                for name, view in _views(first.layout, self._all["parameters"]).items()
            }
            self._gradients = list(_views(first.layout, self._all["gradients"]).values())
            self._tensors = self._parameters | _views(first.statistics_layout, self._all["statistics"])
            self.loss_sums = first.best_f1.new_zeros(count, len(LOSSES))
            # For each frame, its row of the store and its row of the labels.
            self._host_plans = np.zeros((count, shape.steps, shape.batch, 2), np.int64)
            self._plans, self._cursor = (
                first.step.new_zeros(self._host_plans.shape),
                torch.zeros_like(first.step),
            )
            self._features = first.images.new_zeros(count * shape.batch, shape.backbone.width)
            self._steps: dict[int, int] = {}
            self.replay: Step | None = self._stream.capture(self._step, self._rewind)

    def hand_in(self, row: int, plan: np.ndarray) -> None:
        self._host_plans[row, : len(plan)] = plan
        self._steps[row] = len(plan)

    def _rewind(self) -> None:
        self._cursor.zero_()
        self._all["step"].zero_()

    def _run_epoch(self) -> None:
        handed_in, self._steps = self._steps, {}
        [steps] = set(handed_in.values())  # jobs of one shape have epochs of one length
        for row, buffers in enumerate(self.buffers):
            if row not in handed_in:
                buffers.step.zero_()  # or it would run off its schedule
        upload(self._plans, self._host_plans)
        self._cursor.zero_()
        self.loss_sums.zero_()
        for step in range(steps):
            if self._data.streamed:
                rows = torch.from_numpy(self._host_plans[:, step, :, 0].flatten())
                upload(self._features, self._data.pixels.index_select(0, rows))
            (self.replay or self._step)()

    def _step(self) -> None:
        shape, stacked, count = self._shape, self._all, len(self.buffers)
        rows = self._plans.index_select(1, self._cursor).view(-1, 2)
        if not self._data.streamed:
            self._features.copy_(self._data.pixels.index_select(0, rows[:, 0]))
        labels = self._data.labels.index_select(0, rows[:, 1]).unflatten(0, (count, -1))
        truth = labels.gather(2, stacked["seen"][:, None].expand(-1, shape.batch, -1))

        def forward(
            tensors: dict[str, Tensor], features: Tensor, texts: Tensor, *more: Tensor
        ) -> tuple[Tensor, ...]:
            mapped = shape.head.mapper(tensors, shape.widths)(tensors, features, texts)
            return seen_scores_and_side_losses(*mapped, texts, *more)

        features = self._features.unflatten(0, (count, -1))
        scores, alignment, consistency = torch.vmap(forward)(
            self._tensors, features, stacked["texts"], truth, stacked["split"]
        )
        main = ranking_losses if shape.loss == RANKING else torch.vmap(shape.loss.function())
        terms = {
            "ranking": main(scores, truth, stacked["margin"]),
            "alignment": alignment,
            "consistency": consistency,
        }
        parts = torch.stack([terms[name] for name in LOSSES], 1)
        gradients = torch.autograd.grad(parts, list(self._parameters.values()), stacked["loss_weights"])
        for own, gradient in zip(self._gradients, gradients, strict=True):
            own.copy_(gradient)
        for b in self.buffers:
            adam_step(b.parameters, b.gradients, b.first_moment, b.second_moment, b.schedule, b.step)
        self.loss_sums.add_(parts.detach())
        stacked["step"].add_(1)
        self._cursor.add_(1)


class StackedLane(FeatureLane):
    pauses = False

    def __init__(self, stack: Stack, row: int, shape: LaneShape, compute: Compute, data: Data) -> None:
        self._stack, self._row, self._seat = stack, row, stack.meeting.seat()
        super().__init__(shape, compute, data, trains=False, stream=self._seat, buffers=stack.buffers[row])
        self.loss_sums = stack.loss_sums[row]

    def train(self, plan: np.ndarray, loss_sums: Sequence[float] = ()) -> Work:
        self._stack.hand_in(self._row, np.stack([self.store_rows(plan), plan[..., 0]], 2))
        self.steps_in_turn = 0
        self._seat.wait()
        yield Turn.QUEUED
        self.steps_in_turn = len(plan)
        yield Turn.QUEUED

    @property
    def has_graphs(self) -> bool:
        return self._stack.replay is not None

    @contextmanager
    def without_graphs(self) -> Iterator[None]:
        captured, self._stack.replay = self._stack.replay, None
        try:
            yield
        finally:
            self._stack.replay = captured


def stacked_lanes(shape: LaneShape, compute: Compute, data: Data, count: int) -> list[StackedLane]:
    stack = Stack(shape, compute, data, count)
    return [StackedLane(stack, row, shape, compute, data) for row in range(count)]
