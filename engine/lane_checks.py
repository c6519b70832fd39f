"""Whole steps of a back end against the reference, and lanes run at once against the same run in turn.

A fresh DenseNet amplifies rounding so much (stock bf16 gradients are 70 % off fp32 ones) that no fixed tolerance
fits. So errors are bounded by a multiple of the stock network's own, and the weights are held still, lest one
step's rounding grow in the next.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from endoshot.engine.data import Data, download
from endoshot.engine.jobs import Job, Variant
from endoshot.engine.kernel_checks import Check
from endoshot.engine.lane import Lane
from endoshot.engine.machine import Compute
from endoshot.engine.sampling import training_plan
from endoshot.engine.streams import Turn, Work, interleave
from endoshot.engine.weights import Tensors
from endoshot.kernels.compare import relative_error

STILL = 1e-30  # a learning rate that moves no weight
JITTER = 1e-6  # a few fp32 roundings on every weight: stands for stock fp32's own error
MULTIPLE = 4
FLOORS = {  # added to each bound, since one sample of stock's error can be small by luck
    "fp32": {"losses": 1e-4, "scores": 1e-4, "statistics": 1e-4, "gradients": 5e-2, "gradient sizes": 2e-2},
    "bf16": {"losses": 5e-2, "scores": 5e-2, "statistics": 1e-2, "gradients": 5e-2, "gradient sizes": 1e-1},
}
DIRECTION, DIRECTION_FLOOR = "gradient direction", 0.1  # one minus the cosine
REPLAY_FLOORS = {"fp32": 1e-3, "bf16": 2e-2}  # cuDNN's atomics; on a CPU there is no allowance at all
REPLAY_STEPS = 3


def _observe(
    lanes: Sequence[Lane], variant: Variant, numbers: Sequence[int], steps: int, jitter: float = 0
) -> list[Tensors]:
    """What each lane holds after some steps of the replicate with its number, all lanes running at once."""
    still = replace(variant, settings=replace(variant.settings, lr=STILL))
    frames = variant.selection.train
    seen: list[Tensors] = [{} for _ in lanes]

    def work(lane: Lane, number: int, into: Tensors) -> Work:
        buffers, scored = lane.buffers, frames[: min(lane.shape.batch, lane.shape.scored)]
        lane.reset(Job(still, number))
        if jitter:
            buffers.parameters.mul_(
                1 + jitter * torch.arange(len(buffers.parameters)).sin().to(buffers.parameters)
            )
        yield from lane.train(training_plan(frames, still.settings, number, 1)[:steps])
        yield from lane.score(scored)
        # With the weights still, Adam's first moment is a weighted sum of the gradients.
        held = {
            "losses": lane.loss_sums,
            "scores": lane.scores(len(scored)),
            "statistics": buffers.statistics,
        }
        into |= download(held | {"gradients": buffers.first})
        yield Turn.DRAIN

    interleave(
        [(lane.stream, work(lane, n, into)) for lane, n, into in zip(lanes, numbers, seen, strict=True)]
    )
    for into in seen:
        views = lanes[0].buffers.layout.views(into["gradients"]).values()
        into["gradient sizes"] = torch.stack([view.norm() for view in views])
    return seen


def _errors(got: Tensors, want: Tensors) -> dict[str, float]:
    errors = {name: relative_error(got[name], want[name]) for name in want}
    return errors | {
        DIRECTION: 1
        - float(torch.cosine_similarity(got["gradients"].double(), want["gradients"].double(), 0))
    }


def stock_step(variant: Variant, compute: Compute, data: Data) -> tuple[Tensors, dict[str, float]]:
    """One step of the fp32 reference, and how far stock PyTorch at this precision strays from it."""
    stock = replace(compute, backend="reference")
    [want] = _observe([Lane(variant.shape, replace(stock, precision="fp32"), data)], variant, [0], 1)
    jitter = JITTER if compute.precision == "fp32" else 0
    [strayed] = _observe([Lane(variant.shape, stock, data)], variant, [0], 1, jitter)
    return want, _errors(strayed, want)


def check_step(
    lane: Lane, variant: Variant, want: Tensors, stock_errors: dict[str, float]
) -> Iterator[Check]:
    errors, remedy = _errors(_observe([lane], variant, [0], 1)[0], want), _other_backend(lane.compute)
    for name, floor in FLOORS[lane.compute.precision].items():
        yield Check(f"whole step: {name}", errors[name], MULTIPLE * stock_errors[name] + floor, remedy)
    # In bf16 the bound on the gradients admits even unrelated ones. This one asks for half of stock's cosine.
    bound = (1 + stock_errors[DIRECTION]) / 2 + DIRECTION_FLOOR
    yield Check(f"whole step: {DIRECTION}", errors[DIRECTION], bound, remedy)


def check_replay(lane: Lane, variant: Variant) -> Iterator[Check]:
    """A lane's graphs against the same kernels launched one by one. A CPU has no graphs."""
    if lane.compute.device.type == "cuda":
        with lane.without_graphs():
            [launched], bound = _in_turn([lane], variant)
        [replayed] = _observe([lane], variant, [0], REPLAY_STEPS)
        yield Check(
            "graph replay against launches", _distance(replayed, launched), bound, "--backend reference"
        )


def check_concurrency(lanes: Sequence[Lane], variant: Variant) -> Iterator[Check]:
    """All lanes at once against one after another."""
    if len(lanes) > 1:
        serial, bound = _in_turn(lanes, variant)
        error = max(map(_distance, _observe(lanes, variant, range(len(lanes)), REPLAY_STEPS), serial))
        yield Check(f"{len(lanes)} lanes at once against in turn", error, bound, "--concurrency 1")


def _in_turn(lanes: Sequence[Lane], variant: Variant) -> tuple[list[Tensors], float]:
    """What the lanes give when each runs alone, and how far a sound repetition may lie from that."""
    serial = [_observe([lane], variant, [number], REPLAY_STEPS)[0] for number, lane in enumerate(lanes)]
    compute = lanes[0].compute
    if compute.device.type != "cuda":
        return serial, 0.0
    [again] = _observe(lanes[:1], variant, [0], REPLAY_STEPS)
    return serial, REPLAY_FLOORS[compute.precision] + MULTIPLE * _distance(again, serial[0])


def _distance(got: Tensors, want: Tensors) -> float:
    return max(relative_error(got[name], want[name]) for name in want)


def _other_backend(compute: Compute) -> str:
    return "--backend compiled" if compute.backend == "fused" else "--backend reference"
