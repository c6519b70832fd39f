"""A run's replicates at work on new frames, a chunk at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from endoshot.engine.configure.build import add_lanes
from endoshot.engine.device.machine import Compute, free_memory
from endoshot.engine.inference.replicates import Trained
from endoshot.engine.lanes.device_data import download, place_data, upload
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.lanes.streams import Work, Yield, interleave
from endoshot.engine.plan.jobs import LaneShape

GPU_LANES = 8  # one replicate's batch is too small to fill a GPU


class Ensemble:
    """On a GPU, a frame is uploaded once for all replicates, and so are their weights if they fit."""

    def __init__(self, shape: LaneShape, compute: Compute, models: Sequence[Trained]) -> None:
        """`shape.scored` is the most frames of a chunk."""
        device, backbone = compute.device, shape.backbone
        dtype = np.float32 if backbone.frozen else np.uint8
        chunk = np.zeros((shape.scored, *backbone.input_shape(shape.size)), dtype)
        self._data = place_data(chunk, np.zeros((0, 0), bool), device)
        self._models = [[one.parameters, one.statistics, torch.from_numpy(one.vectors)] for one in models]
        if 2 * sum(tensor.nbytes for model in self._models for tensor in model) < free_memory(device):
            self._models = [[tensor.to(device) for tensor in model] for model in self._models]
        count = min(len(models), GPU_LANES) if device.type == "cuda" and not backbone.frozen else 1
        self.lanes: list[Lane] = []
        add_lanes(self.lanes, count, shape, compute, self._data, trains=False)

    def score(self, frames: np.ndarray) -> np.ndarray:
        """float64 `[replicates, frames, classes]`, from pixels or from a frozen backbone's features."""
        self._data.pixels[: len(frames)].copy_(torch.from_numpy(frames))  # done before any lane starts
        scores: dict[int, Tensor] = {}

        def work(lane: Lane, numbers: range) -> Work:
            held = lane.buffers.parameters, lane.buffers.statistics, lane.buffers.vectors
            for number in numbers:
                for buffer, tensor in zip(held, self._models[number], strict=True):
                    upload(buffer, tensor)
                final = yield from lane.final_scores(np.arange(len(frames)))
                scores[number] = download({"scores": final})["scores"]
            yield Yield.DRAIN

        numbers, count = range(len(self._models)), len(self.lanes)
        interleave([(lane.stream, work(lane, numbers[i::count])) for i, lane in enumerate(self.lanes)])
        return torch.stack([scores[number] for number in numbers]).double().numpy()
