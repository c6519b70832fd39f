"""Three back ends with one behaviour. Each works on a lane's buffers, so weights move freely between them."""

from typing import Protocol

from torch import Tensor

from endoshot.engine.backbones.base import FusedBackbone
from endoshot.engine.backends.bound_head import BoundHead
from endoshot.engine.backends.buffers import Buffers
from endoshot.engine.device.machine import Compute
from endoshot.engine.plan.jobs import LaneShape
from endoshot.engine.settings import Settings


class Backend(Protocol):
    capturable: bool
    """Whether `learn` and `score` may go into a CUDA graph."""
    head: BoundHead

    def restart(self, settings: Settings, step: int) -> None:
        """The buffers now hold another replicate, which has taken `step` steps."""

    def learn(self, frames: Tensor, plan: Tensor, truth: Tensor) -> Tensor:
        """Take one optimizer step on the planned frames, and return the losses."""

    def score(self, frames: Tensor, plan: Tensor) -> Tensor:
        """`[batch, classes]` scores in evaluation mode."""

    def macro_f1(self, scores: Tensor, truth: Tensor, members: Tensor) -> Tensor: ...


def make_backend(shape: LaneShape, compute: Compute, buffers: Buffers) -> Backend:
    # torchvision, scikit-learn and the compiler take seconds to import, and `fused` on a CPU needs none of them.
    if compute.backend == "reference":
        from endoshot.engine.backends.reference import ReferenceBackend

        return ReferenceBackend(shape, buffers)
    from endoshot.engine.backends.fast import FastBackend

    # A GPU gains from fusing the heads' small launches. A user's code may do what the compiler cannot follow.
    compile_heads = (compute.backend == "compiled" or buffers.images.is_cuda) and not shape.design.sources
    if shape.backbone.frozen:
        return FastBackend(buffers, None, compile_heads and compute.backend == "compiled")
    if compute.backend == "compiled":
        from endoshot.engine.backends.compiled import CompiledBackbone

        return FastBackend(buffers, CompiledBackbone(shape, buffers), compile_heads)
    assert isinstance(shape.backbone, FusedBackbone)
    passes = shape.backbone.fused(buffers.operands, compute.threads, compute.tiles)
    return FastBackend(buffers, passes, compile_heads)
