import logging
import threading

import numpy as np
import pytest

from endoshot.engine.cli import main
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
    write_scores(tmp_path / "scores.csv", list("abcd"), [None] * 4, ["Hook"], np.ones((4, 1)))
    assert len(read_scores(tmp_path / "scores.csv", Classes(("Hook",), ("seen",), ("",))).paths) == 4
    lines = capsys.readouterr().err.replace(str(tmp_path / "scores.csv"), "FILE").splitlines()
    assert lines[:2] == ["Writing FILE, row 3", "Reading FILE, row 3"]
