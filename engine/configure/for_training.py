"""The configuration and the number of lanes for a study. A GPU's choice is measured and remembered."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from endoshot.engine.configure.auto import candidate_backends, choose_precision, first_sound
from endoshot.engine.configure.build import (
    add_lanes,
    build_lanes,
    configuration,
    first_lane,
    has_passed,
    insist,
    mark_passed,
    must_stream,
    needs_proof,
    requested_shape,
    shape_for_trial,
    too_large,
)
from endoshot.engine.configure.capacity import MOST_LANES, lane_bytes, quickest_lanes, threads_per_replicate
from endoshot.engine.configure.tiles import with_tiles
from endoshot.engine.device.isolation import isolated, requested_compute
from endoshot.engine.device.machine import (
    Compute,
    computing,
    find_rank,
    free_memory,
    usable_cores,
)
from endoshot.engine.device.tuning_cache import remembered
from endoshot.engine.lanes.device_data import Data
from endoshot.engine.lanes.dry_run import frames_per_second, task_like
from endoshot.engine.lanes.kinds import is_stacked
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.plan.jobs import Job, LaneShape, Variant
from endoshot.engine.settings import AUTO, Options
from endoshot.engine.verify.steps import check_concurrency
from endoshot.kernels.processor import has_bf16_instructions
from endoshot.loaders.common.log import Note, log

Rates = dict[int, float]  # frames/s by number of lanes
TRIAL_SECONDS = 1.0
WORTHWHILE = 1.03  # more lanes must gain this much over fewer


def check_room(options: Options, device: torch.device, shape: LaneShape) -> None:
    """Refuse, before the frames are decoded, a shape of which not one lane can fit. It errs towards going on."""
    backend = candidate_backends(options.backend, device, [shape.backbone])[0]
    may_halve = device.type == "cuda" or has_bf16_instructions()
    precision = options.precision if options.precision != AUTO else "bf16" if may_halve else "fp32"
    room = (
        torch.cuda.get_device_properties(device).total_memory
        if device.type == "cuda"
        else free_memory(device)
    )
    if lane_bytes(shape, Compute(device, backend, precision, 1)) > room:
        raise too_large(shape, device)


def choose_on_cpu(options: Options, shapes: list[LaneShape], jobs: int) -> tuple[Compute, int]:
    """The configuration and the number of lanes."""
    device, cores = torch.device("cpu"), usable_cores()
    backbones = [shape.backbone for shape in shapes]
    backend = candidate_backends(options.backend, device, backbones)[0]
    compute = Compute(device, backend, choose_precision(options.precision, device, backend, backbones[0]), 1)
    largest = max(shapes, key=lambda shape: lane_bytes(shape, compute))
    fitting = free_memory(device) // lane_bytes(largest, compute)
    if not fitting:
        raise too_large(largest, device)
    lanes = min(jobs, fitting, MOST_LANES if options.concurrency == AUTO else int(options.concurrency))
    if options.threads != AUTO:
        threads = int(options.threads)
    elif all(backbone.frozen for backbone in backbones):
        threads = 1  # a step of the heads is too small to share
    elif options.concurrency == AUTO:
        threads = threads_per_replicate(cores, jobs, lanes, fitting if find_rank().world == 1 else 0)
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
    note: Note | None = None,
    others: Sequence[LaneShape] = (),
) -> tuple[Compute, int]:
    """The first back end that passes its trials, and the number of lanes that finishes `jobs` first.

    `variant` is the largest, and `others` holds the shape of each other one. Trials run on random frames and
    labels, with room left for `pixels`. `note` hears what the run should record.
    """
    shares = Counter([variant.shape, *others])
    counts = [math.ceil(jobs * share / shares.total()) for share in shares.values()]
    most = min(max(counts), MOST_LANES if options.concurrency == AUTO else int(options.concurrency))
    sweep = options.concurrency == AUTO and most > 1
    threads = min(4, usable_cores()) if options.threads == AUTO else int(options.threads)

    def attempt(backend: str) -> tuple[Compute, int]:
        precision = choose_precision(options.precision, device, backend, variant.shape.backbone)
        compute = Compute(device, backend, precision, threads)
        lanes = most
        if rates := _tried(compute, variant.shape, pixels.nbytes, most, sweep):
            lanes = quickest_lanes(rates, counts, WORTHWHILE)
            timed = ", ".join(f"{rate:,.0f} with {count}" for count, rate in rates.items())
            log.info(
                f"Taking {backend} with {lanes} lanes for {jobs} replicates (frames/s in its trial: {timed})"
            )
        for shape in list(shares)[1:]:
            _tried(compute, shape, 0, lanes, False)
        return with_tiles(compute, variant.shape), lanes

    backends = candidate_backends(options.backend, device, [shape.backbone for shape in shares])
    return first_sound(backends, attempt, too_large(variant.shape, device), note or log.warning)


def _tried(compute: Compute, shape: LaneShape, store_bytes: int, most: int, sweep: bool) -> Rates:
    """The rates of a sweep, or else none. Raises unless the configuration passes its trial, or has before."""
    compute, own_code = compute.for_lanes(shape.backbone), bool(shape.design.sources)
    sweep = sweep and not is_stacked(shape, compute)  # a stack launches no more for more lanes
    if not shape.head.trains or (not sweep and has_passed(compute, shape, most)):
        return {}
    streamed = must_stream(store_bytes, shape, compute, most)
    reserved = 0 if streamed else store_bytes
    details = {"shape": shape_for_trial(shape), "most": most, "sweep": sweep, "streamed": streamed}

    def measure() -> dict[str, Any]:
        where = "" if own_code else ", in a process of its own"
        log.info(f"Trying the {compute.backend} back end at this size{where}. A pass is remembered.")
        [rates] = isolated(_trial, compute, details | {"reserved": reserved}, own_code)
        return {"rates": rates}

    # Free memory is part of the question, so that a choice made beside another process does not stick.
    room = round(2 * math.log2(max(1, free_memory(compute.device) - reserved)))
    question = [configuration(compute, shape), most, sweep, streamed, room]
    return dict(remembered("choices", compute.device, question, measure)["rates"])


def _trial(request: dict[str, Any]) -> Iterator[list[tuple[int, float]]]:
    """Tune, check and time one configuration. Its tiles and what it compiles stay in the cache."""
    compute = requested_compute(request)
    variant, data = task_like(requested_shape(request), compute.device)
    if request["streamed"]:
        data = replace(data, pixels=data.pixels.cpu(), streamed=True)
    store = torch.empty(request["reserved"], dtype=torch.uint8, device=compute.device)
    with computing(compute.threads):  # as in training, or the compiler would trace everything again
        compute = with_tiles(compute, variant.shape)
        rates = Rates()
        if is_stacked(variant.shape, compute):
            lanes = build_lanes(variant, compute, data, request["most"])
        else:
            lanes = [first_lane(variant, compute, data)]
            if request["sweep"]:
                rates = time_lanes(lanes, variant, data, request["most"])
            else:
                add_lanes(lanes, request["most"], variant.shape, compute, data)
            if needs_proof(compute) and len(lanes) > 1:
                log.info(f"Checking {len(lanes)} lanes at once against in turn")
                insist(check_concurrency(lanes, variant))
    if not needs_proof(compute) or has_passed(compute, variant.shape):
        mark_passed(compute, variant.shape, len(lanes))
    del store
    yield list(rates.items())


def time_lanes(lanes: list[Lane], variant: Variant, data: Data, most: int) -> Rates:
    """Time the first lane, then double `lanes` for as long as that fits and pays."""
    compute, rates, fitted = lanes[0].compute, Rates(), True
    while True:
        rate = frames_per_second(lanes, Job(variant, 0), TRIAL_SECONDS)
        log.info(f"{compute.backend} with {len(lanes)} lanes: {rate:,.0f} frames/s")
        pays = rate >= WORTHWHILE * max(rates.values(), default=0)
        rates[len(lanes)] = rate
        if not (pays and fitted and len(lanes) < most):
            return {count: rate for count, rate in rates.items() if count <= len(lanes)}
        if not (fitted := add_lanes(lanes, min(2 * len(lanes), most), variant.shape, compute, data)):
            log.warning(f"Out of GPU memory: {compute.backend} has room for {len(lanes)} lanes")
