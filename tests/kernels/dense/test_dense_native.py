import numpy as np
import pytest
import torch

from endoshot import _native
from endoshot.engine.backbones import DENSENETS, find_backbone
from endoshot.engine.model.heads import MLP
from endoshot.engine.model.weights import draw_weights
from endoshot.engine.verify.kernels import PASS_ROUNDING
from endoshot.kernels.compare import tensor_errors
from endoshot.kernels.dense.cases import NAMES, case_error, make_case
from endoshot.kernels.dense.layout import backbone_shapes
from endoshot.kernels.dense.native import NativePrimitives
from endoshot.kernels.dense.pass_case import pass_errors
from endoshot.kernels.dense.primitives import Stats
from endoshot.kernels.dense.reference import ReferencePrimitives
from endoshot.kernels.dense.schedule import Schedule
from endoshot.kernels.layout import Layout

SHAPES = [(1, 2, 2, 32), (3, 7, 7, 992), (16, 7, 7, 64), (2, 9, 30, 288), (5, 3, 2, 1920), (1, 29, 17, 96)]


# In bf16, the 1 x 1 product rounds its activations and then its result, by up to 2 ** -9 each.
@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.float32, 2e-5), (torch.bfloat16, 2**-7)], ids=["fp32", "bf16"]
)
@pytest.mark.parametrize("name", NAMES)
def test_primitive_matches_its_reference_on_every_instruction_set(name, dtype, bound):
    for index, shape in enumerate(SHAPES):
        case = make_case(name, *shape, dtype, "cpu")
        for instructions in _native.instruction_sets():
            threads = (1, 2, 5)[index % 3]
            assert case_error(NativePrimitives(threads, instructions), case) < bound, (shape, instructions)


@pytest.mark.parametrize("name", ["stem", "project", "project_backward"])
def test_emulated_bf16_products_give_the_bits_of_the_instructions(name):
    case = make_case(name, 2, 9, 11, 160, torch.bfloat16, "cpu")
    results = []
    for instructions in set(_native.instruction_sets()) - {"amx"}:  # whose tiles sum in another order
        (copy := case.clone()).run(NativePrimitives(1, instructions))
        results.append([output for output in copy.outputs if output.ndim == 4])
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


@pytest.mark.parametrize("instructions", _native.instruction_sets())
def test_bf16_is_rounded_as_torch_rounds_it(instructions):
    ties = [1 + 2**-8, 1 + 3 * 2**-8, -(1 + 2**-8), 1 + 2**-8 + 2**-20, 3.4e38, torch.inf, torch.nan]
    shifts = torch.cat([torch.tensor(ties), torch.randn(25, generator=torch.Generator().manual_seed(0))])
    g, zeros = torch.zeros(1, 1, 1, 32, dtype=torch.bfloat16), torch.zeros(32)
    NativePrimitives(1, instructions).norm_backward(g.clone(), Stats(zeros, zeros + 1), g, -shifts, zeros)
    torch.testing.assert_close(g.flatten(), shifts.bfloat16(), rtol=0, atol=0, equal_nan=True)


def run_backbone(primitives, layers, batch, height, width, dtype, training):
    layout, running = map(Layout, backbone_shapes(layers))
    parameters, statistics = layout.zeros(), running.zeros()
    draw_weights(
        find_backbone("densenet121"),
        layout.views(parameters) | running.views(statistics),
        0,
        0,
        head=MLP,
        width=1,
    )
    for name, view in layout.views(parameters).items():
        if name.endswith(
            "bias"
        ):  # at zero, later norms undo norm0's scale, whose gradient is then only rounding
            view.fill_(0.5)
    random = torch.Generator().manual_seed(1)
    images = torch.randn(batch, height, width, 3, generator=random).to(dtype)
    wide = torch.promote_types(dtype, torch.float32)
    gradients, statistics = layout.zeros(dtype=wide), statistics.to(wide)
    schedule = Schedule(primitives, layers, images, parameters.to(wide), gradients, statistics)
    schedule.feature_gradient.copy_(torch.randn(schedule.features.shape, generator=random))
    schedule.forward(training)
    schedule.backward()
    return {"features": schedule.features} | running.views(statistics), layout.views(gradients)


@pytest.mark.parametrize(
    ("backbone", "batch", "height", "width", "training"),
    [
        ("densenet21", 7, 32, 32, True),
        ("densenet21", 1, 32, 32, False),
        ("densenet21", 1, 97, 75, True),
        ("densenet121", 3, 64, 64, True),
        pytest.param("densenet169", 2, 33, 33, False, marks=pytest.mark.slow),
        pytest.param("densenet201", 3, 64, 64, True, marks=pytest.mark.slow),
    ],
)
def test_backbone_is_as_close_to_float64_as_stock_operators_are(backbone, batch, height, width, training):
    shape = DENSENETS[backbone], batch, height, width
    exact = run_backbone(ReferencePrimitives(), *shape, torch.float64, training)
    stock = run_backbone(ReferencePrimitives(), *shape, torch.float32, training)
    ours = run_backbone(NativePrimitives(2), *shape, torch.float32, training)
    # One ReLU that rounding tips over moves these gradients by a few percent, and stock may have none by chance.
    for got, peer, want, floor in zip(ours, stock, exact, (1e-5, 0.1), strict=True):
        peers = tensor_errors(peer, want)
        for name, error in tensor_errors(got, want).items():
            assert error < min(5 * peers[name] + floor, 0.5), name
    again = run_backbone(NativePrimitives(2), *shape, torch.float32, training)
    assert all(
        torch.equal(one[name], two[name]) for one, two in zip(ours, again, strict=True) for name in one
    )


@pytest.mark.parametrize("instructions", _native.instruction_sets())
def test_whole_passes_in_bf16_match_the_reference_and_repeat(instructions):
    errors = pass_errors(NativePrimitives(2, instructions), torch.bfloat16, torch.device("cpu"))
    assert max(errors.values()) < PASS_ROUNDING["bf16"], errors
    ours, again = (
        run_backbone(NativePrimitives(2, instructions), (2, 2), 5, 45, 38, torch.bfloat16, True)
        for _ in range(2)
    )
    assert all(
        torch.equal(one[name], two[name]) for one, two in zip(ours, again, strict=True) for name in one
    )


def test_a_large_mean_does_not_cancel_the_variance():
    x, out = 1000 + torch.randn(2, 20, 20, 32), torch.empty(2, 20, 20, 32)
    stats = Stats(torch.empty(32), torch.empty(32))
    NativePrimitives(2).project(x, torch.eye(32).view(32, 1, 1, 32), out, stats)
    torch.testing.assert_close(stats.var, x.double().var((0, 1, 2), correction=0).float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_nan_is_not_swallowed_by_the_relu(dtype):
    case = make_case("conv1x1", 1, 3, 3, 32, dtype, "cpu")
    case.arguments[0][0, 0, 0, 0] = torch.nan
    case.run(NativePrimitives(1))
    assert case.arguments[3][0, 0, 0].isnan().all()
    assert case.arguments[3][0, 1:].isfinite().all()


@pytest.mark.parametrize("name", NAMES)
def test_every_argument_is_checked_at_the_boundary(name):
    arguments = make_case(name, 2, 6, 6, 64, torch.float32, "cpu").arguments
    primitive = getattr(NativePrimitives(1), name)

    def spoil(argument, how):
        return (
            type(argument)(*argument[:-1], how(argument[-1]))
            if isinstance(argument, tuple)
            else how(argument)
        )

    for place, argument in enumerate(arguments):
        for how, error in ((lambda t: t[:-1], ValueError), (lambda t: t.double(), TypeError)):
            with pytest.raises(error):
                primitive(*arguments[:place], spoil(argument, how), *arguments[place + 1 :])


def test_maps_and_weights_of_different_precisions_are_refused():
    x, w, out, _ = make_case("project", 1, 3, 3, 64, torch.bfloat16, "cpu").arguments
    with pytest.raises(TypeError):
        NativePrimitives(1).project(x, w.float(), out, None)


def test_the_peak_counts_every_thread_and_two_products_a_word_in_bf16():
    assert NativePrimitives(3, "portable").spin(10, torch.float32) == 3 * 10 * 12 * 4 * 2
    assert NativePrimitives(1, "portable").spin(10, torch.bfloat16) == 10 * 12 * 4 * 2 * 2


def test_unevenly_spaced_pixels_and_unknown_instructions_are_refused():
    x, w = np.zeros((2, 4, 4, 32), np.float32), np.zeros((32, 1, 1, 32), np.float32)
    with pytest.raises(ValueError, match="evenly spaced"):
        _native.Dense(1, "portable").project(x[:, :, :3], w, x[:, :, :3].copy(), None)
    with pytest.raises(ValueError, match="instruction set"):
        NativePrimitives(1, "mmx")
