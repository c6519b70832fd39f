"""The parts that synthetic instruments are made of, and the model-written words for them.

No two parts share a colour, so each stays recognisable when a frame is shrunk to a few dozen pixels.
"""

from dataclasses import dataclass

Colour = tuple[int, int, int]
Disc = tuple[float, float, float]  # x, y, radius
Stroke = tuple[Disc, ...]  # the area that a disc sweeps as it moves through these


@dataclass(frozen=True)
class Tip:
    """A working end, drawn inside the unit disc. The shaft joins it at (-1, 0)."""

    words: str
    colour: Colour
    strokes: tuple[Stroke, ...]


def _mirrored(*discs: Disc) -> tuple[Stroke, Stroke]:
    return discs, tuple((x, -y, radius) for x, y, radius in discs)


SHAFTS: dict[str, Colour] = {
    "black": (22, 22, 26),
    "white": (244, 244, 240),
    "blue": (30, 80, 230),
    "green": (16, 135, 60),
    "yellow": (250, 226, 30),
    "purple": (125, 40, 200),
}

TIPS = {
    "scissors": Tip(
        "grey steel scissors",
        (158, 168, 178),
        _mirrored((-0.9, -0.14, 0.2), (-0.1, 0.2, 0.3), (0.75, 0.6, 0.06)),
    ),
    "paddle": Tip(
        "an orange paddle",
        (255, 140, 10),
        (((-0.9, 0, 0.22), (-0.5, 0, 0.24)), ((-0.15, 0, 0.5), (0.4, 0, 0.6))),
    ),
    "loop": Tip(
        "a turquoise loop",
        (30, 228, 228),
        _mirrored((-0.9, 0, 0.2), (-0.3, 0.52, 0.2), (0.15, 0.66, 0.2), (0.6, 0.48, 0.2), (0.8, 0, 0.2)),
    ),
    "hook": Tip(
        "a lime hook",
        (150, 250, 60),
        (
            (
                (-0.9, 0, 0.24),
                (-0.2, -0.45, 0.26),
                (0.45, -0.5, 0.27),
                (0.72, 0, 0.27),
                (0.45, 0.52, 0.24),
                (-0.1, 0.55, 0.12),
            ),
        ),
    ),
    "ball": Tip(
        "a magenta ball",
        (255, 70, 215),
        (((-0.9, 0, 0.2), (0, 0, 0.2)), ((0.15, 0, 0.76), (0.16, 0, 0.76))),
    ),
    "fork": Tip(
        "a scarlet fork",
        (255, 16, 16),
        (
            ((-0.9, 0, 0.28), (0.85, 0, 0.15)),
            *_mirrored((-0.6, 0, 0.24), (-0.25, 0.56, 0.2), (0.65, 0.6, 0.14)),
        ),
    ),
}


@dataclass(frozen=True)
class Instrument:
    """A class: a key of SHAFTS, a key of TIPS, and the group that the combination belongs to."""

    shaft: str
    tip: str
    group: str

    @property
    def name(self) -> str:
        return self.shaft.title() + self.tip.title()

    @property
    def phrase(self) -> str:
        return f"A {self.shaft} shaft ending in {TIPS[self.tip].words}."
