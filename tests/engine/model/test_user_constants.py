"""What a user's code computes with, beside its source and its own weights."""

import copy
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import endoshot
from endoshot import InputError
from endoshot.engine.model.heads import Widths
from endoshot.engine.model.user_code import find_criterion, find_head
from endoshot.loaders.user_code.probe import probe_of, same_probe

pytestmark = pytest.mark.usefixtures("no_report")
VARIANT, OTHER = "phrases-zscore", "gives other numbers than in training"
SOURCE = """
import numpy, random, torch

MIX = torch.tensor({constant}, dtype=torch.float32).view(10, 10)

class Head(torch.nn.Module):
    def __init__(self, features, vectors):
        super().__init__()
        self.image = torch.nn.Sequential(torch.nn.BatchNorm1d(features), torch.nn.Linear(features, vectors))
        self.gate = torch.nn.Parameter(torch.zeros(()))
        {keep}

    def forward(self, features, vectors):
        return self.image(features + self.gate * features @ {mix}), vectors

def loss(scores, truth):
    return (MIX[0, : scores.shape[1]].abs() * (scores - truth).square()).mean()
"""
GLOBAL = ["torch.randn(100).tolist()", "numpy.random.randn(100)", "[random.random() for _ in range(100)]"]
FROM_FILE = "numpy.load('mix.npy')"


def start_anew():
    sys.modules.pop("mine", None)
    torch.rand(1), np.random.rand(), random.random()


def save_mix(seed):
    np.save("mix.npy", np.random.default_rng(seed).normal(size=100))
    start_anew()


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_mix(0)
    yield lambda constant, keep="", mix="MIX": Path("mine.py").write_text(SOURCE.format(**locals()))
    start_anew()


@pytest.fixture
def features(tiny):
    return tiny.random_features(10)


def assert_predicts_as_trained(run, features):
    predicted = endoshot.predict(run.folder, features, replicate=0).mean[-21:]
    np.testing.assert_allclose(predicted, run.scores(VARIANT, 0), atol=1e-5)


@pytest.mark.parametrize("constant", GLOBAL)
def test_a_constant_that_is_drawn_on_import_is_the_same_each_time(tiny, features, write, constant):
    write(constant)
    run = tiny.train("run", backbone=features, head="mine:Head", replicates=1)
    start_anew()
    assert_predicts_as_trained(run, features)


@pytest.mark.parametrize("constant", [FROM_FILE, "numpy.random.default_rng().normal(size=100)"])
def test_a_head_with_another_constant_neither_predicts_nor_resumes(tiny, features, write, constant):
    write(constant)
    asked = {"backbone": features, "head": "mine:Head"}
    tiny.train("run", replicates=1, **asked)
    save_mix(1)
    for use in (
        lambda: endoshot.predict("run", features),
        lambda: tiny.train("run", **asked),
        lambda: tiny.train("run", normalize="raw", **asked),
    ):
        with pytest.raises(InputError, match=f"--head mine:Head {OTHER}"):
            use()


def test_a_loss_with_another_constant_predicts_and_resumes_once_that_is_restored(tiny, features, write):
    write(FROM_FILE)
    asked = {"backbone": features, "loss": "mine:loss"}
    run = tiny.train("run", replicates=1, **asked)
    save_mix(1)
    assert_predicts_as_trained(run, features)
    for normalize in ("zscore", "raw"):  # nor is a variant added
        with pytest.raises(InputError, match=f"--loss mine:loss {OTHER}"):
            tiny.train("run", normalize=normalize, **asked)
    save_mix(0)
    assert tiny.train("run", normalize="raw", **asked).finished("phrases-raw") == [0, 1]
    assert tiny.train("run", **asked).finished(VARIANT) == [0, 1]


def test_a_constant_in_a_buffer_comes_from_the_run(tiny, features, write):
    write(FROM_FILE, "self.register_buffer('mix', MIX.clone())", "self.mix")
    run = tiny.train("run", backbone=features, head="mine:Head", replicates=1)
    save_mix(1)
    assert_predicts_as_trained(run, features)


def test_a_probe_changes_no_constant_that_the_head_shares(tiny, features, write):
    write(FROM_FILE, "self.register_buffer('mix', MIX)", "self.mix")
    find_head("mine:Head").probe(Widths(10, 24), 7)
    np.testing.assert_allclose(sys.modules["mine"].MIX.flatten(), np.load("mix.npy"), rtol=1e-6)


def test_a_head_that_fails_on_noise_still_trains(tiny, features, write):
    write(FROM_FILE, "self.register_buffer('mix', torch.eye(10))", "torch.linalg.cholesky(self.mix)")
    assert_predicts_as_trained(tiny.train("run", backbone=features, head="mine:Head", replicates=1), features)


def test_a_run_without_probes_predicts_and_is_guarded_once_it_is_resumed(tiny, features, write):
    write(FROM_FILE)
    asked = {"backbone": features, "head": "mine:Head", "replicates": 1}
    run = tiny.train("run", **asked)
    run.record.variants[VARIANT].probes.clear()
    run.save()
    assert_predicts_as_trained(run, features)
    tiny.train("run", **asked)
    save_mix(1)
    with pytest.raises(InputError, match=OTHER):
        endoshot.predict("run", features)


class Around(torch.nn.Module):
    def __init__(self, part):
        super().__init__()
        self.part, self.out = part, torch.nn.Linear(10, 24)

    def forward(self, features, vectors):
        return self.out(self.part(features)), vectors


@pytest.mark.parametrize("shared", ["all", "learned", "frozen"])
def test_a_module_that_replicates_would_share_is_refused_and_left_as_it_was(tiny, features, tmp_path, shared):
    whole = Around(part := torch.nn.Linear(10, 10).requires_grad_(shared != "frozen"))
    weight = part.weight.clone()
    with pytest.raises(InputError, match="two calls give the same module"):
        tiny.train(
            tmp_path / "run", backbone=features, head=lambda *_: whole if shared == "all" else Around(part)
        )
    assert torch.equal(part.weight, weight)


@pytest.mark.parametrize(
    ("part", "take"), [(torch.nn.ReLU(), lambda x: x), (torch.nn.Linear(10, 10), copy.deepcopy)]
)
def test_a_copy_or_a_part_without_weights_may_be_given(tiny, features, tmp_path, part, take):
    asked = {"backbone": features, "head": lambda *_: Around(take(part))}
    one, two = (tiny.train(tmp_path / str(lanes), concurrency=lanes, **asked) for lanes in (1, 2))
    np.testing.assert_array_equal(one.scores(VARIANT, 0), two.scores(VARIANT, 0))


@pytest.mark.parametrize("hold", [lambda weight: weight, lambda weight: weight.T], ids=["itself", "a view"])
def test_a_parameter_that_training_would_not_reach_is_refused(tiny, features, tmp_path, hold):
    def head(*_):
        held = hold(weight := torch.nn.Parameter(torch.eye(10)))
        module = Around(lambda frames: frames @ held)
        module.mix = weight
        return module

    with pytest.raises(InputError, match=r"reaches head\.mix through a list"):
        tiny.train(tmp_path / "run", backbone=features, head=head)


def test_a_gradient_hook_that_would_be_lost_is_refused(tiny, features, tmp_path):
    def head(*_):
        module = Around(torch.nn.ReLU())
        module.out.bias.register_hook(torch.zeros_like)
        return module

    with pytest.raises(InputError, match=r"the hook on head\.out\.bias would never run"):
        tiny.train(tmp_path / "run", backbone=features, head=head)


def test_probes_stay_as_stored_runs_have_them(write):
    write("numpy.linspace(-1, 2, 100)")
    head, loss = find_head("mine:Head").probe(Widths(10, 24), 7), find_criterion("mine:loss").probe(4, 3)
    np.testing.assert_allclose(
        [*head[:3], *loss[:3]], [0.2274, 2.6715, 0.4754, -0.8441, -0.2888, -0.4272], atol=1e-3
    )


def test_a_probe_bears_rounding_and_a_large_output_hides_no_small_one():
    large, small = torch.randn(2, 500, generator=torch.Generator().manual_seed(0)) * torch.tensor(
        [[1e3], [1]]
    )
    recorded = probe_of([large, small])
    assert same_probe(recorded, probe_of([large.bfloat16(), small.bfloat16()]))
    assert not same_probe(recorded, probe_of([large, small * 1.05]))
    assert not same_probe(recorded, probe_of([large]))
