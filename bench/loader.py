"""Decoding HD files through DALI against Pillow, and taking batches from the frame store."""

import os
from collections import deque
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import torch

from endoshot.bench.cases.kernel_jobs import store_job
from endoshot.bench.cases.pictures import HD, SMALL, level_error, write_pictures
from endoshot.bench.kernels import measure
from endoshot.bench.setup import Setup
from endoshot.bench.timing.ceiling import same_terms
from endoshot.bench.timing.harness import Harness
from endoshot.bench.timing.results import Candidate, Measurement, Offers, Results, WrongResultError, within
from endoshot.engine.device.machine import find_device, usable_cores
from endoshot.engine.lanes.device_data import place_data
from endoshot.loaders.decode import choose_decoder, decode
from endoshot.loaders.source import Source
from endoshot.loaders.store import open_store

DECODERS, READERS = ("dali", "pillow"), ("endoshot", "eager")
CHOICES = (*DECODERS, *READERS)
FORMATS = {"JPEG": (".jpg", 48), "PNG": (".png", 24)}  # frames a core in one turn
LEVELS = 2.0  # of 255; nvJPEG rounds and upsamples colour in its own way


def _refuse_fallback(notice: str) -> None:
    raise WrongResultError(notice)


def _decoder(name: str, setup: Setup, pictures: dict[str, list[Path]]) -> Offers:
    gpu = find_device(setup.device).index if name == "dali" else None
    size, offered = setup.settings().image_size, []

    def decode_all(sources: list[Source]) -> None:
        deque(decode(sources, size, name, gpu, _refuse_fallback), maxlen=0)

    for kind, paths in pictures.items():
        count = len(paths) if setup.quick else FORMATS[kind][1] * usable_cores()
        sources = list(islice(cycle(map(Source, paths)), count))
        m = Measurement(f"decode {kind}", partial(decode_all, sources), count, "frames")
        for row, frame in decode(sources[: len(paths)], size, name, gpu, _refuse_fallback):
            if isinstance(frame, str):
                raise WrongResultError(frame)
            m.checked = max(m.checked, within(kind, level_error(frame, paths[row]), LEVELS))
        offered.append(m)
    yield offered


def _reader(name: str, setup: Setup, scratch: Path, paths: list[Path]) -> Offers:
    os.environ["ENDOSHOT_CACHE"] = str(scratch)
    settings = setup.settings()
    sources = list(islice(cycle(map(Source, paths)), 16 * settings.batch_size))
    store = open_store(sources, settings.image_size, "pillow", None)
    with same_terms(setup) as compute:
        frames = place_data(store.pixels, torch.zeros(len(sources), 1).numpy(), compute.device).pixels
        job = store_job(compute, frames, settings.batch_size)
        call = job.ours if name == "endoshot" else job.stock(lambda function: function)
        yield [measure("batch from the store", job, call, frames.is_cuda, settings.batch_size, "frames")]


def run(setup: Setup, scratch: Path) -> Results:
    names, size = setup.chosen(CHOICES), SMALL if setup.quick else HD
    notes = [
        f"Files are synthetic, {size[0]} x {size[1]}, and are resized as for the store. Both decoders use all "
        "cores. DALI's time includes building its pipeline and comparing its first frames with Pillow's."
    ]
    if "dali" in names and choose_decoder("auto") != "dali":
        names.remove("dali")
        notes.append("DALI is not installed, so it was not timed.")
    pictures = {kind: write_pictures(scratch, suffix, size) for kind, (suffix, _) in FORMATS.items()}
    small = write_pictures(scratch, ".bmp", SMALL)
    ways = {name: partial(_decoder, name, setup, pictures) for name in DECODERS}
    ways |= {name: partial(_reader, name, setup, scratch, small) for name in READERS}
    candidates = [Candidate(name, ways[name], peer=name in ("pillow", "eager")) for name in names]
    with Harness(setup, rounds=3, seconds=0.3) as harness:
        return Results(harness.race("loader", candidates), [], notes)
