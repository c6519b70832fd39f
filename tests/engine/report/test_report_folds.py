"""With folds, no figure ranks one model's scores against another's."""

import shutil

import numpy as np
import pytest
from fabricated_runs import GROUPS, NAMES, drifting, gathered, run_over_folds, store_metrics
from scipy import stats
from sklearn.metrics import average_precision_score, roc_auc_score
from tiny import read_csv, write_csv

import endoshot
from endoshot import Settings
from endoshot.engine.cli import main
from endoshot.engine.metrics import EVERY_METRIC, GroundTruth, Pooling, shifted
from endoshot.engine.plan.protocol import WITHOUT_IT
from endoshot.engine.report import chance
from endoshot.engine.report.caveats import find_warnings
from endoshot.engine.report.chance import Verdict
from endoshot.engine.report.comparisons import compare
from endoshot.engine.report.method_notes import method_notes
from endoshot.engine.report.mistakes import confusion_table, find_calls, worst_frames
from endoshot.engine.report.plots.class_curves import curve
from endoshot.engine.run.pooling import open_parts, pool_scores

pytestmark = pytest.mark.filterwarnings("error")
TWO = {"a": Settings(epochs=1), "b": Settings(epochs=1)}
VIDEOS = np.repeat(range(9), 30)
FOLDS = VIDEOS % 3
FORMULAS = {"auroc": roc_auc_score, "map": average_precision_score}


@pytest.fixture(autouse=True)
def few_draws(monkeypatch):
    monkeypatch.setattr(shifted, "SHIFTS", (39, 39))
    monkeypatch.setattr(chance, "SIMULATIONS", (16, 16))


@pytest.fixture
def data():
    """Each fold's model has offsets of its own, and the first fold shows no bipolar."""
    random = np.random.default_rng(0)
    truth = random.random((len(VIDEOS), 7)) < random.uniform(0.1, 0.5, (3, 7))[FOLDS]
    truth[FOLDS == 0, 3] = False
    scores = np.reshape([1, 1.5], (2, 1, 1, 1)) * truth + random.normal(size=(2, 2, *truth.shape))
    return truth, (scores + 5 * random.normal(size=(3, 7))[FOLDS]).astype(np.float32)


def by_hand(metric, truth, scores, classes, rows=True):
    """Within each fold, then over folds, then over classes."""

    def of_class(c):
        folds = [own for own in (rows & (k == FOLDS) for k in range(3)) if truth[own, c].any()]
        return np.mean([FORMULAS[metric](truth[own, c], scores[own, c]) for own in folds])

    return np.mean([of_class(c) for c in classes])


def freedom_by_hand(labels):
    def effective(weights):
        per_video = np.bincount(VIDEOS, weights)
        return per_video.sum() ** 2 / (per_video**2).sum()

    counts = np.array([min(effective(own), effective(~own)) for own in labels.T])
    of_classes = (1 / counts).sum() ** 2 / (1 / counts**2 / (counts - 1)).sum()
    return min(of_classes, effective((labels / labels.sum(0)).sum(1)) - 1)


def interval_by_hand(figure, labels, is_difference=False):
    """`figure` gives both replicates' values on a mask of frames."""
    whole, left_out = figure(True), np.array([figure(v != VIDEOS).mean() for v in range(9)])
    videos, replicates = 8 / 9 * ((left_out - left_out.mean()) ** 2).sum(), whole.var(ddof=1) / 2
    most = freedom_by_hand(labels)
    freedom = min(most, (videos + replicates) ** 2 / (videos**2 / most + replicates**2))
    mean, error = whole.mean(), (videos + replicates) ** 0.5
    if is_difference:
        return mean, *stats.t.interval(0.95, freedom, mean, error)
    odds = np.exp(stats.t.interval(0.95, freedom, np.log(mean / (1 - mean)), error / mean / (1 - mean)))
    return mean, *odds / (1 + odds)


def test_figures_intervals_and_tests_are_taken_within_each_fold(data, tmp_path, no_figures):
    truth, scores = data
    run = run_over_folds(tmp_path / "run", truth, VIDEOS, FOLDS, scores, TWO)
    assert main(["report", str(run.folder)]) == 0

    def row_of(name, **keys):
        [row] = [row for row in read_csv(run.folder / name) if keys.items() <= row.items()]
        return row

    def found(name, **keys):
        return [float(row_of(f"report/{name}.csv", **keys)[key]) for key in ("mean", "low", "high")]

    def figure(metric, variant, classes):
        return lambda rows: np.array([by_hand(metric, truth, one, classes, rows) for one in scores[variant]])

    for metric, table in (("auroc", "class-auroc"), ("map", "class-ap")):
        want = by_hand(metric, truth, scores[0, 1], range(7))
        row = row_of("results.csv", variant="a", replicate="1", group="all", metric=metric)
        assert float(row["value"]) == run.outcomes("a")[1].metrics["all"][metric] == pytest.approx(want)
        assert want > FORMULAS[metric](truth, scores[0, 1]) + 0.1
        mean, low, high = interval_by_hand(figure(metric, 0, [3]), truth[:, [3]])
        assert found(table, variant="a", **{"class": "Bipolar"}) == pytest.approx([mean, low, high])
    a, b = (figure("auroc", variant, [3, 4]) for variant in range(2))
    assert found("means", variant="a", group="s1", metric="auroc") == pytest.approx(
        interval_by_hand(a, truth[:, 3:5])
    )
    difference = interval_by_hand(lambda rows: b(rows) - a(rows), truth[:, 3:5], is_difference=True)
    assert found("differences", group="s1", metric="auroc") == pytest.approx(difference)

    random = np.random.default_rng(1).random((500, *truth.shape), np.float32)
    values = GroundTruth(truth, GROUPS, None, Pooling(FOLDS)).evaluate(random)
    level = float(row_of("report/means.csv", variant="a", group="s1", metric="map")["chance"])
    simulated = values[:, 1, EVERY_METRIC.index("map")]
    assert level == pytest.approx(simulated.mean(), abs=4 * stats.sem(simulated))
    levels = [row_of("report/class-ap.csv", variant="a", **{"class": name})["chance"] for name in NAMES[3:5]]
    assert np.mean(list(map(float, levels))) == pytest.approx(level)


def test_the_folds_one_by_one_have_only_the_replicates_of_the_pool(data, tmp_path, no_figures):
    truth, scores = data
    run = run_over_folds(tmp_path / "run", truth, VIDEOS, FOLDS, scores, TWO)
    shutil.rmtree(run.folder / "fold-0" / "a" / "01")
    assert main(["report", str(run.folder)]) == 0
    keys = {"variant": "a", "part": "fold-1", "group": "seen", "metric": "auroc"}
    [row] = [row for row in read_csv(run.folder / "report/parts.csv") if keys.items() <= row.items()]
    assert float(row["mean"]) == pytest.approx(by_hand("auroc", truth, scores[0, 0], range(3), FOLDS == 1))


def test_another_method_is_scored_within_the_run_s_folds(data, tmp_path, no_report):
    truth, scores = data
    run = run_over_folds(tmp_path / "run", truth, VIDEOS, FOLDS, scores[:1, :1])
    write_csv(tmp_path / "classes.csv", [{"name": n, "group": g} for n, g in zip(NAMES, GROUPS, strict=True)])
    files = run.replicate("a", 0).scores, run.folder / "test-frames.csv", tmp_path / "classes.csv"
    found = endoshot.score(*files, into=run.folder, name="theirs")
    assert found["all", "auroc"] == pytest.approx(by_hand("auroc", truth, scores[0, 0], range(7)))


def test_no_figure_depends_on_the_scale_of_a_fold_s_model(data, tmp_path):
    truth, scores = data[0], (data[1][:1, :1] * 64).round()
    first, second = (
        gathered(run_over_folds(tmp_path / name, truth, VIDEOS, FOLDS, own).folder).variants[0]
        for name, own in (("one", scores), ("two", scores * 2.0 ** FOLDS[:, None] - 999 * FOLDS[:, None]))
    )
    np.testing.assert_array_equal(first.measured[0].values, second.measured[0].values)
    np.testing.assert_array_equal(first.chance.null_range, second.chance.null_range)
    np.testing.assert_array_equal(first.measured[0].left_out, second.measured[0].left_out)


def test_the_area_under_a_curve_is_the_average_precision_within_folds(data):
    truth, scores = data[0], data[1][0, 0].round(1)
    area = curve(scores[:, 3], truth[:, 3], [FOLDS == 1, FOLDS == 2]).mean()
    assert area == pytest.approx(by_hand("map", truth, scores, [3]), abs=1 / 400)
    area = 1 - curve(scores[:, 3].round(), truth[:, 3], [FOLDS == 1, FOLDS == 2], is_roc=True).mean()
    assert area == pytest.approx(by_hand("auroc", truth, scores.round(), [3]), abs=1 / 400)


def test_mistakes_are_found_within_each_fold(data, tmp_path):
    truth, scores = data[0], data[1][:1, :1]
    scores[0, 0, truth[:, 0] & ~truth[:, 1], 1] += 9  # every grasper is taken for a hook
    report = gathered(run_over_folds(tmp_path / "run", truth, VIDEOS, FOLDS, scores).folder)
    calls, order = find_calls(report, report.main), np.argsort(FOLDS, kind="stable")
    own, shown, folds = scores[0, 0, order], truth[order], FOLDS[order]
    higher = ((own[None] > own[:, None]) & (folds == folds[:, None])[..., None]).sum(1)
    called = higher < np.stack([shown[folds == k].sum(0) for k in range(3)])[folds]
    np.testing.assert_array_equal(calls.called, called)
    records = {
        (one["shown"], one["called"]): one for one in confusion_table(report, report.main, calls).records
    }
    taken = records["Grasper", "Hook"]
    assert taken["share"] == called[shown[:, 0] & ~shown[:, 1], 1].mean() > 2 * taken["chance"]
    assert records["Clipper", "Clipper"]["share"] == called[shown[:, 2], 2].mean()
    by_fold = np.array([called[folds == k, 3].mean() for k in range(3)])  # one fold lacks the class
    assert records["Bipolar", "Bipolar"]["chance"] == pytest.approx(by_fold[folds[shown[:, 3]]].mean())
    assert records["Bipolar", "Bipolar"]["chance"] > 1.3 * called[:, 3].mean()
    misses, alarms = worst_frames(report, calls, 2).values()
    assert higher[misses[0], 2] == higher[shown[:, 2], 2].max() and shown[misses, 2].all()
    assert higher[alarms[0], 2] == higher[~shown[:, 2], 2].min() and not shown[alarms, 2].any()
    assert len(set(VIDEOS[order][misses])) == 2


def test_equal_scores_do_not_call_every_frame(data, tmp_path):
    truth = data[0]
    found = truth & (np.arange(len(truth)) % 2 == 0)[:, None]  # half of each class, and nothing else
    report = gathered(run_over_folds(tmp_path / "run", truth, VIDEOS, FOLDS, np.float32([[found]])).folder)
    np.testing.assert_array_equal(
        find_calls(report, report.main).called, found[np.argsort(FOLDS, kind="stable")]
    )


def test_each_shift_turns_the_frames_of_a_fold_or_of_a_video(data, monkeypatch):
    monkeypatch.setattr(shifted, "AT_ONCE", 10 * data[0].size)
    truth, scores, random = (
        GroundTruth(data[0], GROUPS, VIDEOS, Pooling(FOLDS)),
        data[1][0, 0],
        np.random.default_rng(0),
    )
    found = shifted.shifted_values(scores, truth, np.arange(len(scores)))
    for kind, rings in enumerate(
        ([k == FOLDS for k in range(3)], [v == VIDEOS for v in np.argsort(np.arange(9) % 3, kind="stable")])
    ):
        turned = np.empty((39, *scores.shape), np.float32)
        for table in turned:
            for rows, step in zip(rings, random.integers(np.sum(rings, 1)), strict=True):
                table[rows] = np.roll(scores[rows], -step, 0)
        np.testing.assert_allclose(found[kind], truth.evaluate(turned), atol=1e-12)


def test_a_class_that_no_fold_defines_is_left_out_and_named(data, tmp_path):
    truth, scores = data
    truth[:, 3], truth[:, 5], truth[:, 6] = FOLDS == 1, FOLDS == 0, False
    report = gathered(run_over_folds(tmp_path / "run", truth, VIDEOS, FOLDS, scores[:1]).folder)
    [variant] = report.variants
    assert variant.sample("s1", "auroc")[0] == pytest.approx(by_hand("auroc", truth, scores[0, 0], [4]))
    assert variant.class_estimates("auroc")[3].mean is None
    for group in ("s2", "harmonic"):
        for metric in FORMULAS:
            assert variant.estimate(group, metric).mean is variant.chance_of(group, metric) is None
    assert {c.title: c.items for c in find_warnings(report, [])}["Classes whose AUROC is undefined"] == [
        "in no test frame: Irrigator",
        "in all frames of a fold, or in none: Bipolar, Scissors",
    ]


def test_a_warning_of_every_fold_is_given_once(data, tmp_path):
    run = run_over_folds(tmp_path / "run", data[0], VIDEOS, FOLDS, data[1][:1, :1])
    for number, part in enumerate(open_parts(run).values()):
        part.record.variants["a"].warnings = ["common", *(["unseen-1, unseen-2: own"] if number else [])]
        part.save()
    assert pool_scores(run).record.variants["a"].warnings == ["common", "fold-1, fold-2: own"]
    for part, name in zip(
        open_parts(run).values(), ("Hook (seen)", "Hook (s2)", "Bipolar (s1)"), strict=True
    ):
        texts = (
            f"class {name} is in no usable {split} frame, so {WITHOUT_IT[split]}" for split in ("val", "test")
        )
        part.record.variants["a"].warnings = list(texts)
        part.save()
    report = gathered(pool_scores(run).folder)
    [merged] = {c.title: c.items for c in find_warnings(report, [])}["From the check of the data"]
    assert merged.startswith("in some folds") and merged.endswith("tuning: Hook, Bipolar")
    assert method_notes(report)["Folds"][1] == "Fewer than 3 folds define the AUROC of Bipolar (2)."


def test_a_fold_s_report_is_drawn_only_when_asked_for_and_is_then_kept_true(data, tmp_path, monkeypatch):
    run, drawn = run_over_folds(tmp_path / "run", data[0], VIDEOS, FOLDS, data[1][:1]), []

    def draw(measurer):
        drawn.append(measurer.run.folder.name)
        (measurer.run.folder / "report.html").touch()

    monkeypatch.setattr("endoshot.engine.report.page.write_page", draw)
    for folder in (run.folder, run.folder / "fold-1", run.folder):
        assert main(["report", str(folder)]) == 0
    assert drawn == ["run", "fold-1", "run"]
    for part in open_parts(run).values():
        part.replicate("a", 1).reopen()
    assert main(["report", str(run.folder)]) == 0
    assert drawn[3:] == ["fold-1", "run"]
    assert {row["replicate"] for row in read_csv(run.folder / "fold-2/results.csv")} == {"0"}


def test_a_stored_pool_that_ranked_all_folds_together_is_measured_again_and_not_flagged(
    data, tmp_path, no_report
):
    truth, scores = data
    run = run_over_folds(tmp_path / "run", truth, VIDEOS, FOLDS, scores[:1])
    store_metrics(run.replicate("a", 0), {"all": {"auroc": roc_auc_score(truth, scores[0, 0])}})
    report, want = gathered(run.folder), by_hand("auroc", truth, scores[0, 0], range(7))
    assert report.variants[0].sample("all", "auroc")[0] == pytest.approx(want)
    assert not any("disagree" in caveat.title for caveat in find_warnings(report, []))
    assert main(["report", str(run.folder)]) == 0
    assert endoshot.open_run(run.folder).outcomes("a")[0].metrics["all"]["auroc"] == pytest.approx(want)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "folds"), [(8, 4), (15, 5)])
def test_on_null_data_intervals_hold_and_tests_and_verdicts_rarely_fire(tmp_path, count, folds):
    random, videos = np.random.default_rng(count), np.repeat(range(count), 50)
    wrong = {"group": [], "class": [], "verdict": [], "test": []}
    for trial in range(60):
        truth = drifting(random, count, 50) > 0.5
        scores = [
            drifting(random, count, 50)
            + 3 * random.normal(size=(folds, 7))[videos % folds]
            + 0.1 * random.normal(size=(3, *truth.shape))
            for _ in TWO
        ]
        report = gathered(
            run_over_folds(tmp_path / str(trial), truth, videos, videos % folds, scores, TWO).folder
        )
        [comparison], figures = compare(report), [(g, m) for g in ("seen", "s1", "s2") for m in FORMULAS]
        wrong["test"] += [comparison.differences[key].p < 0.05 for key in figures]
        for variant in report.variants:
            groups = [variant.estimate(*key) for key in figures[::2]]
            for kind, own in (("group", groups), ("class", variant.class_estimates("auroc"))):
                wrong[kind] += [not one.low <= 0.5 <= one.high for one in own if one.low is not None]
            wrong["verdict"] += [variant.verdict(*key) in (Verdict.ABOVE, Verdict.BELOW) for key in figures]
    assert all(len(own) > 300 and np.mean(own) <= 0.07 for own in wrong.values())
