"""The choices that a GPU run makes, with the CPU standing in for the device and timings made up."""

from dataclasses import replace

import pytest
import torch
from tiny import numbers_of

from endoshot import Options, Settings, open_run
from endoshot.engine import doctor
from endoshot.engine.backends import fast
from endoshot.engine.cli import main
from endoshot.engine.configure import auto, build, for_training
from endoshot.engine.configure.capacity import quickest_lanes, threads_per_replicate
from endoshot.engine.device import tuning_cache
from endoshot.engine.device.machine import Compute
from endoshot.engine.errors import FaultyPathError
from endoshot.engine.lanes import features
from endoshot.engine.lanes.dry_run import random_task
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.plan.jobs import Job
from endoshot.engine.verify import steps
from endoshot.kernels.dense.native import NativePrimitives

CPU = torch.device("cpu")
SMALL = Settings(backbone="densenet21", image_size=32, batch_size=8, epochs=1)


@pytest.fixture
def self_checking(monkeypatch, few_layers):
    """Make CPU runs check their fast path first, as GPU runs do."""
    for module in (build, for_training):
        monkeypatch.setattr(module, "needs_self_check", lambda compute: compute.backend != "reference")
    monkeypatch.setattr(steps, "RACE_STEPS", 3)


@pytest.fixture
def choose(self_checking, monkeypatch, heard):
    variant, data = random_task(SMALL, CPU, 16, 8, width=8)
    rates = {"fused": {1: 100, 2: 180, 3: 183, 4: 183}, "reference": {1: 20, 2: 20}}

    def run(**options):
        def rate(lanes, job, seconds):
            run.timed.append((lanes[0].compute.backend, len(lanes)))
            return rates[lanes[0].compute.backend][len(lanes)]

        run.timed, run.said = [], heard
        heard.clear()
        monkeypatch.setattr(for_training, "frames_per_second", rate)
        compute, lanes = for_training.choose_on_gpu(
            Options(**options), CPU, [variant.shape], data.pixels.nbytes, 25, run.said.append
        )
        return compute.backend, lanes

    monkeypatch.setattr(for_training, "free_memory", lambda device: 2**34)
    monkeypatch.setattr(auto, "tries_several", lambda device: True)
    monkeypatch.setattr(auto, "has_bf16_instructions", lambda: False)
    monkeypatch.setattr(auto, "GPU_BACKENDS", ("fused", "reference"))
    return run


def spoil_conv3x3(monkeypatch):
    original = NativePrimitives.conv3x3
    monkeypatch.setattr(
        NativePrimitives, "conv3x3", lambda self, x, norm, w, *more: original(self, x, norm, w * 1.01, *more)
    )


def limit_lanes(monkeypatch, room):
    built = []

    def lane(*arguments):
        if len(built) >= room:
            raise torch.OutOfMemoryError
        built.append(1)
        return Lane(*arguments)

    monkeypatch.setattr(build, "make_lane", lane)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)


def test_fused_is_taken_without_trying_another_and_its_dry_run_is_remembered(choose, cache, monkeypatch):
    assert choose() == ("fused", 2)
    assert choose.timed == [("fused", 1), ("fused", 2), ("fused", 4)]
    assert (choose(), choose.timed) == (("fused", 2), [])
    assert choose.said == [
        "Taking fused with 2 lanes for 25 replicates (frames/s: 100 with 1, 180 with 2, 183 with 4)"
    ]
    assert (choose(backend="fused", concurrency=2), choose.said) == (("fused", 2), [])

    monkeypatch.delattr(build, "check_kernels")  # the comparison with the reference is not repeated
    [stored] = cache.glob("choices/*.answer")
    stored.write_bytes(stored.read_bytes().replace(b"183", b"999"))
    assert choose() == ("fused", 2)
    assert choose.timed
    assert (choose(backend="fused", concurrency=5), choose.timed) == (("fused", 5), [])
    assert "Capturing 5 lanes, and checking them at once against in turn" in choose.said


def test_lanes_that_were_timed_beside_a_small_process_are_timed_again_without_it(choose, monkeypatch):
    for used_mib, is_timed in [(1300, True), (600, True), (700, False)]:
        monkeypatch.setattr(for_training, "used_memory", lambda device, used=used_mib << 20: used)
        choose()
        assert bool(choose.timed) == is_timed


def test_a_pass_holds_only_for_its_card_shape_and_precision(monkeypatch):
    compute, shape = Compute(CPU, "fused", "fp32", 1), random_task(SMALL, CPU, 16, 8)[0].shape
    build.mark_passed(compute, shape, 4)
    assert build.has_passed(compute, shape._replace(epochs=9, steps=9), 4)
    assert not build.has_passed(compute, shape, 5)
    assert not build.has_passed(compute, shape._replace(size=64))
    assert not build.has_passed(replace(compute, precision="bf16"), shape)
    monkeypatch.setattr(tuning_cache, "_setup", tuning_cache._setup.__wrapped__)
    assert build.has_passed(compute, shape)
    monkeypatch.setattr(tuning_cache, "hardware", lambda device: {"gpu": "another"})
    assert not build.has_passed(compute, shape)


def test_a_wrong_candidate_is_never_timed_nor_its_absence_remembered(choose, monkeypatch):
    with monkeypatch.context() as patch:
        spoil_conv3x3(patch)
        assert choose() == ("reference", 1)
        assert all(backend == "reference" for backend, _ in choose.timed)
        assert any(line.startswith("Not using the fused") and "conv3x3" in line for line in choose.said)
        with pytest.raises(FaultyPathError, match=r"fused back end does not work.*conv3x3"):
            choose(backend="fused")
    assert choose(concurrency=1) == ("fused", 1)


@pytest.mark.parametrize(
    ("jobs", "lanes"), [([25], 9), ([24], 8), ([150], 8), ([3], 3), ([10], 10), ([9, 9], 9)], ids=str
)
def test_lanes_are_chosen_by_the_time_of_the_whole_study(jobs, lanes):
    assert quickest_lanes({1: 1500, 2: 2800, 4: 4600, 8: 6000, 16: 6050}, jobs, 1.03) == lanes


def test_the_sweep_ends_where_memory_does(choose, monkeypatch):
    limit_lanes(monkeypatch, 3)
    assert choose(backend="fused") == ("fused", 2)
    assert any("Out of GPU memory" in line for line in choose.said)


def test_a_faulty_path_stops_the_run_and_names_the_way_round(
    tiny, tmp_path, self_checking, monkeypatch, capsys
):
    spoil_conv3x3(monkeypatch)
    assert main(tiny.words(tmp_path / "run", "--backend", "fused")) == 1
    assert "Use --backend compiled" in capsys.readouterr().err
    assert not numbers_of(tmp_path / "run")
    monkeypatch.setattr("endoshot.engine.report.page.write_page", lambda *arguments: None)
    assert main(tiny.words(tmp_path / "run", "--backend", "reference")) == 0


def test_running_out_of_memory_lowers_the_concurrency(tiny, tmp_path, no_report, monkeypatch, capsys):
    common = {"replicates": 4, "concurrency": 4, "checkpoint_every": 0}
    tiny.train(tmp_path / "calm", **common)
    with monkeypatch.context() as patch:
        limit_lanes(patch, 3)
        tiny.train(tmp_path / "early", **common)
    assert "lowering the concurrency from 4 to 2" in capsys.readouterr().err
    counted, adam = iter(range(1000)), fast.adam_step

    def adam_or_fail(*buffers):
        if next(counted) == 30:
            raise torch.OutOfMemoryError
        adam(*buffers)

    monkeypatch.setattr(fast, "adam_step", adam_or_fail)
    tiny.train(tmp_path / "late", **common)
    assert "with a concurrency of 2" in capsys.readouterr().err
    assert "with a concurrency of 2" in open_run(tmp_path / "late").record.notices[0]
    assert numbers_of(tmp_path / "calm") == numbers_of(tmp_path / "early") == numbers_of(tmp_path / "late")


@pytest.mark.parametrize(
    ("cores", "jobs", "lanes", "threads"),
    [(2, 1, 1, 2), (2, 150, 25, 1), (2, 3, 3, 2), (16, 4, 4, 4), (8, 150, 2, 4)],
)
def test_cores_go_to_lanes_unless_they_would_idle(cores, jobs, lanes, threads):
    assert threads_per_replicate(cores, jobs, lanes, room=0) == threads


def test_a_size_that_cannot_fit_is_refused():
    shape = Job(random_task(SMALL, CPU, 16, 8)[0], 0).variant.shape._replace(batch=4096, size=2048)
    with pytest.raises(ValueError, match="does not fit"):
        for_training.choose_on_cpu(replace(Options(), device="cpu"), [shape], 1)


def test_the_doctor_passes_a_working_machine_and_fails_a_faulty_path(monkeypatch, capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    assert "3 lanes at once" in capsys.readouterr().out
    spoil_conv3x3(monkeypatch)
    options = Options(
        device="cpu", decoder="pillow", precision="fp32"
    )  # bf16 rounds by as much as this fault
    failed = [check.name for check in doctor.examine(options) if not check.passed]
    assert "fused: dense block: conv3x3" in failed


def test_the_doctor_fails_a_head_trainer_that_pairs_frames_with_other_labels(monkeypatch, few_layers):
    right = features.head_steps
    monkeypatch.setattr(features, "head_steps", lambda x, truth, *rest: right(x, truth.flip(1), *rest))
    failed = [one for one in doctor.examine(Options(device="cpu", decoder="pillow")) if not one.passed]
    assert {one.name.partition(",")[0] for one in failed} == {
        "fused: mlp on features",
        "fused: adapter on features",
    }
    assert {one.remedy for one in failed} == {"--backend reference"}


def test_the_doctor_fails_a_cache_that_cannot_be_written(monkeypatch):
    monkeypatch.setenv("ENDOSHOT_CACHE", __file__)
    first = next(doctor.examine(Options(device="cpu")))
    assert not first.passed and "ENDOSHOT_CACHE" in first.remedy


@pytest.mark.gpu
def test_the_doctor_passes_on_this_gpu():
    assert [check for check in doctor.examine(Options(device="cuda")) if not check.passed] == []
