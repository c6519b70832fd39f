"""The released commit, built from git history and run in processes of its own."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

COMMIT = "45891b6"
CHECKOUT = Path(__file__).resolve().parents[2]


class Release:
    def __init__(self, folder):
        self.source, self.package, self.cache = folder / "source", folder / "package", folder / "cache"

    def python(self, *words, check=True):
        """-S keeps out the hook of an editable install, which would import today's code."""
        path = os.pathsep.join([str(self.package), *site.getsitepackages()])
        done = subprocess.run(
            [sys.executable, "-S", "-P", *map(str, words)],
            env=os.environ | {"PYTHONPATH": path, "ENDOSHOT_CACHE": str(self.cache)},
            capture_output=True,
            text=True,
            check=False,
        )
        assert not (check and done.returncode), done.stderr
        return done

    def endoshot(self, *words):
        return self.python("-m", "endoshot", *words)


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    git = ["git", "-C", CHECKOUT]
    if not shutil.which("git") or subprocess.run([*git, "cat-file", "-e", COMMIT], check=False).returncode:
        pytest.skip(f"needs the git history back to {COMMIT}")
    built = Release(tmp_path_factory.mktemp("release"))
    built.source.mkdir()
    archive = subprocess.run([*git, "archive", COMMIT], capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", built.source], input=archive, check=True)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", built.package]
    subprocess.run([*install, built.source], check=True)
    where = built.python("-c", "import endoshot; print(endoshot.__file__)").stdout.strip()
    assert Path(where).is_relative_to(built.package)
    return built
