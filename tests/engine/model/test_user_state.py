"""State that a user's head or loss keeps, wherever it lies."""

import sys

import pytest

from endoshot import InputError
from endoshot.engine.model.heads import Widths
from endoshot.engine.model.user_code import find_criterion, find_head

SOURCE = """
import argparse, collections, dataclasses, functools, itertools, logging, random, types
import numpy as np, pandas, torch
import other

{kept}

def act(x):
    global n
    {action}

def loss(scores, truth):
    act(scores)
    return (scores - truth).square().mean()

class Head(torch.nn.Module):
    def __init__(self, features, vectors):
        super().__init__()
        self.image = torch.nn.Sequential(torch.nn.BatchNorm1d(features), torch.nn.Linear(features, vectors))

    def forward(self, features, vectors):
        act(mapped := self.image(features))
        self.last = mapped
        return mapped, vectors
"""
STATE = {
    "a global": ("n = 0", "n += 1"),
    "a float": ("n = 1.0", "n *= 0.999"),
    "a NumPy number": ("n = np.float32(0)", "n += 1"),
    "a list's item": ("n = [0]", "n[0] += 1"),
    "a dict's item": ("n = {'calls': {'all': 0}}", "n['calls']['all'] += 1"),
    "a namespace": ("n = types.SimpleNamespace(i=0)", "n.i += 1"),
    "parsed options": ("n = argparse.Namespace(i=0)", "n.i += 1"),
    "a class": ("class n: i = 0", "n.i += 1"),
    "a slot": ("@dataclasses.dataclass(slots=True)\nclass N: i: int\nn = N(0)", "n.i += 1"),
    "another module": ("", "other.i += 1"),
    "a function": ("def n(): pass\nn.i = 0", "n.i += 1"),
    "a default": ("def n(calls=[0]): calls[0] += 1", "n()"),
    "a decorator's closure": (
        "def counted(f, i=0):\n @functools.wraps(f)\n def g():\n  nonlocal i; i += 1\n return g\nn = counted(print)",
        "n()",
    ),
    "an iterator": ("n = itertools.count()", "next(n)"),
    "a tensor": ("n = torch.zeros(())", "n += 1"),
    "an array": ("n = np.zeros(3)", "n[1] += 1"),
    "a buffer": ("n = torch.nn.Module(); n.register_buffer('i', torch.zeros(1), False)", "n.i += 1"),
    "a queue of batches": ("n = collections.deque(maxlen=64)", "n.append(x.detach())"),
    "torch's generator": ("n = torch.Generator()", "torch.rand(1, generator=n)"),
    "NumPy's generator": ("n = np.random.default_rng(0)", "n.random()"),
    "NumPy's old generator": ("n = np.random.RandomState(0)", "n.rand()"),
    "Python's generator": ("n = random.Random(0)", "n.random()"),
}
NO_STATE = {
    "constants": ("n = [torch.ones(3), np.ones(3), float('nan'), 2j]; n.append(n)", "n"),
    "a constant made at first use": ("n = None", "n = torch.eye(3) if n is None else n"),
    "a cache": ("n = functools.cache(torch.eye)", "n(len(x))"),
    "the last input": ("n = {}", "n['last'] = x.detach()"),
    "unused generators": ("n = np.random.default_rng(), random.SystemRandom(), torch.Generator()", "n"),
    "a logger": ("n = logging.getLogger('mine')", "n.warning('%s', x.sum().item())"),
    "a DataFrame": ("n = pandas.DataFrame({'w': [1.0]})", "n['w'].sum()"),
}


@pytest.fixture(params=["head", "loss"])
def dry_run(request, tmp_path, monkeypatch):
    def run(kept, action):
        (tmp_path / "other.py").write_text("i = 0")
        (tmp_path / "mine.py").write_text(SOURCE.format(kept=kept, action=action))
        if request.param == "head":
            return find_head("mine:Head").check(Widths(10, 24), 4, 7)
        return find_criterion("mine:loss").check(4, 3)

    monkeypatch.chdir(tmp_path)
    yield run
    del sys.modules["mine"], sys.modules["other"]


@pytest.mark.parametrize("case", STATE)
def test_state_is_refused_before_it_has_any_effect(dry_run, case):
    with pytest.raises(InputError, match="keeps state"):
        dry_run(*STATE[case])


@pytest.mark.parametrize("case", NO_STATE)
def test_what_no_later_step_can_tell_apart_is_accepted(dry_run, case):
    assert dry_run(*NO_STATE[case]) is None
