#!/usr/bin/env bash
# Sets up and runs the tests. Arguments go to pytest; --slow adds the long ones.
# SKIP_SETUP=1 uses .venv as it is, which spares building the C++ again.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -n "${SKIP_SETUP:-}" ] || scripts/setup.sh test
OMP_NUM_THREADS=1 exec .venv/bin/pytest -q --numprocesses 2 --dist loadfile "$@"
