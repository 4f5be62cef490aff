#!/usr/bin/env bash
# Test against the makers' newest vLLM without its kernels: bash shell/test_vllm_newest.sh [pytest's arguments]
# Its Python code is put in front of the release in the venv of test_vllm_cpu.sh, which supplies the other packages.
set -euo pipefail
cd "$(dirname "$0")/.."
version=0.36.0
venv=${VLLM_VENV:-$PWD/.venv-vllm}
newest=$venv/vllm-$version

if [ ! -d "$newest/vllm" ]; then
  bash shell/test_vllm_cpu.sh --collect-only >/dev/null
  "$venv/bin/python" -m pip install --quiet --no-deps --no-compile --target "$newest" "vllm==$version"
fi
PYTHONPATH=$newest${PYTHONPATH:+:$PYTHONPATH} bash shell/test_vllm_cpu.sh -m vllm -k "not newest and not no_plan" "$@" \
  tests/inference/test_vllm_scheduling.py tests/memory/test_vllm_arithmetic.py
