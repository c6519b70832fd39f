"""The pool of lanes that all of a run's jobs pass through."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sized
from dataclasses import dataclass, replace

import torch

from endoshot.engine.configure.build import add_lanes, build_lanes, must_stream, release_memory, too_large
from endoshot.engine.configure.capacity import lane_bytes, spare_lanes
from endoshot.engine.configure.tiles import with_tiles
from endoshot.engine.device.machine import Compute, Rank, free_memory
from endoshot.engine.lanes.device_data import Data, place_data
from endoshot.engine.lanes.kinds import how_heads_run, is_stacked
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.lanes.streams import Work, Yield, interleave, result_of
from endoshot.engine.plan.inputs import Inputs
from endoshot.engine.plan.jobs import Job, LaneShape, Variant
from endoshot.engine.run.folder import Run
from endoshot.engine.settings import AUTO, Options
from endoshot.engine.train.estimate import results_seconds, time_estimate
from endoshot.engine.train.loop import train_replicate
from endoshot.engine.train.progress import Progress
from endoshot.engine.train.record import record_notice
from endoshot.engine.train.saving import StoppedError, deferring_signals
from endoshot.engine.train.writer import ReplicateWriter
from endoshot.loaders.common.errors import listed
from endoshot.loaders.common.locks import is_held
from endoshot.loaders.common.log import log

WAIT_SECONDS = 0.5


@dataclass
class Pool:
    run: Run
    inputs: Inputs
    options: Options
    compute: Compute
    concurrency: int
    rank: Rank

    def train(self, jobs: list[Job]) -> None:
        """Return when every job has ended, here or in another process.

        A rank starts on its own share, then takes what nobody holds: also the jobs of a rank that has died.
        """
        self._jobs, self._noted, self._owes_estimate = jobs, set[str](), self.rank.number == 0
        self._writer = ReplicateWriter(self.run, self.inputs.frames, self.options.tensorboard)
        self._progress = Progress(
            self.run, jobs, shown=self.rank.number == 0, afterwards=results_seconds(jobs)
        )
        left = list(dict.fromkeys(jobs[self.rank.number :: self.rank.world] + jobs))
        awaited: set[str] = set()
        try:
            while left:
                kinds = {
                    variant: self._kind_of_lane(variant)
                    for variant in dict.fromkeys(job.variant for job in left)
                }
                for kind in dict.fromkeys(kinds.values()):
                    self._train_shape([job for job in left if kinds[job.variant] == kind])
                left = [job for job in left if self._writer.folder(job).outcome() is None]
                held = [job.place for job in left if is_held(self._writer.folder(job).lock)]
                if not awaited.issuperset(held):
                    log.info(f"Waiting for other processes that are training {listed(held)}")
                awaited = set(held)
                if left:
                    time.sleep(WAIT_SECONDS)
                    self._progress.show()
        finally:
            self._writer.settle()
            self._progress.close(finished=not left)

    def _kind_of_lane(self, variant: Variant) -> LaneShape:
        """Folds differ in their numbers of frames, and share lanes. Only a stack needs epochs of one length."""
        shape = variant.shape._replace(scored=0)
        return shape if is_stacked(shape, self.compute) else shape._replace(steps=0)

    def _train_shape(self, jobs: list[Job]) -> None:
        waiting, turn = deque(jobs), threading.Lock()

        def claim() -> Job | None:
            with turn:
                while waiting:
                    if self._writer.claim(job := waiting.popleft()):
                        return job
            return None

        # No more than this rank's share at once, so that the other ranks find work.
        count = min(self.concurrency, -(-len(jobs) // self.rank.world))
        firsts = [job for _ in range(count) if (job := claim())]
        if not firsts:
            return
        variants = list(dict.fromkeys(job.variant for job in jobs))
        longest = max(variants, key=lambda variant: variant.shape.steps)
        try:
            self._run_lanes(
                replace(longest, least_scored=max(v.shape.scored for v in variants)), firsts, claim, waiting
            )
        except torch.OutOfMemoryError:
            if self._writer.stopping.is_set():  # the error has taken the place of the signal
                raise KeyboardInterrupt from None
            if len(firsts) == 1:
                raise too_large(jobs[0].variant.shape, self.compute.device) from None
            self.concurrency = len(firsts) // 2
            self._note(
                f"Out of GPU memory: going on from the checkpoints with a concurrency of {self.concurrency}"
            )
        self._writer.settle()
        self._writer.check()
        release_memory()

    def _note(self, notice: str, level: int = logging.WARNING) -> None:
        if notice in self._noted:
            return
        self._noted.add(notice)
        log.log(level, notice)
        for part in dict.fromkeys(job.variant.part for job in self._jobs):
            record_notice(self.run.folder, part, notice)

    def _run_lanes(
        self, variant: Variant, firsts: list[Job], claim: Callable[[], Job | None], waiting: Sized
    ) -> None:
        """The lanes are built for `variant`."""
        compute = with_tiles(self.compute.for_lanes(variant.shape.backbone), variant.shape)
        pixels = self.inputs.store(variant)
        streamed = must_stream(pixels.nbytes, variant.shape, compute, len(firsts))
        data = place_data(pixels, self.inputs.frames.labels, compute.device, streamed)
        self._describe(variant.shape, compute, data)
        spare = self._spare_lanes(firsts, len(waiting))
        lanes = build_lanes(variant, compute, data, len(firsts), self._note)
        if self._owes_estimate and (
            variant.shape.head.trains or not any(map(self._progress.frames_left, self._jobs))
        ):
            log.info(time_estimate(lanes, firsts[0], self._jobs, self._progress, self.rank.world))
            self._owes_estimate = False
        self._progress.start()
        claimed = deque(firsts)

        def next_job() -> Job | None:
            try:
                return claimed.popleft()
            except IndexError:
                return claim()

        def work(lane: Lane) -> Work:
            with contextlib.suppress(StoppedError):
                while job := (yield from result_of(lane.stream.aside(next_job))):
                    yield from train_replicate(
                        lane, job, self._writer, self._progress, self.options.checkpoint_every
                    )
                    self._progress.end(job)

        def late(lane: Lane) -> Work:
            while len(waiting) > spare and not self._writer.stopping.is_set():
                yield Yield.QUEUED
            yield from work(lane)

        def between() -> None:
            self._writer.check()
            self._progress.show()

        usual = len(lanes)
        add_lanes(lanes, usual + spare, variant.shape, compute, data)
        works = [(lane.stream, (work if i < usual else late)(lane)) for i, lane in enumerate(lanes)]
        with deferring_signals(self._writer.stopping):
            interleave(works, between, usual if spare else None)
            self._writer.settle()
            self._writer.check()

    def _describe(self, shape: LaneShape, compute: Compute, data: Data) -> None:
        if compute.device.type == "cuda":
            kind = "feature" if shape.backbone.frozen else "frame"
            place = "streamed from the host" if data.streamed else "resident on the GPU"
            log.info(f"The {kind} store ({data.pixels.nbytes / 2**30:.1f} GiB) is {place}")
        if shape.backbone.frozen:
            self._note(f"The head {shape.head.name} {how_heads_run(shape, compute)}", logging.INFO)

    def _spare_lanes(self, firsts: list[Job], waiting: int) -> int:
        """None on a GPU, beyond a concurrency that the user set, or if other ranks may take the last jobs."""
        if self.compute.device.type != "cpu" or self.options.concurrency != AUTO or self.rank.world > 1:
            return 0
        room = free_memory(self.compute.device) // lane_bytes(firsts[0].variant.shape, self.compute)
        return spare_lanes(len(firsts) + waiting, len(firsts), room)
