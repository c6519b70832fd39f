"""What this machine will use, and whether its decoder and back ends agree with their references."""

import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from endoshot.engine.configure.auto import candidate_backends, choose_precision
from endoshot.engine.configure.build import add_lanes, release_memory
from endoshot.engine.configure.capacity import MOST_LANES
from endoshot.engine.configure.for_training import Rates, time_lanes
from endoshot.engine.configure.tiles import with_tiles
from endoshot.engine.device import isolation
from endoshot.engine.device.child import cause
from endoshot.engine.device.driver import find_driver
from endoshot.engine.device.machine import Compute, computing, find_device, hardware, usable_cores, versions
from endoshot.engine.lanes.dry_run import random_task
from endoshot.engine.lanes.kinds import make_lane
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.model.design import design_of
from endoshot.engine.settings import Options, Settings
from endoshot.engine.verify.kernels import Check, check_kernels
from endoshot.engine.verify.steps import check_concurrency, check_replay, check_step, stock_step
from endoshot.loaders.common.files import cache_dir
from endoshot.loaders.common.log import log, quiet
from endoshot.loaders.decode import choose_decoder, decode
from endoshot.loaders.pretrained import NPY, Pretrained
from endoshot.loaders.source import Source

SMALL = Settings(backbone="densenet21", image_size=64, batch_size=16, augment="crop", epochs=1)
FEATURES = Pretrained("synthetic.npy", NPY, revision="", width=96)
LANES = 3
CPU_STEPS = 4  # of the concurrency check, where one step is long enough for the lanes to overlap
DECODER_LEVELS = 1.0  # mean difference from Pillow, of 255


def describe(options: Options | None = None) -> dict[str, str]:
    """The machine, and what a run with these options would use on it."""
    options = options or Options()
    notices: list[str] = []
    device = find_device(options.device, notices.append)
    backbone = _checked(device).network
    facts = {"device": str(device)}
    for key, value in hardware(device).items():
        facts[key.replace("_gib", " (GiB)").replace("_", " ")] = str(value)
    if device.type == "cuda":
        facts["driver"] = find_driver().version or "unknown"
    facts |= {
        "back end": ", or else ".join(candidate_backends(options.backend, device, [backbone])),
        "precision": choose_precision(options.precision, device, options.backend, backbone),
        "decoder": choose_decoder(options.decoder),
        "caches": str(cache_dir("")),
        "versions": ", ".join(f"{name} {version}" for name, version in versions().items()),
    }
    if notices:
        facts["notice"] = " ".join(notices)
    return facts


def examine(options: Options | None = None, rates: dict[str, Rates] | None = None) -> Iterator[Check]:
    """Check the decoder, and each back end that `auto` may choose here or the one named.

    A CPU checks a small backbone. A GPU checks the paper's, each back end in a process of its own, and those
    that pass are timed into `rates` if that is given.
    """
    options = options or Options()
    device = find_device(options.device, lambda notice: None)  # `describe` shows it
    try:
        tempfile.TemporaryFile(dir=cache_dir("")).close()
    except OSError as error:
        yield Check(f"cache: {error.strerror}", math.inf, 0, "another folder as ENDOSHOT_CACHE")
    if choose_decoder(options.decoder) == "dali":
        yield from _guarded("DALI", "--decoder pillow", partial(_check_dali, device.index))
    backbone = _checked(device).network
    for backend in candidate_backends(options.backend, device, [backbone]):
        with quiet(True):  # the list of the machine gave the reason
            precision = choose_precision(options.precision, device, backend, backbone)
        compute = Compute(device, backend, precision, min(2, usable_cores()))
        yield from _guarded(backend, "another --backend", partial(_check_isolated, compute, rates))
        release_memory()


def _checked(device: torch.device) -> Settings:
    return Settings() if device.type == "cuda" else SMALL


def _guarded(part: str, remedy: str, checks: Callable[[], Iterator[Check]]) -> Iterator[Check]:
    try:
        for check in checks():
            yield Check(f"{part}: {check.title}", check.error, check.bound, check.remedy)
    except Exception as error:  # whatever stops a part is a finding, and the others are still checked
        yield Check(f"{part}: {cause(error)}", math.inf, 0, remedy)


def _check_isolated(compute: Compute, rates: dict[str, Rates] | None) -> Iterator[Check]:
    timed = rates is not None and isolation.needs_child(compute.device)
    task = partial(_check_backend, settings=_checked(compute.device), timed=timed)
    for found in isolation.isolated(task, compute):
        if isinstance(found, Check):
            yield found
        elif rates is not None:
            rates[compute.backend] = found


def _check_backend(compute: Compute, settings: Settings, timed: bool) -> Iterator[Check | Rates]:
    variant, data = random_task(settings, compute.device, 4 * settings.batch_size, settings.batch_size)
    lanes: list[Lane] = []

    def checks(compute: Compute) -> Iterator[Check]:
        if compute.backend != "reference":
            yield from check_kernels(compute, settings.network)
        stock = stock_step(variant, compute, data)
        release_memory()
        if compute.backend == "compiled":
            log.info("Compiling the network. That takes minutes the first time.")
        add_lanes(lanes, LANES, variant.shape, compute, data)
        yield from check_step(lanes[0], variant, *stock)
        yield from check_replay(lanes[0], variant)
        yield from check_concurrency(lanes, variant, CPU_STEPS if compute.device.type == "cpu" else None)
        if compute.backend == "fused" and compute.device.type == "cpu":  # on a GPU, each run checks its heads
            for head in ("mlp", "adapter"):
                yield from _check_head(replace(compute, precision="fp32"), head)

    with computing(compute.threads):
        passed = True
        for check in checks(with_tiles(compute, variant.shape)):
            passed &= check.passed
            yield check
        if passed and timed:
            del lanes[1:]
            yield time_lanes(lanes, variant, data, MOST_LANES)


def _check_head(compute: Compute, head: str) -> Iterator[Check]:
    """The C++ that trains a head on stored features."""
    settings = Settings(backbone=FEATURES.name, head=head)
    variant, data = random_task(
        settings, compute.device, 16, 16, FEATURES.width, design=design_of(settings, FEATURES)
    )
    lane = make_lane(variant.shape, compute, data)
    for check in check_step(lane, variant, *stock_step(variant, compute, data)):
        yield check._replace(name=f"{head} on features, {check.name}", remedy="--backend reference")


def _check_dali(gpu: int | None) -> Iterator[Check]:
    coarse = np.random.default_rng(0).integers(0, 256, (27, 48, 3), np.uint8)
    picture = Image.fromarray(coarse).resize((1920, 1080), Image.Resampling.BICUBIC)
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("jpg", "png"):
            picture.save(path := Path(folder) / f"frame.{kind}", quality=92, compress_level=1)
            notices: list[str] = []
            dali, pillow = (
                dict(decode([Source(path)], 224, d, gpu, notices.append))[0] for d in ("dali", "pillow")
            )
            error = math.inf  # also if Pillow had to take the file over
            if isinstance(dali, np.ndarray) and not notices:
                error = float(np.abs(dali.astype(int) - pillow).mean())
            yield Check(f"HD {kind.upper()} against Pillow", error, DECODER_LEVELS, "--decoder pillow")
