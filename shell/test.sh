#!/usr/bin/env bash
# Make a venv, install grpo-train and run the tests: bash shell/test.sh [pytest's arguments]
#   -m gpu     check this machine's GPUs       -m slow    the long runs
#   -m slurm   needs slurm-wlm and munge       -m vllm    see test_vllm_cpu.sh
set -euo pipefail
source "$(dirname "$0")/setup_venv.sh"
use_venv test
cd "$ROOT"
exec python -m pytest --quiet --numprocesses 2 --dist worksteal "$@"
