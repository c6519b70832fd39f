"""Each kernel alone against eager torch, compiled torch and scikit-learn, over a range of sizes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from endoshot.bench.cases import kernel_jobs
from endoshot.bench.cases.kernel_jobs import Call, KernelJob
from endoshot.bench.setup import COMPILED_PEER, Setup
from endoshot.bench.timing.ceiling import same_terms
from endoshot.bench.timing.harness import Harness
from endoshot.bench.timing.trials import (
    Contender,
    Figure,
    Results,
    Target,
    Trial,
    Trials,
    find,
    speedup,
    within,
)
from endoshot.engine.configure.build import release_memory
from endoshot.engine.configure.tiles import with_tiles
from endoshot.engine.lanes.dry_run import random_task
from endoshot.kernels.compare import relative_error
from endoshot.kernels.dense.cases import NAMES
from endoshot.kernels.gpu.capture import capture

CONTENDERS = ("endoshot", "eager", COMPILED_PEER, "scikit-learn")
SMALL: dict[str, Callable[..., KernelJob]] = {
    "ranking": kernel_jobs.ranking_job,
    "topk": kernel_jobs.topk_job,
    "auroc": kernel_jobs.auroc_job,
    "adam": kernel_jobs.adam_job,
    "gather": kernel_jobs.gather_job,
}
METRICS = ("topk", "auroc")
CHOICES = (*CONTENDERS, *SMALL, *NAMES)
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
        return [(batch, side // step, channels) for step, channels in inputs[: 1 if setup.quick else None]]
    ranges: dict[str, list[tuple[int, ...]]] = {
        "ranking": [(batch, 4), (batch, 100), (256, 100)],
        "topk": [(1, 2000, 7), (25, 20_000, 7), (1, 20_000, 100)],
        "auroc": [(1, 2000, 7), (25, 10_000, 7)],
        "adam": [(100_000,), (8_000_000,)],
        "gather": [(batch, side), (8 * batch, side)],
    }
    return ranges[name][: 1 if setup.quick else None]


def checked_trial(figure: Figure, job: KernelJob, call: Call, graphed: bool) -> Trial:
    """If `graphed`, the calls are timed in a CUDA graph, as a step runs them: most are shorter than a launch."""
    errors = [
        relative_error(got.to(want.device), want)
        for got, want in zip(call(), job.want, strict=True)
        if got is not None and want is not None
    ]
    figure.checked = within(figure.case, max(errors), job.bound)
    calls = CALLS_PER_GRAPH if graphed else 1
    figure.work *= calls
    figure.operations, figure.bytes = calls * job.operations, calls * job.bytes
    if not graphed:
        call()
        return Trial(figure, call)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()

    def repeated() -> None:
        for _ in range(calls):
            call()

    graph = capture(repeated, stream=stream)
    graph.replay()  # the first replay uploads the graph
    return Trial(figure, graph.replay)


def _contend(contender: str, setup: Setup, case: str, name: str, size: tuple[int, ...]) -> Trials:
    with same_terms(setup) as compute:
        release_memory()
        if name in NAMES and contender == "endoshot":
            variant, _ = random_task(setup.settings(), compute.device, setup.settings().batch_size, 1)
            compute = with_tiles(compute, variant.shape)
        job = SMALL.get(name, partial(kernel_jobs.dense_job, name))(compute, *size)
        if contender == "endoshot":
            call = job.ours
        elif contender == "eager":
            call = job.stock(lambda function: function)
        elif contender == COMPILED_PEER:
            torch.compiler.reset()  # or past its limit of shapes it would go on in eager mode
            call = job.stock(partial(torch.compile, dynamic=False))
        else:
            assert job.sklearn is not None
            call = job.sklearn
        yield [checked_trial(Figure(case), job, call, setup.device == "cuda" and contender != "scikit-learn")]


def run(setup: Setup, scratch: Path) -> Results:
    figures: list[Figure] = []
    traces = setup.out / "traces" if setup.trace else None
    with Harness(
        setup.rounds or (2 if setup.quick else 5), 0.002 if setup.quick else 0.08, traces
    ) as harness:
        for name in setup.chosen([*SMALL, *NAMES]):
            entered = [n for n in setup.chosen(CONTENDERS) if n != "scikit-learn" or name in METRICS]
            for size in sizes(name, setup):
                shape = (size[0], size[1], *size[1:]) if name in NAMES else size
                case = f"{name} {'x'.join(map(str, shape))}"
                prepare = [partial(_contend, contender, setup, case, name, size) for contender in entered]
                contenders = [Contender(n, p, n != "endoshot") for n, p in zip(entered, prepare, strict=True)]
                figures += harness.race(case, contenders)
    notes = [
        "Sizes: ranking (forward and backward) frames x classes; topk and auroc replicates x frames x classes; "
        "adam parameters; gather frames x side; the others their input map.",
        "Stock dense ops get contiguous inputs and given statistics, and are not charged for concatenating. "
        "Eager Adam is torch's fused one. For topk, scikit-learn gives only the counts behind F1.",
    ]
    if setup.device != "cuda":
        return Results(figures, [], notes)
    notes.append("All but scikit-learn are timed inside CUDA graphs.")
    return Results(figures, [_lead(figures, "ranking"), _lead(figures, "topk")], notes)


def _lead(figures: list[Figure], name: str) -> Target:
    cases = {figure.case for figure in figures if figure.case.startswith(name)}
    leads = [speedup(find(figures, case, "endoshot"), find(figures, case, COMPILED_PEER)) for case in cases]
    least = None if None in leads else min(filter(None, leads), default=None)
    return Target(f"{name} against {COMPILED_PEER}, at its worst size", least, ">=", 1)
