"""The backbone of the `fused` back end: the hand-written schedule on this device's primitives."""

from endoshot.engine.buffers import Buffers
from endoshot.engine.jobs import Shape
from endoshot.engine.machine import Compute
from endoshot.kernels.dense.primitives import Primitives
from endoshot.kernels.dense.schedule import Schedule


def device_primitives(compute: Compute) -> Primitives:
    if compute.device.type == "cuda":
        from endoshot.kernels.dense.gpu.primitives import TritonPrimitives

        return TritonPrimitives(compute.tiles)
    from endoshot.kernels.dense.native import NativePrimitives

    return NativePrimitives(compute.threads)


def fused_backbone(
    shape: Shape, compute: Compute, buffers: Buffers, primitives: Primitives | None = None
) -> Schedule:
    return Schedule(
        primitives or device_primitives(compute),
        shape.layers,
        buffers.images,
        buffers.parameters,
        buffers.gradients,
        buffers.statistics,
    )
