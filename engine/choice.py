"""Turning `auto` into a back end, a precision, threads and lanes. A GPU's choice is measured and remembered."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from endoshot.engine.capacity import MOST_LANES, lane_bytes, threads_per_replicate
from endoshot.engine.crew import (
    add_lanes,
    first_lane,
    needs_proof,
    place_store,
    release_memory,
    too_large,
)
from endoshot.engine.errors import FaultyPathError
from endoshot.engine.jobs import Job, Shape, Variant
from endoshot.engine.lane_checks import check_concurrency
from endoshot.engine.machine import Compute, computing, find_precision, free_memory, usable_cores
from endoshot.engine.settings import AUTO, Options
from endoshot.engine.trial import frames_per_second
from endoshot.engine.tuned import remembered, with_tiles

Notify = Callable[[str], None]
GPU_BACKENDS = ("fused", "compiled", "reference")
TRIAL_SECONDS = 1.0
WORTHWHILE = 1.03  # more lanes must gain this much over fewer


def choose_on_cpu(options: Options, shapes: list[Shape], jobs: int) -> tuple[Compute, int]:
    """The path and the number of lanes. `fused` starts at once and is the fastest, but is fp32 only."""
    device, cores = torch.device("cpu"), usable_cores()
    backend = options.backend
    if backend == AUTO:
        backend = "reference" if options.precision == "bf16" else "fused"
    compute = Compute(device, backend, find_precision(options.precision, device, backend), 1)
    largest = max(shapes, key=lambda shape: lane_bytes(shape, compute))
    fitting = free_memory(device) // lane_bytes(largest, compute)
    if not fitting:
        raise too_large(largest, device)
    lanes = min(jobs, fitting, MOST_LANES if options.concurrency == AUTO else int(options.concurrency))
    if options.threads != AUTO:
        threads = int(options.threads)
    elif options.concurrency == AUTO:
        threads = threads_per_replicate(cores, jobs, lanes)
    else:
        threads = max(1, cores // lanes)
    if options.concurrency == AUTO:
        lanes = max(1, min(lanes, cores // threads))
    return replace(compute, threads=threads), lanes


def choose_on_gpu(
    options: Options,
    device: torch.device,
    variant: Variant,
    pixels: np.ndarray,
    labels: np.ndarray,
    jobs: int,
    notify: Notify,
) -> tuple[Compute, int]:
    """Check each candidate against the reference, time those that pass, and take the fastest."""
    backends = GPU_BACKENDS if options.backend == AUTO else (options.backend,)
    most = min(jobs, MOST_LANES if options.concurrency == AUTO else int(options.concurrency))
    threads = min(4, usable_cores()) if options.threads == AUTO else int(options.threads)

    def path(backend: str) -> Compute:
        compute = Compute(device, backend, find_precision(options.precision, device, backend), threads)
        return with_tiles(compute, variant.shape, notify)

    def measure() -> dict[str, Any]:
        rates: dict[tuple[str, int], float] = {}
        wrong: list[bool] = []
        for backend in backends:
            try:
                trials = _time_lanes(
                    path(backend), variant, pixels, labels, most, options.concurrency == AUTO, notify
                )
                rates |= {(backend, lanes): rate for lanes, rate in trials.items()}
            except Exception as error:  # a compiler can fail in any way; the next candidate may do without it
                if len(backends) == 1 and not isinstance(error, torch.OutOfMemoryError):
                    raise
                notify(f"Not using the {backend} back end: {type(error).__name__}: {str(error)[:500]}")
                wrong.append(not isinstance(error, torch.OutOfMemoryError))
            release_memory()
        if not rates:
            raise (
                FaultyPathError("no back end runs on this GPU; try --device cpu")
                if any(wrong)
                else too_large(variant.shape, device)
            )
        backend, lanes = max(rates, key=rates.__getitem__)
        # What stopped a candidate, such as a missing compiler, may be mended by the next run.
        return {"backend": backend, "lanes": lanes, "rate": rates[backend, lanes], "provisional": any(wrong)}

    # Free memory is part of the question, so that a choice made beside another process does not stick.
    room = round(2 * math.log2(max(1, free_memory(device))))
    question = [variant.shape[:4], backends, most, options.concurrency, options.precision, room]
    with computing(threads):  # as in training, or the compiler would trace everything again
        if len(backends) == 1 and (options.concurrency != AUTO or most == 1):
            return path(backends[0]), most
        choice = remembered("choices", device, question, measure)
    notify(
        f"Fastest on this GPU: {choice['backend']} with {choice['lanes']} lanes, {choice['rate']:,.0f} frames/s"
    )
    return path(choice["backend"]), choice["lanes"]


def _time_lanes(
    compute: Compute,
    variant: Variant,
    pixels: np.ndarray,
    labels: np.ndarray,
    most: int,
    sweep: bool,
    notify: Notify,
) -> dict[int, float]:
    """Frames/s by number of lanes, doubling them for as long as that is right, fits and pays."""
    shape = variant.shape
    data = place_store(pixels, labels, shape, compute, most)
    count = 1 if sweep else most
    lanes, rates = [first_lane(variant, compute, data, notify)], dict[int, float]()
    while True:
        fitted = add_lanes(lanes, count, shape, compute, data)
        if not fitted:
            notify(f"Out of GPU memory: {compute.backend} has room for {len(lanes)} lanes")
        checks = check_concurrency(lanes, variant) if needs_proof(compute) else ()
        if failed := [check.name for check in checks if not check.passed]:
            if not rates:
                raise FaultyPathError(
                    f"the check '{failed[0]}' failed. Use --concurrency 1 to avoid that path."
                )
            notify(f"Not using {compute.backend} with {len(lanes)} lanes: the check '{failed[0]}' failed")
            return rates
        rate = frames_per_second(lanes, Job(variant, 0), TRIAL_SECONDS)
        notify(f"{compute.backend} with {len(lanes)} lanes: {rate:,.0f} frames/s")
        if rates and rate < WORTHWHILE * max(rates.values()):
            return rates
        rates[len(lanes)] = rate
        if not fitted or count >= most:
            return rates
        count = min(2 * count, most)
