"""Each Triton kernel's compiled PTX, run on the emulator against its reference."""

from itertools import product
from unittest import mock

import pytest
import torch

from endoshot.kernels.adam import adam_step_reference, adam_step_triton, one_cycle_schedule
from endoshot.kernels.compare import relative_error, tensor_errors
from endoshot.kernels.dense.cases import NAMES, PRODUCTS, case_error, make_case
from endoshot.kernels.dense.gpu.backward import conv_backward, pool_backward
from endoshot.kernels.dense.gpu.forward import merged_forward
from endoshot.kernels.dense.gpu.primitives import TritonPrimitives
from endoshot.kernels.dense.gpu.tiles import CANDIDATES
from endoshot.kernels.dense.pass_case import pass_errors
from endoshot.kernels.gather import gather_reference, gather_triton
from endoshot.kernels.ranking import ranking_loss_reference, ranking_loss_triton
from endoshot.kernels.topk import topk_counts_reference, topk_counts_triton

BF16_ROUNDING = 2**-8  # the most that one rounding changes a value by, relatively
DEFAULT_TILES = (0, 1)  # for large maps and for small ones

# Batch, height, width and channels. No tile divides these rows, nor any above 32 these channels.
SHAPES = {
    "several tiles": (2, 13, 11, 288),  # also more steps along the channels than any pipeline has stages
    "several parts": (3, 19, 17, 96),  # of a weight gradient
    "less than a tile": (1, 2, 3, 64),
}


def dense_cases():
    for name, (title, shape) in product(NAMES, SHAPES.items()):
        repeats = title == "several parts" and not (name.startswith(PRODUCTS) and name.endswith("_backward"))
        for tile in range(len(CANDIDATES[name])) if name in CANDIDATES else [None]:
            marks = [pytest.mark.slow] if repeats or tile not in (None, *DEFAULT_TILES) else []
            label = name if tile is None else f"{name}-tile{tile}"
            yield pytest.param(name, tile, shape, marks=marks, id=f"{label}-{title}")


def dense_error(name, tile, shape, dtype=torch.bfloat16):
    primitives = TritonPrimitives({} if tile is None else {name: tile})
    return case_error(primitives, make_case(name, *shape, dtype, "cpu"))


@pytest.mark.parametrize(("name", "tile", "shape"), list(dense_cases()))
def test_dense_primitive(emulator, name, tile, shape):
    assert emulator.run(dense_error, name, tile, shape) < 2 * BF16_ROUNDING
    assert emulator.launched


@pytest.mark.parametrize("name", ["conv1x1_backward", "conv3x3_backward"])
def test_the_backward_tile_of_fp32(emulator, name):
    assert emulator.run(dense_error, name, None, (1, 5, 7, 64), torch.float32) < 1e-5


def error_with_one_program(name):
    with mock.patch.object(pool_backward, "PROGRAMS", 1):
        return dense_error(name, None, (2, 13, 11, 64))


@pytest.mark.parametrize("name", [name for name in NAMES if name.endswith("pool_backward")])
def test_a_pool_walks_down_more_steps_than_its_pipeline_has_stages(emulator, name):
    assert emulator.run(error_with_one_program, name) < 2 * BF16_ROUNDING


def merged_errors(tile, layers, batch, size):
    """Several parts to a weight gradient, and moments merged apart in the first block but not in the second."""
    tiles = {name: tile % len(candidates) for name, candidates in CANDIDATES.items()}
    with (
        mock.patch.object(conv_backward, "LEAST_SPAN", 64),
        mock.patch.object(merged_forward, "FEW_TILES", 1),
    ):
        return pass_errors(TritonPrimitives(tiles), torch.bfloat16, "cpu", layers, batch, size)


@pytest.mark.parametrize(
    ("tile", "layers", "batch", "size"),
    [
        (0, (2, 2), 3, 28),
        pytest.param(1, (2, 2), 3, 28, marks=pytest.mark.slow),
        pytest.param(2, (2, 2), 3, 28, marks=pytest.mark.slow),
        pytest.param(1, (4, 3), 3, 44, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_merged_passes(emulator, tile, layers, batch, size):
    errors = emulator.run(merged_errors, tile, layers, batch, size)
    assert not {name: error for name, error in errors.items() if error > 8 * BF16_ROUNDING}
    assert emulator.launched["_newest_backward"] == sum(count // 2 for count in layers)


def gather_errors():
    frames = torch.randint(256, (3, 21, 21, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    plan = torch.tensor(
        [[2, 0, 0, 21, 21, 0], [0, 3, 5, 11, 16, 1], [2, 20, 20, 1, 1, 0], [3, 0, 0, 21, 21, 0]]
    )
    got, want = torch.zeros(4, 21, 21, 3, dtype=torch.bfloat16), torch.zeros(3, 21, 21, 3)
    gather_triton(frames, plan, got)
    gather_reference(frames, plan[:3], want)
    assert got[3].isnan().all(), "a frame outside the store gives NaN"
    return list(map(relative_error, got, want))


def test_gather(emulator):
    assert max(emulator.run(gather_errors)) < BF16_ROUNDING


def tied_scores(*shape):
    """Scores with many ties, and the truth for their last two dimensions."""
    random = torch.Generator().manual_seed(0)
    scores = (8 * torch.randn(shape, generator=random)).round() / 8
    return scores, (torch.rand(shape[-2:], generator=random) < 0.3).to(torch.uint8)


def ranking_errors(classes):
    scores, truth = tied_scores(5, classes)

    def results(loss):
        leaf = scores.clone().requires_grad_()
        value = loss(leaf, truth, torch.tensor(0.25))
        return {"loss": value, "gradient": torch.autograd.grad(0.7 * value, leaf)[0]}

    return tensor_errors(results(ranking_loss_triton), results(ranking_loss_reference))


@pytest.mark.parametrize("classes", [3, 70])
def test_ranking_loss_and_gradient(emulator, classes):
    errors = emulator.run(ranking_errors, classes)
    assert max(errors.values()) < 1e-6, errors


def topk_errors(frames, classes):
    scores, truth = tied_scores(2, frames, classes)
    scores[0, 0, :3] = torch.tensor([-0.0, torch.nan, -torch.inf])
    members = torch.stack([torch.arange(classes) % step == 0 for step in (1, 2, 3)]).to(torch.uint8)
    got, want = topk_counts_triton(scores, truth, members), topk_counts_reference(scores, truth, members)
    return tensor_errors(got._asdict(), want._asdict())


@pytest.mark.parametrize(("frames", "classes"), [(150, 7), (19, 70)])
def test_topk(emulator, frames, classes):
    errors = emulator.run(topk_errors, frames, classes)
    assert not any(errors.values()), errors


def adam_errors(size):
    """For two replicates, each at its own step of its own schedule."""
    start = torch.rand(4, 2, size, generator=torch.Generator().manual_seed(0))
    start[0] /= 100  # so that the parameters' own rounding stays small beside their change
    schedule = torch.stack([one_cycle_schedule(10, rate, 1e-1) for rate in (1e-2, 3e-2)])

    def changes(update):
        buffers = [row.clone() for row in start]
        update(*buffers, schedule, torch.tensor([[3], [6]]))
        names = ("parameters", "gradients", "first moment", "second moment")
        return dict(zip(names, torch.stack(buffers) - start, strict=True))

    return tensor_errors(changes(adam_step_triton), changes(adam_step_reference))


@pytest.mark.parametrize("size", [2512, 2501], ids=["vectorised", "odd"])
def test_adam(emulator, size):
    errors = emulator.run(adam_errors, size)
    assert max(errors.values()) < 1e-4, errors
