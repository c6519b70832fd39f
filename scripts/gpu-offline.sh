#!/usr/bin/env bash
# Build endoshot on a GPU machine that has no network, and run one stage of the checks there.
set -euo pipefail

usage() {
  cat >&2 <<'TEXT'
usage: scripts/gpu-offline.sh STAGE [ARGUMENT...]
  doctor     the fused back end against its reference; --backend auto checks all three, and compiles for minutes
  tests      pytest -m gpu
  sanitize   the Triton kernels' tests under compute-sanitizer (TOOL=racecheck for another tool than memcheck)
  train      25 replicates on carry/, which scripts/carry_frames.py writes; a second call resumes
  bench      endoshot bench; without arguments, the contenders of train that the targets need
Arguments go to the stage's command. A stage stops LIMIT seconds (default 570) after the call, and leaves
STAGE.log and any STAGE.tar.gz in $OUT (default runs/gpu). Builds and caches stay in build/offline.
The Python (PYTHON, default python3) needs torch, triton, nanobind and scikit-build-core already.
TEXT
  exit 2
}

stage=${1:-}
[[ $stage =~ ^(doctor|tests|sanitize|train|bench)$ ]] || usage
shift
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} out=${OUT:-runs/gpu} work=$PWD/build/offline
mkdir -p "$out" "$work"
export PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
export ENDOSHOT_CACHE=${ENDOSHOT_CACHE:-$work/cache} TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$work/triton}
endoshot=("$python" -m endoshot)

build() {
  "$python" -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade \
    --config-settings "build-dir=$work/cmake" --target "$work/site" .
}

# Stop in time to pack the results before the machine's own limit ends the call.
in_time() {
  local left=$((${LIMIT:-570} - SECONDS))
  timeout --kill-after 15 $((left > 1 ? left : 1)) "$@"
}

# A test file whose imports are missing here must not keep the others from running.
pytest=("$python" -m pytest --continue-on-collection-errors -p no:cacheprovider)

run_stage() {
  case $stage in
    doctor)
      (($#)) || set -- --backend fused
      in_time "${endoshot[@]}" doctor --device cuda --decoder pillow "$@"
      ;;
    tests) in_time "${pytest[@]}" -m gpu "$@" ;;
    sanitize)
      (($#)) || set -- tests/kernels/test_{ranking,topk,adam,gather}.py tests/kernels/dense/test_dense_triton.py \
        -k "not graph and not native"
      # torch's allocator would hide an overrun inside one of its own large blocks. Graphs cannot do without it.
      PYTORCH_NO_CUDA_MEMORY_CACHING=1 PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin in_time compute-sanitizer \
        --tool "${TOOL:-memcheck}" --error-exitcode 1 "${pytest[@]}" "$@"
      ;;
    train)
      in_time "${endoshot[@]}" train carry/frames.csv --classes carry/classes.csv --out "$work/train" \
        --device cuda --replicates 25 --image-size 224 --decoder pillow \
        --label-encoder carry/labels.npy --phrase-encoder carry/phrases.npy "$@"
      ;;
    bench)
      (($#)) || set -- train --only fused,sweep,eager,torch.compile
      in_time "${endoshot[@]}" bench --device cuda --out "$work/bench" "$@"
      ;;
  esac
}

status=0
{ build && run_stage "$@"; } 2>&1 | tee "$out/$stage.log" || status=$?
if [[ -d $work/$stage ]]; then
  tar -czf "$out/$stage.tar.gz" -C "$work" --exclude '*.safetensors' --exclude '.scratch-*' "$stage"
fi
echo "$stage ended with status $status after $SECONDS s; results are in $out"
exit "$status"
