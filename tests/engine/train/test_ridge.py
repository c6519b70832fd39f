"""The closed-form head, examples and context, on a file of synthetic features."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import f1_score, roc_auc_score
from tiny import NAMES, read_csv, read_matrix, write_csv

import endoshot
from endoshot import InputError
from endoshot.engine.model import moments, ridge
from endoshot.engine.model.moments import unit, weighted_moments
from endoshot.engine.model.ridge import rows_of_text
from endoshot.engine.plan.sampling import draw_examples, resample
from endoshot.engine.run.tensor_files import read_tensors
from endoshot.engine.run.validation import thresholds_of

VARIANT, SEEN, UNSEEN, S2 = "phrases-zscore", [0, 2, 4], [1, 3, 5, 6], [3, 6]
pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def data(tiny):
    """Eight videos of scenes of ten frames, 20 s apart. A class looks only partly like its text."""
    random, videos = np.random.default_rng(0), np.repeat(range(8), 200)
    truth = np.repeat(random.random((160, 7)) < [0.7, 0.15, 0.3, 0.15, 0.3, 0.15, 0.15], 10, 0)
    splits = ["train"] * 4 + ["val"] * 2 + ["test"] * 2
    rows = [
        {
            "path": f"v{v}/{25 * (i + i // 10 * 20)}.png",
            "labels": "|".join(np.array(NAMES)[own]),
            "video": f"v{v}",
            "split": splits[v],
        }
        for i, (own, v) in enumerate(zip(truth, videos, strict=True))
    ]
    write_csv(tiny.frames, rows)
    vectors = np.load(tiny.vectors)
    looks = vectors - vectors.mean(0) + 1.5 * random.normal(size=vectors.shape)
    tiny.features = (truth @ looks + 3 * random.normal(size=(len(rows), 24)) + 5).astype(np.float32)
    tiny.truth, tiny.videos = truth, videos

    def run(name, **changes):
        np.save(tiny.folder / f"{name}.npy", tiny.features)
        return tiny.train(
            tiny.folder / name, **{"backbone": tiny.folder / f"{name}.npy", "head": "ridge"} | changes
        )

    tiny.run = run
    return tiny


def scores_of(run, replicate=0):
    return read_matrix(run.replicate(VARIANT, replicate).scores)


def auroc(data, run, columns):
    return roc_auc_score(data.truth[1200:, columns], scores_of(run)[:, columns])


def test_progress_is_shown_with_fewer_frames_than_a_batch(data, heard, monkeypatch):
    monkeypatch.setattr("endoshot.engine.train.progress.FIRST_LINE_SECONDS", 0)
    assert data.run("few", batch_size=512).finished(VARIANT) == [0, 1]
    assert any(line.startswith("replicates ") for line in heard)


def test_the_closed_form_is_scikit_learns_whatever_shares_the_pass(data, monkeypatch):
    for name, value in {"ROWS": 300, "COLUMNS": 7, "PASS_BYTES": 2 * 8 * 32**2}.items():
        monkeypatch.setattr(moments, name, value)
    draws = [resample(np.arange(start, 1500), 0, 1) for start in (0, 700, 1490)]
    found = weighted_moments(data.features, data.truth, draws, torch.device("cpu"))
    for rows, own in zip(draws, found, strict=True):
        x = unit(data.features[rows].astype(np.float64))
        right = Ridge(alpha=moments.PENALTY * len(x) * x.var(0).mean()).fit(x, data.truth[rows].astype(float))
        weights = own.whitened(own.cross)
        np.testing.assert_allclose(weights, right.coef_, atol=2e-5)
        np.testing.assert_allclose(own.rates - weights @ own.mean, right.intercept_, atol=2e-5)


def test_a_replicates_seen_scores_are_the_regression_on_its_resample(data):
    run, truth = data.run("run"), data.truth
    rows = resample(np.flatnonzero((data.videos < 4) & truth.any(1) & ~truth[:, UNSEEN].any(1)), 0, 1)
    x = unit(data.features[rows])
    model = Ridge(alpha=moments.PENALTY * len(x) * x.var(0).mean()).fit(x, truth[rows][:, SEEN].astype(float))
    for ours, right in zip(
        scores_of(run, 1)[:, SEEN].T, model.predict(unit(data.features[1200:])).T, strict=True
    ):
        assert np.corrcoef(ours, right)[0, 1] > 1 - 1e-7  # calibration only scales and shifts them


def test_text_examples_and_context_each_help_unseen_classes(data):
    steps = [{}, {"shuffle_text": True}, {"shots": 20}, {"context": "video"}]
    text, shuffled, shots, context = (
        auroc(data, data.run(f"run{i}", replicates=1, **changes), UNSEEN) for i, changes in enumerate(steps)
    )
    assert shuffled + 0.2 < text < min(shots, context) - 0.02


def test_seen_scores_are_log_odds_and_decisions_on_unseen_classes_beat_always_present(data):
    run, truth = data.run("run", shots=20), data.truth[1200:]
    scores, thresholds = scores_of(run), thresholds_of(run, VARIANT, [0])
    np.testing.assert_allclose(
        (1 / (1 + np.exp(-scores[:, SEEN]))).mean(0), truth[:, SEEN].mean(0), atol=0.15
    )
    assert thresholds.unseen_doubt is None and thresholds.added != thresholds.own[3]
    assert thresholds.own.tolist() == pytest.approx(
        json.loads(run.replicate(VARIANT, 0).decisions.read_text())["thresholds"], abs=1e-4
    )
    for c in S2:
        assert (
            f1_score(truth[:, c], scores[:, c] >= thresholds.own[c])
            > f1_score(truth[:, c], np.ones(400)) + 0.1
        )


def test_the_lift_lets_unseen_classes_win_their_frames(data, monkeypatch):
    def strict(name):
        metrics = data.run(name, replicates=1).outcomes(VARIANT)[0].metrics
        return np.array([metrics[group]["strict_accuracy"] for group in ("s2", "harmonic")])

    lifted = strict("lifted")
    monkeypatch.setattr(ridge, "LIFTS", np.zeros(1))
    assert (lifted - strict("plain") > [0.1, 0.03]).all()


def test_validation_shows_when_decisions_are_no_better_than_always_present(data):
    np.save(data.vectors, -np.load(data.vectors))
    assert "did not beat 'always present'" in thresholds_of(data.run("run"), VARIANT, [0, 1]).unseen_doubt


def test_a_class_in_every_validation_frame_is_centred_on_the_training_frames(data):
    data.edit(lambda rows: [row.update(labels=f"{row['labels']}|{NAMES[1]}") for row in rows[800:1200]])
    tensors, _ = read_tensors(data.run("run").replicate(VARIANT, 0).weights)
    trained_on = unit(data.features[(data.videos < 4) & data.truth.any(1) & ~data.truth[:, UNSEEN].any(1)])
    rows = tensors["class_rows"].numpy()
    of_centre = rows[:, :-2] @ np.stack([trained_on.mean(0), tensors["ridge.centre"]], 1) + rows[:, -2:-1]
    assert of_centre[1, 0] == pytest.approx(of_centre[6, 1], abs=1e-4)


def test_a_class_added_by_its_text_gets_the_row_that_it_would_have_had(data):
    tensors, _ = read_tensors(data.run("run").replicate(VARIANT, 1).weights)
    rows = rows_of_text(tensors, tensors["class_vectors"].numpy()[[6]])
    np.testing.assert_allclose(rows, tensors["class_rows"][[6]], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [{"shots": 5, "context": "video"}, {"head": "adapter", "epochs": 1, "context": "video"}],
    ids=["ridge", "adapter"],
)
def test_a_score_depends_on_no_test_label_and_no_other_test_video(data, settings):
    before, random = data.run("before", **settings), np.random.default_rng(1)
    data.features[1400:] = random.normal(size=(200, 24))
    data.edit(lambda rows: [row.update(labels=random.choice(NAMES)) for row in rows[1200:]])
    data.edit(lambda rows: [row.update(path=f"other/{i}.png") for i, row in enumerate(rows[1400:])])
    after = data.run("after", **settings)
    np.testing.assert_array_equal(scores_of(before)[:200], scores_of(after)[:200])
    assert not np.allclose(scores_of(before)[200:], scores_of(after)[200:])
    np.testing.assert_array_equal(*(thresholds_of(run, VARIANT, [0]).own for run in (before, after)))


def test_the_closed_form_needs_no_whole_batch(data):
    np.testing.assert_allclose(
        scores_of(data.run("large", batch_size=4096)), scores_of(data.run("small")), atol=1e-5
    )


def test_a_file_of_features_that_is_listed_twice_is_scored_once(data):
    run, features = data.run("run"), data.folder / "run.npy"
    assert len(endoshot.predict(run.folder, [features, features]).mean) == len(data.features)


def test_an_export_takes_the_best_replicate_on_validation(data):
    run = data.run("run", replicates=6)
    figures = [
        json.loads(run.replicate(VARIANT, i).validation.read_text())["all"]["macro_f1"] for i in range(6)
    ]
    assert endoshot.export(run.folder, data.folder / "a.safetensors")[1] == np.argmax(figures) > 0


def test_score_takes_every_class_of_a_rotation_as_unseen(data):
    run = data.run("run", replicates=1, rotate_unseen=True)
    found = endoshot.score(run.replicate(VARIANT, 0).scores, data.frames, data.classes)
    assert np.isnan(found["seen", "auroc"])
    assert found["s2", "auroc"] == pytest.approx(auroc(data, run, list(range(7))))


def test_without_shots_no_frame_of_an_s2_class_has_a_say(data):
    before = data.run("before")
    data.features[:1200][data.truth[:1200, S2].any(1)] *= -1
    np.testing.assert_array_equal(scores_of(before), scores_of(data.run("after")))


def test_examples_come_from_training_videos_and_a_lack_of_them_is_said(data):
    def hide(rows):
        for row in rows[:800]:
            row["labels"] = row["labels"].replace("Irrigator", "Bipolar")

    data.edit(hide)
    few, none = data.run("few", shots=5), data.run("none")
    np.testing.assert_array_equal(scores_of(few)[:, 6], scores_of(none)[:, 6])
    assert not np.allclose(scores_of(few)[:, 3], scores_of(none)[:, 3])
    assert any("Irrigator has 0 of its 5 examples" in one for one in few.record.variants[VARIANT].warnings)


def test_more_shots_keep_the_earlier_ones_and_replicates_differ(tiny):
    def draw(shots, replicate):
        return draw_examples(
            np.arange(99), tiny.settings(backbone="f.npy", head="ridge", shots=shots), replicate, 3
        )

    assert draw(5, 0).tolist() == draw(20, 0).tolist()[:5] != draw(5, 1).tolist()


def test_folds_and_rotations_give_what_each_would_alone(data):
    run = data.run("run", rotate_unseen=True, replicates=1)
    groups = {"Scissors": "seen", "Irrigator": "seen", "Hook": "s2"}
    np.testing.assert_allclose(
        scores_of(run)[:, 2], scores_of(data.run("one", groups=groups))[:, 2], atol=1e-4
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [({"video": ""}, "needs the column 'video'"), ({"path": "v7/last.png"}, "has no number in its name")],
)
def test_context_needs_videos_and_times(data, change, message):
    data.edit(lambda rows: rows[-1].update(change))
    with pytest.raises(InputError, match=f"row {len(read_csv(data.frames)) + 1}: .*{message}"):
        data.run("run", context="video")


@pytest.mark.parametrize("split", ["val", "test"])
@pytest.mark.parametrize("change", [{"video": "v8"}, {"frame": 1}], ids=["video", "frame"])
def test_a_run_with_context_refuses_other_videos_and_times(data, split, change):
    data.edit(lambda rows: [row.update(frame=i) for i, row in enumerate(rows)])
    before = scores_of(data.run("run", context="video", replicates=1))
    data.run("plain", replicates=1)
    data.edit(lambda rows: [row.update(video=f"case_{row['video']}") for row in rows])  # only their names
    np.testing.assert_array_equal(scores_of(data.run("run", context="video", replicates=1)), before)
    data.edit(
        lambda rows: [r for r in rows if (r["split"], r["labels"]) == (split, NAMES[0])][-1].update(change)
    )
    with pytest.raises(InputError, match=f"different run:\n  {split} videos and times"):
        data.run("run", context="video")
    assert data.run("plain").finished(VARIANT) == [0, 1]


def test_a_new_variant_cannot_change_the_test_videos_of_one_with_context(data):
    run = data.run("run", context="video", replicates=1)
    own = run.record.variants[VARIANT].settings
    asked = data.frames, data.classes, run.folder
    variants = {VARIANT: own, "plain": replace(own, context="none")}
    endoshot.study(*asked, variants, data.options(replicates=1))
    data.edit(lambda rows: rows[-1].update(video="v8"))
    with pytest.raises(InputError, match="test videos and times"):
        endoshot.study(*asked, {"plain": variants["plain"]}, data.options(replicates=1))


@pytest.mark.parametrize("shared", [np.full(64, 3e3), 1e4 * np.eye(64)[0]])
def test_a_large_part_that_all_frames_share_leaves_the_covariance_whole(shared):
    random = np.random.default_rng(0)
    features, truth = (
        (random.normal(size=(600, 64)) + shared).astype(np.float32),
        random.random((600, 1)) < 0.3,
    )
    [found] = weighted_moments(features, truth, [np.arange(600)], torch.device("cpu"))
    right = np.cov(unit(features.astype(float)).T, bias=True)
    assert np.linalg.norm(found.covariance - right) < 1e-3 * np.linalg.norm(right)
