"""Which kind of lane a shape gets."""

from endoshot.engine.device.machine import Compute
from endoshot.engine.lanes.device_data import Data
from endoshot.engine.lanes.features import FeatureLane, NativeLane
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.plan.jobs import LaneShape


def has_tuned_steps(shape: LaneShape, compute: Compute) -> bool:
    """`fused` has its own steps for our heads and losses on stored features. A user's go through autograd."""
    return (
        compute.backend == "fused"
        and shape.backbone.frozen
        and shape.head.trains
        and not shape.design.sources
    )


def is_stacked(shape: LaneShape, compute: Compute) -> bool:
    """Whether its lanes are built all together, by `stacked_lanes`."""
    return has_tuned_steps(shape, compute) and compute.device.type == "cuda"


def make_lane(shape: LaneShape, compute: Compute, data: Data, trains: bool = True) -> Lane:
    if not shape.backbone.frozen:
        return Lane(shape, compute, data, trains)
    if has_tuned_steps(shape, compute) and compute.device.type == "cpu":
        return NativeLane(shape, compute, data, trains)
    return FeatureLane(shape, compute, data, trains and shape.head.trains)


def how_heads_run(shape: LaneShape, compute: Compute) -> str:
    if not shape.head.trains:
        return "is not trained"
    way = "with whole steps in C++" if has_tuned_steps(shape, compute) else "through autograd"
    if is_stacked(shape, compute):
        way = "with the replicates as a batch axis"
    return f"trains by the {shape.loss.name} loss, in fp32, {way}"
