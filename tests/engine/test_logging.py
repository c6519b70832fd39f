import logging
import threading

import numpy as np
import pytest

import endoshot
from endoshot.engine.cli import main
from endoshot.engine.train import estimate
from endoshot.loaders.common import log as messages
from endoshot.loaders.tables.classes import Classes
from endoshot.loaders.tables.scores import read_scores, write_scores


def test_quiet_leaves_results_and_warnings(tiny, tmp_path, capsys, no_report):
    tiny.edit(lambda rows: rows[-1].update(video="train0"))
    words = tiny.words(tmp_path / "run", "--replicates", 1, "--allow-shared-videos")
    assert main(words) == 0
    loud = capsys.readouterr()
    assert "Decoding 81 frames" in loud.err and "Trained on" in loud.err

    (tmp_path / "run" / "phrases-zscore" / "00" / "scores.csv").unlink()
    assert main([*words, "--quiet"]) == 0
    quiet = capsys.readouterr()
    assert quiet.out == loud.out
    assert "training that replicate again" in quiet.err and "flatter the results" in quiet.err
    assert "Trained on" not in quiet.err and "back end" not in quiet.err
    assert logging.getLogger("endoshot").level == logging.INFO


def test_without_a_terminal_a_bar_logs_whole_lines_and_only_for_long_work(heard, monkeypatch):
    with messages.progress("Decoded", 2000, "frames") as bar:
        bar.update(1500)
    assert heard == []
    monkeypatch.setattr(messages, "LINE_SECONDS", 0)
    with messages.progress("Decoded", 2000, "frames") as bar:
        bar.update(1500)
    assert heard[-1].startswith("Decoded 1,500 of 2,000 frames, ") and "\r" not in "".join(heard)


def test_an_interrupted_line_of_progress_leaves_other_threads_able_to_log(monkeypatch):
    def interrupt(line):
        if line.startswith("Decoded 1 "):
            raise KeyboardInterrupt

    monkeypatch.setattr(messages, "LINE_SECONDS", 0)
    with (
        pytest.raises(KeyboardInterrupt),
        messages.diverted(interrupt),
        messages.progress("Decoded", 2, "") as bar,
    ):
        bar.update()
    other = threading.Thread(target=messages.log.info, args=["a line"], daemon=True)
    other.start()
    other.join(30)
    assert not other.is_alive()


def test_a_long_table_shows_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(messages, "LINE_ROWS", 3)
    monkeypatch.setattr(messages, "LINE_SECONDS", 0)
    write_scores(tmp_path / "scores.csv", list("abcd"), [None] * 4, ["Hook"], np.ones((4, 1)))
    assert len(read_scores(tmp_path / "scores.csv", Classes(("Hook",), ("seen",), ("",))).paths) == 4
    lines = capsys.readouterr().err.replace(str(tmp_path / "scores.csv"), "FILE").splitlines()
    assert lines[1].startswith("Wrote 4 of 4 rows of scores") and lines[2] == "Reading FILE, row 3"


def test_parts_share_their_lines_and_a_brief_run_has_no_dry_run(tiny, tmp_path, capsys, no_report):
    tiny.edit(lambda rows: rows[-1].update(video="train0"))
    words = tiny.words(tmp_path / "run", "--replicates", 1, "--allow-shared-videos", "--rotate-unseen")
    assert main([*words, "--epochs", "1"]) == 0
    shown, parts = capsys.readouterr(), len(endoshot.open_run(tmp_path / "run").record.parts.folders)
    lines = shown.err.splitlines()
    assert len(lines) == len(set(lines)) and "unseen-" not in shown.out and "undefined" not in shown.out
    assert shown.err.count("Frames") == shown.err.count(f"Frames in each of {parts} parts: ") == 1
    assert shown.err.count("flatter the results") == shown.err.count("Warning: video train0 lies in") == 1
    assert "for the results and the report, after only" in shown.err


def test_a_longer_run_is_timed_first_and_learns_the_same(tiny, tmp_path, capsys, no_report, monkeypatch):
    assert main(tiny.words(tmp_path / "brief", "--replicates", 1)) == 0
    monkeypatch.setattr(estimate, "FEW_STEPS", 1)
    monkeypatch.setattr(estimate, "TIMED_SECONDS", 0)
    assert main(tiny.words(tmp_path / "timed", "--replicates", 1)) == 0
    assert capsys.readouterr().err.count("from a dry run") == 1
    brief, timed = (endoshot.open_run(tmp_path / name) for name in ("brief", "timed"))
    assert np.array_equal(brief.scores("phrases-zscore", 0), timed.scores("phrases-zscore", 0))
