"""A run with `--head ridge --context video` as a model, behind a tiny frozen SigLIP."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from pictures import save_video
from PIL import Image
from safetensors.torch import load_file
from tiny import CPU, command, read_matrix, shared_tiny

import endoshot
from endoshot import InputError, Settings
from endoshot.engine.inference.scoring import scorer

VARIANT = "phrases-zscore"


@pytest.fixture(scope="module")
def solved(tmp_path_factory, models):
    with shared_tiny(tmp_path_factory) as (tiny, folder):
        settings = Settings(backbone=models.siglip, head="ridge", context="video", batch_size=4)
        return tiny, endoshot.train(tiny.frames, tiny.classes, folder / "run", settings, tiny.options())


@pytest.fixture
def model(solved):
    return endoshot.load(solved[1].folder, options=replace(CPU, root=solved[0].folder))


def test_predict_and_evaluate_give_the_scores_that_the_run_gave_its_test_videos(
    solved, model, tmp_path, monkeypatch, no_report
):
    monkeypatch.setattr(scorer, "CHUNK_BYTES", 1)  # so that a video spans several chunks
    run, table = solved[1], solved[1].folder / "test-frames.csv"
    each = np.stack([run.scores(VARIANT, i) for i in (0, 1)])
    got = model.predict(table)
    np.testing.assert_allclose(got.mean, each.mean(0), atol=1e-4)
    np.testing.assert_allclose(got.deviation, each.std(0, ddof=1), atol=1e-4)
    np.testing.assert_allclose(model.evaluate(table, tmp_path).scores(VARIANT, 1), each[1], atol=1e-4)
    assert np.abs(model.predict(table, context="none").mean - got.mean).max() > 0.1
    alone = model.evaluate(table, tmp_path, context="none").record.variants[VARIANT]
    assert "thresholds were chosen with --context video" in "".join(alone.warnings)


@pytest.mark.parametrize("shots", [0, 2])
def test_another_sentence_does_not_replace_what_frames_have_taught(
    tiny, models, tmp_path, capsys, no_report, shots
):
    settings = Settings(backbone=models.siglip, head="ridge", shots=shots, batch_size=4)
    run = endoshot.train(tiny.frames, tiny.classes, tmp_path / "run", settings, tiny.options())
    classes, options = pd.read_csv(tiny.classes), replace(CPU, root=tiny.folder)
    reworded, table = classes.assign(phrase="a " + classes.phrase), run.folder / "test-frames.csv"
    site = endoshot.evaluate(run.folder, table, tmp_path / "site", classes=reworded, options=options)
    is_new = (classes.group != "seen") & (shots == 0)
    changes = np.abs(site.scores(VARIANT, 1) - run.scores(VARIANT, 1)).max(0)
    assert (changes > 1e-4).tolist() == is_new.tolist()
    assert list(site.classes(VARIANT).phrases) == reworded.phrase.where(is_new, classes.phrase).tolist()
    assert "Leaving the sentence of Grasper, " in capsys.readouterr().err
    assert any("another sentence than in training" in one for one in site.record.notices) == is_new.any()


def test_context_goes_on_without_an_unreadable_video(tiny, models, tmp_path, no_report):
    (tiny.folder / "broken.mp4").write_bytes(b"no video")
    tiny.edit(lambda rows: [row.update(frame="") for row in rows])
    tiny.edit(lambda rows: rows[-1].update(path="broken.mp4", frame=3, video="broken"))
    settings = Settings(backbone=models.siglip, head="ridge", context="video", batch_size=4)
    run = endoshot.train(
        tiny.frames, tiny.classes, tmp_path / "run", settings, tiny.options(skip_unreadable=True)
    )
    assert len(run.record.skipped) == 1 and run.scores(VARIANT, 0).shape == (20, 7)


def test_thresholds_from_examples_are_said_to_lack_the_context(solved, tmp_path, capsys):
    images = [str(solved[0].folder / f"images/test0{i}.png") for i in range(4)]
    examples = pd.DataFrame({"path": images, "labels": ["stapler", "stapler", "", ""]})
    model, video = (
        endoshot.load(solved[1].folder, examples=examples, options=CPU),
        save_video(tmp_path / "a.mp4", 4),
    )
    for context, warnings in (("none", 0), ("video", 1)):
        model.predict(video, context=context)
        assert capsys.readouterr().err.count("chosen without context") == warnings


def test_a_video_has_its_own_context_and_an_image_has_none(solved, model, tmp_path, capsys):
    first, second = save_video(tmp_path / "a.mp4", 12, rate=1), save_video(tmp_path / "b.mp4", 7, rate=1)
    image = solved[0].folder / "images/test00.png"
    together = model.predict([first, image, second]).mean
    assert "Scoring 1 frame(s) without a video's context" in capsys.readouterr().err
    listed = pd.DataFrame({"path": str(second), "frame": range(7)})
    apart = [model.predict(first), model.predict(image, context="none"), model.predict(listed)]
    np.testing.assert_allclose(together, np.concatenate([one.mean for one in apart]), atol=1e-4)
    assert together[:12].std(0).max() < model.predict(first, context="none").mean.std(0).max() / 2
    with pytest.raises(InputError, match=r"row 2: .*'video' filled in, or give --context none"):
        model.predict(pd.DataFrame({"path": [str(image)]}))


def test_predict_says_which_decisions_validation_does_not_bear_out(solved, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("endoshot.engine.metrics.decisions.StandIns.doubt", "no better than chance")
    words = "predict", solved[1].folder, save_video(tmp_path / "a.mp4", 3), "--out", tmp_path / "scores.csv"
    words += "--segments", tmp_path / "segments.csv", "--threshold", "Irrigator=0", "--device", "cpu"
    assert command(*words) == 0
    printed, said = capsys.readouterr()
    assert "decisions on Bipolar, Scissors, SpecimenBag: no better than chance" in said
    doubted = [line.split()[0] for line in printed.splitlines() if "doubtful" in line]
    assert doubted == ["Bipolar", "Scissors", "SpecimenBag"]
    assert read_matrix(tmp_path / "scores.csv").shape == (3, 7)


def test_onnx_scores_each_frame_alone_and_says_so(solved, model, tmp_path, capsys):
    model.export(tmp_path / "model.onnx")
    assert "The file holds no context" in capsys.readouterr().err
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    notes, images = session.get_modelmeta().custom_metadata_map, sorted(solved[0].folder.glob("*/test*"))
    frames = np.stack([np.array(Image.open(path).resize((48, 48), Image.BILINEAR)) for path in images])
    want = model.predict(images, context="none")
    np.testing.assert_allclose(session.run(["scores"], {"frames": frames})[0], want.mean, atol=1e-4)
    assert notes["context"] == "none" and json.loads(notes["thresholds"]) == want.thresholds.tolist()


def test_the_manual_s_recipe_scores_a_safetensors_export(solved, tmp_path):
    endoshot.export(solved[1].folder, tmp_path / "model.safetensors", replicate=1)
    model, recipe = endoshot.load(solved[1].folder, replicate=1, options=CPU), {}
    [(_, want, features)] = model.score(model.gather(solved[0].folder / "images/test00.png"), "none")
    page = (Path(__file__).parents[3] / "docs" / "models.md").read_text()
    exec(page.split("```python\n")[1].split("```")[0], recipe)
    got = recipe["scores"](load_file(tmp_path / "model.safetensors"), torch.from_numpy(features), "ridge")
    np.testing.assert_allclose(got, want[0], atol=1e-4)
