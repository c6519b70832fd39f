from dataclasses import replace

import numpy as np
import pytest

import endoshot
from endoshot.engine.cli import main
from endoshot.engine.plan.designs import resolve_designs
from endoshot.engine.synthetic import CONTROL_CLASSES, draw_control
from endoshot.engine.synthetic.parts import SHAFTS, TIPS
from endoshot.engine.train.demos import CONTROL, DEMO


def mean_auroc(run, variant, group):
    return np.mean([outcome.metrics[group]["auroc"] for outcome in run.outcomes(variant).values()])


def test_the_demo_learns_its_seen_classes_and_ends_on_a_report(tmp_path, capsys):
    """With random class vectors in the encoders' place, so that it needs no network."""
    vectors, out = str(tmp_path / "vectors.npy"), tmp_path / "demo"
    np.save(vectors, np.random.default_rng(0).standard_normal((8, 32)))
    encoders = ["--label-encoder", vectors, "--phrase-encoder", vectors]
    assert main(["demo", "--out", str(out), "--replicates", "1", "--epochs", "10", *encoders]) == 0
    assert str(out / "report.html") in capsys.readouterr().out
    assert "synthetic" in (out / "report.html").read_text()
    for variant in ("labels-raw", "phrases-zscore"):
        assert mean_auroc(endoshot.open_run(out), variant, "seen") > 0.85


def test_the_demo_leaves_another_run_alone(tiny, tmp_path, no_report):
    tiny.train(tmp_path / "run", replicates=1, epochs=1)
    assert main(["demo", "--out", str(tmp_path / "run")]) == 2
    assert not (tmp_path / "run" / "synthetic-demo").exists()


@pytest.mark.parametrize("own", [DEMO, CONTROL], ids=["demo", "control"])
def test_a_pretrained_backbone_brings_its_size_unless_one_is_given(models, own):
    pretrained = replace(own, backbone=str(models.vit))
    asked = {"built-in": own, "pretrained": pretrained, "given": replace(pretrained, image_size=64)}
    assert [one.image_size for one in resolve_designs(asked, None)[0].values()] == [64, 32, 64]


def test_a_small_control_transfers_with_true_class_vectors_only(tmp_path, no_report):
    """Each vector marks its class's two parts, in the encoder's place, so that it needs no network."""
    marks = [[part in (one.shaft, one.tip) for part in (*SHAFTS, *TIPS)] for one in CONTROL_CLASSES]
    np.save(vectors := tmp_path / "vectors.npy", np.array(marks, np.float32))
    draw_control(tmp_path / "control/synthetic-control", scale=0.2)
    settings = endoshot.Settings(
        backbone="densenet21", image_size=32, epochs=6, lr=1e-3, phrase_encoder=vectors
    )
    options = endoshot.Options(replicates=1, threads=1, device="cpu", precision="fp32")
    run = endoshot.control(tmp_path / "control", settings, options)
    assert mean_auroc(run, "true-sentences", "s2") > 0.78
    assert mean_auroc(run, "shuffled-sentences", "s2") < 0.65
    assert mean_auroc(run, "shuffled-sentences", "seen") > 0.78


@pytest.mark.slow
def test_the_control_transfers_with_true_sentences_only(tmp_path):
    run = endoshot.control(tmp_path / "control", options=endoshot.Options(replicates=2))
    assert mean_auroc(run, "true-sentences", "s2") > 0.75
    assert mean_auroc(run, "shuffled-sentences", "s2") < 0.7
