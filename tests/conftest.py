import contextlib
import gc
import io
import os
import pickle
from pathlib import Path

import pytest
import torch
from emulator.process import Emulator, start_process
from hypothesis import settings
from tiny import make_tiny
from tiny_models import TinyModels

from endoshot.engine.backbones import DENSENETS
from endoshot.loaders.common.log import diverted

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when a kernel is defined
torch.backends.cudnn.allow_tf32 = False

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_runtest_logfinish():
    """Every run calls the collector, which would take half a second each time to walk the imported libraries."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    """Or Triton 3.9 would list what is frozen as leaked."""
    gc.unfreeze()


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Every test starts with empty caches of its own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("ENDOSHOT_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True)
def no_amx(monkeypatch):
    """With AMX, a timing would choose the back end, and the tests would differ between processors."""
    monkeypatch.setattr("endoshot.engine.configure.for_training.has_amx", lambda: False)


@pytest.fixture(scope="session")
def triton_device():
    """Where Triton kernels run: on the GPU if there is one, or else under the interpreter."""
    if not HAS_GPU:
        keep_masks_boolean(pytest.importorskip("triton.runtime.interpreter").InterpreterBuilder)
    return torch.device("cuda" if HAS_GPU else "cpu")


def keep_masks_boolean(builder):
    """The interpreter broadcasts a comparison of scalars as integers, and in Triton 3.9 its own loads refuse those."""
    splat = builder.create_splat

    def create_splat(self, block, scalar):
        spread = splat(self, block, scalar)
        if scalar.data.dtype == bool:
            spread.data = spread.data.astype(bool)
        return spread

    builder.create_splat = create_splat


@pytest.fixture(scope="session")
def emulator_process(tmp_path_factory):
    pytest.importorskip("triton")
    with start_process(tmp_path_factory.mktemp("libcuda")) as process:
        yield process


@pytest.fixture(params=[80, 90, 120], ids="sm_{}".format)
def emulator(request, emulator_process):
    """Runs compiled Triton kernels on the CPU, for an A100, an H100 and an RTX 50. See tests/emulator."""
    return Emulator(emulator_process, request.param)


@pytest.fixture(scope="session")
def reads_old_format():
    """Whether torch still reads its format from before 1.6 without running code. 2.14 does, and 2.16 does not."""
    torch.save({}, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    with contextlib.suppress(pickle.UnpicklingError):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True) == {}
    return False


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the real sample files beside the checkout")
    return folder


@pytest.fixture
def heard():
    """The lines that are logged during the test."""
    lines = []
    with diverted(lines.append):
        yield lines


@pytest.fixture
def tiny(tmp_path):
    return make_tiny(tmp_path / "data")


@pytest.fixture
def few_layers(monkeypatch):
    """In this process densenet21 has three layers: a pair and, after a transition, one by itself."""
    monkeypatch.setitem(DENSENETS, "densenet21", (2, 1))


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes most of a report's time."""
    monkeypatch.setattr("endoshot.engine.report.page.save_figure", lambda *arguments: b"unsaved")


@pytest.fixture
def no_report(monkeypatch):
    """Drawing the report takes longer than training a tiny run."""
    monkeypatch.setattr("endoshot.engine.report.page.write_page", lambda *arguments: None)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return TinyModels(tmp_path_factory.mktemp("models"))
