"""Lanes behind a frozen backbone, whose store holds features and whose step is the heads alone."""

from collections.abc import Sequence

import numpy as np
import torch

from endoshot.engine.lanes.lane import Lane, Start
from endoshot.engine.lanes.streams import Work, Yield
from endoshot.engine.model.heads import ADAPTER_MEAN
from endoshot.kernels.heads import Objective, head_steps

FRAMES_A_TURN = 1024


class FeatureLane(Lane):
    """Trains through its back end, a step at a time. It scores many batches at once, as that needs no graph."""

    def score(self, frames: np.ndarray) -> Work:
        for start in range(0, len(frames), FRAMES_A_TURN):
            features = self.data.features(frames[start : start + FRAMES_A_TURN])
            self.scores(len(frames))[start : start + FRAMES_A_TURN] = self.backend.score_features(features)
            yield Yield.QUEUED

    def store_rows(self, plan: np.ndarray) -> np.ndarray:
        """Flipped frames follow all the others in the store."""
        return plan[..., 0] + plan[..., 5] * len(self.data.labels)


class NativeLane(FeatureLane):
    """Trains a head and a loss that name a `native_step` on a CPU, with many steps in each call of the C++."""

    def load(self, start: Start) -> None:
        super().load(start)
        settings = start.settings
        split = settings.optimizer == "split"
        head, loss = self.shape.head.native_step, self.shape.loss.native_step
        assert head and loss
        self._objective = Objective(loss, settings.margin, settings.loss_weights, split)
        self._adapter_mean = self.backend.head_tensors[ADAPTER_MEAN] if head == "adapter" else None

    def train(self, plan: np.ndarray, loss_sums: Sequence[float] = ()) -> Work:
        b, steps = self.buffers, max(1, FRAMES_A_TURN // self.shape.batch)
        self._begin_sums(loss_sums)
        for start in range(0, len(plan), steps):
            batches = plan[start : start + steps]
            inputs = self.data.features(self.store_rows(batches).ravel())
            truth = self.data.truth(batches[..., 0].ravel()).index_select(1, b.seen)
            b.loss_sums += head_steps(
                inputs.unflatten(0, batches.shape[:2]),
                truth.unflatten(0, batches.shape[:2]),
                b.training_vectors,
                b.layout,
                (b.parameters, b.first_moment, b.second_moment),
                b.schedule[int(b.step) :][: len(batches)],
                self._objective,
                self._adapter_mean,
            ).sum(0, dtype=torch.float64)
            b.step += len(batches)
            self.steps_in_turn = len(batches)
            yield Yield.QUEUED
