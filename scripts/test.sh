#!/usr/bin/env bash
# Sets up and runs the tests. Arguments go to pytest; --slow adds the long ones.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh test
OMP_NUM_THREADS=1 exec .venv/bin/pytest -q --numprocesses 2 --dist loadfile "$@"
