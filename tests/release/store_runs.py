"""Writes format-N.tar.xz beside this file, with whichever release of endoshot is installed.

Run it once for each released format: `PYTHONPATH=tests python tests/release/store_runs.py N`. Format 1 was stored by
commit 45891b6 and format 2 by f372836. An archive is never written again, as it stands for what users have.

| In the archive | What it is |
|---|---|
| `data/` | The synthetic frames, classes and class vectors |
| `whole/` | Three replicates, with the report's tables. The last has lost its weights |
| `stopped/` | The same run, just after the first checkpoint of replicate 1 |
| `export.safetensors` | Replicate 0 |
| `leaky-data/`, `leaky/` | A run with leaks that the release only warned of, without weights |
| `options.txt` | Each command's options |
"""

import io
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tiny import make_tiny

from endoshot.engine.cli import main, make_parser

VARIANT = "phrases-zscore"
SMOOTH = ("--lr", 1e-4, "--image-size", 64, "--concurrency", 1, "--checkpoint-every", 0)
WHOLE = {1: (*SMOOTH, "--replicates", 3), 2: (*SMOOTH, "--replicates", 3, "--loss", "bce")}
KEPT = 16  # one channel in so many


def leaky_words(version, tiny, out):
    if version == 1:
        return tiny.words(out, *SMOOTH, "--stride", 2, "--epochs", 1)
    options = ("--backbone", tiny.folder / "f.npy", "--config", tiny.folder / "sweep.toml", "--folds", 2)
    options += ("--backend", "reference", "--batch-size", 2, "--epochs", 1, "--lr", 1e-4)
    return tiny.words(out, *options, command="study")


def options_of_commands():
    commands = make_parser()._subparsers._group_actions[0].choices.items()
    return [f"{name} {flag}" for name, parser in commands for flag in parser._option_string_actions]


def small_data(folder):
    tiny = make_tiny(folder)
    for path in folder.glob("images/*"):
        Image.open(path).resize((7, 3), Image.Resampling.NEAREST).save(path)
    return tiny


def leaky_data(version, folder):
    tiny = small_data(folder)
    if version == 1:
        # A video in two splits, two spellings that the stride counts apart, and a test frame's twin in training.
        tiny.edit(lambda rows: [row.update(video="Train1") for row in rows[1:44:4]])
        tiny.edit(lambda rows: [row.update(video="train0", crop="ignored") for row in rows[:1] + rows[-1:]])
        shutil.copy(folder / "images/test03.png", folder / "images/train12.png")
        return tiny
    # Folds part two spellings of a video and twin frames, a sweep is over groups, and a row ends early.
    names = ("video0{}", "VID0{}")
    tiny.edit(lambda rows: [row.update(video=names[i % 2].format(i % 3)) for i, row in enumerate(rows)])
    tiny.edit(lambda rows: [row.update(labels=row.pop("labels")) for row in rows])
    tiny.frames.write_text(text := tiny.frames.read_text().replace(",\n", "\n"))
    assert any(line.count(",") == 2 for line in text.splitlines())
    np.save(folder / "f.npy", np.random.default_rng(0).normal(size=(41, 8)).repeat(2, 0)[:81])
    (folder / "sweep.toml").write_text(
        'sweep = "tuned"\n[variants.a]\n[variants.b]\ngroups = { Scissors = "seen" }'
    )
    return tiny


def thin_first_weights(version):
    """Replicates 0 and 1 start with most channels at zero. These get no gradient, so their files compress."""
    module, name = (
        ("endoshot.engine.lane", "initialize")
        if version == 1
        else ("endoshot.engine.lanes.lane", "draw_weights")
    )
    draw = getattr(sys.modules[module], name)

    def thinned(*arguments, **named):
        draw(*arguments, **named)
        tensors, _, replicate = arguments[:3] if version == 1 else arguments[1:4]
        for tensor in tensors.values() if replicate < 2 else ():
            for axis, size in enumerate(tensor.shape[:2]):
                if size % KEPT == 0:
                    tensor.index_fill_(axis, torch.arange(size)[torch.arange(size) % KEPT > 0], 0)
                    tensor *= KEPT ** (axis / 2)

    setattr(sys.modules[module], name, thinned)


def train_and_copy(words, whole, stopped):
    """The copy is what a kill would leave, as one thread writes all of a run's files."""
    rename = Path.replace

    def rename_and_copy(partial, target):
        rename(partial, target)
        if target == whole / VARIANT / "01/checkpoint.safetensors" and not stopped.exists():
            shutil.copytree(whole, stopped)

    Path.replace = rename_and_copy
    assert main(words) == 0
    Path.replace = rename


def store(version, folder):
    leaky = leaky_data(version, folder / "leaky-data")
    assert main(leaky_words(version, leaky, folder / "leaky")) == 0
    thin_first_weights(version)
    whole, words = folder / "whole", small_data(folder / "data").words(folder / "whole", *WHOLE[version])
    train_and_copy(words, whole, folder / "stopped")
    for record in folder.rglob("run.json"):
        text = record.read_text()
        assert json.loads(text)["format"] == version
        record.write_text(text.replace(str(folder), "/synthetic").replace(str(Path.cwd()), "/synthetic"))
    assert main(["export", str(whole), "--replicate", "0", "--out", str(folder / "export.safetensors")]) == 0
    (folder / "options.txt").write_text("\n".join(options_of_commands()))
    (whole / VARIANT / "02/weights.safetensors").unlink()
    for path in (*folder.glob("leaky/**/weights.*"), *folder.glob("leaky/**/report/*.*")):
        path.unlink()


def pack(folder, out):
    """Pictures and pages keep only their names. Files of one name lie together, which compresses best."""
    with tarfile.open(out, "w:xz", preset=9) as archive:
        for path in sorted(
            filter(Path.is_file, folder.rglob("*")), key=lambda path: (path.suffix, path.name, path)
        ):
            name = path.relative_to(folder)
            if any(part.startswith(".") for part in name.parts):
                continue
            is_drawn = path.name == "report.html" or ("report" in name.parts and path.suffix != ".csv")
            content = b"" if is_drawn else path.read_bytes()
            assert str(folder).encode() not in content, name
            entry = tarfile.TarInfo(str(name))
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        store(int(sys.argv[1]), Path(scratch))
        pack(Path(scratch), Path(__file__).with_name(f"format-{sys.argv[1]}.tar.xz"))
