#!/usr/bin/env bash
# Installs endoshot from this checkout into .venv. With an argument, such as `test`, that extra comes too.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
echo "Installing into .venv; the first time, this fetches several GB" >&2
.venv/bin/python -m pip install --quiet --disable-pip-version-check --editable ".${1:+[$1]}"
