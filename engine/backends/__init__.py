"""Three back ends with one behaviour. Each works on a lane's buffers, so weights move freely between them."""

from endoshot.engine.backbones.base import FusedBackbone
from endoshot.engine.backends.base import Backend
from endoshot.engine.backends.buffers import Buffers
from endoshot.engine.device.machine import Compute


def make_backend(buffers: Buffers, compute: Compute) -> Backend:
    shape = buffers.shape
    # torchvision, scikit-learn and the compiler take seconds to import, and `fused` on a CPU needs none of them.
    if compute.backend == "reference":
        from endoshot.engine.backends.reference import ReferenceBackend

        return ReferenceBackend(buffers)
    from endoshot.engine.backends.fast import FastBackend

    # A GPU gains from fusing the heads' small launches. A user's code may do what the compiler cannot follow.
    compile_heads = (compute.backend == "compiled" or buffers.images.is_cuda) and not shape.design.sources
    if shape.backbone.frozen:
        return FastBackend(buffers, None, compile_heads and compute.backend == "compiled")
    if compute.backend == "compiled":
        from endoshot.engine.backends.compiled import CompiledBackbone

        return FastBackend(buffers, CompiledBackbone(buffers), compile_heads)
    assert isinstance(shape.backbone, FusedBackbone)
    passes = shape.backbone.fused(buffers.operands, compute.threads, compute.tiles)
    return FastBackend(buffers, passes, compile_heads)
