"""Folds, rotations, sweeps and decisions, on a file of features."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fabricated_runs import gathered
from pictures import save_video
from PIL import Image
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score
from tiny import GROUPS, NAMES, numbers_of, read_csv, read_matrix, write_csv

import endoshot
from endoshot import InputError
from endoshot.engine.cli import main
from endoshot.engine.inference.replicates import choose_replicates
from endoshot.engine.plan.parts import fold_tables
from endoshot.engine.report import provenance
from endoshot.engine.report.comparisons import compare
from endoshot.engine.report.examples import find_examples
from endoshot.engine.report.method_notes import method_notes
from endoshot.engine.report.tables.by_class import class_table
from endoshot.engine.report.tables.special import sweeps_table
from endoshot.engine.run.untrained import is_untrained
from endoshot.engine.run.validation import choose_variant
from endoshot.engine.train import pool
from endoshot.loaders import store
from endoshot.loaders.tables.frames import Frames

VARIANT = "phrases-zscore"


def shown(rows):
    return np.array([[name in row["labels"].split("|") for name in NAMES] for row in rows])


@pytest.fixture
def data(tiny):
    """Eight videos of unequal length, with features that give their classes away."""
    random = np.random.default_rng(0)
    videos = np.repeat(range(8), range(30, 70, 5))
    truth = random.random((len(videos), 7)) < [0.5, 0.12, 0.4, 0.12, 0.4, 0.12, 0.12]
    splits = ["train"] * 5 + ["val", "test", "test"]
    rows = [
        {"path": f"{i}.png", "labels": "|".join(np.array(NAMES)[own]), "video": f"v{v}", "split": splits[v]}
        for i, (own, v) in enumerate(zip(truth, videos, strict=True))
    ]
    write_csv(tiny.frames, rows)
    vectors = np.load(tiny.vectors)
    np.save(tiny.folder / "f.npy", truth @ (vectors - vectors.mean(0)) + random.normal(size=(len(rows), 24)))
    tiny.more = {"backbone": tiny.folder / "f.npy", "head": "adapter"}
    return tiny


def value(folder, group, metric, replicate=0, file="results.csv", variant=VARIANT):
    wanted = [variant, str(replicate), group, metric]
    [found] = [float(row["value"]) for row in read_csv(folder / file) if list(row.values())[:4] == wanted]
    return found


def defined(folder):
    return {(row["group"], row["metric"]) for row in read_csv(folder / "results.csv") if row["value"]}


def test_folds_test_each_video_once_share_lanes_and_are_pooled(data, tmp_path, monkeypatch, no_figures):
    built, original = [], pool.build_lanes
    monkeypatch.setattr(pool, "build_lanes", lambda *arguments: built.append(1) or original(*arguments))
    data.edit(lambda rows: [row.pop("split") for row in rows])
    run = data.train(tmp_path / "run", folds=3, **data.more)
    assert len(built) == 1
    rows, tested, precisions = {row["path"]: row for row in read_csv(data.frames)}, [], []
    for k in range(3):
        fold = tmp_path / f"run/fold-{k}"
        test, val = (
            {r["video"] for r in read_csv(fold / n)}
            for n in ("test-frames.csv", f"{VARIANT}/validation-frames.csv")
        )
        assert val and not val & test
        tested += test
        truth = shown(rows[one["path"]] for one in read_csv(fold / VARIANT / "01/scores.csv"))
        precisions.append(average_precision_score(truth, read_matrix(fold / VARIANT / "01/scores.csv")))
        assert (fold / "results.csv").exists() and not (fold / "report.html").exists()
    assert sorted(tested) == [f"v{v}" for v in range(8)]
    assert sorted(one["path"] for one in read_csv(run.folder / VARIANT / "01/scores.csv")) == sorted(rows)
    assert value(run.folder, "all", "map", 1) == pytest.approx(np.mean(precisions))
    write_csv(tmp_path / "reversed.csv", read_csv(data.classes)[::-1])
    scored = endoshot.score(run.folder / VARIANT / "01/scores.csv", data.frames, tmp_path / "reversed.csv")
    assert scored["all", "map"] == pytest.approx(np.mean(precisions))
    assert all(
        row["videos_low"] for row in read_csv(run.folder / "report/means.csv") if row["metric"] == "auroc"
    )
    assert {row["part"] for row in read_csv(run.folder / "report/parts.csv")} == {
        f"fold-{k}" for k in range(3)
    }
    assert [one.variant for one in endoshot.status(run.folder)][::2] == [
        f"fold-{k}/{VARIANT}" for k in range(3)
    ]
    with pytest.raises(InputError, match="is the mean of its folds"):
        endoshot.export(run.folder, tmp_path / "model.safetensors")

    # The last fold is an ordinary run on its splits, whatever lanes it shared.
    data.edit(
        lambda all_rows: [
            r.update(split="test" if r["video"] in test else "val" if r["video"] in val else "train")
            for r in all_rows
        ]
    )
    monkeypatch.setattr("endoshot.engine.report.page.write_page", lambda *arguments: None)
    assert numbers_of(data.train(tmp_path / "alone", **data.more).folder) == numbers_of(fold)


@pytest.mark.usefixtures("no_report")
class TestWithoutReport:
    def test_folds_resume_grow_and_refuse_another_division(self, data, tmp_path):
        whole = data.train(tmp_path / "whole", folds=2, replicates=3, backend="reference", **data.more)
        data.train(tmp_path / "run", folds=2, backend="reference", **data.more)
        endoshot.open_run(tmp_path / "run/fold-1").replicate(VARIANT, 0).reopen()
        assert main(["report", str(tmp_path / "run")]) == 0
        assert endoshot.open_run(tmp_path / "run").finished(VARIANT) == [1]
        data.train(tmp_path / "run", folds=2, replicates=3, **data.more)
        assert numbers_of(tmp_path / "run") == numbers_of(whole.folder)
        for changes in (
            {"folds": 3},
            {},
            {"rotate_unseen": True},
            {"folds": 2, "rotate_unseen": True},
            {"folds": 2, "margin": 0.1},
        ):
            with pytest.raises(InputError, match="holds a different run"):
                data.train(tmp_path / "run", **data.more | changes)

    def test_a_fold_column_decides(self, data, tmp_path):
        data.edit(lambda rows: [row.update(Fold=f"{int(row['video'][1]) // 4 + 9}.0") for row in rows])
        data.train(tmp_path / "run", folds=2, replicates=1, **data.more)
        assert {row["video"] for row in read_csv(tmp_path / "run/fold-0/test-frames.csv")} == {
            "v0",
            "v1",
            "v2",
            "v3",
        }
        for change, count, cause in [
            ({}, 3, "has 2: 9, 10"),
            ({"Fold": "10"}, 2, "video v0 is in fold 10 here"),
            ({"Fold": ""}, 2, "row 5: no fold"),
            ({"video": ""}, 2, "row 5: --folds divides by video"),
        ]:
            data.edit(lambda rows, change=change: rows[3].update(change))
            with pytest.raises(InputError, match=cause):
                data.train(tmp_path / "other", folds=count, **data.more)
        assert not (tmp_path / "other").exists()

    def test_folds_on_frames_decode_once(self, tiny, tmp_path, monkeypatch):
        opened = []
        monkeypatch.setattr(store, "_build", lambda *a, write=store._build: opened.append(1) or write(*a))
        tiny.edit(lambda rows: [row.update(video=f"v{i % 5}") for i, row in enumerate(rows)])
        run = tiny.train(
            tmp_path / "run", folds=2, replicates=1, epochs=1, batch_size=4, image_size=64, stride=2
        )
        assert len(opened) == 1
        assert run.scores(VARIANT, 0).shape == (81, 7)

    def test_each_class_takes_its_turn_as_s2(self, data, tmp_path):
        run = data.train(tmp_path / "run", rotate_unseen=True, replicates=1, **data.more)
        truth, areas = shown(read_csv(run.folder / "test-frames.csv")), []
        for c in range(7):
            turn = endoshot.open_run(run.folder / f"unseen-{c}")
            others = [group.replace("s2", "seen") for group in GROUPS]
            assert list(turn.classes(VARIANT).groups) == [*others[:c], "s2", *others[c + 1 :]]
            assert not turn.validation_frames(VARIANT).labels[:, c].any()
            assert "only one class" not in "".join(turn.record.variants[VARIANT].warnings)
            areas.append(roc_auc_score(truth[:, c], turn.scores(VARIANT, 0)[:, c]))
        assert value(run.folder, "s2", "auroc") == pytest.approx(np.mean(areas))
        assert defined(run.folder) == {(g, m) for g in ("s2", "all") for m in ("auroc", "map", "video_map")}
        assert (
            ("s2", "accuracy") not in defined(turn.folder) > {("seen", "accuracy"), ("s2", "strict_accuracy")}
        )
        report = gathered(run.folder)
        assert class_table("f1", report) is None and find_examples(report, tmp_path) == []

        pooled = run.scores(VARIANT, 0)
        for path in (turn.folder / "test-frames.csv", turn.replicate(VARIANT, 0).scores):
            write_csv(path, read_csv(path)[::-1])
        endoshot.write_report(run.folder)
        assert np.array_equal(run.scores(VARIANT, 0), pooled)

    def test_a_model_says_that_its_sweep_was_tied(self, data, tmp_path, heard):
        base = data.settings(**data.more, epochs=1, sweep="tuned")
        variants = {"a": base, "b": base, "alone": replace(base, sweep=None)}
        run = endoshot.study(
            data.frames, data.classes, tmp_path / "run", variants, data.options(replicates=1)
        )
        said = f"{run.folder}: a, b tie on validation, and the earliest stands"
        assert choose_replicates(run, "alone", None).variant == "alone" and said not in "".join(heard)
        assert choose_replicates(run, "tuned", None).variant == "a" and said in "".join(heard)
        assert "a, b tie" in sweeps_table(gathered(run.folder)).note

    @pytest.mark.parametrize("is_deleted", [False, True])
    def test_damage_gives_no_sweep_to_its_loser_unannounced(self, data, tmp_path, capsys, is_deleted):
        base = data.settings(**data.more, sweep="tuned")
        variants = {"ruined": replace(base, shuffle_text=True), "valid": base}
        options = data.options(folds=2, replicates=1)
        run = endoshot.study(data.frames, data.classes, tmp_path / "run", variants, options)
        fold, results = endoshot.open_run(run.folder / "fold-0"), (run.folder / "results.csv").read_text()
        files = fold.replicate("valid", 0)
        (files.folder / "history.csv").write_text("saved anew")
        assert choose_variant(fold, "tuned") == "valid"
        with pytest.raises(InputError, match="fold-0 has lost all scores of valid"):
            endoshot.write_report(run.folder)
        assert (run.folder / "results.csv").read_text() == results

        files.validation.write_text("{}")
        if is_deleted:
            shutil.rmtree(fold.folder / "valid")
        doubt = "1 replicate(s) of valid are unfinished or damaged, so the sweep is decided without them"
        assert choose_replicates(fold, "tuned", None).variant == "ruined" and doubt in capsys.readouterr().err
        with pytest.raises(InputError, match=r"lost all scores of valid.* delete .*fold-0/results\.csv"):
            endoshot.write_report(run.folder)
        (fold.folder / "results.csv").unlink()
        endoshot.write_report(run.folder)
        assert f"fold-0: {doubt}" in endoshot.open_run(run.folder).record.variants["tuned"].warnings

    def test_a_sweep_over_folds_and_rotations_is_decided_within_each(self, data, tmp_path):
        base = data.settings(**data.more, sweep="tuned", epochs=1)
        variants = {"ruined": replace(base, shuffle_text=True), "valid": base}
        options = data.options(folds=2, rotate_unseen=True, replicates=1)
        run = endoshot.study(data.frames, data.classes, tmp_path / "run", variants, options)
        assert list(run.record.variants) == ["tuned"]
        own = [read_matrix(run.folder / f"fold-{k}/unseen-4/valid/00/scores.csv")[:, 4] for k in range(2)]
        np.testing.assert_allclose(run.scores("tuned", 0)[:, 4], np.concatenate(own), atol=1e-7)
        assert {metric for _, metric in defined(run.folder)} == {"auroc", "map", "video_map"}
        within = [value(run.folder / f"fold-{k}", "s2", "auroc", variant="tuned") for k in range(2)]
        assert value(run.folder, "s2", "auroc", variant="tuned") == pytest.approx(np.mean(within))
        assert "went to valid in " in method_notes(gathered(run.folder))["Sweeps"][0]

    def test_the_report_of_rotations_says_how_variants_group_the_other_classes(self, data, tmp_path):
        base = data.settings(**data.more, epochs=1, no_s2_text=True)
        variants = {"a": base, "b": replace(base, groups={"Bipolar": "seen", "SpecimenBag": "seen"})}
        options = data.options(rotate_unseen=True, replicates=1)
        report = gathered(
            endoshot.study(data.frames, data.classes, tmp_path / "run", variants, options).folder
        )
        notes = method_notes(report)
        assert [text.partition("Outside their turns, ")[2] for text in notes["Groups"]] == [
            "these are in s1, and the others seen: Bipolar, SpecimenBag.",
            "all classes are seen.",
        ]
        [text] = notes["Unseen text"]
        assert "(a): The text of s1 enters training" in text
        assert compare(report)[0].changed == ["groups"] and "groups" not in provenance.settings(report)

    def test_a_name_means_what_the_last_command_made_it(self, data, tmp_path):
        config, out = tmp_path / "v.toml", tmp_path / "run"
        more = "--backbone", data.more["backbone"], "--head", "adapter", "--config", config, "--folds", 2
        for shuffled, replicates, own in [
            ("[true, false]", 2, "a+shuffle_text=False"),
            ("true", 1, "a"),
            ("[true, false]", 2, "a+shuffle_text=False"),
            ("[true]", 2, "a+shuffle_text=True"),
        ]:
            config.write_text(f"[variants.kept]\n[variants.a]\nshuffle_text = {shuffled}\n")
            assert main(data.words(out, *more, "--replicates", replicates, command="study")) == 0
            folds = [read_matrix(out / f"fold-{k}" / own / "00/scores.csv") for k in range(2)]
            np.testing.assert_array_equal(read_matrix(out / "a/00/scores.csv"), np.concatenate(folds))
            assert len(list(out.glob("a/*/scores.csv"))) == replicates
            within = [value(out / f"fold-{k}", "s2", "auroc", variant=own) for k in range(2)]
            assert value(out, "s2", "auroc", variant="a") == pytest.approx(np.mean(within))
            assert endoshot.export(out / "fold-0", tmp_path / "model.safetensors", "a")[0] == own
            assert {one.name for one in gathered(out / "fold-0").scored} == {"kept", own}
            if replicates == 1:
                assert (out / "a/01/notes.txt").read_text() == "mine"
            (out / "a/01/notes.txt").write_text("mine")

    def test_predict_takes_the_setting_that_followed_a_sweep_also_in_an_older_run(self, tiny, tmp_path):
        base, out = tiny.settings(epochs=1), tmp_path / "run"
        for variants in ({"a+1": replace(base, sweep="a")}, {"a": replace(base, seed=1)}):
            options = tiny.options(replicates=1)
            run = endoshot.study(tiny.frames, tiny.classes, out, {"kept": base} | variants, options)
        images = [tiny.folder / path for path in run.test_frames().paths]
        for replaced in (["a+1"], []):  # older releases did not record it
            run.record.replaced = replaced
            run.save()
            found = endoshot.predict(out, images, variant="a").mean
            np.testing.assert_allclose(found, run.scores("a", 0), atol=1e-4)

    def test_decisions_use_thresholds_from_validation_and_a_video_gets_a_timeline(self, tiny, tmp_path):
        pytest.importorskip("av")
        run = tiny.train(tmp_path / "run")
        val = [
            row
            for row in read_csv(tiny.frames)
            if row["split"] == "val" and not shown([row])[0, [3, 6]].any()
        ]
        on_val = endoshot.predict(run.folder, [tiny.folder / row["path"] for row in val], decide=True)
        truth = shown(val)[:, 0]
        assert f1_score(truth, on_val.present[:, 0]) == max(
            f1_score(truth, on_val.mean[:, 0] >= t) for t in on_val.mean[:, 0]
        )
        np.testing.assert_allclose(
            on_val.thresholds[[3, 6]], np.quantile(on_val.mean[:, [3, 6]], 0.85, 0), atol=1e-5
        )

        save_video(tmp_path / "clip.mp4")
        words = [
            "predict",
            run.folder,
            tmp_path / "clip.mp4",
            "--out",
            tmp_path / "s.csv",
            "--decisions",
            tmp_path / "d.csv",
        ]
        assert main(list(map(str, [*words, "--timeline", tmp_path / "t.txt"]))) == 2
        assert main(list(map(str, [*words, "--timeline", tmp_path / "t.png"]))) == 0
        np.testing.assert_array_equal(
            read_matrix(tmp_path / "d.csv"), read_matrix(tmp_path / "s.csv") >= on_val.thresholds
        )
        with Image.open(tmp_path / "t.png") as picture:
            assert np.asarray(picture).std() > 10
        run.replicate(VARIANT, 1).validation_scores.unlink()
        with pytest.raises(InputError, match="no thresholds can be chosen"):
            endoshot.predict(run.folder, tmp_path / "clip.mp4", decide=True)


def test_a_sweep_does_not_take_the_folder_of_another_method(data, tmp_path, no_figures):
    def study(**sweeps):
        variants = {name: data.settings(**data.more, sweep=sweep) for name, sweep in sweeps.items()}
        options = data.options(folds=2, replicates=1)
        return endoshot.study(data.frames, data.classes, tmp_path / "run", variants, options)

    scores = study(a=None).replicate("a", 0).scores
    endoshot.score(scores, data.frames, data.classes, into=tmp_path / "run", name="rival")
    with pytest.raises(InputError, match="rival is not part of a run"):
        study(a=None, b="rival")
    assert study(a=None, b="own").finished("own") == study(a=None, b="own").finished("rival") == [0]


def test_no_output_replaces_a_file_of_the_user_s_or_of_another_fold(data, tmp_path, no_report):
    def train(**changes):
        return data.train(tmp_path / "run", **data.more, folds=2, replicates=1, **changes)

    (mine := tmp_path / "run/fold-0/validation.csv").parent.mkdir(parents=True)
    mine.write_text("mine")
    for is_rotated in (False, True):
        with pytest.raises(InputError, match=r"validation\.csv is not part of a run"):
            train(rotate_unseen=is_rotated)
    mine = mine.rename(tmp_path / "mine.safetensors")
    other = endoshot.open_run(train().folder / "fold-1").replicate(VARIANT, 0).weights
    with pytest.raises(InputError, match="a part of the run"):
        endoshot.export(tmp_path / "run/fold-0", other)
    mine.chmod(0o600)
    endoshot.export(tmp_path / "run/fold-0", mine)
    assert mine.stat().st_mode & 0o777 == 0o600 and mine.stat().st_size > 4


def test_a_python_call_replaces_only_its_own_file_of_variants(data, tmp_path, no_report):
    (mine := tmp_path / "run/repeat.toml").parent.mkdir()
    mine.write_text("[variants.mine]\n")
    with pytest.raises(InputError, match=r"repeat\.toml is not part of a run"):
        data.train(mine.parent, **data.more, replicates=1)
    assert [path.read_text() for path in mine.parent.iterdir()] == ["[variants.mine]\n"]
    # As a run leaves it that was refused at its first step.
    (data.train(tmp_path / "other", **data.more, replicates=1).folder / "repeat.toml").replace(mine)
    data.train(mine.parent, **data.more, replicates=1, seed=3)
    assert endoshot.read_variants(mine)[VARIANT].seed == 3


def test_scores_are_read_below_another_program_s_record(data, tmp_path, no_report):
    run = data.train(tmp_path / "run", **data.more, replicates=1)
    (theirs := tmp_path / "theirs/model/best/scores.csv").parent.mkdir(parents=True)
    (tmp_path / "theirs/run.json").write_text('{"epochs": 3}')
    theirs.write_bytes((ours := run.replicate(VARIANT, 0).scores).read_bytes())
    np.testing.assert_equal(*(endoshot.score(file, data.frames, data.classes) for file in (theirs, ours)))


@pytest.mark.parametrize("name", ["history.csv", "00/curves.png", "notes/history.csv"])
def test_an_untrained_run_with_a_user_s_file_is_not_cleared(data, tmp_path, monkeypatch, no_report, name):
    monkeypatch.setattr("endoshot.engine.train.study.Pool.train", lambda *arguments: None)
    run = data.train(tmp_path / "run", **data.more)
    assert is_untrained(run.folder)
    (mine := run.folder / VARIANT / name).parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    with pytest.raises(InputError, match="--seed"):
        data.train(run.folder, **data.more, seed=3)
    assert mine.read_text() == "mine"


def test_a_report_does_not_erase_the_results_of_replicates_that_are_gone(data, tmp_path, no_figures):
    run = data.train(tmp_path / "run", **data.more, folds=2, replicates=1)
    results, scores = (run.folder / "results.csv").read_text(), run.scores(VARIANT, 0)
    (run.folder / "fold-1" / VARIANT / "00/scores.csv").unlink()
    assert main(["report", str(run.folder)]) == 2
    with pytest.raises(InputError, match="fold-1 has lost all scores"):
        endoshot.write_report(run.folder)
    assert (run.folder / "results.csv").read_text() == results
    assert np.array_equal(run.scores(VARIANT, 0), scores)


def test_nor_does_another_method_or_variant(data, tmp_path, no_figures):
    run = data.train(tmp_path / "run", **data.more, replicates=1)
    results = (run.folder / "results.csv").read_text()
    scores = run.replicate(VARIANT, 0).scores.rename(tmp_path / "scores.csv")
    with pytest.raises(InputError, match=f"lost all scores of {VARIANT}"):
        endoshot.score(scores, data.frames, data.classes, into=run.folder, name="theirs")
    with pytest.raises(InputError, match=f"lost all scores of {VARIANT}"):
        data.train(run.folder, **data.more, replicates=1, normalize="raw")
    assert (run.folder / "results.csv").read_text() == results
    data.train(run.folder, **data.more, replicates=1)
    assert {row["variant"] for row in read_csv(run.folder / "results.csv")} == {
        VARIANT,
        "phrases-raw",
        "theirs",
    }
    run.replicate(VARIANT, 0).conclude(failure="diverged")
    assert "diverged" in endoshot.write_report(run.folder).read_text()


def test_a_deleted_fold_is_trained_again(data, tmp_path, no_figures):
    run = data.train(tmp_path / "run", **data.more, folds=2, replicates=1)
    results = (run.folder / "results.csv").read_text()
    shutil.rmtree(run.folder / "fold-1")
    data.train(run.folder, **data.more, folds=2, replicates=1)
    assert (run.folder / "results.csv").read_text() == results


def test_a_sweep_s_replaced_member_may_be_deleted(data, tmp_path, no_figures):
    base, options = data.settings(**data.more, sweep="tuned", epochs=1), data.options(folds=2, replicates=1)
    for name in ("old", "new"):
        run = endoshot.study(data.frames, data.classes, tmp_path / "run", {name: base}, options)
    results = (run.folder / "results.csv").read_text()
    shutil.rmtree(run.folder / "fold-0/old")
    endoshot.write_report(run.folder)
    assert (run.folder / "results.csv").read_text() == results


@pytest.mark.parametrize("rotated", [False, True])
def test_another_method_joins_no_run_whose_test_frames_it_trained_on(data, tmp_path, no_figures, rotated):
    run = data.train(tmp_path / "run", **data.more, replicates=1, epochs=1, rotate_unseen=rotated)
    scores = shutil.copy(run.replicate(VARIANT, 0).scores, tmp_path / "scores.csv")
    data.edit(lambda rows: [row.update(split="train") for row in rows if row["video"] == "v7"])
    with pytest.raises(InputError, match="row 317: is a train frame here, and a test frame of"):
        endoshot.score(scores, data.frames, data.classes, into=run.folder, name="theirs")
    assert not run.other_methods()


def test_a_report_from_python_pools_the_folds_of_a_stopped_run(data, tmp_path, monkeypatch, no_figures):
    whole = data.train(tmp_path / "whole", **data.more, folds=2, replicates=1).folder
    monkeypatch.setattr("endoshot.engine.train.study.conclude_run", endoshot.open_run)
    stopped = data.train(tmp_path / "stopped", **data.more, folds=2, replicates=1).folder
    assert "No replicate has finished" not in endoshot.write_report(stopped).read_text()
    for name in ("results.csv", "report/means.csv"):
        assert read_csv(stopped / name) == read_csv(whole / name)


def test_decisions_and_labels_in_place_of_scores_are_warned_of(data, tmp_path, no_figures, capsys):
    run = data.train(tmp_path / "run", **data.more, replicates=1)
    frames, names = run.test_frames(), run.classes(VARIANT).names
    files = [str(frames.source(row).path) for row in range(len(frames))]
    table = pd.read_csv(data.frames).assign(path=lambda rows: str(data.frames.parent) + "/" + rows["path"])

    def said(values):
        scores = pd.DataFrame(values, columns=names).assign(path=files)
        endoshot.score(scores, table, data.classes, into=run.folder, name="rival")
        return capsys.readouterr().err, (run.folder / "report.html").read_text()

    scores = run.scores(VARIANT, 0)
    assert not any("a tie decides" in text or "Replacing" in text for text in said(scores))
    assert all("a tie decides the top k" in text for text in said(1 * (scores > np.median(scores))))
    printed, page = said(1 * frames.labels)
    assert "equal the labels" in printed and "equal the labels" in page and "Replacing replicate 0" in printed


def test_a_sweep_without_folds_resumes_beside_a_folder_of_its_name(data, tmp_path, no_report):
    asked = data.frames, data.classes, tmp_path / "run", {"a": data.settings(**data.more, sweep="tuned")}
    endoshot.study(*asked, data.options(replicates=1))
    (tmp_path / "run/tuned").mkdir()
    assert endoshot.study(*asked, data.options()).finished("a") == [0, 1]


@pytest.mark.parametrize("ranks", ["1", "2"])
def test_a_corrected_video_column_gives_the_figures_of_a_fresh_run(
    data, tmp_path, no_figures, monkeypatch, ranks
):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", ranks)
    data.train(tmp_path / "resumed", **data.more)
    before = value(tmp_path / "resumed", "all", "video_map", file="validation.csv")
    data.edit(lambda rows: [row.update(video=row["video"] + "b") for row in rows[::3]])
    resumed, fresh = (data.train(tmp_path / name, **data.more) for name in ("resumed", "fresh"))
    assert value(fresh.folder, "all", "video_map", file="validation.csv") != before
    for file in ("results.csv", "validation.csv"):
        assert read_csv(resumed.folder / file) == read_csv(fresh.folder / file)
    assert resumed.ended(VARIANT) == fresh.ended(VARIANT)


def test_validation_frames_must_keep_the_paths_that_their_scores_have(data, tmp_path, no_report):
    data.train(tmp_path / "run", **data.more)
    data.edit(lambda rows: [row.update(path="new/" + row["path"]) for row in rows if row["split"] == "val"])
    with pytest.raises(InputError, match="val paths was"):
        data.train(tmp_path / "run", **data.more)


@pytest.mark.parametrize("folds", [2, 3, 5, 10])
def test_a_fold_validates_on_every_class_folder_and_on_videos_of_any_length(folds):
    def validated(paths, videos, **rules):
        rows = len(paths)
        table = Frames(
            Path(), Path(), paths, [None] * rows, np.ones((rows, 1), bool), np.full(rows, ""), videos, []
        )
        return [
            list(compress(paths, own.splits == "val")) for own in fold_tables(table, folds, True, **rules)
        ]

    paths = [f"{name}/{i:03}.png" for name in "abcdefgh" for i in range(150)]
    for own in validated(paths, [""] * len(paths)):
        shares = np.array(list(Counter(path[0] for path in own).values())) / len(own)
        assert shares == pytest.approx([1 / 8] * 8, abs=0.01)
    videos = [f"patient{length}" for length in range(1, 201) for _ in range(length)]
    for own in validated([f"{i}.png" for i in range(len(videos))], videos):
        assert len(own) / len(videos) == pytest.approx((1 - 1 / folds) / 5, rel=0.15)
    videos = ["long1"] * 900 + ["long2"] * 800 + [f"short{i}" for i in range(12) for _ in range(20)]
    for own in validated([f"{i}.png" for i in range(len(videos))], videos)[:2]:  # which test a long one
        assert 0 < len(own) < 100
    began = validated(paths, [""] * len(paths), first_rules=True)[0]
    assert set(began) >= set(paths[1::folds][:60])


def test_context_over_a_file_of_features_is_refused_in_predict(data, tmp_path, no_report):
    run = data.train(tmp_path / "run", context="video", replicates=1, epochs=1, **data.more)
    with pytest.raises(InputError, match="a file of features does not hold"):
        endoshot.predict(run.folder, data.folder / "f.npy")
    assert len(endoshot.predict(run.folder, data.folder / "f.npy", context="none").mean) == 380


def test_lists_make_a_sweep(tmp_path):
    (tmp_path / "v.toml").write_text(
        'lr = [1e-4, 1e-3]\n[variants.a]\nloss = ["bce", "ASL"]\n[variants.b]\nLR = 0.5\n'
        '[variants.c]\nlr = 0.1\nbackbone = ["x/y", "x/z"]\n'
    )
    variants = endoshot.read_variants(tmp_path / "v.toml")
    assert [(name, s.sweep, s.lr) for name, s in variants.items()][3:] == [
        ("a+lr=0.001+loss=ASL", "a", 1e-3),
        ("b", None, 0.5),
        ("c+1", "c", 0.1),
        ("c+2", "c", 0.1),
    ]
    (tmp_path / "v.toml").write_text("margin = [0.1, 0.2]")
    assert {s.sweep for s in endoshot.read_variants(tmp_path / "v.toml").values()} == set(
        endoshot.paper_variants()
    )
    (tmp_path / "v.toml").write_text('[variants.a]\nSweep = "s"\nlr = [1, 2]\n[variants.b]\nsweep = "s"')
    assert [s.sweep for s in endoshot.read_variants(tmp_path / "v.toml").values()] == ["s"] * 3
    for text, cause in [
        ('Embedding = "labels"', "the paper's six variants set embedding"),
        ('normalize = ["raw", "zscore"]', "the paper's six variants set normalize"),
        ("lr = []", "make 0 variants"),
        ("lr = [1, 1]", "listed twice"),
        ('lr = [1, "x"]', "--lr must be"),
    ]:
        (tmp_path / "v.toml").write_text(text)
        with pytest.raises(InputError, match=cause):
            endoshot.read_variants(tmp_path / "v.toml")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('head = "ridge"\nshots = 2\nbackbone = ["{}"]\n[variants.a]', []),
        ('shots = 2\n[variants.a]\nhead = "ridge"\nbackbone = "{}"', []),
        ('backbone = "{}"\n[variants.a]', ["--head", "ridge", "--shots", 2]),
    ],
)
def test_settings_need_to_fit_only_once_they_are_merged(data, tmp_path, no_report, text, words):
    (tmp_path / "v.toml").write_text(text.format(data.more["backbone"]))
    assert main(data.words(tmp_path / "run", *words, "--config", tmp_path / "v.toml", command="study")) == 0
    [own] = (one.settings for one in endoshot.open_run(tmp_path / "run").record.variants.values())
    assert (own.head, own.shots, own.backbone) == ("ridge", 2, str(data.more["backbone"]))


def test_a_sweep_is_ranked_on_validation_and_only_its_winner_is_tested(data, tmp_path, capsys, no_figures):
    (tmp_path / "v.toml").write_text("[variants.tuned]\nshuffle_text = [true, false]\n")
    more = "--backbone", data.more["backbone"], "--head", "adapter", "--config", tmp_path / "v.toml"
    assert main(data.words(tmp_path / "run", *more, command="study")) == 0
    run, loser, winner = (
        endoshot.open_run(tmp_path / "run"),
        "tuned+shuffle_text=True",
        "tuned+shuffle_text=False",
    )
    assert f"{loser}: 2 of 2 replicates; it lost" in capsys.readouterr().out
    files, val = run.replicate(winner, 0), run.validation_frames(winner).labels
    used = val.any(0)
    area = roc_auc_score(val[:, used], read_matrix(files.validation_scores)[:, used])
    assert value(run.folder, "all", "auroc", 0, "validation.csv", winner) == pytest.approx(area)
    assert value(run.folder, "all", "macro_f1", 0, "validation.csv", winner) == pytest.approx(
        max(e.val_macro_f1 for e in files.history())
    )
    assert {row["variant"]: row["rank"] for row in read_csv(run.folder / "report/sweeps.csv")} == {
        winner: "1",
        loser: "2",
    }
    tables = [path for path in (run.folder / "report").glob("*.csv") if path.stem != "sweeps"]
    assert not any(loser in path.read_text() for path in tables)
    assert endoshot.export(run.folder, tmp_path / "model.safetensors")[0] == winner

    truth, f1 = run.test_frames().labels, []
    for number in range(2):
        thresholds = json.loads(run.replicate(winner, number).decisions.read_text())["thresholds"]
        f1.append(f1_score(truth, run.scores(winner, number) >= np.array(thresholds), average="macro"))
    assert float(read_csv(run.folder / "report/decisions.csv")[-1]["mean"]) == pytest.approx(np.mean(f1))
    assert main(["report", str(run.folder), "--all-variants"]) == 0
    assert loser in (run.folder / "report/means.csv").read_text()


def test_one_fold_s_scores_are_scored_on_its_frames_and_other_groups_are_named(
    tiny, tmp_path, heard, no_report
):
    run = tiny.train(tmp_path / "run", folds=3, replicates=1, batch_size=2, groups={"Bipolar": "s2"})
    fold = endoshot.open_run(run.folder / "fold-1")
    found = endoshot.score(fold.replicate("phrases-zscore", 0).scores, tiny.frames, tiny.classes)
    assert any("phrases-zscore had Bipolar s2" in line for line in heard)
    variant = fold.folder / "phrases-zscore"
    endoshot.score(variant / "00/validation-scores.csv", variant / "validation-frames.csv", tiny.classes)
    assert any(line.endswith(" val frames") for line in heard)
    copy = shutil.copy(fold.replicate("phrases-zscore", 0).scores, tmp_path)
    assert found == pytest.approx(
        endoshot.score(copy, fold.folder / "test-frames.csv", tiny.classes), nan_ok=True
    )
    with pytest.raises(InputError, match="--replicate numbers the scores that --into adds"):
        endoshot.score(copy, fold.folder / "test-frames.csv", tiny.classes, replicate=1)
