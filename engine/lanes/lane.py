"""A lane: the buffers, back end and graphs through which replicates pass, one after another."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from endoshot.engine.backbones.base import Tensors
from endoshot.engine.backends import make_backend
from endoshot.engine.backends.buffers import Buffers
from endoshot.engine.device.machine import Compute
from endoshot.engine.lanes.device_data import Data, on_device, staged, upload
from endoshot.engine.lanes.streams import Step, Stream, Task, Work, Yield, make_stream
from endoshot.engine.model.weights import draw_weights
from endoshot.engine.plan.jobs import Job, LaneShape
from endoshot.engine.plan.sampling import PLAN_COLUMNS, scoring_plan
from endoshot.engine.settings import Settings
from endoshot.kernels.adam import one_cycle_schedule


class Start(NamedTuple):
    """All that a job brings to a lane, ready on the host."""

    copies: list[tuple[Tensor, Tensor | None]]
    """Each buffer with its values, or with None for zeros."""
    settings: Settings
    step: int
    scheduled: int


class Lane:
    """Apart from the constructor and `prepare`, call its methods only from work that runs on `stream`.

    None of them waits for the device. A lane with `trains=False` only scores.
    """

    steps_in_turn = 1
    """How many steps the last turn of `train` took."""
    pauses = True
    """Whether its state is that of a whole step after each turn of `train`, and so may be saved there."""
    replays = True
    """Whether it uses its graphs. The self-checks compare them with the same kernels launched one by one."""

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
            self.backend = make_backend(buffers, compute)
            batches = -(-shape.scored // shape.batch)
            self._scores = buffers.parameters.new_zeros(batches, shape.batch, shape.classes)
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
                if not shape.backbone.frozen:  # features are scored many batches at once
                    self._score = self.stream.capture(self._score_batch, self._rewind)

    def reset(self, job: Job) -> None:
        """Take on a job from its start."""
        self.load(self.prepare(job, None))

    def prepare(self, job: Job, state: Tensors | None) -> Start:
        """The slow half of `reset`, which any thread may call. `state` is that of a checkpoint."""
        b, variant, settings = self.buffers, job.variant, job.variant.settings
        vectors, fitted = job.solution()
        if state is None:
            state = {"parameters": b.layout.zeros(), "statistics": b.statistics_layout.zeros()}
            named = b.named(state["parameters"], state["statistics"])
            draw_weights(
                self.shape.backbone,
                named,
                settings.seed,
                job.replicate,
                head=self.shape.head,
                width=self.shape.width,
            )
            for name, tensor in ((variant.init or {}) | fitted).items():
                named[name].copy_(tensor)
            state |= {"step": torch.tensor([0]), "best_f1": torch.tensor(-1.0)}
        scheduled = min(len(b.schedule), variant.shape.steps * self.shape.epochs)
        values = [
            *((tensor, state.get(name)) for name, tensor in b.state.items()),
            (b.schedule[:scheduled], one_cycle_schedule(scheduled, settings.lr, settings.weight_decay)),
            (b.margin, torch.tensor(settings.margin)),
            (b.split, torch.tensor(settings.optimizer == "split")),
            (b.loss_weights, torch.tensor(settings.loss_weights)),
            (b.vectors, torch.as_tensor(vectors)),
            (b.training_vectors, torch.as_tensor(vectors[variant.training_classes])),
            (b.seen, torch.as_tensor(variant.columns("seen"))),
        ]
        copies = [(tensor, None if new is None else staged(new, tensor)) for tensor, new in values]
        return Start(copies, settings, int(state["step"]), scheduled)

    def load(self, start: Start) -> None:
        for tensor, values in start.copies:
            if values is None:
                tensor.zero_()
            else:
                upload(tensor, values)
        self.buffers.scheduled = start.scheduled
        self.backend.restart(start.settings, start.step)

    def train(self, plan: np.ndarray, loss_sums: Sequence[float] = ()) -> Work:
        """One step per batch of the plan. Their losses add up in the buffers, from those given or from zero."""
        self._begin_sums(loss_sums)
        yield from self._follow(plan, self._learn if self._learn and self.replays else self._learn_batch)

    def score(self, frames: np.ndarray) -> Work:
        """Score these rows of the store; `scores` then has the result."""
        plan = scoring_plan(frames, self.shape.batch, self.shape.size)
        yield from self._follow(plan, self._score if self._score and self.replays else self._score_batch)

    def scores(self, count: int) -> Tensor:
        return self._scores.flatten(0, 1)[:count]

    def final_scores(self, frames: np.ndarray) -> Task[Tensor]:
        """The scores of these rows, before any context, in a tensor of their own on the device.

        All stored scores come from here, so those of folds and rotations too, and so do those of `predict`.
        """
        yield from self.score(frames)
        return self.scores(len(frames)).clone()

    def validate(self, frames: np.ndarray, members: np.ndarray, epoch: int) -> Work:
        """Score these rows, and end the epoch on their macro-F1 over the classes that `members` marks."""
        yield from self.score(frames)
        scores = self.scores(len(frames))
        f1 = self.backend.macro_f1(
            scores, self.data.truth(frames), on_device(members.astype(np.uint8), scores)
        )
        self.buffers.end_epoch(scores, f1, torch.full_like(self.buffers.best_epoch, epoch))

    @property
    def trains_in_graph(self) -> bool:
        return self._learn is not None

    @property
    def has_graphs(self) -> bool:
        return self.trains_in_graph or self._score is not None

    def store_rows(self, plan: np.ndarray) -> np.ndarray:
        """Where the store holds each planned frame."""
        return plan[..., 0]

    def _begin_sums(self, loss_sums: Sequence[float]) -> None:
        if loss_sums:
            upload(self.buffers.loss_sums, np.array(loss_sums))
        else:
            self.buffers.loss_sums.zero_()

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
            yield Yield.QUEUED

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
        self.buffers.loss_sums.add_(self.backend.learn(self._frames, rows[:, :PLAN_COLUMNS], truth))
        self.buffers.step.add_(1)
        self._cursor.add_(1)

    def _score_batch(self) -> None:
        rows = self._plan.index_select(0, self._cursor)[0]
        self._scores.index_copy_(
            0, self._cursor, self.backend.score(self._frames, rows[:, :PLAN_COLUMNS])[None]
        )
        self._cursor.add_(1)
