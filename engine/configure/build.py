"""Building the lanes for one shape: as many as fit, and on a GPU only after their self-checks."""

import gc
from collections.abc import Iterable
from typing import Any

import torch

from endoshot.engine.configure.capacity import lane_bytes
from endoshot.engine.device.machine import Compute, free_memory
from endoshot.engine.device.tuning_cache import recalled, remember
from endoshot.engine.errors import FaultyPathError
from endoshot.engine.lanes.device_data import Data
from endoshot.engine.lanes.kinds import is_stacked, make_lane
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.lanes.stack import stacked_lanes
from endoshot.engine.plan.jobs import LaneShape, Variant
from endoshot.engine.verify.kernels import Check, check_kernels
from endoshot.engine.verify.steps import (
    check_concurrency,
    check_enlarged_step,
    check_replay,
    check_step,
    least_checked_size,
    stock_step,
)
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.log import Note, log

LANES_BESIDE_STORE = 4  # streaming the frames costs less than training on fewer lanes than this


def require(checks: Iterable[Check]) -> None:
    for check in checks:
        if not check.passed:
            raise FaultyPathError(
                f"the check '{check.title}' failed on this machine (error {check.error:.2g}, allowed "
                f"{check.bound:.2g}). Use {check.remedy} to avoid that code; `endoshot doctor` shows all checks."
            )


def too_large(shape: LaneShape, device: torch.device) -> InputError:
    size = "" if shape.backbone.frozen else f" at --image-size {shape.size}"
    share = f" ({free_memory(device) / 2**30:.1f} GiB for this process)" if device.type == "cpu" else ""
    return InputError(
        f"--batch-size {shape.batch}{size} does not fit into the free memory of "
        f"{device}{share}, even for one replicate at a time"
    )


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def must_stream(store_bytes: int, shape: LaneShape, compute: Compute, lanes: int) -> bool:
    """Whether the store would leave too little of the GPU for the lanes."""
    needed = store_bytes + min(lanes, LANES_BESIDE_STORE) * lane_bytes(shape, compute)
    return compute.device.type == "cuda" and needed > free_memory(compute.device)


def add_lanes(
    lanes: list[Lane], count: int, shape: LaneShape, compute: Compute, data: Data, trains: bool = True
) -> bool:
    """Extend `lanes` to `count`. Returns False if memory ends before that."""
    try:
        while len(lanes) < count:
            # Leave free memory for one more lane: near the limit, cuDNN changes algorithm and captures fail.
            if lanes and free_memory(compute.device) < lane_bytes(shape, compute):
                return False
            lanes.append(make_lane(shape, compute, data, trains))
    except torch.OutOfMemoryError:
        if not lanes:
            raise
    else:
        return True
    torch.cuda.synchronize()
    del lanes[max(1, len(lanes) - 1) :]  # leaves room for validation's temporaries
    release_memory()
    return False


def configuration(compute: Compute, shape: LaneShape) -> list[Any]:
    """What decides the kernels that a lane launches. The length of a run does not."""
    sizes = shape._replace(steps=0, epochs=0, scored=0)._asdict()
    names = {"backbone": repr(shape.backbone), "head": shape.head.name, "loss": shape.loss.name}
    return [compute.backend, compute.precision, sizes | names | shape.design.sources]


def has_passed(compute: Compute, shape: LaneShape, lanes: int = 0) -> bool:
    """Whether this configuration has agreed with the reference here, and then run on so many lanes at once."""
    passed = recalled("passes", compute.device, configuration(compute, shape))
    return passed is not None and passed["lanes"] >= lanes


def mark_passed(compute: Compute, shape: LaneShape, lanes: int = 0) -> None:
    if not has_passed(compute, shape, lanes):
        remember("passes", compute.device, configuration(compute, shape), {"lanes": lanes})


def needs_self_check(compute: Compute) -> bool:
    return compute.device.type == "cuda" and compute.backend != "reference"


def build_lanes(
    variant: Variant, compute: Compute, data: Data, count: int, note: Note = log.warning
) -> list[Lane]:
    """Up to `count` lanes. On a GPU, raises FaultyPathError unless they pass the self-checks.

    Those against the reference are not repeated for a configuration that has passed. `note` hears what the run
    should record.
    """
    shape = variant.shape
    checked = needs_self_check(compute) and shape.head.trains
    lanes = _first_lanes(variant, compute, data, count, note) if shape.head.trains else []
    if checked and count > 1:
        log.info(f"Capturing {count} lanes, and checking them at once against in turn")
    if not add_lanes(lanes, count, shape, compute, data):
        note(f"Out of memory: lowering the concurrency from {count} to {len(lanes)}")
    if checked:
        require(check_concurrency(lanes, variant))
        log.info(f"The {compute.backend} back end has passed its self-checks with {len(lanes)} lane(s)")
    return lanes


def _first_lanes(variant: Variant, compute: Compute, data: Data, count: int, note: Note) -> list[Lane]:
    """One lane, or all `count` if they are stacked, with the self-checks that need no second."""
    shape, checked = variant.shape, needs_self_check(compute)
    stock, compared = None, False
    if checked and not has_passed(compute, shape):
        log.info("Compiling the kernels and checking each against its reference")
        require(check_kernels(compute, shape.backbone))
        log.info("Taking one step of the reference, to check a whole step against")
        try:
            if shape.size < least_checked_size(shape):
                require(check_enlarged_step(shape, compute))
            else:
                stock = stock_step(variant, compute, data)
            compared = True
        except torch.OutOfMemoryError:
            note("The reference does not fit into memory at this size, so only single kernels are checked")
        release_memory()
    if compute.backend == "compiled":
        log.info("Compiling the network. That takes minutes the first time, and is then cached.")
    elif checked:
        log.info("Compiling the step, or loading it from the cache, and capturing its graphs")
    if is_stacked(shape, compute):
        lanes: list[Lane] = [*stacked_lanes(shape, compute, data, count)]
    else:
        lanes = [make_lane(shape, compute, data)]
    if compute.device.type == "cuda" and lanes[-1].backend.capturable and not lanes[-1].trains_in_graph:
        culprit = " or ".join(f"--{setting}" for setting in shape.design.sources) or "the step"
        note(
            f"Training without a CUDA graph, which is slower: {culprit} waits for the GPU, as .item() or "
            "indexing with a mask does"
        )
    if stock is not None:
        require(check_step(lanes[-1], variant, *stock))
    if checked:
        require(check_replay(lanes[-1], variant))
    if compared:
        mark_passed(compute, shape)
    return lanes
