"""A synthetic data set small enough to train on in a second: each class lights one band of the frame."""

import csv
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import endoshot
from endoshot import Options, Settings
from endoshot.engine.cli import main

NAMES = ("Grasper", "Bipolar", "Hook", "Scissors", "Clipper", "SpecimenBag", "Irrigator")
GROUPS = ("seen", "s1", "seen", "s2", "seen", "s1", "s2")
FAST = {"backbone": "densenet21", "image_size": 32, "batch_size": 8, "epochs": 2, "lr": 1e-3}
CPU = Options(device="cpu", precision="fp32", decoder="pillow", threads=1)


def command(*words):
    return main([str(word) for word in words])


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_csv(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def read_matrix(path, names=NAMES):
    return np.array([[float(row[name]) for name in names] for row in read_csv(path)])


def contents(folder, pattern="*"):
    files = (path for path in Path(folder).rglob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def numbers_of(folder):
    """Every file of a run whose bytes must not depend on how it was carried out."""
    return contents(folder, "scores.csv") | contents(folder, "results.csv")


@dataclass
class Tiny:
    folder: Path

    def __post_init__(self):
        self.frames, self.classes = self.folder / "frames.csv", self.folder / "classes.csv"
        self.vectors = self.folder / "vectors.npy"

    def settings(self, **changes):
        encoders = {"label_encoder": str(self.vectors), "phrase_encoder": str(self.vectors)}
        return Settings(**FAST | encoders | changes)

    def options(self, **changes):
        return replace(CPU, **{"replicates": 2} | changes)

    def train(self, out, **changes):
        options = {key: changes.pop(key) for key in list(changes) if hasattr(Options, key)}
        settings = self.settings(**changes)
        return endoshot.train(self.frames, self.classes, out, settings, self.options(**options))

    def words(self, out, *more, command="train"):
        words = [command, self.frames, "--classes", self.classes, "--out", out]
        words += ["--label-encoder", self.vectors, "--phrase-encoder", self.vectors]
        for key, value in FAST.items():
            words += [f"--{key.replace('_', '-')}", value]
        words += ["--replicates", 2, "--threads", 1, "--decoder", "pillow", "--device", "cpu"]
        words += ["--precision", "fp32", *more]  # so that a test is the same on every processor
        return [str(word) for word in words]

    def start(self, out, *more, launcher=("-m", "endoshot"), env=None):
        command = [sys.executable, *launcher, *self.words(out, *more)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env)

    def random_features(self, width):
        """A file with a row for each frame, to give as the backbone."""
        values = np.random.default_rng(0).standard_normal((len(read_csv(self.frames)), width))
        np.save(self.folder / "f.npy", values)
        return self.folder / "f.npy"

    def edit(self, change):
        rows = read_csv(self.frames)
        change(rows)
        write_csv(self.frames, rows)


def make_tiny(folder):
    random, groups, rows = np.random.default_rng(0), np.array(GROUPS), []
    (folder / "images").mkdir(parents=True)
    for split, count in (("train", 44), ("val", 16), ("test", 21)):
        for i in range(count):
            shown = random.random(len(NAMES)) < 0.35
            if split == "train" and i >= 4:
                shown &= groups == "seen"
                shown[2 * (i % 3)] = True
            if split == "val" and i >= 2:
                shown &= groups != "s2"
            pixels = random.integers(0, 60, (42, 56, 3), np.uint8)
            pixels += np.repeat(shown, 8)[None, :, None] * np.uint8(180)
            path = f"images/{split}{i:02d}.png"
            Image.fromarray(pixels).save(folder / path)
            labels = "|".join(np.array(NAMES)[shown])
            rows.append({"path": path, "labels": labels, "video": f"{split}{i % 2}", "split": split})
    tiny = Tiny(folder)
    write_csv(tiny.frames, rows)
    write_csv(
        tiny.classes,
        [{"name": n, "group": g, "phrase": f"A {n}."} for n, g in zip(NAMES, GROUPS, strict=True)],
    )
    np.save(tiny.vectors, random.standard_normal((len(NAMES), 24)).astype(np.float32) + 2)
    return tiny


@contextmanager
def shared_tiny(tmp_path_factory):
    """For a module's fixture: the data and a folder for its runs, with no reports and a cache of its own."""
    folder = tmp_path_factory.mktemp("shared")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENDOSHOT_CACHE", str(folder / "cache"))
        patch.setattr("endoshot.engine.report.page.write_page", lambda *arguments: None)
        yield make_tiny(folder / "data"), folder
