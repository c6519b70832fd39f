"""What the hardware gives at best: a large matrix product, and a large copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from endoshot.bench.harness import Harness
from endoshot.bench.setup import Setup
from endoshot.bench.trials import Contender, Figure, Trial, Trials
from endoshot.engine.machine import Compute, computing, find_device, find_precision, usable_cores


class Ceiling(NamedTuple):
    """Operations a second, and bytes read and written a second."""

    operations: float
    bytes: float

    def share(self, figure: Figure) -> float:
        """The time that the nearer limit allows, over the time taken."""
        return max(figure.operations / self.operations, figure.bytes / self.bytes) / figure.median


@contextmanager
def same_terms(setup: Setup, backend: str = "fused", threads: int = 0) -> Iterator[Compute]:
    """The device, precision, cores and cuDNN switches that every contender gets."""
    device = find_device(setup.device)
    precision = find_precision(setup.precision, device, "compiled")
    compute = Compute(device, backend, precision, threads or usable_cores())
    with computing(compute.threads):
        yield compute


def _limits(setup: Setup) -> Trials:
    with same_terms(setup) as compute:
        side = 256 if setup.quick else 8192 if compute.device.type == "cuda" else 3072
        a, b, product = torch.randn(3, side, side, dtype=compute.dtype, device=compute.device)
        source, copy = torch.ones(2, 1 << (20 if setup.quick else 27), device=compute.device)
        trials = [
            Trial(Figure("product", work=2 * side**3), partial(torch.mm, a, b, out=product)),
            Trial(Figure("copy", work=2 * source.nbytes), partial(copy.copy_, source)),
        ]
        for trial in trials:
            trial.repeat()
        yield trials


def measure_ceiling(setup: Setup) -> Ceiling | None:
    """The best of several rounds, as a limit should be; None if they failed."""
    with Harness(5, 0.01 if setup.quick else 0.3) as harness:
        figures = harness.race("ceiling", [Contender("the hardware", partial(_limits, setup))])
    if any(figure.failure for figure in figures):
        return None
    return Ceiling(*(figure.work / min(figure.seconds) for figure in figures))
