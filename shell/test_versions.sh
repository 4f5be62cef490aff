#!/usr/bin/env bash
# Run the gradient and sampler tests on the oldest and the newest libraries: bash shell/test_versions.sh [pytest's arguments]
# Each venv holds a CUDA build of torch, about 6 GB, so CI leaves this out. OLD_PYTHON and NEW_PYTHON choose interpreters.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE

check() {
  local python=$1 venv=${VENVS:-$PWD}/.venv-$2 pins=$3
  shift 3
  [ -x "$venv/bin/python" ] || "$python" -m venv "$venv"
  # shellcheck disable=SC2086
  "$venv/bin/python" -m pip install --quiet $pins --editable ".[test]"
  echo "$("$venv/bin/python" --version), $pins"
  "$venv/bin/python" -m pytest --quiet --numprocesses 2 "$@" tests/*/test_{gradients,sampler,cuda_paths,families}.py
  "$venv/bin/python" -m pytest --quiet -m slow -k "llama and again or naive_one and checkpointing" "$@" tests/model/test_compile.py
}

check "${OLD_PYTHON:-python3.12}" oldest "torch==2.11.0 transformers==5.17.0" "$@"
check "${NEW_PYTHON:-python3.11}" newest "torch==2.14.1" "$@"
