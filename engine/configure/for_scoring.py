"""The configuration with which a trained run scores new frames."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from endoshot.engine.configure.auto import candidate_backends, choose_precision, first_valid
from endoshot.engine.configure.build import has_passed, mark_passed, needs_self_check, require, too_large
from endoshot.engine.configure.tiles import with_tiles
from endoshot.engine.device.isolation import isolated
from endoshot.engine.device.machine import Compute, computing, takes_bf16, takes_int8, usable_cores
from endoshot.engine.lanes.device_data import place_data
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.lanes.streams import interleave
from endoshot.engine.plan.jobs import LaneShape
from endoshot.engine.settings import AUTO, Options
from endoshot.engine.verify.kernels import check_kernels
from endoshot.loaders.common.log import log


def choose_for_scoring(
    trained_with: dict[str, Any], options: Options, device: torch.device, shape: LaneShape
) -> Compute:
    """What the run used if this machine has it. On a GPU, `auto` goes on to the next back end if that fails."""
    threads = usable_cores() if options.threads == AUTO else int(options.threads)
    wanted = options.precision
    if wanted == AUTO and (trained_with["precision"] != "int8" or takes_int8(device, options.backend)):
        wanted = trained_with["precision"] if takes_bf16(device) else "fp32"

    def attempt(backend: str) -> Compute:
        precision = choose_precision(wanted, device, backend, shape.backbone)
        compute = Compute(device, backend, precision, threads)
        # Behind a frozen backbone, scoring is stock PyTorch on every back end.
        if needs_self_check(compute) and not shape.backbone.frozen and not has_passed(compute, shape):
            log.info(f"Checking the {backend} back end for scoring in a dry run. A pass is remembered.")
            task = partial(_dry_run, shape=shape._replace(scored=shape.batch))
            list(isolated(task, compute, here=bool(shape.design.sources)))
            mark_passed(compute, shape)
        return compute

    first = trained_with["backend"] if trained_with["device"] == device.type else None
    backends = candidate_backends(options.backend, device, [shape.backbone], first)
    if device.type == "cpu":
        return attempt(backends[0])
    return first_valid(backends, attempt, too_large(shape, device), log.warning)


def _dry_run(compute: Compute, shape: LaneShape) -> Iterator[None]:
    """Tune the tiles, check each kernel, and score one batch."""
    pixels = np.zeros((shape.batch, shape.size, shape.size, 3), np.uint8)
    data = place_data(pixels, np.zeros((0, 0), bool), compute.device)
    with computing(compute.threads):
        compute = with_tiles(compute, shape)
        log.info("Compiling the kernels and checking each against its reference")
        require(check_kernels(compute, shape.backbone))
        lane = Lane(shape, compute, data, trains=False)
        interleave([(lane.stream, lane.score(np.arange(shape.batch)))])
    yield
