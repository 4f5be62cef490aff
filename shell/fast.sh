#!/usr/bin/env bash
# math_rl.sh with a full sampler and no prompt paid for twice. docs/scheduling.md says how that changes what is learned.
set -euo pipefail
exec bash "$(dirname "$0")/math_rl.sh" \
  --partial_rollouts \
  --max_staleness 8 \
  --dynamic_sampling refill \
  --prompt_selection history \
  --retire_above 0.9 \
  "$@"
