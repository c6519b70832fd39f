"""Verdicts and intervals on frames that are not independent, and what the report reads only once."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from fabricated_runs import GROUPS, NAMES, drifting, finish, finished_run, gathered, random_truth, run_on
from PIL import Image
from scipy import special, stats
from sklearn.metrics import f1_score, roc_auc_score
from tiny import read_csv, write_csv

import endoshot
from endoshot import InputError, Settings
from endoshot.engine.cli import main
from endoshot.engine.metrics import GroundTruth, evaluate_all, place, shifted
from endoshot.engine.metrics.plain import top_k
from endoshot.engine.report import chance
from endoshot.engine.report.chance import Verdict, every_chance
from endoshot.engine.report.comparisons import compare
from endoshot.engine.report.statistics import (
    Estimate,
    Support,
    class_blocks,
    estimate,
    group_support,
    holm,
    over_videos,
)
from endoshot.engine.report.tables.by_class import class_table
from endoshot.engine.report.tables.by_group import paper_table
from endoshot.engine.run.folder import Run
from endoshot.engine.run.measured import measure
from endoshot.engine.variants import paper_variants

BASE = Settings(epochs=1)


@pytest.mark.parametrize("count", [2, 6])
def test_drifting_scores_rarely_get_a_verdict_and_a_real_effect_does(tmp_path, monkeypatch, count):
    monkeypatch.setattr(shifted, "SHIFTS", (39, 39))
    monkeypatch.setattr(chance, "SIMULATIONS", (16, 16))
    random, length = np.random.default_rng(count), 360 // count
    videos, verdicts = np.repeat(range(count), length), {0: [], 2: []}
    for trial, effect in enumerate([0] * 30 + [2] * 5):
        truth = drifting(random, count, length) > 0.5
        scores = (
            drifting(random, count, length) + effect * truth + 0.1 * random.normal(size=(3, *truth.shape))
        )
        [variant] = gathered(run_on(tmp_path / str(trial), truth, videos, [scores]).folder).variants
        verdicts[effect] += [variant.verdict(g, m) for g in ("seen", "s1", "s2") for m in ("auroc", "map")]
    assert np.mean([verdict in (Verdict.ABOVE, Verdict.BELOW) for verdict in verdicts[0]]) <= 0.07
    assert np.mean([verdict == Verdict.ABOVE for verdict in verdicts[2]]) >= 0.8


def test_the_range_for_independent_frames_would_be_too_narrow_for_drifting_scores():
    random, videos = np.random.default_rng(0), np.repeat(range(2), 180)
    truth, scores = drifting(random, 2, 180) > 0.5, np.stack([drifting(random, 2, 180) for _ in range(50)])
    values = evaluate_all(torch.from_numpy(scores).float(), torch.from_numpy(truth).byte(), GROUPS, videos)
    assert (
        np.mean(
            np.abs(values[:, :3, 0] - 0.5)
            > every_chance(GroundTruth(truth, GROUPS, videos)).null_range[:3, 0]
        )
        > 0.3
    )


def test_for_a_mean_the_interval_over_videos_is_students():
    values = np.array([0.61, 0.55, 0.70, 0.58, 0.66, 0.52]) - 0.55
    left_out, want = (values.sum() - values) / 5, stats.ttest_1samp(values, 0)
    fixed, varying = Estimate(3, values.mean(), 0), Estimate(25, values.mean(), 0.15)
    found = over_videos(fixed, left_out, Support(6, 5), [fixed])
    assert (found.low, found.high, found.p) == pytest.approx((*want.confidence_interval(), want.pvalue))
    assert over_videos(varying, left_out, Support(6, 5), [varying]).low < found.low
    assert over_videos(fixed, left_out, Support(4, 3)).low is None


def test_what_a_video_does_to_both_variants_cancels_in_their_difference(tmp_path):
    random, videos = np.random.default_rng(0), np.repeat(range(8), 60)
    truth = random.random((480, 7)) < 0.3
    shared = truth * np.linspace(0, 3, 8)[videos, None] + random.normal(size=truth.shape)
    scores = [shared + lead * truth + 0.05 * random.normal(size=(3, 480, 7)) for lead in (0, 0.3)]
    report = gathered(run_on(tmp_path / "run", truth, videos, scores, {"a": BASE, "b": BASE}).folder)
    first, second = (variant.estimate("s2", "auroc") for variant in report.variants)
    [comparison] = compare(report)
    assert first.mean + 3 * first.std < second.mean < first.high
    assert comparison.differences["s2", "auroc"].low > 0
    assert comparison.adjusted["s2", "auroc"] < 0.05


@pytest.mark.parametrize(("replicates", "is_tested"), [(1, False), (3, True)])
def test_no_test_rests_on_a_single_replicate_or_pair(tmp_path, replicates, is_tested):
    truth, variants = random_truth(), {"a": BASE, "b": replace(BASE, lr=1e-3)}
    scores = truth + np.random.default_rng(0).normal(size=(2, replicates, 120, 7))
    run = run_on(tmp_path / "run", truth, np.arange(120) % 6, scores, variants)
    if is_tested:
        shutil.rmtree(run.folder / "a" / "00")
        shutil.rmtree(run.folder / "b" / "01")
    [comparison] = compare(gathered(run.folder))
    difference = comparison.differences["all", "auroc"]
    first, second = (one.sample("all", "auroc").mean() for one in (comparison.first, comparison.second))
    assert difference.mean == pytest.approx(second - first)
    assert (difference.p is not None) == bool(comparison.adjusted) == is_tested


def test_holm_s_family_is_one_metric_of_one_table(tmp_path):
    truth, names = random_truth(), ("labels-raw", "labels-zscore", "phrases-raw", "phrases-zscore")
    scores = truth * np.reshape([0, 0.5, 1, 2], (4, 1, 1, 1)) + np.random.default_rng(0).normal(
        size=(4, 2, 120, 7)
    )
    variants = {name: paper_variants(BASE)[name] for name in names}
    report = gathered(run_on(tmp_path / "run", truth, np.arange(120) % 6, scores, variants).folder)
    records = paper_table(2, report, compare(report)).records
    family = [row for row in records if "minus" in row and row["metric"] == "auroc"]
    assert len(family) == 10
    assert [row["p_holm"] for row in family] == holm([row["p"] for row in family])


def test_unpaired_replicates_add_both_variances_as_in_welch_s_test():
    a, b = np.array([0.61, 0.55, 0.70, 0.58]), np.array([0.68, 0.57, 0.79, 0.56, 0.75])
    difference, want = Estimate(4, b.mean() - a.mean()), stats.ttest_ind(b, a, equal_var=False)
    found = over_videos(difference, np.zeros(20), Support(20, 19), [estimate(a), estimate(b)])
    assert (found.low, found.high, found.p) == pytest.approx((*want.confidence_interval(), want.pvalue))


def test_a_class_s_interval_covers_its_own_videos_or_says_why_not(tmp_path):
    truth, videos = random_truth(), np.arange(120) % 6
    truth[videos > 3, 0] = False
    scores = truth + np.random.default_rng(0).normal(size=truth.shape)
    report = gathered(run_on(tmp_path / "run", truth, videos, [[scores]]).folder)
    picks = top_k(scores[:, :3], truth[:, :3])[:, 1]
    for metric, formula, given in [("auroc", roc_auc_score, scores[:, 1]), ("f1", f1_score, picks)]:
        left_out = [formula(truth[videos != v, 1], given[videos != v]) for v in range(6)]
        mean, error = formula(truth[:, 1], given), (5 * np.var(left_out)) ** 0.5
        counts = np.bincount(videos, truth[:, 1]), np.bincount(videos, ~truth[:, 1])
        freedom = min(own.sum() ** 2 / (own**2).sum() for own in counts) - 1
        want = special.expit(stats.t.interval(0.95, freedom, special.logit(mean), error / mean / (1 - mean)))
        table = class_table(metric, report)
        assert (table.records[1]["low"], table.records[1]["high"]) == pytest.approx(want)
        assert table.records[0]["low"] is None and table.rows[0].cells[-1].below == ("too few videos",)


def test_no_interval_passes_0_or_100(tmp_path, no_figures):
    truth, videos = random_truth(), np.arange(120) % 6
    noise = np.random.default_rng(0).normal(size=truth.shape)
    scores = [[truth + 0.1 * noise, truth + noise], [-1.0 * truth, noise]]
    endoshot.write_report(run_on(tmp_path / "run", truth, videos, scores, {"a": BASE, "b": BASE}).folder)
    for name, least in (("means", 0), ("class-auroc", 0), ("class-ap", 0), ("differences", -1)):
        rows = read_csv(tmp_path / f"run/report/{name}.csv")
        ends = [float(v) for row in rows for key, v in row.items() if key.endswith(("low", "high")) and v]
        assert min(ends) == least if name == "differences" else min(ends) > least
        assert min(ends) < max(ends) <= 1
    assert len(read_csv(tmp_path / "run/report/video-ap.csv")) == 2 * sum(
        truth[videos == v].any(0).sum() for v in range(6)
    )


def test_scores_are_read_once_and_again_only_when_they_change(tmp_path, monkeypatch):
    run, read, sound = finished_run(tmp_path / "run", pictures=False), [], Run.scores
    monkeypatch.setattr(
        Run, "scores", lambda run, name, number, *more: read.append(number) or sound(run, name, number, *more)
    )
    [before] = gathered(run.folder).variants
    [again] = gathered(run.folder).variants
    assert read == [0, 1, 2]
    np.testing.assert_array_equal(again.chance.null_range, before.chance.null_range)

    run.record.variants["phrases-zscore"].replicates = 4
    run.save()
    finish(run, "phrases-zscore", 3, random_truth())
    (run.folder / ".measured/phrases-zscore/1.npz").write_bytes(b"PK damaged")
    assert gathered(run.folder).variants[0].sample("all", "map")[3] == 1
    assert read[3:] == [1, 3]
    finish(run, "phrases-zscore", 0, random_truth())
    [changed] = gathered(run.folder).variants
    assert changed.sample("all", "map")[0] == 1
    mean = np.mean([sound(run, "phrases-zscore", number) for number in range(4)], 0)
    np.testing.assert_allclose(changed.mean_scores, mean, atol=1e-6)


@pytest.fixture
def other(tmp_path):
    """A run, and another method's scores for a shuffled table that also has training frames."""
    truth, videos = random_truth(), np.arange(120) % 6
    random = np.random.default_rng(0)
    run = run_on(tmp_path / "run", truth, videos, [truth + random.normal(size=(3, 120, 7))])
    rows = read_csv(run.folder / "test-frames.csv")
    rows += [rows[0] | {"path": f"train{i}.png", "split": "train"} for i in range(9)]
    values = np.vstack([2 * truth + random.normal(size=truth.shape), np.zeros((9, 7))])
    write_csv(tmp_path / "frames.csv", rows)
    write_csv(
        tmp_path / "classes.csv", [{"name": n, "group": g} for n, g in zip(NAMES, GROUPS, strict=True)][::-1]
    )
    scored = [
        {"path": row["path"]} | dict(zip(NAMES, own, strict=True))
        for row, own in zip(rows, values, strict=True)
    ]
    write_csv(tmp_path / "scores.csv", scored[::-1])
    want = evaluate_all(
        torch.from_numpy(values[None, :120]).float(), torch.from_numpy(truth).byte(), GROUPS, videos
    )[0]
    return run, [tmp_path / name for name in ("scores.csv", "frames.csv", "classes.csv")], want


def test_score_takes_the_test_frames_of_mixed_splits_and_says_so(other, capsys):
    _, files, want = other
    assert endoshot.score(*files)["all", "video_map"] == pytest.approx(want[-1, -1])
    assert "Scoring 120 test frames, and leaving out 9" in capsys.readouterr().err
    assert endoshot.score(*files, split="all")["all", "map"] < want[-1, -2]
    write_csv(files[0], read_csv(files[0])[:-20])
    endoshot.score(*files, allow_missing=True)
    assert "20 of the 120 test frames are missing" in capsys.readouterr().err
    with pytest.raises(InputError, match="none of 'val'"):
        endoshot.score(*files, split="val")
    write_csv(files[0], read_csv(files[0])[2:])
    endoshot.score(*files, split="train")
    assert "lists only 7 of the 9 train frames" in capsys.readouterr().err


def test_another_method_joins_the_results_the_tables_and_the_tests(other, no_figures):
    run, (scores, frames, classes), want = other
    words = list(map(str, ["score", scores, "--frames", frames, "--classes", classes, "--into", run.folder]))
    assert main([*words, "--name", "R&D"]) == main([*words, "--name", "a"]) == main(words) == 2
    assert main([*words, "--name", "their net"]) == 0
    results = [
        float(row["value"]) for row in read_csv(run.folder / "results.csv") if row["variant"] == "their net"
    ]
    np.testing.assert_allclose(results, want.ravel())
    assert [row["method"] for row in read_csv(run.folder / "report/compact.csv")] == ["a", "their net"]
    [row] = [
        r
        for r in read_csv(run.folder / "report/differences.csv")
        if (r["group"], r["metric"]) == ("all", "map")
    ]
    ours = gathered(run.folder).variants[0].sample("all", "map")
    assert float(row["mean"]) == pytest.approx(want[-1, -2] - ours.mean()) and float(row["p"]) < 0.05
    assert 0 < float(row["videos_low"]) < float(row["mean"]) < float(row["videos_high"])
    means = read_csv(run.folder / "report/means.csv")
    assert {r["verdict"] for r in means if (r["variant"], r["metric"]) == ("their net", "auroc")} == {
        "above chance"
    }

    write_csv(scores, read_csv(scores)[:-1])
    with pytest.raises(InputError, match="1 of the 120 test frames"):
        endoshot.score(scores, frames, classes, into=run.folder, name="their net", replicate=1)
    assert run.other_methods() == {"their net": 1}


def test_tables_and_figures_are_ready_to_paste(tmp_path):
    run = finished_run(tmp_path / "run", {"a_1": BASE, "b": replace(BASE, margin=0.1)}, pictures=False)
    files = endoshot.write_report(run.folder).parent / "report"
    latex = (files / "compact.tex").read_text()
    assert r"\label{tab:compact}" in latex
    assert [line.split(" & ")[0] for line in latex.splitlines() if " & " in line] == [
        "Method",
        r"\quad z{-}scored, margin 0.3",
        r"\quad z{-}scored, margin 0.1",
        "chance level",
    ]
    for path in files.glob("*.pdf"):
        assert b"/FontFile2" in path.read_bytes() and b"/Type3" not in path.read_bytes()
        with Image.open(path.with_suffix(".png")) as picture:
            assert picture.info["dpi"] == pytest.approx((300, 300), abs=0.01)
    if shutil.which("pdflatex"):
        inputs = "".join(rf"\input{{{path.name}}}" for path in files.glob("*.tex"))
        document = r"\documentclass{article}\usepackage{booktabs,longtable}"
        document += rf"\begin{{document}}{inputs}\end{{document}}"
        subprocess.run(["pdflatex", "-halt-on-error", document], cwd=files, check=True, capture_output=True)


def s2_intervals(truth_of, lead, draws=120):
    """Of one replicate's AUROC, where each of 15 videos adds its own offset to a class, and has its own skill."""
    random, videos, found = np.random.default_rng(0), np.repeat(range(15), 20), []
    for _ in range(draws):
        truth = truth_of(random, videos)
        skill = lead and lead + 0.7 * random.normal(size=(15, 7))[videos]
        scores = random.normal(size=(15, 7))[videos] + random.normal(size=truth.shape) + skill * truth
        measured = measure(scores.astype(np.float32), GroundTruth(truth, GROUPS, videos), videos)
        value, left_out = measured.values[place("s2", "auroc")], measured.left_out[:, *place("s2", "auroc")]
        support = group_support(class_blocks(truth[:, np.array(GROUPS) == "s2"], videos))
        found.append(over_videos(Estimate(1, value), left_out, support))
    return found


def test_a_class_in_two_videos_leaves_its_group_few_degrees_of_freedom():
    def truth_of(random, videos):
        truth = random.random((300, 7)) < 0.3
        truth[:, GROUPS.index("s2")] &= videos < 2
        return truth

    assert np.mean([one.low <= 0.5 <= one.high for one in s2_intervals(truth_of, 0)]) >= 0.95


@pytest.mark.parametrize("by_class", [True, False])
def test_short_videos_beside_two_long_ones_add_no_degrees_of_freedom(by_class):
    def support(lengths):
        videos = np.repeat(range(12), lengths)
        return group_support(class_blocks(np.arange(len(videos))[:, None] % 3 == range(3), videos), by_class)

    assert support([30] * 12) == pytest.approx((12, 11))
    assert support([3000] * 2 + [3] * 10) == pytest.approx((12, 1), abs=0.03)


def test_a_class_of_one_video_takes_no_degrees_of_freedom():
    truth = np.stack([np.arange(100) % 2 == 0, np.arange(100) == 0], 1)
    assert group_support(class_blocks(truth, np.arange(100) // 10)) == pytest.approx((10, 9))


def test_near_the_ceiling_an_interval_reaches_further_down():
    found = s2_intervals(lambda random, videos: random.random((300, 7)) < 0.3, 4.5)
    mean = np.mean([one.mean for one in found])
    assert mean > 0.97 and np.mean([one.low <= mean <= one.high for one in found]) >= 0.9
    assert all(one.mean - one.low > one.high - one.mean for one in found)
    assert over_videos(Estimate(3, 1.0, 0), np.ones(6), Support(6, 5)).low is None
