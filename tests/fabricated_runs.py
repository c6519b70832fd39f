"""Run folders with synthetic scores, written through the same classes as a real run's."""

import json
import zlib

import numpy as np
from PIL import Image
from scipy import signal

from endoshot.engine.report.data import gather, measurer_for_report
from endoshot.engine.run.baseline import read_baseline
from endoshot.engine.run.folder import TEST_FRAMES, Parts, Record, Run, VariantRecord, open_run
from endoshot.engine.run.pooling import pool_scores, record_pool
from endoshot.engine.run.replicate import Epoch
from endoshot.engine.settings import Settings
from endoshot.loaders.common.files import write_json
from endoshot.loaders.tables.classes import Classes
from endoshot.loaders.tables.frames import Frames, write_frames
from endoshot.loaders.tables.scores import write_scores

NAMES = ("Grasper", "Hook", "Clipper", "Bipolar", "SpecimenBag", "Scissors", "Irrigator")
GROUPS = ("seen", "seen", "seen", "s1", "s1", "s2", "s2")


def random_truth(frames=120, classes=7):
    return np.random.default_rng(1).random((frames, classes)) < np.linspace(0.4, 0.2, classes)


def start_run(folder, variants=None, replicates=3, names=NAMES, groups=GROUPS, **record):
    """A run that has written its record and nothing else."""
    entries = {}
    for name, settings in (variants or {"phrases-zscore": Settings(epochs=4)}).items():
        own = tuple(settings.groups.get(n, g) for n, g in zip(names, groups, strict=True))
        classes = Classes(tuple(names), own, tuple(f"A synthetic {n}." for n in names))
        counts, left_out = {"train": 624, "val": 169, "test": 120}, {"training frames that show no class": 9}
        entries[name] = VariantRecord(settings, classes, replicates, counts, left_out, [], None)
    defaults = {
        "command": "endoshot study frames.csv --classes classes.csv --out run",
        "directory": "/data/synthetic",
        "created": "2025-01-01 12:00",
        "root": str(folder.parent / "images"),
        "path": {"device": "cpu", "backend": "fused", "precision": "fp32"},
        "hardware": {"processor": "Synthetic CPU", "cores": 2},
        "versions": {"endoshot": "0.1.0", "torch": "2.11.0"},
        "fingerprints": {"frames": "0123abcd" * 8},
        "skipped": {},
        "notices": [],
    }
    run = Run(folder, Record(**defaults | record, variants=entries))
    run.save()
    return run


def begun_run(folder, variants=None, **record):
    """A run with its test frames, and no class vectors or replicate."""
    run = start_run(folder, variants, **record)
    add_data(run, random_truth(), pictures=False)
    for name in run.record.variants:
        run.vectors_path(name).unlink()
    return run


def add_data(run, truth, pictures=True, videos=None, numbers=None):
    """The test frames, their images and the class vectors."""
    root, count = run.folder.parent / "images", len(truth)
    paths = [f"{i}.png" for i in (range(count) if numbers is None else numbers)]
    frames = Frames(
        root, root, paths, [None] * count, truth, np.full(count, "test"), videos or [""] * count, []
    )
    write_frames(run.folder / TEST_FRAMES, frames, next(iter(run.record.variants.values())).classes)
    root.mkdir(exist_ok=True)
    for i, path in enumerate(paths if pictures else []):
        Image.new("RGB", (64, 36), (120 + i % 120, 70, 60)).save(root / path)
    for name, variant in run.record.variants.items():
        random = np.random.default_rng(len(variant.settings.embedding))
        run.vectors_path(name).parent.mkdir(exist_ok=True)
        vectors = random.normal(size=(truth.shape[1], 24)) + 2 * random.normal(size=24)
        np.save(run.vectors_path(name), vectors.astype(np.float32))


def finish(run, variant, replicate, scores):
    files, frames, record = run.replicate(variant, replicate), run.test_frames(), run.record.variants[variant]
    scores = np.asarray(scores, np.float32)
    write_scores(files.scores, frames.paths, frames.numbers, record.classes.names, scores)
    random = np.random.default_rng(replicate)
    history = [
        Epoch(e, *(random.uniform(0.8, 1.2, 3) / e**0.5), 0.6 - random.uniform(0.2, 0.4) / e**0.5, 1.0)
        for e in range(1, record.settings.epochs + 1)
    ]
    files.write_history(history)
    best = max(history, key=lambda epoch: epoch.val_macro_f1).epoch
    files.conclude(best)


def store_metrics(files, metrics):
    """Into the outcome, where format 2 kept them."""
    content = json.loads((path := files.folder / "outcome.json").read_bytes()) | {"metrics": metrics}
    del content["checksum"]
    write_json(path, content | {"checksum": zlib.crc32(json.dumps(content).encode())})


def run_on(folder, truth, videos, scores, variants=None, numbers=None, **options):
    """`scores` is by variant and then by replicate."""
    run = start_run(folder, variants or {"a": Settings(epochs=1)}, replicates=len(scores[0]), **options)
    add_data(run, truth, pictures=False, videos=[f"v{v:02d}" for v in videos], numbers=numbers)
    for name, own in zip(run.record.variants, scores, strict=True):
        for number, table in enumerate(own):
            finish(run, name, number, table)
    return run


def run_over_folds(folder, truth, videos, folds, scores, variants=None, **options):
    """As `run_on`, where `folds` has each frame's."""
    names = [f"fold-{fold}" for fold in range(folds.max() + 1)]
    for fold, name in enumerate(names):
        rows = np.flatnonzero(folds == fold)
        run_on(
            folder / name,
            truth[rows],
            videos[rows],
            np.asarray(scores)[:, :, rows],
            variants,
            rows,
            **options,
        )
    return pool_scores(record_pool(folder, Parts("folds", names)))


def drifting(random, videos, length, classes=7):
    """Wanders along each video, around a level of that video's own."""
    walk = signal.lfilter([0.3], [1, -0.95], random.normal(size=(videos, 2 * length, classes)), 1)[:, length:]
    return (walk + 0.5 * random.normal(size=(videos, 1, classes))).reshape(-1, classes)


def fail(run, variant, replicate):
    files = run.replicate(variant, replicate)
    files.write_history([Epoch(1, 0.9, 0.9, 0.9, 0.3, 1.0), Epoch(2, np.inf, np.nan, np.nan, 0.2, 1.0)])
    files.conclude(failure="its loss or weights stopped being finite in epoch 2")


def finished_run(folder, variants=None, truth=None, pictures=True, **options):
    """Seen classes are learned well, and unseen ones the better the later the variant; the first, not at all."""
    run = start_run(folder, variants, **options)
    truth = random_truth(classes=len(options.get("names", NAMES))) if truth is None else truth
    add_data(run, truth, pictures)
    for v, (name, record) in enumerate(run.record.variants.items()):
        skill = np.where(np.array(record.classes.groups) == "seen", 1.5, 0.25 * v)
        shared = np.random.default_rng(v + 100).normal(size=truth.shape)
        for i in range(record.replicates):
            noise = np.random.default_rng([v, i]).normal(size=truth.shape)
            finish(run, name, i, truth * skill + 0.7 * (shared + noise))
    return run


def untrained_scores(run, variant):
    return read_baseline(run, variant, run.test_frames())


def gathered(folder, all_variants=False):
    return gather(measurer_for_report(open_run(folder), all_variants))
