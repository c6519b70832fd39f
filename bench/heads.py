"""Training the heads on stored features: `fused` against a plain loop on each core, and against vmap."""

from functools import partial
from pathlib import Path

from endoshot.bench.cases.heads_peers import HeadTask, first_epoch, loops, vmapped
from endoshot.bench.cases.train_lanes import train_together
from endoshot.bench.setup import Setup
from endoshot.bench.timing.ceiling import same_terms
from endoshot.bench.timing.harness import Harness
from endoshot.bench.timing.results import Candidate, Measurement, Offers, Results, Target, fastest, speedup
from endoshot.engine.configure.build import build_lanes
from endoshot.engine.configure.capacity import MOST_LANES
from endoshot.engine.device.machine import usable_cores
from endoshot.engine.plan.sampling import training_plan

CASES, CANDIDATES = ("adapter", "mlp"), ("fused", "loop", "vmap")
CHOICES = (*CASES, *CANDIDATES)
CONDITIONS = {"precision": "fp32", "backbone": "frozen", "image_size": "none"}  # whatever the setup's are
WIDTH, STEPS, GOAL = 768, 64, 3.0


def _fused(setup: Setup, task: HeadTask, count: int) -> Offers:
    with same_terms(setup, "fused", threads=1) as compute:
        variant, data = task.make(compute.device)
        lanes = build_lanes(variant, compute.for_lanes(variant.shape.backbone), data, count)
        checked = task.check(first_epoch(lanes, variant))
        plan = training_plan(variant.selection.train, variant.settings, 0, 1)
        epoch = partial(train_together, lanes, plan)
        yield [Measurement(task.head, epoch, len(lanes) * task.steps, "steps", checked=checked)]


def run(setup: Setup, scratch: Path) -> Results:
    cores, on_gpu, results = usable_cores(), setup.device == "cuda", Results([])
    width, steps, most = (32, 4, 3) if setup.quick else (WIDTH, STEPS, MOST_LANES)
    for head in setup.chosen(CASES):
        task = HeadTask(head, width, setup.settings().batch_size, steps)
        ways = {
            "fused": partial(_fused, setup, task, most if on_gpu else cores),
            "loop": partial(loops, setup, task, 1 if on_gpu else cores),
            "vmap": partial(vmapped, setup, task, sorted({min(cores, most), most})),
        }
        candidates = [Candidate(name, ways[name], peer=name != "fused") for name in setup.chosen(CANDIDATES)]
        with Harness(setup, rounds=5, seconds=2) as harness:
            found = harness.race(head, candidates)
        results.measurements += found
        if not on_gpu:
            lead = speedup(fastest(found, head, "fused"), fastest(found, head))
            results.targets.append(Target(f"{head}: fused over the fastest peer", lead, ">=", GOAL))
    results.notes.append(
        f"Steps of all replicates together, on synthetic features of width {width}, in fp32. The peers use torch's "
        "fused Adam, flush denormals, and get the adapter's input ready-made."
    )
    return results
