import csv
import io
import json
import os
import re
import shutil
import threading
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from field_video import save_fields
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from tiny import NAMES, command, read_csv, read_matrix, shared_tiny, write_csv
from torch import nn
from torchvision.models import DenseNet

import endoshot
from endoshot.engine.inference.scoring import scorer
from endoshot.loaders.media import video

VARIANT = "phrases-zscore"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with shared_tiny(tmp_path_factory) as (tiny, folder):
        tiny.train(folder / "run", epochs=3, replicates=3)
    return tiny, endoshot.open_run((folder / "run").rename(folder / "moved"))


def held_out(tiny):
    return sorted((tiny.folder / "images").glob("test*"))


def test_predict_reproduces_the_scores_with_their_mean_and_spread(trained, tmp_path, monkeypatch):
    tiny, run = trained
    monkeypatch.setattr(scorer, "CHUNK_BYTES", 9 * 3 * 32 * 32)
    each = np.stack([run.scores(VARIANT, i) for i in range(3)])
    out, spread = tmp_path / "mean.csv", tmp_path / "spread.csv"
    assert command("predict", run.folder, *held_out(tiny), "--out", out, "--spread", spread) == 0
    np.testing.assert_allclose(read_matrix(out), each.mean(0), atol=1e-6)
    np.testing.assert_allclose(read_matrix(spread), each.std(0, ddof=1), atol=1e-6)
    for backend in ("fused", "reference"):
        options = endoshot.Options(backend=backend, device="cpu")
        one = endoshot.predict(run.folder, [tiny.folder], replicate=1, options=options)
        assert [source.path for source in one.sources[:21]] == held_out(tiny)
        np.testing.assert_allclose(one.mean[:21], each[1], atol=1e-5)


def test_a_model_keeps_its_replicates_while_the_run_goes_on(trained, tmp_path):
    tiny, run = trained
    folder = shutil.copytree(run.folder, tmp_path / "run")
    ended = (folder / VARIANT / "02").rename(tmp_path / "02")
    model, want = endoshot.load(folder), endoshot.predict(folder, held_out(tiny), decide=True)
    ended.rename(folder / VARIANT / "02")
    assert np.array_equal(model.thresholds, want.thresholds)
    assert not np.array_equal(endoshot.load(folder).thresholds, want.thresholds)


def test_a_video_scores_as_its_frames_do(trained, tmp_path):
    av = pytest.importorskip("av")
    tiny, run = trained
    with av.open(tmp_path / "clip.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25, width=56, height=42, pix_fmt="bgr0")
        for path in held_out(tiny):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(Image.open(path)), "rgb24")))
        container.mux(stream.encode())
    out = tmp_path / "scores.csv"
    assert (
        command("predict", run.folder, tmp_path / "clip.mkv", "--every", 5, "--replicate", 0, "--out", out)
        == 0
    )
    assert [row["frame"] for row in read_csv(out)] == ["0", "5", "10", "15", "20"]
    np.testing.assert_allclose(read_matrix(out), run.scores(VARIANT, 0)[::5], atol=1e-5)


@pytest.mark.parametrize("tried", [32, 0])
def test_a_field_coded_video_has_a_row_for_each_frame(trained, tmp_path, monkeypatch, tried):
    monkeypatch.setattr(video, "TRIED_PACKETS", tried)  # with none, as if the fields began only later
    prediction = endoshot.predict(trained[1].folder, save_fields(tmp_path / "a.mkv", 20), replicate=0)
    assert [source.frame for source in prediction.sources] == list(range(20))
    assert np.isfinite(prediction.mean).all()


def test_a_new_class_is_normalised_as_the_old_ones_were(trained, tmp_path, monkeypatch):
    tiny, run = trained
    rows = [{"name": "Twin", "phrase": "Just like a hook."}, {"name": "clipper", "phrase": "A Clipper."}]
    write_csv(tmp_path / "classes.csv", rows)
    known = dict(zip((f"A {name}." for name in NAMES), np.load(tiny.vectors), strict=True))
    known["Just like a hook."] = known["A Hook."]

    def encode(names, phrases, embedding, encoder, as_released):
        return np.stack([known[phrase] for phrase in phrases])

    with pytest.raises(endoshot.InputError, match="--encoder"):
        endoshot.predict(run.folder, held_out(tiny), classes=tmp_path / "classes.csv")
    monkeypatch.setattr("endoshot.engine.inference.added_classes.class_vectors", encode)
    asked = {"classes": tmp_path / "classes.csv", "replicate": 2, "encoder": "hub/model"}
    got = endoshot.predict(run.folder, held_out(tiny), **asked)
    np.testing.assert_allclose(got.mean, run.scores(VARIANT, 2)[:, [2, 4]], atol=1e-6)
    known["A Irrigator."] = known["A Hook."]
    with pytest.raises(endoshot.InputError, match="hub/model gives Irrigator other vectors than the run"):
        endoshot.predict(run.folder, held_out(tiny), **asked)


def other_classes(tiny, folder, change):
    rows = read_csv(tiny.classes)
    change(rows)
    write_csv(folder / "classes.csv", rows)
    return folder / "classes.csv"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda rows: rows[2].update(name="Stapler", phrase="A stapler."), "no new vector for Stapler"),
        (lambda rows: rows[2].update(phrase="An L-shaped tip."), "no new vector for Hook"),
        (
            lambda rows: (rows.pop(0), rows.append(rows[0] | {"name": "Snare"})),
            "row 1 is the vector of Grasper",
        ),
    ],
)
def test_a_changed_class_never_gets_another_s_row_of_a_npy_file(trained, tmp_path, change, cause):
    tiny, run = trained
    with pytest.raises(endoshot.InputError, match=cause):
        endoshot.predict(run.folder, held_out(tiny), classes=other_classes(tiny, tmp_path, change))


def test_a_file_of_vectors_for_an_added_class(trained, tmp_path):
    tiny, run = trained
    classes = other_classes(tiny, tmp_path, lambda rows: rows.insert(0, {**rows[2], "name": "Twin"}))
    vectors = np.load(tiny.vectors)
    np.save(tmp_path / "ordered.npy", vectors[[2, *range(7)]])
    np.savez(tmp_path / "named.npz", names=[*NAMES[::-1], "twin"], vectors=vectors[[*range(6, -1, -1), 2]])
    np.savez(tmp_path / "alone.npz", Twin=vectors[2])
    for name in ("ordered.npy", "named.npz", "alone.npz"):
        got = endoshot.predict(
            run.folder, held_out(tiny), classes=classes, replicate=0, encoder=tmp_path / name
        )
        np.testing.assert_allclose(got.mean, run.scores(VARIANT, 0)[:, [2, *range(7)]], atol=1e-6)
    np.save(tmp_path / "appended.npy", vectors[[*range(7), 2]])
    with pytest.raises(endoshot.InputError, match="not in the order of --classes"):
        endoshot.predict(run.folder, held_out(tiny), classes=classes, encoder=tmp_path / "appended.npy")


def test_an_encoder_that_gives_the_run_s_classes_other_vectors_is_refused(trained, tmp_path):
    tiny, run = trained
    added = other_classes(tiny, tmp_path, lambda rows: rows.append({**rows[2], "name": "Snare"}))
    vectors = np.load(tiny.vectors)
    vectors[4] *= -1
    np.savez(tmp_path / "named.npz", Snare=vectors[0] + 1, Clipper=vectors[4])
    np.save(tmp_path / "longer.npy", [*vectors, vectors[0] + 1])
    np.save(tmp_path / "same.npy", vectors)
    for classes, name in [
        (added, "named.npz"),
        (added, "longer.npy"),
        (None, "named.npz"),
        (None, "same.npy"),
    ]:
        with pytest.raises(endoshot.InputError, match="gives Clipper other vectors than the run was trained"):
            endoshot.predict(run.folder, held_out(tiny), classes=classes, encoder=tmp_path / name)


def test_an_output_that_would_destroy_an_input_or_fail_is_refused_before_scoring(trained, tmp_path, capsys):
    tiny, run = trained
    image = shutil.copy(held_out(tiny)[0], tmp_path / "a.png")
    (tmp_path / "soft.csv").symlink_to(image)
    (tmp_path / "hard.csv").hardlink_to(image)
    (tmp_path / "loop.csv").symlink_to("loop.csv")
    outputs = [
        tmp_path / name for name in ("a.png", "soft.csv", "hard.csv", "loop.csv", "a.png/x.csv", "x" * 300)
    ]
    for out in (*outputs, tiny.vectors, tmp_path / "scores.xlsx", tmp_path / "scores.zip"):
        assert command("predict", run.folder, tmp_path, "--out", out) == 2
        assert "Scoring" not in capsys.readouterr().err
    write_csv(table := tmp_path / "table.csv", [{"path": "a.png", "labels": "Hook"}])
    for words in (
        ("predict", run.folder, held_out(tiny)[0], "--examples", table),
        ("explain", run.folder, held_out(tiny)[0], "--examples", table),
        ("explain", run.folder, table),
    ):
        assert command(*words, "--out", image) == 2 and "is an input" in capsys.readouterr().err
    assert image.read_bytes() == held_out(tiny)[0].read_bytes()


def test_an_output_may_be_a_link_a_pipe_or_have_the_longest_name(trained, tmp_path):
    tiny, run = trained
    image = shutil.copy(held_out(tiny)[0], tmp_path / os.fsdecode(b"caf\xe9.png"))
    link, pipe, plain, piped = tmp_path / "link.csv", tmp_path / "pipe", tmp_path / ("x" * 251 + ".csv"), []
    link.symlink_to("behind.gz")  # the link's own ending counts
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: piped.append(pipe.read_bytes()), daemon=True)
    reader.start()
    for out in (plain, link, pipe):
        assert command("predict", run.folder, image, "--replicate", 0, "--out", out) == 0
    reader.join(60)
    assert link.is_symlink() and pipe.is_fifo()
    assert piped == [(tmp_path / "behind.gz").read_bytes()] == [plain.read_bytes()]
    assert read_csv(plain)[0]["path"].endswith(r"caf\xe9.png")


def test_predict_and_export_refuse_what_they_cannot_do(trained, tmp_path, capsys):
    tiny, run = trained
    image, out = held_out(tiny)[0], tmp_path / "out.csv"
    (tmp_path / "empty.png").touch()
    for words, message in [
        (
            ["predict", run.folder, tmp_path / "empty.png", image, tmp_path / "gone.png", "--out", out],
            "gone.png",
        ),
        (["predict", run.folder, image, "--variant", "phrases-zcore", "--out", out], "did you mean"),
        (["predict", run.folder, image, "--out", image], "is an input"),
        (["predict", run.folder, image, "--backbone", "other", "--out", out], "the run has densenet21"),
        (["predict", tmp_path, image, "--out", out], "not a run folder"),
        (
            ["export", run.folder, "--replicate", 3, "--out", out.with_suffix(".safetensors")],
            "finished: 0, 1, 2",
        ),
        (["export", run.folder, "--out", tiny.frames], "needs the ending"),
        (["export", run.folder, "--out", image], "needs the ending"),
        (["export", run.folder, "--out", run.replicate(VARIANT, 0).weights], "part of the run"),
    ]:
        assert command(*words) == 2
        assert message in capsys.readouterr().err
    assert not out.exists()
    assert (
        command("predict", run.folder, tmp_path / "empty.png", image, "--skip-unreadable", "--out", out) == 0
    )
    assert [row["path"] for row in read_csv(out)] == [str(image)]


def test_an_export_scores_a_frame_with_plain_torch(trained, tmp_path):
    tiny, run = trained
    assert command("export", run.folder, "--replicate", 1, "--out", tmp_path / "model.safetensors") == 0
    tensors = load_file(tmp_path / "model.safetensors")
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        notes = file.metadata()

    def head(inputs):
        return nn.Sequential(
            nn.Linear(inputs, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 128)
        )

    model = nn.ModuleDict(
        {"features": DenseNet(block_config=(2, 2, 2, 2)).features, "visual": head(128), "semantic": head(24)}
    )
    model.eval().load_state_dict({name: tensors[name] for name in model.state_dict()})
    size = int(notes["image_size"])
    pixels = torch.tensor(np.array(Image.open(held_out(tiny)[3]).resize((size, size), Image.BILINEAR))) / 255
    image = ((pixels - tensors["image.mean"]) / tensors["image.deviation"]).permute(2, 0, 1)[None]
    with torch.no_grad():
        frame = model["visual"](model["features"](image).relu().mean((2, 3)))
        scores = torch.cosine_similarity(frame, model["semantic"](tensors["class_vectors"]))
    np.testing.assert_allclose(scores, run.scores(VARIANT, 1)[3], atol=1e-5)
    assert json.loads(notes["classes"])["names"] == list(NAMES)
    raw = tensors["class_vectors"] * tensors["normalization.deviation"] + tensors["normalization.mean"]
    np.testing.assert_allclose(raw, np.load(tiny.vectors), atol=1e-5)


def test_onnx_runtime_gives_the_mean_of_the_densenets_and_a_large_mean_is_refused(
    trained, tmp_path, monkeypatch, capsys
):
    tiny, run = trained
    words = "export", run.folder, "--out", tmp_path / "model.onnx"
    frames = np.stack(
        [np.array(Image.open(path).resize((32, 32), Image.BILINEAR)) for path in held_out(tiny)]
    )
    assert command(*words) == 0
    [scores] = onnxruntime.InferenceSession(words[-1]).run(["scores"], {"frames": frames})
    np.testing.assert_allclose(scores, np.mean([run.scores(VARIANT, i) for i in range(3)], 0), atol=1e-5)
    monkeypatch.setattr("endoshot.engine.inference.onnx_file.MOST_MEAN", 1 << 20)
    assert command(*words) == 2 and "Export one with --replicate 0" in capsys.readouterr().err
    assert command(*words[:-1], tmp_path / "model.pt") == 2
    assert (
        command(*words[:-1], tmp_path / "m.safetensors") == 0 and "one replicate" in capsys.readouterr().out
    )


def test_score_gives_a_runs_own_results_in_any_row_order(trained, tmp_path, capsys):
    tiny, run = trained
    write_csv(tmp_path / "scores.csv", read_csv(run.replicate(VARIANT, 2).scores)[::-1])
    assert command("score", tmp_path / "scores.csv", "--frames", tiny.frames, "--classes", tiny.classes) == 0
    got = {
        (r["group"], r["metric"]): float(r["value"])
        for r in csv.DictReader(io.StringIO(capsys.readouterr().out))
    }
    results = [row for row in read_csv(run.folder / "results.csv") if row["replicate"] == "2"]
    assert got == pytest.approx({(r["group"], r["metric"]): float(r["value"]) for r in results})


def test_score_needs_every_test_frame_unless_asked(trained, tmp_path, capsys):
    tiny, run = trained
    scores, rows = tmp_path / "scores.csv", read_csv(run.replicate(VARIANT, 0).scores)
    words = "score", scores, "--frames", tiny.frames, "--classes", tiny.classes
    write_csv(scores, rows[:3] + rows[5:])
    for more in ([], ["--split", "all"]):
        assert command(*words, *more) == 2
        printed, said = capsys.readouterr()
        assert not printed and re.search(r"2 of the 21 test frames are missing.*images/test03\.png", said)
    assert command(*words, "--allow-missing") == 0
    printed = capsys.readouterr().out
    write_csv(
        tmp_path / "fewer.csv", [r for r in read_csv(tiny.frames) if not re.search("test0[34]", r["path"])]
    )
    assert command(*words, "--frames", tmp_path / "fewer.csv", "--root", tiny.folder) == 0
    assert capsys.readouterr().out == printed

    write_csv(scores, [row | {"path": row["path"].replace("test", "train")} for row in rows])
    assert (command(*words), command(*words, "--split", "train")) == (2, 0)


def test_score_reads_what_predict_wrote(trained, tmp_path, monkeypatch):
    tiny, run = trained
    monkeypatch.chdir(tiny.folder.parent)
    images = [path.relative_to(Path.cwd()) for path in held_out(tiny)]
    endoshot.predict(run.folder, images, replicate=0).write(tmp_path / "scores.csv")
    want = endoshot.score(run.replicate(VARIANT, 0).scores, tiny.frames, tiny.classes)
    assert endoshot.score(tmp_path / "scores.csv", tiny.frames, tiny.classes) == pytest.approx(want)


def test_a_moved_run_reports(trained):
    _, run = trained
    assert command("report", run.folder) == 0
    assert "data:image" in (run.folder / "report.html").read_text()


def test_the_python_examples_in_the_docs_run(tiny, monkeypatch, no_figures):
    page = (Path(__file__).parents[3] / "docs" / "python.md").read_text()
    monkeypatch.chdir(tiny.folder)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert names["prediction"].mean.shape == (81, 7)
    assert 0 <= names["metrics"]["harmonic", "auroc"] <= 1
    assert (tiny.folder / "model.onnx").exists() and (tiny.folder / "why.png").exists()
