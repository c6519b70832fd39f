"""What a replicate draws from its data: the resample, the order, the augmentation and shuffled class vectors."""

import numpy as np

from endoshot.engine.model.rng import Purpose, generator
from endoshot.engine.settings import Settings

CROP_AREA, CROP_ASPECT, CROP_TRIES = (0.08, 1.0), (3 / 4, 4 / 3), 10  # as torchvision's RandomResizedCrop
PLAN_COLUMNS = 6  # frame, top, left, height, width, flip


def resample(frames: np.ndarray, seed: int, replicate: int) -> np.ndarray:
    """The bootstrap: as many frames again, drawn with replacement."""
    return frames[generator(seed, replicate, Purpose.RESAMPLE).integers(len(frames), size=len(frames))]


def draw_examples(frames: np.ndarray, settings: Settings, replicate: int, column: int) -> np.ndarray:
    """A class's `--shots`, of the frames that show it. More shots keep the earlier ones."""
    return generator(settings.seed, replicate, Purpose.EXAMPLES, column).permutation(frames)[: settings.shots]


def training_plan(frames: np.ndarray, settings: Settings, replicate: int, epoch: int) -> np.ndarray:
    """One epoch as `[steps, batch, PLAN_COLUMNS]`. The last partial batch is dropped."""
    seed, batch = settings.seed, settings.batch_size
    order = generator(seed, replicate, Purpose.ORDER, epoch).permutation(resample(frames, seed, replicate))
    plan = _whole_frames(order[: len(order) // batch * batch], settings.image_size)
    if settings.augment != "none":
        plan[:, 5] = generator(seed, replicate, Purpose.FLIP, epoch).integers(2, size=len(plan))
    if settings.augment == "crop":
        plan[:, 1:5] = _crops(generator(seed, replicate, Purpose.CROP, epoch), len(plan), settings.image_size)
    return plan.reshape(-1, batch, PLAN_COLUMNS)


def scoring_plan(frames: np.ndarray, batch: int, size: int) -> np.ndarray:
    """The frames in order. The last batch is filled with copies, whose scores the caller cuts off."""
    filled = np.pad(frames, (0, -len(frames) % batch), mode="edge")
    return _whole_frames(filled, size).reshape(-1, batch, PLAN_COLUMNS)


def text_order(pools: list[np.ndarray], seed: int, replicate: int) -> np.ndarray:
    """For each class, the class whose vector it gets: another one of its pool, if the pool has another."""
    order = np.arange(sum(map(len, pools)))
    random = generator(seed, replicate, Purpose.TEXT)
    for pool in pools:
        ring = random.permutation(pool)
        order[ring] = np.roll(ring, 1)
    return order


def _whole_frames(frames: np.ndarray, size: int) -> np.ndarray:
    plan = np.zeros((len(frames), PLAN_COLUMNS), np.int64)
    plan[:, 0], plan[:, 3:5] = frames, size
    return plan


def _crops(random: np.random.Generator, count: int, size: int) -> np.ndarray:
    """Top, left, height and width: the first of several tries that fits, or else the whole frame."""
    area = size * size * random.uniform(*CROP_AREA, (count, CROP_TRIES))
    aspect = np.exp(random.uniform(np.log(CROP_ASPECT[0]), np.log(CROP_ASPECT[1]), (count, CROP_TRIES)))
    tries = np.rint(np.sqrt([area / aspect, area * aspect])).astype(np.int64)
    fits = tries.max(0) <= size
    sides = np.where(fits.any(1), tries[:, np.arange(count), fits.argmax(1)], size)
    return np.concatenate([random.integers(size - sides + 1), sides]).T
