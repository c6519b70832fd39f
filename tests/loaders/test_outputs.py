import os
import subprocess
import sys

import pytest

from endoshot import InputError
from endoshot.loaders.common.files import cache_dir
from endoshot.loaders.common.outputs import check_writable

PROGRAM = """import sys
from endoshot.loaders.common.outputs import output_file
print("before")
with output_file(sys.argv[1]) as path:
    path.write_text("the table\\n")
print("after")
"""


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/stderr", "/dev/fd/1"])
def test_a_stream_that_the_shell_sent_to_a_file_keeps_all_that_is_written(tmp_path, name):
    with (tmp_path / "log").open("wb") as log:
        subprocess.run([sys.executable, "-c", PROGRAM, name], stdout=log, stderr=log, check=True)
    assert (tmp_path / "log").read_text() == "before\nthe table\nafter\n"


def test_a_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    (kept := tmp_path / "scores.csv").touch(0o444)
    if os.geteuid() == 0:  # who may write any file
        monkeypatch.setattr(os, "access", lambda path, mode: os.stat(path).st_mode >> 6 & mode == mode)
    with pytest.raises(InputError, match="is read-only"):
        check_writable(kept)
    kept.chmod(0o644)
    check_writable(kept)


def test_a_tilde_in_the_cache_s_path_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ENDOSHOT_CACHE", "~/kept")
    assert cache_dir("vectors") == tmp_path / "kept/vectors"
