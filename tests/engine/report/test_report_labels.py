"""Captions, legends and titles hold for runs whose methods differ from one another."""

from dataclasses import replace

import numpy as np
import pytest
from fabricated_runs import fail, gathered, random_truth, run_on, run_over_folds
from tiny import read_csv

import endoshot
from endoshot.engine.report import provenance
from endoshot.engine.report.caveats import find_warnings
from endoshot.engine.report.method_notes import basis, summary
from endoshot.engine.report.plots.class_curves import class_curves
from endoshot.engine.report.plots.intervals import shots_figure
from endoshot.engine.run.pooling import open_parts, pool_scores
from endoshot.engine.run.validation import Candidate, losers
from endoshot.engine.settings import Settings
from endoshot.loaders.common.files import write_json
from endoshot.loaders.pretrained import Pretrained
from endoshot.loaders.tables.scores import write_scores

TRUTH, VIDEOS = random_truth(), np.arange(120) // 20
RIDGE = Settings(backbone="first", head="ridge")


def noisy(variants, replicates):
    return TRUTH + np.random.default_rng(0).normal(size=(variants, replicates, *TRUTH.shape))


def validated(run, **figures):
    for name, figure in figures.items():
        write_json(run.replicate(name, 0).validation, {"all": {"auroc": figure}})


def ties(run):
    caveats = find_warnings(gathered(run.folder), [])
    return [item for one in caveats if "did not decide" in one.title for item in one.items]


@pytest.mark.parametrize(("second", "tied"), [(0.9, ["a, b"]), (0.8, [])])
def test_a_tie_in_a_sweep_is_not_called_a_loss(tmp_path, second, tied):
    variants = {name: Settings(epochs=1, seed=seed, sweep="tuned") for seed, name in enumerate("abcd")}
    run = run_on(tmp_path / "run", TRUTH, VIDEOS, noisy(4, 1), variants)
    validated(run, a=0.9, b=second, c=0.7, d=0.7)
    reasons = losers(run)
    assert [name for name in reasons if "it lost" in reasons[name]] == list("cd" if tied else "bcd")
    assert [name for name in reasons if "it tied" in reasons[name]] == list("b" if tied else "")
    assert ties(run) == tied


def test_equal_figures_tie_whatever_their_number():
    figure = {"all": {"auroc": 0.4850557428682428}}
    assert Candidate("a", [figure] * 3).figure == Candidate("b", [figure]).figure


def test_ties_are_counted_over_the_folds(tmp_path):
    variants = {name: Settings(epochs=1, seed=seed, sweep="tuned") for seed, name in enumerate("ab")}
    run = run_over_folds(tmp_path / "run", TRUTH, VIDEOS, VIDEOS % 3, noisy(2, 1), variants)
    for part, second in zip(open_parts(run).values(), (0.5, 0.9, 0.5), strict=True):
        validated(part, a=0.5, b=second)
    assert ties(pool_scores(run)) == ["a, b, in 2 of 3 parts"]


def test_a_difference_over_fewer_replicates_says_so_beside_it(tmp_path, no_figures):
    raw = Settings(epochs=1, embedding="labels", normalize="raw")
    variants = {one.name: one for one in (raw, replace(raw, embedding="phrases"), Settings(epochs=1))}
    run = run_on(tmp_path / "run", TRUTH, VIDEOS, noisy(3, 3), variants)
    said = "on the 2 replicates that both finished"
    assert said not in endoshot.write_report(run.folder).read_text()
    fail(run, "labels-raw", 2)
    page = endoshot.write_report(run.folder).read_text()
    assert said in page.partition('<tr class="difference">')[2].partition("</th>")[0]
    assert said in (run.folder / "report/table-1.tex").read_text()
    assert {row["replicates"] for row in read_csv(run.folder / "report/table-1.csv") if row["minus"]} == {"2"}


def test_a_class_s_curves_name_its_group_in_every_variant(tmp_path):
    variants = {"a": Settings(epochs=1), "b": Settings(epochs=1, groups={"Scissors": "seen"})}
    data = gathered(run_on(tmp_path / "run", TRUTH, VIDEOS, noisy(2, 1), variants).folder)
    titles = [axes.get_title("left") for axes in class_curves(data, is_roc=True).axes]
    assert titles[-2:] == ["Scissors (s2/seen)", "Irrigator (s2)"]


def test_a_caption_counts_the_replicates_of_another_method(tmp_path):
    run = run_on(tmp_path / "run", TRUTH, VIDEOS, noisy(1, 2))
    frames = run.test_frames()
    for name, count in (("alike", 2), ("theirs", 1)):
        for number in range(count):
            files = run.replicate(name, number)
            write_scores(
                files.scores, frames.paths, frames.numbers, run.classes("a").names, noisy(1, 1)[0, 0]
            )
            files.conclude()
        run.add_other_method(name, count)
    assert basis(gathered(run.folder)).endswith("; 2 replicates (1 for theirs).")


def test_a_sweep_over_models_is_not_named_after_its_first_fold_s(tmp_path):
    variants = {
        f"{model}{shots}": replace(RIDGE, backbone=model, shots=shots, sweep=f"r+shots={shots}")
        for shots in (0, 5)
        for model in ("first", "second")
    }
    run = run_over_folds(tmp_path / "run", TRUTH, VIDEOS, VIDEOS % 2, noisy(4, 1), variants)
    for part, model in zip(open_parts(run).values(), ("first", "second"), strict=True):
        validated(part, **{f"{model}0": 0.9, f"{model}5": 0.9})
        for one in part.record.variants.values():
            one.pretrained = Pretrained(one.settings.backbone, "timm", "0123", 24, has_text=False)
        part.save()
    data = gathered(pool_scores(run).folder)
    assert summary(data).startswith("2 methods with first and second were")
    assert [text.get_text() for text in shots_figure(data).legends[0].get_texts()] == [
        "ridge, tuned",
        "chance",
    ]
    [models] = provenance.settings(data)["pretrained model"]
    assert "first" in models and "second" in models
