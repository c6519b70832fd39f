"""Whole steps, evaluation and whole epochs against stock PyTorch, and a sweep over concurrency."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from endoshot.bench.cases.pictures import HD, SMALL, write_pictures
from endoshot.bench.cases.train_lanes import one_lane, sweep, sweep_name
from endoshot.bench.cases.train_peers import peer
from endoshot.bench.cases.train_task import EPOCH_STEPS, Expected, expect
from endoshot.bench.setup import COMPILED_PEER, Setup
from endoshot.bench.timing.ceiling import other_precision
from endoshot.bench.timing.harness import ContenderError, Harness
from endoshot.bench.timing.trials import (
    Contender,
    Figure,
    Results,
    Target,
    Trials,
    fastest_peer,
    find,
    speedup,
)
from endoshot.engine.configure.capacity import MOST_LANES
from endoshot.engine.device.machine import usable_cores
from endoshot.engine.settings import Options
from endoshot.kernels.processor import has_bf16_instructions
from endoshot.loaders.common.log import log

PEERS = ("usual", "eager", COMPILED_PEER)
BACKENDS = ("fused", "compiled", "reference")
CHOICES = (*BACKENDS, "sweep", *PEERS)
GPU_LANES = (2, 4, 8, 16, MOST_LANES)
# A scheduler can take a second to spread a woken process's threads over the cores, which would hurt the peers most.
TURN_SECONDS = {"cpu": 3.0, "cuda": 1.0}
# The engine saves when one more epoch would pass the allowance, so never sooner than halfway through it.
CHECKPOINT_SECONDS = Options().checkpoint_every / 2


def run(setup: Setup, scratch: Path) -> Results:
    on_gpu, names = setup.device == "cuda", setup.chosen(CHOICES)
    if not on_gpu:  # there they only repeat the peers
        names = [name for name in names if name not in BACKENDS[1:] or name in setup.only]
    pictures = write_pictures(scratch, ".jpg", SMALL if setup.quick else HD) if "usual" in names else []
    traces = setup.out / "traces" if setup.trace else None
    turn = 0.01 if setup.quick else TURN_SECONDS["cuda" if on_gpu else "cpu"]
    with Harness(setup.rounds or (2 if setup.quick else 5), turn, traces) as harness:
        log.info("train: taking a step of the reference")
        other = other_precision(setup)
        setups = [setup, replace(setup, precision=other)] if other else [setup]
        try:
            answers = [harness.apart(partial(expect, each)) for each in setups]
        except ContenderError as error:
            return Results([Figure("train", "the reference", failure=str(error))])
        contenders = _contenders(names, setup, answers[0], pictures, scratch)
        if other:
            again = [name for name in names if name != "usual"]
            contenders += [
                Contender(f"{name}, {other}", partial(_in_other_precision, prepare, other), is_peer)
                for name, prepare, is_peer in _contenders(again, setups[1], answers[1], [], scratch / other)
            ]
        if COMPILED_PEER in names:
            log.info("train: torch.compile takes minutes the first time, and comes from the cache afterwards")
        figures = harness.race("train", contenders)
    steps = EPOCH_STEPS["cpu" if setup.quick else setup.device]
    notes = [
        "Frames are synthetic. `usual` decodes JPEG files in a DataLoader, whose workers' memory is not "
        "counted, and loops over frames for the ranking loss. `eager` is channels-last on decoded frames.",
        f"An epoch is {steps} steps, validation on a quarter as many frames, the history and a checkpoint. "
        "Its rate counts the training frames, and is compared with the peers' bare step.",
        "`checkpoint` waits for the whole write, which a run does not; so its share is an upper bound.",
        "Every contender is credited with the products of direct convolutions, pooling first in transitions.",
    ]
    if other:
        notes.append(
            f"Rows are in {setup.precision} unless they say {other}. vs equal: against peers alike in that."
        )
    if on_gpu:
        notes.append("The rows of the sweep share one process: their GPU memory is that of all its lanes.")
    return Results(figures, _targets(figures, on_gpu) + ([] if on_gpu else _leads(figures)), notes)


def _contenders(
    names: list[str], setup: Setup, expected: Expected, pictures: list[Path], scratch: Path
) -> list[Contender]:
    ours = [Contender(n, partial(one_lane, n, setup, expected, scratch)) for n in names if n in BACKENDS]
    peers = [Contender(n, partial(peer, n, setup, expected, pictures), True) for n in names if n in PEERS]
    # Last, so that on a GPU the sweep takes only the memory that the others leave.
    return ours + peers + (_sweep(setup, expected) if "sweep" in names else [])


def _in_other_precision(prepare: Callable[[], Trials], precision: str) -> Trials:
    for trials in prepare():
        for figure, _ in trials:
            figure.precision = precision
            figure.contender = figure.contender and f"{figure.contender}, {precision}"
        yield trials


def _sweep(setup: Setup, expected: Expected) -> list[Contender]:
    cores = usable_cores()
    if setup.device == "cuda":
        return [Contender("sweep", partial(sweep, setup, expected, setup.concurrency or GPU_LANES, cores))]
    divisions = [(lanes, max(1, cores // lanes)) for lanes in setup.concurrency]
    divisions = divisions or [(min(cores, MOST_LANES), max(1, cores // MOST_LANES)), (1, 1)]
    return [
        Contender(sweep_name(lanes, threads), partial(sweep, setup, expected, [lanes], threads))
        for lanes, threads in dict.fromkeys(divisions)
    ]


def _leads(figures: list[Figure]) -> list[Target]:
    """On a CPU: the best division of the cores, against the fastest stock path at any precision."""
    ours = [f.contender for f in figures if f.contender.startswith("fused") and not f.precision]
    targets = []
    for case, goal in (("step", 2 if has_bf16_instructions() else 3.2), ("evaluation", 2.2)):
        best = find(figures, case, *ours)
        stock = best and fastest_peer(figures, best)
        text = f"{case}: {best.contender} against {stock.contender}" if best and stock else f"the best {case}"
        targets.append(Target(text, speedup(best, stock), ">=", goal))
    return targets


def _targets(figures: list[Figure], on_gpu: bool) -> list[Target]:
    at = partial(find, figures)
    step, eager, checkpoint = at("step", "fused"), at("step", "eager"), at("checkpoint", "fused")
    saving = Target(
        f"a checkpoint every {CHECKPOINT_SECONDS:.0f} s, % of a replicate's time",
        100 * checkpoint.median / CHECKPOINT_SECONDS if checkpoint else None,
        "<=",
        2,
    )
    if on_gpu:
        swept = [f for f in figures if f.case == "step" and f.contender.startswith("fused") and not f.failure]
        best = at("step", *(figure.contender for figure in swept))
        name, per_lane = best.contender if best else "fused", best.lane_peak / 2**30 if best else None
        return [
            Target(f"{name} against eager", speedup(best, eager), ">=", 30),
            Target(f"{name}, frames/s (stated for an H100)", best.rate if best else None, ">=", 10_000),
            Target(f"{name} against {COMPILED_PEER}", speedup(best, at("step", COMPILED_PEER)), ">=", 2),
            Target("GiB a lane", per_lane, "<=", 2),
            saving,
        ]
    stock = at("step", "eager", COMPILED_PEER)
    rival = f"the faster of eager and {COMPILED_PEER}"
    if stock and not (eager and at("step", COMPILED_PEER)):
        rival = f"{stock.contender} alone"
    peak = max((figure.host_peak for figure in figures if figure.contender == "fused"), default=0)
    memory = peak / eager.host_peak if peak and eager and eager.host_peak else None
    evaluation = speedup(at("evaluation", "fused"), at("evaluation", "eager"))
    return [
        Target(f"a step against {rival}", speedup(step, stock), ">=", 2),
        Target(
            "whole epochs against that peer's bare step", speedup(at("epochs", "fused"), stock), ">=", 1.85
        ),
        Target("evaluation against eager", evaluation, ">=", 2),
        Target("one replicate's peak memory against eager's", memory, "<=", 0.5),
        saving,
    ]
