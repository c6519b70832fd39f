"""Each kernel alone against eager torch, compiled torch and scikit-learn, over a range of sizes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from endoshot.bench.cases.kernel_jobs import SMALL, Call, KernelJob, dense_job
from endoshot.bench.setup import COMPILED_PEER, Setup
from endoshot.bench.timing.ceiling import same_terms
from endoshot.bench.timing.harness import Harness
from endoshot.bench.timing.results import (
    Candidate,
    Measurement,
    Offers,
    Results,
    Target,
    fastest,
    speedup,
    within,
)
from endoshot.engine.configure.build import release_memory
from endoshot.engine.configure.tiles import with_tiles
from endoshot.engine.lanes.dry_run import random_task
from endoshot.kernels.compare import relative_error
from endoshot.kernels.dense.cases import NAMES
from endoshot.kernels.gpu.capture import capture

CANDIDATES = ("endoshot", "eager", COMPILED_PEER, "scikit-learn")
METRICS = ("topk", "auroc")
CHOICES = (*CANDIDATES, *SMALL, *NAMES)
DENSE_INPUTS = {  # of DenseNet-121: the image's side over the map's, and channels
    "stem": [(1, 3)],
    "max_pool": [(2, 64)],
    "conv1x1": [(4, 128), (16, 640), (32, 896)],
    "conv3x3": [(4, 128), (16, 128)],
    "mean_pool": [(4, 256)],
    "project": [(8, 256)],
    "global_pool": [(32, 1024)],
    "norm": [(4, 128)],
}
CALLS_PER_GRAPH = 8


def sizes(name: str, setup: Setup) -> list[tuple[int, ...]]:
    settings = setup.settings()
    batch, side = settings.batch_size, settings.image_size
    if name in NAMES:
        inputs = DENSE_INPUTS[name.removesuffix("_backward")]
        return [(batch, side // step, channels) for step, channels in inputs]
    ranges: dict[str, list[tuple[int, ...]]] = {
        "ranking": [(batch, 4), (batch, 100), (256, 100)],
        "topk": [(1, 2000, 7), (25, 20_000, 7), (1, 20_000, 100)],
        "auroc": [(1, 2000, 7), (25, 10_000, 7)],
        "adam": [(100_000,), (8_000_000,)],
        "gather": [(batch, side), (8 * batch, side)],
    }
    return ranges[name]


def measure(
    case: str, job: KernelJob, call: Call, graphed: bool, work: int = 1, unit: str = ""
) -> Measurement:
    """If `graphed`, the calls are timed in a CUDA graph, as a step runs them: most are shorter than a launch."""
    errors = [
        relative_error(got.to(want.device), want)
        for got, want in zip(call(), job.want, strict=True)
        if got is not None and want is not None
    ]
    checked, calls = within(case, max(errors), job.bound), CALLS_PER_GRAPH if graphed else 1
    repeat = _graph_replay(call) if graphed else call
    repeat()  # a graph's first replay uploads it
    operations, moved = calls * job.operations, calls * job.bytes
    return Measurement(case, repeat, calls * work, unit, operations=operations, bytes=moved, checked=checked)


def _graph_replay(call: Call) -> Callable[[], None]:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()

    def repeated() -> None:
        for _ in range(CALLS_PER_GRAPH):
            call()

    return capture(repeated, stream=stream).replay


def _prepare(candidate: str, setup: Setup, case: str, name: str, size: tuple[int, ...]) -> Offers:
    with same_terms(setup) as compute:
        release_memory()
        if name in NAMES and candidate == "endoshot":
            variant, _ = random_task(setup.settings(), compute.device, setup.settings().batch_size, 1)
            compute = with_tiles(compute, variant.shape)
        job = dense_job(name, compute, *size) if name in NAMES else SMALL[name](compute, *size)
        if candidate == "endoshot":
            call = job.ours
        elif candidate == "eager":
            call = job.stock(lambda function: function)
        elif candidate == COMPILED_PEER:
            torch.compiler.reset()  # or past its limit of shapes it would go on in eager mode
            call = job.stock(partial(torch.compile, dynamic=False))
        else:
            assert job.sklearn is not None
            call = job.sklearn
        yield [measure(case, job, call, graphed=setup.device == "cuda" and candidate != "scikit-learn")]


def run(setup: Setup, scratch: Path) -> Results:
    found: list[Measurement] = []
    with Harness(setup, rounds=5, seconds=0.08) as harness:
        for name in setup.chosen([*SMALL, *NAMES]):
            entered = [n for n in setup.chosen(CANDIDATES) if n != "scikit-learn" or name in METRICS]
            for size in sizes(name, setup)[: 1 if setup.quick else None]:
                shape = (size[0], size[1], *size[1:]) if name in NAMES else size
                case = f"{name} {'x'.join(map(str, shape))}"
                candidates = [
                    Candidate(n, partial(_prepare, n, setup, case, name, size), peer=n != "endoshot")
                    for n in entered
                ]
                found += harness.race(case, candidates)
    notes = [
        "Sizes: ranking (forward and backward) frames x classes; topk and auroc replicates x frames x classes; "
        "adam parameters; gather frames x side; the others their input map.",
        "Stock dense ops get contiguous inputs and given statistics, and are not charged for concatenating. "
        "Eager Adam is torch's fused one. For topk, scikit-learn gives only the counts behind F1.",
    ]
    if setup.device != "cuda":
        return Results(found, [], notes)
    notes.append("All but scikit-learn are timed inside CUDA graphs.")
    return Results(found, [_lead(found, "ranking"), _lead(found, "topk")], notes)


def _lead(found: list[Measurement], name: str) -> Target:
    cases = {m.case for m in found if m.case.startswith(name)}
    leads = [speedup(fastest(found, case, "endoshot"), fastest(found, case, COMPILED_PEER)) for case in cases]
    least = None if None in leads else min(filter(None, leads), default=None)
    return Target(f"{name} against {COMPILED_PEER}, at its worst size", least, ">=", 1)
