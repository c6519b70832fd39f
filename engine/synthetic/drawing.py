"""Draw one synthetic frame: tissue, and instruments that enter from its edges.

Positions are complex numbers, in units of the frame's height.
"""

import cmath
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from endoshot.engine.synthetic.parts import SHAFTS, TIPS, Colour, Instrument

WIDTH = 16 / 9
TISSUE_SIZE = (192, 108)  # tissue is smooth, so it is made small and enlarged
FLESH, ORGAN, FAT = np.array([[172, 92, 84], [108, 48, 48], [190, 142, 100]], np.float32)[..., None, None]
COLLAR = (96, 92, 90)
SHAFT_RADIUS = 0.36  # of the tip's radius


@dataclass(frozen=True)
class Pose:
    entry: complex  # where the shaft crosses the edge of the frame
    centre: complex  # of the tip
    radius: float  # of the tip

    def distance(self, point: complex) -> float:
        """From `point` to the instrument's axis."""
        axis = self.centre - self.entry
        along = min(max(((point - self.entry) / axis).real, 0), 1)
        return abs(point - self.entry - along * axis)

    def clears(self, other: "Pose") -> bool:
        """Whether this instrument's tip and shaft keep off the other's shaft, and the tips off each other."""
        reach = SHAFT_RADIUS * other.radius
        shaft = (self.entry + (self.centre - self.entry) * step / 6 for step in range(6))
        return (
            abs(self.centre - other.centre) > self.radius + other.radius
            and other.distance(self.centre) > self.radius + reach
            and all(other.distance(point) > SHAFT_RADIUS * self.radius + reach for point in shaft)
        )


def _pose(rng: np.random.Generator) -> Pose:
    """A pose with the whole tip in view, and a good length of shaft."""
    while True:
        size, across, down, turn = rng.random(4).tolist()
        radius = 0.22 + 0.06 * size
        centre = complex(radius + across * (WIDTH - 2 * radius), radius + down * (1 - 2 * radius))
        back = cmath.rect(1, math.tau * turn)
        to_side = (WIDTH - centre.real if back.real > 0 else centre.real) / max(abs(back.real), 1e-9)
        to_end = (1 - centre.imag if back.imag > 0 else centre.imag) / max(abs(back.imag), 1e-9)
        length = min(to_side, to_end)
        if 0.4 < length - radius < 0.9:
            return Pose(centre + length * back, centre, radius)


def _poses(count: int, rng: np.random.Generator) -> list[Pose]:
    """Poses in which no instrument hides a part of another, since that would make a label wrong."""
    while True:
        poses: list[Pose] = []
        for _ in range(30):  # then start again, as the first ones may have left no room
            if len(poses) == count:
                return poses
            pose = _pose(rng)
            if all(pose.clears(other) and other.clears(pose) for other in poses):
                poses.append(pose)


def _noise(rows: int, rng: np.random.Generator) -> np.ndarray:
    """A smooth random field with about `rows` bumps from top to bottom."""
    coarse = rng.standard_normal((rows, round(rows * WIDTH)), dtype=np.float32)
    return np.asarray(Image.fromarray(coarse).resize(TISSUE_SIZE, Image.Resampling.BICUBIC))


def _tissue(tint: np.ndarray, rng: np.random.Generator) -> Image.Image:
    """Patches of flesh, organ and fat, with vessels and wet glints, under a light that falls off."""
    grain = _noise(40, rng)
    patches = _noise(4, rng) + 0.25 * _noise(12, rng)
    organ, fat = np.clip(-2 * patches - 0.4, 0, 1), np.clip(2 * patches - 1.2, 0, 1)
    colour = FLESH + organ * (ORGAN - FLESH) + fat * (FAT - FLESH)
    vessels = np.clip(1 - 14 * np.abs(_noise(6, rng) + 0.04 * grain), 0, 1)
    glints = np.clip(2 * (grain + 0.5 * patches - 2.7), 0, 1)
    x, y = (np.linspace(-1, 1, side, dtype=np.float32) + rng.uniform(-0.3, 0.3) for side in TISSUE_SIZE)
    light = rng.uniform(0.85, 1.1) * (1 - 0.2 * (x * x + y[:, None] ** 2) + 0.025 * grain - 0.18 * vessels)
    planes = np.clip(colour * tint[:, None, None] * light + 90 * glints, 0, 255).astype(np.uint8)
    return Image.merge("RGB", [Image.fromarray(plane) for plane in planes])


def _sweep(pen: ImageDraw.ImageDraw, discs: Sequence[tuple[complex, float]], colour: Colour) -> None:
    for centre, radius in discs:
        pen.circle((centre.real, centre.imag), radius, fill=colour)
    for (start, start_radius), (end, end_radius) in itertools.pairwise(discs):
        side = 1j * (end - start) / abs(end - start)
        corners = [start + side * start_radius, end + side * end_radius]
        corners += [end - side * end_radius, start - side * start_radius]
        pen.polygon([(corner.real, corner.imag) for corner in corners], fill=colour)


def _draw_instrument(frame: Image.Image, instrument: Instrument, pose: Pose, brightness: float) -> None:
    pen = ImageDraw.Draw(frame)
    centre, radius = pose.centre * frame.height, pose.radius * frame.height
    forward = radius * (pose.centre - pose.entry) / abs(pose.centre - pose.entry)
    tip = TIPS[instrument.tip]
    collar = ((-1.2, 0, SHAFT_RADIUS * 0.8), (-1.1, 0, SHAFT_RADIUS * 0.75))
    shaft = ((-9, 0, SHAFT_RADIUS * 1.3), (-1.35, 0, SHAFT_RADIUS))  # wider toward the camera
    for colour, strokes in (tip.colour, tip.strokes), (COLLAR, [collar]), (SHAFTS[instrument.shaft], [shaft]):
        # Ever narrower and lighter passes make a flat stroke look round.
        for width, shade, gloss in (1, 0.6, 0), (0.86, 0.9, 0), (0.6, 1, 0), (0.16, 1, 30):
            red, green, blue = (min(255, round(level * shade * brightness + gloss)) for level in colour)
            for stroke in strokes:
                discs = [(centre + forward * complex(x, y), width * size * radius) for x, y, size in stroke]
                _sweep(pen, discs, (red, green, blue))


def draw_frame(
    instruments: Sequence[Instrument], height: int, tint: np.ndarray, rng: np.random.Generator
) -> Image.Image:
    """A 16:9 frame that shows up to three `instruments`, on tissue whose channels are scaled by `tint`."""
    # Interpolating all the way to HD would take longer than everything else, so the last step repeats pixels.
    smooth = min(height, 360)
    frame = _tissue(tint, rng).resize((round(smooth * WIDTH), smooth), Image.Resampling.BILINEAR)
    frame = frame.resize((round(height * WIDTH), height), Image.Resampling.NEAREST)
    for instrument, pose in zip(instruments, _poses(len(instruments), rng), strict=True):
        _draw_instrument(frame, instrument, pose, brightness=rng.uniform(0.88, 1.05))
    return frame
