"""The terms that all candidates share, and what the hardware gives at best: its peak of arithmetic, and a copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from endoshot.bench.setup import Setup
from endoshot.bench.timing.harness import Harness
from endoshot.bench.timing.results import Candidate, Measurement, Offers
from endoshot.engine.device.machine import Compute, computing, find_device, usable_cores
from endoshot.kernels.dense.native import NativePrimitives
from endoshot.kernels.processor import has_bf16_instructions

SPIN_STEPS = 200_000
Ceiling = dict[str, float]
"""Operations a second in each precision, and for `copy` the bytes read and written a second."""


@contextmanager
def same_terms(setup: Setup, backend: str = "fused", threads: int = 0) -> Iterator[Compute]:
    """The device, precision, cores and cuDNN switches that every candidate gets."""
    compute = Compute(find_device(setup.device), backend, setup.precision, threads or usable_cores())
    with computing(compute.threads):
        yield compute


def precisions(setup: Setup) -> list[str]:
    """The benchmark's own, and the other if a user of this processor might take that instead."""
    others = ("fp32", "bf16") if has_bf16_instructions() else ("fp32",)
    return [setup.precision, *(p for p in others if p != setup.precision and setup.device == "cpu")]


def _limits(setup: Setup) -> Offers:
    """A library's large product, and on a CPU a loop in registers. Only the former uses AMX."""
    with same_terms(setup) as compute:
        source, copy = torch.ones(2, 1 << (20 if setup.quick else 27), device=compute.device)
        limits = [Measurement("copy", partial(copy.copy_, source), 2 * source.nbytes)]
        side = 256 if setup.quick else 8192 if source.is_cuda else 1024
        for precision in precisions(setup):
            dtype = replace(compute, precision=precision).dtype
            a, b, product = torch.randn(3, side, side, dtype=dtype, device=compute.device)
            limits.append(Measurement(precision, partial(torch.mm, a, b, out=product), 2 * side**3))
            if source.is_cpu:
                spin = partial(NativePrimitives(compute.threads).spin, SPIN_STEPS, dtype)
                limits.append(Measurement(precision, spin, spin()))
        yield limits


def measure_ceiling(setup: Setup) -> Ceiling:
    """The best of several rounds, as a limit should be; empty if they failed."""
    with Harness(replace(setup, rounds=None, trace=False), rounds=5, seconds=1) as harness:
        limits = harness.race("ceiling", [Candidate("the hardware", partial(_limits, setup))])
    if any(m.failure for m in limits):
        return {}
    return {one.case: max(m.work / min(m.seconds) for m in limits if m.case == one.case) for one in limits}
