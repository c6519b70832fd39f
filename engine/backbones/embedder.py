"""A frozen model on a CPU, and the name of each way to run one."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from endoshot import _native
from endoshot.engine.backbones.tuned_vit import tuned
from endoshot.kernels.processor import instruction_set
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.log import log
from endoshot.loaders.pretrained import OWN, Pretrained, library_versions
from endoshot.loaders.pretrained.model import behaviour, load_network

BATCH = 8  # always filled, so that a frame's features do not depend on how many are left
CHECKED = 2  # frames on which the tuned model is compared with the library's


class Engine(NamedTuple):
    """How a frozen model runs. The back end `reference` means the library's plain model; all others are alike."""

    device: torch.device
    precision: str
    backend: str

    @property
    def name(self) -> str:
        """`plain`, `graph`, or `tuned`, which is plain for all but vision transformers."""
        if self.backend == "reference":
            return "plain"
        return "graph" if self.device.type == "cuda" else "tuned"

    def autocast(self, cache: bool) -> torch.autocast:
        """With `cache` it keeps the rounded weights until it ends, which a CUDA graph would outlive."""
        return torch.autocast(self.device.type, torch.bfloat16, self.precision == "bf16", cache_enabled=cache)


def embedder_key(model: Pretrained, engine: Engine) -> list[object]:
    """All that decides the features apart from the model and the frames. It is part of a feature store's key.

    Another way to run the model must add its name here, or it would share its stores with these.
    """
    versions = library_versions("torch", model.library)
    rounding = _native.vit_kernels(instruction_set(), "int8").levels if engine.precision == "int8" else None
    return [engine.name, engine.device.type, engine.precision, rounding, versions, *behaviour(model)]


class CpuEmbedder:
    """A vision transformer runs a frame on each core, which beats sharing every product among them."""

    def __init__(self, model: Pretrained, engine: Engine, first: Sequence[np.ndarray]) -> None:
        self._network, self._engine, self._threads = load_network(model), engine, torch.get_num_threads()
        self._mean, self._std = torch.tensor([model.mean, model.deviation])
        images = self._images(np.stack(sorted(first, key=np.std)[-CHECKED:]))  # a video may begin black
        # A user's code may keep state between its steps, which threads would share.
        may_tune = engine.name == "tuned" and model.library != OWN
        self._tuned = tuned(self._network, images, engine.precision) if may_tune else None
        if self._tuned is None:
            if engine.precision == "int8":
                what = "runs through its own code" if model.library == OWN else "is none"
                raise InputError(
                    f"--precision int8 is for standard vision transformers, and {model.name} {what}"
                )
            log.info(f"Running {model.name} through {model.library}")

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """float32 [N, width] from uint8 [N, size, size, 3]."""
        return (self._in_batches(frames) if self._tuned is None else self._one_by_one(frames)).numpy()

    def _one_by_one(self, frames: np.ndarray) -> Tensor:
        @torch.no_grad()
        def embed(frame: np.ndarray) -> Tensor:
            assert self._tuned
            return self._tuned(self._images(frame[None]))

        try:
            with ThreadPoolExecutor(self._threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
                return torch.cat(list(pool.map(embed, frames)))
        finally:
            # A new thread takes the number that was set last, by any thread.
            torch.set_num_threads(self._threads)

    @torch.no_grad()
    def _in_batches(self, frames: np.ndarray) -> Tensor:
        features = []
        with self._engine.autocast(cache=True):
            for start in range(0, len(frames), BATCH):
                pixels = frames[np.minimum(np.arange(start, start + BATCH), len(frames) - 1)]
                features.append(self._network(self._images(pixels)).float())
        return torch.cat(features)[: len(frames)]

    def _images(self, frames: np.ndarray) -> Tensor:
        return ((torch.from_numpy(frames) / 255 - self._mean) / self._std).permute(0, 3, 1, 2)
