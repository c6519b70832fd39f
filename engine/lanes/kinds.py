"""Which kind of lane a shape gets."""

from endoshot.engine.device.machine import Compute
from endoshot.engine.lanes.device_data import Data
from endoshot.engine.lanes.features import FeatureLane, NativeLane
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.plan.jobs import LaneShape
from endoshot.engine.settings import LOSSES
from endoshot.kernels.heads import TERMS


def is_native(shape: LaneShape, compute: Compute) -> bool:
    """Whether whole steps run in C++, whose formulas are fixed. The head and the loss must both ask for that."""
    named = shape.head.native_step is not None and shape.loss.native_step is not None and LOSSES == TERMS
    return named and _fuses_heads(shape, compute) and compute.device.type == "cpu"


def is_stacked(shape: LaneShape, compute: Compute) -> bool:
    """Whether its lanes are built all together, by `stacked_lanes`.

    A stack runs the head's and the loss's own formulas under vmap, which a user's code may not bear.
    """
    return not shape.design.sources and _fuses_heads(shape, compute) and compute.device.type == "cuda"


def _fuses_heads(shape: LaneShape, compute: Compute) -> bool:
    return compute.backend == "fused" and shape.backbone.frozen and shape.head.trains


def make_lane(shape: LaneShape, compute: Compute, data: Data, trains: bool = True) -> Lane:
    if not shape.backbone.frozen:
        return Lane(shape, compute, data, trains)
    if is_native(shape, compute):
        return NativeLane(shape, compute, data, trains)
    return FeatureLane(shape, compute, data, trains and shape.head.trains)


def how_heads_run(shape: LaneShape, compute: Compute) -> str:
    if not shape.head.trains:
        return "is solved in closed form" if shape.head.name == "ridge" else "is not trained"
    way = "with whole steps in C++" if is_native(shape, compute) else "through autograd"
    if is_stacked(shape, compute):
        way = "with the replicates as a batch axis"
    return f"trains by the {shape.loss.name} loss, in fp32, {way}"
