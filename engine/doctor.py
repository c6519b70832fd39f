"""What this machine will use, and whether each fast path agrees with its reference on it."""

import math
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from endoshot.engine.crew import release_memory
from endoshot.engine.kernel_checks import Check, check_kernels
from endoshot.engine.lane import Lane
from endoshot.engine.lane_checks import check_concurrency, check_replay, check_step, stock_step
from endoshot.engine.machine import (
    Compute,
    computing,
    find_device,
    find_precision,
    hardware,
    usable_cores,
    versions,
)
from endoshot.engine.progress import notify
from endoshot.engine.settings import AUTO, Options, Settings
from endoshot.engine.trial import random_task
from endoshot.engine.tuned import with_tiles
from endoshot.loaders.decode import choose_decoder, decode
from endoshot.loaders.files import cache_dir
from endoshot.loaders.source import Source

SMALL = Settings(backbone="densenet21", image_size=64, batch_size=8, augment="crop", epochs=1)
LANES = 3
DECODER_LEVELS = 1.0  # mean difference from Pillow, of 255


def describe(options: Options | None = None) -> dict[str, str]:
    """The machine, and what a run with these options would use on it."""
    options = options or Options()
    device = find_device(options.device)
    backend = options.backend
    if backend == AUTO:
        backend = (
            "the fastest that passes its checks" if device.type == "cuda" else _backends(options, device)[0]
        )
    return {
        "device": str(device),
        **{
            key.replace("_gib", " (GiB)").replace("_", " "): str(value)
            for key, value in hardware(device).items()
        },
        "back end": backend,
        "precision": find_precision(options.precision, device, options.backend),
        "decoder": choose_decoder(options.decoder),
        "caches": str(cache_dir("")),
        "versions": ", ".join(f"{name} {version}" for name, version in versions().items()),
    }


def examine(options: Options | None = None) -> Iterator[Check]:
    """Check the decoder, and each back end that `auto` may choose here or the one named, on a small DenseNet."""
    options = options or Options()
    device = find_device(options.device)
    if choose_decoder(options.decoder) == "dali":
        yield from _guarded("DALI", "--decoder pillow", partial(_check_dali, device.index))
    for backend in _backends(options, device):
        compute = Compute(
            device, backend, find_precision(options.precision, device, backend), min(2, usable_cores())
        )
        with computing(compute.threads):
            yield from _guarded(backend, "another --backend", partial(_check_backend, compute))
        release_memory()


def _backends(options: Options, device: torch.device) -> tuple[str, ...]:
    if options.backend != AUTO:
        return (options.backend,)
    if device.type == "cuda":
        return "fused", "compiled"
    return ("reference",) if options.precision == "bf16" else ("fused",)


def _guarded(path: str, remedy: str, checks: Callable[[], Iterator[Check]]) -> Iterator[Check]:
    try:
        for check in checks():
            yield check._replace(name=f"{path}: {check.name}")
    except Exception as error:  # whatever stops a path is a finding, and the other paths are still checked
        yield Check(f"{path}: {type(error).__name__}: {str(error)[:500]}", math.inf, 0, remedy)


def _check_backend(compute: Compute) -> Iterator[Check]:
    variant, data = random_task(SMALL, compute.device, train=32, held_out=8)
    compute = with_tiles(compute, variant.shape, notify)
    if compute.backend != "reference":
        yield from check_kernels(compute)
    lanes = [Lane(variant.shape, compute, data) for _ in range(LANES)]
    yield from check_step(lanes[0], variant, *stock_step(variant, compute, data))
    yield from check_replay(lanes[0], variant)
    yield from check_concurrency(lanes, variant)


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
