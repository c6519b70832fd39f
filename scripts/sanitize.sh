#!/usr/bin/env bash
# Runs the tests of the C++ kernels on a build with AddressSanitizer. Needs GCC, and the environment that
# scripts/setup.sh makes (or $PYTHON). Given a folder, it builds there, and keeps what is already built.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
build=$(realpath "${1:-$work}")
cd "$(dirname "$0")/.."
python=${PYTHON:-$PWD/.venv/bin/python}
scripts/build-sanitized.sh "$build"

# The sanitized module is put in the installed one's place before anything imports that.
# libstdc++ must be loaded with the runtime, or the runtime cannot intercept a C++ exception.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
  "$python" - "$build"/_native*.so <<'PYTHON'
import importlib.util, sys
import endoshot, pytest

spec = importlib.util.spec_from_file_location("endoshot._native", sys.argv[1])
endoshot._native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(endoshot._native)
assert "portable16" in endoshot._native.instruction_sets(), "this is not the sanitized build"
files = [f"tests/kernels/test_{name}.py" for name in ("ranking", "rank_areas", "score_rows", "topk", "adam", "gather", "heads", "vit")]
files.append("tests/kernels/dense/test_dense_native.py")
left_out = ("triton", "compile", "densenet121", "densenet169", "densenet201")  # no C++, or no more of it
sys.exit(pytest.main(["-q", "--capture=sys", "-k", " and ".join(f"not {word}" for word in left_out), *files]))
PYTHON
