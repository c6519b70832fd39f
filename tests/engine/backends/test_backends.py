import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from endoshot import Settings
from endoshot.engine.backbones import DENSENETS
from endoshot.engine.backends import fast
from endoshot.engine.backends.torch_compile import compile_cache, compiled
from endoshot.engine.device.machine import Compute, computing
from endoshot.engine.lanes.device_data import download
from endoshot.engine.lanes.dry_run import random_task
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.lanes.streams import Yield, interleave
from endoshot.engine.model.heads import MLP
from endoshot.engine.model.weights import flat_layouts
from endoshot.engine.plan.jobs import Job
from endoshot.engine.plan.sampling import training_plan
from endoshot.engine.verify.steps import check_concurrency, check_replay, check_step, stock_step
from endoshot.kernels.adam import adam_step_reference
from endoshot.kernels.compare import relative_error, tensor_errors
from endoshot.kernels.dense.reference import ReferencePrimitives
from endoshot.kernels.ranking import ranking_loss_reference

CPU = torch.device("cpu")
# A heavy weight decay and uneven loss weights, so that getting either wrong would show.
SETTINGS = Settings(
    backbone="densenet21",
    image_size=48,
    batch_size=8,
    epochs=2,
    augment="crop",
    weight_decay=0.01,
    alignment_weight=0.3,
)
# Each step's losses under these settings. Those in fp32 are the released commit's.
CURVES = json.loads(Path(__file__).with_name("loss_curves.json").read_text())


@pytest.fixture(autouse=True)
def one_thread():
    with computing(1):
        yield


@pytest.fixture
def task():
    return random_task(SETTINGS, CPU, train=24, held_out=11, width=16)


def lane_for(backend, variant, data, precision="fp32"):
    return Lane(variant.shape, Compute(data.labels.device, backend, precision, 1), data)


def train_whole_schedule(lane, variant, replicate=0, state=None, epochs=(1, 2)):
    seen = {}

    def work():
        lane.load(lane.prepare(Job(variant, replicate), state))
        start = lane.buffers.parameters.clone()
        for epoch in epochs:
            yield from lane.train(training_plan(variant.selection.train, variant.settings, replicate, epoch))
        yield from lane.score(variant.selection.test)
        more = {
            "moved": lane.buffers.parameters - start,
            "losses": lane.buffers.loss_sums,
            "scores": lane.scores(11),
        }
        seen.update(download(lane.buffers.state | more))
        yield Yield.DRAIN

    interleave([(lane.stream, work())])
    return seen


def assert_follows(got, want):
    assert got["step"] == want["step"] == 6
    for name, bound in {
        "moved": 0.02,
        "first": 0.03,
        "second": 0.02,
        "losses": 1e-3,
        "statistics": 1e-3,
        "scores": 3e-3,
    }.items():
        assert relative_error(got[name], want[name]) < bound, name
    layout, running = flat_layouts(SETTINGS.network, 16, MLP)
    for name, places, bound in (
        ("moved", layout, 0.2),
        ("first", layout, 0.2),
        ("statistics", running, 1e-2),
    ):
        errors = tensor_errors(places.views(got[name]), places.views(want[name]))
        assert [tensor for tensor, error in errors.items() if error > bound] == [], name


@pytest.fixture
def quick_compiling(monkeypatch):
    """One dense layer, and scalar C++: Inductor's probes and headers for vectors take half a minute."""
    from torch._inductor import config, cpu_vec_isa

    monkeypatch.setitem(DENSENETS, SETTINGS.backbone, (1,))
    cpu_vec_isa.valid_vec_isa_list.cache_clear()
    with config.patch({"cpp.vec_isa_ok": False}):
        yield
    cpu_vec_isa.valid_vec_isa_list.cache_clear()


@pytest.mark.parametrize(
    ("backend", "quick"),
    [("fused", False), ("compiled", True), pytest.param("compiled", False, marks=pytest.mark.slow)],
)
def test_whole_steps_follow_the_reference_and_a_stopped_gradient_equals_two_optimizers(
    backend, quick, monkeypatch, request
):
    if quick:
        request.getfixturevalue("quick_compiling")
    monkeypatch.setattr("endoshot.engine.verify.steps.RACE_STEPS", 4)
    variant, data = request.getfixturevalue("task")
    lane, reference = lane_for(backend, variant, data), lane_for("reference", variant, data)
    semantic = slice(lane.buffers.layout.offsets["semantic.0.weight"], None)
    moves = []
    for changes in ({}, {"optimizer": "split", "margin": 0.1}):
        changed = replace(variant, settings=replace(SETTINGS, **changes))
        got, want = train_whole_schedule(lane, changed), train_whole_schedule(reference, changed)
        assert_follows(got, want)
        assert relative_error(got["moved"][semantic], want["moved"][semantic]) < 0.01
        moves.append(got["moved"][semantic])
    assert relative_error(*moves) > 0.3

    with torch.compiler.set_stance("fail_on_recompile"):
        lanes = [lane, lane_for(backend, variant, data)]
        assert [check.error for check in check_concurrency(lanes, variant)] == [0]


def test_a_call_does_not_reorder_the_graphs_that_another_lane_may_be_searching():
    def double(x):
        return 2 * x

    compiled(double)  # which sets the compiler up; the eager back end then spares us the C++
    call, orders = torch.compile(double, backend="eager", dynamic=False), []
    for size in (1, 2, 1, 2):
        call(torch.ones(size))
        orders.append(
            [str(entry.compile_id) for entry in torch._dynamo.eval_frame._debug_get_cache_entry_list(double)]
        )
    assert len(orders[1]) == 2 and orders[1] == orders[2] == orders[3]


@pytest.mark.parametrize(
    ("configuration", "stance"),
    [
        *((name, "force_eager") for name in CURVES),
        pytest.param("compiled fp32", "default", marks=pytest.mark.slow),
    ],
)
def test_the_losses_follow_their_stored_curve(task, configuration, stance):
    """Between instruction sets, a curve moves by 2e-6 in fp32 and by 2e-3 in bf16."""
    (backend, precision), (variant, _) = configuration.split(), task
    with torch.compiler.set_stance(stance):
        lane, curve = lane_for(backend, *task, precision), []
        lane.reset(Job(variant, 0))
        for epoch in (1, 2):
            for batch in training_plan(variant.selection.train, SETTINGS, 0, epoch):
                list(lane.train(batch[None]))
                curve.append(lane.buffers.loss_sums.tolist())
    np.testing.assert_allclose(curve, CURVES[configuration], rtol=2e-4 if precision == "fp32" else 1e-2)


def test_processors_of_other_vector_widths_share_no_compiled_code(monkeypatch):
    folders = set()
    for capability in ("AVX2", "AVX512"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda found=capability: found)
        folders.add(compile_cache())
    assert len(folders) == 2


@pytest.mark.slow
def test_compiled_bf16_stays_within_stock_autocasts_error(task):
    lane = lane_for("compiled", *task, precision="bf16")
    checks = list(check_step(lane, task[0], *stock_step(task[0], lane.compute, task[1])))
    assert len(checks) == 6
    assert all(check.passed for check in checks), checks


@pytest.mark.parametrize(("first", "second"), [("fused", "reference"), ("reference", "fused")])
def test_state_moves_between_back_ends_in_mid_schedule(task, first, second):
    variant, data = task
    want = train_whole_schedule(lane_for("reference", variant, data), variant)
    half = train_whole_schedule(lane_for(first, variant, data), variant, epochs=[1])
    got = train_whole_schedule(lane_for(second, variant, data), variant, state=half, epochs=[2])
    assert_follows(got | {"moved": half["moved"] + got["moved"]}, want)


def test_a_used_lane_equals_a_fresh_one_and_no_buffer_moves(task):
    variant, data = task
    lane = lane_for("fused", variant, data)

    def addresses():
        owners = (lane, lane.buffers, lane.backend._backbone)
        return [t.data_ptr() for owner in owners for t in vars(owner).values() if isinstance(t, torch.Tensor)]

    before = addresses()
    diverged = train_whole_schedule(lane, replace(variant, settings=replace(SETTINGS, lr=1e30)), replicate=1)
    assert not diverged["parameters"].isfinite().all()
    used, fresh = train_whole_schedule(lane, variant), train_whole_schedule(lane_for("fused", *task), variant)
    assert all(torch.equal(used[name], fresh[name]) for name in fresh)
    assert addresses() == before


def test_streamed_frames_give_the_same_as_resident_ones(task):
    variant, data = task
    resident = train_whole_schedule(lane_for("fused", variant, data), variant)
    streamed = train_whole_schedule(lane_for("fused", variant, replace(data, streamed=True)), variant)
    assert all(torch.equal(streamed[name], resident[name]) for name in resident)


def test_the_step_reads_nothing_back_to_the_host(task, monkeypatch):
    """Fake tensors have no values, so any `.item()` or data-dependent shape raises."""
    monkeypatch.setattr(
        "endoshot.engine.backbones.base.gather", lambda frames, plan, out, _: out.copy_(frames[plan[:, 0]])
    )
    monkeypatch.setattr(fast, "adam_step", adam_step_reference)
    monkeypatch.setattr("endoshot.engine.backbones.densenet.primitives_for", lambda *_: ReferencePrimitives())
    variant, data = task
    with FakeTensorMode() as mode:
        fake = replace(data, pixels=mode.from_tensor(data.pixels), labels=mode.from_tensor(data.labels))
        lane = lane_for("fused", variant, fake)
        lane._learn_batch()
        lane._score_batch()
        lane.buffers.end_epoch(lane.scores(1), torch.zeros((), dtype=torch.float64), torch.tensor(1))
        with pytest.raises(Exception, match="_local_scalar_dense"):
            lane.buffers.loss_sums[0].item()


def test_heads_and_losses_stay_fp32_beside_a_bf16_backbone(task):
    products = {}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if op.overloadpacket.__name__ in ("convolution", "addmm", "mm"):
                products.setdefault(op.overloadpacket.__name__, set()).add(result.dtype)
            return result

    lane = lane_for("reference", *task, precision="bf16")
    lane.reset(Job(task[0], 0))
    with Watch():
        list(lane.score(np.arange(8)))
    assert products == {"convolution": {torch.bfloat16}, "addmm": {torch.float32}, "mm": {torch.float32}}


def test_the_best_epoch_is_the_earliest_of_the_highest(task):
    lane = lane_for("fused", *task)
    lane.reset(Job(task[0], 0))
    for epoch, f1 in enumerate([0.0, 0.3, 0.1 + 0.2, 0.25], 1):
        lane.buffers.parameters.fill_(epoch)
        lane.buffers.statistics.fill_(-epoch)
        lane.buffers.end_epoch(lane.scores(1), torch.tensor(f1, dtype=torch.float64), torch.tensor(epoch))
    lane.buffers.return_to_best()
    assert lane.buffers.best_epoch == 2
    assert (lane.buffers.parameters == 2).all()
    assert (lane.buffers.statistics == -2).all()


def test_the_step_check_catches_a_wrong_loss(task, monkeypatch):
    monkeypatch.setattr(
        "endoshot.engine.model.criteria.ranking_loss",
        lambda *arguments: 1.2 * ranking_loss_reference(*arguments),
    )
    lane = lane_for("fused", *task)
    checks = check_step(lane, task[0], *stock_step(task[0], lane.compute, task[1]))
    failed = {check.name.removeprefix("whole step: ") for check in checks if not check.passed}
    assert failed == {"losses", "gradients", "gradient sizes"}


def test_the_bf16_step_check_catches_gradients_that_only_point_the_wrong_way(task):
    lane = lane_for("reference", *task, precision="bf16")
    want, stock_errors = stock_step(task[0], lane.compute, task[1])
    assert all(check.passed for check in check_step(lane, task[0], want, stock_errors))
    checks = check_step(lane, task[0], want | {"gradients": want["gradients"].flip(0)}, stock_errors)
    assert "whole step: gradient direction" in [check.name for check in checks if not check.passed]


@pytest.mark.gpu
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("backend", ["fused", "compiled"])
def test_captured_steps_follow_the_reference_on_a_gpu(backend, streamed):
    variant, data = random_task(SETTINGS, torch.device("cuda", 0), train=24, held_out=11, width=16)
    if streamed:
        data = replace(data, pixels=data.pixels.cpu(), streamed=True)
    got, want = (
        train_whole_schedule(lane_for(name, variant, data), variant) for name in (backend, "reference")
    )
    assert_follows(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["fused", "compiled"])
def test_concurrent_replay_equals_serial_replay_in_bf16(backend):
    variant, data = random_task(SETTINGS, torch.device("cuda", 0), train=24, held_out=11, width=16)
    lanes = [lane_for(backend, variant, data, "bf16") for _ in range(4)]
    checks = [*check_step(lanes[0], variant, *stock_step(variant, lanes[0].compute, data))]
    checks += [*check_replay(lanes[0], variant), *check_concurrency(lanes, variant)]
    assert all(check.passed for check in checks), checks
