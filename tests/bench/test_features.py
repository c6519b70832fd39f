import csv
import os
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from unittest import mock

import pytest

from endoshot.bench import features
from endoshot.bench.cases.pictures import SMALL, write_pictures
from endoshot.bench.setup import Setup
from endoshot.bench.timing import worker
from endoshot.bench.timing.harness import Process
from endoshot.bench.timing.results import WrongResultError
from endoshot.engine.backbones import embedder, extractor
from endoshot.engine.cli import main

QUICK = Setup(quick=True, device="cpu", precision="fp32")


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    for module in ("features", "timing.ceiling"):
        monkeypatch.setattr(f"endoshot.bench.{module}.usable_cores", lambda: 1)


@pytest.fixture(scope="module")
def task(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    return features.make_task("tiny", str(models.siglip), folder, write_pictures(folder, ".jpg", SMALL, 32))


@pytest.fixture(scope="module")
def process():
    """For the runtimes, as in the benchmark: with them loaded here, a later test crashed pytest."""
    with mock.patch.dict(os.environ, features.NO_TELEMETRY):
        started = Process()
    with started:
        yield started


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(name, precision, marks=[pytest.mark.slow] if name == "torch.compile" else [])
        for name, precisions in features.PRECISIONS.items()
        for precision in precisions
    ],
)
def test_every_candidate_gives_the_features_of_eager_fp32(name, precision, task, process):
    if not all(map(find_spec, features.PACKAGES.get(name, ()))):
        pytest.skip("needs the extra `bench`")
    prepare = partial(features._prepare, name, precision, QUICK, task)
    if name in ("endoshot", "eager"):
        [[measurement]] = prepare()
    else:
        [measurement] = process.call(worker.prepare, prepare)
    assert measurement.work == 32 and measurement.cosine > 0.999


def test_other_features_are_not_timed(task):
    with pytest.raises(WrongResultError):
        next(features._prepare("eager", "fp32", QUICK, task._replace(want=task.want[:, ::-1].copy())))


def test_every_repetition_computes_all_features_with_a_model_loaded_once(task, monkeypatch):
    loads, frames = [], []

    def load(*arguments):
        loads.append(embedder.CpuEmbedder(*arguments))
        return lambda batch: frames.append(len(batch)) or loads[0](batch)

    monkeypatch.setattr(extractor, "CpuEmbedder", load)
    monkeypatch.setattr(features, "working_decoder", lambda *arguments: "pillow")
    for [measurement] in features._prepare("endoshot", "fp32", QUICK, task):
        measurement.repeat()
    assert (len(loads), sum(frames)) == (1, 2 * 32)


def test_operations_agree_with_a_count_by_hand(models, task, tmp_path):
    patches, tokens, width, hidden = 16, 17, 24, 16
    layer = tokens * (4 * width * width + 2 * width * hidden + 2 * tokens * width)
    products = patches * 8 * 8 * 3 * width + layer + width * width  # the last is the pooler's
    assert features.make_task("vit", str(models.vit), tmp_path, task.paths).operations == 32 * 2 * products


def test_a_missing_peer_and_a_missing_model_are_skipped_with_the_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(features, "find_spec", lambda package: None)
    monkeypatch.setattr(features, "HD", SMALL)
    monkeypatch.setitem(features.MODELS, "siglip", str(tmp_path / "absent"))
    results = features.run(replace(QUICK, quick=False, only=("siglip", "openvino")), tmp_path)
    peer, model = results.notes[1:]
    assert not results.measurements and "Skipped openvino: onnx is not installed" in peer
    assert model.startswith("Skipped siglip") and "no such model folder" in model


def test_the_command_shows_the_ratio_the_share_and_the_cosine(tmp_path, monkeypatch):
    monkeypatch.setattr(features, "PRECISIONS", dict.fromkeys(("endoshot", "eager"), ("fp32",)))
    assert main(["bench", "features", "--quick", "--device", "cpu", "--out", str(tmp_path)]) == 0
    ours, eager = csv.DictReader((tmp_path / "features.csv").read_text().splitlines())
    assert float(ours["ratio_to_eager"]) == pytest.approx(float(ours["median"]) / float(eager["median"]))
    assert float(ours["share_of_ceiling"]) > 0 and float(ours["least_cosine"]) > 0.999
