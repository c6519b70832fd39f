"""Device functions that address a map and read it through its batch norm."""

import triton
import triton.language as tl

from endoshot.kernels.dense import primitives

EPSILON = tl.constexpr(primitives.EPSILON)


@triton.jit
def place(channels: tl.tensor, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's share of the rows, and its channels. Neighbours share rows, and so meet in L2."""
    across = (channels + COLUMNS - 1) // COLUMNS
    return tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def cells(x: tl.tensor, stride: tl.tensor, row: tl.tensor, channel: tl.tensor) -> tl.tensor:
    return x + row.to(tl.int64)[:, None] * stride + channel[None, :]


@triton.jit
def widened(tile: tl.tensor, plus: tl.tensor = None) -> tl.tensor:
    """A loaded tile in fp32, taken as its product with the identity, which is exact for finite values.

    Triton fetches a product's operand some steps ahead. Converted plainly, a tile that is needed in two layouts is
    loaded in the step that needs it, and every step waits for the device's memory.
    """
    if tile.dtype == tl.float32:  # whose products do not use the tensor cores
        return tile if plus is None else tile + plus
    else:
        index = tl.arange(0, tile.shape[1])
        return tl.dot(tile, (index[:, None] == index[None, :]).to(tile.dtype), plus)


@triton.jit
def scale_and_shift(
    mean: tl.tensor, var: tl.tensor, gamma: tl.tensor, beta: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    scale = gamma * tl.rsqrt(var + EPSILON)
    return scale, beta - scale * mean


@triton.jit
def affine(
    mean: tl.tensor, var: tl.tensor, gamma: tl.tensor, beta: tl.tensor, channel: tl.tensor, real: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A reader's scale and shift. Both are zero where a channel is not `real`."""
    return scale_and_shift(
        tl.load(mean + channel, real, 0.0),
        tl.load(var + channel, real, 0.0),
        tl.load(gamma + channel, real, 0.0),
        tl.load(beta + channel, real, 0.0),
    )


@triton.jit
def relu(z: tl.tensor) -> tl.tensor:
    # The default maximum turns NaN into zero, which would hide a run that has diverged.
    return tl.maximum(z, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def activate(x: tl.tensor, scale: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return relu(x.to(tl.float32) * scale + shift)
