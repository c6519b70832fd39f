"""A forward pass in fewer launches than its primitives take one by one.

Alone, a convolution takes three: its reader's table, the products, and the merging of its moments. In training, a
whole layer takes three here, or four on the largest maps. In evaluation it takes two.
"""

from collections.abc import Sequence
from itertools import groupby, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from endoshot.kernels.dense.gpu.forward.affine import affine_table, empty_table
from endoshot.kernels.dense.gpu.forward.conv1x1 import Newest, launch_conv1x1
from endoshot.kernels.dense.gpu.forward.conv3x3 import launch_conv3x3
from endoshot.kernels.dense.gpu.forward.statistics import Table, merge_moments
from endoshot.kernels.dense.gpu.tiles import Tiles, choose_tile
from endoshot.kernels.dense.primitives import Call, Norm, Primitives, Stats

LAUNCHERS = {"conv1x1": launch_conv1x1, "conv3x3": launch_conv3x3}
FEW_TILES = 64  # with more, merging their moments in every program of the next launch would cost too much


class Convolution(NamedTuple):
    """The arguments of a convolution's forward pass."""

    x: Tensor
    norm: Norm
    w: Tensor
    out: Tensor
    stats: Stats | None


def merged_forward(calls: Sequence[Call], alone: Primitives, tiles: Tiles) -> None:
    convolutions = [Convolution(*call.arguments) for call in calls if call.name in LAUNCHERS]
    if convolutions and convolutions[0].stats is None:
        _evaluate(calls, [convolution.norm for convolution in convolutions], alone, tiles)
        return
    for in_block, group in groupby(calls, lambda call: call.name in LAUNCHERS):
        if in_block:
            _train_block([Convolution(*call.arguments) for call in group], tiles)
        else:
            for call in group:
                call.run(alone)


def _evaluate(calls: Sequence[Call], norms: list[Norm], alone: Primitives, tiles: Tiles) -> None:
    """The running statistics are there from the start, so one launch fills every table."""
    whole = affine_table(Norm(*map(torch.cat, zip(*norms, strict=True))))
    tables = iter(whole.split([len(norm.mean) for norm in norms]))
    for call in calls:
        if call.name in LAUNCHERS:
            x, _, w, out, _ = call.arguments
            LAUNCHERS[call.name](x, next(tables), w, out, False, choose_tile(tiles, call.name, x))
        else:
            call.run(alone)


def _train_block(convolutions: list[Convolution], tiles: Tiles) -> None:
    """The launch that merges a bottleneck's moments also fills its table, and most of the next layer's."""
    table, newest = affine_table(convolutions[0].norm), None
    for first, second, following in zip_longest(convolutions[::2], convolutions[1::2], convolutions[2::2]):
        tile = choose_tile(tiles, "conv1x1", first.x)
        moments = launch_conv1x1(first.x, table, first.w, first.out, True, tile, newest)
        own, older, newer = Table(second.norm, empty_table(second.norm)), None, None
        if following is not None:
            table, channels = empty_table(following.norm), first.x.shape[3]
            older, newer = (
                Table(Norm(*(vector[part] for vector in following.norm)), table[part])
                for part in (slice(channels), slice(channels, None))
            )
        merge_moments(*moments, first.stats, own, older)

        tile = choose_tile(tiles, "conv3x3", second.x)
        moments = launch_conv3x3(second.x, own.values, second.w, second.out, True, tile)
        newest = Newest(moments, newer.norm) if newer and len(moments.values) <= FEW_TILES else None
        if newest is None:
            merge_moments(*moments, second.stats, newer)
