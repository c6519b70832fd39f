"""How long a user waits for the report, and whether its time and memory grow linearly."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from endoshot.bench.scale import CLASSES, GROUPS, SLACK
from endoshot.bench.setup import SIZES, Setup
from endoshot.bench.timing.harness import Harness
from endoshot.bench.timing.results import Candidate, Measurement, Offers, Results, Target
from endoshot.engine.cli import main
from endoshot.engine.run.folder import TEST_FRAMES, Record, Run, VariantRecord
from endoshot.engine.variants import paper_variants
from endoshot.loaders.tables.csv_io import write_table
from endoshot.loaders.tables.frames import read_frames
from endoshot.loaders.tables.scores import write_scores

CONDITIONS = {"device": "cpu", "precision": "fp32"} | dict.fromkeys(SIZES, "none")
ROWS, WIDTH, VIDEOS, REPLICATES = 630, 32, 40, 25
DISTINCT = 2  # tables of scores in a variant; the others are links to them, and are read all the same
CPU_SECONDS = "cpu-seconds.txt"
NOTE = (
    "Whole commands on synthetic features, with two epochs of training. The targets also count the imports. folds: 3 "
    "folds x 5 rotations x 3 replicates. sweep, frames: one replicate. replicates: `endoshot report` of 6 variants x "
    "25 replicates, with no metric stored beforehand. --only tenfold measures growth upwards from each stated size."
)


def _frames(path: Path, splits: list[str], classes: int) -> np.ndarray:
    """Writes a frames table, and returns its labels."""
    truth, rows = np.random.default_rng(0).random((len(splits), classes)) < 0.25, len(splits)
    cells = (
        (f"{i:08d}.jpg", "|".join(compress(CLASSES.names, truth[i])), f"{split}{i * VIDEOS // rows}", split)
        for i, split in enumerate(splits)
    )
    write_table(path, ("path", "labels", "video", "split"), cells)
    return truth


def _training(folder: Path, splits: list[str], replicates: int, classes: int = len(GROUPS)) -> list[object]:
    """Writes synthetic features and their tables, and returns the options that train on them."""
    frames, table = folder / "frames.csv", folder / "classes.csv"
    features, encoder = folder / "features.npy", folder / "vectors.npy"
    truth, random = _frames(frames, splits, classes), np.random.default_rng(1)
    vectors = random.standard_normal((classes, WIDTH), np.float32)
    np.save(encoder, vectors)
    np.save(features, truth @ vectors + 4 * random.standard_normal((len(truth), WIDTH), np.float32))
    rows = list(zip(CLASSES.names, GROUPS, CLASSES.phrases, strict=True))[:classes]
    write_table(table, ("name", "group", "phrase"), rows)
    inputs = [frames, "--classes", table, "--backbone", features, "--phrase-encoder", encoder]
    return [*inputs, "--out", folder / "run", "--epochs", 2, "--replicates", replicates, "--device", "cpu"]


def _folds(folder: Path, rows: int) -> list[object]:
    words = _training(folder, ["train"] * rows, replicates=3, classes=5)
    return ["train", *words, "--folds", 3, "--rotate-unseen"]


def _sweep(folder: Path, variants: int) -> list[object]:
    words = _training(folder, ["train"] * (ROWS - 300) + ["val"] * 100 + ["test"] * 200, replicates=1)
    sweeps = (
        f"[variants.sweep{first}]\nseed = {list(range(variants))[first : first + 256]}\n"
        for first in range(0, variants, 256)
    )
    (folder / "sweep.toml").write_text("".join(sweeps))
    return ["study", *words, "--config", folder / "sweep.toml"]


def _test_frames(folder: Path, frames: int) -> list[object]:
    return ["train", *_training(folder, ["train"] * 400 + ["val"] * 200 + ["test"] * frames, replicates=1)]


def _replicates(folder: Path, frames: int, replicates: int = REPLICATES) -> list[object]:
    """Writes the paper's study with synthetic scores."""
    variants = {
        name: VariantRecord(settings, CLASSES, replicates, {"test": frames}, {}, [], None)
        for name, settings in paper_variants().items()
    }
    run = Run(folder / "run", Record("", "", "", str(folder), {}, {}, {}, {}, {}, [], variants))
    run.save()
    truth = _frames(run.folder / TEST_FRAMES, ["test"] * frames, len(GROUPS))
    table, random = read_frames(run.folder / TEST_FRAMES, CLASSES), np.random.default_rng(1)
    for name in variants:
        for number in range(replicates):
            files = run.replicate(name, number)
            if number < DISTINCT:
                scores = truth + random.standard_normal(truth.shape, np.float32)
                write_scores(files.scores, table.paths, table.numbers, CLASSES.names, scores)
            else:
                files.folder.mkdir()
                os.link(run.replicate(name, number % DISTINCT).scores, files.scores)
            files.conclude()
    return ["report", run.folder]


class Case(NamedTuple):
    command: Callable[[Path, int], list[object]]
    size: int
    unit: str
    goals: dict[str, float]
    other: float = 0.1
    """The multiple of `size` with which growth is measured."""


CASES = {
    "folds": Case(_folds, ROWS, "rows", {"CPU seconds": 26.5}, other=10),
    "sweep": Case(_sweep, 256, "variants", {"seconds": 30, "GB": 1}),
    "frames": Case(_test_frames, 300_000, "test frames", {"seconds": 20}),
    "replicates": Case(_replicates, 100_000, "test frames", {"seconds": 40}),
}
CHOICES = (*CASES, "tenfold")


def _timed(case: str, folder: Path, words: list[str]) -> Offers:
    def command() -> None:
        started = time.process_time()
        if status := main(words):
            raise RuntimeError(f"endoshot {words[0]} ended with status {status}")
        (folder / CPU_SECONDS).write_text(f"{started} {time.process_time()}")

    yield [Measurement(case, command)]


def _once(setup: Setup, scratch: Path, name: str, size: int) -> tuple[Measurement, dict[str, float]]:
    """In a fresh process, and only once, as a second command would find its work done."""
    folder = scratch / f"{name}-{size}"
    timed = partial(_timed, name, folder, list(map(str, CASES[name].command(folder, size))))
    with Harness(replace(setup, rounds=1, trace=False), rounds=1, seconds=0) as harness:
        [found] = harness.race(name, [Candidate(f"{size:,} {CASES[name].unit}", timed)])
    if found.failure:
        return found, {}
    imports, cpu = map(float, (folder / CPU_SECONDS).read_text().split())
    return found, {"seconds": imports + found.median, "CPU seconds": cpu, "GB": found.host_peak / 1e9}


def run(setup: Setup, scratch: Path) -> Results:
    results = Results([], notes=[NOTE])
    for name in setup.chosen(list(CASES)):
        case = CASES[name]
        multiples = (
            [min(1, case.other**2)] if setup.quick else [1, 10 if "tenfold" in setup.only else case.other]
        )
        figures = {}
        for multiple in sorted(multiples):
            found, figures[multiple] = _once(setup, scratch, name, round(multiple * case.size))
            results.measurements.append(found)
        stated = figures.get(1, {})
        results.targets += [
            Target(f"{name}: {unit}", stated.get(unit), "<=", goal) for unit, goal in case.goals.items()
        ]
        if len(figures) == 2 and all(figures.values()):
            small, large = figures.values()
            for unit in ("seconds", "GB"):
                text = f"{name}: {unit} at 10 times the size, over 10 times those at 1"
                results.targets.append(Target(text, large[unit] / (10 * small[unit]), "<=", SLACK))
    return results
