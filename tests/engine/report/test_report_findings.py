"""What the report finds in a run, before anything is drawn."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from fabricated_runs import add_data, fail, finish, finished_run, random_truth, start_run
from scipy import stats
from sklearn.metrics import roc_auc_score

from endoshot.engine.report.caveats import find_warnings
from endoshot.engine.report.chance import Verdict
from endoshot.engine.report.comparisons import compare
from endoshot.engine.report.cosines import find_cosines
from endoshot.engine.report.evidence import gather
from endoshot.engine.report.examples import find_examples
from endoshot.engine.report.group_tables import difference_cell, means_table, paper_table
from endoshot.engine.report.latex import escape
from endoshot.engine.settings import Settings
from endoshot.loaders.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

BASE = Settings(epochs=2)
LABELS_RAW = replace(BASE, embedding="labels", normalize="raw")


def warnings_of(run):
    evidence = gather(run.folder)
    return {caveat.title: caveat.items for caveat in find_warnings(evidence, compare(evidence))}


def test_class_figures_are_those_behind_the_group_figures(tmp_path):
    run = finished_run(tmp_path / "run", pictures=False)
    [variant] = gather(run.folder).variants
    expected = roc_auc_score(random_truth(), run.scores(variant.name, 2), average=None)
    np.testing.assert_allclose(variant.class_auroc[2], expected)
    np.testing.assert_allclose(variant.class_f1[:, 3:5].mean(1), variant.sample("s1", "macro_f1"))


def test_seen_classes_alone_do_not_make_the_harmonic_mean_a_success(tmp_path):
    run = finished_run(tmp_path / "run", truth=random_truth(500), replicates=5, pictures=False)
    [variant] = gather(run.folder).variants
    verdicts = [variant.verdict(group, "auroc") for group in ("seen", "s2", "harmonic")]
    assert verdicts == [Verdict.ABOVE, Verdict.UNCLEAR, Verdict.PARTIAL]
    assert "s2 (every metric)" in warnings_of(run)["Cannot be told from chance"][0]


def test_pairs_go_by_replicate_number(tmp_path):
    run = finished_run(tmp_path / "run", {"a": BASE, "b": BASE}, replicates=5, pictures=False)
    scores = {name: run.outcomes(name) for name in "ab"}
    fail(run, "a", 0)
    fail(run, "b", 3)
    [comparison] = compare(gather(run.folder))
    a, b = ([scores[name][i].metrics["s2"]["auroc"] for i in (1, 2, 4)] for name in "ab")
    assert comparison.differences["s2", "auroc"].p == pytest.approx(stats.ttest_rel(b, a).pvalue)
    found = warnings_of(run)
    assert [item[:21] for item in found["Failed replicates"]] == [
        "a: replicate 0 failed",
        "b: replicate 3 failed",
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
    evidence = gather(run.folder)
    seed, swap, control = comparisons = compare(evidence)
    assert [(one.first.name, one.second.name) for one in comparisons] == [
        ("first", n) for n in list(variants)[1:]
    ]
    samples = (variant.sample("s2", "auroc") for variant in (seed.second, seed.first))
    assert seed.differences["s2", "auroc"].p == pytest.approx(
        stats.ttest_ind(*samples, equal_var=False).pvalue
    )
    assert {group for group, _ in swap.differences} == {"seen", "all"}
    assert difference_cell(swap, "s2", "auroc").text == "not compared"
    assert control.paired and control.changed == ["epochs", "shuffle_text"]
    assert swap.second.chance_of("s1", "accuracy") == 1 > swap.first.chance_of("s1", "accuracy")
    found = warnings_of(run)
    assert "different seeds" in found["Comparisons to read with care"][0]
    assert found["Groups with one class or none"][0].startswith("swap: s1 has one class, SpecimenBag")
    assert found["Shuffled text"][0].startswith("control: ")


def test_settings_decide_which_variants_are_the_papers(tmp_path):
    variants = {
        "phrases-raw": replace(BASE, normalize="raw", shuffle_text=True),
        "names": LABELS_RAW,
        "sentences": replace(BASE, normalize="raw", margin=0.5),
    }
    evidence = gather(finished_run(tmp_path / "run", variants, replicates=2, pictures=False).folder)
    comparisons = compare(evidence)
    assert "names and sentences also differ in margin" in paper_table(1, evidence, comparisons).note
    assert paper_table(2, evidence, comparisons) is None
    assert len(comparisons) == 3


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
    assert found["Groups with one class or none"][0].startswith("s1 has no classes")
    assert found["Too few replicates"][0].startswith("one replicate")
    assert found["From the check of the data"] == ["video v1 lies in more than one split"]
    assert len(found["Skipped frames"]) == 30
    assert means_table(gather(run.folder)).header[2:] == ["seen", "s2", "harmonic", "all"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "the text of s1 and s2 enters through the consistency loss and the z-score statistics"),
        (
            {"no_s2_text": True, "normalize": "raw"},
            "the text of s1 enters through the consistency loss; that of s2 is kept out",
        ),
        ({"consistency_weight": 0.0, "normalize": "raw"}, None),
    ],
)
def test_the_way_of_unseen_text_into_training_is_stated(tmp_path, changes, expected):
    found = warnings_of(start_run(tmp_path / "run", {"a": replace(BASE, **changes)}))
    assert found.get("The text of unseen classes enters training", [None]) == [expected]


def test_damaged_files_are_named(tmp_path):
    run = finished_run(tmp_path / "run", pictures=False)
    run.replicate("phrases-zscore", 1).scores.write_text("path\n")
    assert warnings_of(run)["Damaged replicates"] == ["replicate 1 has lost or altered files"]
    add_data(run, random_truth(50), pictures=False)
    with pytest.raises(InputError, match=r"scores.csv has 120 frames, but .* has 50"):
        gather(run.folder)


def test_cosines_use_the_z_score_of_training(tmp_path):
    variants = {"raw": replace(BASE, normalize="raw"), "z": BASE, "held": replace(BASE, no_s2_text=True)}
    run = start_run(tmp_path / "run", variants)
    add_data(run, random_truth(), pictures=False)
    shared, held = find_cosines(gather(run.folder))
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
    both, only_a, only_b, neither = find_examples(gather(run.folder), kept)
    assert [example.count for example in (both, only_a, only_b, neither)] == [1, 0, 3, 0]
    assert (only_b.frame, only_b.truth, only_b.picks) == ("2.png", [5], [[1], [5]])

    shutil.rmtree(tmp_path / "images")
    finish(run, "b", 0, np.eye(7)[[0, 2, 5, 5]])
    _, _, again, neither = find_examples(gather(run.folder), kept)
    assert (again.frame, again.picture.tobytes()) == ("2.png", only_b.picture.tobytes())
    assert (neither.frame, neither.picture, neither.problem) == ("1.png", None, "the file is missing")


def test_latex_escapes():
    assert escape(r"\input{x} 5% a_b & $#") == r"\textbackslash{}input\{x\} 5\% a\_b \& \$\#"
    assert escape("[a]\n--^^") == r"{[}a{]} {-}{-}\textasciicircum{}\textasciicircum{}"
