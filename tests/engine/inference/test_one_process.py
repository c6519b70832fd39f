"""A notebook or a server: the caller's state, and what changes between calls, decide no score."""

import contextlib
import multiprocessing
import shutil

import matplotlib
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageSequence
from safetensors.torch import load_file, save
from tiny import CPU, numbers_of, shared_tiny

import endoshot
from endoshot import InputError, Settings
from endoshot.loaders.tables.data_frames import table_file

FRAMES = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with shared_tiny(tmp_path_factory) as (tiny, folder):
        return tiny.train(folder / "run", replicates=1, epochs=1).folder


@contextlib.contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("state", [torch.inference_mode, lambda: torch.autocast("cpu"), in_float64])
def test_the_caller_s_modes_change_no_number(tiny, models, tmp_path, monkeypatch, no_report, state):
    def numbers(name):
        monkeypatch.setenv("ENDOSHOT_CACHE", str(tmp_path / name / "cache"))
        frozen = Settings(backbone=models.siglip, head="adapter", epochs=1, batch_size=8)
        runs = [
            tiny.train(tmp_path / name / "dense", replicates=1, epochs=1),
            endoshot.train(tiny.frames, tiny.classes, tmp_path / name / "vit", frozen, tiny.options()),
        ]
        scores = [endoshot.load(one.folder, options=CPU).predict(FRAMES).mean.tolist() for one in runs]
        return numbers_of(tmp_path / name), scores

    with state():
        got = numbers("within")
    assert got == numbers("plain")


def test_an_iterator_may_reuse_one_picture(run, tmp_path):
    def camera():
        buffer = np.empty_like(FRAMES[0])
        for buffer[:] in FRAMES:
            yield buffer

    model, (first, *others) = endoshot.load(run, options=CPU), map(Image.fromarray, FRAMES)
    first.save(tmp_path / "pages.tif", save_all=True, append_images=others)
    with Image.open(tmp_path / "pages.tif") as pages:
        for frames in (camera(), ImageSequence.Iterator(pages)):
            np.testing.assert_array_equal(model.predict(frames).mean, model.predict(FRAMES).mean)


def test_a_model_outlasts_its_run_and_the_working_directory(run, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(run, tmp_path / "run").parent)
    Image.fromarray(FRAMES[0]).save("a.png")
    model = endoshot.load("run", options=CPU)
    prediction = model.predict("a.png", decide=False)
    monkeypatch.chdir("run")
    for taken in ("run.json", "../a.png"):
        with pytest.raises(InputError, match="is an input"):
            prediction.write(taken)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree("run")
    np.testing.assert_array_equal(model.thresholds, endoshot.load(run, options=CPU).thresholds)


def test_a_model_keeps_its_weights_when_their_file_is_overwritten(models, tmp_path):
    file = shutil.copytree(models.siglip, tmp_path / "siglip") / "model.safetensors"
    model = endoshot.load(file.parent, ["hook"], options=CPU)
    before = model.predict(FRAMES).mean
    file.write_bytes(save({name: -one for name, one in load_file(file).items()}, {"format": "pt"}))
    np.testing.assert_array_equal(model.predict(FRAMES).mean, before)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_model_that_has_scored_scores_in_a_forked_child(run):
    model = endoshot.load(run, options=CPU)
    before = model.predict(FRAMES).mean
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(model.predict(FRAMES).mean, before), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_the_caller_s_matplotlib_settings_change_no_picture(run, tmp_path):
    maps = endoshot.load(run, options=CPU).explain(FRAMES[0], "Hook")

    def pictures():
        maps.save(tmp_path / "why.png")
        return (tmp_path / "why.png").read_bytes(), endoshot.write_report(run).read_bytes()

    with matplotlib.rc_context({"figure.autolayout": True, "image.origin": "lower", "text.color": "white"}):
        got = pictures()
    assert got == pictures()


def test_labels_gathered_by_pandas_are_joined():
    rows = pd.DataFrame({"path": ["a", "a", "b"], "labels": ["Hook", "Bag", None]})
    table = rows.groupby("path")["labels"].unique().reset_index()
    assert table_file(table).read_text() == "path,labels\na,Hook|Bag\nb,\n"
