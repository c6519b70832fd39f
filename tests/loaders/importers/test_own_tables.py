"""Frames tables as a source, without splits, and with the warnings of their import."""

import shutil

import numpy as np
import pytest
from label_files import imported, put, touch
from tiny import NAMES, read_csv, write_csv

import endoshot
from endoshot.engine.cli import main
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.importers import Columns, import_dataset


def test_auto_keeps_all_of_a_frames_table(tmp_path):
    files = {
        "frames.csv": "path,labels,video,split,fold,crop\n"
        + "".join(
            f'{n}.png,"{labels}",op{n},{split},{n % 2},bottom=15%\n'
            for n, (labels, split) in enumerate([("a, b|c", "train"), ("c", "val"), ("", "test")])
        ),
        "classes.csv": 'name,group,phrase\n"a, b",seen,One.\nc,seen,Two.\nd,s2,Three.\ne,s2,Four.\n',
        "frames.csv.warnings": "something was left out\n",
    }
    put(tmp_path, files)
    touch(tmp_path, ["0.png", "1.png", "2.png"])
    assert "format: table" in import_dataset("auto", tmp_path, tmp_path / "new/frames.csv").notes
    before, after = read_csv(tmp_path / "frames.csv"), read_csv(tmp_path / "new/frames.csv")
    assert after == [row | {"path": str(tmp_path / row["path"])} for row in before]
    assert read_csv(tmp_path / "new/classes.csv") == read_csv(tmp_path / "classes.csv")
    assert (tmp_path / "new/frames.csv.warnings").read_text() == files["frames.csv.warnings"]


def test_columns_of_folds_and_of_rows_to_keep_are_no_classes(tmp_path, out):
    put(tmp_path, {"l.csv": "video,frame,Fold,ok,hook\nop1,0,1,1,1\nop1,1,1,0,1\nop2,0,0,yes,0"})
    touch(tmp_path, ["op1/0.png", "op1/1.png", "op2/0.png"])
    assert imported("table", tmp_path, out, columns=Columns(keep="ok"))[2] == ["hook"]
    assert {row["path"]: row["fold"] for row in read_csv(out)} == {"op1/0.png": "1", "op2/0.png": "0"}


@pytest.mark.parametrize("change", [lambda row: row.pop("split"), lambda row: row.update(split="")])
def test_check_and_score_need_no_split(tiny, tmp_path, capsys, change):
    rows, random = read_csv(tiny.frames), np.random.default_rng(0)
    scores = tmp_path / "scores.csv"
    write_csv(scores, [{"path": row["path"]} | {name: random.random() for name in NAMES} for row in rows])
    expected = endoshot.score(scores, tiny.frames, tiny.classes, split="all")
    tiny.edit(lambda rows: list(map(change, rows)))
    np.testing.assert_equal(endoshot.score(scores, tiny.frames, tiny.classes, split="all"), expected)
    with pytest.raises(InputError, match="split"):
        endoshot.score(scores, tiny.frames, tiny.classes)
    assert endoshot.check(tiny.frames, tiny.classes).splits["all"].frames == len(rows)
    assert main(["check", str(tiny.frames), "--classes", str(tiny.classes)]) == 0
    assert "needs --folds" in capsys.readouterr().err
    tiny.edit(lambda rows: rows.append(rows[0]))
    assert "would be scored twice" in endoshot.check(tiny.frames, tiny.classes).problems[0]


WARNING = "the import warned: left out 40 frames that are in no split"


@pytest.fixture
def warned(tiny):
    """The table that the import read."""
    source = shutil.copy(tiny.frames, tiny.folder / "labels.csv")
    import_dataset(
        "table", source, tiny.frames, lists={"train": ["train0"], "val": ["val0"], "test": ["test0"]}
    )
    return source


def test_warnings_stay_with_the_table_until_an_import_has_none(tiny, warned):
    assert WARNING in endoshot.check(tiny.frames, tiny.classes).warnings
    import_dataset("table", warned, tiny.frames)
    assert not tiny.frames.with_name("frames.csv.warnings").exists()


@pytest.mark.slow
def test_an_import_s_warnings_reach_the_report(tiny, warned, tmp_path):
    tiny.train(tmp_path / "run", backbone=str(tiny.random_features(4)), replicates=1, epochs=1)
    assert WARNING in (tmp_path / "run/report.html").read_text().lower()
