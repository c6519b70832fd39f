#!/usr/bin/env bash
# Builds the C++ kernels with AddressSanitizer in the given folder. Needs GCC, and nanobind in .venv (or $PYTHON).
set -euo pipefail
build=$(realpath "${1:?give a folder to build in}")
cd "$(dirname "$0")/.."
python=${PYTHON:-$PWD/.venv/bin/python}

cmake -S . -B "$build" -DCMAKE_BUILD_TYPE=Release -DENDOSHOT_SANITIZE=ON -DPython_EXECUTABLE="$python" >/dev/null
cmake --build "$build" --parallel 2 >/dev/null
