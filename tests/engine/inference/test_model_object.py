"""`endoshot.load` and the commands built on it, behind a tiny frozen SigLIP."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from fabricated_runs import untrained_scores
from pictures import save_video
from PIL import Image
from sklearn.metrics import roc_auc_score
from tiny import CPU, NAMES, command, read_csv, read_matrix, shared_tiny, write_csv

import endoshot
from endoshot import InputError, Options, Settings
from endoshot.engine.cli import make_parser
from endoshot.engine.inference import onnx_file, origins
from endoshot.engine.inference.in_use import files_of
from endoshot.engine.inference.pictures import timeline
from endoshot.engine.inference.pictures.heat_maps import HeatMaps, occlusion
from endoshot.engine.inference.prediction import Prediction
from endoshot.engine.inference.sources import Inputs
from endoshot.loaders.media.crop import WHOLE
from endoshot.loaders.source import Source

VARIANT = "phrases-zscore"
ON_CPU = "--device", "cpu", "--precision", "fp32", "--threads", 1


@pytest.fixture(scope="module")
def folds(tmp_path_factory, models):
    """A run with two folds of two replicates, and its data."""
    with shared_tiny(tmp_path_factory) as (tiny, folder):
        tiny.edit(lambda rows: [row.update(video=f"video{i % 9}") for i, row in enumerate(rows)])
        settings = Settings(backbone=models.siglip, head="adapter", epochs=1, batch_size=4, lr=1e-2)
        return tiny, endoshot.train(
            tiny.frames, tiny.classes, folder / "run", settings, tiny.options(folds=2)
        )


@pytest.fixture(scope="module")
def site(folds, tmp_path_factory):
    """Other frames in three videos, where a hook is a `cautery` or a `spatula` and an irrigator a `stapler`."""
    tiny, folder, rows = folds[0], tmp_path_factory.mktemp("site"), []
    for i, row in enumerate(read_csv(tiny.frames)[-21:]):
        with Image.open(tiny.folder / row["path"]) as image:
            image.transpose(Image.FLIP_TOP_BOTTOM).save(folder / f"{i:02}.png")
        labels = row["labels"].replace("Hook", ("cautery", "spatula")[i % 2]).replace("Irrigator", "stapler")
        rows.append({"path": f"{i:02}.png", "labels": labels, "video": f"case{i % 3}"})
    write_csv(folder / "frames.csv", rows)
    write_csv(folder / "classes.csv", [{"name": "stapler", "group": "seen", "phrase": "a thin stapler"}])
    return folder


@pytest.fixture(scope="module")
def model(folds):
    return endoshot.load(folds[1].folder, options=CPU)


def images(site):
    return sorted(site.glob("*.png"))


def pixels(site, size=48):
    return np.stack(
        [np.array(Image.open(path).resize((size, size), Image.BILINEAR)) for path in images(site)]
    )


def test_a_pretrained_model_needs_only_names_and_gives_the_library_s_cosines(models, site, tmp_path, capsys):
    from transformers import AutoModel, AutoTokenizer

    (tmp_path / "names.csv").write_text("name\nHook\nSpecimenBag\n")
    words = "predict", models.siglip, site / "frames.csv", "--classes", tmp_path / "names.csv", *ON_CPU
    words += "--decoder", "pillow"
    assert command(*words, "--out", tmp_path / "scores.csv") == 0
    assert [row["path"] for row in read_csv(tmp_path / "scores.csv")] == [path.name for path in images(site)]
    frames = (torch.from_numpy(pixels(site)) / 255 - torch.tensor([0.5, 0.4, 0.3])) / torch.tensor(
        [0.5, 0.6, 0.7]
    )
    tokens = AutoTokenizer.from_pretrained(models.siglip)(
        ["hook", "specimen bag"], padding="max_length", max_length=8
    )
    with torch.no_grad():
        both = AutoModel.from_pretrained(models.siglip)(
            torch.tensor(tokens["input_ids"]), frames.permute(0, 3, 1, 2)
        )
    got = read_matrix(tmp_path / "scores.csv", ["Hook", "SpecimenBag"])
    np.testing.assert_allclose(got, both.image_embeds @ both.text_embeds.T, atol=1e-5)

    more = "--out", tmp_path / "scores.csv", "--decisions", tmp_path / "present.csv"
    assert command(*words, *more) == 2 and "--threshold NAME=VALUE" in capsys.readouterr().err
    assert command(*words, *more, "--threshold", f"specimen bag={np.median(got[:, 1]) + 1e-7}") == 0
    assert list(read_csv(tmp_path / "present.csv")[0]) == ["path", "SpecimenBag"]
    assert read_matrix(tmp_path / "present.csv", ["SpecimenBag"]).sum() == 10
    assert re.search(r"SpecimenBag +-?0\.\d{4} +given", capsys.readouterr().out)


def test_a_run_with_folds_is_their_mean(folds, model, site):
    each = [
        endoshot.predict(folds[1].folder / f"fold-{k}", images(site), decide=True, options=CPU)
        for k in (0, 1)
    ]
    assert np.abs(each[0].mean - each[1].mean).max() > 1e-3
    got = model.predict(images(site))
    np.testing.assert_allclose(got.mean, np.mean([one.mean for one in each], 0), atol=1e-6)
    np.testing.assert_allclose(got.thresholds, np.mean([one.thresholds for one in each], 0))


def test_folds_whose_winners_have_different_sentences_each_keep_their_own(folds, site, tmp_path, no_report):
    shutil.copytree(folds[1].folder, tmp_path / "run")
    fold = endoshot.open_run(tmp_path / "run/fold-1")
    record = fold.record.variants[VARIANT]
    record.classes = replace(record.classes, phrases=(*record.classes.phrases[:-1], "a thin irrigator"))
    fold.save()
    got, want = (
        endoshot.predict(run, images(site), decide=True, options=CPU)
        for run in (tmp_path / "run", folds[1].folder)
    )
    assert np.array_equal(got.mean, want.mean) and np.array_equal(got.thresholds, want.thresholds)

    rename = {"cautery": "Hook", "spatula": "Hook", "stapler": "Irrigator"}
    got, want = (
        endoshot.evaluate(run, site / "frames.csv", tmp_path / out, rename=rename, options=CPU)
        for run, out in ((tmp_path / "run", "mixed"), (folds[1].folder, "first"))
    )
    assert np.array_equal(untrained_scores(got, VARIANT), untrained_scores(want, VARIANT))


def test_a_name_is_enough_for_folds_of_which_only_some_read_sentences(
    folds, models, site, tmp_path, monkeypatch, no_report
):
    tiny, settings = folds[0], Settings(backbone=models.siglip, head="none", batch_size=4)
    winners = {"fold-0": "labels", "fold-1": "phrases"}
    variants = {name: replace(settings, embedding=name) for name in winners.values()}
    endoshot.study(tiny.frames, tiny.classes, tmp_path, variants, tiny.options(folds=2))
    choose = origins.choose_replicates
    monkeypatch.setattr(
        origins, "choose_replicates", lambda run, *_: choose(run, winners[run.folder.name], 0)
    )
    mean, *each = (
        endoshot.predict(
            tmp_path / part, images(site), classes=["stapler"], variant="labels", options=CPU
        ).mean
        for part in ("", *winners)
    )
    np.testing.assert_allclose(mean, np.mean(each, 0), atol=1e-6)


def test_a_model_stays_loaded_and_takes_pictures_arrays_and_data_frames(model, site, monkeypatch):
    want = model.predict(images(site))
    monkeypatch.setattr("transformers.AutoModel.from_pretrained", None)
    monkeypatch.setattr("endoshot.engine.inference.replicates.read_tensors", None)
    opened = [Image.open(path).convert("RGBA") for path in images(site)]
    arrays, table = np.stack([np.array(one)[..., :3] for one in opened]), pd.read_csv(site / "frames.csv")
    monkeypatch.chdir(site)
    for given in (opened, arrays, [arrays[0], *images(site)[1:-1], opened[-1]], table, table["path"]):
        np.testing.assert_allclose(model.predict(given).mean, want.mean, atol=1e-6)
    frame = model.predict(table).to_frame()
    assert list(frame) == ["path", *NAMES] and frame["path"].equals(table["path"])


def test_threads_that_share_a_model_get_their_own_scores(model, site):
    frames = list(pixels(site))
    with ThreadPoolExecutor(4) as threads:
        got = [one.mean for one in threads.map(model.predict, frames * 4)]
    np.testing.assert_array_equal(got, [model.predict(frame).mean for frame in frames] * 4)


def test_wrong_types_and_names_raise_input_errors(folds, model, tmp_path):
    tiny, run = folds
    for call, cause in [
        (lambda: model.predict(7), "not int"),
        (lambda: model.predict([None]), "not NoneType"),
        (lambda: model.predict(np.zeros((8, 8, 3))), "not float64"),
        (lambda: model.predict(np.zeros((3, 8, 8), np.uint8)), r"not uint8 \[3, 8, 8\]"),
        (lambda: model.predict(torch.zeros(8, 8, 3)), "not Tensor"),
        (lambda: model.predict([]), "nothing to score"),
        (lambda: model.predict(tiny.frames, every="2"), "whole number"),
        (lambda: endoshot.load(None), "must be a path"),
        (lambda: endoshot.load(run.folder, 3), "DataFrame"),
        (lambda: endoshot.load(run.folder, options={}), "endoshot.Options"),
        (lambda: endoshot.load(run.folder, replicate="0"), "not among the finished"),
        (lambda: endoshot.load(run.folder, thresholds={"Hok": 1}), "did you mean 'Hook'"),
        (lambda: endoshot.load(run.folder, thresholds={"Hook": "1"}), "finite number"),
        (lambda: endoshot.load(run.folder, variant="phrases-zcore"), "did you mean"),
        (lambda: endoshot.score("s.csv", tiny.frames, tiny.classes, into=run.folder, name=3), "not int"),
        (lambda: endoshot.score("s.csv", tiny.frames, tiny.classes, replicate="1"), "whole number"),
        (lambda: run.outcomes("phrases-zcore"), "did you mean"),
        (lambda: run.scores("phrases-zcore", 0), "did you mean"),
        (lambda: endoshot.train(tiny.frames, tiny.classes, tmp_path, {"epochs": 1}), "endoshot.Settings"),
        (lambda: endoshot.study(tiny.frames, tiny.classes, tmp_path, [Settings()]), "not list"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()


def test_data_frames_train_the_run_that_their_files_do(tiny, tmp_path, monkeypatch, no_report):
    settings, options = tiny.settings(backbone=tiny.random_features(24), epochs=1), tiny.options(replicates=1)
    frames = pd.read_csv(tiny.frames)
    frames["labels"] = frames["labels"].str.split("|")
    monkeypatch.chdir(tiny.folder)
    classes = pd.read_csv(tiny.classes, index_col="name")
    run = endoshot.train(frames, classes, tmp_path / "a", settings, options)
    same = endoshot.train(tiny.frames, tiny.classes, tmp_path / "b", settings, options)
    assert run.to_frame().equals(same.to_frame()) and len(run.to_frame()) > 10
    assert endoshot.check(frames, classes).problems == []
    seen = f"{100 * run.outcomes(VARIANT)[0].metrics['seen']['auroc']:.1f}"
    assert repr(run).splitlines()[2].split()[:3] == [VARIANT, "1", seen] and len(repr(run).splitlines()) == 3
    assert f"<td>{VARIANT}</td><td>1</td><td>{seen}</td>" in run._repr_html_()


def test_a_video_gets_seconds_segments_minutes_and_a_timeline(folds, model, tmp_path, capsys):
    video = save_video(tmp_path / "a.mp4", 23, rate=2)
    scores = model.predict(video, every=5).mean[:, 2]
    threshold, words = np.sort(scores)[1:3].mean(), ["predict", folds[1].folder, video, "--every", 5, *ON_CPU]
    for option, name in (("--out", "scores.csv"), ("--segments", "segments.csv"), ("--timeline", "t.png")):
        words += option, tmp_path / name
    assert command(*words, "--threshold", f"Hook={threshold}") == 0
    assert [float(row["seconds"]) for row in read_csv(tmp_path / "scores.csv")] == [0, 2.5, 5, 7.5, 10]
    hook = [row for row in read_csv(tmp_path / "segments.csv") if row["class"] == "Hook"]
    seconds = np.array([2.5, 2.5, 2.5, 2.5, 1.5]) @ (scores >= threshold)
    assert sum(float(row["end"]) - float(row["start"]) for row in hook) == seconds
    assert list(hook[0]) == ["path", "class", "start", "end"] and hook[0]["path"] == str(video)
    assert capsys.readouterr().out.splitlines()[-5].split()[::2] == ["Hook", "given"]
    with Image.open(tmp_path / "t.png") as picture:
        assert np.asarray(picture).std() > 10


def test_segments_end_at_gaps_in_a_table_and_at_the_video_s_end(tmp_path):
    video, numbers = save_video(tmp_path / "a.mp4", 20, rate=1), [18, 0, 2, 4, 10, 12]
    write_csv(tmp_path / "t.csv", [{"path": "a.mp4", "frame": number} for number in numbers])
    inputs = Inputs(Options(), WHOLE).add(tmp_path / "t.csv")
    assert inputs.sources == [Source(video, number) for number in numbers]
    scores = np.array([[1], [1], [0], [1], [1], [1]])
    frames = inputs.sources, inputs.paths, inputs.spans(range(6))
    got = Prediction(*frames, ("A",), scores, scores, np.ones(1), {}, files_of(None))
    assert [one[2:] for one in got.segments()] == [(0, 2), (4, 6), (10, 14), (18, 20)]
    assert got.minutes() == {"A": pytest.approx(10 / 60)}
    assert got.to_frame()["seconds"].tolist() == numbers


def always_present(*given):
    inputs = Inputs(Options(), WHOLE).add(given, every=5)
    frames, ones = (inputs.sources, inputs.paths, inputs.spans(range(len(inputs.paths)))), np.ones(1)
    return Prediction(*frames, ("A",), *[np.ones((len(inputs.paths), 1))] * 2, ones, {}, files_of(None))


@pytest.mark.parametrize(
    ("numbers", "right"),
    [
        ([*range(0, 120, 10), *range(40, 70)], [(0, 120)]),
        (np.arange(0, 120, 8.33).round(), [(0, 120)]),
        ([*range(0, 30, 5), *range(70, 100, 5)], [(0, 30), (70, 100)]),
        ([0, 5, 100], [(0, 10), (100, 105)]),
        ([7, 9, 9], [(7, 11)]),
    ],
)
def test_a_table_s_rows_last_until_the_next_unless_they_leave_a_hole(tmp_path, numbers, right):
    table = pd.DataFrame(
        {"path": str(save_video(tmp_path / "a.mp4", 120, rate=1)), "frame": map(int, numbers)}
    )
    assert [one[2:] for one in always_present(table).segments()] == right


def test_a_video_under_two_spellings_counts_once(tmp_path, monkeypatch):
    video = save_video(tmp_path / "a.mp4", 30, rate=1)
    monkeypatch.chdir(tmp_path)
    got = always_present("a.mp4", video, pd.DataFrame({"path": "a.mp4", "frame": [0, 10, 20]}))
    assert got.minutes() == {"A": 0.5} and len(got.segments()) == 1 and len(got.paths) == 6 + 3


def test_a_video_that_breaks_off_is_named_with_the_frame(tmp_path):
    inputs = Inputs(Options(), WHOLE).add(video := save_video(tmp_path / "a.mp4", 30), every=5)
    assert inputs.problems({4: "damaged", 5: "damaged"}) == [f"{video}, from frame 20: damaged"]


def test_a_timeline_tells_videos_of_one_name_apart(tmp_path, monkeypatch):
    for case in ("case1", "case2"):
        (tmp_path / case).mkdir()
        save_video(tmp_path / case / "video.mp4", 5)
    titles = []
    monkeypatch.setattr(timeline, "save_picture", lambda figure, _: titles.extend(figure.axes))
    timeline.draw_timeline(tmp_path / "t.png", always_present(tmp_path))
    assert [axes.get_title("left") for axes in titles] == ["case1/video.mp4", "case2/video.mp4"]


@pytest.mark.filterwarnings("error:.*identical low and high")
def test_a_video_s_only_frame_lasts_as_long_as_its_rate_says(folds, tmp_path):
    video = save_video(tmp_path / "a.mp4", 1, rate=2)
    prediction = endoshot.load(folds[1].folder, thresholds={"Hook": -2}, options=CPU).predict(video)
    assert prediction.minutes()["Hook"] == pytest.approx(0.5 / 60)
    prediction.draw_timeline(tmp_path / "t.png")


def test_scores_are_on_disk_before_the_timeline_is_drawn(folds, tmp_path, monkeypatch):
    monkeypatch.setattr(
        Prediction, "draw_timeline", lambda *arguments: (_ for _ in ()).throw(OSError("full"))
    )
    words = folds[1].folder, save_video(tmp_path / "a.mp4", 3), "--timeline", tmp_path / "t.png", *ON_CPU
    assert command("predict", *words, "--out", tmp_path / "scores.csv") == 1
    assert len(read_csv(tmp_path / "scores.csv")) == 3


RENAMED = {"cautery": "hook", "spatula": "Hook"}


def test_evaluate_renames_adds_an_unseen_class_and_reports(folds, site, tmp_path, no_figures):
    words = ["evaluate", folds[1].folder, site / "frames.csv", "--classes", site / "classes.csv"]
    words += "--out", tmp_path
    assert command(*words, "--rename", "cautery=hook", "--rename", "spatula=Hook", *ON_CPU) == 0
    run = endoshot.open_run(tmp_path)
    classes, table = (
        run.classes(VARIANT),
        run.to_frame().set_index(["variant", "replicate", "group", "metric"])["value"],
    )
    groups = dict(zip(classes.names, classes.groups, strict=True))
    assert (groups["stapler"], groups["Hook"], groups["Bipolar"]) == (
        "s2",
        "seen",
        "s1",
    ) and "Irrigator" not in groups
    labels = [
        re.sub("cautery|spatula", "Hook", row["labels"]).split("|") for row in read_csv(site / "frames.csv")
    ]
    truth = np.array([[name in own for name in classes.names] for own in labels])
    ours = pd.DataFrame({"name": classes.names, "phrase": classes.phrases})
    for name, number, replicate in ((VARIANT, 1, 1), ("mean-of-replicates", 0, None)):
        scores = endoshot.predict(
            folds[1].folder, images(site), classes=ours, replicate=replicate, options=CPU
        ).mean
        np.testing.assert_allclose(run.scores(name, number), scores, atol=1e-6)
        assert table[name, number, "all", "auroc"] == pytest.approx(
            roc_auc_score(truth, run.scores(name, number))
        )
    assert "neither their text nor examples of them: stapler." in (tmp_path / "report.html").read_text()
    assert "2 replicates, each the mean of up to 2 folds" in (tmp_path / "report/means.tex").read_text()
    with pytest.raises(InputError, match="holds an evaluation"):
        endoshot.load(tmp_path)


def test_evaluate_takes_a_column_for_each_class_and_replaces_only_an_evaluation(
    folds, models, site, tmp_path, no_report
):
    table = pd.read_csv(site / "frames.csv")
    flags = table.pop("labels").str.get_dummies("|")[["cautery", "spatula", "Grasper"]]
    table, options = table.join(flags), replace(CPU, root=site)
    for source, classes in ((folds[1].folder, None), (models.siglip, ["Grasper", "Hook"])):
        run = endoshot.evaluate(
            source, table, tmp_path / "out", rename=RENAMED, classes=classes, options=options
        )
        want = np.stack([flags["Grasper"], flags["cautery"] | flags["spatula"]], 1)
        assert np.array_equal(run.test_frames().labels, want)
    assert set(run.to_frame()["variant"]) == {"untrained"} and not (run.folder / VARIANT).exists()
    with pytest.raises(InputError, match="is no earlier evaluation"):
        endoshot.evaluate(folds[1].folder, table, folds[1].folder, rename=RENAMED, options=options)
    scores, known = (
        run.replicate("untrained", 0).scores,
        pd.DataFrame({"name": ["Grasper", "Hook"], "group": "seen"}),
    )
    endoshot.score(scores, run.folder / "test-frames.csv", known, into=run.folder, name="mine")
    with pytest.raises(InputError, match="holds mine from `score --into`"):
        endoshot.evaluate(folds[1].folder, table, run.folder, rename=RENAMED, options=options)
    assert np.array_equal(run.scores("mine", 0), run.scores("untrained", 0))


def test_a_second_evaluation_keeps_the_user_s_files(folds, site, tmp_path, no_report):
    def evaluate(**choices):
        asked = folds[1].folder, site / "frames.csv", tmp_path / "out"
        return endoshot.evaluate(*asked, classes=site / "classes.csv", rename=RENAMED, options=CPU, **choices)

    run = evaluate()
    known = pd.DataFrame({"name": run.classes(VARIANT).names, "group": run.classes(VARIANT).groups})
    rival = run.replicate(VARIANT, 0).scores, run.folder / "test-frames.csv", known
    with pytest.raises(InputError, match="already has something of that name"):
        endoshot.score(*rival, into=run.folder, name="mean-of-replicates")
    (tmp_path / "shared").mkdir()
    (run.folder / "report").symlink_to(tmp_path / "shared")
    mine = [run.folder / "report/figure.svg", run.folder / VARIANT / "00/notes.txt"]
    mine.append(run.folder / VARIANT / "00-kept/scores.csv")
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert not evaluate(replicate=0).other_methods()
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert [path.name for path in (run.folder / VARIANT).glob("0?")] == ["00"]
    with pytest.raises(InputError, match="holds an evaluation"):
        folds[0].train(run.folder, embedding="labels")


@pytest.mark.parametrize("given", [{}, {"rename": RENAMED}, {"thresholds": {"Hook": 0.5}}])
def test_a_mistyped_run_folder_is_named_before_a_class_is_blamed(site, tmp_path, capsys, given):
    with pytest.raises(InputError, match="class"):
        endoshot.evaluate(tmp_path / "rnu", site / "frames.csv", tmp_path / "o", classes=["stapler"], **given)
    assert "rnu has no run.json" in capsys.readouterr().err


@pytest.mark.parametrize("names", [("Grasper",), ("Grasper", "stapler")])
def test_evaluate_has_predict_s_scores_though_the_table_lacks_columns(
    folds, site, tmp_path, no_report, names
):
    table, examples = pd.read_csv(site / "frames.csv"), None
    table = table.join(table.pop("labels").str.get_dummies("|")[list(names)])
    if "stapler" in names:
        examples = pd.DataFrame(
            {"path": images(folds[0].folder / "images")[:4], "labels": ["stapler", ""] * 2}
        )
    options = replace(CPU, root=site)
    model = endoshot.load(folds[1].folder, examples=examples, thresholds={"Hook": 0}, options=options)
    run, want = model.evaluate(table, tmp_path), model.predict(table).to_frame()[list(names)]
    assert run.classes(VARIANT).names == names
    left_out = ", ".join(name for name in model.names if name not in names)
    assert f"The table has no column for {left_out}, so they are left out." in run.record.notices
    np.testing.assert_allclose(run.scores("mean-of-replicates", 0), want, atol=1e-6)


def test_evaluate_has_the_untrained_row_of_a_backbone_that_has_moved(
    folds, site, models, tmp_path, no_report
):
    tiny, folder = folds[0], Path(shutil.copytree(models.siglip, tmp_path / "model"))
    settings = Settings(backbone=folder, head="ridge", batch_size=4)
    run = endoshot.train(tiny.frames, tiny.classes, tmp_path / "run", settings, tiny.options(folds=2))
    given = {"classes": site / "classes.csv", "backbone": folder.rename(tmp_path / "moved")}
    given["rename"] = {"cautery": "Hook", "spatula": "Hook"}
    run = endoshot.evaluate(run.folder, site / "frames.csv", tmp_path / "site", options=CPU, **given)
    assert untrained_scores(run, VARIANT).shape == run.scores(VARIANT, 0).shape


def test_evaluate_refuses_what_the_run_trained_on(folds, site, tmp_path):
    (tiny, run), asked = folds, {"out": tmp_path / "out", "options": replace(CPU, root=site)}
    table = pd.DataFrame({"path": ["00.png", "01.png"], "labels": "Hook", "video": ["other", "VID03"]})
    with pytest.raises(InputError, match=r"row 3: .* trained or validated on the video VID03"):
        endoshot.evaluate(run.folder, table, **asked)
    (copy := tmp_path / "copy.png").write_bytes((tiny.folder / "images/train07.png").read_bytes())
    with pytest.raises(InputError, match=r"row 3: .* this very frame"):
        endoshot.evaluate(run.folder, table.assign(path=["00.png", copy], video="other"), **asked)
    assert not (tmp_path / "out").exists()


def test_evaluate_refuses_other_frames_of_each_training_file_and_of_its_copy(
    tiny, models, tmp_path, no_report
):
    files = [save_video(tiny.folder / name, count) for name, count in (("a.mp4", 20), ("b.mp4", 21))]
    tiny.edit(lambda rows: [row.update(frame="", video=row["split"]) for row in rows])
    tiny.edit(
        lambda rows: [row.update(path=files[i % 2].name, frame=2 * i) for i, row in enumerate(rows[:8])]
    )
    settings = Settings(backbone=models.siglip, head="ridge", batch_size=4)
    run = endoshot.train(tiny.frames, tiny.classes, tmp_path / "run", settings, tiny.options(replicates=1))
    cases = [(file, "validated on the video") for file in files]
    cases += [(shutil.copy(files[0], tmp_path / "c.mp4"), "other frames of a copy of this video")]
    for file, cause in cases:
        table = pd.DataFrame({"path": file, "frame": [1, 3], "labels": "Hook"})
        with pytest.raises(InputError, match=cause):
            endoshot.evaluate(run.folder, table, tmp_path / "out", options=CPU)


def test_evaluate_knows_only_the_validation_videos_of_an_older_run(folds, site, tmp_path, capsys, no_report):
    run = endoshot.open_run(shutil.copytree(folds[1].folder / "fold-0", tmp_path / "run"))
    (run.folder / VARIANT / "trained-on.npz").unlink()
    asked = {"out": tmp_path / "out", "options": replace(CPU, root=site)}
    video = run.validation_frames(VARIANT).videos[0]
    table = pd.DataFrame({"path": ["00.png", "01.png"], "labels": "Hook", "video": ["other", video]})
    with pytest.raises(InputError, match=f"row 3: .* validated on the video {video}"):
        endoshot.evaluate(run.folder, table, **asked)
    endoshot.evaluate(run.folder, table.assign(video="other"), **asked)
    assert "has not recorded its training videos" in capsys.readouterr().err


def test_evaluate_records_what_it_warns_of(folds, site, tmp_path, monkeypatch, no_figures):
    run = endoshot.open_run(shutil.copytree(folds[1].folder / "fold-0", tmp_path / "run"))
    run.replicate(VARIANT, 1).weights.unlink()
    (tmp_path / "cut.png").write_bytes((site / "03.png").read_bytes()[:-99])
    paths = [site / "00.png", site / "01.png", tmp_path / "cut.png"]
    table = pd.DataFrame({"path": map(str, paths), "labels": ["Hook", "Bipolar", "Hook"], "video": "other"})
    monkeypatch.setattr(endoshot.Model, "doubts", {"Bipolar": "they are poor"})
    options = replace(CPU, skip_unreadable=True, crop="top=10%")
    record = endoshot.evaluate(run.folder, table, tmp_path / "out", options=options).record
    assert "truncated" in record.skipped[str(paths[2])]
    page = (tmp_path / "out" / "report.html").read_text()
    assert "Of the 2 replicates of run, it has only: 0." in page and "Frames, with the crop top=10%" in page
    assert "and training had none" in page and "Do not trust the decisions on Bipolar: they are poor" in page


@pytest.mark.parametrize("crop", ["", "left=10%"])
def test_a_table_s_crop_that_is_not_the_run_s_is_warned_of(folds, site, heard, crop):
    table = pd.DataFrame({"path": [str(site / "00.png")], "crop": crop})
    endoshot.predict(folds[1].folder, table, options=CPU)
    assert any("the crop left=10%, and training had none" in line for line in heard) == bool(crop)


def test_pictures_in_memory_name_their_path_once(folds, heard):
    model = endoshot.load(folds[1].folder, options=CPU)
    for _ in range(2):
        model.predict(np.zeros((9, 9, 3), np.uint8))
    assert sum("precision fp32, decoder pillow" in line for line in heard) == 1


def test_a_fold_evaluated_on_its_test_frames_has_its_own_results(folds, tmp_path, no_report):
    fold = endoshot.open_run(folds[1].folder / "fold-0")
    options = replace(CPU, root=folds[0].folder)
    run = endoshot.evaluate(
        fold.folder, fold.folder / "test-frames.csv", tmp_path, split="test", options=options
    )
    pd.testing.assert_frame_equal(run.to_frame().query("variant == @VARIANT"), fold.to_frame())
    np.testing.assert_allclose(*(untrained_scores(one, VARIANT) for one in (run, fold)), atol=1e-5)


def test_onnx_holds_the_backbone_the_folds_and_an_added_class(folds, site, tmp_path, monkeypatch):
    model = endoshot.load(folds[1].folder, ["Hook", "stapler"], thresholds={"stapler": 0.25}, options=CPU)
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    [given], [found], notes = (
        session.get_inputs(),
        session.get_outputs(),
        session.get_modelmeta().custom_metadata_map,
    )
    assert (given.type, given.shape, found.shape) == ("tensor(uint8)", ["N", 48, 48, 3], ["N", 2])
    want = model.predict(images(site))
    np.testing.assert_allclose(session.run(["scores"], {"frames": pixels(site)})[0], want.mean, atol=1e-5)
    assert json.loads(notes["names"]) == ["Hook", "stapler"]
    assert json.loads(notes["thresholds"]) == [want.thresholds[0], 0.25]

    before, forward = (tmp_path / "model.onnx").read_bytes(), onnx_file.Whole.forward
    monkeypatch.setattr(onnx_file.Whole, "forward", lambda whole, frames: forward(whole, frames) + 1e-3)
    with pytest.raises(InputError, match="is not kept"):
        model.export(tmp_path / "model.onnx")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_what_onnx_cannot_express_is_named_and_no_graph_is_printed(folds, tmp_path, monkeypatch, capfd):
    forward = onnx_file.Whole.forward
    monkeypatch.setattr(onnx_file.Whole, "forward", lambda whole, frames: forward(whole, frames).lgamma())
    with pytest.raises(InputError, match=r"cannot be written as ONNX: .*lgamma"):
        endoshot.load(folds[1].folder, options=CPU).export(tmp_path / "model.onnx")
    assert "aten::" not in "".join(capfd.readouterr()) and not any(tmp_path.iterdir())


def test_no_python_call_writes_over_what_its_model_reads(folds, site, tmp_path):
    run = Path(shutil.copytree(folds[1].folder, tmp_path / "run"))
    image, example = (Path(shutil.copy(one, tmp_path)) for one in images(site)[:2])
    video, table, classes, examples = (tmp_path / name for name in ("a.mp4", "t.csv", "c.csv", "e.csv"))
    save_video(video, 4)
    write_csv(table, [{"path": image.name}])
    write_csv(classes, [{"name": "Hook"}])
    write_csv(examples, [{"path": example.name, "labels": "Hook"}])
    (link := tmp_path / "link.onnx").symlink_to(classes)
    model = endoshot.load(run, classes, examples=examples, options=CPU)
    prediction, maps = model.predict([table, video]), model.explain(image)
    fold = endoshot.open_run(run / "fold-0")
    writers = prediction.write, prediction.write_decisions, prediction.write_segments
    calls = [(write, out) for write in writers for out in (table, video, classes, examples, run / "run.json")]
    calls += [(write, out) for write in (prediction.draw_timeline, maps.save) for out in (image, example)]
    calls += [
        (model.export, link),
        (partial(endoshot.export, fold.folder), fold.replicate(VARIANT, 0).weights),
    ]
    for write, out in calls:
        before = out.read_bytes()
        with pytest.raises(InputError, match="is an input"):
            write(out)
        assert out.read_bytes() == before
    for _ in range(2):  # an earlier output may be replaced
        prediction.write(run / "scores.csv")
    assert len(read_csv(run / "scores.csv")) == 5


def test_an_export_does_not_replace_one_of_two_backbones(folds, models, tmp_path, monkeypatch, no_report):
    tiny, (_, second) = folds[0], (shutil.copytree(models.siglip, tmp_path / name) for name in "ab")
    monkeypatch.chdir(tmp_path)
    settings = Settings(backbone="a+b", head="ridge", batch_size=4)
    run = endoshot.train(
        tiny.frames, tiny.classes, tmp_path / "run", settings, tiny.options(allow_shared_videos=True)
    )
    monkeypatch.chdir(tiny.folder)
    before = (weights := second / "model.safetensors").read_bytes()
    with pytest.raises(InputError, match="is an input"):
        endoshot.export(run.folder, weights)
    assert weights.read_bytes() == before


@pytest.mark.parametrize("file", ["mine.py", "mine/__init__.py"])
@pytest.mark.parametrize("found_by", ["chdir", "syspath_prepend"])
def test_an_output_does_not_replace_the_user_s_code(tmp_path, monkeypatch, file, found_by):
    getattr(monkeypatch, found_by)(tmp_path)
    (code := tmp_path / file).parent.mkdir(exist_ok=True)
    code.touch()
    with pytest.raises(InputError, match="is an input"):
        files_of(None, ["mine:Head"]).check(code)


def test_a_heat_map_peaks_on_what_the_score_rests_on():
    frame = np.zeros((90, 160, 3), np.uint8)
    frame[25:31, 105:115, 0] = frame[70:76, 25:35, 1] = 255
    picture = Image.fromarray(frame)
    found = occlusion(picture, 64, lambda frames: frames.max((1, 2))[:, :2] / 255)
    maps = HeatMaps(picture, ("red", "green"), *found, files_of(None))
    assert np.abs(np.subtract([maps.peak("red"), maps.peak("green")], [(110, 28), (30, 73)])).max() <= 5
    assert maps.values("red").shape == (90, 160) and maps.peak("Green") == maps.peak("green")
    with pytest.raises(InputError, match="did you mean 'green'"):
        maps.values("gren")


def test_explain_draws_a_video_s_frame(folds, model, tmp_path):
    video = save_video(tmp_path / "a.mp4", 4)
    maps = model.explain(video, "hook", frame=2)
    assert maps.names == ("Hook",) and maps.scores[0] == pytest.approx(
        model.predict(video).mean[2, 2], abs=1e-5
    )
    beside_a_picture = model.explain([Image.new("RGB", (8, 8)), video], "hook", frame=2)
    assert np.array_equal(beside_a_picture.cells, maps.cells)
    words = "explain", folds[1].folder, video, "--class", "Hook", "--out", tmp_path / "why.png", *ON_CPU
    assert (command(*words), command(*words, "--frame", 2)) == (2, 0)
    with Image.open(tmp_path / "why.png") as picture:
        assert np.asarray(picture).std() > 10


def test_input_is_checked_before_a_model_is_loaded_and_hints_name_real_options(
    folds, models, site, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("endoshot.engine.inference.origins.describe", None)
    monkeypatch.setattr("endoshot.engine.inference.replicates.read_tensors", None)
    monkeypatch.chdir(tmp_path)
    Path("text.png").write_text("no picture")
    Path("gone.csv").write_text("path,labels\ngone.png,stapler\n")
    bare, run, image = [models.siglip, "--classes", site / "classes.csv"], folds[1].folder, site / "00.png"
    commands = make_parser()._subparsers._group_actions[0].choices
    for name, *words, cause in [
        ("predict", *bare, "text.png", "not an image"),
        ("predict", *bare, "gone.mp4", "missing"),
        ("predict", *bare, "gone.csv", "row 2: gone.png"),
        ("predict", *bare, image, "--variant", "a", "takes no --variant"),
        ("predict", *bare, image, "--segments", "s.csv", "needs a video"),
        ("predict", *bare, image, "--threshold", "stapler=high", "must be a number"),
        ("predict", *bare, image, "--threshold", "0.3", "NAME=VALUE"),
        ("predict", run, image, "--threshold", "Hook=0", "--threshold", "hook=1", "once for each name"),
        ("predict", models.siglip, image, "needs --classes"),
        ("predict", run, image, "--timeline", "t.png", "1 to 12 videos"),
        ("evaluate", *bare, "gone.csv", "row 2: gone.png"),
        ("evaluate", run, site / "frames.csv", "--rename THEIRS=OURS"),
        ("evaluate", run, site / "frames.csv", "--rename", "cautery=Hok", "did you mean 'Hook'"),
        ("explain", run, image, "--class", "Hok", "did you mean 'Hook'"),
        ("export", run, "mean of its folds"),
    ]:
        assert command(name, *words, "--out", "out.safetensors" if name == "export" else "out.png") == 2
        said = capsys.readouterr().err
        assert cause in said and set(re.findall(r"--[a-z-]+", said)) <= set(
            commands[name]._option_string_actions
        )
