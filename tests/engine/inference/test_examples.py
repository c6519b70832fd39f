"""`--examples`, on synthetic frames in which each class lights a band."""

import json
import re
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from fabricated_runs import gathered, untrained_scores
from PIL import Image
from scipy.stats import zscore
from sklearn.linear_model import Ridge
from sklearn.metrics import f1_score
from tiny import CPU, NAMES, command, read_matrix, shared_tiny

import endoshot
from endoshot import InputError, Settings
from endoshot.engine.inference.examples import ONE_VIDEO
from endoshot.engine.model.moments import PENALTY, unit


@pytest.fixture(scope="module")
def runs(tmp_path_factory, models):
    """A model of each kind, by name, and the run's data."""
    with shared_tiny(tmp_path_factory) as (tiny, folder):
        tiny.train(folder / "densenet", epochs=1)
        settings = Settings(backbone=models.siglip, head="ridge", batch_size=4)
        endoshot.train(tiny.frames, tiny.classes, folder / "ridge", settings, tiny.options())
    return {"densenet": folder / "densenet", "ridge": folder / "ridge", "bare": models.siglip, "tiny": tiny}


@pytest.fixture(scope="module")
def site(runs, tmp_path_factory):
    """Tables of 12 examples and of 24 other frames. Every third frame has a green corner, the `stapler`."""
    folder, rows = tmp_path_factory.mktemp("site"), []
    for i, row in enumerate(pd.read_csv(runs["tiny"].frames).tail(36).itertuples()):
        pixels = np.array(Image.open(runs["tiny"].folder / row.path))[::-1]
        if i % 3 == 0:
            pixels[:21, :28] = 0, 255, 0
        Image.fromarray(pixels).save(folder / f"{i}.png")
        rows.append((str(folder / f"{i}.png"), "" if i % 3 else "stapler", f"case{i // 12}"))
    table = pd.DataFrame(rows, columns=["path", "labels", "video"])
    return table[:12], table[12:]


@pytest.mark.parametrize("kind", ["ridge", "densenet", "bare"])
def test_examples_add_a_class_with_its_threshold_and_change_no_other(runs, site, kind):
    (examples, others), classes = site, ["Hook", "Grasper"]
    before = endoshot.load(runs[kind], classes, options=CPU).predict(others)
    after = endoshot.load(runs[kind], classes, examples=examples, options=CPU).predict(others)
    assert after.names == ("Hook", "Grasper", "stapler")
    np.testing.assert_allclose(after.mean[:, :2], before.mean, atol=1e-5)
    np.testing.assert_array_equal(after.thresholds[:2], before.thresholds)
    assert f1_score(others["labels"] == "stapler", after.present[:, 2]) > 0.9


def test_the_order_of_the_classes_changes_no_threshold(runs, site):
    examples = site[0].assign(labels=["stapler|bag", "bag", "", "stapler", "", "bag"] * 2)
    one, other = (
        endoshot.load(runs["bare"], classes, examples=examples, options=CPU).thresholds
        for classes in (["stapler", "bag"], ["bag", "stapler"])
    )
    np.testing.assert_allclose(one, other[::-1], atol=1e-6)


def test_the_order_of_the_rows_changes_no_threshold(runs, site):
    one, other = (
        endoshot.load(runs["ridge"], examples=site[0].sample(frac=1, random_state=seed), options=CPU)
        for seed in (0, 1)
    )
    np.testing.assert_array_equal(one.thresholds, other.thresholds)


def test_a_column_of_flags_adds_a_class_unless_it_may_be_a_note_beside_a_known_one(runs, site):
    listed, others = site
    flags = listed.drop(columns="labels").assign(stapler=listed["labels"] == "stapler", fold=1, age=61)
    want, got = (
        endoshot.predict(runs["ridge"], others, examples=one, options=CPU) for one in (listed, flags)
    )
    assert got.names == (*NAMES, "stapler")
    np.testing.assert_array_equal(got.mean, want.mean)
    with pytest.raises(InputError, match="the model lacks stapler"):
        endoshot.load(runs["ridge"], examples=flags.assign(Hook=1))


def test_a_sharpened_score_is_the_text_s_and_scikit_learn_s_regression(runs, site, capsys):
    examples, others = site
    plain = endoshot.load(runs["bare"], ["stapler"], options=CPU)
    [(_, text, features)] = plain.score(plain.gather([examples, others]), "none")
    text, x = text[0, :, 0], unit(features.astype(float))
    ridge = Ridge(alpha=PENALTY * 12 * x[:12].var(0).mean()).fit(x[:12], examples["labels"] == "stapler")
    z_text, z_ridge = ((one - one[:12].mean()) / one[:12].std() for one in (text, ridge.predict(x)))
    want = text[:12].mean() + text[:12].std() * (z_text + 2 * z_ridge) / np.sqrt(5)
    got = endoshot.predict(runs["bare"], others, examples=examples, options=CPU)
    np.testing.assert_allclose(got.mean[:, 0], want[12:], atol=1e-4)

    # With no frame to tell them from, it is the cosine to the examples.
    for rows in ([0, 3, 6], [0]):
        got = endoshot.predict(runs["bare"], others, examples=examples.iloc[rows], options=CPU)
        np.testing.assert_allclose(got.mean[:, 0], (text + x @ unit(x[rows].mean(0)) - 1)[12:], atol=1e-4)
        assert np.isnan(got.thresholds[0]) == (rows == [0])
        assert list(got.doubts) == ([] if rows == [0] else ["stapler"])
    assert "add some frames that do not" in capsys.readouterr().err


def test_a_run_s_training_frames_stand_for_those_without_the_class(runs, site, capsys):
    examples, others = site[0].query("labels == 'stapler'"), site[1]
    got = endoshot.predict(runs["ridge"], others, classes=["Hook"], examples=examples, options=CPU)
    assert "4 example(s) and 40 training frames" in capsys.readouterr().err
    plain, table = endoshot.load(runs["ridge"], options=CPU), pd.read_csv(runs["tiny"].frames)
    training = [runs["tiny"].folder / path for path in table.query("split == 'train'")["path"][4:]]
    chunks = list(plain.score(plain.gather([examples, training, others]), "none"))
    order = np.argsort([row for chunk in chunks for row in chunk.rows])
    x = unit(np.vstack([chunk.features for chunk in chunks])[order].astype(float))
    ridge = Ridge(alpha=PENALTY * 44 * x[:44].var(0).mean()).fit(x[:44], np.arange(44) < 4)
    np.testing.assert_allclose(zscore(got.mean[:, 1]), zscore(ridge.predict(x[44:])), atol=1e-3)
    shown = others["labels"] == "stapler"
    assert got.mean[~shown, 1].mean() < got.thresholds[1] < got.mean[shown, 1].mean()


@pytest.mark.parametrize(
    ("videos", "doubted"), [("aaa", True), ("abb", True), ("aaabbb", False), ([""], False)]
)
def test_a_threshold_from_one_video_is_doubtful(runs, site, videos, doubted):
    examples = site[0].assign(video=(list(videos) * 12)[:12])
    doubts = endoshot.load(runs["bare"], ["stapler"], examples=examples, options=CPU).doubts
    assert doubts == ({"stapler": ONE_VIDEO} if doubted else {})


def test_a_seen_class_changes_only_if_the_examples_show_no_unseen_one(runs, site):
    def hook(labels=None):
        examples = labels and site[0].assign(labels=labels * 4)
        got = endoshot.load(runs["ridge"], ["Hook"], examples=examples, options=CPU).predict(site[1])
        return np.append(got.mean[:, 0], got.thresholds[0])

    np.testing.assert_allclose(hook(["stapler|Hook", "Hook", ""]), before := hook(), atol=1e-5)
    assert not np.allclose(hook(["Hook", "Hook", ""]), before, atol=0.01)


def test_the_command_prints_the_thresholds_in_use(runs, site, tmp_path, capfd):
    examples = site[0].assign(Hook=[0, 1] * 6, Scissors=[1, 1, 0] * 4).drop(columns="labels")
    examples.to_csv(tmp_path / "examples.csv", index=False)
    words = "predict", runs["ridge"], site[1]["path"].iloc[0], "--examples", tmp_path / "examples.csv"
    assert command(*words, "--threshold", "hook=0.5", "--device", "cpu") == 0
    scores, said = capfd.readouterr()
    (tmp_path / "scores.csv").write_text(scores)
    assert read_matrix(tmp_path / "scores.csv", NAMES).shape == (1, 7)
    for line in (r"Hook +0\.5000 +given", r"Scissors +\S+ +examples", r"Grasper +\S+ +validation"):
        assert re.search(line, said)


def test_evaluate_and_onnx_have_the_examples_and_their_frames_are_refused(runs, site, tmp_path, no_report):
    examples, others = site
    model = endoshot.load(runs["densenet"], examples=examples, options=CPU)
    want = model.predict(others).mean
    run = model.evaluate(others, tmp_path / "out")
    np.testing.assert_allclose(run.scores("mean-of-replicates", 0), want, atol=1e-5)
    assert run.classes("phrases-zscore").groups[-1] == "s2"
    for table, cause in ((examples, "the video case0"), (examples.assign(video="x"), "this very frame")):
        with pytest.raises(InputError, match=f"the examples hold {cause}"):
            model.evaluate(table, tmp_path / "out")
    model.export(tmp_path / "model.onnx")
    frames = np.stack([Image.open(path).resize((32, 32), Image.BILINEAR) for path in others["path"]])
    [got] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["scores"], {"frames": frames})
    np.testing.assert_allclose(got, want, atol=1e-4)


def test_onnx_fits_the_examples_in_fp32_as_it_says(runs, site, tmp_path):
    examples, others = site
    endoshot.export(
        runs["ridge"], tmp_path / "a.onnx", examples=examples, options=replace(CPU, precision="bf16")
    )
    frames = np.stack([Image.open(path).resize((48, 48), Image.BILINEAR) for path in others["path"]])
    [got] = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(["scores"], {"frames": frames})
    want = endoshot.predict(runs["ridge"], others, examples=examples, options=CPU).mean
    np.testing.assert_allclose(got, want, atol=1e-4)


def test_evaluate_says_which_thresholds_are_not_validation_s(runs, site, tmp_path, no_figures):
    model = endoshot.load(runs["ridge"], examples=site[0], thresholds={"Hook": 0.25}, options=CPU)
    model.evaluate(site[1], tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert f"not from validation: Hook 0.25 (given), stapler {model.thresholds[-1]:.4g} (examples)" in page
    assert "F1 at thresholds chosen on validation" not in page


def test_examples_of_a_label_that_is_renamed_are_refused(runs, site, tmp_path):
    with pytest.raises(InputError, match="call it Clipper there"):
        endoshot.evaluate(
            runs["ridge"], site[1], tmp_path, examples=site[0], rename={"Stapler": "Clipper"}, options=CPU
        )


def test_the_classes_that_a_site_shows_have_no_say_in_the_scores(runs, site, tmp_path, no_report):
    examples, others = site
    model = endoshot.load(runs["ridge"], ["Scissors"], examples=examples, options=CPU)
    run = model.evaluate(others.replace({"labels": {"": "Hook"}}), tmp_path)
    assert run.classes("phrases-zscore").names == ("Scissors", "stapler", "Hook")
    scores = run.scores("mean-of-replicates", 0)[:, :2]
    np.testing.assert_allclose(scores, model.predict(others).mean, atol=1e-5)


def test_a_renamed_class_takes_its_threshold_under_the_model_s_name(runs, site, tmp_path, no_report):
    def evaluate(name):
        given = {"classes": ["stapler"], "rename": {"stapler": "Clipper"}, "thresholds": {name: 5}}
        return endoshot.evaluate(runs["ridge"], site[1], tmp_path, options=CPU, **given)

    with pytest.raises(InputError, match=r"does not reach --threshold.*call it Clipper there"):
        evaluate("stapler")
    decisions = evaluate("clipper").replicate("mean-of-replicates", 0).decisions
    assert json.loads(decisions.read_text())["thresholds"] == [5]


def test_a_npy_encoder_follows_the_classes_table_whatever_is_scored_beside(runs, site, tmp_path, no_report):
    vectors = np.load(runs["tiny"].vectors)
    np.save(tmp_path / "two.npy", [vectors[1] + vectors[3], vectors[2]])
    given = {"encoder": tmp_path / "two.npy", "thresholds": {"Clipper": 0}, "options": CPU}
    model = endoshot.load(runs["densenet"], ["stapler", "Hook"], **given)
    run = model.evaluate(site[1].replace({"labels": {"": "Grasper"}}), tmp_path / "out")
    assert run.classes("phrases-zscore").names == ("stapler", "Hook", "Clipper", "Grasper")
    scores = run.scores("mean-of-replicates", 0)[:, :3]
    np.testing.assert_allclose(scores, model.predict(site[1]).mean, atol=1e-5)


@pytest.mark.parametrize("change", ["examples", "context", "nothing"])
def test_a_pretrained_model_is_also_shown_without_examples_and_context(
    runs, site, tmp_path, no_figures, change
):
    examples, others = site
    given = {"examples": {"examples": examples}, "context": {"context": "video"}}.get(change, {})
    endoshot.evaluate(runs["bare"], others, tmp_path, classes=["stapler", "Hook"], options=CPU, **given)
    rows = set(pd.read_csv(tmp_path / "report/means.csv")["variant"])
    assert rows == ({"untrained", "untrained/untrained"} if given else {"untrained"})
    assert all("untrained, raw" in one.title for one in gathered(tmp_path).scored)
    assert (tmp_path / "report/gains.csv").exists() == bool(given)


@pytest.mark.parametrize("kind", ["ridge", "bare"])
def test_the_untrained_row_of_a_lone_class_is_what_it_is_among_others(runs, site, tmp_path, no_report, kind):
    def untrained(out, classes):
        given = {"classes": classes, "examples": site[0], "options": CPU}
        run = endoshot.evaluate(runs[kind], site[1], tmp_path / out, **given)
        return untrained_scores(run, *run.record.variants)[:, 0]

    alone = untrained("alone", ["stapler"])
    np.testing.assert_allclose(alone, untrained("all", ["stapler", *NAMES]), atol=1e-5)
    if kind == "bare":
        want = endoshot.predict(runs[kind], site[1], classes=["stapler"], options=CPU).mean[:, 0]
        np.testing.assert_allclose(alone, want, atol=1e-5)


def test_a_class_without_a_sentence_leaves_the_others_theirs_in_the_untrained_row(
    runs, site, tmp_path, no_report
):
    def untrained(out, phrase):
        classes = pd.concat(
            [pd.read_csv(runs["tiny"].classes), pd.DataFrame([{"name": "stapler", "phrase": phrase}])]
        )
        run = endoshot.evaluate(
            runs["ridge"], site[1], tmp_path / out, classes=classes[["name", "phrase"]], options=CPU
        )
        return untrained_scores(run, "phrases-zscore")

    np.testing.assert_array_equal(untrained("blank", ""), untrained("named", "stapler"))


def test_bad_examples_are_refused_before_a_model_is_loaded(runs, site, monkeypatch):
    monkeypatch.setattr("endoshot.engine.inference.origins.describe", None)
    for examples, cause in [
        (site[0].assign(labels=""), "no example has a label"),
        (site[0][["path"]], "need a column 'labels'"),
        (site[0][:1].assign(path="gone.png"), "row 2: gone.png"),
        (3, "not int"),
        *(
            (site[0][:2].assign(labels=["Hook", cell]), "row 3: unknown class")
            for cell in ("Hook, Bag", "Hook;Bag", "['Hook']", "None", "N/A", "0")
        ),
    ]:
        with pytest.raises(InputError, match=cause):
            endoshot.load(
                runs["bare"], ["Hook"], examples=examples, options=replace(CPU, skip_unreadable=True)
            )
