"""Measure the host's time for one step of 25 GPU lanes, without a GPU: python scripts/host_time.py

The real training loop and scheduler run on synthetic frames. Every CUDA call does nothing, so the driver's own time
is left out. A streamed store's frames are gathered as they would be, and copied once more in place of their upload.
"""

import statistics
import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from endoshot import Settings
from endoshot.engine.device.machine import Compute
from endoshot.engine.lanes.dry_run import random_task
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.lanes.streams import CudaStream, interleave
from endoshot.engine.plan.jobs import Job
from endoshot.engine.run.folder import Record, Run
from endoshot.engine.train.loop import train_replicate
from endoshot.engine.train.progress import Progress
from endoshot.engine.train.writer import ReplicateWriter
from endoshot.loaders.tables.frames import no_frames

LANES, FRAMES, WARM_UP, STEPS = 25, 2000, 20, 100
SETTINGS = Settings(backbone="densenet21")  # a graph's replay costs Python the same for any network
EVENT = SimpleNamespace(query=lambda: True)
STREAM = SimpleNamespace(wait_stream=id, record_event=lambda: EVENT, synchronize=int)
IDLE_CUDA = {
    "Stream": lambda device: STREAM,
    "stream": nullcontext,
    "current_stream": id,
    "set_device": id,
    "graph_pool_handle": int,
}


def step_seconds(folder: Path, streamed: bool) -> list[float]:
    compute = Compute(torch.device("cpu"), "fused", "bf16", 1)
    variant, data = random_task(SETTINGS, compute.device, FRAMES, 16)
    variant = replace(variant, selection=replace(variant.selection, train=np.tile(np.arange(FRAMES), 10)))
    run = Run(folder, Record("", "", "", "", {}, {}, {}, {}, {}, [], {}))
    jobs = [Job(variant, number) for number in range(LANES)]
    writer = ReplicateWriter(run, no_frames(folder, folder), tensorboard=False)
    progress = Progress(run, jobs, shown=False)
    data = replace(data, streamed=streamed)
    lanes = [Lane(variant.shape, compute, data, stream=CudaStream(compute)) for _ in jobs]
    times, untrained = [], progress.frames_left(jobs[-1])

    def between() -> None:
        writer.check()
        progress.show()
        if max(map(progress.frames_left, jobs[-3:])) < untrained - WARM_UP * SETTINGS.batch_size:
            times.append(time.thread_time())
        if len(times) > STEPS:
            raise TimeoutError

    works = [train_replicate(lane, job, writer, progress, 1e9) for lane, job in zip(lanes, jobs, strict=True)]
    with suppress(TimeoutError):
        interleave([(lane.stream, work) for lane, work in zip(lanes, works, strict=True)], between)
    return list(np.diff(times))


if __name__ == "__main__":
    torch.set_num_threads(1)
    with (
        TemporaryDirectory() as scratch,
        mock.patch.multiple(torch.cuda, **IDLE_CUDA),
        mock.patch.object(CudaStream, "capture", lambda stream, step, rewind: int),
    ):
        for store in ("resident", "streamed"):
            seconds = statistics.median(step_seconds(Path(scratch), store == "streamed"))
            rate = LANES * SETTINGS.batch_size / seconds
            print(
                f"{store} store: {1000 * seconds:.2f} ms a step of {LANES} lanes, room for {rate:,.0f} frames/s"
            )
