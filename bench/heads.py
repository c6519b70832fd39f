"""Training the heads on stored features: `fused` against a plain loop on each core, and against vmap."""

from functools import partial
from pathlib import Path

from endoshot.bench.cases.heads_peers import HeadTask, loops, vmapped
from endoshot.bench.setup import Setup
from endoshot.bench.timing.ceiling import same_terms
from endoshot.bench.timing.harness import Harness
from endoshot.bench.timing.trials import (
    Contender,
    Figure,
    Results,
    Target,
    Trial,
    Trials,
    fastest_peer,
    find,
    speedup,
)
from endoshot.engine.configure.build import build_lanes
from endoshot.engine.configure.capacity import MOST_LANES
from endoshot.engine.device.machine import usable_cores
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.lanes.streams import Work, interleave
from endoshot.engine.plan.jobs import Job
from endoshot.engine.plan.sampling import training_plan

CASES, CONTENDERS = ("adapter", "mlp"), ("fused", "loop", "vmap")
CHOICES = (*CASES, *CONTENDERS)
CONDITIONS = {"precision": "fp32", "backbone": "frozen", "image_size": "none"}  # whatever the setup's are
WIDTH, STEPS, GOAL = 768, 64, 3.0


def _fused(setup: Setup, task: HeadTask, count: int) -> Trials:
    with same_terms(setup, "fused", threads=1) as compute:
        variant, data = task.make(compute.device)
        lanes = build_lanes(variant, compute.for_lanes(variant.shape.backbone), data, count)
        checked = task.check(task.first_losses(lanes[-1], variant))
        plan = training_plan(variant.selection.train, variant.settings, 0, 1)

        def begin(lane: Lane, number: int) -> Work:
            lane.reset(Job(variant, number))
            yield from lane.train(plan)

        def epoch() -> None:
            interleave([(lane.stream, lane.train(plan)) for lane in lanes])

        interleave([(lane.stream, begin(lane, number)) for number, lane in enumerate(lanes)])
        yield [Trial(Figure(task.head, "", "steps", len(lanes) * task.steps, checked=checked), epoch)]


def run(setup: Setup, scratch: Path) -> Results:
    cores, on_gpu, results = usable_cores(), setup.device == "cuda", Results([])
    width, steps, most = (32, 4, 3) if setup.quick else (WIDTH, STEPS, MOST_LANES)
    for head in setup.chosen(CASES):
        task = HeadTask(head, width, setup.settings().batch_size, steps)
        contenders = {
            "fused": Contender("fused", partial(_fused, setup, task, most if on_gpu else cores)),
            "loop": Contender(
                "a loop on each core", partial(loops, setup, task, 1 if on_gpu else cores), True
            ),
            "vmap": Contender("vmap", partial(vmapped, setup, task, sorted({min(cores, most), most})), True),
        }
        with Harness(setup.rounds or 5, 0 if setup.quick else 2) as harness:
            figures = harness.race(head, [contenders[name] for name in setup.chosen(CONTENDERS)])
        ours = find(figures, head, "fused")
        lead = speedup(ours, ours and fastest_peer(figures, ours))
        results.figures += figures
        results.targets += [Target(f"{head}: fused over the fastest peer", lead, ">=", GOAL)] * (not on_gpu)
    results.notes.append(
        f"Steps of all replicates together, on synthetic features of width {width}, in fp32. The peers use torch's "
        "fused Adam, flush denormals, and get the adapter's input ready-made."
    )
    return results
