"""The Triton primitives compile for real GPUs, from the arguments that the schedule really passes."""

import re

import pytest
import torch
from machine_code import parse_listing
from offline_compile import ARCHITECTURES, BLACKWELL, OLDEST, SHARED_BYTES, run_compiler
from wgmma_hazards import find_hazards

from endoshot.kernels.dense.gpu.launch import recorded
from endoshot.kernels.dense.gpu.primitives import TritonPrimitives
from endoshot.kernels.dense.gpu.tiles import CANDIDATES
from endoshot.kernels.dense.layout import backbone_shapes
from endoshot.kernels.dense.schedule import Schedule
from endoshot.kernels.layout import Layout

PRODUCTS = {
    *(f"_{name}" for name in CANDIDATES),
    "_newest_backward",
    "_weight_gradient",
    "_stem",
    "_stem_backward",
}


def build_key(launch):
    """All that Triton specialises a launch on: launches with the same key share one compilation."""

    def kind(parameter, value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.storage_offset() * value.itemsize % 16
        if value is None or parameter.is_constexpr:
            return value
        return parameter.do_not_specialize or (value == 1, value % 16 == 0)

    return launch.kernel, *map(kind, launch.kernel.params, launch.arguments), *launch.options.items()


def step(dtype=torch.bfloat16, layers=(6, 12, 24, 16), batch=16, size=224, tiles=None, only=None):
    """Launch one of each kind of launch in a training step and an evaluation pass."""
    layout, running = map(Layout, backbone_shapes(layers))
    images = torch.empty(batch, size, size, 3, dtype=dtype, device="meta")
    buffers = (part.zeros("meta") for part in (layout, layout, running))
    schedule = Schedule(TritonPrimitives(tiles), layers, images, *buffers)
    with recorded() as launches:
        schedule.forward(training=True)
        schedule.backward()
        schedule.forward(training=False)
    distinct = {build_key(launch): launch for launch in launches}
    for kernel, programs, arguments, options in distinct.values():
        if only is None or kernel.__name__ in only:
            kernel[(programs,)](*arguments, **options)


def every_tile():
    """The odd block has a layer that shares its backward pass with no other."""
    for index in range(max(map(len, CANDIDATES.values()))):
        tiles = {name: index % len(candidates) for name, candidates in CANDIDATES.items()}
        step(layers=(6, 3), tiles=tiles, only=PRODUCTS)


def other_shapes():
    step(layers=(6, 12, 48, 32), batch=1, size=33)


def fp32_step():
    """The odd block has a layer that shares its backward pass with no other."""
    step(torch.float32, layers=(6, 12, 24, 15))


def check(kernels):
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_BYTES[kernel.architecture], kernel
        assert kernel.spilled_bytes == 0, kernel
        assert bool(re.search(r"mma\.(sync|mma_async)\S*\.bf16", kernel.ptx)) == (kernel.name in PRODUCTS), (
            kernel
        )
        assert not re.search(r"\b(atom|red)\.", kernel.ptx), kernel
        assert not re.search(r"\b(ld|st)\.global\S*\.b(8|16)\b", kernel.ptx), f"narrow accesses in {kernel}"
    assert {kernel.name for kernel in kernels} >= PRODUCTS


def assert_every_tile_is_there(kernels):
    for name, tiles in CANDIDATES.items():
        for tile in tiles:
            stages = f"STAGES={tile.stages}" if name.endswith("backward") else f"num_stages={tile.stages}"
            wanted = {f"ROWS={tile.rows}", f"COLUMNS={tile.columns}", stages}
            assert any(k.name == f"_{name}" and wanted <= set(k.settings.split()) for k in kernels), tile


@pytest.fixture(scope="module")
def for_hopper():
    kernels = set(run_compiler(every_tile, 90))
    assert_every_tile_is_there(kernels)
    return kernels


def test_the_default_tiles_compile_for_an_a100():
    check(run_compiler(step, 80))


def test_every_tile_compiles_to_wgmma_for_sm_90(for_hopper):
    check(for_hopper)
    for kernel in for_hopper:
        assert "wgmma.mma_async" in kernel.ptx and "mma.sync" not in kernel.ptx, kernel


def test_every_tile_compiles_for_sm_90_without_the_wgmma_hazard(for_hopper):
    for kernel in for_hopper:
        assert "HGMMA" in kernel.listing, kernel
        assert find_hazards(parse_listing(kernel.listing)) == [], kernel


@pytest.mark.parametrize(("name", "found"), [("_conv3x3", "left operand"), ("_conv1x1", "result")])
def test_a_wait_weakened_in_code_compiled_for_sm_90_shows_as_a_hazard(for_hopper, name, found):
    for kernel in (kernel for kernel in for_hopper if kernel.name == name):
        weakened = re.sub(r"(WARPGROUP\.DEPBAR\.LE gsb0), 0x0", r"\1, 0x1", kernel.listing)
        assert any(found in hazard for hazard in find_hazards(parse_listing(weakened))), kernel


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 86])
def test_every_tile_compiles(architecture):
    kernels = run_compiler(every_tile, architecture)
    check(kernels)
    assert_every_tile_is_there(kernels)


@pytest.mark.parametrize("architecture", BLACKWELL)
@pytest.mark.parametrize(
    "launches", [step, *(pytest.param(one, marks=pytest.mark.slow) for one in (every_tile, fp32_step))]
)
def test_the_kernels_compile_for_blackwell(launches, architecture):
    """The tiles were chosen for older cards, and here a few of them spill a little."""
    kernels = run_compiler(launches, architecture)
    assert {kernel.name for kernel in kernels} >= PRODUCTS
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_BYTES[architecture], kernel
        assert kernel.spilled_bytes <= 96, kernel
        assert ".tf32" not in kernel.ptx, kernel


@pytest.mark.slow
def test_other_shapes_compile_only_one_kernel_anew():
    new = set(run_compiler(other_shapes, 80)) - set(run_compiler(step, 80))
    assert {kernel.name for kernel in new} == {"_conv3x3_backward"}


@pytest.mark.parametrize(
    "architecture", [OLDEST, *(pytest.param(one, marks=pytest.mark.slow) for one in ARCHITECTURES)]
)
def test_fp32_compiles_within_shared_memory_and_without_tf32(architecture):
    kernels = run_compiler(fp32_step, architecture)
    assert {kernel.name for kernel in kernels} > PRODUCTS
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_BYTES[architecture], kernel
        assert kernel.spilled_bytes <= 64, kernel  # a pair of layers' 1 x 1 backward pass fills the registers
        assert ".tf32" not in kernel.ptx, kernel
