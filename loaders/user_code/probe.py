"""A probe: a few numbers that stand for what a user's code gives on fixed inputs.

It shows what no digest of the source can, such as a changed data file or a constant that is drawn in each process.
Runs store probes, so those inputs must stay as they are in later releases.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

Probe = list[float]
LENGTH = 8
TOLERANCE = 0.02  # above the rounding on another processor, also of code that computes in bf16


def noise(*shapes: tuple[int, ...]) -> Iterator[Tensor]:
    """The same in every release, as NumPy has frozen this generator."""
    random = np.random.RandomState(0)
    return (torch.tensor(random.standard_normal(shape), dtype=torch.float32) for shape in shapes)


def probe_of(outputs: Iterable[Tensor]) -> Probe:
    """LENGTH random projections of each output."""
    flat = [output.detach().double().flatten().nan_to_num(0, 0, 0) for output in outputs]
    directions = noise(*((LENGTH, len(one)) for one in flat))
    return torch.cat([rows.double() @ one for rows, one in zip(directions, flat, strict=True)]).tolist()


def same_probe(recorded: Probe, now: Probe) -> bool:
    pairs = ((recorded[i : i + LENGTH], now[i : i + LENGTH]) for i in range(0, len(now), LENGTH))
    return len(recorded) == len(now) and all(math.dist(a, b) <= TOLERANCE * math.hypot(*a) for a, b in pairs)
