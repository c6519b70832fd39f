"""Whole steps of a back end against the reference, and lanes run at once against the same run in turn.

Every tensor is compared by itself. A fresh network amplifies rounding too much for that (in bf16 a stock gradient
can be 80 % off), so the checks start from weights that amplify it less. Some gradients are nothing but rounding even
then, as in a pretrained ResNet, so each tensor's bound follows from stock PyTorch's own error on that tensor.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from endoshot.engine.backbones.base import Tensors
from endoshot.engine.device.machine import Compute
from endoshot.engine.lanes.device_data import Data, download
from endoshot.engine.lanes.dry_run import task_like
from endoshot.engine.lanes.kinds import make_lane
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.lanes.streams import Work, Yield, interleave
from endoshot.engine.plan.jobs import Job, LaneShape, Variant
from endoshot.engine.plan.sampling import training_plan
from endoshot.engine.settings import Settings
from endoshot.engine.verify.kernels import Check
from endoshot.kernels.compare import relative_error, tensor_errors

STILL = 1e-30  # a learning rate that moves no weight
JITTERS = {  # a few fp32 roundings on every weight, which draw stock PyTorch's own error anew
    "fp32": (1e-6, -1e-6),
    "bf16": (0, 1e-6),
}
MULTIPLE = 4
FLOORS = {  # added to each bound, since one sample of stock's error can be small by chance
    "fp32": {"losses": 1e-4, "scores": 1e-4, "statistics": 1e-3, "gradients": 0.15, "gradient sizes": 5e-2},
    "bf16": {"losses": 5e-2, "scores": 5e-2, "statistics": 1e-2, "gradients": 0.15, "gradient sizes": 1e-1},
}
DIRECTION, DIRECTION_FLOOR = "gradient direction", 5e-2  # one minus the cosine, over all gradients
CEILING = 0.75  # of a bound, where stock keeps under half of it; a tensor left at zero has an error of 1
# A bias before a batch norm, or that of attention's keys, has no gradient. Its error is one rounding over another,
# which varies up to SPREAD times between valid steps. VANISHING is its share of the mean gradient, at most. This is
# for fp32 alone: in bf16, a true gradient behind a small layer scale is as small and as far off.
VANISHING, SPREAD = 1e-5, 10
LEAST_VALUES = 64  # per channel of the last map; a batch norm over fewer magnifies rounding

RACE_STEPS = 32
# cuDNN's atomics. A fault in one step must stand out from this allowance, so it covers few steps.
REPLAY_FLOORS, REPLAY_STEPS = {"fp32": 1e-3, "bf16": 1e-1}, 3

Errors = dict[str, dict[str, float]]
"""By kind and tensor."""


def is_exact(lane: Lane) -> bool:
    """Whether all sums are taken in a fixed order, so that a repetition must give the same bits."""
    ours = lane.compute.backend == "fused" and not lane.shape.design.sources
    return ours or lane.compute.device.type != "cuda"


def _observe(
    lanes: Sequence[Lane],
    variant: Variant,
    numbers: Sequence[int],
    steps: int,
    jitter: float = 0,
    lr: float = STILL,
) -> list[Tensors]:
    """What each lane holds after some steps of the replicate with its number, all lanes running at once."""
    settings = replace(variant.settings, lr=lr, weight_decay=0)
    shape = variant.shape
    weights = shape.backbone.checking_weights() | shape.head.checking_weights(shape.widths)
    checking = replace(variant, settings=settings, init=weights)
    frames = variant.selection.train
    seen: list[Tensors] = [{} for _ in lanes]

    def work(lane: Lane, number: int, into: Tensors) -> Work:
        buffers, scored = lane.buffers, frames[: min(lane.shape.batch, lane.shape.scored)]
        lane.reset(Job(checking, number))
        if jitter:
            buffers.parameters.mul_(
                1 + jitter * torch.arange(len(buffers.parameters)).sin().to(buffers.parameters)
            )
        losses = torch.zeros_like(buffers.loss_sums)
        for epoch, done in enumerate(range(0, steps, lane.shape.steps), 1):
            if done:  # the whole schedule may be shorter than the check
                buffers.step.zero_()
                lane.backend.restart(settings, 0)
            yield from lane.train(training_plan(frames, settings, number, epoch)[: steps - done])
            losses += buffers.loss_sums
        yield from lane.score(scored)
        held = {"losses": losses, "scores": lane.scores(len(scored)), "statistics": buffers.statistics}
        into |= download(held | {"gradients": buffers.first_moment})  # Adam's weighted sum of them
        yield Yield.DRAIN

    interleave(
        [(lane.stream, work(lane, n, into)) for lane, n, into in zip(lanes, numbers, seen, strict=True)]
    )
    return seen


def _by_tensor(seen: Tensors, shape: LaneShape) -> dict[str, Tensors]:
    layout, running = shape.layouts
    return {
        "losses": {"": seen["losses"]},
        "scores": {"": seen["scores"]},
        "statistics": running.views(seen["statistics"]) or {"": seen["statistics"]},
        "gradients": layout.views(seen["gradients"]),
    }


def _errors(got: Tensors, want: Tensors, shape: LaneShape) -> Errors:
    ours, theirs = _by_tensor(got, shape), _by_tensor(want, shape)
    for kinds in (ours, theirs):
        kinds["gradient sizes"] = {name: view.double().norm() for name, view in kinds["gradients"].items()}
    units = (seen["gradients"].double() / seen["gradients"].double().norm() for seen in (got, want))
    errors = {kind: tensor_errors(ours[kind], theirs[kind]) for kind in theirs}
    return errors | {DIRECTION: {"": relative_error(next(units), next(units)) ** 2 / 2}}


def stock_step(variant: Variant, compute: Compute, data: Data) -> tuple[Tensors, Errors]:
    """One step of the fp32 reference, and how far stock PyTorch at this precision strays from it."""
    stock, shape = replace(compute, backend="reference"), variant.shape
    # For a single step, cuDNN need not time its algorithms for each of a hundred convolutions.
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True, allow_tf32=False):
        [want] = _observe([make_lane(shape, replace(stock, precision="fp32"), data)], variant, [0], 1)
        lanes = [make_lane(shape, stock, data)]
        samples = [
            _errors(_observe(lanes, variant, [0], 1, jitter)[0], want, shape)
            for jitter in JITTERS[compute.precision]
        ]
    errors = {
        kind: {t: max(one[kind][t] for one in samples) for t in samples[0][kind]} for kind in samples[0]
    }
    gradients, least = _by_tensor(want, shape)["gradients"], VANISHING * want["gradients"].abs().mean()
    for tensor, error in errors["gradients"].items():
        if compute.precision == "fp32" and error > 1 / SPREAD and gradients[tensor].abs().mean() < least:
            errors["gradients"][tensor] = error = SPREAD * error
        # A norm is one number, and may come out right by chance. Rounding can move it as far as the gradient itself.
        errors["gradient sizes"][tensor] = max(errors["gradient sizes"][tensor], error / MULTIPLE)
    return want, errors


def check_step(lane: Lane, variant: Variant, want: Tensors, stock_errors: Errors) -> Iterator[Check]:
    [got] = _observe([lane], variant, [0], 1)
    yield from compare_step(got, want, stock_errors, lane.shape, lane.compute)


def least_checked_size(shape: LaneShape) -> int:
    return shape.backbone.stride * math.ceil(math.sqrt(LEAST_VALUES / shape.batch))


def check_enlarged_step(shape: LaneShape, compute: Compute) -> Iterator[Check]:
    """`check_step` for a shape whose frames are too small to tell rounding from a fault, on larger ones."""
    variant, data = task_like(shape._replace(size=least_checked_size(shape)), compute.device)
    stock = stock_step(variant, compute, data)
    yield from check_step(make_lane(variant.shape, compute, data), variant, *stock)


def compare_step(
    got: Tensors, want: Tensors, stock_errors: Errors, shape: LaneShape, compute: Compute
) -> Iterator[Check]:
    """The losses, scores, flat statistics and flat gradients of one step from the checking weights."""
    errors = _errors(got, want, shape)
    ceiling = CEILING if shape.size >= least_checked_size(shape) else math.inf
    remedy = "--backend compiled" if compute.backend == "fused" else "--backend reference"
    # The ceiling is for lost tensors. A gradient that rounding has made larger can exceed it.
    ours, theirs = (_by_tensor(seen, shape)["gradients"] for seen in (got, want))
    grown = {("gradient sizes", tensor) for tensor in ours if ours[tensor].norm() > theirs[tensor].norm()}
    for kind, floor in (FLOORS[compute.precision] | {DIRECTION: DIRECTION_FLOOR}).items():
        checks = []
        for tensor, error in errors[kind].items():
            stock = stock_errors[kind][tensor]
            has_ceiling = stock < CEILING / 2 and (kind, tensor) not in grown
            bound = min(MULTIPLE * stock + floor, ceiling if has_ceiling else math.inf)
            checks.append(Check(f"whole step: {kind}", error, bound, remedy, tensor))
        yield _worst(checks)


def _worst(checks: Sequence[Check]) -> Check:
    """The one that takes the largest share of its bound."""
    return max(checks, key=lambda check: (not check.passed, check.error / (check.bound or 1)))


def check_replay(lane: Lane, variant: Variant) -> Iterator[Check]:
    """A lane's graphs against the same kernels launched one by one. A CPU has no graphs."""
    if lane.has_graphs:
        lane.replays = False
        launched = _train([lane], variant, [0])
        lane.replays = True
        replayed = _train([lane], variant, [0])
        yield _repeats(
            "graph replay against launches", replayed, launched, lane, variant, "--backend reference"
        )


def check_concurrency(lanes: Sequence[Lane], variant: Variant, steps: int | None = None) -> Iterator[Check]:
    """All lanes at once against one after another. `steps` replaces RACE_STEPS."""
    if len(lanes) > 1:
        serial = [_train([lane], variant, [number], steps)[0] for number, lane in enumerate(lanes)]
        together = _train(lanes, variant, range(len(lanes)), steps)
        name = f"{len(lanes)} lanes at once against in turn"
        yield _repeats(name, together, serial, lanes[0], variant, "--concurrency 1")


def _train(
    lanes: Sequence[Lane], variant: Variant, numbers: Sequence[int], steps: int | None = None
) -> list[Tensors]:
    """Where the bits must repeat, the weights move: they carry a slip in any step through to the last."""
    if is_exact(lanes[0]):
        return _observe(lanes, variant, numbers, steps or RACE_STEPS, lr=Settings().lr)
    return _observe(lanes, variant, numbers, REPLAY_STEPS)


def _repeats(
    name: str, got: list[Tensors], want: list[Tensors], lane: Lane, variant: Variant, remedy: str
) -> Check:
    """With sums in no fixed order, two valid runs may each be off by stock PyTorch's error on a tensor."""
    floor = 0.0 if is_exact(lane) else REPLAY_FLOORS[lane.compute.precision]
    stock = functools.cache(lambda: stock_step(variant, lane.compute, lane.data)[1])
    checks = [Check(name, 0.0, floor, remedy)]
    for ours, theirs in zip(got, want, strict=True):
        if all(torch.equal(ours[kind], flat) and flat.sum().isfinite() for kind, flat in theirs.items()):
            continue
        tensors = _by_tensor(ours, lane.shape)
        for kind, wanted in _by_tensor(theirs, lane.shape).items():
            for tensor, error in tensor_errors(tensors[kind], wanted).items():
                bound = max(floor, 2 * stock()[kind][tensor]) if error > floor > 0 else floor
                checks.append(Check(name, error, bound, remedy, f"{kind} of {tensor}" if tensor else kind))
    return _worst(checks)
