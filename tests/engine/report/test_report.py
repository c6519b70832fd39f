"""The report as written: its page and its files."""

import csv
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from fabricated_runs import NAMES, begun_run, fail, finished_run, random_truth, run_over_folds
from PIL import Image

from endoshot import write_report
from endoshot.engine.cli import main
from endoshot.engine.settings import Settings
from endoshot.engine.variants import paper_variants

pytestmark = pytest.mark.filterwarnings("error")

TABLES = (
    "means",
    "table-1",
    "table-2",
    "table-3",
    "differences",
    "compact",
    "class-auroc",
    "class-ap",
    "class-f1",
    "confusion",
)
FIGURES = ("intervals", "figure-5", "figure-6", "curves", "cosines", "roc", "precision-recall")
ODD_NAMES = ("<script>alert(1)</script>", "=SUM(A1)", r"$\frac{a$ & 50%_{0}", "鉗子", *NAMES[4:])
CHROMIUM_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
)


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def words(page):
    """The page's text, which never holds a NaN or a None."""
    text = " ".join(re.sub(r"(?s)<style>.*</style>|<[^>]*>", " ", page.read_text(encoding="utf-8")).split())
    assert not re.search(r"\b(nan|NaN|inf|None)\b", text)
    return text


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    run = finished_run(tmp_path_factory.mktemp("study") / "run", paper_variants(Settings(epochs=3)))
    assert main(["report", str(run.folder)]) == 0
    return run


def test_a_study_gets_every_table_and_figure(study):
    files = study.folder / "report"
    expected = {f"{name}.{suffix}" for name in TABLES for suffix in ("csv", "tex")}
    expected |= {f"{name}.{suffix}" for name in FIGURES for suffix in ("pdf", "png")}
    assert {path.name for path in files.iterdir()} == {*expected, "examples"}
    for name in FIGURES:
        assert (files / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        with Image.open(files / f"{name}.png") as picture:
            assert np.asarray(picture).std() > 10
    text = words(study.folder / "report.html")
    record = study.record
    for part in (
        "enters training through",
        "Figure 5. Spread over replicates",
        "Table 1. ",
        "6 methods with DenseNet-121 were trained on 624 frames of images, and tested on 120 frames.",
        "Of 7 classes, 4 are unseen in training (zero-shot).",
        record.command,
        record.fingerprints["frames"],
        "Synthetic CPU",
        "2.11.0",
    ):
        assert part in text


def test_tables_agree_with_results_csv(study):
    samples = {}
    for row in rows(study.folder / "results.csv"):
        samples.setdefault((row["variant"], row["group"], row["metric"]), []).append(
            float(row["value"] or "nan")
        )
    means, text = rows(study.folder / "report/means.csv"), words(study.folder / "report.html")
    assert (len(means), len(samples)) == (150, 180)  # these frames name no videos
    for row in means:
        values = samples[row["variant"], row["group"], row["metric"]]
        found = [float(row[key]) for key in ("mean", "deviation")]
        assert found == pytest.approx([np.mean(values), np.std(values, ddof=1)])
        assert f"{100 * found[0]:.1f} ± {100 * found[1]:.1f}" in text
    assert ",".join(means[0]) == (
        "variant,group,metric,replicates,mean,deviation,low,high,chance,luck,fixed_ranking,verdict,"
        "videos_low,videos_high"
    )
    differences = rows(study.folder / "report/differences.csv")
    for row in differences:
        second, first = (samples[row[key], row["group"], row["metric"]] for key in ("variant", "minus"))
        assert float(row["mean"]) == pytest.approx(np.mean(second) - np.mean(first))
    assert len({(row["variant"], row["minus"]) for row in differences}) == 6


def test_without_videos_no_table_has_an_interval_or_a_test(study):
    for path in (study.folder / "report").glob("*.csv"):
        assert not any(row.get(key) for row in rows(path) for key in ("low", "high", "p", "p_holm"))
    text = words(study.folder / "report.html")
    assert "too few videos" in text and "the frames table names no videos" in text
    assert not re.search(r"(?<!chance) \[.?\d|p [=<] 0", text)


def test_the_title_says_that_videos_are_shared(study, tmp_path):
    def titles(folder):
        return re.findall(r"<(?:title|h1)>(.*)</", (folder / "report.html").read_text(encoding="utf-8"))

    write_report(begun_run(tmp_path / "run", shared_videos=True).folder)
    assert ["videos shared between splits" in title for title in titles(tmp_path / "run")] == [True, True]
    assert titles(study.folder) == ["run: endoshot report", "run"]


def test_the_page_needs_nothing_else(study):
    page = (study.folder / "report.html").read_text(encoding="utf-8")
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert not re.search(r"<script|url\(|@import", page)


def test_the_page_loads_in_chromium(study, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs Chromium")
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    page = shutil.copy(study.folder / "report.html", tmp_path / "alone.html")
    command = [
        chromium,
        *CHROMIUM_FLAGS,
        *["--no-sandbox"] * as_root,
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    command += [
        "--window-size=1200,2400",
        f"--screenshot={tmp_path / 'page.png'}",
        "--dump-dom",
        page.as_uri(),
    ]
    loaded = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    assert all(f'id="{name}"' in loaded for name in ("main", "warnings", *TABLES, *FIGURES))
    with Image.open(tmp_path / "page.png") as picture:
        pixels = np.asarray(picture.convert("RGB"))
    for colour in ((0x25, 0x63, 0xB8), (0xCF, 0x3A, 0x32)):
        # The blue and the red of Figure 5, right of the bars that the main result has in its margin.
        assert (pixels[:, 300:] == colour).all(2).any()


def test_names_stay_text_and_degenerate_figures_are_spelled_out(tmp_path):
    variants = {"_a+b=1": Settings(epochs=1), "対照": Settings(epochs=3, seed=1)}
    truth, groups = random_truth(), ("seen",) * 5 + ("s1", "s2")
    truth[:, 6] = False
    options = {"names": ODD_NAMES, "groups": groups, "replicates": 2, "command": "endoshot train '<b>.csv'"}
    run = finished_run(tmp_path / "run", variants, truth, pictures=False, **options)
    fail(run, "対照", 1)
    page = write_report(str(run.folder))
    assert not re.search("<script|<b>.csv", page.read_text(encoding="utf-8"))
    text = words(page)
    for part in ("&lt;script&gt;", "鉗子", "undefined", "no test", "The picture is not available"):
        assert part in text
    assert [row["class"] for row in rows(run.folder / "report/class-f1.csv")][2] == "'=SUM(A1)"
    latex = (run.folder / "report/class-f1.tex").read_text(encoding="utf-8")
    assert r"\$\textbackslash{}frac\{a\$ \& 50\%\_\{0\}" in latex


def test_another_study_has_its_own_words_and_no_absolute_path(tmp_path, no_figures):
    folder = tmp_path / "my data"
    ridge = Settings(epochs=1, backbone=str(folder / "siglip"), head="ridge", context="video")
    variants = {f"r+shots={k}": replace(ridge, shots=k) for k in (5, 0)}
    truth, videos = random_truth(60), np.arange(60) % 6
    scores = truth + np.random.default_rng(0).normal(size=(2, 2, *truth.shape))
    options = {
        "command": f"endoshot study '{folder}/frames.csv' --root=/data/frames --backbone /m/a+/m/b",
        "skipped": {f"{folder}/a.png": "it is empty"},
        "notices": [f"Could not write {tmp_path}/cache/store"],
    }
    folder.mkdir()
    run = run_over_folds(folder / "run", truth, videos, videos % 2, scores, variants, **options)
    text = words(write_report(run.folder))
    for part in (
        "SigLIP, ridge, few-shot (5 examples), video context",
        "by 2-fold cross-validation",
        "example frames of the few-shot methods",
        "needs the whole recording",
        "…/frames.csv",
        "…/a+…/b",
    ):
        assert part in text
    assert not re.search(r"zero-shot|weight_decay|(Figure|Table) \d|my data|[ ;=]/\w", text)
    assert "AUROC on unseen classes against example frames" in text
    means = {
        (row["variant"], row["group"], row["metric"]): row for row in rows(run.folder / "report/means.csv")
    }
    for row in rows(run.folder / "report/compact.csv"):
        want = means[row["method"], "s2", "auroc"]
        assert "" != row["auroc_s2_low"] == want["low"] and row["auroc_s2_high"] == want["high"]
    for path in (run.folder / "report").glob("*.tex"):
        assert "Tested on 60 frames from 6 videos; 2 folds; 2 replicates." in path.read_text()
        assert re.search("chance level|Chance", path.read_text())


def test_a_moved_run_without_its_images_gives_the_same_report(tmp_path, no_figures):
    run = finished_run(tmp_path / "run", replicates=1)
    before = write_report(run.folder).read_text(encoding="utf-8")
    assert "data:image/jpeg" in before
    shutil.rmtree(tmp_path / "images")
    moved = shutil.move(run.folder, tmp_path / "elsewhere" / "run")
    assert write_report(moved).read_text(encoding="utf-8") == before


def test_a_case_with_no_example_says_so(tmp_path, no_figures):
    run = finished_run(tmp_path / "run", truth=np.zeros((5, 7), bool), replicates=2)
    run.vectors_path("phrases-zscore").unlink()
    assert words(write_report(run.folder)).count("No example") == 2


def test_a_run_that_has_only_begun(tmp_path):
    run = begun_run(tmp_path / "run", {"a": Settings(), "b": replace(Settings(), margin=0.1)})
    (run.folder / "report").mkdir()
    (run.folder / "report/means.csv").write_text("of replicates that were deleted")
    text = words(write_report(run.folder))
    assert "No replicate has finished" in text and "0 of 3 replicates finished" in text
    assert not list((run.folder / "report").iterdir())

    fail(run, "a", 0)
    assert "replicate 0 failed" in words(write_report(run.folder))
    assert (run.folder / "report/curves.png").exists()


def test_a_folder_that_is_no_run_is_refused(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "not a run folder" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
