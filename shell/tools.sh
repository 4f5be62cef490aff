#!/usr/bin/env bash
# The reference run with a Python tool, on a model that was trained to call tools. docs/tools.md has the rest.
set -euo pipefail
export MODEL=${MODEL:-Qwen/Qwen3-1.7B}
export MAX_LENGTH=${MAX_LENGTH:-8192}
export RUN_NAME=${RUN_NAME:-RLVR-DrGRPO-tools}
exec bash "$(dirname "$0")/math_rl.sh" \
  --tool python \
  "$@"
