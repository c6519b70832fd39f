"""A backward pass in fewer launches, and with less traffic, than its primitives take one by one.

The launch that adds up a reader's sums also does the `norm_backward` that follows it. Layers go in pairs, which
share one pass over the channels that both read: seven launches where the primitives take twelve.
"""

from collections.abc import Sequence

from torch import Tensor

from endoshot.kernels.dense.gpu.backward.conv_backward import (
    Convolution,
    empty_parts,
    launch_conv1x1_backward,
    launch_conv_backward,
    span_of,
)
from endoshot.kernels.dense.gpu.backward.newest_backward import launch_newest_backward
from endoshot.kernels.dense.gpu.backward.pool_backward import Pool, launch_pool_backward
from endoshot.kernels.dense.gpu.backward.sums import ReaderSums, WeightSums, sum_readers
from endoshot.kernels.dense.gpu.tiles import Tiles, choose_tile
from endoshot.kernels.dense.primitives import Call, Primitives

LAYER = ["conv3x3_backward", "norm_backward", "conv1x1_backward", "norm_backward"]
POOLS: dict[str, Pool] = {
    "max_pool_backward": "max",
    "mean_pool_backward": "mean",
    "global_pool_backward": "global",
}
READERS = ("conv1x1_backward", "conv3x3_backward", *POOLS)


def merged_backward(calls: Sequence[Call], alone: Primitives, tiles: Tiles) -> None:
    """As in the schedule, a `norm_backward` that follows a reader must be of that reader's last channels."""
    while calls:
        names = [call.name for call in calls[: 2 * len(LAYER)]]
        if names == 2 * LAYER:
            _two_layers(calls[: len(names)], tiles)
            calls = calls[len(names) :]
        elif names[0] in READERS and names[1:2] == ["norm_backward"]:
            read_backward(calls[0], tiles, settle=calls[1].arguments[0])
            calls = calls[2:]
        else:
            calls[0].run(alone)
            calls = calls[1:]


def _read(call: Call, tiles: Tiles) -> tuple[ReaderSums, list[WeightSums]]:
    """A reader's first launch."""
    if call.name in POOLS:
        x, norm, *winner, dy, sink = call.arguments
        return launch_pool_backward(POOLS[call.name], x, norm, winner[0] if winner else None, dy, sink), []
    layer = Convolution(*call.arguments)
    reader, weights = launch_conv_backward(layer, choose_tile(tiles, call.name, layer.x))
    return reader, [weights]


def read_backward(call: Call, tiles: Tiles, settle: Tensor | None = None) -> None:
    """The backward pass of one of the READERS, and with it the `norm_backward` of the channels `settle`."""
    reader, weights = _read(call, tiles)
    sum_readers([reader], weights, add=call.name == "conv1x1_backward", settle=settle)


def _two_layers(calls: Sequence[Call], tiles: Tiles) -> None:
    upper, lower = Convolution(*calls[2].arguments), Convolution(*calls[6].arguments)
    upper_bottleneck, between, lower_bottleneck, below = (call.arguments[0] for call in calls[1::2])
    parts = [empty_parts(layer.dw, lower.x) for layer in (lower, upper)]

    of_bottleneck, weights = _read(calls[0], tiles)
    reader, dy = launch_newest_backward(
        upper, upper_bottleneck, of_bottleneck, parts[1].dws, span_of(lower.x)
    )
    sum_readers([reader], weights, add=True, settle=between)

    read_backward(calls[4], tiles, settle=lower_bottleneck)
    tile = choose_tile(tiles, "conv1x1_backward", lower.x)
    readers = launch_conv1x1_backward([lower, upper._replace(dy=dy)], parts, tile)
    sum_readers(readers, parts, add=True, settle=below)
