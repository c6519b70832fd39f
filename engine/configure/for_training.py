"""The configuration and the number of lanes for a study. What is measured for that is remembered."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from endoshot.engine.backbones.base import FusedBackbone
from endoshot.engine.configure.auto import candidate_backends, choose_precision, first_valid
from endoshot.engine.configure.build import (
    add_lanes,
    build_lanes,
    configuration,
    has_passed,
    mark_passed,
    must_stream,
    needs_self_check,
    release_memory,
    require,
    too_large,
)
from endoshot.engine.configure.capacity import MOST_LANES, lane_bytes, quickest_lanes, threads_per_replicate
from endoshot.engine.configure.tiles import with_tiles
from endoshot.engine.device.isolation import isolated
from endoshot.engine.device.machine import (
    Compute,
    computing,
    find_rank,
    free_memory,
    hardware,
    usable_cores,
    used_memory,
)
from endoshot.engine.device.tuning_cache import remembered
from endoshot.engine.lanes.device_data import Data
from endoshot.engine.lanes.dry_run import frames_per_second, task_like
from endoshot.engine.lanes.kinds import is_stacked
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.plan.jobs import Job, LaneShape, Variant
from endoshot.engine.settings import AUTO, Options
from endoshot.engine.verify.steps import check_concurrency
from endoshot.kernels.processor import has_amx, has_bf16_instructions
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.log import Note, log

Rates = dict[int, float]  # frames/s by number of lanes
TIMED_SECONDS = 1.0
WORTHWHILE = 1.03  # more lanes must gain this much over fewer


def check_room(options: Options, device: torch.device, shape: LaneShape) -> None:
    """Refuse, before the frames are decoded, a shape of which not one lane can fit. It errs towards going on."""
    backend = candidate_backends(options.backend, device, [shape.backbone])[0]
    on_gpu = device.type == "cuda"
    may_halve = on_gpu or has_bf16_instructions()
    precision = options.precision if options.precision != AUTO else "bf16" if may_halve else "fp32"
    room = torch.cuda.get_device_properties(device).total_memory if on_gpu else free_memory(device)
    if lane_bytes(shape, Compute(device, backend, precision, 1)) > room:
        raise too_large(shape, device)


def choose_on_cpu(options: Options, shapes: list[LaneShape], jobs: int) -> tuple[Compute, int]:
    """The configuration and the number of lanes."""
    device = torch.device("cpu")
    backbones = [shape.backbone for shape in shapes]
    backend = candidate_backends(options.backend, device, backbones)[0]
    compute = Compute(device, backend, choose_precision(options.precision, device, backend, backbones[0]), 1)
    ours = _share_cores(options, compute, shapes, jobs)
    all_fused = all(isinstance(backbone, FusedBackbone) for backbone in backbones)
    if not (options.backend == AUTO and options.precision != "fp32" and all_fused and has_amx()):
        return ours
    try:  # stock PyTorch uses AMX for all its products, and our kernels not for the 3 x 3 gradients
        stock = _share_cores(options, Compute(device, "reference", "bf16", 1), shapes, jobs)
    except InputError:  # it needs more memory
        return ours
    return _faster(ours, stock, max(shapes, key=lambda shape: lane_bytes(shape, compute)))


def _faster(ours: tuple[Compute, int], stock: tuple[Compute, int], shape: LaneShape) -> tuple[Compute, int]:
    """Each is timed with all its lanes at once, as these compete for the memory's bandwidth."""
    device = torch.device("cpu")

    def rate(compute: Compute, count: int) -> float:
        def measure() -> dict[str, Any]:
            log.info(f"This processor has AMX: timing {compute.backend} in {compute.precision}, once")
            (variant, data), lanes = task_like(shape, device), list[Lane]()
            with computing(compute.threads):
                add_lanes(lanes, count, variant.shape, compute, data)
                return {"rate": frames_per_second(lanes, Job(variant, 0), TIMED_SECONDS)}

        question = [hardware(device)["processor"], configuration(compute, shape), compute.threads, count]
        found = remembered("choices", device, question, measure)
        release_memory()
        return float(found["rate"])

    our_rate, stock_rate = rate(*ours), rate(*stock)
    compute, lanes = stock if stock_rate > our_rate else ours
    log.info(
        f"Taking {compute.backend} in {compute.precision}: on this processor our kernels train {our_rate:,.1f} "
        f"frames/s, and stock PyTorch with AMX {stock_rate:,.1f}"
    )
    return compute, lanes


def _share_cores(
    options: Options, compute: Compute, shapes: list[LaneShape], jobs: int
) -> tuple[Compute, int]:
    """`compute` with its threads, and the number of lanes."""
    device, cores = compute.device, usable_cores()
    largest = max(shapes, key=lambda shape: lane_bytes(shape, compute))
    fitting = free_memory(device) // lane_bytes(largest, compute)
    if not fitting:
        raise too_large(largest, device)
    lanes = min(jobs, fitting, MOST_LANES if options.concurrency == AUTO else int(options.concurrency))
    if options.threads != AUTO:
        threads = int(options.threads)
    elif all(shape.backbone.frozen for shape in shapes):
        threads = 1  # a step of the heads is too small to share
    elif options.concurrency == AUTO:
        threads = threads_per_replicate(cores, jobs, lanes, fitting if find_rank().world == 1 else 0)
    else:
        threads = max(1, cores // lanes)
    if options.concurrency == AUTO:
        lanes = max(1, min(lanes, cores // threads))
    return replace(compute, threads=threads), lanes


def choose_on_gpu(
    options: Options, device: torch.device, shapes: list[LaneShape], store_bytes: int, jobs: int, note: Note
) -> tuple[Compute, int]:
    """The first back end that passes its dry runs, and the number of lanes that finishes `jobs` first.

    `shapes` has each variant's, the largest first. Dry runs use random frames and labels, and leave room for that
    variant's store. `note` hears what the run should record.
    """
    shares = Counter(shapes)
    largest, *others = shares
    counts = [math.ceil(jobs * share / shares.total()) for share in shares.values()]
    most = min(max(counts), MOST_LANES if options.concurrency == AUTO else int(options.concurrency))
    sweep = options.concurrency == AUTO and most > 1
    threads = min(4, usable_cores()) if options.threads == AUTO else int(options.threads)

    def attempt(backend: str) -> tuple[Compute, int]:
        precision = choose_precision(options.precision, device, backend, largest.backbone)
        compute = Compute(device, backend, precision, threads)
        lanes = most
        if rates := _dry_run_once(compute, largest, store_bytes, most, sweep):
            lanes = quickest_lanes(rates, counts, WORTHWHILE)
            timed = ", ".join(f"{rate:,.0f} with {count}" for count, rate in rates.items())
            log.info(f"Taking {backend} with {lanes} lanes for {jobs} replicates (frames/s: {timed})")
        for shape in others:
            _dry_run_once(compute, shape, store_bytes=0, most=lanes, sweep=False)
        return with_tiles(compute, largest), lanes

    backends = candidate_backends(options.backend, device, [shape.backbone for shape in shares])
    return first_valid(backends, attempt, too_large(largest, device), note)


def _dry_run_once(compute: Compute, shape: LaneShape, store_bytes: int, most: int, sweep: bool) -> Rates:
    """The rates of a sweep, or else none. Raises unless the configuration passes its dry run, or has before."""
    compute = compute.for_lanes(shape.backbone)
    sweep = sweep and not is_stacked(shape, compute)  # a stack launches no more for more lanes
    if not shape.head.trains or (not sweep and has_passed(compute, shape, most)):
        return {}
    streamed = must_stream(store_bytes, shape, compute, most)
    reserved = 0 if streamed else store_bytes

    def measure() -> dict[str, Any]:
        log.info(f"Checking the {compute.backend} back end at this size in a dry run. A pass is remembered.")
        task = partial(_dry_run, shape=shape, most=most, sweep=sweep, streamed=streamed, reserved=reserved)
        [rates] = isolated(task, compute, here=bool(shape.design.sources))
        return {"rates": list(rates.items())}

    # A choice made beside another process must not stick. A small one hardly changes the room, but its context
    # alone doubles the memory in use.
    room = round(2 * math.log2(max(1, free_memory(compute.device) - reserved)))
    used = used_memory(compute.device).bit_length()
    question = [configuration(compute, shape), most, sweep, streamed, room, used]
    return dict(remembered("choices", compute.device, question, measure)["rates"])


def _dry_run(
    compute: Compute, *, shape: LaneShape, most: int, sweep: bool, streamed: bool, reserved: int
) -> Iterator[Rates]:
    """Tune, check and time one configuration. Its tiles and what it compiles stay in the cache."""
    variant, data = task_like(shape, compute.device)
    if streamed:
        data = replace(data, pixels=data.pixels.cpu(), streamed=True)
    store = torch.empty(reserved, dtype=torch.uint8, device=compute.device)
    with computing(compute.threads):  # as in training, or the compiler would trace everything again
        compute = with_tiles(compute, variant.shape)
        lanes = build_lanes(variant, compute, data, 1 if sweep else most)
        rates = time_lanes(lanes, variant, data, most) if sweep else {}
        if sweep and needs_self_check(compute) and len(lanes) > 1:
            log.info(f"Checking {len(lanes)} lanes at once against in turn")
            require(check_concurrency(lanes, variant))
    if not needs_self_check(compute) or has_passed(compute, shape):
        mark_passed(compute, shape, len(lanes))
    del store
    yield rates


def time_lanes(lanes: list[Lane], variant: Variant, data: Data, most: int) -> Rates:
    """Time the first lane, then double `lanes` for as long as that fits and pays."""
    compute, rates, fitted = lanes[0].compute, Rates(), True
    while True:
        rate = frames_per_second(lanes, Job(variant, 0), TIMED_SECONDS)
        log.info(f"{compute.backend} with {len(lanes)} lanes: {rate:,.0f} frames/s")
        pays = rate >= WORTHWHILE * max(rates.values(), default=0)
        rates[len(lanes)] = rate
        if not (pays and fitted and len(lanes) < most):
            return {count: rate for count, rate in rates.items() if count <= len(lanes)}
        if not (fitted := add_lanes(lanes, min(2 * len(lanes), most), variant.shape, compute, data)):
            log.warning(f"Out of GPU memory: {compute.backend} has room for {len(lanes)} lanes")
