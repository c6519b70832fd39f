"""Results that must not pass quietly are named in training and in the report, and briefly."""

import numpy as np
import pytest
from fabricated_runs import gathered
from PIL import Image
from tiny import read_csv, write_csv

from endoshot.engine.cli import main
from endoshot.engine.report.caveats import find_warnings

pytestmark = pytest.mark.usefixtures("no_report")
SIGN = "the same scores, so"


def said(tiny, out, capsys, *words):
    assert main(tiny.words(out, "--epochs", 1, "--replicates", 1, *words)) == 0
    report = [item for caveat in find_warnings(gathered(out), []) for item in caveat.items]
    return capsys.readouterr().err, "\n".join(report)


def test_sound_data_gets_none_of_them(tiny, tmp_path, capsys):
    assert not any(SIGN in text for text in said(tiny, tmp_path / "run", capsys))


def test_constant_scores(tiny, tmp_path, capsys):
    for path in (tiny.folder / "images").glob("test*"):
        Image.new("RGB", (8, 8)).save(path)
    for text in said(tiny, tmp_path / "run", capsys):
        assert "0 gives all frames, or all classes, the same scores" in text


def test_output_for_a_thousand_classes_is_short(tiny, tmp_path, capsys):
    rows = read_csv(tiny.classes)
    rows += [{"name": f"class {i}", "group": ("seen", "s1", "s2")[i % 3], "phrase": ""} for i in range(993)]
    write_csv(tiny.classes, rows)
    np.save(tiny.vectors, np.random.default_rng(0).normal(size=(1000, 8)))
    out, tables = tmp_path / "run", (str(tiny.frames), "--classes", str(tiny.classes))
    for words, status in [
        (tiny.words(out, "--epochs", 1, "--replicates", 1), 0),
        (["check", *tables], 0),
        (["score", str(out / "phrases-zscore/00/scores.csv"), "--frames", *tables], 0),
        (tiny.words(tmp_path / "other", "--phrase-encoder", "any/model"), 2),
    ]:
        assert main(words) == status
        text = "".join(capsys.readouterr())
        assert len(text.splitlines()) < 70 and len(text) < 6000, words
    assert main(["check", *tables, "--all-classes"]) == 0
    assert "class 992" in capsys.readouterr().out
