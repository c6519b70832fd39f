"""What each release stored still opens, and its options are still there. `store_runs.py` describes the runs."""

import json
import shutil
import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from fabricated_runs import gathered
from release.store_runs import VARIANT, WHOLE, leaky_words, options_of_commands
from safetensors import safe_open
from safetensors.torch import load_file
from sklearn.metrics import average_precision_score
from tiny import Tiny, contents, read_csv, read_matrix, write_csv

import endoshot
from endoshot.engine.cli import main
from endoshot.engine.report.caveats import find_warnings
from endoshot.engine.run.folder import FORMAT

FORMATS = (1, 2)
ROUNDING = 2e-3  # between the processor that stored a run and this one, after training


class Stored(NamedTuple):
    version: int
    folder: Path

    def words(self, out, *more):
        return Tiny(self.folder / "data").words(out, *WHOLE[self.version], *more)

    def leaky_words(self, out):
        return leaky_words(self.version, Tiny(self.folder / "leaky-data"), out)


def only_format(version):
    return pytest.mark.parametrize("stored", [version], indirect=True)


@pytest.fixture(params=FORMATS, ids="format-{}".format)
def stored(request, tmp_path):
    with tarfile.open(Path(__file__).with_name(f"format-{request.param}.tar.xz")) as archive:
        for entry in archive:
            (path := tmp_path / "stored" / entry.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(entry).read())
    for record in (tmp_path / "stored").rglob("run.json"):
        assert json.loads(record.read_bytes())["format"] == request.param
    return Stored(request.param, tmp_path / "stored")


@pytest.fixture
def stopped(stored):
    return stored.folder / "stopped"


@pytest.fixture
def whole(stored, tmp_path):
    return shutil.copytree(stored.folder / "whole", tmp_path / "run")


def scores(folder, replicate):
    return read_matrix(folder / VARIANT / f"{replicate:02d}" / "scores.csv")


def test_a_released_run_shows_its_state_and_gives_the_same_report(stored, stopped, whole):
    states = [(one.state, one.epoch) for one in endoshot.status(stopped)]
    assert states == [("done", 2), ("left", 1), ("left", 0)]
    released = stored.folder / "whole"
    shutil.rmtree(whole / "report")
    record = json.loads((whole / "run.json").read_bytes()) | {"root": str(stored.folder / "data")}
    (whole / "run.json").write_text(json.dumps(record))  # so that the report finds its example frames
    for table in ("results.csv", "validation.csv"):
        (whole / table).unlink(missing_ok=True)
    assert main(["report", str(whole)]) == 0
    results = read_csv(whole / "results.csv")
    kept = [
        row for row in results if stored.version > 1 or (row["group"] != "all" and "map" not in row["metric"])
    ]
    assert kept == read_csv(released / "results.csv")
    assert contents(whole, "validation.csv") == contents(released, "validation.csv")
    [gained] = [row["value"] for row in results if list(row.values())[1:4] == ["2", "all", "map"]]
    truth = endoshot.open_run(released).test_frames().labels
    assert float(gained) == pytest.approx(average_precision_score(truth, scores(released, 2)))
    for name in ("means", "class-auroc", "class-f1"):
        now, then = (read_csv(folder / f"report/{name}.csv") for folder in (whole, released))
        assert list(now[0])[: len(then[0])] == list(then[0])
        figures = [[list(row.values())[: list(row).index("low")] for row in rows] for rows in (now, then)]
        assert all(row in figures[0] for row in figures[1])
    assert contents(whole / "report").keys() >= contents(released / "report").keys()


def test_a_released_run_predicts_its_own_scores(stored, stopped):
    frames = sorted(stored.folder.glob("data/images/test*"))
    assert scores(stopped, 0).std(0).min() > 1e-3
    np.testing.assert_allclose(endoshot.predict(stopped, frames).mean, scores(stopped, 0), atol=1e-5)


def test_a_released_run_exports_what_the_release_did(stored, stopped, tmp_path):
    endoshot.export(stopped, tmp_path / "now.safetensors")
    files = tmp_path / "now.safetensors", stored.folder / "export.safetensors"
    torch.testing.assert_close(*map(load_file, files), rtol=0, atol=0)
    with safe_open(files[0], "pt") as now, safe_open(files[1], "pt") as then:
        now, then = now.metadata(), then.metadata()
    assert json.loads(now.pop("settings")).items() >= json.loads(then.pop("settings")).items()
    assert (now.pop("format"), then.pop("format")) == (str(FORMAT), str(stored.version))
    del now["checksum"], then["checksum"]  # which covers both
    assert now == then


def test_a_released_run_resumes_and_takes_more_replicates(stored, stopped, capsys):
    finished, released = contents(stopped / VARIANT / "00"), stored.folder / "whole"
    assert main(stored.words(stopped, "--replicates", 4)) == 0
    assert f"Resuming {VARIANT}/01 after epoch 1" in capsys.readouterr().err
    assert contents(stopped / VARIANT / "00") == finished | {".lock": b""}
    now, then = endoshot.open_run(stopped), endoshot.open_run(released)
    assert now.finished(VARIANT) == [0, 1, 2, 3]
    assert json.loads((stopped / "run.json").read_bytes())["format"] == FORMAT
    for replicate in (1, 2):
        np.testing.assert_allclose(scores(stopped, replicate), scores(released, replicate), atol=ROUNDING)
        # The last epoch's losses come from the checkpoint's weights, even if the first epoch is the best.
        losses = (run.replicate(VARIANT, replicate).history()[-1][1:4] for run in (now, then))
        np.testing.assert_allclose(*losses, rtol=ROUNDING)


def test_a_released_run_reports_with_sorted_frames_windows_line_ends_and_no_weights(whole, no_report):
    assert main(["report", str(whole)]) == 0
    results, [before] = read_csv(whole / "results.csv"), gathered(whole).variants
    write_csv(whole / "test-frames.csv", read_csv(whole / "test-frames.csv")[::-1])
    for path in (*whole.rglob("*.csv"), *whole.rglob("*.json")):
        path.write_bytes(path.read_bytes().replace(b"\r", b"").replace(b"\n", b"\r\n"))
    for path in whole.rglob("weights.safetensors"):
        path.unlink()
    assert main(["report", str(whole)]) == 0
    assert read_csv(whole / "results.csv") == results
    [after] = gathered(whole).variants
    np.testing.assert_array_equal(after.class_sample("auroc"), before.class_sample("auroc"))


def halve_a_metric(run):
    outcome = json.loads((path := run / VARIANT / "01/outcome.json").read_bytes())
    outcome["metrics"]["seen"]["auroc"] /= 2
    path.write_text(json.dumps(outcome, indent=1) + "\n")


def warnings_of(run):
    return {caveat.title: caveat.items for caveat in find_warnings(gathered(run), [])}


@only_format(1)
def test_a_run_without_checksums_reports_from_its_scores_alone(whole, no_report):
    assert main(["report", str(whole)]) == 0
    results = read_csv(whole / "results.csv")
    halve_a_metric(whole)
    assert main(["report", str(whole)]) == 0
    assert read_csv(whole / "results.csv") == results
    assert warnings_of(whole)["Scores and stored metrics disagree"] == ["replicate 1"]


@only_format(2)
@pytest.mark.parametrize("name", ["outcome.json", "history.csv", "validation.json", "seal.json"])
def test_format_2_s_checksums_still_find_damage(stored, whole, name):
    if name == "outcome.json":
        halve_a_metric(whole)
    else:
        path = whole / VARIANT / "01" / name
        path.write_text(path.read_text().replace("0.", "1."))
    assert endoshot.open_run(whole).finished(VARIANT) == [0, 2]
    assert warnings_of(whole)["Damaged replicates"] == ["replicate 1 has lost or altered files"]


def test_a_released_run_s_damaged_replicates_are_trained_again(stored, whole, no_report, capsys):
    path = whole / VARIANT / "02/scores.csv"
    rows = [line.split(",", 1) for line in path.read_text().splitlines(keepends=True)]
    rows[1:] = [(name, values) for (name, _), (_, values) in zip(rows[1:], rows[:0:-1], strict=True)]
    path.write_text("".join(map(",".join, rows)))  # of the same size, and as valid to look at
    with (whole / VARIANT / "01/weights.safetensors").open("r+b") as file:
        file.seek(100_000)
        file.write(b"\1" * 4096)
    assert main(stored.words(whole)) == 0
    assert capsys.readouterr().err.count("training that replicate again") == 2
    np.testing.assert_allclose(scores(whole, 2), scores(stored.folder / "whole", 2), atol=ROUNDING)
    assert endoshot.open_run(whole).finished(VARIANT) == [0, 1, 2]


def test_a_released_run_knows_its_lost_vectors(stored, whole, tmp_path, no_report):
    (whole / VARIANT / "vectors.npy").unlink()
    np.save(tmp_path / "other.npy", np.load(stored.folder / "data/vectors.npy")[::-1])
    assert main(stored.words(whole, "--phrase-encoder", tmp_path / "other.npy")) == 2
    assert main(stored.words(whole)) == 0


@only_format(1)
def test_a_released_run_without_a_history_has_no_best_replicate(whole, tmp_path):
    (whole / VARIANT / "01/history.csv").unlink()
    with pytest.raises(endoshot.InputError, match="choose one with --replicate"):
        endoshot.export(whole, tmp_path / "a.safetensors")
    assert endoshot.export(whole, tmp_path / "a.safetensors", replicate=1) == (VARIANT, 1)


@only_format(1)
def test_a_released_run_that_leaks_resumes_with_the_frames_that_it_began_with(stored, tmp_path, no_report):
    now = shutil.copytree(then := stored.folder / "leaky", tmp_path / "now")
    began = endoshot.open_run(now).record
    shutil.rmtree(now / VARIANT / "01")
    assert main(stored.leaky_words(now)) == 0
    np.testing.assert_allclose(scores(now, 1), scores(then, 1), atol=ROUNDING)
    record = endoshot.open_run(now).record
    assert began.shared_videos and record.shared_videos and record.has_first_rules
    assert record.variants[VARIANT].frames == began.variants[VARIANT].frames
    assert any("1 frames with the content" in warning for warning in record.variants[VARIANT].warnings)
    assert main(stored.leaky_words(tmp_path / "new")) == 2


@only_format(2)
@pytest.mark.parametrize("copied", ["", "fold-*"])
def test_released_folds_that_leak_resume_as_they_began(stored, tmp_path, no_report, copied):
    then, now = stored.folder / "leaky", tmp_path / "now"
    for folder in then.glob(copied) if copied else [then]:
        shutil.copytree(folder, now / folder.relative_to(then))
    for lost in now.glob("fold-*/?/01"):
        shutil.rmtree(lost)
    assert main(stored.leaky_words(now)) == 0
    resumed = contents(now, "scores.csv")
    assert len(resumed) == 10
    for name in resumed:
        np.testing.assert_allclose(read_matrix(now / name), read_matrix(then / name), atol=1e-4)
    assert contents(now, "*-frames.csv") == contents(then, "*-frames.csv")
    assert endoshot.open_run(now).record.shared_videos
    assert main(stored.leaky_words(tmp_path / "new")) == 2


def test_every_released_option_is_there(stored):
    released = set((stored.folder / "options.txt").read_text().splitlines())
    assert "train --margin" in released
    assert released <= set(options_of_commands())


def test_a_released_run_without_its_test_frames_still_gives_its_stored_metrics(whole):
    before = endoshot.open_run(whole).outcomes(VARIANT)[0].metrics["seen"]["auroc"]
    (whole / "test-frames.csv").unlink()
    assert endoshot.open_run(whole).outcomes(VARIANT)[0].metrics["seen"]["auroc"] == before
