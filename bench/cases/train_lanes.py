"""Our side of `bench train`: the engine's own lanes, training loop and writer."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from endoshot.bench.cases.train_task import Expected, all_within, make_task
from endoshot.bench.setup import Setup
from endoshot.bench.timing.ceiling import same_terms
from endoshot.bench.timing.results import Measurement, Offers
from endoshot.engine.configure.build import add_lanes, release_memory
from endoshot.engine.configure.tiles import with_tiles
from endoshot.engine.device.machine import Compute
from endoshot.engine.lanes.device_data import download
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.lanes.streams import Work, Yield, interleave
from endoshot.engine.plan.jobs import Job, Variant
from endoshot.engine.plan.sampling import training_plan
from endoshot.engine.run.folder import Record, Run, VariantRecord
from endoshot.engine.train.loop import train_replicate
from endoshot.engine.train.progress import Progress, frames_per_epoch
from endoshot.engine.train.writer import ReplicateWriter
from endoshot.engine.verify.steps import check_concurrency, check_step
from endoshot.loaders.common.log import log
from endoshot.loaders.tables.frames import no_frames

STEPS_AT_ONCE = {"cpu": 1, "cuda": 16}


class Replicate:
    """`train_replicate` with a checkpoint after every epoch, paused after each epoch's last step."""

    def __init__(self, lane: Lane, variant: Variant, folder: Path) -> None:
        self._lane, self._job = lane, Job(variant, 0)
        variants = {variant.name: VariantRecord(variant.settings, variant.classes, 1, {}, {}, [], None)}
        run = Run(folder, Record("", "", "", str(folder), {}, {}, {}, {}, {}, [], variants))
        self._writer = ReplicateWriter(run, no_frames(folder, folder), tensorboard=False)
        self._progress = Progress(run, [self._job], shown=False)
        self._work = train_replicate(lane, self._job, self._writer, self._progress, checkpoint_every=0)

    def epoch(self) -> None:
        """Validation, history and checkpoint of the last epoch, then the steps of the next."""
        goal = self._progress.frames_left(self._job) - frames_per_epoch(self._job)

        def work() -> Work:
            for turn in self._work:
                yield turn
                if self._progress.frames_left(self._job) == goal:
                    return
            raise RuntimeError("the replicate stopped early")

        self._finish(work())

    def checkpoint(self) -> None:
        def work() -> Work:
            snapshot = download(self._lane.buffers.state)
            yield Yield.DRAIN
            self._writer.checkpoint(self._job, snapshot, [])

        self._finish(work())

    def _finish(self, work: Work) -> None:
        interleave([(self._lane.stream, work)])
        self._writer.settle()
        self._writer.check()


def start_replicates(lanes: Sequence[Lane], variant: Variant, plan: np.ndarray) -> None:
    """Give each lane a replicate of its own, and warm it up on `plan`."""

    def start(lane: Lane, number: int) -> Work:
        lane.reset(Job(variant, number))
        yield from lane.train(plan)

    interleave([(lane.stream, start(lane, number)) for number, lane in enumerate(lanes)])


def train_together(lanes: Sequence[Lane], plan: np.ndarray) -> None:
    interleave([(lane.stream, lane.train(plan)) for lane in lanes])


class Lanes:
    """Up to `count` lanes that have passed the engine's checks, and the work that is timed on them."""

    def __init__(self, setup: Setup, compute: Compute, expected: Expected, count: int) -> None:
        variant, data = make_task(setup, compute.device)
        lanes: list[Lane] = []
        if not add_lanes(lanes, count, variant.shape, with_tiles(compute, variant.shape), data):
            log.warning(f"Out of GPU memory: there is room for {len(lanes)} lanes")
        checked = all_within(check_step(lanes[-1], variant, expected.tensors, expected.stock_errors))
        if compute.device.type == "cuda" and compute.backend != "reference":
            checked = max(checked, all_within(check_concurrency(lanes, variant)))
        release_memory()
        self.lanes, self.variant, self._expected = lanes, variant, expected
        plan = training_plan(variant.selection.train, variant.settings, 0, 1)
        self._plan = plan[: STEPS_AT_ONCE[setup.device]]
        self.measurement = partial(
            Measurement, checked=checked, lanes=len(lanes), store_bytes=data.pixels.nbytes
        )
        start_replicates(lanes, variant, plan[:1])

    def steps(self, count: int, name: str = "") -> Measurement:
        repeat = partial(train_together, self.lanes[:count], self._plan)
        frames = count * len(self._plan) * self.variant.shape.batch
        operations = frames * self._expected.training
        return self.measurement("step", repeat, frames, "frames", operations=operations, candidate=name)

    def scoring(self, name: str = "") -> Measurement:
        def repeat() -> None:
            interleave([(lane.stream, lane.score(self.variant.selection.val)) for lane in self.lanes])

        frames = len(self.lanes) * len(self.variant.selection.val)
        operations = frames * self._expected.evaluation
        return self.measurement("evaluation", repeat, frames, "frames", operations=operations, candidate=name)


def one_lane(backend: str, setup: Setup, expected: Expected, scratch: Path) -> Offers:
    """Steps and evaluation; for `fused` also whole epochs and a checkpoint alone."""
    with same_terms(setup, backend) as compute:
        one = Lanes(setup, compute, expected, 1)
        offered = [one.steps(1), one.scoring()]
        if backend == "fused":
            replicate = Replicate(one.lanes[0], one.variant, scratch / setup.precision)
            for _ in range(2 if setup.device == "cuda" else 1):  # the second compiles top-k
                replicate.epoch()
            frames = one.variant.shape.steps * one.variant.shape.batch
            operations = frames * expected.training + offered[1].operations
            offered += [
                one.measurement(
                    "epochs", replicate.epoch, frames, "frames", operations=operations, against="step"
                ),
                one.measurement("checkpoint", replicate.checkpoint),
            ]
        yield offered


def sweep(setup: Setup, expected: Expected, counts: Sequence[int], threads: int) -> Offers:
    """`fused` on the first so many of one set of lanes. Counts past what fits are lowered."""
    with same_terms(setup, "fused", threads) as compute:
        lanes, on_cpu = Lanes(setup, compute, expected, max(counts)), setup.device == "cpu"
        most, name = len(lanes.lanes), partial(sweep_name, threads=threads if on_cpu else 0)
        offered = [lanes.steps(n, name(n)) for n in sorted({min(count, most) for count in counts})]
        yield [*offered, lanes.scoring(name(most))] if on_cpu and most > 1 else offered


def sweep_name(lanes: int, threads: int) -> str:
    name = "fused, 1 lane" if lanes == 1 else f"fused, {lanes} lanes"
    return f"{name} x {threads} {'core' if threads == 1 else 'cores'}" if threads else name
