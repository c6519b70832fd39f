"""A vision transformer's encoder block on one core, in fp32, bf16 or int8. The C++ is in kernels/native/vit.

    x += project(attention(qkv(norm(x))))
    x += contract(activation(expand(norm(x))))

for the tokens x `[tokens, width]` of one frame. Only the products' operands are rounded; sums, norms, softmax and x
stay fp32. In int8, attention stays fp32 too.

int8 gives each block of 128 inputs a scale of its own, for each token and for each output. A transformer has a few
inputs that are far larger than the rest, and would leave those a step or two. So a block is first turned by a
Walsh-Hadamard matrix with random signs, which spreads them over all 128. The weights are turned alike, so the
product stays the same.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from endoshot import _native

BLOCK = 128
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {  # in the order of the C++
    "none": lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


class Norm(NamedTuple):
    gamma: Tensor
    beta: Tensor
    epsilon: float


class Linear(NamedTuple):
    """`activation(norm(x) @ weight.T + bias)`"""

    weight: Tensor
    bias: Tensor
    norm: Norm | None = None
    activation: str = "none"

    def __call__(self, x: Tensor) -> Tensor:
        if self.norm:
            x = F.layer_norm(x, x.shape[-1:], *self.norm)
        return ACTIVATIONS[self.activation](F.linear(x, self.weight, self.bias))


class Block(NamedTuple):
    """A block's weights. Calling it is the reference."""

    qkv: Linear
    heads: int
    project: Linear
    expand: Linear
    contract: Linear

    def __call__(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).view(len(x), 3, self.heads, -1).permute(1, 2, 0, 3)
        x = x + self.project(F.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1))
        return x + self.contract(self.expand(x))


class PackedLinear:
    """A `Linear` as the C++ reads it. Its outputs are padded with zeros to whole panels."""

    def __init__(self, layer: Linear, precision: str, instructions: str) -> None:
        self.kernels = _native.vit_kernels(instructions, precision)
        (self.outputs, self.inputs), panel = layer.weight.shape, self.kernels.panel
        weight, bias, gain = layer.weight, layer.bias, torch.ones(self.inputs)
        if layer.norm:
            bias, gain = bias + weight @ layer.norm.beta, layer.norm.gamma
        rows, columns = -self.outputs % panel, -self.inputs % BLOCK
        weight, gain = F.pad(weight, (0, columns, 0, rows)), F.pad(gain, (0, columns))
        if precision == "int8":
            signs = torch.from_numpy(np.random.default_rng(0).choice([-1, 1], len(gain)))
            words, gain = _in_bytes(weight * signs, self.kernels), gain * signs
        else:
            words = (weight.bfloat16() if precision == "bf16" else weight).view(torch.int32)
        # torch aligns its memory to cache lines, and NumPy does not.
        self._weights = words.view(-1, panel, words.shape[1]).mT.contiguous().numpy()
        self._gain, self._bias = gain.numpy(), F.pad(bias, (0, rows)).numpy()
        self._epsilon = layer.norm.epsilon if layer.norm else None
        self._activation = list(ACTIVATIONS).index(layer.activation)

    def room(self, rows: int) -> np.ndarray:
        return torch.empty(rows, len(self._bias)).numpy()

    def __call__(self, x: np.ndarray, out: np.ndarray, adds: bool = False) -> np.ndarray:
        """Writes to `out`, which is from `room`, or adds to it. Returns that without its padding."""
        constants = self._weights, self._gain, self._bias, self._epsilon, self._activation
        self.kernels.linear(x, *constants, adds, out)
        return out[:, : self.outputs]


def _in_bytes(weight: Tensor, kernels: "_native.VitKernels") -> Tensor:
    """int32 `[outputs, blocks * 34]`, in the layout that int8_blocks.h describes."""
    hadamard = torch.ones(1, 1)
    while len(hadamard) < BLOCK:
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), hadamard)
    order = torch.arange(BLOCK).view(4, -1).T.flatten()
    turned = weight.view(len(weight), -1, BLOCK) @ (hadamard[:, order] / BLOCK)
    scale = turned.abs().amax(-1, keepdim=True) / 127
    if count := kernels.narrow_sum:
        # Neighbouring bytes of two words meet in one sum of 16 bits. Inputs run from 0 to 2 * levels, so the sum is
        # largest if only the weights of one sign count. Rounding adds up to a half to each of those.
        groups = turned.unflatten(-1, (-1, 2, 2, 2))
        one_sign = (groups.abs().sum((-3, -1)) + groups.sum((-3, -1)).abs()).amax((-2, -1))[..., None] / 2
        scale = scale.maximum(one_sign / (32767 // (2 * kernels.levels) - count / 2))
    rounded = (turned / scale.clamp(min=1e-30)).round().to(torch.int8)
    start = -kernels.levels * rounded.sum(
        -1, keepdim=True, dtype=torch.int32
    )  # undoes the shift of the inputs
    return torch.cat([rounded.view(torch.int32), start, scale.view(torch.int32)], -1).flatten(1)


class PackedBlock:
    """A `Block` in C++. Several threads may call it at once."""

    def __init__(self, block: Block, precision: str, instructions: str) -> None:
        self._heads = block.heads
        self._qkv, self._project, self._expand, self._contract = (
            PackedLinear(layer, precision, instructions)
            for layer in (block.qkv, block.project, block.expand, block.contract)
        )

    def __call__(self, tokens: np.ndarray, count: int) -> np.ndarray:
        """The result for the first `count` tokens, which still attend to all."""
        x, width = self._project.room(count), tokens.shape[1]
        x[:, :width], x[:, width:] = tokens[:count], 0
        attended = np.empty((count, self._project.inputs), np.float32)
        self._qkv.kernels.attention(self._qkv(tokens, self._qkv.room(len(tokens))), self._heads, attended)
        hidden = self._expand(self._project(attended, x, adds=True), self._expand.room(count))
        return self._contract(hidden, x, adds=True)
