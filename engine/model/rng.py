"""A replicate's random generators. Each depends on the seed, the replicate's number and its purpose alone."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    RESAMPLE = 0
    ORDER = 1
    FLIP = 2
    CROP = 3
    BACKBONE = 4
    VISUAL = 5
    SEMANTIC = 6
    TEXT = 7
    EXAMPLES = 8


def generator(seed: int, replicate: int, purpose: Purpose, epoch: int = 0) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(replicate, int(purpose), epoch)))
