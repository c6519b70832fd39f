"""What the report finds in a run, before anything is drawn."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from fabricated_runs import (
    add_data,
    begun_run,
    fail,
    finish,
    finished_run,
    gathered,
    random_truth,
    run_on,
    run_over_folds,
    start_run,
    store_metrics,
)
from sklearn.metrics import roc_auc_score
from tiny import read_csv

from endoshot.engine.cli import main
from endoshot.engine.report import provenance
from endoshot.engine.report.caveats import find_warnings
from endoshot.engine.report.chance import Verdict
from endoshot.engine.report.comparisons import compare, find_gains
from endoshot.engine.report.examples import find_examples
from endoshot.engine.report.method_notes import method_notes, summary
from endoshot.engine.report.plots.cosines import find_cosines
from endoshot.engine.report.plots.intervals import shots_figure
from endoshot.engine.report.tables.by_class import class_table
from endoshot.engine.report.tables.by_group import difference_cell, means_table, paper_table
from endoshot.engine.report.tables.latex import escape, format_latex
from endoshot.engine.report.tables.layout import Cell, Row, Table
from endoshot.engine.report.tables.special import compact_table
from endoshot.engine.report.titles import method_titles
from endoshot.engine.run.folder import LOCK, Run
from endoshot.engine.run.pooling import open_parts, pool_scores
from endoshot.engine.run.status import status
from endoshot.engine.settings import Settings
from endoshot.engine.train.record import record_notice
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.files import write_json
from endoshot.loaders.common.locks import is_held
from endoshot.loaders.pretrained import Pretrained

pytestmark = pytest.mark.filterwarnings("error")

BASE = Settings(epochs=2)
TWO_TOWERS = Pretrained("some/model", "transformers", "0123", 24, has_text=True)
LABELS_RAW = replace(BASE, embedding="labels", normalize="raw")


def warnings_of(run):
    report = gathered(run.folder)
    return {caveat.title: caveat.items for caveat in find_warnings(report, compare(report))}


def test_class_figures_are_those_behind_the_group_figures(tmp_path):
    run = finished_run(tmp_path / "run", pictures=False)
    [variant] = gathered(run.folder).variants
    expected = roc_auc_score(random_truth(), run.scores(variant.name, 2), average=None)
    np.testing.assert_allclose(variant.class_sample("auroc")[2], expected)
    np.testing.assert_allclose(variant.class_sample("f1")[:, 3:5].mean(1), variant.sample("s1", "macro_f1"))


def test_seen_classes_alone_do_not_make_the_harmonic_mean_a_success(tmp_path):
    run = finished_run(tmp_path / "run", truth=random_truth(500), replicates=5, pictures=False)
    [variant] = gathered(run.folder).variants
    verdicts = [variant.verdict(group, "auroc") for group in ("seen", "s2", "harmonic")]
    assert verdicts == [Verdict.ABOVE, Verdict.UNCLEAR, Verdict.PARTIAL]
    assert warnings_of(run)["Cannot be told from chance"] == ["s1, s2"]


def test_pairs_go_by_replicate_number(tmp_path):
    run = finished_run(tmp_path / "run", {"a": BASE, "b": BASE}, replicates=5, pictures=False)
    scores = {name: run.outcomes(name) for name in "ab"}
    fail(run, "a", 0)
    fail(run, "b", 3)
    [comparison] = compare(gathered(run.folder))
    a, b = ([scores[name][i].metrics["s2"]["auroc"] for i in (1, 2, 4)] for name in "ab")
    assert comparison.differences["s2", "auroc"].std == pytest.approx(np.subtract(b, a).std(ddof=1))
    found = warnings_of(run)
    assert [item.partition(" failed")[0] for item in found["Failed replicates"]] == [
        "DenseNet-121, sentences, z-scored (a): replicate 0",
        "DenseNet-121, sentences, z-scored (b): replicate 3",
    ]
    assert "the 3 replicates that both finished" in found["Comparisons to read with care"][0]


def test_custom_variants_are_compared_with_the_first(tmp_path):
    variants = {
        "first": BASE,
        "seed": replace(BASE, seed=1),
        "swap": replace(BASE, groups={"Bipolar": "s2"}),
        "control": replace(BASE, shuffle_text=True, epochs=3),
    }
    run = finished_run(tmp_path / "run", variants, pictures=False)
    report = gathered(run.folder)
    seed, swap, control = comparisons = compare(report)
    assert [(one.first.name, one.second.name) for one in comparisons] == [
        ("first", n) for n in list(variants)[1:]
    ]
    means = [variant.sample("s2", "auroc").mean() for variant in (seed.second, seed.first)]
    assert not seed.paired and seed.differences["s2", "auroc"].mean == pytest.approx(means[0] - means[1])
    assert {group for group, _ in swap.differences} == {"seen", "all"}
    assert difference_cell(swap, "s2", "auroc").text == "not compared"
    assert control.paired and control.changed == ["epochs", "shuffle_text"]
    assert swap.second.chance_of("s2", "accuracy") < swap.first.chance_of("s2", "accuracy")
    assert "group the classes differently" in warnings_of(run)["Comparisons to read with care"][0]
    assert "Shuffled text" in method_notes(report) and control.second.title.endswith(", shuffled text")


@pytest.mark.usefixtures("no_report")
def test_a_stored_100_percent_of_a_group_of_one_class_is_printed_nowhere(tmp_path):
    run = finished_run(tmp_path / "run", {"a": replace(BASE, groups={"Bipolar": "s2"})}, pictures=False)
    forced = [(group, metric) for group in ("s1", "harmonic") for metric in ("accuracy", "macro_f1")]
    for number, outcome in run.outcomes("a").items():
        for group, metric in forced:  # as earlier releases wrote them
            outcome.metrics[group][metric] = 1.0 if group == "s1" else 0.7
        write_json(run.replicate("a", number).validation, outcome.metrics)
        store_metrics(run.replicate("a", number), outcome.metrics)
    found, report = warnings_of(run), gathered(run.folder)
    assert found["Figures that would be 100 % for any scores"] == [
        "s1 has one class, SpecimenBag: Accuracy, Macro-F1"
    ]
    assert "Scores and stored metrics disagree" not in found
    means = {(row["group"], row["metric"]): row for row in means_table(report).records}
    assert [key for key, row in means.items() if row["mean"] is row["chance"] is None] == sorted(
        forced, key=lambda key: key[1]
    )
    assert means["s1", "accuracy"]["verdict"] == Verdict.FORCED
    assert [row["class"] for row in class_table("f1", report).records if row["mean"] is None] == [
        "SpecimenBag"
    ]
    assert main(["report", str(run.folder)]) == 0
    for name in ("results.csv", "validation.csv"):
        rows = [
            row for row in read_csv(run.folder / name) if row["group"] != "all" and "map" not in row["metric"]
        ]
        assert {(row["group"], row["metric"]) for row in rows if not row["value"]} == set(forced)


def test_a_sound_run_has_no_warning(tmp_path):
    truth, random = random_truth(240), np.random.default_rng(0)
    variants = {"a": replace(BASE, backbone="some/model"), "b": replace(BASE, seed=1)}
    scores = 4 * truth + random.normal(size=(2, 10, *truth.shape))
    videos = np.arange(240) // 40
    assert warnings_of(run_over_folds(tmp_path / "run", truth, videos, videos % 2, scores, variants)) == {}


def test_settings_decide_which_variants_are_the_papers(tmp_path):
    variants = {
        "phrases-raw": replace(BASE, normalize="raw", shuffle_text=True),
        "names": LABELS_RAW,
        "sentences": replace(BASE, normalize="raw", margin=0.5),
    }
    report = gathered(finished_run(tmp_path / "run", variants, replicates=2, pictures=False).folder)
    comparisons = compare(report)
    assert "sentences, raw” also differ in margin" in paper_table(1, report, comparisons).note
    assert paper_table(1, report, comparisons).title == "Class names against sentences"
    assert paper_table(2, report, comparisons) is None
    assert len(comparisons) == 3


def test_a_setting_that_a_variant_does_not_use_is_no_difference(tmp_path):
    variants = {"a": replace(BASE, margin=0.5), "b": replace(BASE, loss="bce", label_encoder="other")}
    report = gathered(finished_run(tmp_path / "run", variants, replicates=2, pictures=False).folder)
    assert [one.changed for one in compare(report)] == [["loss"]]
    listed = provenance.settings(report)
    assert listed["margin"] == ["0.5"] and "label_encoder" not in listed


def test_thin_data_is_named(tmp_path):
    truth = random_truth()
    truth[:, 0], truth[:, 3], truth[:, 4] = True, False, np.arange(len(truth)) < 3
    groups = ("seen",) * 3 + ("s2",) * 4
    skipped = {f"{i}.jpg": "the file is empty" for i in range(30)}
    run = finished_run(tmp_path / "run", None, truth, False, groups=groups, replicates=1, skipped=skipped)
    run.record.variants["phrases-zscore"].warnings = ["video v1 lies in more than one split"]
    run.save()
    found = warnings_of(run)
    assert found["Classes whose AUROC is undefined"] == [
        "in no test frame: Bipolar",
        "in every test frame: Grasper",
    ]
    assert found["Classes with few test frames"][0].startswith("SpecimenBag (3 frames)")
    assert found["Too few replicates"][0].startswith("one replicate")
    assert found["From the check of the data"] == ["video v1 lies in more than one split"]
    assert len(found["Skipped frames"]) == 30
    assert means_table(gathered(run.folder)).header[2:] == ["seen", "s2", "harmonic", "all"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            {},
            "The text of s1 and s2 enters training through the consistency loss and the z-score statistics.",
        ),
        (
            {"no_s2_text": True, "normalize": "raw"},
            "The text of s1 enters training through the consistency loss; that of s2 is kept out.",
        ),
        ({"consistency_weight": 0.0, "normalize": "raw"}, None),
        (
            {"backbone": "features.npy", "head": "ridge", "normalize": "raw"},
            "The text of s1 and s2 enters training through the mean over classes.",
        ),
        ({"backbone": "features.npy", "head": "none"}, None),
    ],
)
def test_the_way_of_unseen_text_into_training_is_stated(tmp_path, changes, expected):
    run = begun_run(tmp_path / "run", {"a": replace(BASE, **changes)})
    assert method_notes(gathered(run.folder)).get("Unseen text", [None]) == [expected]


def test_damaged_files_are_named(tmp_path):
    run = finished_run(tmp_path / "run", pictures=False)
    run.replicate("phrases-zscore", 1).scores.write_text("path\n")
    assert warnings_of(run)["Damaged replicates"] == ["replicate 1 has lost or altered files"]
    add_data(run, random_truth(50), pictures=False)
    with pytest.raises(InputError, match=r"scores.csv has 120 frames, but .* has 50"):
        gathered(run.folder)


def test_cosines_use_the_z_score_of_training(tmp_path):
    variants = {"raw": replace(BASE, normalize="raw"), "z": BASE, "held": replace(BASE, no_s2_text=True)}
    run = start_run(tmp_path / "run", variants)
    add_data(run, random_truth(), pictures=False)
    shared, held = find_cosines(gathered(run.folder))
    assert [variant.name for variant in shared.variants] == ["raw", "z"]
    vectors = run.vectors("z")
    for found, fitted in ((shared, vectors), (held, vectors[:5])):
        z = (vectors - fitted.mean(0)) / fitted.std(0)
        z /= np.linalg.norm(z, axis=1, keepdims=True)
        np.testing.assert_allclose(found.after, z @ z.T, atol=1e-5)


def test_examples_and_their_kept_pictures(tmp_path):
    run, kept = start_run(tmp_path / "run", {"b": BASE, "a": LABELS_RAW}, replicates=1), tmp_path / "kept"
    truth = np.eye(7, dtype=bool)[[0, 5, 5, 5]]
    add_data(run, truth)
    finish(run, "a", 0, np.eye(7)[[0, 1, 1, 1]])
    finish(run, "b", 0, np.eye(7)[[0, 5, 5, 5]])
    both, only_a, only_b, neither = find_examples(gathered(run.folder), kept)
    assert [example.count for example in (both, only_a, only_b, neither)] == [1, 0, 3, 0]
    assert (only_b.frame, only_b.truth, only_b.picks) == ("2.png", [5], [[1], [5]])

    shutil.rmtree(tmp_path / "images")
    _, _, again, _ = find_examples(gathered(run.folder), kept)
    assert (again.frame, again.picture.tobytes()) == ("2.png", only_b.picture.tobytes())
    finish(run, "b", 0, np.eye(7)[[0, 2, 5, 5]])
    *_, neither = find_examples(gathered(run.folder), kept)
    assert (neither.frame, neither.picture, neither.problem) == ("1.png", None, "the file is missing")


def test_a_method_is_named_by_what_it_is():
    adapter = Settings(backbone="google/siglip-base-patch16-224", head="adapter", loss="asl")
    variants = {
        "SigLIP base, adapter, ASL": [adapter],
        "SigLIP base, ridge, few-shot (5 examples), video context": [
            replace(adapter, head="ridge", shots=5, context="video")
        ],
        "SigLIP base, untrained": [replace(adapter, head="none")],
        "SigLIP base, adapter, tuned": [adapter, replace(adapter, loss="bce")],
        "DINOv2 small, MLP, lr 0.001": [Settings(backbone="facebook/dinov2-small", lr=1e-3)],
        "DINOv2 small, MLP, lr 0.0001": [Settings(backbone="facebook/dinov2-small")],
        "SigLIP base, ridge": [replace(adapter, backbone="/models/siglip-base-patch16-224", head="ridge")],
        "my_net_100, MLP": [Settings(backbone="/models/my_net_100")],
        "my_features.npy, Head": [Settings(backbone="/data/my_features.npy", head="my.code:Head")],
        "DenseNet-121, sentences, z-scored, two optimizers": [Settings(optimizer="split")],
    }
    assert list(method_titles(variants).values()) == list(variants)


def test_a_run_that_trained_on_nothing_says_so(tmp_path):
    run = finished_run(tmp_path / "run", pictures=False, replicates=1)
    run.record.variants["phrases-zscore"].frames = {"train": 0, "test": 120}
    run.save()
    assert summary(gathered(run.folder)).endswith("120 frames of images, with no training on these data.")


def test_a_table_that_is_too_wide_for_a_page_is_continued():
    cells = tuple(Cell(f"figure-of-{i:02d}") for i in range(12))
    header = ["Class", "Chance", *(f"m{i}" for i in range(12))]
    latex = format_latex(Table("Wide", "", header, [Row("Hook", (Cell("50.0"), *cells))], shared=1), "wide")
    assert latex.count("Hook & 50.0 & ") == latex.count(r"\begin{table}") == latex.count("continued") + 1 > 1
    assert all(latex.count(escape(cell.text)) == 1 for cell in cells) and latex.count(r"\label") == 1


def test_the_untrained_model_as_a_variant_is_a_fixed_figure_that_the_others_gain_on(tmp_path):
    ridge = Settings(backbone="some/model", phrase_encoder="some/model", head="ridge")
    variants = {"a": ridge, "control": replace(ridge, shuffle_text=True), "b": replace(ridge, head="none")}
    truth, videos = random_truth(), np.arange(120) // 20
    scores = 2 * truth + np.random.default_rng(0).normal(size=(3, 1, *truth.shape))
    report = gathered(run_over_folds(tmp_path / "run", truth, videos, videos % 2, scores, variants).folder)
    for one in report.variants:
        one.record.pretrained = TWO_TOWERS
    trained, _, untrained = report.scored
    assert [one.verdict("s2", "auroc") for one in (trained, untrained)] == [Verdict.UNTESTED, Verdict.ABOVE]
    assert (
        [[one.second, one.first] for one in find_gains(report)] == [report.featured] == [[trained, untrained]]
    )


@pytest.mark.parametrize("changes", [{}, {"no_s2_text": True}, {"phrase_encoder": "vectors.npy"}], ids=str)
def test_a_variant_with_other_class_vectors_does_not_stand_for_the_untrained_model(tmp_path, changes):
    ridge = Settings(backbone="some/model", phrase_encoder="some/model", head="ridge")
    run = start_run(tmp_path / "run", {"a": ridge, "b": replace(ridge, head="none", **changes)})
    for one in run.record.variants.values():
        one.pretrained = TWO_TOWERS
    assert list(run.baselines().values()) == (["a"] if changes else [])


def test_without_a_text_tower_a_gain_is_over_the_variant_with_the_same_vectors(tmp_path):
    ridge, truth = Settings(backbone="f.npy", phrase_encoder="a.npy", head="ridge"), random_truth()
    plain = replace(ridge, head="none")
    variants = {"ridge": ridge, "other": replace(plain, phrase_encoder="b.npy"), "same": plain}
    report = gathered(run_on(tmp_path / "run", truth, np.arange(120) // 20, [[truth]] * 3, variants).folder)
    for one in report.variants:
        one.record.pretrained = replace(TWO_TOWERS, has_text=False)
    assert [(one.second.name, one.first.name) for one in find_gains(report)] == [("ridge", "same")]


def test_a_sweep_whose_folds_chose_different_texts_has_no_gain_over_one_of_them(tmp_path):
    ridge, truth = Settings(backbone="f.npy", phrase_encoder="a.npy", head="ridge"), random_truth()
    variants = {
        "swept": ridge,
        "plain": replace(ridge, head="none"),
        "other": replace(ridge, phrase_encoder="b.npy"),
    }
    report = gathered(run_on(tmp_path / "run", truth, np.arange(120) // 20, [[truth]] * 3, variants).folder)
    for one in report.run.record.variants.values():
        one.pretrained = replace(TWO_TOWERS, has_text=False)
    for winners, gains in ((["swept", "swept"], 1), (["swept", "other"], 0)):
        report.scored[0].won = [(report.run, name) for name in winners]
        assert len(find_gains(report)) == gains


def test_the_compact_table_says_where_the_groups_differ(tmp_path):
    truth, variants = random_truth(), {"a": Settings(), "b": Settings(groups={"Hook": "s2"})}
    report = gathered(run_on(tmp_path / "run", truth, np.arange(120) // 20, [[truth]] * 2, variants).folder)
    rows = compact_table(report).rows
    assert [row.kind for row in rows] == ["heading", "value", "chance"] * 2
    assert "Hook" not in rows[0].label and "Hook" in rows[3].label.partition("s2:")[2]


def test_the_first_sentence_has_the_facts_of_the_trained_variants_alone(tmp_path):
    ridge = Settings(backbone="some/model", head="ridge", groups={"Hook": "s2"})
    run = begun_run(tmp_path / "run", {"plain": replace(ridge, head="none", groups={}), "ridge": ridge})
    run.record.variants["ridge"].frames["train"] = 89
    run.save()
    sentence = summary(gathered(run.folder))
    assert "trained on 89 frames" in sentence and "Of 7 classes, 5 are unseen" in sentence


def test_a_sweep_is_not_won_before_a_replicate_has_finished(tmp_path):
    truth, videos = random_truth(), np.arange(120) // 20
    variants = {name: replace(BASE, lr=lr, sweep="tuned") for name, lr in (("a", 1e-3), ("b", 1e-4))}
    run = run_over_folds(tmp_path / "run", truth, videos, videos % 2, [[truth], [truth]], variants)
    for name in variants:
        open_parts(run)["fold-1"].replicate(name, 0).reopen()
    notes = method_notes(gathered(pool_scores(run).folder))
    assert notes["Sweeps"] == ["The sweep tuned went to a in 1 of 2 parts."]


def test_a_fixed_method_s_single_replicate_is_set_against_all_of_another_s(tmp_path):
    ridge, truth = Settings(backbone="some/model", head="ridge"), random_truth()
    scores = truth + np.random.default_rng(0).normal(size=(4, *truth.shape))
    variants = {"plain": replace(ridge, head="none"), "ridge": ridge}
    run = run_on(tmp_path / "run", truth, np.arange(120) // 20, [scores[1:], scores[1:]], variants)
    for number in (1, 2):
        run.replicate("plain", number).reopen()
    finish(run, "plain", 0, scores[0])
    [one], each = compare(gathered(run.folder)), [roc_auc_score(truth, own) for own in scores]
    assert one.differences["all", "auroc"].mean == pytest.approx(np.mean(each[1:]) - each[0])


def test_a_curve_of_examples_has_every_sweep_whatever_won_it(tmp_path):
    ridge, truth, videos = Settings(backbone="some/model", head="ridge"), random_truth(), np.arange(120) // 20
    variants = {
        f"r+shots={k}+1": replace(ridge, shots=k, context=context, sweep=f"r+shots={k}")
        for k, context in ((0, "none"), (1, "video"), (5, "none"))
    }
    scores = truth + np.random.default_rng(0).normal(size=(3, 1, *truth.shape))
    figure = shots_figure(
        gathered(run_over_folds(tmp_path / "run", truth, videos, videos % 2, scores, variants).folder)
    )
    assert [label.get_text() for label in figure.axes[0].get_xticklabels()] == ["0", "1", "5"]


def test_blocks_of_videos_are_not_called_videos(tmp_path):
    truth, videos = random_truth(), np.arange(120) // 3
    truth[:, 5:] = np.isin(videos, [0, 1, 2, 20, 21, 22])[:, None]
    run = run_on(
        tmp_path / "run", truth, videos, [[truth + np.random.default_rng(0).normal(size=truth.shape)]]
    )
    assert ["s2 is in 3 of the 20 blocks of test videos"] in warnings_of(run).values()


def test_the_summary_counts_the_training_frames_of_a_sweep_s_winners(tmp_path):
    variants = {name: Settings(epochs=1, sweep="tuned", stride=n) for name, n in (("won", 1), ("lost", 6))}
    truth, videos = random_truth(), np.arange(120) // 20
    scores = truth + np.random.default_rng(0).normal(size=(2, 1, *truth.shape))
    run = run_over_folds(tmp_path / "run", truth, videos, videos % 2, scores, variants)
    for part in open_parts(run).values():
        part.record.variants["lost"].frames["train"] = 104
        part.save()
    assert "trained on 624 frames" in summary(gathered(run.folder))


def sweep_over_two_folds(folder):
    """Each fold has another winner."""
    members = {"raw": {"normalize": "raw", "no_s2_text": True}, "z": {}}
    variants = {name: Settings(epochs=1, sweep="tuned", **own) for name, own in members.items()}
    truth, videos = random_truth(), np.arange(120) // 20
    scores = truth + np.random.default_rng(0).normal(size=(3, 1, *truth.shape))
    run = run_over_folds(folder, truth, videos, videos % 2, scores, variants | {"plain": Settings(epochs=1)})
    for part, winner in zip(open_parts(run).values(), members, strict=True):
        write_json(part.replicate(winner, 0).validation, {"all": {"auroc": 0.9}})
    return pool_scores(run)


def test_a_sweep_is_described_by_the_winners_of_all_folds(tmp_path):
    data = gathered(sweep_over_two_folds(tmp_path / "run").folder)
    [comparison] = compare(data)
    assert comparison.table is None, "it is raw in one fold only"
    assert sorted(comparison.changed) == ["no_s2_text", "normalize"]
    assert provenance.settings(data)["normalize"] == ["raw or zscore", "zscore"]
    kept_out, let_in, _ = method_notes(data)["Unseen text"]
    assert kept_out.endswith("that of s2 is kept out (1 of 2 parts).")
    assert "The text of s1 and s2 enters" in let_in and let_in.endswith("(1 of 2 parts).")


def test_all_variants_of_a_pool_points_to_a_part(tmp_path, heard):
    data = gathered(sweep_over_two_folds(tmp_path / "run").folder, all_variants=True)
    assert [one.name for one in data.scored] == ["tuned", "plain"]
    assert f"--all-variants applies to a part, such as {tmp_path / 'run' / 'fold-0'}" in "".join(heard)


def test_a_pool_is_unfinished_while_a_sweep_s_loser_is_unless_that_was_replaced(tmp_path):
    run = sweep_over_two_folds(tmp_path / "run")
    part = open_parts(run)["fold-0"]
    part.replicate("z", 0).reopen()

    def unfinished(folder):
        return [one.items for one in find_warnings(gathered(folder), []) if "not finished" in one.title]

    assert unfinished(run.folder) == [["the sweep tuned has unfinished members, so its winners may change"]]
    assert unfinished(part.folder) and "left" in {one.state for one in status(run.folder)}
    part.record.replaced.append("z")
    part.save()
    assert unfinished(run.folder) == unfinished(part.folder) == []
    assert {one.state for one in status(run.folder)} == {"done"}


def test_a_part_s_notice_is_saved_under_the_lock_of_the_whole_run(tmp_path, monkeypatch):
    run, save, held = sweep_over_two_folds(tmp_path / "run"), Run.save, []
    monkeypatch.setattr(Run, "save", lambda part: (held.append(is_held(run.folder / LOCK)), save(part)))
    for _ in range(2):
        record_notice(run.folder, "fold-1", "Out of memory")
    assert held == [True] and pool_scores(run).record.notices == ["Out of memory"]


def test_a_title_does_not_put_other_groups_down_to_the_seed():
    first = Settings(backbone="a.npy")
    titles = method_titles({"a": [first], "b": [replace(first, seed=3, groups={"Hook": "s2"})]})
    assert titles == {"a": "a.npy, MLP, seed 0 (a)", "b": "a.npy, MLP, seed 3 (b)"}
    assert "fine-tuned" not in method_titles({"stored": [Settings(finetune=True)]})["stored"]


def test_latex_escapes():
    assert escape(r"\input{x} 5% a_b & $#") == r"\textbackslash{}input\{x\} 5\% a\_b \& \$\#"
    assert escape("[a]\n--^^") == r"{[}a{]} {-}{-}\textasciicircum{}\textasciicircum{}"
