"""Time and memory of `endoshot train` on synthetic features: python scripts/feature_memory.py FOLDER MULTIPLE [OPTIONS]

MULTIPLE counts Cholec80's 184,498 frames; each takes 0.57 GB in FOLDER. OPTIONS go to `train`. Linux only.
"""

import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from endoshot.loaders.tables.csv_io import write_table

CHOLEC80, VIDEOS, WIDTH, BLOCK = 184_498, 80, 768, 10_000
GROUPS = ("seen", "seen", "seen", "s1", "s1", "s2", "s2")
SPLITS = {"train": 3, "val": 5, "test": 7}  # the classes that each may show


def write_data(folder: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    features = np.lib.format.open_memmap(folder / "features.npy", "w+", np.float32, (rows, WIDTH))
    for block in np.split(features, range(BLOCK, rows, BLOCK)):
        block[:] = random.standard_normal(block.shape, np.float32)
    features.flush()
    np.save(folder / "vectors.npy", random.standard_normal((len(GROUPS), WIDTH)))
    write_table(folder / "classes.csv", ("name", "group"), [(f"tool{i}", g) for i, g in enumerate(GROUPS)])
    splits = np.repeat(["train", "train", "val", "test"], -(-rows // 4))[:rows].tolist()
    cells = (
        (f"{row}.jpg", f"tool{row % SPLITS[split]}", split, f"{split}{row * VIDEOS // rows}")
        for row, split in enumerate(splits)
    )
    write_table(folder / "frames.csv", ("path", "labels", "split", "video"), cells)


def main(folder: Path, multiple: float, options: list[str]) -> int:
    folder.mkdir(parents=True)
    write_data(folder, round(multiple * CHOLEC80))
    words = "train frames.csv --classes classes.csv --out run --backbone features.npy --head adapter"
    words += " --phrase-encoder vectors.npy --replicates 2 --epochs 1 --device cpu"
    start, peaks = time.perf_counter(), dict[str, int]()
    run = subprocess.Popen([sys.executable, "-m", "endoshot", *words.split(), *options], cwd=folder)
    while run.poll() is None:
        for kind, kib in re.findall(r"Rss(Anon|File):\s*(\d+)", Path(f"/proc/{run.pid}/status").read_text()):
            peaks[kind] = max(peaks.get(kind, 0), int(kib))
        time.sleep(0.02)
    print(f"Seconds: {time.perf_counter() - start:.0f}")
    print(f"Peak GiB: {peaks['Anon'] / 2**20:.2f} of its own, {peaks['File'] / 2**20:.2f} of mapped files")
    return run.returncode


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]))
