"""The tile sizes of the fused kernels on a GPU."""

from dataclasses import replace
from typing import Any

from endoshot.engine.backbones.base import FusedBackbone
from endoshot.engine.backends.buffers import Buffers
from endoshot.engine.device.machine import Compute
from endoshot.engine.device.tuning_cache import remembered
from endoshot.engine.plan.jobs import LaneShape
from endoshot.loaders.common.log import log


def with_tiles(compute: Compute, shape: LaneShape) -> Compute:
    """Give `fused` on a GPU its tile sizes, which are tuned once per device and shape, before any capture."""
    backbone = shape.backbone
    if compute.device.type != "cuda" or compute.backend != "fused" or not isinstance(backbone, FusedBackbone):
        return compute

    def measure() -> dict[str, Any]:
        log.info("Compiling the convolutions and tuning their tiles for this GPU, once")
        return backbone.tune(Buffers(shape, compute).operands)

    question = {"backbone": backbone.name, "batch": shape.batch, "size": shape.size, "in": compute.precision}
    return replace(compute, tiles=remembered("tiles", compute.device, question, measure))
