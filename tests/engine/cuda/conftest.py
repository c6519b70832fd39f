from contextlib import nullcontext
from functools import partial

import pytest
from simulated_cuda import simulated_cuda

from endoshot.engine.backbones.densenet import DenseNet
from endoshot.engine.verify import steps


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """These tests share one, so that each configuration has its dry run once."""
    monkeypatch.setenv("ENDOSHOT_CACHE", str(tmp_path_factory.getbasetemp() / "cuda-cache"))


@pytest.fixture
def short_checks(monkeypatch, no_report, few_layers):
    """The start-up checks all run, but over few steps and layers, and on the default tiles."""
    monkeypatch.setattr(steps, "RACE_STEPS", 2)
    monkeypatch.setattr(DenseNet, "tune", lambda backbone, operands: {})


@pytest.fixture(
    params=[
        pytest.param("simulated", marks=pytest.mark.simulated_cuda),
        pytest.param("card", marks=pytest.mark.gpu),
    ]
)
def cuda(request, no_report, monkeypatch):
    """`with cuda():` gives the simulated device, or leaves the real one in place."""
    # A back end that fails its dry run then ends the test with the cause, and no other one is compiled.
    monkeypatch.setattr("endoshot.engine.configure.auto.tries_several", lambda device: False)
    if request.param == "card":
        return nullcontext
    request.getfixturevalue("short_checks")
    return simulated_cuda


@pytest.fixture
def heads(tiny):
    """Trains heads on a file of random features, which a GPU stacks."""
    return partial(tiny.train, backbone=tiny.random_features(24))
