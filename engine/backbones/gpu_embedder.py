"""A frozen model on a GPU: large batches of one shape, on a stream of their own, under a CUDA graph."""

import copy
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from endoshot.engine.backbones.embedder import Engine
from endoshot.kernels.compare import relative_error
from endoshot.kernels.gpu.capture import capture, waits_for_device
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.log import log
from endoshot.loaders.pretrained import Pretrained
from endoshot.loaders.pretrained.model import load_network
from endoshot.loaders.source import Pixels

BATCH = 256
QUEUED = 7  # batches of frames that may wait on the device
ROUNDING = {"fp32": 1e-4, "bf16": 1e-2}  # allowed between a frame's features with and without the graph


def frames_on_device(batch: Any) -> Sequence[Tensor]:
    """A copy of DALI's output on a GPU, which is complete when its pipeline's `run` returns.

    DALI reuses that memory once we drop it, whatever torch's streams have yet to read. Hence the wait, which is
    not for the model's stream.
    """
    lent = torch.from_dlpack(batch.as_tensor())
    frames = lent.clone()
    torch.cuda.current_stream(frames.device).synchronize()
    return frames.unbind()


class GpuEmbedder:
    """Threads may call it at once: one stages its frames while the batch of another runs."""

    def __init__(self, model: Pretrained, engine: Engine, first: Sequence[Pixels]) -> None:
        """The graph is compared with the plain model on the frames `first`."""
        self._model, self._engine, self._turn = model, engine, threading.Lock()
        self._stream, self._replay = torch.cuda.Stream(engine.device), None
        network, batch = load_network(model), BATCH
        while batch:
            try:
                with torch.cuda.stream(self._stream):
                    self._allocate(network, batch)
                    if engine.name == "graph":
                        self._replay = self._capture(first[:batch])
                    else:
                        self._step()
                self._stream.synchronize()
            except torch.OutOfMemoryError:
                batch //= 2
            else:
                del self._reserve
                if batch < BATCH:
                    log.warning(f"Taking {batch} frames at a time, as {2 * batch} do not fit into the GPU")
                return
        raise InputError(
            f"--backbone {model.name}: does not fit into the GPU's free memory; use --device cpu"
        )

    def __call__(self, frames: Sequence[Pixels], flipped: Sequence[bool]) -> np.ndarray:
        """float32 [N, width]. The frames may lie on the host or on the device."""
        torch.cuda.set_device(self._engine.device)  # or a thread that pins memory would open the first GPU
        batch, parts = len(self._pixels), []
        for start in range(0, len(frames), batch):
            own = frames[start : start + batch]
            pinned, flags = self._stage(own), torch.tensor(flipped[start : start + batch]).pin_memory()
            done = torch.cuda.Event(blocking=True)  # a thread that spins would take a core from the decoder
            with self._turn, torch.cuda.stream(self._stream):
                self._load(own, pinned)
                self._flipped[: len(own)].copy_(flags, non_blocking=True)
                (self._replay or self._step)()
                features = self._features[: len(own)].to("cpu", non_blocking=True)
                done.record()
            done.synchronize()
            parts.append(features.numpy())
        return np.concatenate(parts)

    def _allocate(self, network: nn.Module, batch: int) -> None:
        """The network is copied, as its text tower may still be needed on the CPU."""
        model, device = self._model, self._engine.device
        self._network: nn.Module = nn.Identity()  # frees that of a batch that did not fit
        moved: dict[int, Any] = {id(one): one.to(device) for one in network.buffers()}
        moved |= {id(one): nn.Parameter(one.detach().to(device)) for one in network.parameters()}
        self._network = copy.deepcopy(network, moved)
        self._mean, self._std = torch.tensor([model.mean, model.deviation], device=device)
        self._pixels = torch.zeros((batch, model.size, model.size, 3), dtype=torch.uint8, device=device)
        self._flipped = torch.zeros(batch, dtype=torch.bool, device=device)
        self._features = torch.zeros((batch, model.width), device=device)
        # Held until the batch is known to fit.
        self._reserve = self._pixels.new_empty((QUEUED, *self._pixels.shape))

    @torch.no_grad()
    def _step(self) -> None:
        """Always on the whole buffer, so that a frame's features do not depend on how many are left."""
        pixels = torch.where(self._flipped[:, None, None, None], self._pixels.flip(2), self._pixels)
        images = (pixels / 255 - self._mean) / self._std
        # Timing would let each thread and each command choose another algorithm, which rounds otherwise.
        timed, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
        try:
            with self._engine.autocast(cache=False):
                self._features.copy_(self._network(images.permute(0, 3, 1, 2)))
        finally:
            torch.backends.cudnn.benchmark = timed

    def _capture(self, frames: Sequence[Pixels]) -> Callable[[], None] | None:
        """The graph's replay, or None with a warning."""
        pinned = self._stage(frames)
        self._load(frames, pinned)
        self._step()  # also the warm-up: the libraries cannot start during a capture
        plain = self._features[: len(frames)].cpu()
        self._pixels.zero_()  # so that a graph that holds on to these frames fails the comparison
        try:
            if waits_for_device(self._step):
                raise RuntimeError("it waits for the device")
            graph = capture(self._step, stream=self._stream)
            self._load(frames, pinned)
            graph.replay()
            error = max(map(relative_error, self._features[: len(frames)].cpu(), plain))
            if error > ROUNDING[self._engine.precision]:
                raise RuntimeError(f"the graph's features differ from the plain model's by {error:.1e}")
            return graph.replay
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as cause:
            log.warning(f"Running {self._model.name} without a CUDA graph: {str(cause).splitlines()[0]}")
            return None

    @staticmethod
    def _stage(frames: Sequence[Pixels]) -> Tensor | None:
        """Those on the host, at their places in pinned memory. torch reuses the block once it has been read."""
        on_host = {place: frame for place, frame in enumerate(frames) if isinstance(frame, np.ndarray)}
        if not on_host:
            return None
        pinned = torch.empty((len(frames), *frames[0].shape), dtype=torch.uint8, pin_memory=True)
        values = pinned.numpy()
        for place, frame in on_host.items():
            values[place] = frame
        return pinned

    def _load(self, frames: Sequence[Pixels], pinned: Tensor | None) -> None:
        if pinned is not None:
            self._pixels[: len(frames)].copy_(pinned, non_blocking=True)
        for place, frame in enumerate(frames):
            if isinstance(frame, Tensor):
                self._pixels[place].copy_(frame)
