"""Each self-check passes a valid path and catches a planted fault."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from endoshot import Settings
from endoshot.engine.backbones import densenet
from endoshot.engine.backends import fast
from endoshot.engine.configure import build
from endoshot.engine.device.machine import Compute, computing
from endoshot.engine.errors import FaultyPathError
from endoshot.engine.lanes.dry_run import random_task, task_like
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.model.design import design_of
from endoshot.engine.verify import kernels as kernel_checks
from endoshot.engine.verify import steps as step_checks
from endoshot.engine.verify.steps import RACE_STEPS, check_concurrency, check_replay, check_step, stock_step
from endoshot.kernels.dense.reference import ReferencePrimitives
from endoshot.loaders.pretrained.model import describe

CPU = torch.device("cpu")
FUSED = Compute(CPU, "fused", "fp32", 1)
TINY = Settings(backbone="densenet21", image_size=32, batch_size=4, epochs=1)
SMALL_TENSOR = "features.denseblock3.denselayer1.norm2.bias"


@pytest.fixture(autouse=True)
def one_thread():
    with computing(1):
        yield


def checked_lane(monkeypatch, precision, settings):
    """In bf16, the schedule runs on plain torch operations that round where the GPU's kernels do."""
    if precision == "bf16":
        monkeypatch.setattr(densenet, "primitives_for", lambda *_: ReferencePrimitives())
    variant, data = random_task(settings, CPU, 2 * settings.batch_size, settings.batch_size, width=16)
    compute = replace(FUSED, precision=precision)
    return Lane(variant.shape, compute, data), variant, stock_step(variant, compute, data)


def disturb(patch, lane, tensor, change, only_step=None):
    """Change one gradient of one lane just before Adam reads it."""
    adam, steps = fast.adam_step, itertools.count()

    def disturbed(parameters, gradients, *more):
        if gradients is lane.buffers.gradients and only_step in (next(steps), None):
            change(lane.buffers.layout.views(gradients)[tensor])
        adam(parameters, gradients, *more)

    patch.setattr(fast, "adam_step", disturbed)


def failures(checks):
    return [check.title for check in checks if not check.passed]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_step_check_names_one_wrong_tensor(monkeypatch, precision):
    lane, variant, stock = checked_lane(monkeypatch, precision, replace(TINY, image_size=64, batch_size=16))
    assert failures(check_step(lane, variant, *stock)) == []
    for tensor, change in [
        (SMALL_TENSOR, torch.Tensor.zero_),
        ("features.norm0.weight", torch.Tensor.zero_),
        ("features.norm0.bias", torch.Tensor.neg_),
        ("semantic.4.bias", lambda gradient: gradient.mul_(2)),
        (SMALL_TENSOR, lambda gradient: gradient[:1].fill_(math.nan)),
    ]:
        with monkeypatch.context() as patch:
            disturb(patch, lane, tensor, change)
            assert f"whole step: gradients ({tensor})" in failures(check_step(lane, variant, *stock))

    variance = "features.denseblock2.denselayer1.norm2.running_var"
    running = lane.buffers.statistics_layout.views(lane.buffers.statistics)[variance]
    disturb(monkeypatch, lane, SMALL_TENSOR, lambda gradient: running.mul_(1.1))
    assert f"whole step: statistics ({variance})" in failures(check_step(lane, variant, *stock))


def test_a_gradient_that_is_all_rounding_may_nearly_double_but_not_vanish():
    """The errors are stock bf16's on a pretrained ResNet-50, whose gradients have 0.5 to 1.9 times their fp32 size."""
    variant, data = random_task(replace(TINY, image_size=64, batch_size=16), CPU, 32, 16, width=16)
    (want, errors), compute = stock_step(variant, FUSED, data), replace(FUSED, precision="bf16")
    errors["gradients"][SMALL_TENSOR], errors["gradient sizes"][SMALL_TENSOR] = 1.4, 0.35
    for factor in (0, 0.1, 0.5, 1.9, 3):
        got = want | {"gradients": want["gradients"].clone()}
        variant.shape.layouts[0].views(got["gradients"])[SMALL_TENSOR].mul_(factor)
        failed = failures(step_checks.compare_step(got, want, errors, variant.shape, compute))
        assert failed == ([] if factor in (0.5, 1.9) else [f"whole step: gradient sizes ({SMALL_TENSOR})"])


def test_a_gradient_that_is_zero_but_for_rounding_may_vary_but_not_hold_a_value(models, monkeypatch):
    monkeypatch.setattr(step_checks, "is_exact", lambda lane: False)
    model, before_a_norm = describe(str(models.tiny_vit), None), "features.stages.1.blocks.0.mlp.fc2.bias"
    settings = replace(TINY, backbone=model.name, finetune=True, image_size=64)
    variant, data = random_task(settings, CPU, 8, 4, 16, design=design_of(settings, model))
    lane = Lane(variant.shape, replace(FUSED, backend="reference"), data)
    want, errors = stock_step(variant, lane.compute, data)
    rounding, usual = (
        lane.buffers.layout.views(want["gradients"])[before_a_norm],
        want["gradients"].abs().mean(),
    )
    for values, passes in ((-4 * rounding, True), (usual / 1000, False)):
        got = want | {"gradients": want["gradients"].clone()}
        lane.buffers.layout.views(got["gradients"])[before_a_norm].copy_(values)
        step = step_checks.compare_step(got, want, errors, lane.shape, lane.compute)
        assert (failures(step) == []) == passes
        assert step_checks._repeats("replay", [got], [want], lane, variant, "").passed == passes


@pytest.fixture
def convolutions_as_on_a_gpu(monkeypatch):
    """bf16 operands and results, with sums in fp32. A CPU without bf16 instructions is also far quicker so."""
    conv2d = torch.nn.functional.conv2d

    def rounded(x, weight, *more, **named):
        if not torch.is_autocast_enabled("cpu"):
            return conv2d(x, weight, *more, **named)
        with torch.autocast("cpu", enabled=False):
            return conv2d(x.bfloat16().float(), weight.bfloat16().float(), *more, **named).bfloat16()

    monkeypatch.setattr(torch.nn.functional, "conv2d", rounded)


@pytest.mark.usefixtures("convolutions_as_on_a_gpu")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_small_gradient_behind_a_layer_scale_is_still_judged(models, precision):
    model = describe(str(models.timm("convnext_atto", dims=[8] * 4, depths=[1] * 4)), None)
    settings = replace(TINY, backbone=model.name, finetune=True, image_size=64, batch_size=16)
    variant, data = random_task(settings, CPU, 32, 16, 16, design=design_of(settings, model))
    lane = Lane(variant.shape, Compute(CPU, "reference", precision, 1), data)
    stock = stock_step(variant, lane.compute, data)
    behind = [f"features.stages.{stage}.blocks.0.mlp.fc1.weight" for stage in range(4)]
    assert_lost_gradients_fail(stock[0], stock, lane, behind)


def assert_well_within(checks):
    for check in checks:
        print(f"{check.title}: {check.error:.2g} of {check.bound:.2g}")
        assert check.error < 0.6 * check.bound, check.title


def assert_lost_gradients_fail(seen, stock, lane, tensors):
    for tensor in tensors:
        gradients = seen["gradients"].clone()
        lane.buffers.layout.views(gradients)[tensor].zero_()
        checks = step_checks.compare_step(seen | {"gradients": gradients}, *stock, lane.shape, lane.compute)
        assert f"whole step: gradients ({tensor})" in failures(checks)


@pytest.mark.slow
@pytest.mark.usefixtures("convolutions_as_on_a_gpu")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("backbone", "size"), [("densenet21", 64), ("densenet121", 64), ("densenet121", 224)]
)
@pytest.mark.parametrize("seed", range(4))
def test_a_sound_step_keeps_well_within_bounds_that_a_lost_tensor_breaks(
    monkeypatch, precision, backbone, size, seed
):
    settings = Settings(backbone=backbone, image_size=size, seed=seed)
    lane, variant, stock = checked_lane(monkeypatch, precision, settings)
    [seen] = step_checks._observe([lane], variant, [0], 1)
    assert_well_within(step_checks.compare_step(seen, *stock, lane.shape, lane.compute))
    errors = stock[1]["gradients"]
    print(f"unjudged: {[name for name in errors if errors[name] >= step_checks.CEILING / 2]}")
    assert_lost_gradients_fail(seen, stock, lane, ["features.norm0.weight", SMALL_TENSOR])


@pytest.mark.slow
@pytest.mark.usefixtures("convolutions_as_on_a_gpu")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_stock_pytorch_keeps_well_within_bounds_on_a_pretrained_resnet(precision):
    """Its weights differ by a few roundings from those of each draw behind the bounds."""
    model = describe("timm/resnet50.a1_in1k", None)
    settings = Settings(backbone=model.name, finetune=True, image_size=128, epochs=1)
    variant, data = random_task(settings, CPU, 32, 16, 16, design=design_of(settings, model))
    lane = Lane(variant.shape, Compute(CPU, "reference", precision, 1), data)
    stock = stock_step(variant, lane.compute, data)
    [seen] = step_checks._observe([lane], variant, [0], 1, jitter=-2e-6)
    assert_well_within(step_checks.compare_step(seen, *stock, lane.shape, lane.compute))
    errors = stock[1]["gradients"]
    judged = [name for name in errors if errors[name] < step_checks.CEILING / 2]
    print(f"judged: {len(judged)} of {len(errors)}")
    assert_lost_gradients_fail(seen, stock, lane, [judged[0], judged[-1]])


def test_frames_too_small_to_judge_are_checked_at_a_larger_size(monkeypatch):
    monkeypatch.setattr(build, "needs_self_check", lambda compute: True)
    variant, data = random_task(replace(TINY, batch_size=2), CPU, 4, 2, width=16)
    with monkeypatch.context() as patch:
        adam = fast.adam_step
        patch.setattr(
            fast, "adam_step", lambda weights, gradients, *more: adam(weights, 2 * gradients, *more)
        )
        with pytest.raises(FaultyPathError, match="whole step: gradients"):
            build.build_lanes(variant, FUSED, data, 1)
    assert not build.has_passed(FUSED, variant.shape)
    build.build_lanes(variant, FUSED, data, 1)
    assert build.has_passed(FUSED, variant.shape)


def test_a_dry_run_has_the_sizes_of_its_run():
    shape = random_task(TINY, CPU, 4, 4)[0].shape._replace(width=5, classes=9, seen=2, training_classes=6)
    assert build.configuration(FUSED, task_like(shape, CPU)[0].shape) == build.configuration(FUSED, shape)


@pytest.fixture
def lanes():
    """Two lanes whose whole schedule is one step."""
    variant, data = random_task(TINY, CPU, 4, 4, width=16)
    return [Lane(variant.shape, FUSED, data) for _ in range(2)], variant


def nudge(gradient):
    gradient[0] *= 1.01


@pytest.mark.parametrize("step", [RACE_STEPS + 1, 2 * RACE_STEPS - 1], ids=["early", "last"])
def test_one_value_in_one_step_of_one_lane_fails_the_concurrency_check(lanes, monkeypatch, step):
    disturb(monkeypatch, lanes[0][1], SMALL_TENSOR, nudge, step)
    [check] = check_concurrency(*lanes)
    assert check.bound == 0 < check.error < math.inf


def test_lanes_that_agree_on_a_nan_fail(lanes, monkeypatch):
    monkeypatch.setattr(step_checks, "RACE_STEPS", 1)
    assert failures(check_concurrency(*lanes)) == []
    disturb(monkeypatch, lanes[0][1], SMALL_TENSOR, lambda gradient: gradient.fill_(math.nan))
    assert failures(check_concurrency(*lanes))


def test_a_path_with_atomics_gets_a_fixed_allowance_that_a_race_does_not_widen(lanes, monkeypatch):
    monkeypatch.setattr(step_checks, "is_exact", lambda lane: False)
    random = torch.Generator().manual_seed(0)
    for noise, passes in ((1e-5, True), (0.5, False)):
        with monkeypatch.context() as patch:
            disturb(
                patch,
                lanes[0][0],
                SMALL_TENSOR,
                lambda g, noise=noise: g.mul_(1 + noise * torch.randn(g.shape, generator=random)),
            )
            [check] = check_concurrency(*lanes)
        assert (check.passed, check.bound) == (passes, step_checks.REPLAY_FLOORS["fp32"])
        assert SMALL_TENSOR in check.title


def test_a_replay_that_slips_once_fails(lanes, monkeypatch):
    (lane, _), variant = lanes
    lane._learn, lane._score = lane._learn_batch, lane._score_batch  # stand in for graphs
    assert [check.error for check in check_replay(lane, variant)] == [0]
    disturb(monkeypatch, lane, SMALL_TENSOR, nudge, RACE_STEPS + 5)
    assert failures(check_replay(lane, variant))


@pytest.mark.parametrize(
    ("kernel", "spoil", "name"),
    [
        ("ranking_loss", lambda loss, *_: loss.register_hook(torch.zeros_like), "ranking loss and gradient"),
        ("topk_counts", lambda counts, *_: counts[-1].add_(1), "top-k counts"),
        ("auroc", lambda areas, *_: areas[0, :1].fill_(math.nan), "AUROC"),
        ("rank", lambda ranking, _: ranking.is_finite[:1].fill(False), "AUROC and average precision"),
        ("adam_step", lambda _, *arguments: arguments[3][:1].fill_(math.nan), "Adam"),
        ("gather", lambda _, *arguments: arguments[2][0, 0].zero_(), "gather and augment"),
    ],
)
def test_each_kernel_check_catches_its_kernel(monkeypatch, kernel, spoil, name):
    original = getattr(kernel_checks, kernel)

    def spoilt(*arguments):
        result = original(*arguments)
        spoil(result, *arguments)
        return result

    monkeypatch.setattr(kernel_checks, kernel, spoilt)
    assert failures(kernel_checks.check_kernels(replace(FUSED, backend="compiled"), Settings().network)) == [
        name
    ]
