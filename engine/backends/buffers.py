"""A lane's tensors. They are allocated once and only ever written in place, as CUDA graphs require."""

import copy

import torch
from torch import Tensor

from endoshot.engine.backbones.base import Operands
from endoshot.engine.device.machine import Compute
from endoshot.engine.plan.jobs import LaneShape
from endoshot.engine.settings import LOSSES

F1_TIE = 1e-12  # equal fractions that were summed in another order


class Buffers:
    def __init__(self, shape: LaneShape, compute: Compute, replicates: int | None = None) -> None:
        """With `replicates`, each tensor has a first axis of that length."""
        axis = () if replicates is None else (replicates,)

        def zeros(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros((*axis, *size), dtype=dtype, device=compute.device)

        self.shape = shape
        self.layout, self.statistics_layout = shape.layouts
        flat, running = self.layout.size, self.statistics_layout.size
        self.parameters, self.gradients = zeros(flat), zeros(flat)
        self.first_moment, self.second_moment = zeros(flat), zeros(flat)
        self.statistics = zeros(running)
        self.step = zeros(1, dtype=torch.int64)
        self.best_parameters, self.best_statistics = zeros(flat), zeros(running)
        self.best_f1, self.best_epoch = zeros(dtype=torch.float64), zeros(dtype=torch.int64)
        self.loss_sums = zeros(len(LOSSES), dtype=torch.float64)
        self.validation = zeros(2, dtype=torch.float64)
        """The last epoch's macro-F1, and a sum that is finite only if its scores and weights are."""

        # What differs between jobs of one shape is data, so that one capture serves them all.
        self.scheduled = shape.steps * shape.epochs
        """The rows of `schedule` in use: a job may have fewer frames than the lane has room for."""
        self.schedule = zeros(self.scheduled, 4)
        self.margin, self.split, self.loss_weights = zeros(), zeros(dtype=torch.bool), zeros(len(LOSSES))
        self.vectors = zeros(shape.classes, shape.width)
        self.training_vectors = zeros(shape.training_classes, shape.width)
        self.seen = zeros(shape.seen, dtype=torch.int64)

        dtype = compute.for_lanes(shape.backbone).dtype
        self.images = zeros(shape.batch, *shape.backbone.input_shape(shape.size), dtype=dtype)

    def row(self, number: int) -> "Buffers":
        """One replicate's, on the same memory."""
        row = copy.copy(self)
        vars(row).update(
            {name: held[number] for name, held in vars(self).items() if isinstance(held, Tensor)}
        )
        return row

    def end_epoch(self, scores: Tensor, f1: Tensor, epoch: Tensor) -> None:
        """Note the validation, and keep the weights if they are the best so far. The earliest wins a tie.

        A replicate whose `epoch` is 0 is left as it is.
        """
        # A ReLU can swallow a NaN, so the loss alone would not show every divergence.
        total = scores.sum((-2, -1)) + self.parameters.sum(-1) + self.statistics.sum(-1)
        ended = epoch > 0
        better = ended & (f1 > self.best_f1 + F1_TIE)
        for chosen, now, kept in (
            (ended[..., None], torch.stack([f1, total.double()], -1), self.validation),
            (better[..., None], self.parameters, self.best_parameters),
            (better[..., None], self.statistics, self.best_statistics),
            (better, f1, self.best_f1),
            (better, epoch, self.best_epoch),
        ):
            torch.where(chosen, now, kept, out=kept)

    def return_to_best(self) -> None:
        self.parameters.copy_(self.best_parameters)
        self.statistics.copy_(self.best_statistics)

    @property
    def state_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.state.values())

    @property
    def state(self) -> dict[str, Tensor]:
        """All that a replicate carries from one epoch to the next, by its names in a checkpoint."""
        return {
            "parameters": self.parameters,
            "statistics": self.statistics,
            "first": self.first_moment,
            "second": self.second_moment,
            "step": self.step,
            "best_parameters": self.best_parameters,
            "best_statistics": self.best_statistics,
            "best_f1": self.best_f1,
            "best_epoch": self.best_epoch,
        }

    @property
    def operands(self) -> Operands:
        return Operands(self.images, self.parameters, self.gradients, self.statistics)

    def named(self, parameters: Tensor, statistics: Tensor) -> dict[str, Tensor]:
        """Views of two flat buffers under the names of a state dict."""
        return self.layout.views(parameters) | self.statistics_layout.views(statistics)
