#!/usr/bin/env bash
# ScaleRL's method on the reference run's thinking model and data: 10k tokens to think, and 2k more to answer.
set -euo pipefail
export MAX_LENGTH=${MAX_LENGTH:-12288}
exec bash "$(dirname "$0")/math_rl.sh" \
  --preset scalerl \
  --thinking_budget "${THINKING_BUDGET:-10240}" \
  --partial_rollouts \
  "$@"
