"""The Triton primitives against the reference: on the GPU if there is one, or else under the interpreter."""

import math
from functools import partial

import pytest
import torch

from endoshot.kernels.compare import relative_error, tensor_errors
from endoshot.kernels.dense.cases import FORWARD, NAMES, case_error, make_case
from endoshot.kernels.dense.gpu.backward import conv_backward
from endoshot.kernels.dense.gpu.backward.sums import ReaderSums, WeightSums, sum_readers
from endoshot.kernels.dense.gpu.forward.statistics import merge_moments
from endoshot.kernels.dense.gpu.primitives import TritonPrimitives
from endoshot.kernels.dense.gpu.tiles import CANDIDATES, tile_key
from endoshot.kernels.dense.layout import backbone_shapes
from endoshot.kernels.dense.pass_case import pass_errors
from endoshot.kernels.dense.primitives import Stats
from endoshot.kernels.dense.reference import ReferencePrimitives
from endoshot.kernels.dense.schedule import Schedule
from endoshot.kernels.layout import Layout

TOLERANCE = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
BF16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)  # the interpreter's bf16 arithmetic is wrong
EVERY_TILE = [(name, index) for name, tiles in CANDIDATES.items() for index in range(len(tiles))]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16], ids=str)
@pytest.mark.parametrize(
    "shape",
    [(3, 7, 5, 96), (16, 1, 1, 32), slow((1, 7, 7, 992)), slow((16, 7, 7, 64)), slow((1, 2, 9, 1920))],
    ids=str,
)
@pytest.mark.parametrize("name", NAMES)
def test_primitive_matches_the_reference(name, shape, dtype, triton_device):
    batch, height, width, channels = shape
    least = 2 if name.startswith("mean_pool") else 1
    case = make_case(name, batch, max(height, least), max(width, least), channels, dtype, triton_device)
    assert case_error(TritonPrimitives(), case) < TOLERANCE[dtype]


@pytest.mark.parametrize("name", ["conv1x1", "conv1x1_backward", "global_pool", "global_pool_backward"])
def test_the_widest_layer(name, triton_device):
    case = make_case(name, 1, 7, 7, 992, torch.float16, triton_device)
    assert case_error(TritonPrimitives(), case) < TOLERANCE[torch.float16]


@pytest.mark.parametrize("name", ["stem", "max_pool", "conv1x1", "conv3x3", "global_pool"])
def test_a_single_pixel(name, triton_device):
    case = make_case(name, 1, 1, 1, 32, torch.float32, triton_device)
    assert case_error(TritonPrimitives(), case) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("dtype", [torch.float16, BF16], ids=str)
@pytest.mark.parametrize(("name", "index"), EVERY_TILE)
def test_every_tile(name, index, dtype, triton_device, monkeypatch):
    monkeypatch.setattr(conv_backward, "LEAST_SPAN", 64)  # several parts, the last one ragged
    case = make_case(name, 3, 7, 7, 96, dtype, triton_device, seed=index)
    primitives = TritonPrimitives({tile_key(name, case.arguments[0]): index})
    assert case_error(primitives, case) < TOLERANCE[dtype]


@pytest.mark.parametrize("name", ["project_backward", "global_pool", "max_pool", "stem"])
def test_maps_of_several_tiles_and_parts(name, triton_device):
    case = make_case(name, 2, 26, 22, 32, torch.float16, triton_device)
    assert case_error(TritonPrimitives(), case) < TOLERANCE[torch.float16]


@pytest.mark.parametrize("name", ["stem", "max_pool", "conv1x1", "conv3x3", "project"])
def test_evaluation_writes_the_same_map(name, triton_device):
    case = make_case(name, 1, 5, 3, 32, torch.float32, triton_device)
    evaluated = case.clone()
    case.run(TritonPrimitives())
    getattr(TritonPrimitives(), name)(*evaluated.arguments[:-1], None)
    assert torch.equal(evaluated.outputs[0], case.outputs[0])


@pytest.mark.parametrize("name", FORWARD)
def test_nan_is_not_swallowed(name, triton_device):
    case = make_case(name, 1, 2, 2, 32, torch.float32, triton_device)
    case.arguments[0][0, 0, 0, 0] = math.nan
    case.run(TritonPrimitives())
    assert case.outputs[0].isnan().any()


def test_statistics_survive_a_mean_far_from_zero(triton_device):
    case = make_case("project", 3, 7, 7, 32, torch.float32, triton_device)
    x, _, out, stats = case.arguments
    x += 3000
    case.run(TritonPrimitives())
    assert relative_error(stats.var, out.double().var((0, 1, 2), correction=0)) < 1e-3


def test_more_partial_sums_than_one_step_takes(triton_device):
    torch.manual_seed(0)
    x = torch.randn(899, 32, device=triton_device) + 5
    moments = torch.stack([torch.stack([t.mean(0), len(t) * t.var(0, correction=0)]) for t in x.split(3)])
    stats = Stats(*torch.empty(2, 32, device=triton_device))
    merge_moments(moments, 3, len(x), stats)
    assert relative_error(stats.mean, x.mean(0)) < 1e-6
    assert relative_error(stats.var, x.var(0, correction=0)) < 1e-5

    _, norm, _, sink = make_case("global_pool_backward", 1, 1, 1, 32, torch.float32, triton_device).arguments
    dws, dw = torch.randn(len(moments), 528, device=triton_device), torch.empty(528, device=triton_device)
    sum_readers([ReaderSums(moments, norm, sink)], [WeightSums(dws, dw)], add=False)
    assert relative_error(sink.dbeta, moments[:, 0].sum(0)) < 1e-6
    assert relative_error(dw, dws.sum(0)) < 1e-6


@pytest.mark.parametrize("name", ["conv1x1", "conv3x3_backward", "max_pool", "mean_pool", "norm_backward"])
def test_offsets_past_two_to_the_31(name, triton_device):
    """Only the rows that are used are ever touched, so on a CPU the 4 GiB buffer costs a few pages."""
    case = make_case(name, 1, 3, 2, 32, torch.float16, triton_device)
    x, stride = case.arguments[0], 2**31 // 5 // 16 * 16 + 16
    buffer = x.new_empty(5 * stride + x.shape[3])
    spread = buffer.as_strided(x.shape, (6 * stride, 2 * stride, stride, 1)).copy_(x)
    far = case.clone()
    case.run(TritonPrimitives())
    getattr(TritonPrimitives(), name)(spread, *far.arguments[1:])
    assert all(map(torch.equal, far.outputs, case.outputs))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, out: out[0, 0].fill_(math.nan),
        lambda x, out: x[0, 0].zero_(),
        lambda x, out: out.as_strided((1,), (1,), out.storage_offset() + out.shape[3]).zero_(),
    ],
    ids=["NaN left", "input changed", "guard changed"],
)
def test_case_error_notices_stray_writes(spoil):
    class Careless(ReferencePrimitives):
        def conv1x1(self, x, norm, w, out, stats):
            super().conv1x1(x, norm, w, out, stats)
            spoil(x, out)

    case = make_case("conv1x1", 1, 3, 3, 32, torch.float32, "cpu")
    assert case_error(ReferencePrimitives(), case) == 0
    assert case_error(Careless(), case) == math.inf


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_merged_passes_match_the_reference_with_an_odd_number_of_layers(dtype, triton_device):
    errors = pass_errors(TritonPrimitives(), dtype, triton_device, (3,), 2, 20)
    assert max(errors.values()) < 4 * TOLERANCE[dtype], errors


def test_pass_errors_names_a_small_tensor_that_a_merged_pass_gets_wrong():
    class Forgetful(ReferencePrimitives):
        def run_pass(self, calls):
            for call in calls:
                call.run(self)
            if calls[0].name == "global_pool_backward":
                calls[0].arguments[-1].dbeta.zero_()

    errors = pass_errors(Forgetful(), torch.float32, "cpu")
    assert {name: error for name, error in errors.items() if error} == {"features.norm5.bias": 1}


def network(primitives, layers, batch, size, dtype, device):
    torch.manual_seed(0)
    layout, running = map(Layout, backbone_shapes(layers))
    parameters, statistics = layout.zeros(), running.zeros(device) + 1
    for name, view in layout.views(parameters).items():
        if view.dim() == 4:
            view.normal_(0, math.sqrt(2 / view[0].numel()))
        else:
            view.normal_(name.endswith("weight"), 0.2)
    parameters, gradients = parameters.to(device), layout.zeros(device)
    images = torch.randn(batch, size, size, 3).to(device, dtype)
    schedule = Schedule(primitives, layers, images, parameters, gradients, statistics)
    schedule.feature_gradient.copy_(torch.randn(schedule.features.shape))
    return schedule, parameters, gradients, statistics


def train(primitives, dtype, device, steps, steady=False):
    """Each step's features and gradients, then the running statistics and the features in evaluation.

    Unless it is `steady`, the network amplifies bf16's rounding until the reference's own gradients are 97 % off.
    """
    layout, running = map(Layout, backbone_shapes((2, 2)))
    schedule, parameters, gradients, statistics = network(primitives, (2, 2), 2, 32, dtype, device)
    history = {}
    for name, view in layout.views(parameters).items():
        if steady and name.endswith(".bias"):  # as in `pass_errors` and `DenseNet.checking_weights`
            view += -1.5 if "norm0" in name else 1
    for step in range(steps):
        history[f"features {step}"] = schedule.forward(training=True).clone()
        schedule.backward()
        history |= {f"{name} {step}": view for name, view in layout.views(gradients.clone()).items()}
        parameters -= (1e-4 if steady else 1e-3) * gradients
    return history | running.views(statistics) | {"evaluated": schedule.forward(training=False)}


@pytest.mark.parametrize("steps", [slow(5), pytest.param(2, marks=pytest.mark.gpu)])
def test_training_keeps_step_with_the_reference(steps, triton_device):
    """The merged passes, here and on the emulator, cover the same launches in one step."""
    got = train(TritonPrimitives(), torch.float32, triton_device, steps)
    want = train(ReferencePrimitives(), torch.float32, triton_device, steps)
    assert relative_error(want["features 1"], want["features 0"]) > 1e-2, "the steps must move the network"
    for name, error in tensor_errors(got, want).items():
        assert error < (1e-2 if triton_device.type == "cuda" else 1e-3), name


@pytest.mark.parametrize("dtype", [slow(torch.float16), BF16], ids=str)
def test_training_in_16_bits_rounds_like_the_reference(dtype, triton_device):
    steps = partial(train, device=triton_device, steps=3, steady=True)
    exact = steps(ReferencePrimitives(), torch.float32)
    rounding = max(tensor_errors(steps(ReferencePrimitives(), dtype), exact).values())
    for name, error in tensor_errors(steps(TritonPrimitives(), dtype), exact).items():
        assert error < min(3 * rounding, 0.9), name  # a tensor left at zero has an error of 1


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 56, 56, 224), (16, 14, 14, 992), (16, 7, 7, 992)], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_full_size_maps_in_bf16(name, shape):
    case = make_case(name, *shape, torch.bfloat16, "cuda")
    assert case_error(TritonPrimitives(), case) < TOLERANCE[torch.bfloat16]


@pytest.mark.gpu
def test_graphs_running_at_once_repeat_the_eager_step_bit_for_bit():
    lanes = []
    for _ in range(3):
        schedule, _, gradients, _ = network(
            TritonPrimitives(), (6, 12, 24, 16), 16, 224, torch.bfloat16, "cuda"
        )
        schedule.forward(training=True)
        schedule.backward()
        eager, stream, graph = gradients.clone(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            schedule.forward(training=True)
            schedule.backward()
        gradients.zero_()
        lanes.append((schedule, stream, graph, gradients, eager))
    torch.cuda.synchronize()
    for _, stream, graph, _, _ in lanes * 5:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(gradients, eager) for *_, gradients, eager in lanes)
