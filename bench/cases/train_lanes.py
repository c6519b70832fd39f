"""Our side of `bench train`: the engine's own lanes, training loop and writer."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from endoshot.bench.cases.train_task import Expected, make_task
from endoshot.bench.setup import Setup
from endoshot.bench.timing.ceiling import same_terms
from endoshot.bench.timing.trials import Figure, Trial, Trials, all_within
from endoshot.engine.configure.build import add_lanes, release_memory
from endoshot.engine.configure.tiles import with_tiles
from endoshot.engine.device.machine import Compute
from endoshot.engine.lanes.device_data import download
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.lanes.streams import Work, Yield, interleave
from endoshot.engine.plan.jobs import Job, Variant
from endoshot.engine.plan.sampling import training_plan
from endoshot.engine.run.folder import TEST_FRAMES, Record, Run, VariantRecord
from endoshot.engine.train.loop import train_replicate
from endoshot.engine.train.progress import Progress, frames_per_epoch
from endoshot.engine.train.writer import ReplicateWriter
from endoshot.engine.verify.steps import check_concurrency, check_step
from endoshot.loaders.common.log import log
from endoshot.loaders.tables.csv_io import write_table

STEPS_AT_ONCE = {"cpu": 1, "cuda": 16}


class Replicate:
    """`train_replicate` with a checkpoint after every epoch, paused after each epoch's last step."""

    def __init__(self, lane: Lane, variant: Variant, folder: Path) -> None:
        self._lane, self._job = lane, Job(variant, 0)
        variants = {variant.name: VariantRecord(variant.settings, variant.classes, 1, {}, {}, [], None)}
        run = Run(folder, Record("", "", "", str(folder), {}, {}, {}, {}, {}, [], variants))
        write_table(folder / TEST_FRAMES, ("path", "labels", "split"), [("unused.png", "", "test")])
        self._writer = ReplicateWriter(run, False)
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


def _checked_lanes(
    setup: Setup, compute: Compute, expected: Expected, count: int
) -> tuple[list[Lane], Variant, float]:
    """Up to `count` lanes, each with a replicate of its own."""
    variant, data = make_task(setup, compute.device)
    lanes: list[Lane] = []
    if not add_lanes(lanes, count, variant.shape, with_tiles(compute, variant.shape), data):
        log.warning(f"Out of GPU memory: there is room for {len(lanes)} lanes")
    checked = all_within(check_step(lanes[-1], variant, expected.tensors, expected.stock_errors))
    if compute.device.type == "cuda" and compute.backend != "reference":
        checked = max(checked, all_within(check_concurrency(lanes, variant)))
    release_memory()

    def begin(lane: Lane, number: int) -> Work:
        lane.reset(Job(variant, number))
        yield from lane.train(training_plan(variant.selection.train, variant.settings, number, 1)[:1])

    interleave([(lane.stream, begin(lane, number)) for number, lane in enumerate(lanes)])
    return lanes, variant, checked


def _steps(lanes: Sequence[Lane], variant: Variant, expected: Expected, name: str = "") -> Trial:
    plan = training_plan(variant.selection.train, variant.settings, 0, 1)
    plan = plan[: STEPS_AT_ONCE[lanes[0].compute.device.type]]
    steps = len(plan) * len(lanes)
    figure = Figure("step", name, "frames", steps * variant.shape.batch, steps * expected.training)
    return Trial(figure, lambda: interleave([(lane.stream, lane.train(plan)) for lane in lanes]))


def _scoring(lanes: Sequence[Lane], variant: Variant, expected: Expected, name: str = "") -> Trial:
    val = variant.selection.val
    frames = len(val) * len(lanes)
    figure = Figure("evaluation", name, "frames", frames, expected.evaluation * frames / variant.shape.batch)
    return Trial(figure, lambda: interleave([(lane.stream, lane.score(val)) for lane in lanes]))


def _noted(trials: list[Trial], lanes: list[Lane], checked: float) -> list[Trial]:
    for figure, _ in trials:
        figure.checked, figure.lanes, figure.store_bytes = checked, len(lanes), lanes[0].data.pixels.nbytes
    return trials


def one_lane(backend: str, setup: Setup, expected: Expected, scratch: Path) -> Trials:
    """Steps and evaluation; for `fused` also whole epochs and a checkpoint alone."""
    with same_terms(setup, backend) as compute:
        [lane], variant, checked = _checked_lanes(setup, compute, expected, 1)
        trials = [_steps([lane], variant, expected), _scoring([lane], variant, expected)]
        shape, scoring = variant.shape, trials[1].figure.operations
        if backend == "fused":
            replicate = Replicate(lane, variant, scratch / "run")
            for _ in range(2 if compute.device.type == "cuda" else 1):  # the second compiles top-k
                replicate.epoch()
            frames, operations = shape.steps * shape.batch, shape.steps * expected.training + scoring
            trials += [
                Trial(Figure("epochs", "", "frames", frames, operations, against="step"), replicate.epoch),
                Trial(Figure("checkpoint"), replicate.checkpoint),
            ]
        yield _noted(trials, [lane], checked)


def sweep(setup: Setup, expected: Expected, counts: Sequence[int], threads: int) -> Trials:
    """`fused` on the first so many of one set of lanes. Counts past what fits are lowered."""
    with same_terms(setup, "fused", threads) as compute:
        lanes, variant, checked = _checked_lanes(setup, compute, expected, max(counts))
        label = partial(sweep_name, threads=threads if compute.device.type == "cpu" else 0)
        fitting = sorted({min(count, len(lanes)) for count in counts})
        trials = [_steps(lanes[:n], variant, expected, label(n)) for n in fitting]
        if compute.device.type == "cpu" and len(lanes) > 1:
            trials.append(_scoring(lanes, variant, expected, label(len(lanes))))
        yield _noted(trials, lanes, checked)


def sweep_name(lanes: int, threads: int) -> str:
    name = f"fused, {lanes} lane{'s' * (lanes > 1)}"
    return f"{name} x {threads} core{'s' * (threads > 1)}" if threads else name
