"""`Primitives` on a GPU."""

from collections.abc import Sequence
from functools import partialmethod

from torch import Tensor

from endoshot.kernels.dense.gpu import projection
from endoshot.kernels.dense.gpu.backward.merged_backward import merged_backward, read_backward
from endoshot.kernels.dense.gpu.backward.norm_backward import norm_backward
from endoshot.kernels.dense.gpu.forward import pooling
from endoshot.kernels.dense.gpu.forward.conv1x1 import conv1x1
from endoshot.kernels.dense.gpu.forward.conv3x3 import conv3x3
from endoshot.kernels.dense.gpu.forward.merged_forward import merged_forward
from endoshot.kernels.dense.gpu.stem import stem, stem_backward
from endoshot.kernels.dense.gpu.tiles import Tiles, choose_tile
from endoshot.kernels.dense.primitives import Call, Norm, Stats


class TritonPrimitives:
    """See `Primitives` for what each one does. Maps are bf16, fp16 or fp32, and `tiles` comes from `tune`.

    Kernels go to the current stream of the current device. They compile on first use, so run a pass before
    capturing it.
    """

    def __init__(self, tiles: Tiles | None = None) -> None:
        self._tiles = dict(tiles or {})

    def run_pass(self, calls: Sequence[Call]) -> None:
        """A schedule's forward or backward pass, with launches merged across its primitives."""
        merged = merged_backward if calls[0].name.endswith("_backward") else merged_forward
        merged(calls, self, self._tiles)

    stem = staticmethod(stem)
    stem_backward = staticmethod(stem_backward)
    max_pool = staticmethod(pooling.max_pool)
    mean_pool = staticmethod(pooling.mean_pool)
    global_pool = staticmethod(pooling.global_pool)
    project = staticmethod(projection.project)
    project_backward = staticmethod(projection.project_backward)
    norm_backward = staticmethod(norm_backward)

    def conv1x1(self, x: Tensor, norm: Norm, w: Tensor, out: Tensor, stats: Stats | None) -> None:
        conv1x1(x, norm, w, out, stats, choose_tile(self._tiles, "conv1x1", x))

    def conv3x3(self, x: Tensor, norm: Norm, w: Tensor, out: Tensor, stats: Stats | None) -> None:
        conv3x3(x, norm, w, out, stats, choose_tile(self._tiles, "conv3x3", x))

    def _read_backward(self, name: str, *arguments: object) -> None:
        read_backward(Call(name, arguments), self._tiles)

    conv1x1_backward = partialmethod(_read_backward, "conv1x1_backward")
    conv3x3_backward = partialmethod(_read_backward, "conv3x3_backward")
    max_pool_backward = partialmethod(_read_backward, "max_pool_backward")
    mean_pool_backward = partialmethod(_read_backward, "mean_pool_backward")
    global_pool_backward = partialmethod(_read_backward, "global_pool_backward")
