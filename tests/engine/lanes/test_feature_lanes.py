"""Every kind of lane on stored features against the reference. Without a GPU, the stack runs on the CPU."""

import itertools
import os
import pickle
import signal
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.numpy import load_file
from simulated_cuda import simulated_cuda
from tiny import numbers_of, read_csv, read_matrix

import endoshot
from endoshot import Settings
from endoshot.engine.configure import build
from endoshot.engine.device.machine import Compute
from endoshot.engine.errors import FaultyPathError
from endoshot.engine.lanes import stack
from endoshot.engine.lanes.device_data import download, place_data
from endoshot.engine.lanes.dry_run import random_task
from endoshot.engine.lanes.features import NativeLane
from endoshot.engine.lanes.kinds import make_lane
from endoshot.engine.lanes.streams import Yield, interleave
from endoshot.engine.model.criteria import CRITERIA, Criterion
from endoshot.engine.model.design import design_of
from endoshot.engine.model.heads import HEADS, Head, PaperHeads
from endoshot.engine.plan.jobs import Job
from endoshot.engine.plan.sampling import training_plan
from endoshot.engine.settings import HEAD_CHOICES, LOSS_CHOICES, HeadChoice
from endoshot.engine.train.progress import Progress
from endoshot.engine.train.writer import ReplicateWriter
from endoshot.engine.verify import steps
from endoshot.kernels.compare import relative_error
from endoshot.loaders.pretrained import Pretrained

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
DEVICES = [CPU, pytest.param(CUDA, marks=pytest.mark.gpu)]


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
        into |= download(
            {"losses": lane.buffers.loss_sums, "scores": lane.scores(9), "step": lane.buffers.step}
        )
        yield Yield.DRAIN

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


def hinge_loss(scores, truth, margin):
    return (margin - torch.where(truth.bool(), scores, -scores)).relu().mean()


def tanh_layers(tensors, side, x):
    for place in (0, 2, 4):
        x = F.linear(
            x.tanh() if place else x, tensors[f"{side}.{place}.weight"], tensors[f"{side}.{place}.bias"]
        )
    return x


class TanhHeads(PaperHeads):
    """The MLP's tensors under the MLP's names, with another activation."""

    def embed(self, tensors, features, vectors):
        return tanh_layers(tensors, "visual", features), tanh_layers(tensors, "semantic", vectors)


class Bilinear(Head):
    """Its score is no cosine."""

    def shapes(self, widths):
        return {"visual.weight": (widths.vectors, widths.features), "visual.bias": (widths.vectors,)}, {}

    def scores(self, tensors, features, vectors):
        return F.linear(features, tensors["visual.weight"], tensors["visual.bias"]) @ vectors.T


ADDED = [{"loss": "hinge"}, {"head": "tanh"}, {"head": "bilinear"}]


@pytest.fixture
def added(monkeypatch):
    """New built-in choices, each with a row in the settings and one beside its formula."""
    monkeypatch.setitem(LOSS_CHOICES, "hinge", "Hinge loss")
    monkeypatch.setitem(CRITERIA, "hinge", Criterion("hinge", hinge_loss))
    monkeypatch.setitem(HEAD_CHOICES, "tanh", HeadChoice(takes_split=True))
    monkeypatch.setitem(HEADS, "tanh", TanhHeads("tanh"))
    monkeypatch.setitem(HEAD_CHOICES, "bilinear", HeadChoice())
    monkeypatch.setitem(HEADS, "bilinear", Bilinear("bilinear"))


@pytest.mark.parametrize("changes", ADDED, ids=str)
def test_an_added_head_or_loss_trains_by_its_own_formula(added, changes):
    (variant, data), compute = task(**changes), Compute(CPU, "fused", "fp32", 1)
    for lane in (
        make_lane(variant.shape, compute, data),
        *stack.stacked_lanes(variant.shape, compute, data, 1),
    ):
        [seen] = train([lane], [Job(variant, 1)])
        assert_as_the_reference(seen, Job(variant, 1))
    paper = task()[0]
    [other] = train([make_lane(paper.shape, compute, data)], [Job(paper, 1)])
    assert relative_error(seen["scores"], other["scores"]) > 0.1


def test_a_head_whose_score_is_no_cosine_trains_and_predicts(added, no_report, tiny, tmp_path):
    rows, file = read_csv(tiny.frames), tiny.random_features(12)
    features = np.load(file)
    run = tiny.train(tmp_path / "run", backbone=file, head="bilinear", loss="hinge", replicates=1)
    files, tested = run.replicate("phrases-zscore", 0), [row["split"] == "test" for row in rows]
    kept = load_file(files.weights)
    by_hand = (features @ kept["visual.weight"].T + kept["visual.bias"]) @ kept["class_vectors"].T
    np.testing.assert_allclose(endoshot.predict(run.folder, file).mean, by_hand, atol=1e-5)
    np.testing.assert_allclose(read_matrix(files.scores), by_hand[tested], atol=1e-5)
    assert {(epoch.alignment, epoch.consistency) for epoch in files.history()} == {(0, 0)}
    with pytest.raises(endoshot.InputError, match="--optimizer split needs"):
        Settings(head="bilinear", optimizer="split")


@pytest.mark.parametrize("loss", ["ranking", "bce", "asl"])
@pytest.mark.parametrize("head", ["mlp", "adapter"])
def test_the_heads_and_losses_that_name_the_native_step_get_it(head, loss):
    variant, data = task(head=head, loss=loss)
    assert isinstance(make_lane(variant.shape, Compute(CPU, "fused", "fp32", 1), data), NativeLane)


def test_the_settings_offer_the_heads_and_losses_that_there_are():
    assert (list(HEAD_CHOICES), list(LOSS_CHOICES)) == (list(HEADS), list(CRITERIA))


def test_a_flip_reads_the_second_half_of_the_store():
    variant, data = task()
    lane = make_lane(variant.shape, Compute(CPU, "fused", "fp32", 1), data)
    plan = np.array([[[3, 0, 0, 9, 9, 0], [3, 0, 0, 9, 9, 1]]])
    assert lane.store_rows(plan).tolist() == [[3, len(data.pixels) // 2 + 3]]


def test_a_shape_reaches_a_child_process_whole():
    shape = task(head="adapter", loss="bce")[0].shape
    assert pickle.loads(pickle.dumps(shape)) == shape


@pytest.mark.simulated_cuda
def test_the_self_check_catches_a_stack_that_loses_a_gradient(monkeypatch):
    def adam(parameters, gradients, *more):
        gradients[:, : 24 * 512].zero_()
        original(parameters, gradients, *more)

    original = stack.adam_step
    monkeypatch.setattr(stack, "adam_step", adam)
    with pytest.raises(FaultyPathError, match=r"visual\.0\.weight"), simulated_cuda():
        variant, data = task(CUDA, head="adapter")
        build.build_lanes(variant, Compute(CUDA, "fused", "fp32", 1), data, 2)


@pytest.mark.simulated_cuda
def test_a_stack_resumes_jobs_that_are_at_different_epochs(no_report, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "RACE_STEPS", 2)
    changes = {
        "backbone": tiny.random_features(24),
        "epochs": 4,
        "replicates": 5,
        "concurrency": 3,
        "checkpoint_every": 0,
        "device": "cuda",
    }

    def stop(archive, job, state, history):
        if job.replicate == 1 and len(history) == 3:
            raise KeyboardInterrupt
        if job.replicate:
            save(archive, job, state, history)

    save = ReplicateWriter.checkpoint
    with simulated_cuda():
        tiny.train(tmp_path / "whole", **changes)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(ReplicateWriter, "checkpoint", stop)
            tiny.train(tmp_path / "run", **changes)
        assert (tmp_path / "run/phrases-zscore/01/checkpoint.safetensors").exists()
        tiny.train(tmp_path / "run", **changes)
    assert numbers_of(tmp_path / "run") == numbers_of(tmp_path / "whole")


def test_heads_that_are_asked_to_stop_go_on_to_the_same_bits(no_report, tiny, tmp_path, monkeypatch, request):
    """The C++ lane saves within its epoch."""
    monkeypatch.setattr("endoshot.engine.lanes.features.FRAMES_A_TURN", 16)
    changes = {"backbone": tiny.random_features(24), "epochs": 4, "replicates": 3, "concurrency": 1}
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
    assert kept[2] == (0, 0) and kept[0] == (1, 4)
    tiny.train(tmp_path / "run", **changes)
    assert numbers_of(tmp_path / "run") == numbers_of(tmp_path / "whole")
