"""The tile sizes that the tuner chooses among."""

from typing import NamedTuple

import torch
from torch import Tensor

from endoshot.kernels.dense.gpu.launch import pixels

Tiles = dict[str, int]


class Tile(NamedTuple):
    """One program's share of a convolution. `depth` is a forward pass's step along the input channels."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# Each fits the 99 KiB of shared memory of sm_86 in 16 bits, without spills, and is large enough for Hopper's
# `wgmma`: 64 rows for conv3x3, and 64 columns for the others, whose results are transposed.
# The first is the default for large maps and the second for small ones.
CANDIDATES = {
    "conv1x1": (
        Tile(128, 128, 32, 8, 3),
        Tile(64, 128, 64, 4, 3),
        Tile(32, 128, 64, 4, 3),
    ),
    "conv3x3": (
        Tile(128, 32, 32, 4, 3),
        Tile(64, 32, 64, 4, 3),
        Tile(128, 32, 32, 8, 3),
    ),
    # A warp keeps the weight gradient of 16 columns, which leaves registers for few rows.
    "conv1x1_backward": (
        Tile(16, 64, 0, 4, 5),
        Tile(16, 64, 0, 4, 3),
    ),
    "conv3x3_backward": (
        Tile(16, 64, 0, 4, 4),
        Tile(16, 64, 0, 4, 3),
    ),
}
LARGE_MAP = 8192  # pixels

# Full fp32 products do not use the tensor cores, and their operands take twice the shared memory.
FP32_TILE = Tile(32, 32, 32, 8, 1)
# With that tile, a layer's backward pass would spill, and need more than the 64 KiB of sm_75.
FP32_BACKWARD_TILE = Tile(16, 16, 0, 8, 1)


def tile_key(name: str, x: Tensor) -> str:
    """The entry of `Tiles` for the primitive `name` on this input."""
    return f"{name}/{pixels(x)}x{x.shape[3]}"


def tile_for(x: Tensor, in_16_bits: Tile) -> Tile:
    return FP32_TILE if x.dtype == torch.float32 else in_16_bits


def choose_tile(tiles: Tiles, name: str, x: Tensor) -> Tile:
    if x.dtype == torch.float32:
        return FP32_BACKWARD_TILE if name.endswith("_backward") else FP32_TILE
    default = tiles.get(name, 0 if pixels(x) >= LARGE_MAP else 1)
    return CANDIDATES[name][tiles.get(tile_key(name, x), default)]
