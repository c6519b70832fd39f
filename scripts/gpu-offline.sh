#!/usr/bin/env bash
# Build endoshot on a GPU machine that has no network, and run stages of the checks there.
set -euo pipefail

usage() {
  cat >&2 <<'TEXT'
usage: scripts/gpu-offline.sh STAGE[,STAGE...] [ARGUMENT...]
The stages, with those that are quickest and tell the most first:
  kernels    each Triton kernel against its reference, in every precision
  train      25 DenseNet-121 replicates on carry/, which scripts/carry_frames.py writes; a second call resumes
  runs       small whole runs against the CPU's: bf16, streaming, heads, folds, resuming, predict, frozen models
  bench      frames/s of 1 to 25 lanes, and of eager PyTorch
  sanitize   the kernels' tests under compute-sanitizer (TOOL=racecheck for another tool than memcheck)
  peers      the same lanes against torch.compile with CUDA graphs, which compiles for minutes
  rest       the other tests that need a GPU, which compile fine-tuning and the compiled back end
Arguments go to each stage's command. The call stops after LIMIT seconds (default 560). A stage writes STAGE.log to
$OUT (default runs/gpu) as it goes, and then packs its files there. Builds and caches stay in build/offline,
so on a machine that is wiped between calls, give one call several stages.
The Python (PYTHON, default python3) needs torch, triton, nanobind and scikit-build-core already.
DEVICE=cpu rehearses a stage without a GPU; with Triton 3.6, its interpreter needs NumPy below 2.4.
TEXT
  exit 2
}

known='(kernels|train|runs|bench|sanitize|peers|rest)'
[[ ${1:-} =~ ^$known(,$known)*$ ]] || usage
stages=${1//,/ }
shift
cd "$(dirname "$0")/.."
if [[ $stages == *train* && ! -f carry/frames.csv ]]; then
  echo "train needs carry/frames.csv: write it with scripts/carry_frames.py, and bring that folder along" >&2
  exit 2
fi

python=${PYTHON:-python3} device=${DEVICE:-cuda} out=${OUT:-runs/gpu} work=$PWD/build/offline
mkdir -p "$out" "$work"
export PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
export ENDOSHOT_CACHE=${ENDOSHOT_CACHE:-$work/cache} TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$work/triton}
export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$work/inductor}

endoshot=("$python" -m endoshot)
pytest=("$python" -m pytest -v --tb=short --durations 5 -p no:cacheprovider)
kernel_tests=(tests/kernels/test_{ranking,topk,adam,gather,average_precision}.py tests/kernels/dense/test_dense_triton.py)
if [[ $device == cuda ]]; then
  mark=gpu
  # Each worker compiles its own kernels, which is most of a test's time.
  workers=(--numprocesses "$(($(nproc) < 16 ? ($(nproc) + 1) / 2 : 8))")
else
  mark=simulated_cuda workers=()
fi

build() {
  "$python" -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade \
    --config-settings "build-dir=$work/cmake" --target "$work/site" . &&
    "$python" -c "from endoshot.engine.device.machine import *; print(hardware(find_device('$device')), versions())"
}

# Stop in time to pack the results before the machine's own limit ends the call.
seconds_left() {
  local left=$((${LIMIT:-560} - SECONDS))
  echo $((left > 1 ? left : 1))
}

in_time() { timeout --kill-after 25 "$(seconds_left)" "$@"; }

# After an interrupt, pytest still prints the failures that it has seen.
run_tests() {
  OMP_NUM_THREADS=2 timeout --foreground --signal INT --kill-after 15 "$(seconds_left)" \
    "${pytest[@]}" "${workers[@]}" "$@"
}

run_stage() {
  case $stage in
    kernels) run_tests "${kernel_tests[@]}" "$@" ;;
    train)
      # Its start tunes the tiles, checks the kernels and a whole step, and prints the frames/s of 1 to 25 lanes.
      in_time "${endoshot[@]}" train carry/frames.csv --classes carry/classes.csv --out "$work/train" \
        --device "$device" --backend fused --replicates 25 --epochs 5 --decoder pillow \
        --label-encoder carry/labels.npy --phrase-encoder carry/phrases.npy "$@"
      ;;
    runs) run_tests tests/engine/cuda/test_{runs,frozen}.py -m "$mark" -k "not finetuning" "$@" ;;
    bench) in_time "${endoshot[@]}" bench train --device "$device" --out "$work/bench" --only sweep,eager "$@" ;;
    sanitize)
      # torch's allocator would hide an overrun inside one of its own large blocks. Graphs cannot do without it.
      PYTORCH_NO_CUDA_MEMORY_CACHING=1 PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin in_time compute-sanitizer \
        --tool "${TOOL:-memcheck}" --error-exitcode 1 "${pytest[@]}" "${kernel_tests[@]}" \
        -k "not graph and not native" "$@"
      ;;
    peers)
      in_time "${endoshot[@]}" bench train --device "$device" --out "$work/peers" --only sweep,torch.compile \
        --concurrency 25 "$@"
      ;;
    rest) run_tests -m "$mark" "${kernel_tests[@]/#/--ignore=}" -k "not (test_runs.py or test_frozen.py) or finetuning" "$@" ;;
  esac
}

build 2>&1 | tee "$out/build.log"
failed=0
for stage in $stages; do
  status=0
  run_stage "$@" 2>&1 | tee "$out/$stage.log" || status=$? failed=$((failed | status))
  if [[ -d $work/$stage ]]; then
    tar -czf "$out/$stage.tar.gz" -C "$work" --exclude '*.safetensors' --exclude '.scratch-*' "$stage"
  fi
  echo "$stage ended with status $status at $SECONDS s; results are in $out"
done
exit "$failed"
