"""The Triton primitives compile for real GPUs, from the arguments that the schedule really passes."""

import re

import pytest
import torch
from offline_compile import ARCHITECTURES, SHARED_BYTES, run_compiler

from endoshot.kernels.dense.gpu import primitives
from endoshot.kernels.dense.gpu.launch import recorded
from endoshot.kernels.dense.gpu.tiles import CANDIDATES
from endoshot.kernels.dense.layout import Layout, backbone_shapes
from endoshot.kernels.dense.schedule import Schedule

PRODUCTS = {"_conv1x1", "_conv3x3", "_conv_backward", "_weight_gradient"}


def step(dtype=torch.bfloat16, layers=(6, 12, 24, 16), batch=16, size=224):
    """Launch one of each kind of launch in a training step and an evaluation pass."""
    layout, running = map(Layout, backbone_shapes(layers))
    images = torch.empty(batch, size, size, 3, dtype=dtype, device="meta")
    buffers = (part.zeros("meta") for part in (layout, layout, running))
    schedule = Schedule(primitives.TritonPrimitives(), layers, images, *buffers)
    with recorded() as launches:
        schedule.forward(training=True)
        schedule.backward()
        schedule.forward(training=False)
    distinct = {signature(launch): launch for launch in launches}
    for kernel, programs, arguments, options in distinct.values():
        kernel[(programs,)](*arguments, **options)


def signature(launch):
    """All that Triton specialises a launch on."""

    def kind(parameter, value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.storage_offset() * value.itemsize % 16
        return value is None or parameter.do_not_specialize or (value == 1, value % 16 == 0)

    return launch.kernel, *map(kind, launch.kernel.params, launch.arguments), *launch.options.items()


def every_tile():
    for index in range(max(map(len, CANDIDATES.values()))):
        primitives.choose_tile = lambda _, name, x, index=index: CANDIDATES[name][
            index % len(CANDIDATES[name])
        ]
        step()


def other_shapes():
    step()
    step(layers=(6, 12, 48, 32), batch=1, size=33)


def fp32_step():
    step(torch.float32)


def check(kernels):
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_BYTES[kernel.architecture], kernel
        assert kernel.spilled_bytes == 0, kernel
        assert bool(re.search(r"mma\.(sync|mma_async)\S*\.bf16", kernel.ptx)) == (kernel.name in PRODUCTS), (
            kernel
        )
        assert not re.search(r"\b(atom|red)\.", kernel.ptx), kernel
        assert not re.search(r"\b(ld|st)\.global\S*\.b(8|16)\b", kernel.ptx), f"narrow accesses in {kernel}"
    assert {kernel.name for kernel in kernels} > PRODUCTS


def test_the_default_tiles_compile_for_an_a100():
    check(run_compiler(step, 80))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_tile_compiles(architecture):
    kernels = set(run_compiler(every_tile, architecture))
    check(kernels)
    transitions = 3  # the projection and its two gradients
    assert (
        sum(kernel.name in PRODUCTS for kernel in kernels) == sum(map(len, CANDIDATES.values())) + transitions
    )


@pytest.mark.slow
def test_other_shapes_compile_nothing_new():
    assert set(run_compiler(other_shapes, 80)) == set(run_compiler(step, 80))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_fp32_compiles_within_shared_memory_and_without_tf32(architecture):
    kernels = run_compiler(fp32_step, architecture)
    assert {kernel.name for kernel in kernels} > PRODUCTS
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_BYTES[architecture], kernel
        assert ".tf32" not in kernel.ptx, kernel
