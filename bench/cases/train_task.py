"""The synthetic task that every candidate of `bench train` learns, and the reference's answer to it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from endoshot.bench.setup import Setup
from endoshot.bench.timing.ceiling import same_terms
from endoshot.bench.timing.results import within
from endoshot.engine.backbones import DENSENETS
from endoshot.engine.backbones.base import Tensors
from endoshot.engine.lanes.device_data import Data
from endoshot.engine.lanes.dry_run import random_task
from endoshot.engine.plan.jobs import Variant
from endoshot.engine.settings import Settings
from endoshot.engine.verify.kernels import Check
from endoshot.engine.verify.steps import Errors, stock_step
from endoshot.kernels.dense.cases import PRODUCTS, operations
from endoshot.kernels.dense.layout import backbone_shapes
from endoshot.kernels.dense.schedule import Schedule
from endoshot.kernels.layout import Layout

EPOCH_STEPS = {"cpu": 4, "cuda": 64}
TRAINING_PER_VALIDATION = 4  # frames


class Expected(NamedTuple):
    """One step of the reference, stock PyTorch's own errors, and the operations that a frame needs."""

    tensors: Tensors
    stock_errors: Errors
    training: float
    evaluation: float


def make_task(setup: Setup, device: torch.device) -> tuple[Variant, Data]:
    settings = setup.settings()
    frames = EPOCH_STEPS["cpu" if setup.quick else device.type] * settings.batch_size
    return random_task(settings, device, frames, frames // TRAINING_PER_VALIDATION)


def expect(setup: Setup) -> Expected:
    with same_terms(setup) as compute:
        variant, data = make_task(setup, compute.device)
        tensors, errors = stock_step(variant, compute, data)
    return Expected({n: t.clone() for n, t in tensors.items()}, errors, *frame_operations(variant.settings))


def all_within(checks: Iterable[Check]) -> float:
    return max((within(check.title, check.error, check.bound) for check in checks), default=0.0)


def meta_schedule(settings: Settings, primitives: Any = None) -> Schedule:
    """The backbone's bf16 schedule on tensors without values, for counting its work."""
    layers, size = DENSENETS[settings.backbone], settings.image_size
    images = torch.empty(settings.batch_size, size, size, 3, dtype=torch.bfloat16, device="meta")
    layout, running = map(Layout, backbone_shapes(layers))
    return Schedule(primitives, layers, images, *(part.zeros("meta") for part in (layout, layout, running)))


def frame_operations(settings: Settings) -> tuple[float, float]:
    """Of the backbone's direct convolutions, pooling first in the transitions: in training, in evaluation."""
    forward, backward = (
        sum(operations(*call) for call in calls if call.name.startswith(PRODUCTS)) / settings.batch_size
        for calls in meta_schedule(settings).passes[True]
    )
    return forward + backward, forward
