"""A lane: the buffers, back end and graphs through which replicates pass, one after another."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from endoshot.engine.backbones.base import Tensors
from endoshot.engine.backends import make_backend
from endoshot.engine.backends.buffers import Buffers
from endoshot.engine.device.machine import Compute
from endoshot.engine.lanes.device_data import Data, upload
from endoshot.engine.lanes.streams import Step, Stream, Turn, Work, make_stream
from endoshot.engine.model.losses import LOSSES, loss_weights
from endoshot.engine.model.weights import draw_weights
from endoshot.engine.plan.jobs import Job, LaneShape
from endoshot.engine.plan.sampling import PLAN_COLUMNS, scoring_plan
from endoshot.kernels.adam import one_cycle_schedule

F1_TIE = 1e-12  # equal fractions that were summed in another order


class Lane:
    """Apart from the constructor, call its methods only from work that runs on `stream`.

    None of them waits for the device. A lane with `trains=False` only scores.
    """

    steps_in_turn = 1
    """How many steps the last turn of `train` took."""
    pauses = True
    """Whether its state is that of a whole step after each turn of `train`, and so may be saved there."""

    def __init__(
        self,
        shape: LaneShape,
        compute: Compute,
        data: Data,
        trains: bool = True,
        *,
        stream: Stream | None = None,
        buffers: Buffers | None = None,
    ) -> None:
        self.shape, self.compute, self.data = shape, compute, data
        self.stream = stream or make_stream(compute)
        with self.stream.current():
            self.buffers = buffers = buffers or Buffers(shape, compute)
            self.backend = make_backend(shape, compute, buffers)
            batches = -(-shape.scored // shape.batch)
            self._scores = buffers.parameters.new_zeros(batches, shape.batch, shape.classes)
            self.loss_sums = buffers.best_f1.new_zeros(len(LOSSES))
            # A plan's extra column is the row of the labels, which differs from that of the pixels when streaming.
            self._plan = buffers.step.new_zeros(max(shape.steps, batches), shape.batch, PLAN_COLUMNS + 1)
            self._cursor = torch.zeros_like(buffers.step)
            self._frames = data.pixels
            if data.streamed:
                self._frames = torch.zeros_like(buffers.images, dtype=data.pixels.dtype)
            self._learn: Step | None = None
            self._score: Step | None = None
            if self.backend.capturable:
                self._load(scoring_plan(np.zeros(shape.batch, np.int64), shape.batch, shape.size))
                if trains:
                    self._learn = self.stream.capture(self._learn_batch, self._rewind)
                self._score = self._capture_scoring()

    def reset(self, job: Job, state: Tensors | None = None) -> None:
        """Take on a job, from its start or from a checkpoint's state."""
        b, variant, settings = self.buffers, job.variant, job.variant.settings
        if state is None:
            state = {"parameters": b.layout.zeros(), "statistics": b.statistics_layout.zeros()}
            named = b.named(state["parameters"], state["statistics"])
            draw_weights(
                self.shape.backbone, named, settings.seed, job.replicate, self.shape.head, self.shape.width
            )
            for name, tensor in ((variant.init or {}) | (variant.fitted or {})).items():
                named[name].copy_(tensor)
            state |= {"step": torch.tensor([0]), "best_f1": torch.tensor(-1.0)}
        for name, tensor in b.state.items():
            if name in state:
                upload(tensor, state[name])
            else:
                tensor.zero_()
        vectors, _ = job.class_vectors()
        b.scheduled = min(len(b.schedule), variant.shape.steps * self.shape.epochs)
        upload(b.schedule[: b.scheduled], one_cycle_schedule(b.scheduled, settings.lr, settings.weight_decay))
        upload(b.margin, torch.tensor(settings.margin))
        upload(b.split, torch.tensor(settings.optimizer == "split"))
        upload(b.loss_weights, torch.tensor(loss_weights(settings)))
        upload(b.vectors, vectors)
        upload(b.texts, vectors[variant.texts])
        upload(b.seen, variant.columns("seen"))
        self.backend.restart(settings, int(state["step"]))

    def train(self, plan: np.ndarray, loss_sums: Sequence[float] = ()) -> Work:
        """One step per batch of the plan. Their losses add up in `loss_sums`, from those given or from zero."""
        self._begin_sums(loss_sums)
        yield from self._follow(plan, self._learn or self._learn_batch)

    def score(self, frames: np.ndarray) -> Work:
        """Score these rows of the store; `scores` then has the result."""
        plan = scoring_plan(frames, self.shape.batch, self.shape.size)
        yield from self._follow(plan, self._score or self._score_batch)

    def scores(self, count: int) -> Tensor:
        return self._scores.flatten(0, 1)[:count]

    def labels(self, frames: np.ndarray) -> Tensor:
        rows = self._cursor.new_empty(len(frames))
        upload(rows, frames)
        return self.data.labels.index_select(0, rows)

    def keep_if_best(self, f1: Tensor, epoch: int) -> None:
        """Choose the epoch on the device. The earliest wins a tie."""
        b = self.buffers
        better = f1 > b.best_f1 + F1_TIE
        for best, now in (
            (b.best_parameters, b.parameters),
            (b.best_statistics, b.statistics),
            (b.best_f1, f1),
        ):
            torch.where(better, now, best, out=best)
        b.best_epoch.masked_fill_(better, epoch)

    def return_to_best(self) -> None:
        self.buffers.parameters.copy_(self.buffers.best_parameters)
        self.buffers.statistics.copy_(self.buffers.best_statistics)

    @property
    def has_graphs(self) -> bool:
        return self._learn is not None or self._score is not None

    @contextmanager
    def without_graphs(self) -> Iterator[None]:
        """Launch each kernel from Python for a while, to have something to compare the graphs with."""
        captured = self._learn, self._score
        self._learn = self._score = None
        try:
            yield
        finally:
            self._learn, self._score = captured

    def store_rows(self, plan: np.ndarray) -> np.ndarray:
        """Where the store holds each planned frame."""
        return plan[..., 0]

    def _begin_sums(self, loss_sums: Sequence[float]) -> None:
        if loss_sums:
            upload(self.loss_sums, np.array(loss_sums))
        else:
            self.loss_sums.zero_()

    def _capture_scoring(self) -> Step | None:
        return self.stream.capture(self._score_batch, self._rewind)

    def _follow(self, plan: np.ndarray, step: Step) -> Work:
        self._load(plan)
        for batch in plan:
            if self.data.streamed:
                pinned = torch.empty(
                    self._frames.shape, dtype=self._frames.dtype, pin_memory=self._frames.is_cuda
                )
                torch.index_select(self.data.pixels, 0, torch.from_numpy(self.store_rows(batch)), out=pinned)
                self._frames.copy_(pinned, non_blocking=True)
            step()
            yield Turn.QUEUED

    def _load(self, plan: np.ndarray) -> None:
        rows = np.concatenate([plan, plan[..., :1]], 2)
        rows[..., 0] = np.arange(self.shape.batch) if self.data.streamed else self.store_rows(plan)
        upload(self._plan[: len(rows)], rows)
        self._cursor.zero_()

    def _rewind(self) -> None:
        self._cursor.zero_()
        self.buffers.step.zero_()

    def _learn_batch(self) -> None:
        rows = self._plan.index_select(0, self._cursor)[0]
        truth = self.data.labels.index_select(0, rows[:, PLAN_COLUMNS]).index_select(1, self.buffers.seen)
        self.loss_sums.add_(self.backend.learn(self._frames, rows[:, :PLAN_COLUMNS], truth))
        self.buffers.step.add_(1)
        self._cursor.add_(1)

    def _score_batch(self) -> None:
        rows = self._plan.index_select(0, self._cursor)[0]
        self._scores.index_copy_(
            0, self._cursor, self.backend.score(self._frames, rows[:, :PLAN_COLUMNS])[None]
        )
        self._cursor.add_(1)
