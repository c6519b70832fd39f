"""The DenseNet backbone's forward and backward passes, written out over preallocated buffers.

Each dense block owns one channels-last buffer that its layers append to. A channel's batch statistics are taken
once, when it is written, and its batch-norm backward runs once, after its last reader. Nothing here knows the
device: the work is done by `Primitives`.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from endoshot.kernels.dense.layout import BOTTLENECK, GROWTH, STEM, Block, backbone_shapes, dense_blocks
from endoshot.kernels.dense.primitives import Call, Norm, Primitives, Sink, Stats, run_pass
from endoshot.kernels.layout import Layout

MOMENTUM = 0.1
CACHE_LINE = 64
CPU_ROW_PADDING = 16  # floats; rows 4,096 bytes apart would all fall into the same cache sets

Grid = tuple[int, int, int]  # frames, height, width


def _zeros(count: int, like: Tensor) -> Tensor:
    """On a CPU from numpy, which asks Linux for huge pages; strided rows miss the TLB less with those."""
    if not like.is_cpu:
        return like.new_zeros(count)
    size = count * like.itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % CACHE_LINE :][:size]).view(like.dtype)


class Map(NamedTuple):
    """Activations, their gradient, and where their channels start in the per-channel buffers."""

    x: Tensor
    g: Tensor
    first: int

    @property
    def channels(self) -> slice:
        return slice(self.first, self.first + self.x.shape[3])

    def part(self, start: int, stop: int) -> "Map":
        return Map(self.x[..., start:stop], self.g[..., start:stop], self.first + start)


class Schedule:
    """One backbone at one input shape.

    `parameters`, `gradients` and `statistics` are flat buffers that begin with the backbone's tensors, as `Layout`
    places `backbone_shapes(layers)`; the rest is the head's. `images` is `[N, H, W, 3]`, and its dtype is that of all
    maps. Fill it, call `forward`, fill `feature_gradient`, call `backward`. `passes[training]` lists those two's calls.
    """

    def __init__(
        self,
        primitives: Primitives,
        layers: tuple[int, ...],
        images: Tensor,
        parameters: Tensor,
        gradients: Tensor,
        statistics: Tensor,
    ) -> None:
        self.images, self.primitives = images, primitives
        layout, self._running_layout = map(Layout, backbone_shapes(layers))
        self._master, self._running = parameters[: layout.size], statistics[: self._running_layout.size]
        self._rounded = self._master.to(images.dtype)
        self._parameters, self._weights = layout.views(self._master), layout.views(self._rounded)
        self._gradients = layout.views(gradients)
        self._running_views = self._running_layout.views(statistics)

        blocks = dense_blocks(layers)
        distinct = STEM + sum(block.channels + BOTTLENECK * block.layers for block in blocks)
        self._batch = parameters.new_zeros(2, distinct)  # mean and variance
        self._sums = parameters.new_zeros(2, distinct)  # sum_g and sum_gx
        self.features = parameters.new_zeros(len(images), blocks[-1].channels)
        self.feature_gradient = torch.zeros_like(self.features)
        self._allocate(blocks)

        # Running statistics stay one set per reader, as torchvision has them, so any state dict loads exactly.
        # `_source` says which batch statistic each follows, and `_unbias` corrects the variances.
        self._source = torch.zeros_like(self._running, dtype=torch.int64)
        self._unbias = torch.ones_like(self._running)
        self.passes = {training: self._plan(blocks, training) for training in (True, False)}
        self._training = True

    def forward(self, training: bool) -> Tensor:
        """Compute `features` from `images`; in training, update the running statistics too."""
        self._training = training
        if self._rounded.dtype != self._master.dtype:
            self._rounded.copy_(self._master)
        run_pass(self.primitives, self.passes[training][0])
        if training:
            self._running.lerp_(self._batch.view(-1).index_select(0, self._source) * self._unbias, MOMENTUM)
        return self.features

    def backward(self) -> None:
        """Overwrite the backbone's gradients, given `feature_gradient`. It uses up the last forward pass."""
        run_pass(self.primitives, self.passes[self._training][1])

    def _allocate(self, blocks: list[Block]) -> None:
        """Activations last the whole step. Gradients are short-lived, and take turns in the same memory."""
        batch, height, width, _ = self.images.shape
        padding = CPU_ROW_PADDING * 4 // self.images.itemsize if self.images.is_cpu else 0
        stem = batch, (height + 1) // 2, (width + 1) // 2
        grids = [(batch, (stem[1] + 1) // 2 >> i, (stem[2] + 1) // 2 >> i) for i in range(len(blocks))]
        first = 0

        def sharing(*maps: tuple[Grid, int, int]) -> list[Tensor]:
            """Maps on one piece of memory, each given by its grid, channels and padding."""
            sizes = [math.prod(grid) * (channels + extra) for grid, channels, extra in maps]
            memory = _zeros(max(sizes), self.images)
            return [memory[:n].view(*g, -1)[..., :c] for n, (g, c, _) in zip(sizes, maps, strict=True)]

        def new_map(x: Tensor, g: Tensor) -> Map:
            nonlocal first
            first += x.shape[3]
            return Map(x, g, first - x.shape[3])

        wholes = [(grid, block.channels, padding) for block, grid in zip(blocks, grids, strict=True)]
        pooled = [(grid, block.channels, 0) for block, grid in zip(blocks, grids[1:], strict=False)]
        block_gradients = sharing(*wholes)
        brief_gradients = sharing(*((grid, BOTTLENECK, padding) for grid in grids), *pooled)
        self._pooled = [
            (sharing(one)[0], g) for one, g in zip(pooled, brief_gradients[len(blocks) :], strict=True)
        ]
        self._winner = self.images.new_zeros(*grids[0], STEM, dtype=torch.uint8)
        self._blocks: list[Map] = []
        self._bottlenecks: dict[str, Map] = {}
        for index, block in enumerate(blocks):
            all_layers = (block.layers * batch, *grids[index][1:]), BOTTLENECK, 0
            if index == 0:  # the stem's gradient comes last, when these activations have served
                middles, stem_gradient = sharing(all_layers, (stem, STEM, padding))
                self._stem = new_map(sharing((stem, STEM, 0))[0], stem_gradient)
            else:
                [middles] = sharing(all_layers)
            self._blocks.append(new_map(sharing(wholes[index])[0], block_gradients[index]))
            for (name, _), middle in zip(block.named_layers(), middles.split(batch), strict=True):
                self._bottlenecks[name] = new_map(middle, brief_gradients[index])

    def _plan(self, blocks: list[Block], training: bool) -> tuple[list[Call], list[Call]]:
        """Both passes as lists of calls. Each stage adds its forward call and the calls that undo it."""
        forward: list[Call] = []
        backward: list[Call] = []

        def stats(of: Map) -> Stats | None:
            return Stats(*self._batch[:, of.channels]) if training else None

        def call(name: str, *arguments: object) -> Call:
            return Call(name, arguments)

        def stage(do: Call, undo: Call, wrote: Map | None = None) -> None:
            forward.append(do)
            backward.append(undo)
            if wrote is not None and (taken := stats(wrote)) is not None:
                sum_g, sum_gx = self._sums[:, wrote.channels]
                backward.append(call("norm_backward", wrote.x, taken, wrote.g, sum_g, sum_gx))

        stem, out = self._stem, self._blocks[0].part(0, STEM)
        w, dw = self._weight("features.conv0")
        stage(
            call("stem", self.images, w, stem.x, stats(stem)),
            call("stem_backward", self.images, stem.g, dw),
            stem,
        )
        norm, sink = self._reader("features.norm0", stem, training)
        stage(
            call("max_pool", stem.x, norm, out.x, self._winner, stats(out)),
            call("max_pool_backward", stem.x, norm, self._winner, out.g, sink),
            out,
        )
        for index, (block, whole) in enumerate(zip(blocks, self._blocks, strict=True)):
            for name, channels in block.named_layers():
                middle = self._bottlenecks[name]
                for half, conv, read, out in (
                    (1, "conv1x1", whole.part(0, channels), middle),
                    (2, "conv3x3", middle, whole.part(channels, channels + GROWTH)),
                ):
                    norm, sink = self._reader(f"{name}.norm{half}", read, training)
                    w, dw = self._weight(f"{name}.conv{half}")
                    stage(
                        call(conv, read.x, norm, w, out.x, stats(out)),
                        call(f"{conv}_backward", read.x, norm, w, out.g, dw, sink),
                        out,
                    )
            if block is blocks[-1]:
                break
            # Pooling before the transition's convolution gives the same result for a quarter of the products.
            norm, sink = self._reader(f"{block.transition}.norm", whole, training)
            w, dw = self._weight(f"{block.transition}.conv")
            (pooled, dpooled), out = self._pooled[index], self._blocks[index + 1].part(0, block.channels // 2)
            stage(
                call("mean_pool", whole.x, norm, pooled),
                call("mean_pool_backward", whole.x, norm, dpooled, sink),
            )
            stage(
                call("project", pooled, w, out.x, stats(out)),
                call("project_backward", pooled, w, out.g, dw, dpooled),
                out,
            )
        norm, sink = self._reader("features.norm5", whole, training)
        stage(
            call("global_pool", whole.x, norm, self.features),
            call("global_pool_backward", whole.x, norm, self.feature_gradient, sink),
        )
        return forward, backward[::-1]

    def _weight(self, conv: str) -> tuple[Tensor, Tensor]:
        name = f"{conv}.weight"
        return self._weights[name].permute(0, 2, 3, 1), self._gradients[name].permute(0, 2, 3, 1)

    def _reader(self, norm: str, read: Map, training: bool) -> tuple[Norm, Sink]:
        gamma, beta, means, variances = (
            f"{norm}.{key}" for key in ("weight", "bias", "running_mean", "running_var")
        )
        if training:
            mean, var = self._batch[:, read.channels]
            count, pixels = len(mean), read.x.shape[:3].numel()
            places = read.first + torch.arange(count)
            offsets = self._running_layout.offsets
            self._source[offsets[means] :][:count] = places
            self._source[offsets[variances] :][:count] = places + self._batch.shape[1]
            self._unbias[offsets[variances] :][:count] = pixels / max(pixels - 1, 1)
        else:
            mean, var = self._running_views[means], self._running_views[variances]
        sum_g, sum_gx = self._sums[:, read.channels]
        return (
            Norm(mean, var, self._parameters[gamma], self._parameters[beta]),
            Sink(read.g, sum_g, sum_gx, self._gradients[gamma], self._gradients[beta]),
        )
