"""Whole steps, evaluation and whole epochs against stock PyTorch, and a sweep over concurrency."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from endoshot.bench.cases.pictures import HD, SMALL, write_pictures
from endoshot.bench.cases.train_lanes import one_lane, sweep, sweep_name
from endoshot.bench.cases.train_peers import peer
from endoshot.bench.cases.train_task import EPOCH_STEPS, Expected, expect
from endoshot.bench.setup import COMPILED_PEER, Setup
from endoshot.bench.timing.ceiling import precisions
from endoshot.bench.timing.harness import CandidateError, Harness, Process
from endoshot.bench.timing.results import Candidate, Measurement, Results, Target, fastest, speedup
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
    log.info("train: taking a step of the reference")
    try:
        candidates = _candidates(names, setup, scratch)
        for other in precisions(setup)[1:]:
            again = _candidates([n for n in names if n != "usual"], replace(setup, precision=other), scratch)
            candidates += [candidate._replace(precision=other) for candidate in again]
    except CandidateError as error:
        return Results([Measurement("train", candidate="the reference", failure=str(error))])
    if COMPILED_PEER in names:
        log.info("train: torch.compile takes minutes the first time, and comes from the cache afterwards")
    with Harness(setup, rounds=5, seconds=TURN_SECONDS[setup.device]) as harness:
        found = harness.race("train", candidates)
    steps = EPOCH_STEPS["cpu" if setup.quick else setup.device]
    notes = [
        "Frames are synthetic. `usual` decodes JPEG files in a DataLoader, whose workers' memory is not "
        "counted, and loops over frames for the ranking loss. `eager` is channels-last on decoded frames.",
        f"An epoch is {steps} steps, validation on a quarter as many frames, the history and a checkpoint. "
        "Its rate counts the training frames, and is compared with the peers' bare step.",
        "`checkpoint` waits for the whole write, which a run does not; so its share is an upper bound.",
        "Every candidate is credited with the products of direct convolutions, pooling first in transitions.",
        "The rows of the sweep share one process: their GPU memory is that of all its lanes."
        if on_gpu
        else f"Rows are in {setup.precision} unless they say otherwise. vs equal: against peers alike in that.",
    ]
    checkpoint = fastest(found, "checkpoint", "fused")
    share = 100 * checkpoint.median / CHECKPOINT_SECONDS if checkpoint else None
    saving = Target(f"a checkpoint every {CHECKPOINT_SECONDS:.0f} s, % of a replicate's time", share, "<=", 2)
    return Results(found, [*(_gpu_targets(found) if on_gpu else _cpu_targets(found)), saving], notes)


def _candidates(names: list[str], setup: Setup, scratch: Path) -> list[Candidate]:
    with Process() as process:
        expected = process.call(expect, setup)
    pictures = write_pictures(scratch, ".jpg", SMALL if setup.quick else HD) if "usual" in names else []
    ours = [Candidate(n, partial(one_lane, n, setup, expected, scratch)) for n in names if n in BACKENDS]
    peers = [
        Candidate(n, partial(peer, n, setup, expected, pictures), peer=True) for n in names if n in PEERS
    ]
    # Last, so that on a GPU the sweep takes only the memory that the others leave.
    return ours + peers + (_sweep(setup, expected) if "sweep" in names else [])


def _sweep(setup: Setup, expected: Expected) -> list[Candidate]:
    cores = usable_cores()
    if setup.device == "cuda":
        return [Candidate("sweep", partial(sweep, setup, expected, setup.concurrency or GPU_LANES, cores))]
    divisions = [(lanes, max(1, cores // lanes)) for lanes in setup.concurrency]
    divisions = divisions or [(min(cores, MOST_LANES), max(1, cores // MOST_LANES)), (1, 1)]
    return [
        Candidate(sweep_name(lanes, threads), partial(sweep, setup, expected, [lanes], threads))
        for lanes, threads in dict.fromkeys(divisions)
    ]


def _best_fused(found: list[Measurement], case: str) -> Measurement | None:
    """The best number of lanes, in the benchmark's own precision."""
    swept = [m.candidate for m in found if m.candidate.startswith("fused, ") and not m.precision]
    return fastest(found, case, "fused", *swept)


def _gpu_targets(found: list[Measurement]) -> list[Target]:
    best, step = _best_fused(found, "step"), partial(fastest, found, "step")
    name = best.candidate if best else "fused"
    return [
        Target(f"{name} against eager", speedup(best, step("eager")), ">=", 30),
        Target(f"{name}, frames/s (stated for an H100)", best.rate if best else None, ">=", 10_000),
        Target(f"{name} against {COMPILED_PEER}", speedup(best, step(COMPILED_PEER)), ">=", 2),
        Target("GiB a lane", best.lane_peak / 2**30 if best else None, "<=", 2),
    ]


def _cpu_targets(found: list[Measurement]) -> list[Target]:
    """One replicate against the peers in its precision; then the best division of the cores against any peer."""
    at = partial(fastest, found)
    stock, eager = at("step", "eager", COMPILED_PEER), at("step", "eager")
    rival = stock.candidate if stock else "stock PyTorch"
    peak = max((m.host_peak for m in found if m.candidate == "fused"), default=0)
    memory = peak / eager.host_peak if peak and eager and eager.host_peak else None
    evaluation = speedup(at("evaluation", "fused"), at("evaluation", "eager"))
    targets = [
        Target(f"a step against {rival}", speedup(at("step", "fused"), stock), ">=", 2),
        Target("whole epochs against that bare step", speedup(at("epochs", "fused"), stock), ">=", 1.85),
        Target("evaluation against eager", evaluation, ">=", 2),
        Target("one replicate's peak memory against eager's", memory, "<=", 0.5),
    ]
    for case, goal in (("step", 2 if has_bf16_instructions() else 3.2), ("evaluation", 2.2)):
        lead = speedup(_best_fused(found, case), at(case))
        targets.append(Target(f"the best {case} against the fastest peer", lead, ">=", goal))
    return targets
