"""A finished run whose files were sorted, converted, damaged or deleted gives the right number, or none."""

import shutil

import numpy as np
import pytest
from fabricated_runs import gathered
from sklearn.metrics import roc_auc_score
from tiny import contents, numbers_of, read_csv, shared_tiny, write_csv

import endoshot
from endoshot.engine.cli import main
from endoshot.engine.report.caveats import find_warnings
from endoshot.engine.report.comparisons import compare
from endoshot.engine.run.folder import _read_table
from endoshot.engine.train.writer import ReplicateWriter

pytestmark = pytest.mark.usefixtures("no_report")
VARIANT, SETTINGS = "phrases-zscore", {"epochs": 3, "replicates": 3}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with shared_tiny(tmp_path_factory) as (tiny, folder):
        return tiny, tiny.train(folder / "run", **SETTINGS).folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original[1], tmp_path / "run", ignore=shutil.ignore_patterns(".*"))


def reported(folder):
    assert main(["report", str(folder)]) == 0
    [variant] = gathered(folder).variants
    arrays = (
        variant.class_sample("auroc"),
        variant.class_sample("f1"),
        variant.decided_f1,
        variant.chance.null_range,
    )
    return read_csv(folder / "results.csv"), [array.tobytes() for array in arrays]


def warnings_of(folder):
    report = gathered(folder)
    return {caveat.title: caveat.items for caveat in find_warnings(report, compare(report))}


def sort(path):
    header, *rows = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([header, *sorted(rows, key=lambda row: row[::-1])]))


def reverse_rows(path):
    write_csv(path, read_csv(path)[::-1])


def to_windows(path):
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))


def flip_a_digit(path):
    content = bytearray(path.read_bytes())
    content[content.index(b"0.", len(content) // 8) + 2] ^= 1
    path.write_bytes(content)


def change_the_epoch(path):
    path.write_text(path.read_text().replace('"best_epoch": ', '"best_epoch": 1'))


def zero_a_block(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(512))


def swap_two_lines(path):
    lines = path.read_bytes().splitlines(keepends=True)
    lines[2:4] = lines[3], lines[2]
    path.write_bytes(b"".join(lines))


def delete(path):
    path.unlink()


def alter(run, patterns, change):
    paths = [path for pattern in patterns.split() for path in run.rglob(pattern)]
    assert paths
    for path in paths:
        change(path)


@pytest.mark.parametrize(
    ("patterns", "change"),
    [
        ("test-frames.csv", sort),
        ("scores.csv", sort),
        ("test-frames.csv 00/scores.csv validation-*.csv", sort),
        ("*.csv *.json", to_windows),
        ("weights.safetensors", delete),
        ("history.csv", reverse_rows),
        ("validation-scores.csv", delete),
    ],
)
def test_the_results_stay_and_nothing_is_trained_again(original, run, capsys, patterns, change):
    tiny, folder = original
    alter(run, patterns, change)
    assert reported(run) == reported(folder)
    assert [one.state for one in endoshot.status(run)] == ["done"] * 3
    tiny.train(run, **SETTINGS)
    assert "Trained on" not in capsys.readouterr().err
    histories = (endoshot.open_run(one).replicate(VARIANT, 1).history() for one in (run, folder))
    np.testing.assert_array_equal(*histories)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("scores.csv", flip_a_digit),
        ("scores.csv", zero_a_block),
        ("outcome.json", change_the_epoch),
        ("outcome.json", zero_a_block),
        ("validation.json", flip_a_digit),
        ("decisions.json", swap_two_lines),
        ("decisions.json", delete),
        ("history.csv", flip_a_digit),
        ("validation-scores.csv", flip_a_digit),
        ("weights.safetensors", zero_a_block),
    ],
)
def test_a_damaged_replicate_is_trained_again(original, run, name, change):
    tiny, folder = original
    change(run / VARIANT / "01" / name)
    if name not in ("validation-scores.csv", "weights.safetensors"):
        assert 1 not in gathered(run).variants[0].histories
        assert {row["replicate"] for row in reported(run)[0]} == {"0", "2"}
        assert warnings_of(run)["Damaged replicates"] == ["replicate 1 has lost or altered files"]
        assert [one.is_damaged for one in endoshot.status(run)] == [False, True, False]
    else:
        assert reported(run) == reported(folder)
    tiny.train(run, **SETTINGS)
    assert reported(run) == reported(folder)
    for pattern in ("*scores.csv", "weights.*", "validation.json", "decisions.json"):
        assert contents(run, pattern) == contents(folder, pattern)
    losses = (
        [e[:-1] for e in endoshot.open_run(one).replicate(VARIANT, 1).history()] for one in (run, folder)
    )
    np.testing.assert_array_equal(*losses)


def test_frames_that_are_sorted_during_training_get_their_own_scores(original, tmp_path, monkeypatch):
    tiny, folder = original
    note = ReplicateWriter.note

    def sort_and_note(*arguments):
        alter(tmp_path / "run", "*-frames.csv", sort)
        note(*arguments)

    monkeypatch.setattr(ReplicateWriter, "note", sort_and_note)
    tiny.train(tmp_path / "run", **SETTINGS | {"concurrency": 1})
    assert contents(tmp_path / "run", "*scores.csv") == contents(folder, "*scores.csv")


def test_a_replicate_without_its_outcome_has_not_ended(original, run):
    (run / VARIANT / "01/outcome.json").unlink()
    assert {row["replicate"] for row in reported(run)[0]} == {"0", "2"}
    assert warnings_of(run)["The run is not finished"] == ["2 of 3 replicates finished"]
    original[0].train(run, **SETTINGS)
    assert numbers_of(run) == numbers_of(original[1])


def test_thresholds_are_not_chosen_on_altered_validation_scores(original, run):
    flip_a_digit(run / VARIANT / "01/validation-scores.csv")
    with pytest.raises(endoshot.InputError, match=r"01/validation-scores\.csv is damaged"):
        endoshot.predict(run, original[0].folder / "images/test00.png", decide=True)


@pytest.mark.parametrize("column", ["labels", "video"])
def test_altered_test_frames_are_refused_and_restored(original, run, capsys, column):
    rows = read_csv(run / "test-frames.csv")[::-1]
    rows[0][column] = "" if rows[0][column] else "Hook"
    write_csv(run / "test-frames.csv", rows)
    alter(run, "scores.csv", sort)
    assert main(["report", str(run)]) == 2
    assert "are not those that the run was scored on" in capsys.readouterr().err
    original[0].train(run, **SETTINGS)
    assert reported(run) == reported(original[1])


def test_lost_test_frames_are_named_and_restored(original, run, capsys):
    (run / "test-frames.csv").unlink()
    assert main(["report", str(run)]) == 2
    assert "test-frames.csv is missing: repeat the run's command" in capsys.readouterr().err
    original[0].train(run, **SETTINGS)
    assert "Trained on" not in capsys.readouterr().err
    assert reported(run) == reported(original[1])


def test_an_outcome_s_metrics_come_from_its_scores(run):
    assert "metrics" not in (run / VARIANT / "01/outcome.json").read_text()
    opened = endoshot.open_run(run)
    want = roc_auc_score(opened.test_frames().labels, opened.scores(VARIANT, 1))
    assert opened.outcomes(VARIANT)[1].metrics["all"]["auroc"] == pytest.approx(want)


def test_thresholds_are_not_chosen_on_altered_validation_frames(original, run):
    rows = read_csv(path := run / VARIANT / "validation-frames.csv")
    write_csv(path, [row | {"labels": other["labels"]} for row, other in zip(rows, rows[::-1], strict=True)])
    with pytest.raises(endoshot.InputError, match="are not those that the run was scored on"):
        endoshot.predict(run, original[0].folder / "images/test00.png", decide=True)


def test_another_method_s_damaged_scores_are_named(original, run):
    tiny = original[0]
    endoshot.score(run / VARIANT / "00/scores.csv", tiny.frames, tiny.classes, into=run, name="other")
    flip_a_digit(run / "other/00/scores.csv")
    assert warnings_of(run)["Damaged replicates"] == ["other: replicate 0 has lost or altered files"]


def test_another_method_s_mean_scores_follow_their_frames(original, run):
    tiny = original[0]
    endoshot.score(run / VARIANT / "00/scores.csv", tiny.frames, tiny.classes, into=run, name="other")
    for pattern in ("test-frames.csv", f"{VARIANT}/*/scores.csv"):
        alter(run, pattern, sort)
        np.testing.assert_array_equal(
            gathered(run).scored[1].mean_scores, endoshot.open_run(run).scores("other", 0)
        )


def test_a_report_does_not_erase_the_results_of_altered_scores(original, run):
    alter(run, "scores.csv", flip_a_digit)
    assert main(["report", str(run)]) == 2
    assert read_csv(run / "results.csv") == read_csv(original[1] / "results.csv")


def test_without_the_run_s_vectors_no_file_is_matched_by_position(original, run):
    tiny = original[0]
    (run / VARIANT / "vectors.npy").unlink()
    write_csv(run / "c.csv", [row | {"name": f"new {row['name']}"} for row in read_csv(tiny.classes)])
    with pytest.raises(endoshot.InputError, match=r"vectors\.npy is missing"):
        endoshot.predict(run, tiny.folder / "images/test00.png", classes=run / "c.csv", encoder=tiny.vectors)


def test_export_and_predict_name_a_damaged_replicate_that_they_leave_out(original, run, tmp_path, capsys):
    opened = endoshot.open_run(run)
    figures = [max(e.val_macro_f1 for e in opened.replicate(VARIANT, i).history()) for i in range(3)]
    best, second, _ = np.argsort(np.negative(figures), kind="stable")
    (run / VARIANT / f"{best:02d}/history.csv").unlink()
    assert endoshot.export(run, tmp_path / "a.safetensors") == (VARIANT, second)
    endoshot.predict(run, original[0].folder / "images/test00.png")
    assert capsys.readouterr().err.count(f"Leaving out replicate {best} of") == 2


def test_predict_says_which_weights_are_missing(original, run, capsys):
    frames, opened = sorted((original[0].folder / "images").glob("test*")), endoshot.open_run(run)
    opened.replicate(VARIANT, 1).weights.unlink()
    mean = np.mean([opened.scores(VARIANT, i) for i in (0, 2)], 0)
    np.testing.assert_allclose(endoshot.predict(run, frames).mean, mean, atol=1e-6)
    assert "Leaving out replicate 1 of" in capsys.readouterr().err
    with pytest.raises(endoshot.InputError, match=r"01/weights\.safetensors is missing"):
        endoshot.predict(run, frames, replicate=1)


def test_the_report_names_vectors_that_differ_under_one_name(original, run):
    opened = original[0].train(run, normalize="raw", **SETTINGS)
    del opened.record.fingerprints["class vectors of phrases-raw"]  # as in a run of format 1
    opened.save()
    np.save(opened.vectors_path("phrases-raw"), opened.vectors(VARIANT)[::-1])
    [warning] = warnings_of(run)["Comparisons to read with care"]
    assert warning.endswith("z-scored” also differ in class vectors")


def test_the_test_frames_that_a_run_remembers_are_those_that_it_reads_back(tiny, tmp_path):
    tiny.edit(lambda rows: rows[-1].update(video='=last, "one"'))
    run = tiny.train(tmp_path / "run", replicates=1, epochs=1)
    remembered = vars(run.test_frames())
    _read_table.cache_clear()
    np.testing.assert_equal(remembered, vars(run.test_frames()))
