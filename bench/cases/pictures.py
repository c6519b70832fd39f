"""Synthetic frames to decode: soft shapes under a fine grain, which compress about as video frames do."""

from pathlib import Path

import numpy as np
from PIL import Image

HD, SMALL = (1920, 1080), (256, 144)


def write_pictures(folder: Path, suffix: str, size: tuple[int, int], count: int = 4) -> list[Path]:
    paths = [folder / f"{number}{suffix}" for number in range(count)]
    for number, path in enumerate(paths):
        random = np.random.default_rng(number)
        shapes = Image.fromarray(random.integers(20, 230, (9, 16, 3), np.uint8))
        pixels = np.asarray(shapes.resize(size, Image.Resampling.BILINEAR))
        grain = random.integers(0, 10, (*pixels.shape[:2], 1), np.uint8)
        Image.fromarray(pixels + grain).save(path, quality=95)
    return paths


def plainly_decoded(path: Path, size: int) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR))


def level_error(frame: np.ndarray, path: Path) -> float:
    """The mean distance from Pillow's plain decoding, in levels of 255."""
    return float(np.abs(frame.astype(np.float32) - plainly_decoded(path, len(frame))).mean())
