#!/usr/bin/env bash
# The reference run with --fast. docs/scheduling.md says how that changes what is learned.
set -euo pipefail
exec bash "$(dirname "$0")/math_rl.sh" --fast "$@"
