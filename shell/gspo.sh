#!/usr/bin/env bash
# GSPO's objective on the reference run's model and data: 4 updates of 256 responses per rollout.
set -euo pipefail
export RUN_NAME=${RUN_NAME:-RLVR-GSPO}
exec bash "$(dirname "$0")/math_rl.sh" \
  --preset gspo \
  "$@"
