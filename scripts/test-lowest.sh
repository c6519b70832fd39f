#!/usr/bin/env bash
# Runs the tests in .venv-lowest, on the lowest version of each dependency that pyproject.toml allows.
# Arguments go to pytest. Triton comes with torch, so its version is the lowest too.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=.venv-lowest
[ -x $venv/bin/python ] || "${PYTHON:-python3}" -m venv $venv
$venv/bin/python - >$venv/lowest.txt <<'PYTHON'
import pathlib, tomllib

project = tomllib.loads(pathlib.Path("pyproject.toml").read_text())["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["tensorboard"]:
    print(requirement.replace(">=", "==", 1))
PYTHON
echo "Installing into $venv; the first time, this fetches several GB" >&2
$venv/bin/python -m pip install --quiet --disable-pip-version-check --requirement $venv/lowest.txt --editable ".[test]"
OMP_NUM_THREADS=1 exec $venv/bin/pytest -q --numprocesses 2 --dist loadfile "$@"
