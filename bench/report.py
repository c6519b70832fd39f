"""Whether the report on a whole study grows linearly with the test frames, and what a second one saves."""

import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np

from endoshot.bench.scale import CLASSES, GROUPS, SLACK
from endoshot.bench.setup import SIZES, Setup
from endoshot.bench.timing.harness import Harness
from endoshot.bench.timing.results import Candidate, Measurement, Offers, Results, Target, fastest, speedup
from endoshot.engine.report import write_report
from endoshot.engine.run.folder import TEST_FRAMES, Record, Run, VariantRecord
from endoshot.engine.run.measured import FOLDER
from endoshot.engine.run.results import write_results
from endoshot.engine.variants import paper_variants
from endoshot.loaders.tables.frames import Frames, write_frames
from endoshot.loaders.tables.scores import write_scores

CHOICES = ()
CONDITIONS = {"device": "cpu", "precision": "fp32"} | dict.fromkeys(SIZES, "none")
FRAMES, REPLICATES, VIDEOS = (10_000, 30_000, 100_000), 25, 40
DISTINCT = 2  # tables of scores in a variant; the others are links to them, and are read all the same


def synthetic_run(folder: Path, count: int, replicates: int) -> Run:
    random, classes = np.random.default_rng(0), CLASSES
    variants = {
        name: VariantRecord(settings, classes, replicates, {"test": count}, {}, [], None)
        for name, settings in paper_variants().items()
    }
    run = Run(folder, Record("", "", "", str(folder), {}, {}, {}, {}, {}, [], variants))
    run.save()
    truth, paths = random.random((count, len(GROUPS))) < 0.2, [f"{row:08d}.jpg" for row in range(count)]
    videos = [f"v{row * VIDEOS // count}" for row in range(count)]
    frames = Frames(folder, folder, paths, [None] * count, truth, np.full(count, "test"), videos, [])
    write_frames(folder / TEST_FRAMES, frames, classes)
    for name in variants:
        for number in range(replicates):
            files = run.replicate(name, number)
            if number < DISTINCT:
                scores = truth + random.standard_normal(truth.shape, np.float32)
                write_scores(files.scores, paths, frames.numbers, classes.names, scores)
            else:
                files.folder.mkdir()
                os.link(run.replicate(name, number % DISTINCT).scores, files.scores)
            files.conclude()
    return run


def _reports(folder: Path, count: int, replicates: int) -> Offers:
    run = synthetic_run(folder, count, replicates)

    def again() -> None:
        write_results(run)
        write_report(folder)

    def first() -> None:
        shutil.rmtree(folder / FOLDER, ignore_errors=True)
        again()

    yield [Measurement("first report", first), Measurement("again", again)]


def run(setup: Setup, scratch: Path) -> Results:
    counts, replicates = ((80, 800), 2) if setup.quick else (FRAMES, REPLICATES)
    candidates = [
        Candidate(f"{n:,} frames", partial(_reports, scratch / str(n), n, replicates)) for n in counts
    ]
    with Harness(setup, rounds=1, seconds=0) as harness:
        found = harness.race("report", candidates)
    slower = speedup(*(fastest(found, "first report", candidates[i].name) for i in (0, -1)))
    growth = slower and slower * counts[0] / counts[-1]
    note = (
        f"6 variants x {replicates} replicates of synthetic scores, {len(GROUPS)} classes and {VIDEOS} videos, with no "
        "metric stored beforehand. Times include results.csv and all figures."
    )
    target = Target("time a frame at 10 times the frames, over that at 1", growth, "<=", SLACK)
    return Results(found, [target], [note])
