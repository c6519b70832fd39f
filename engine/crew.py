"""Building the lanes for one shape: as many as fit, and on a GPU only after they have proved right."""

import gc
from collections.abc import Callable, Iterable

import numpy as np
import torch

from endoshot.engine.capacity import lane_bytes
from endoshot.engine.data import Data, place_data
from endoshot.engine.errors import FaultyPathError
from endoshot.engine.jobs import Shape, Variant
from endoshot.engine.kernel_checks import Check, check_kernels
from endoshot.engine.lane import Lane
from endoshot.engine.lane_checks import check_concurrency, check_replay, check_step, stock_step
from endoshot.engine.machine import Compute, free_memory
from endoshot.loaders.errors import InputError

LANES_BESIDE_STORE = 4  # streaming the frames costs less than training on fewer lanes than this


def insist(checks: Iterable[Check]) -> None:
    for check in checks:
        if not check.passed:
            raise FaultyPathError(
                f"the check '{check.name}' failed on this machine (error {check.error:.2g}, allowed "
                f"{check.bound:.2g}). Use {check.remedy} to avoid that path; `endoshot doctor` shows all checks."
            )


def too_large(shape: Shape, device: torch.device) -> InputError:
    return InputError(
        f"--batch-size {shape.batch} at --image-size {shape.size} does not fit into the free memory of "
        f"{device}, even for one replicate at a time"
    )


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def place_store(pixels: np.ndarray, labels: np.ndarray, shape: Shape, compute: Compute, lanes: int) -> Data:
    """Resident if the store leaves room for the lanes, and streamed if not."""
    needed = pixels.nbytes + min(lanes, LANES_BESIDE_STORE) * lane_bytes(shape, compute)
    streamed = compute.device.type == "cuda" and needed > free_memory(compute.device)
    return place_data(pixels, labels, compute.device, streamed)


def add_lanes(lanes: list[Lane], count: int, shape: Shape, compute: Compute, data: Data) -> bool:
    """Extend `lanes` to `count`. Returns False if memory ends before that."""
    try:
        while len(lanes) < count:
            # Better to stop short of the wall: there, cuDNN changes algorithm and a capture fails in other ways.
            if lanes and free_memory(compute.device) < lane_bytes(shape, compute):
                return False
            lanes.append(Lane(shape, compute, data))
    except torch.OutOfMemoryError:
        if not lanes:
            raise
    else:
        return True
    torch.cuda.synchronize()
    del lanes[max(1, len(lanes) - 1) :]  # leaves room for validation's temporaries
    release_memory()
    return False


def first_lane(variant: Variant, compute: Compute, data: Data, notify: Callable[[str], None]) -> Lane:
    """On a GPU, raises FaultyPathError unless the kernels and a whole step agree with the reference."""
    if compute.backend == "compiled":
        notify(
            "Compiling the network. That takes minutes the first time, and comes from the cache afterwards."
        )
    if not needs_proof(compute):
        return Lane(variant.shape, compute, data)
    insist(check_kernels(compute))
    try:
        stock = stock_step(variant, compute, data)
    except torch.OutOfMemoryError:
        stock = None
        notify(
            "The reference does not fit into memory at this size, so only single kernels are checked against it"
        )
    release_memory()
    lane = Lane(variant.shape, compute, data)
    if stock is not None:
        insist(check_step(lane, variant, *stock))
    insist(check_replay(lane, variant))
    return lane


def needs_proof(compute: Compute) -> bool:
    return compute.device.type == "cuda" and compute.backend != "reference"


def build_lanes(
    variant: Variant, compute: Compute, data: Data, count: int, notify: Callable[[str], None]
) -> list[Lane]:
    lanes = [first_lane(variant, compute, data, notify)]
    if not add_lanes(lanes, count, variant.shape, compute, data):
        notify(f"Out of memory: lowering the concurrency from {count} to {len(lanes)}")
    if needs_proof(compute):
        insist(check_concurrency(lanes, variant))
        notify(f"The {compute.backend} back end agrees with the reference, and its lanes with a serial run")
    return lanes
