"""From files to a frozen model's features. Decoding, the model and writing all overlap."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from itertools import chain, islice

import numpy as np
import torch

from endoshot.engine.backbones import gpu_embedder
from endoshot.engine.backbones.embedder import CpuEmbedder, Engine
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.log import Note, progress
from endoshot.loaders.common.threads import map_ahead
from endoshot.loaders.decode import decode, readable
from endoshot.loaders.pretrained import Pretrained
from endoshot.loaders.source import Pixels, Source

FRAMES_A_CORE = 16  # of a batch on a CPU, at whose end the cores wait for each other
GPU_THREADS = 3  # one stages its batch, one's batch runs, and one writes

Features = dict[int, np.ndarray]
"""By row: i for source i of N, and N + i for the same frame flipped."""


class Extractor:
    """It loads the model for the first frame that needs it, and keeps it. `decoder` is `dali` or `pillow`."""

    def __init__(self, model: Pretrained, engine: Engine, decoder: str) -> None:
        self.model, self.engine, self.decoder = model, engine, decoder
        self._embed: Callable[[Sequence[Pixels], Sequence[bool]], np.ndarray] | None = None

    def __call__(
        self,
        sources: Sequence[Source],
        wanted: np.ndarray,
        unreadable: dict[int, str],
        note: Note,
        write: Callable[[Features], None] = lambda features: None,
    ) -> Generator[Features, None, None]:
        """The rows of the mask `wanted` [2, N], a batch at a time. `write` gets each first, on another thread."""
        rows, count, gpu = np.flatnonzero(wanted.any(0)).tolist(), len(sources), self.engine.device.index
        batch = FRAMES_A_CORE * torch.get_num_threads() if gpu is None else gpu_embedder.BATCH
        threads = 1 if gpu is None else GPU_THREADS

        def work(frames: dict[int, Pixels]) -> Features:
            assert self._embed
            vectors = self._embed(list(frames.values()), [row >= count for row in frames])
            if not (is_finite := np.isfinite(vectors).all(1)).all():
                source = sources[list(frames)[is_finite.argmin()] % count]
                raise InputError(f"{source.path}: the backbone gives features that are not finite")
            write(features := dict(zip(frames, vectors, strict=True)))
            return features

        take = None if gpu is None else gpu_embedder.frames_on_device
        decoded = decode([sources[row] for row in rows], self.model.size, self.decoder, gpu, note, take)
        views = (
            (row + flipped * count, frame)
            for row, frame in readable(((rows[index], one) for index, one in decoded), unreadable)
            for flipped in (0, 1)
            if wanted[flipped, row]
        )
        batches = iter(lambda: dict(islice(views, batch)), {})
        with closing(decoded), progress("Computed", int(wanted.sum()), "feature vectors") as bar:
            if first := next(batches, None):
                self._embed = self._embed or self._start(list(first.values()))
                with closing(map_ahead(work, chain([first], batches), threads=threads)) as results:
                    for features in results:
                        bar.update(len(features))
                        yield features

    def embed(self, frames: list[Pixels]) -> np.ndarray:
        """`[N, width]`, for frames that are in memory and have the model's size."""
        self._embed = self._embed or self._start(frames)
        return self._embed(frames, [False] * len(frames))

    def _start(self, first: list[Pixels]) -> Callable[[Sequence[Pixels], Sequence[bool]], np.ndarray]:
        if self.engine.device.type == "cuda":
            return gpu_embedder.GpuEmbedder(self.model, self.engine, first)
        embed = CpuEmbedder(self.model, self.engine, [np.asarray(frame) for frame in first])
        return lambda frames, flipped: embed(
            np.stack([one[:, ::-1] if flip else one for one, flip in zip(frames, flipped, strict=True)])
        )
