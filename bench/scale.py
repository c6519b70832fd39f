"""Whether time and memory grow linearly up to ten times Cholec80, and a store's memory not at all."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from itertools import compress, cycle, islice
from pathlib import Path

import numpy as np

from endoshot.bench.cases.pictures import SMALL, level_error, write_pictures
from endoshot.bench.setup import Setup
from endoshot.bench.timing.harness import Harness
from endoshot.bench.timing.results import Candidate, Measurement, Offers, Results, Target, speedup, within
from endoshot.engine.check import summarise
from endoshot.loaders.source import Source
from endoshot.loaders.store import Store, open_store
from endoshot.loaders.tables.classes import Classes
from endoshot.loaders.tables.csv_io import write_table
from endoshot.loaders.tables.frames import read_frames

CHOICES = ("table", "scoring", "store")
ROWS, ROWS_PER_VIDEO, STORED, MULTIPLES = 184_498, 2306, 400, (1, 3, 10)
REPLICATES, CHECKED_ROWS = 25, 2000
GROUPS = ("seen", "s1", "seen", "s2", "seen", "s1", "s2")
CLASS_NAMES = tuple(f"tool {letter}" for letter in "abcdefg")
CLASSES = Classes(CLASS_NAMES, GROUPS, CLASS_NAMES)
SLACK = 1.5  # a sort's logarithm and the processor's caches; quadratic growth would give 3 to 10


def _labels(rows: int) -> np.ndarray:
    return np.random.default_rng(0).random((rows, len(GROUPS)), np.float32) < 0.2


def _write_table(path: Path, rows: int) -> None:
    splits, length = ("train", "train", "val", "test"), min(ROWS_PER_VIDEO, rows // 4)

    def cells(row: int, present: np.ndarray) -> tuple[str, ...]:
        video, labels = row // length, "|".join(compress(CLASS_NAMES, present))
        return f"frames/v{video}/{row:08d}.jpg", labels, f"v{video}", splits[video % 4]

    write_table(path, ("path", "labels", "video", "split"), map(cells, range(rows), _labels(rows)))


def _table(setup: Setup, scratch: Path, rows: int) -> Offers:
    path, want = scratch / f"{rows}.csv", _labels(rows).sum(0)
    _write_table(path, rows)

    def read_and_check() -> None:
        result = summarise(read_frames(path, CLASSES), CLASSES)
        got = np.sum([split.per_class for split in result.splits.values()], 0)
        within("the count of frames per class", float(np.abs(got - want).max()), 0)

    yield [Measurement("table", read_and_check, rows, "rows")]


def _scoring(setup: Setup, scratch: Path, rows: int) -> Offers:
    # Here, so that torch does not count in the memory of the other cases.
    import torch

    from endoshot.bench.timing.ceiling import same_terms
    from endoshot.engine import metrics
    from endoshot.engine.metrics import reference

    with same_terms(setup) as compute:
        truth = torch.from_numpy(_labels(rows)).to(compute.device, torch.uint8)
        random = torch.Generator(compute.device).manual_seed(0)
        scores = torch.rand(REPLICATES, *truth.shape, generator=random, device=compute.device).add_(truth / 4)
        sample = scores[:2, :CHECKED_ROWS], truth[:CHECKED_ROWS], GROUPS
        error = np.abs(metrics.evaluate(*sample) - reference.evaluate(*sample)).max()
        repeat = partial(metrics.evaluate, scores, truth, GROUPS)
        yield [Measurement("scoring", repeat, rows, "rows", checked=within("a metric", float(error), 1e-9))]


def _store(setup: Setup, scratch: Path, frames: int) -> Offers:
    cache, paths = scratch / f"cache-{frames}", sorted(scratch.glob("*.jpg"))
    os.environ["ENDOSHOT_CACHE"] = str(cache)

    def build(count: int) -> Store:
        sources = list(islice(cycle(map(Source, paths)), count))
        store = open_store(sources, setup.settings().image_size, "auto", None)
        shutil.rmtree(cache)
        return store

    pairs = zip(build(len(paths)).pixels, paths, strict=True)
    checked = within("a stored frame", max(level_error(frame, path) for frame, path in pairs), 1)
    yield [Measurement("store", partial(build, frames), frames, "frames", checked=checked)]


def run(setup: Setup, scratch: Path) -> Results:
    write_pictures(scratch, ".jpg", SMALL)
    rows, stored = (1000, 8) if setup.quick else (ROWS, STORED)
    cases: dict[str, tuple[Callable[..., Offers], int, str]] = {
        "table": (_table, rows, "rows"),
        "scoring": (_scoring, rows, "rows"),
        "store": (_store, stored, "frames"),
    }
    results = Results([])
    for case in setup.chosen(CHOICES):
        prepare, count, unit = cases[case]
        candidates = [
            Candidate(f"{n * count:,} {unit}", partial(prepare, setup, scratch, n * count)) for n in MULTIPLES
        ]
        with Harness(setup, rounds=2, seconds=0) as harness:
            found = harness.race(case, candidates)
        results.measurements += found
        results.targets += growth(case, found)
    results.notes += [
        "table: reading a synthetic table, and all of `endoshot check` but opening the images. scoring: the "
        f"paper's metrics of {REPLICATES} replicates, with all rows as test frames. store: building it from small "
        "files.",
        f"Growth counts as linear up to {SLACK}, which leaves room for sorting and for caches.",
    ]
    return results


def growth(case: str, found: list[Measurement]) -> list[Target]:
    """Targets for three measurements of growing size. Memory goes by slopes, since its fixed part hides growth."""
    if any(m.failure for m in found):
        return []
    small, middle, large = (m.gpu_peak or m.host_peak for m in found)
    slower = speedup(found[0], found[-1])
    time = Target(f"{case}: time a row at 10 times the size, over that at 1", slower, "<=", SLACK)
    if case == "store":
        ratio = large / small if small else None
        return [time, Target("store: peak memory at 10 times the frames, over that at 1", ratio, "<=", 1.1)]
    early, late = np.diff([small, middle, large]) / np.diff(MULTIPLES)
    text = f"{case}: memory per added row from 3 to 10 times, over that from 1 to 3"
    return [time, Target(text, late / early if early > 0 else None, "<=", SLACK)]
