"""Every kind of lane on stored features against the reference. Without a GPU, the stack runs on the CPU."""

import itertools
import os
import signal
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny import numbers_of, read_csv
from torch._subclasses import FakeTensorMode

import endoshot
from endoshot import Options, Settings
from endoshot.engine.configure import auto, build, for_training
from endoshot.engine.device import isolation
from endoshot.engine.device.machine import Compute
from endoshot.engine.errors import FaultyPathError
from endoshot.engine.lanes import stack
from endoshot.engine.lanes.device_data import download, place_data
from endoshot.engine.lanes.dry_run import random_task
from endoshot.engine.lanes.kinds import has_tuned_steps, make_lane
from endoshot.engine.lanes.streams import ThreadStream, Turn, interleave
from endoshot.engine.model.design import design_of
from endoshot.engine.plan.jobs import Job, LaneShape
from endoshot.engine.plan.sampling import training_plan
from endoshot.engine.train.progress import Progress
from endoshot.engine.train.writer import Archive
from endoshot.engine.verify import steps
from endoshot.kernels.adam import adam_step_reference
from endoshot.kernels.compare import relative_error
from endoshot.loaders.pretrained import Pretrained

CPU = torch.device("cpu")
DEVICES = [CPU, pytest.param(torch.device("cuda", 0), marks=pytest.mark.gpu)]


def task(device=CPU, **changes):
    settings = Settings(backbone="some/model", augment="flip", batch_size=4, epochs=2, lr=1e-3, **changes)
    design = design_of(settings, Pretrained("some/model", "timm", "0", 24))
    variant, data = random_task(settings, device, 20, 9, 24, design=design)
    return replace(
        variant, fitted={"adapter.mean": torch.full((24,), 0.1)} if settings.head == "adapter" else {}
    ), data


def train(lanes, jobs):
    seen = [{} for _ in lanes]

    def work(lane, job, into):
        lane.reset(job)
        for epoch in (1, 2):
            yield from lane.train(
                training_plan(job.variant.selection.train, job.variant.settings, job.replicate, epoch)
            )
        yield from lane.score(job.variant.selection.test)
        into |= download({"losses": lane.loss_sums, "scores": lane.scores(9), "step": lane.buffers.step})
        yield Turn.DRAIN

    interleave(
        [(lane.stream, work(lane, job, into)) for lane, job, into in zip(lanes, jobs, seen, strict=True)]
    )
    return seen


def assert_as_the_reference(seen, job):
    variant, data = job.variant, task()[1]
    [want] = train([make_lane(variant.shape, Compute(CPU, "reference", "fp32", 1), data)], [job])
    assert max(relative_error(seen[name], want[name]) for name in want) < 2e-3


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("loss", ["ranking", "bce", "asl"])
@pytest.mark.parametrize("head", ["mlp", "adapter"])
def test_a_stack_trains_each_job_as_the_reference_does(head, loss, device):
    variant, data = task(device, head=head, loss=loss)
    other = replace(
        variant.settings, optimizer="split", margin=0.1, lr=3e-4, alignment_weight=0.5, normalize="raw"
    )
    jobs = [Job(variant, 0), Job(replace(variant, settings=other), 1)]
    lanes = stack.stacked_lanes(variant.shape, Compute(device, "fused", "fp32", 1), data, 3)
    for seen, job in zip(train(lanes[1:], jobs), jobs, strict=True):
        assert_as_the_reference(seen, job)


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_a_row_of_a_stack_ignores_its_neighbours_and_where_the_store_is(device):
    variant, data = task(device, head="adapter")
    compute = Compute(device, "fused", "fp32", 1)
    [alone] = train(stack.stacked_lanes(variant.shape, compute, data, 2)[:1], [Job(variant, 3)])
    broken = replace(variant, fitted={"adapter.mean": torch.full((24,), torch.nan)})
    streamed = place_data(data.pixels.cpu().numpy(), data.labels.cpu().numpy(), device, streamed=True)
    beside, failed = train(
        stack.stacked_lanes(variant.shape, compute, streamed, 2), [Job(variant, 3), Job(broken, 0)]
    )
    assert failed["scores"].isnan().all()
    assert all(torch.equal(alone[name], beside[name]) for name in alone)


@pytest.mark.parametrize("loss", ["ranking", "asl"])
def test_a_stacks_step_reads_nothing_back_to_the_host(loss, monkeypatch):
    """Fake tensors have no values, so any `.item()` or data-dependent shape raises."""
    monkeypatch.setattr(stack, "adam_step", adam_step_reference)
    variant, data = task(head="adapter", loss=loss)
    with FakeTensorMode() as mode:
        fake = replace(data, pixels=mode.from_tensor(data.pixels), labels=mode.from_tensor(data.labels))
        stacked = stack.Stack(variant.shape, Compute(CPU, "fused", "fp32", 1), fake, 2)
        stacked._step()
        with pytest.raises(Exception, match="_local_scalar_dense"):
            stacked.loss_sums[0, 0].item()


def own_loss(scores, truth):
    return (scores - truth).square().mean()


@pytest.mark.parametrize(
    ("backend", "changes"),
    [
        ("fused", {"head": "adapter", "loss": "asl"}),
        ("fused", {"optimizer": "split"}),
        ("fused", {"loss": own_loss}),
        ("compiled", {"head": "adapter", "loss": own_loss}),
    ],
)
def test_a_lane_on_a_cpu_trains_as_the_reference_does(backend, changes, monkeypatch):
    monkeypatch.setattr("endoshot.engine.lanes.features.FRAMES_A_TURN", 8)
    variant, data = task(**changes)
    [seen] = train([make_lane(variant.shape, Compute(CPU, backend, "fp32", 1), data)], [Job(variant, 1)])
    monkeypatch.undo()
    assert_as_the_reference(seen, Job(variant, 1))


def test_a_flip_reads_the_second_half_of_the_store():
    variant, data = task()
    lane = make_lane(variant.shape, Compute(CPU, "fused", "fp32", 1), data)
    plan = np.array([[[3, 0, 0, 9, 9, 0], [3, 0, 0, 9, 9, 1]]])
    assert lane.store_rows(plan).tolist() == [[3, len(data.pixels) // 2 + 3]]


def test_a_shape_reaches_a_child_process_whole():
    shape = task(head="adapter", loss="bce")[0].shape
    assert LaneShape.from_json(shape.to_json()) == shape


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Stacked lanes whose step is `captured`, and which must prove themselves."""

    def capture(stream, step, rewind):
        rewind()
        step()
        return step

    monkeypatch.setattr(ThreadStream, "capture", capture)
    for module in (build, for_training):
        monkeypatch.setattr(module, "needs_proof", lambda compute: compute.backend != "reference")
        monkeypatch.setattr(module, "is_stacked", has_tuned_steps)
    monkeypatch.setattr(steps, "RACE_STEPS", 3)


@pytest.mark.parametrize("loss", ["ranking", own_loss])
def test_a_first_trial_takes_fused(as_on_a_gpu, monkeypatch, loss):
    monkeypatch.setattr(auto, "tries_several", lambda device: True)
    monkeypatch.setattr(isolation, "needs_child", lambda device: loss is own_loss)
    (variant, data), said = task(head="adapter", loss=loss), []
    arrays = data.pixels.numpy(), data.labels.numpy()
    compute, lanes = for_training.choose_on_gpu(Options(concurrency=3), CPU, variant, *arrays, 5, said.append)
    assert (compute.backend, lanes) == ("fused", 3)
    assert any("in turn" in line for line in said)


def test_the_proof_catches_a_stack_that_loses_a_gradient(as_on_a_gpu, monkeypatch):
    def adam(parameters, gradients, *more):
        gradients[: 24 * 512] = 0
        sound(parameters, gradients, *more)

    sound, (variant, data) = stack.adam_step, task(head="adapter")
    monkeypatch.setattr(stack, "adam_step", adam)
    with pytest.raises(FaultyPathError, match=r"visual\.0\.weight"):
        build.build_lanes(variant, Compute(CPU, "fused", "fp32", 1), data, 2, print)


def test_a_stack_resumes_jobs_that_are_at_different_epochs(
    as_on_a_gpu, no_report, tiny, tmp_path, monkeypatch
):
    np.save(tmp_path / "f.npy", np.random.default_rng(0).standard_normal((len(read_csv(tiny.frames)), 24)))
    changes = {
        "backbone": tmp_path / "f.npy",
        "epochs": 4,
        "replicates": 5,
        "concurrency": 3,
        "checkpoint_every": 0,
    }
    tiny.train(tmp_path / "whole", **changes)

    def stop(archive, job, state, history):
        if job.replicate == 1 and len(history) == 3:
            raise KeyboardInterrupt
        if job.replicate:
            save(archive, job, state, history)

    save = Archive.checkpoint
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Archive, "checkpoint", stop)
        tiny.train(tmp_path / "run", **changes)
    assert (tmp_path / "run/phrases-zscore/01/checkpoint.safetensors").exists()
    tiny.train(tmp_path / "run", **changes)
    assert numbers_of(tmp_path / "run") == numbers_of(tmp_path / "whole")


@pytest.mark.parametrize("stacked", [False, True])
def test_heads_that_are_asked_to_stop_go_on_to_the_same_bits(
    no_report, tiny, tmp_path, monkeypatch, request, stacked
):
    """The C++ lane saves within its epoch; a stack, whose epoch is one turn, at the end."""
    if stacked:
        request.getfixturevalue("as_on_a_gpu")
    monkeypatch.setattr("endoshot.engine.lanes.features.FRAMES_A_TURN", 16)
    np.save(tmp_path / "f.npy", np.random.default_rng(0).standard_normal((len(read_csv(tiny.frames)), 24)))
    changes = {
        "backbone": tmp_path / "f.npy",
        "epochs": 4,
        "replicates": 3,
        "concurrency": 2 if stacked else 1,
    }
    tiny.train(tmp_path / "whole", **changes)
    step, turns = Progress.step, itertools.count(1)

    def stop(progress, job, steps):
        step(progress, job, steps)
        if next(turns) == 5:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.3)  # for the main thread to hear of it

    before = signal.signal(signal.SIGTERM, lambda number, frame: None)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, before))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Progress, "step", stop)
        tiny.train(tmp_path / "run", **changes)
    kept = [one.kept for one in endoshot.status(tmp_path / "run")]
    assert kept[2] == (0, 0) and (kept[0][0] > 0 == kept[0][1] if stacked else kept[0] == (1, 4))
    tiny.train(tmp_path / "run", **changes)
    assert numbers_of(tmp_path / "run") == numbers_of(tmp_path / "whole")
