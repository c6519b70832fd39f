import numpy as np
import pytest
import torch
import torch.nn.functional as F

from endoshot import _native
from endoshot.kernels.vit import ACTIVATIONS, Block, Linear, Norm, PackedBlock, PackedLinear

# Relative L2. bf16 has 8 bits, and int8 about 7 for values of a normal distribution.
BOUNDS = {"fp32": 2e-6, "bf16": 6e-3, "int8": 2.5e-2}
every_set = pytest.mark.parametrize("instructions", _native.instruction_sets())
every_precision = pytest.mark.parametrize("precision", BOUNDS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def layer(inputs, outputs, normed=False, activation="none"):
    norm = Norm(1 + 0.3 * torch.randn(inputs), torch.randn(inputs), 1e-2) if normed else None
    return Linear(torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs), norm, activation)


def error(found, right):
    return float((torch.as_tensor(found) - right).norm() / right.norm())


def run(linear, x, precision, instructions):
    packed = PackedLinear(linear, precision, instructions)
    return packed(x.numpy(), packed.room(len(x)))


@every_set
@every_precision
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "normed", "activation"),
    [
        (1, 1, 9, False, "none"),
        (7, 23, 33, True, "gelu"),
        (17, 129, 130, True, "gelu_tanh"),
        (301, 40, 5, False, "quick_gelu"),
        (13, 1700, 161, True, "none"),
    ],
)
def test_a_linear_layer(rows, inputs, outputs, normed, activation, precision, instructions):
    linear, x = layer(inputs, outputs, normed, activation), (torch.randn(rows, inputs + 3) + 0.5)[:, :inputs]
    assert error(run(linear, x, precision, instructions), linear(x)) < BOUNDS[precision]


@every_set
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_from_tail_to_tail(activation, instructions):
    x = torch.cat([torch.linspace(-12, 12, 997), torch.tensor([-1e4, 1e4, 0])])[:, None]
    found = run(Linear(torch.ones(1, 1), torch.zeros(1), None, activation), x, "fp32", instructions)
    np.testing.assert_allclose(found, ACTIVATIONS[activation](x.double()), rtol=1e-6, atol=5e-7)


@every_set
@every_precision
@pytest.mark.parametrize(("tokens", "heads", "width"), [(1, 1, 1), (17, 2, 12), (50, 3, 7), (97, 2, 72)])
def test_attention(tokens, heads, width, precision, instructions):
    qkv, out = torch.randn(tokens, 3, heads, width), np.empty((tokens, heads * width), np.float32)
    qkv[0, 0] *= 100  # scores that would overflow an exponential
    _native.vit_kernels(instructions, precision).attention(qkv.flatten(1).numpy(), heads, out)
    given = qkv.bfloat16() if precision == "bf16" else qkv
    right = F.scaled_dot_product_attention(*given.double().permute(1, 2, 0, 3)).transpose(0, 1).flatten(1)
    assert error(out, right) < BOUNDS["bf16" if precision == "bf16" else "fp32"]


@every_set
@every_precision
def test_a_block_leaves_its_input_and_passes_a_nan_on(precision, instructions):
    block = Block(layer(36, 108, True), 3, layer(36, 36), layer(36, 150, True, "gelu"), layer(150, 36))
    x, packed = torch.randn(29, 36), PackedBlock(block, precision, instructions)
    assert error(packed(x.numpy(), 29), block(x)) < BOUNDS[precision]
    assert error(packed(x.numpy(), 1), block(x)[:1]) < BOUNDS[precision]
    x[28, 35] = torch.nan
    assert np.isnan(packed(x.numpy(), 29)).all()


@every_set
def test_no_sum_of_bytes_overflows(instructions):
    """Row j is turned into the largest byte in all places, and meets weights that are the same."""
    spikes = torch.cat([torch.eye(128), -torch.eye(128)])
    linear = Linear(spikes, torch.zeros(256))
    np.testing.assert_allclose(run(linear, spikes, "int8", instructions), linear(spikes), atol=0.02)


@every_set
def test_int8_keeps_small_inputs_beside_a_large_one_and_takes_zeros(instructions):
    linear, x = layer(256, 64), torch.randn(20, 256)
    x[:, 5], linear.weight[:, 5], x[0], linear.weight[0] = 100, 0, 0, 0
    step = 100 / 127
    unturned = torch.cat([(x[:, :128] / step).round() * step, x[:, 128:]], 1)
    assert error(run(linear, x, "int8", instructions), linear(x)) < error(linear(unturned), linear(x)) / 2


def test_arrays_of_the_wrong_size_are_refused():
    packed = PackedLinear(layer(8, 8), "fp32", "portable")
    with pytest.raises(ValueError, match="not packed for these inputs"):
        packed(np.zeros((2, 200), np.float32), packed.room(2))
    with pytest.raises(ValueError, match="padded sizes"):
        packed(np.zeros((3, 8), np.float32), packed.room(2))
    with pytest.raises(ValueError, match="three times as wide"):
        packed.kernels.attention(np.zeros((2, 20), np.float32), 2, np.zeros((2, 8), np.float32))
