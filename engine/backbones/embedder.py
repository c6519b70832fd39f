"""A frozen model on a CPU, and the name of each way to run one."""

from typing import NamedTuple

import numpy as np
import torch

from endoshot.loaders.pretrained import Pretrained, library_versions
from endoshot.loaders.pretrained.model import load_network

BATCH = 8  # always filled, so that a frame's features do not depend on how many are left


class Engine(NamedTuple):
    """How a frozen model runs. The back end `reference` means the library's plain model; all others are alike."""

    device: torch.device
    precision: str
    backend: str

    @property
    def uses_graph(self) -> bool:
        return self.device.type == "cuda" and self.backend != "reference"

    def autocast(self, cache: bool) -> torch.autocast:
        """With `cache` it keeps the rounded weights until it ends, which a CUDA graph would outlive."""
        return torch.autocast(self.device.type, torch.bfloat16, self.precision == "bf16", cache_enabled=cache)


def embedder_key(model: Pretrained, engine: Engine) -> list[object]:
    """All that decides the features apart from the model and the frames. It is part of a feature store's key.

    Another way to run the model must add its name here, or it would share its stores with these.
    """
    versions = library_versions("torch", model.library)
    return ["graph" if engine.uses_graph else "plain", engine.device.type, engine.precision, versions]


class CpuEmbedder:
    def __init__(self, model: Pretrained, engine: Engine) -> None:
        self._network, self._engine = load_network(model), engine
        self._mean, self._std = torch.tensor([model.mean, model.deviation])

    @torch.no_grad()
    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """float32 [N, width] from uint8 [N, size, size, 3]."""
        features = []
        with self._engine.autocast(cache=True):
            for start in range(0, len(frames), BATCH):
                pixels = frames[np.minimum(np.arange(start, start + BATCH), len(frames) - 1)]
                images = (torch.from_numpy(pixels) / 255 - self._mean) / self._std
                features.append(self._network(images.permute(0, 3, 1, 2)).float())
        return torch.cat(features)[: len(frames)].numpy()
