"""Public calls take a path as str or Path, and NumPy's numbers."""

import json
import os
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch

import endoshot
from endoshot import Options, Settings
from endoshot.engine.cli import main
from endoshot.engine.inference.scoring.ensemble import Ensemble


def test_settings_hold_pythons_own_types():
    given = Settings(epochs=np.int64(3), margin=np.float32(0.3), lr=np.float64(0.01), init=Path("a.pt"))
    assert json.dumps(asdict(given)) == json.dumps(asdict(Settings(epochs=3, lr=0.01, init="a.pt")))
    options = Options(threads=np.uint8(2), root=Path("data"), tensorboard=np.True_, device=np.str_("cpu"))
    assert repr(options) == repr(Options(threads=2, root="data", tensorboard=True, device="cpu"))


@pytest.mark.parametrize("epochs", [np.float32(2.5), np.True_, np.array([2]), np.int64(0)], ids=repr)
def test_a_wrong_numpy_value_is_still_refused(epochs):
    with pytest.raises(endoshot.InputError, match="--epochs must be a whole number"):
        Settings(epochs=epochs)


@pytest.mark.parametrize("kind", [str, Path])
def test_every_call_takes_either_kind_of_path(tiny, tmp_path, kind, no_figures):
    frames, classes, out = kind(tiny.frames), kind(tiny.classes), kind(tmp_path / "run")
    assert endoshot.check(frames, classes, kind(tiny.folder)).splits["test"].used == 21
    (tmp_path / "v.toml").write_text("[variants.wide]\nmargin = 0.5\n")
    base = tiny.settings(epochs=np.int32(1), phrase_encoder=kind(tiny.vectors), seed=np.uint64(3))
    variants = endoshot.read_variants(kind(tmp_path / "v.toml"), base)
    options = tiny.options(replicates=np.int64(1), root=kind(tiny.folder))
    run = endoshot.study(frames, classes, out, variants, options)
    assert endoshot.open_run(out).record.variants["wide"].settings == variants["wide"]
    assert endoshot.status(out)[0].state == "done"
    assert run.owns(kind(endoshot.write_report(out)))
    assert (
        json.dumps(endoshot.export(out, kind(tmp_path / "m.safetensors"), None, np.int64(0))) == '["wide", 0]'
    )

    images = np.array([kind(path) for path in sorted(tiny.folder.glob("images/test*"))])
    more = {"classes": classes, "encoder": kind(tiny.vectors), "replicate": np.int8(0), "every": np.int64(2)}
    endoshot.predict(out, images, **more).write(scores := kind(tmp_path / "scores.csv"))
    want = run.outcomes("wide")[0].metrics["seen"]["auroc"]
    assert endoshot.score(scores, frames, classes, kind(tiny.folder))["seen", "auroc"] == pytest.approx(want)


def test_an_import_takes_text_paths_and_numpy_video_numbers(tmp_path):
    (tmp_path / "source").mkdir()
    for video in (1, 2, 3):
        (tmp_path / "source" / f"video{video:02}-tool.txt").write_text("Frame\tGrasper\tHook\n0\t1\t0\n")
        (tmp_path / "source" / f"video{video:02}").mkdir()
        (tmp_path / "source" / f"video{video:02}" / "000000.png").touch()
    lists = {"train": np.array([3]), "val": [np.int64(1)], "test": ["video02"]}
    paths = os.fspath(tmp_path / "source"), os.fspath(tmp_path / "frames.csv")
    more = {"numbering": "from-0", "seed": np.int64(1), "video_offset": np.int64(0)}
    assert endoshot.import_dataset("cholec80", *paths, lists=lists, **more).frames.splits.tolist() == [
        "val",
        "test",
        "train",
    ]


def test_predict_runs_on_the_threads_that_it_is_given(tiny, tmp_path, no_report, monkeypatch, capsys):
    run, used, score = tiny.train(tmp_path / "run", epochs=1, replicates=1), [], Ensemble.score

    def watched(ensemble, frames):
        used.append((ensemble.lanes[0].compute.threads, torch.get_num_threads()))
        return score(ensemble, frames)

    monkeypatch.setattr(Ensemble, "score", watched)
    words = ["predict", run.folder, tiny.folder / "images" / "test00.png", "--out", tmp_path / "scores.csv"]
    assert main([*map(str, words), "--threads", "3"]) == 0
    assert used == [(3, 3)]
    assert "threads 3" in capsys.readouterr().err
