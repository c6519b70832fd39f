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
from endoshot.bench.timing.results import Candidate, Measurement, Results
from endoshot.engine.configure.capacity import MOST_LANES
from endoshot.engine.device.machine import usable_cores
from endoshot.loaders.common.log import log

PEERS = ("usual", "eager", COMPILED_PEER)
BACKENDS = ("fused", "compiled", "reference")
CHOICES = (*BACKENDS, "sweep", *PEERS)
GPU_LANES = (2, 4, 8, 16, MOST_LANES)
# A scheduler can take a second to spread a woken process's threads over the cores, which would hurt the peers most.
TURN_SECONDS = {"cpu": 3.0, "cuda": 1.0}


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
        "`checkpoint` waits for the whole write, which a run does not.",
        "Every candidate is credited with the products of direct convolutions, pooling first in transitions.",
        "The rows of the sweep share one process: their GPU memory is that of all its lanes."
        if on_gpu
        else f"Rows are in {setup.precision} unless they say otherwise. vs equal: against peers alike in that.",
    ]
    return Results(found, notes)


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
